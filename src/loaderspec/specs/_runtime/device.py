"""Pinning batches, moving them to the device and running `prefetch_fn` there."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch

from loaderspec.specs._batch import Batch, leaves, map_tensors
from loaderspec.specs._contract import Step, borrowed_generators, seed_all
from loaderspec.specs._runtime.microbatches import Microbatches

_Item = TypeVar("_Item")


def pin(batch: Batch) -> Batch:
    return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)


def to_device(batch: Batch, device: torch.device) -> Batch:
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), batch)


def prepare(
    step: Step, batch: Batch, device: torch.device | None, prefetch_fn: Callable[[Batch], Batch] | None
) -> Batch:
    if step.microbatches:
        return Microbatches(prepare(*each, device, prefetch_fn) for each in zip(step.microbatches, batch))
    if device is not None:
        batch = to_device(batch, device)
    if prefetch_fn is None:
        return batch
    with borrowed_generators(device=True):
        seed_all(step.key("prefetch"))
        return prefetch_fn(batch)


def pin_ahead(batches: Iterator[tuple[Step, Batch]]) -> Generator[tuple[Step, Batch], None, None]:
    """`pin` each batch on a thread while the caller works on the one before."""
    with ThreadPoolExecutor(1, thread_name_prefix="loaderspec-pin") as pool:
        for step, pinned in _one_ahead((step, pool.submit(pin, batch)) for step, batch in batches):
            yield step, pinned.result()


def prepare_ahead(
    batches: Iterator[tuple[Step, Batch]], device: torch.device, prefetch_fn: Callable[[Batch], Batch] | None
) -> Generator[tuple[Step, Batch], None, None]:
    """`prepare` each batch on a side CUDA stream while the caller works on the one before."""
    side = _side_stream(torch.cuda.current_device() if device.index is None else device.index)

    def start(step: Step, batch: Batch) -> tuple[Step, Batch, torch.cuda.Event]:
        with torch.cuda.stream(side):
            return step, prepare(step, batch, device, prefetch_fn), side.record_event()

    side.wait_stream(torch.cuda.current_stream(device))
    for step, batch, ready in _one_ahead(start(*each) for each in batches):
        current = torch.cuda.current_stream(device)
        current.wait_event(ready)
        for _, leaf in leaves(batch):
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(current)
        yield step, batch


@cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """One for all passes: the allocator reuses memory only on the stream that first had it."""
    return torch.cuda.Stream(device_index)


def _one_ahead(items: Iterator[_Item]) -> Iterator[_Item]:
    """Takes the next item before it hands out each. An error arrives in its turn."""
    held: list[_Item] = []
    try:
        for item in items:
            held.append(item)
            if len(held) > 1:
                yield held.pop(0)
    except Exception:
        yield from held
        raise
    yield from held
