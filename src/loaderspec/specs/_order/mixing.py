"""Orders over several sources, whose rows are numbered end to end."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from loaderspec._errors import DataError, listing, warn
from loaderspec.specs._batch import even_bounds, offsets_of
from loaderspec.specs._order.base import Order, OrderName, OrderRequest
from loaderspec.specs._order.blocks import Blocks
from loaderspec.specs._order.course import Course, Epochs, Track
from loaderspec.specs._order.hashing import make_key
from loaderspec.specs._order.lengths import Lengths
from loaderspec.specs._order.plan import Draws, Plan, RowWeights
from loaderspec.specs._order.quotas import Quotas, Stage
from loaderspec.specs._order.rows import group_by, part_of
from loaderspec.specs._order.seating import InTurns, Seating, spread_turns
from loaderspec.specs._order.weights import Weighted, with_weights

# A source without blocks is spread evenly over a batch, by so many benches.
_BENCHES = 64
# More draws than any run makes.
_NEVER = 1 << 48


def mixed(parts: Mapping[str, Plan], shuffles: Sequence[bool], stages: Sequence[Stage], epoch_rows: int | None) -> Plan:
    """Plans draws from named sources by weight. One that `shuffles` marks False is always read in its stored order."""
    draws = Mixed(tuple(parts.values()), tuple(shuffles), tuple(stages), tuple(parts))
    max_tokens = min((part.max_tokens for part in draws.parts if part.max_tokens), default=None)
    return replace(_side_by_side(draws.parts), draws=draws, epoch_rows=epoch_rows, max_tokens=max_tokens)


def concatenated(parts: Sequence[Plan]) -> Plan:
    """Plans an epoch that consists of one epoch of each source."""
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
    widest = max((part.blocks for part in parts if part.blocks), key=lambda blocks: blocks.window, default=None)
    if widest is None:
        return None
    # A source without blocks is cut into a window's worth, so that it is spread over the lanes like the others.
    bounds = [part.blocks.bounds if part.blocks else even_bounds(part.size, widest.window) for part in parts]
    bases = offsets_of(np.array([part.size for part in parts]))
    return widest._replace(bounds=np.unique(np.concatenate([base + np.array(own) for base, own in zip(bases, bounds)])))


@dataclass(frozen=True)
class Mixed:
    """Each source keeps its own order and its share of the draws: by `stages`, or else by the size of its epochs.

    Keeping some rows acts within each source, and leaves the shares as they are.
    """

    parts: tuple[Plan, ...]
    shuffles: tuple[bool, ...]
    stages: tuple[Stage, ...] | None
    # Only a mixture's sources have names. Those of a concatenation have none.
    names: tuple[str, ...] | None = None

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
        return MixedOrder(self, plan.epoch_size, request)

    def among(self, rows: np.ndarray) -> Draws:
        each = zip(self.parts, np.split(rows, rows.searchsorted(self.bounds[1:-1])), self.bounds)
        return replace(self, parts=tuple(part.among(own - base) for part, own, base in each))

    def taking(self, rows: np.ndarray) -> Draws:
        """Keeps each source's share, as a weight on those of its rows that are taken."""
        if self.has_stages:
            raise DataError(
                "A mixture's stages cannot be kept for rows that are out of order. Use split.spec, or sort them."
            )
        distinct, places, copies = np.unique(rows, return_inverse=True, return_counts=True)
        return Weighted(RowWeights((self.among(distinct).chances() / copies)[places]))

    def chances(self) -> np.ndarray:
        """Returns each row's chance, on average over the stages."""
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
            parts=tuple(with_weights(part, RowWeights(own, share=weights.share)) for part, own in each),
            stages=tuple(Stage(start, tuple(np.multiply(shares, means).tolist())) for start, shares in self.schedule),
        )

    def stand_in(self, row: int, chance: float, allowed: np.ndarray | None) -> int:
        source = part_of(self.bounds, row)
        start, stop = self.bounds[source : source + 2].tolist()
        return start + self.parts[source].stand_in(
            row - start, chance, None if allowed is None else allowed[start:stop]
        )


