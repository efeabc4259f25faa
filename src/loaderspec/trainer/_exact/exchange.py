"""Finishing the tree across ranks. Each rank sums one slice of a bucket for all, as in an all-reduce."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist

from loaderspec.trainer._exact.tree import PartialSums, spans_by_rank

# Flat tensors by name. One that is absent counts as zero.
Terms = dict[str, torch.Tensor]

_BUCKET_BYTES = 8 << 20
# On many ranks a bucket grows, so that its messages stay worth sending.
_LEAST_SLICE_BYTES = 256 << 10
# Adding it changes no number, whereas +0.0 would turn -0.0 into +0.0.
NOTHING = -0.0


class _Segment(NamedTuple):
    name: str
    start: int
    stop: int


def add_terms(earlier: Terms, later: Terms) -> Terms:
    """Adds the later terms to the earlier ones in place, and returns those."""
    for name, term in later.items():
        earlier[name] = earlier[name].add_(term) if name in earlier else term
    return earlier


class TermsInStretches:
    """The sums of a step in which each rank runs a stretch of the microbatches, and ranks meet only at the end."""

    def __init__(self, count: int) -> None:
        self._count, self._tree = count, PartialSums(count, add_terms)

    def add(self, index: int | None, terms: Terms) -> None:
        """Takes the terms of the microbatch at `index`, and drops those of filler, whose index is None."""
        if index is not None:
            self._tree.push(range(index, index + 1), terms)

    def total(self, wanted: Mapping[str, torch.Tensor]) -> Terms:
        own, self._tree.sums = self._tree.sums, []
        return sum_over_ranks(own, self._count, wanted)


def sum_over_ranks(own: list[Terms], count: int, like: Mapping[str, torch.Tensor]) -> Terms:
    """Returns the sum of all `count` microbatches from this rank's partial sums, and overwrites the first of those.

    `like` is the same on all ranks: for each term that any of them has, a tensor of its size, dtype and device.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return own[0]
    first = own[0] if own else {}
    total = {name: tensor.new_empty(tensor.numel()) for name, tensor in like.items() if name not in first} | first
    for bucket in _buckets(total, max(_BUCKET_BYTES, dist.get_world_size() * _LEAST_SLICE_BYTES)):
        _sum_bucket(bucket, own, count, total)
    return total


def _buckets(terms: Terms, most_bytes: int) -> Iterator[list[_Segment]]:
    """Yields the segments that travel together, which have one dtype. A large tensor spreads over several buckets."""
    for dtype in sorted({term.dtype for term in terms.values()}, key=str):
        bucket: list[_Segment] = []
        room = capacity = most_bytes // dtype.itemsize
        for name in sorted(name for name, term in terms.items() if term.dtype == dtype):
            start, size = 0, len(terms[name])
            while start < size:
                stop = min(size, start + room)
                bucket.append(_Segment(name, start, stop))
                start, room = stop, room - (stop - start)
                if not room:
                    yield bucket
                    bucket, room = [], capacity
        if bucket:
            yield bucket


def _sum_bucket(bucket: list[_Segment], own: list[Terms], count: int, total: Terms) -> None:
    world_size, sample = dist.get_world_size(), total[bucket[0].name]
    spans = spans_by_rank(count, world_size)
    sizes = [stop - start for _, start, stop in bucket]
    width = -(-sum(sizes) // world_size)

    packed = sample.new_empty(len(own), world_size * width)
    for row, terms in zip(packed, own):
        for (name, start, stop), place in zip(bucket, row[: sum(sizes)].split(sizes)):
            place.copy_(terms[name][start:stop]) if name in terms else place.fill_(NOTHING)
    by_receiver = packed.view(len(own), world_size, width).transpose(0, 1).reshape(-1, width).contiguous()
    received = sample.new_empty(sum(map(len, spans)), width)
    dist.all_to_all_single(received, by_receiver, [len(theirs) for theirs in spans], [len(own)] * world_size)

    tree = PartialSums(count, torch.Tensor.add_)
    for span, partial_sum in zip(chain(*spans), received):
        tree.push(span, partial_sum)
    [own_slice] = tree.sums
    whole = packed[0] if own else sample.new_empty(world_size * width)
    dist.all_gather_into_tensor(whole, own_slice)
    for (name, start, stop), summed in zip(bucket, whole[: sum(sizes)].split(sizes)):
        total[name][start:stop] = summed
