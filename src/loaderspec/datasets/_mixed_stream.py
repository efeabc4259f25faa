"""A mixture with a stream among its sources, which is a stream too, and an endless one."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError
from loaderspec._operations import source_of
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Sample
from loaderspec.specs._contract import (
    Schedule,
    Stream,
    StreamMixture,
    Traits,
    check_agree,
    draw_item_key,
    merged,
    plan_of,
    source_fingerprints,
)
from loaderspec.specs._order import Course, OrderRequest, Rows, Track
from loaderspec.specs._runtime import KEEPS_BLOCKS, plan_beside_a_stream

_TURNS_DEALT_AT_ONCE = 4096
_FEWEST_ROWS_AHEAD, _MOST_ROWS_AHEAD = 64, 1 << 17

# Where a source is: the seed of its order, its pass over a stream, and the rows read. Reading updates it.
_Place = dict[str, Any]


class MixedStream(StreamMixture):
    """Draws rows by weight. If all its streams have a state, so does it, and it resumes without a replay.

    Its state has a place for each track of its course, so also for a source that has been dropped.
    """

    def __init__(self, specs: Mapping[str, DataloaderSpec], stages: Schedule, shuffle: bool) -> None:
        super().__init__(source=None)
        self.names, self.stages, self._datasets = list(specs), stages, [spec.dataset for spec in specs.values()]
        self.parts = [
            _Streamed(spec) if isinstance(spec.dataset, IterableDataset) else _Indexed(spec, name, shuffle)
            for name, spec in specs.items()
        ]
        check_agree([part.source.traits for part in self.parts], self.names.__getitem__)
        are_shuffled = [isinstance(part, _Indexed) and part.shuffle for part in self.parts]
        self.options = {"sources shuffled": are_shuffled}
        self.order_names = ["shuffled" if is_shuffled else "sequential" for is_shuffled in are_shuffled]
        self._course = Course(tuple(Track(name, place) for place, name in enumerate(specs)), tuple(stages))
        self._epoch = 0
        self._restored: dict[str, Any] | None = None
        self._live: dict[str, Any] = {}

    @property
    def datasets(self) -> list[Any]:
        return self._datasets

    @property
    def traits(self) -> Traits:
        return replace(merged([part.source.traits for part in self.parts]), is_endless=True)

    def fingerprint(self) -> dict[str, Any]:
        return {**source_fingerprints(self.datasets), "weights": self.stages}

    def follow(self, course: Course) -> None:
        self._course = course

    def __iter__(self) -> Iterator[Sample]:
        for time in (stage.start for stage in self._course.stages if isinstance(stage.start, str)):
            raise DataError(f"A stage starts at {time}, but only the outermost mixture has the run's clock. Give rows.")
        # The Loader has just seeded torch by its seed and the epoch.
        places = [{"seed": draw_item_key(), "pass": 0, "read": 0, KEEPS_BLOCKS: True} for _ in self._course.tracks]
        self._live, self._restored = self._restored or {"drawn": 0, "places": []}, None
        self._live["places"] += places[len(self._live["places"]) :]
        return self._rows(self._live)

    @property
    def _parts_by_track(self) -> list["_Streamed | _Indexed | _Dropped"]:
        return [_Dropped() if track.place is None else self.parts[track.place] for track in self._course.tracks]

    def _rows(self, live: dict[str, Any]) -> Iterator[Sample]:
        sources = [_caught_up(part, place, self._epoch) for part, place in zip(self._parts_by_track, live["places"])]
        quotas = self._course.quotas()
        for start in count(live["drawn"], _TURNS_DEALT_AT_ONCE):
            for source in quotas.deal(np.arange(start, start + _TURNS_DEALT_AT_ONCE))[0].tolist():
                live["drawn"] += 1
                yield next(sources[source])

    def passes(self, course: Course, drawn: Sequence[int], bookmark: dict[str, Any] | None) -> dict[int, float]:
        places, found = ((bookmark or {}).get("state") or {}).get("places", []), {}
        for number, at in ((number, track.place) for number, track in enumerate(course.tracks)):
            if at is not None and isinstance(part := self.parts[at], _Indexed):
                found[at] = drawn[number] / plan_of(part.source).epoch_size
            elif at is not None and number < len(places):
                found[at] = places[number]["pass"]
        return found

    def bookmark_from_alone(self, bookmark: dict[str, Any]) -> dict[str, Any]:
        if bookmark["state"] is None:
            return bookmark
        place = {"seed": 0, "pass": 0, "read": bookmark["read"], "state": bookmark["state"], KEEPS_BLOCKS: True}
        return {**bookmark, "state": {"drawn": bookmark["read"], "places": [place]}}

    @property
    def owners(self) -> tuple[Any, Any]:
        each = [part.source.owners if isinstance(part, _Streamed) else (part.dataset, None) for part in self.parts]
        return [by_row for by_row, _ in each], [by_pass for _, by_pass in each]

    def announce_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    @property
    def has_state(self) -> bool:
        return all(part.source.has_state for part in self.parts if isinstance(part, _Streamed))

    def state(self) -> dict[str, Any]:
        if self._restored is not None:
            return copy.deepcopy(self._restored)
        places = [part.saved(place) for part, place in zip(self._parts_by_track, self._live["places"])]
        return {**self._live, "places": places}

    def starting_state(self) -> None:
        return None

    def restore(self, state: dict[str, Any] | None) -> None:
        self._restored = copy.deepcopy(state)


def _caught_up(part: "_Streamed | _Indexed | _Dropped", place: _Place, epoch: int) -> Iterator[Sample]:
    """Yields a source's rows, but not those that a replay had to pass over while it was dropped."""
    yield from islice(part.rows(place, epoch), 0 if isinstance(part, _Dropped) else place.pop("behind", 0), None)