class MixedOrder(Order):
    """Deals draws among the tracks of its `course`, each of which goes through its own order."""

    def __init__(self, mix: Mixed, size: int, request: OrderRequest) -> None:
        super().__init__(size, request)
        course = request.course or _course_as_written(mix)
        first_end = size
        if request.drop_last and size > self.batch_size:
            # An epoch draws only what it hands out, so that drop_last costs no source a row.
            self.size -= size % self.batch_size
            first_end = self.size - (self.size - course.start.rows) % self.batch_size
        self.epochs = Epochs(course.start, first_end, self.size)
        self.bounds, self.is_end_to_end = mix.bounds, mix.stages is None and not request.shuffle
        self.tracks = course.tracks
        self.sources = {
            number: order_of_track(mix, request, number, track)
            for number, track in enumerate(course.tracks)
            if track.place is not None and mix.parts[track.place].has_rows_to_draw
        }
        self.stages = list(map(self._without_empty_sources, course.stages))
        self.course = replace(course, stages=tuple(self.stages))
        self.quotas = self.course.quotas()
        if any(order.seating for order in self.sources.values()):
            evenly = InTurns((spread_turns(_BENCHES) + 0.5) / _BENCHES, np.ones(_BENCHES, np.int64))
            self.seating = _SeatedTogether(
                self.quotas, {at: order.seating or evenly for at, order in self.sources.items()}
            )

    def _without_empty_sources(self, stage: Stage) -> Stage:
        empty = [source for source, weight in enumerate(stage.weights) if weight and source not in self.sources]
        weights = tuple(0 if source in empty else weight for source, weight in enumerate(stage.weights))
        if not any(weights):
            raise DataError(f"No row is left to draw from row {stage.start} on. Keep some, or change the weights.")
        if empty:
            names = listing(self.tracks[source].name for source in empty)
            warn(f"No row is left to draw of source {names}, so the others share its weight.")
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
        """Returns how many draws it takes until a source has had `own_draws`, or 0 if it never does."""
        draws = bisect_left(
            range(_NEVER), own_draws, self.stages[0].start, key=lambda total: self.quotas.counts_at(total)[source]
        )
        return draws % _NEVER

    def rows_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        draws = self.epochs.drawn_before(epoch) + positions
        sources, earlier = self._in_turns(draws) if self.is_end_to_end else self.quotas.deal(draws)
        rows = np.empty(len(draws), np.int64)
        for source, slots in group_by(sources):
            rows[slots] = self.rows_of(source, earlier[slots])
        return rows

    def rows_of(self, source: int, earlier: np.ndarray) -> np.ndarray:
        """Returns the rows that a track gives after so many `earlier` ones."""
        track = self.tracks[source]
        return self.bounds[track.place] + self.sources[source].rows_across_epochs(track.own_draws(earlier))

    def _in_turns(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Does what `Quotas.deal` does, but each source gives a whole epoch before the next has its turn."""
        sizes = np.array(self.stages[0].weights, np.int64)
        starts = offsets_of(sizes)
        rounds, within = np.divmod(draws, starts[-1])
        sources = part_of(starts, within)
        return sources, rounds * sizes[sources] + within - starts[sources]


def order_of_track(mix: Mixed, request: OrderRequest, number: int, track: Track) -> Order:
    """Returns the order in which a source that is present gives its rows, pass after pass."""
    assert track.place is not None
    seed = request.seed if track.began_alone else make_key("source", request.seed, number)
    return mix.parts[track.place].order(OrderRequest(seed, request.shuffle and mix.shuffles[track.place]))


def _course_as_written(mix: Mixed) -> Course:
    for time in (stage.start for stage in mix.schedule if isinstance(stage.start, str)):
        raise DataError(
            f"A stage starts at {time}, but its mixture lies within another or within a concat, and only the "
            "outermost goes by the run's clock. Give that start as a number of rows."
        )
    names = mix.names or map(str, range(len(mix.parts)))
    return Course(tuple(Track(name, place) for place, name in enumerate(names)), mix.schedule)


class _SeatedTogether:
    """Seats all sources' benches. Those at one place go by source, so neighbouring ranks share few sources' blocks."""

    def __init__(self, quotas: Quotas, sources: dict[int, Seating]) -> None:
        self._quotas, self._sources = quotas, list(sources.items())
        self.places = np.concatenate([seating.places for seating in sources.values()])
        self._first_benches = offsets_of(np.array([len(seating.places) for seating in sources.values()]))

    def counts(self, draws: np.ndarray) -> np.ndarray:
        by_source = self._quotas.counts(draws)
        return np.concatenate([seating.counts(by_source[:, source]) for source, seating in self._sources], axis=1)

    def draws(self, benches: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        draws = np.empty(len(benches), np.int64)
        for at, slots in group_by(part_of(self._first_benches, benches)):
            source, seating = self._sources[at]
            own = seating.draws(benches[slots] - self._first_benches[at], earlier[slots])
            draws[slots] = self._quotas.draws(source, own)
        return draws
