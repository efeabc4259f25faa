"""Summing microbatches along the tree under FSDP, where no rank has room for a whole partial sum.

Ranks take microbatches in turn, so each round of backward passes yields the tree's next leaves, in order. In place of a
reduce-scatter, a rank is sent its own slice of every one of them, and builds the tree for that slice.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional

from loaderspec.trainer._exact.exchange import NOTHING, Terms
from loaderspec.trainer._exact.refusals import refusal
from loaderspec.trainer._exact.tree import PartialSums
from loaderspec.trainer._replicas import drop_unused_gradients
from loaderspec.trainer._sharding import Unit

_Pairs = tuple[list[int], list[int]]


class _Branch(NamedTuple):
    """A partial sum that is being planned: the leaf whose memory will hold it, and how many additions deep it is."""

    leaf: int
    depth: int


@lru_cache(maxsize=256)
def _additions(count: int, leaves: range) -> tuple[list[_Pairs], list[tuple[range, int]]]:
    """Plans the tree over these leaves: each level's pairs to add, then the spans left and the leaves holding them."""
    levels: dict[int, _Pairs] = {}

    def add(left: _Branch, right: _Branch) -> _Branch:
        depth = 1 + max(left.depth, right.depth)
        lefts, rights = levels.setdefault(depth, ([], []))
        lefts.append(left.leaf)
        rights.append(right.leaf)
        return _Branch(left.leaf, depth)

    tree = PartialSums(count, add)
    for place, index in enumerate(leaves):
        tree.push(range(index, index + 1), _Branch(place, 0))
    return [levels[depth] for depth in sorted(levels)], [(span, each.leaf) for span, each in zip(tree.spans, tree.sums)]


def _add(earlier: torch.Tensor | None, later: torch.Tensor | None) -> torch.Tensor | None:
    return later if earlier is None else earlier if later is None else earlier.add_(later)


class SliceSums:
    """This rank's slice of the sum of `count` tensors. Ranks that hold the same shard each sum a part of it."""

    def __init__(self, count: int, dtype: torch.dtype, replicas: dist.ProcessGroup | None) -> None:
        self._count, self._dtype, self._replicas = count, dtype, replicas
        self._tree = PartialSums(count, _add)
        self.rounds, self._shard_size = 0, 0

    def push(self, shards: torch.Tensor | None) -> None:
        """Takes this rank's leaf of the next round, with a row for each shard, or None if no rank has a value."""
        world_size = dist.get_world_size()
        leaves = range(self.rounds * world_size, min(self._count, (self.rounds + 1) * world_size))
        levels, spans = _additions(self._count, leaves)
        self.rounds += 1
        if shards is None:
            for span, _ in spans:
                self._tree.push(span, None)
            return
        self._shard_size, copies = shards.shape[1], world_size // len(shards)
        if copies > 1:
            padded = functional.pad(shards, (0, -self._shard_size % copies))
            shards = padded.view(len(shards), copies, -1).transpose(0, 1).reshape(world_size, -1).contiguous()
        received = torch.empty_like(shards)
        dist.all_to_all_single(received, shards)
        slices = received.to(self._dtype).unbind()
        for lefts, rights in levels:
            torch._foreach_add_([slices[at] for at in lefts], [slices[at] for at in rights])
        for span, at in spans:
            # A view would keep all that was received alive.
            self._tree.push(span, slices[at].clone())

    def total(self) -> torch.Tensor | None:
        """Returns this rank's whole shard of the sum, once every round has been pushed."""
        own = self._tree.sums.pop()
        if own is None or self._replicas is None or self._replicas.size() == 1:
            return own
        shard = own.new_empty(self._replicas.size() * len(own))
        dist.all_gather_into_tensor(shard, own, group=self._replicas)
        return shard[: self._shard_size]


class TermsInTurn:
    """The sums of what every rank holds whole: the parameters that FSDP leaves alone, and statistics."""

    def __init__(self, count: int, like: Mapping[str, torch.Tensor]) -> None:
        self._by_dtype: dict[torch.dtype, dict[str, torch.Tensor]] = {}
        for name, tensor in like.items():
            self._by_dtype.setdefault(tensor.dtype, {})[name] = tensor
        self._sums = {dtype: SliceSums(count, dtype, dist.group.WORLD) for dtype in self._by_dtype}

    def add(self, index: int | None, terms: Terms) -> None:
        """Takes this rank's terms of the next round. Every rank calls it in every round, with filler too."""
        for dtype, like in self._by_dtype.items():
            flat = [
                terms[name] if name in terms else item.new_full([item.numel()], NOTHING) for name, item in like.items()
            ]
            self._sums[dtype].push(torch.cat(flat)[None])

    def total(self, wanted: Mapping[str, torch.Tensor]) -> Terms:
        found: Terms = {}
        for dtype, like in self._by_dtype.items():
            flat = self._sums[dtype].total()
            assert flat is not None
            found |= zip(like, flat.split([item.numel() for item in like.values()]))
        return {name: found[name].clone() for name in wanted}


class ShardedGradients:
    """Takes the gradients of FSDP's units during the backward passes of one step."""

    def __init__(self, units: list[Unit], count: int) -> None:
        self._sums = {unit: SliceSums(count, unit.dtype, unit.replicas) for unit in units}
        self._round, self._used = 0, set[torch.Tensor]()
        # While it is set, a backward pass is the same on all ranks, and belongs to no microbatch.
        self.are_shared = False
        self._shared: dict[Unit, torch.Tensor] = {}
        self._diversions = ExitStack()
        for unit in units:
            unit.used.clear()
            self._diversions.enter_context(unit.diverted_to(partial(self._receive, unit)))

    def _receive(self, unit: Unit, shards: torch.Tensor) -> None:
        if self.are_shared:
            self._shared[unit] = shards[dist.get_rank() % unit.shards].to(unit.dtype, copy=True)
        elif self._sums[unit].rounds > self._round:
            raise refusal("reentrant checkpointing of a layer that runs twice", "Checkpoint with use_reentrant=False")
        else:
            self._sums[unit].push(shards)

    def end_pass(self, is_filler: bool) -> None:
        """Notes which parameters a backward pass has used, and gives the units that it did not reach an empty leaf."""
        for unit, sums in self._sums.items():
            self._used |= set() if is_filler else unit.used
            unit.used.clear()
            if not self.are_shared and sums.rounds == self._round:
                sums.push(None)
        self._round += not self.are_shared

    def finish(self, device: torch.device) -> None:
        """Gives the parameters their sums. One that no microbatch used gets no gradient."""
        for unit, sums in self._sums.items():
            if (shard := _add(sums.total(), self._shared.pop(unit, None))) is not None:
                unit.set_gradient(shard)
        drop_unused_gradients([item for unit in self._sums for item in unit.parameters], self._used, device)

    def close(self) -> None:
        self._diversions.close()