class _Dropped:
    """Stands for a source that is gone. Only a replay draws from it, and throws those rows away."""

    def saved(self, place: _Place) -> _Place:
        return dict(place)

    def rows(self, place: _Place, epoch: int) -> Iterator[Sample]:
        while True:
            place["behind"] = place.get("behind", 0) + 1
            yield None


class _Streamed:
    """Reads a stream, pass after pass. One with a state is rewound whenever it does not start again by itself."""

    def __init__(self, spec: DataloaderSpec) -> None:
        self.source = Stream.of(spec.dataset)
        if getattr(spec.dataset, "sharded", False):
            raise DataError("A sharded stream cannot be mixed: every rank must see the same rows. Pass it unsharded.")
        self.starting_state = self.source.starting_state()

    def saved(self, place: _Place) -> _Place:
        """A restored state stays in the place until this stream's first turn."""
        return {**place, "state": self.source.state()} if place["read"] and "state" not in place else dict(place)

    def rows(self, place: _Place, epoch: int) -> Iterator[Sample]:
        self.source.restore(self.starting_state)
        while True:
            self.source.announce_epoch(epoch + place["pass"])
            if "state" in place:
                self.source.restore(place.pop("state"))
            yield from self._counted(place)
            if not place["read"] and self.source.has_state:
                self.source.restore(self.starting_state)
                self.source.announce_epoch(epoch + place["pass"])
                yield from self._counted(place)
            if not place["read"]:
                raise DataError(
                    "A source of the mixture is empty, or cannot start again. Pass a function that makes it."
                )
            place.update({"pass": place["pass"] + 1, "read": 0})
            # The next pass starts from this one's end, and not from a state that a resume has left in the stream.
            self.source.restore(None if self.starting_state is None else self.source.state())

    def _counted(self, place: _Place) -> Iterator[Sample]:
        for row in self.source:
            place["read"] += 1
            yield row


class _Indexed:
    """Reads a dataset, pass after pass."""

    def __init__(self, spec: DataloaderSpec, name: str, shuffle: bool) -> None:
        self.dataset, self.source = spec.dataset, source_of(spec, f"Source {name}").dataset
        self.shuffle = shuffle and spec.shuffle
        if plan_of(self.source).max_tokens:
            raise DataError(
                f"Source {name} has max_tokens, which a mixture with a stream cannot keep: a stream's lengths are not "
                "known ahead. Leave out max_tokens, and lower the batch size instead."
            )

    def saved(self, place: _Place) -> _Place:
        return dict(place)

    def rows(self, place: _Place, epoch: int) -> Iterator[Sample]:
        plan = plan_beside_a_stream(self.source, place)
        order = plan.order(OrderRequest(place["seed"], self.shuffle))
        # Reading a block's worth of rows at once costs a block's memory, and decodes each block once for all of them.
        block_rows = 0 if plan.blocks is None else int(np.diff(plan.blocks.bounds).max())
        ahead = min(max(_FEWEST_ROWS_AHEAD, block_rows), _MOST_ROWS_AHEAD)
        for start in count(place["read"], ahead):
            for sample in self._samples(order.rows_across_epochs(np.arange(start, start + ahead))):
                place["read"] += 1
                yield sample

    def _samples(self, indices: np.ndarray) -> Iterator[Sample]:
        if self.source.is_random:
            # Each draws from the generators as the stream has seeded them for that row.
            return (self.dataset[index] for index in indices.tolist())
        return iter(self.source.samples(Rows.keyed_by_index(indices, in_order=not self.shuffle)))
