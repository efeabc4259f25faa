"""Telling which of a run's earlier sources each of today's is."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from loaderspec.specs._contract import (
    CHOICE_OF_ROWS,
    OPTIONS,
    ROW_WEIGHTS,
    Change,
    Fingerprint,
    Mixture,
    OwnData,
    View,
    as_saved,
    changes,
    fingerprint_of,
    without_options,
)
from loaderspec.specs._order import Track


def mixture_facts(fingerprint: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Returns the facts of each operation from the outermost down to a mixture, or none if they lead to no mixture."""
    path = [fingerprint]
    while "weights" not in path[-1]:
        if "source 0" not in path[-1] or "source 1" in path[-1]:
            return []
        path.append(path[-1]["source 0"])
    return path if "source 0" in path[-1] else []


def choices_around(fingerprint: Mapping[str, Any]) -> list[Any]:
    """Returns the hashes of the rows and weights that operations around a mixture have chosen."""
    names = CHOICE_OF_ROWS, ROW_WEIGHTS, "content"
    return [facts[name] for facts in mixture_facts(fingerprint) or [fingerprint] for name in names if name in facts]


class Source(NamedTuple):
    """One of today's sources. The only one of a spec that is no mixture has no name."""

    name: str | None
    facts: Fingerprint
    own_data: OwnData

    @property
    def known_by(self) -> dict[str, Any]:
        own = {"own_data": self.own_data.facts} if any(self.own_data.facts.values()) else {}
        return as_saved({"facts": self.facts, **own})


class Sources:
    """A dataset's sources, with what the users' datasets among them held when this was made."""

    def __init__(self, dataset: Any) -> None:
        self.mixture = mixture_within(dataset)
        self._own_data = list(map(OwnData, self.mixture.datasets)) if self.mixture else []

    def listed(self, fingerprint: Fingerprint, own_data: OwnData, is_mixture: bool) -> list[Source]:
        """Lists them, given the whole dataset's facts. Beneath `packed`, for one, a mixture is not the run's."""
        if self.mixture is None or not is_mixture:
            return [Source(None, fingerprint, own_data)]
        path, datasets = mixture_facts(fingerprint), self.mixture.datasets
        facts = (path[-1][f"source {at}"] if path else fingerprint_of(each) for at, each in enumerate(datasets))
        return list(map(Source, self.mixture.names, facts, self._own_data))


def mixture_within(dataset: Any) -> Mixture | None:
    """Returns the mixture that a dataset is, or that it wraps without anything beside it."""
    while not isinstance(dataset, Mixture):
        inner = dataset.given_datasets if isinstance(dataset, View) else []
        inner = dataset.datasets if isinstance(dataset, ConcatDataset) else inner
        inner = [dataset.dataset] if isinstance(dataset, Subset) else inner
        if len(inner) != 1:
            return None
        [dataset] = inner
    return dataset


class Matcher:
    """Finds each source's track: by its name, or else by its data.

    Args:
        drawn: How many rows each track has given, since stages that a source has not reached may change.
        ignored: The names of facts whose change does not count.
    """

    def __init__(self, tracks: Sequence[Track], drawn: Sequence[int], ignored: Collection[str]) -> None:
        self._tracks, self._drawn, self._ignored = tracks, drawn, ignored

    def changes(self, number: int, source: Source, of_rows_alone: bool = False) -> Iterator[Change]:
        """Yields how a source differs from a track's data. Operations that keep all its rows may be left aside."""
        known = self._tracks[number].known_by
        saved, facts = (_core(each) if of_rows_alone else each for each in (known["facts"], source.facts))
        for found in changes(saved, facts, self._drawn[number]), source.own_data.changes(known.get("own_data", {})):
            yield from (change for change in found if change.name not in self._ignored)

    def numbers(self, sources: Sequence[Source]) -> list[int | None]:
        """Returns the number of each source's track, or None for a new source."""
        found: list[int | None] = [None] * len(sources)
        # Of two tracks with one name, the one that was in use comes first.
        free = sorted(range(len(self._tracks)), key=lambda number: self._tracks[number].place is None)
        tests: list[Callable[[int, Source], bool]] = [
            self._is_same,
            self._is_renamed,
            self._is_rewrapped,
            self._is_edited,
        ]
        for test in tests:
            for place in (place for place, number in enumerate(found) if number is None):
                found[place] = number = next((number for number in free if test(number, sources[place])), None)
                if number is not None:
                    free.remove(number)
        return found

    def _is_same(self, number: int, source: Source) -> bool:
        return self._tracks[number].name == source.name and not any(self.changes(number, source))

    def _is_renamed(self, number: int, source: Source) -> bool:
        return self._may_be(number, source) and not any(self.changes(number, source))

    def _is_rewrapped(self, number: int, source: Source) -> bool:
        return self._may_be(number, source) and not any(self.changes(number, source, of_rows_alone=True))

    def _is_edited(self, number: int, source: Source) -> bool:
        """Whether it has the track's name and number of rows, or, for lack of a name, differs only in options."""
        track = self._tracks[number]
        saved, facts = _core(track.known_by["facts"]), as_saved(_core(source.facts))
        if track.name == source.name:
            return saved.get("rows") == facts.get("rows")
        return (
            None in (track.name, source.name)
            and without_options(saved) == without_options(facts)
            and _tells_of_data(facts)
        )

    def _may_be(self, number: int, source: Source) -> bool:
        """Whether data that looks the same is taken to be. Under another name, its length alone is not enough."""
        names = self._tracks[number].name, source.name
        is_well_known = _tells_of_data(source.facts) or source.own_data.facts["data"]
        return bool(is_well_known) or names[0] == names[1] or any(name is None or name.isdigit() for name in names)


def _core(facts: Any) -> Any:
    """Returns the facts of the data beneath operations that keep all its rows in place, such as `mapped`."""
    while facts.keys() - {OPTIONS, "lengths"} == {"rows", "source 0"} and facts["rows"] == facts["source 0"].get(
        "rows"
    ):
        facts = facts["source 0"]
    return type(facts)({name: value for name, value in facts.items() if name != "lengths"})


def _tells_of_data(facts: Mapping[str, Any]) -> bool:
    """Whether a fingerprint says more of the data than how long it is and what was done with it."""
    sources = {name for name in facts if name.startswith("source ")}
    return (
        any(_tells_of_data(facts[name]) for name in sources)
        if sources
        else bool(facts.keys() - {"rows", "lengths", OPTIONS})
    )
