"""Pinning batches, moving them to the device and running `prefetch_fn` there."""

from collections.abc import Callable, Generator, Iterator, Mapping
from functools import cache, partial

import torch

from loaderspec._threads import taken_ahead
from loaderspec.specs._batch import Batch, BatchFunction, children, is_dense, rebuild, sizes_of, with_sizes
from loaderspec.specs._contract import OwnGenerators, Step, borrowed_generators, seed_all
from loaderspec.specs._runtime.microbatches import Microbatches


def pin(batch: Batch) -> Batch:
    """Returns the batch in pinned memory. As in torch's DataLoader, an object with `pin_memory` pins itself."""
    if isinstance(batch, torch.Tensor):
        if not batch.is_cpu or not is_dense(batch):
            return batch
        # torch pins into the same strides, which it cannot write to if they overlap, as those of `expand` do.
        return with_sizes((batch if batch.is_contiguous() else batch.clone()).pin_memory(), sizes_of(batch))
    return batch.pin_memory() if hasattr(type(batch), "pin_memory") else _over_parts(pin, batch)


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Returns the batch on `device`. An object with a `to` method, such as a PackedSequence, moves itself."""
    if isinstance(batch, torch.Tensor):
        return with_sizes(batch.to(device, non_blocking=device.type == "cuda"), sizes_of(batch))
    if hasattr(type(batch), "to") and not isinstance(batch, Mapping):
        return batch.to(device)
    return _over_parts(partial(to_device, device=device), batch)


def _over_parts(function: Callable[[Batch], Batch], batch: Batch) -> Batch:
    parts = children(batch)
    return batch if parts is None else rebuild(batch, {key: function(part) for key, part in parts.items()})


class Preparer:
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


def prepare_ahead(
    batches: Iterator[tuple[Step, Batch]], device: torch.device, prepare: Preparer
) -> Generator[tuple[Step, Batch], None, None]:
    """Prepares each batch on a side CUDA stream while the caller works on the one before."""
    side = _side_stream(torch.cuda.current_device() if device.index is None else device.index)

    def start(step: Step, batch: Batch) -> tuple[Step, Batch, torch.cuda.Event]:
        # The memory that this batch gets may be an earlier batch's, which the caller's stream must have done with.
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            return step, prepare(step, batch), side.record_event()

    for step, batch, ready in taken_ahead((start(*each) for each in batches), 1):
        torch.cuda.current_stream(device).wait_event(ready)
        yield step, batch


@cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """All passes share this stream, since the allocator reuses memory only on the stream that first had it."""
    return torch.cuda.Stream(device_index)
