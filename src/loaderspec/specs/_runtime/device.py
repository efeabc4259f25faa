"""Moving batches to the device and running `prefetch_fn` there."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from loaderspec.specs._batch import Batch, leaves, map_tensors
from loaderspec.specs._contract import Step, borrowed_generators, seed_all


def pin(batch: Batch) -> Batch:
    return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, batch)


def to_device(batch: Batch, device: torch.device) -> Batch:
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"), batch)


def prepare(
    step: Step, batch: Batch, device: torch.device | None, prefetch_fn: Callable[[Batch], Batch] | None
) -> Batch:
    if device is not None:
        batch = to_device(batch, device)
    if prefetch_fn is None:
        return batch
    with borrowed_generators(device=True):
        seed_all(step.key("prefetch"))
        return prefetch_fn(batch)


def prepare_ahead(
    batches: Iterator[tuple[Step, Batch]], device: torch.device, prefetch_fn: Callable[[Batch], Batch] | None
) -> Generator[tuple[Step, Batch], None, None]:
    """`prepare` each batch on a side CUDA stream while the caller works on the one before."""
    side = torch.cuda.Stream(device)

    def start() -> Any:
        try:
            step, batch = next(batches)
            with torch.cuda.stream(side):
                return step, prepare(step, batch, device, prefetch_fn), side.record_event()
        except Exception as error:
            # Held back, so that the batch before it is still handed out.
            return error

    side.wait_stream(torch.cuda.current_stream(device))
    upcoming = start()
    while not isinstance(upcoming, Exception):
        (step, batch, ready), upcoming = upcoming, start()
        current = torch.cuda.current_stream(device)
        current.wait_event(ready)
        for _, leaf in leaves(batch):
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda:
                leaf.record_stream(current)
        yield step, batch
    if not isinstance(upcoming, StopIteration):
        raise upcoming
