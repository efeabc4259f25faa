"""Pinning batches, moving them to the device and running `prefetch_fn` there."""

from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import TypeVar

import torch

from loaderspec.specs._batch import Batch, BatchFunction, children, is_dense, rebuild, sizes_of, with_sizes
from loaderspec.specs._contract import OwnGenerators, Step, borrowed_generators, seed_all
from loaderspec.specs._runtime.microbatches import Microbatches

_Item = TypeVar("_Item")


def pin(batch: Batch) -> Batch:
    """As in torch's DataLoader, an object of a user's is pinned by its own `pin_memory` method."""
    if isinstance(batch, torch.Tensor):
        if not batch.is_cpu or not is_dense(batch):
            return batch
        # torch pins into the same strides, which it cannot write to if they overlap, as those of `expand` do.
        return with_sizes((batch if batch.is_contiguous() else batch.clone()).pin_memory(), sizes_of(batch))
    return batch.pin_memory() if hasattr(type(batch), "pin_memory") else _over_parts(pin, batch)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """An object with a `to` method moves itself. A PackedSequence, for one, must keep its sizes on the host."""
    if isinstance(batch, torch.Tensor):
        return with_sizes(batch.to(device, non_blocking=device.type == "cuda"), sizes_of(batch))
    if hasattr(type(batch), "to") and not isinstance(batch, Mapping):
        return batch.to(device)
    return _over_parts(partial(to_device, device=device), batch)


def _over_parts(function: Callable[[Batch], Batch], batch: Batch) -> Batch:
    parts = children(batch)
    return batch if parts is None else rebuild(batch, {key: function(part) for key, part in parts.items()})


class Preparer:
    """Moves batches to the device, and runs `prefetch_fn` there."""

    def __init__(self, device: torch.device | None, prefetch_fn: Callable[[Batch], Batch] | None) -> None:
        self.device, self._prefetch_fn, self._own_generators = device, prefetch_fn, OwnGenerators()
        self._prefetch = None if prefetch_fn is None else BatchFunction(prefetch_fn, "The prefetch_fn")

    def __call__(self, step: Step, batch: Batch) -> Batch:
        if step.microbatches:
            return Microbatches(map(self, step.microbatches, batch))
        if self.device is not None:
            batch = to_device(batch, self.device)
        if self._prefetch is None:
            return batch
        with borrowed_generators(device=True), self._own_generators.lent():
            seed_all(step.key("prefetch"), self._prefetch_fn)
            return self._prefetch(batch, step.count)


def pin_ahead(batches: Iterator[tuple[Step, Batch]]) -> Generator[tuple[Step, Batch], None, None]:
    """`pin` each batch on a thread while the caller works on the one before."""
    with ThreadPoolExecutor(1, "loaderspec-pin", torch.set_num_threads, (1,)) as pool:
        for step, pinned in _one_ahead((step, pool.submit(pin, batch)) for step, batch in batches):
            yield step, pinned.result()


def prepare_ahead(
    batches: Iterator[tuple[Step, Batch]], device: torch.device, prepare: Preparer
) -> Generator[tuple[Step, Batch], None, None]:
    """`prepare` each batch on a side CUDA stream while the caller works on the one before."""
    side = _side_stream(torch.cuda.current_device() if device.index is None else device.index)

    def start(step: Step, batch: Batch) -> tuple[Step, Batch, torch.cuda.Event]:
        # The memory that this batch gets may be an earlier batch's, which the caller's stream must have done with.
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            return step, prepare(step, batch), side.record_event()

    for step, batch, ready in _one_ahead(start(*each) for each in batches):
        torch.cuda.current_stream(device).wait_event(ready)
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
