"""Orders over several sources, whose rows are numbered end to end."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from loaderspec._errors import DataError, listing, warn
from loaderspec.specs._batch import even_bounds, offsets_of
from loaderspec.specs._order.base import Order, OrderName, OrderRequest
from loaderspec.specs._order.blocks import Blocks
from loaderspec.specs._order.hashing import make_key
from loaderspec.specs._order.lengths import Lengths
from loaderspec.specs._order.plan import Draws, Plan, RowWeights
from loaderspec.specs._order.quotas import Stage, assign, draws_by_source
from loaderspec.specs._order.rows import group_by, part_of
from loaderspec.specs._order.weights import with_weights

_NUDGE = 2.0**-32
# More draws than any run makes.
_NEVER = 1 << 48


def mixed(parts: Sequence[Plan], shuffles: Sequence[bool], stages: Sequence[Stage], epoch_rows: int | None) -> Plan:
    """Sources drawn from by weight, within the smallest of their token budgets.

    A source that `shuffles` marks False is always read in its stored order.
    """
    draws = Mixed(tuple(parts), tuple(shuffles), tuple(stages))
    max_tokens = min((part.max_tokens for part in parts if part.max_tokens), default=None)
    return replace(_side_by_side(parts), draws=draws, epoch_rows=epoch_rows, max_tokens=max_tokens)


def concatenated(parts: Sequence[Plan]) -> Plan:
    """An epoch of each source, as one epoch."""
    bucket, max_tokens = any(part.bucket for part in parts), parts[0].max_tokens
    plan = replace(_side_by_side(parts), bucket=bucket, max_tokens=max_tokens, blocks=_joined_blocks(parts))
    if len({part.max_tokens for part in parts}) > 1:
        found = listing(part.max_tokens for part in parts)
        raise DataError(f"The sources differ in max_tokens ({found}), but a batch has one budget. Give all the same.")
    if plan.bucket and plan.lengths is None:
        raise DataError(
            "Some sources are batched by length, but the lengths of others are not known. Wrap those in "
            "bucketed.spec, or set bucket=False."
        )
    if all(part.sees_each_once for part in parts):
        return plan
    return replace(plan, draws=Mixed(tuple(parts), (True,) * len(parts), stages=None))


def _side_by_side(parts: Sequence[Plan]) -> Plan:
    lengths = [part.lengths for part in parts if part.lengths is not None]
    return Plan(
        sum(part.size for part in parts),
        lengths=(lambda: Lengths.joined([find() for find in lengths])) if len(lengths) == len(parts) else None,
    )


def _joined_blocks(parts: Sequence[Plan]) -> Blocks | None:
    window = max((part.blocks.window for part in parts if part.blocks), default=0)
    if not window:
        return None
    # A source without blocks is cut into a window's worth, so that it is spread over the lanes like the others.
    bounds = [part.blocks.bounds if part.blocks else even_bounds(part.size, window) for part in parts]
    bases = offsets_of(np.array([part.size for part in parts]))
    joined = np.unique(np.concatenate([base + np.array(own) for base, own in zip(bases, bounds)]))
    kinds = [(part.blocks.keeps_lanes, part.blocks.is_spread) for part in parts if part.blocks]
    return Blocks(joined, window, *map(any, zip(*kinds)))


@dataclass(frozen=True)
class Mixed:
    """Each source keeps its own order and its share of the draws: by `stages`, or else by the size of its epochs.

    Keeping some rows acts within each source, and leaves the shares as they are.
    """

    parts: tuple[Plan, ...]
    shuffles: tuple[bool, ...]
    stages: tuple[Stage, ...] | None

    @property
    def schedule(self) -> tuple[Stage, ...]:
        return self.stages or (Stage(0, tuple(part.epoch_size for part in self.parts)),)

    @property
    def has_stages(self) -> bool:
        """Whether its weights, or those of a mixture within, change during a run."""
        return len(self.schedule) > 1 or any(
            isinstance(part.draws, Mixed) and part.draws.has_stages for part in self.parts
        )

    @property
    def bounds(self) -> np.ndarray:
        return offsets_of(np.array([part.size for part in self.parts]))

    @property
    def epoch_size(self) -> int:
        return sum(part.size if self.stages else part.epoch_size for part in self.parts)

    @property
    def has_rows_to_draw(self) -> bool:
        return any(part.has_rows_to_draw for part in self.parts)

    def order(self, plan: Plan, request: OrderRequest) -> Order:
        return _MixedOrder(self, plan.epoch_size, request)

    def among(self, rows: np.ndarray) -> Draws:
        each = zip(self.parts, np.split(rows, rows.searchsorted(self.bounds[1:-1])), self.bounds)
        return replace(self, parts=tuple(part.among(own - base) for part, own, base in each))

    def chances(self) -> np.ndarray:
        """On average over the stages."""
        shares = sum(np.divide(stage.weights, sum(stage.weights) or 1) for stage in self.schedule)
        return np.concatenate([share * part.chances() for share, part in zip(np.atleast_1d(shares), self.parts)])

    def weighed(self, weights: RowWeights) -> Draws:
        factors = weights.weights
        if weights.classes is not None:
            if self.has_stages:
                warn("Classes are balanced over a mixture's stages together. To balance each, balance the sources.")
            factors = weights.balanced(self.chances())
        each = list(zip(self.parts, np.split(factors, self.bounds[1:-1])))
        means = [math.fsum(part.chances() * own) for part, own in each]
        return replace(
            self,
            parts=tuple(with_weights(part, RowWeights(own)) for part, own in each),
            stages=tuple(Stage(start, tuple(np.multiply(shares, means).tolist())) for start, shares in self.schedule),
        )

    def stand_in(self, row: int, chance: float, allowed: np.ndarray | None) -> int:
        source = part_of(self.bounds, row)
        start, stop = self.bounds[source : source + 2].tolist()
        return start + self.parts[source].stand_in(
            row - start, chance, None if allowed is None else allowed[start:stop]
        )


class _MixedOrder(Order):
    def __init__(self, mix: Mixed, size: int, request: OrderRequest) -> None:
        super().__init__(size, request)
        if request.drop_last and size > self.batch_size:
            # An epoch draws only what it hands out, so that drop_last costs no source a row.
            self.size -= size % self.batch_size
        self.bounds, self.is_end_to_end = mix.bounds, mix.stages is None and not request.shuffle
        self.sources = {
            source: part.order(OrderRequest(make_key("source", request.seed, source), request.shuffle and shuffles))
            for source, (part, shuffles) in enumerate(zip(mix.parts, mix.shuffles))
            if part.has_rows_to_draw
        }
        self.stages = list(map(self._without_empty_sources, mix.schedule))
        self.has_lanes = any(order.has_lanes for order in self.sources.values())

    def _without_empty_sources(self, stage: Stage) -> Stage:
        empty = [source for source, weight in enumerate(stage.weights) if weight and source not in self.sources]
        weights = tuple(0 if source in empty else weight for source, weight in enumerate(stage.weights))
        if not any(weights):
            raise DataError(f"No row is left to draw from row {stage.start} on. Keep some, or change the weights.")
        if empty:
            warn(f"No row is left to draw of source {listing(empty)}, so the others share its weight.")
        return Stage(stage.start, weights)

    @property
    def name(self) -> OrderName:
        sources = ", ".join(str(order.name) for order in self.sources.values())
        return OrderName(f"mixture of {self.size} rows an epoch ({sources})")

    @property
    def stage_starts(self) -> list[int]:
        nested = (
            self._draws_until(source, start)
            for source, order in self.sources.items()
            for start in order.stage_starts
            if start
        )
        return sorted({*(start for start, _ in self.stages), *nested})

    def _draws_until(self, source: int, own_draws: int) -> int:
        """How many draws it takes until a source has had so many. 0 if it never does."""
        draws = bisect_left(range(_NEVER), own_draws, key=lambda total: draws_by_source(total, self.stages)[source])
        return draws % _NEVER

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        draws = epoch * self.size + positions
        sources, earlier = self._in_turns(draws) if self.is_end_to_end else assign(draws, self.stages)
        rows = np.empty(len(draws), np.int64)
        for source, slots in group_by(sources):
            rows[slots] = self.bounds[source] + self.sources[source].rows_across_epochs(earlier[slots])
        return rows

    def lanes_at(self, draws: np.ndarray) -> np.ndarray:
        sources, earlier = self._in_turns(draws) if self.is_end_to_end else assign(draws, self.stages)
        lanes = np.empty(len(draws))
        for source, slots in group_by(sources):
            # With the sources of a lane in a fixed order, two neighbouring ranks share the blocks of fewer.
            lanes[slots] = self.sources[source].lanes_at(earlier[slots]) + source * _NUDGE
        return lanes

    def _in_turns(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Like `assign`, but each source gives a whole epoch before the next has its turn."""
        sizes = np.array(self.stages[0].weights, np.int64)
        starts = offsets_of(sizes)
        rounds, within = np.divmod(draws, starts[-1])
        sources = part_of(starts, within)
        return sources, rounds * sizes[sources] + within - starts[sources]
