"""A seeded partition of any spec, for validation sets and k-fold."""

import math
from collections.abc import Callable, Sequence, Sized
from functools import reduce
from typing import Any

import numpy as np

from loaderspec._errors import DataError, check_count, refuse_idle_options
from loaderspec._labels import LabelledRows
from loaderspec._operations import (
    MOST_ROWS,
    as_array,
    check_not_too_many,
    row_classes,
    row_times,
    shared,
    source_of,
    spec_over,
)
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Dataset, Selection, compared_on_resume, learning_from
from loaderspec.specs._order import Dealer, in_chunks, lined_up, make_key, uniform

__all__ = ["spec"]


@compared_on_resume(but=("fractions", "part", "seed", "stratify", "groups", "by", "learn_from"))
def spec(
    spec: DataloaderSpec,
    *,
    fractions: Sequence[float],
    part: int | Sequence[int],
    seed: int = 0,
    stratify: str | int | Callable[[Any], Any] | Sequence[Any] | None = None,
    groups: str | int | Callable[[Any], Any] | Sequence[Any] | None = None,
    by: str | int | Callable[[Any], Any] | Sequence[Any] | None = None,
    learn_from: int | Sequence[int] | None = None,
    shuffle: bool | None = None,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Some of the parts that `spec`'s rows fall into. The partition depends on `seed`, and never on the run's seed.

    Args:
        fractions: Each part's share of the rows. They add up to 1.
        part: The part to keep, from 0, or a list of them.
        stratify: Each part gets its share of every value of this field, function of a sample, or array.
        groups: Rows with the same value of this field, function or array fall into the same part.
        by: A time or a number, as a field, function or array, or "row number". The parts then follow one another in
            its order, and equal values stay together.
        learn_from: The part or parts that statistics, categories and vocabularies come from. By default it is the
            largest; of equal folds, the side with more, or else the side with part 0. With `by` it is the first.
    """
    source = source_of(spec)
    dataset, wanted = source.dataset, _checked_parts("part", part, len(_checked_fractions(fractions)))
    chosen = None if learn_from is None else _checked_parts("learn_from", learn_from, len(fractions))
    check_not_too_many(dataset, "A split")
    key = make_key("split", check_count("seed", seed, least=0))
    if by is None:
        dealt = _rows_to_deal(dataset, stratify, groups)
        parts = _parts_of(dealt, fractions, key, stratify, groups)
        parts = parts if dealt is dataset else parts[dataset.stored_rows(np.arange(len(dataset)))]
    else:
        refuse_idle_options("with by", seed=seed, stratify=stratify is not None, groups=groups is not None)
        parts = _parts_in_order(row_times(dataset, by, "by"), fractions, dataset.source_records())
    if (spans := dataset.spans()) is not None:
        parts = _without_overlaps(parts, *spans, len(fractions), may_leave_out=by is not None)
    if not len(kept := _rows_in(parts, wanted)):
        too_few = f"{len(dataset)} rows are too few" if groups is None else "there are too few groups"
        too_few = too_few if by is None else "there are too few different times"
        raise DataError(f"Part {part} of the split has no rows: {too_few} for fractions={fractions}. Raise its share.")
    if any(dataset.traits.learned.values()):
        training_rows = _rows_in(
            parts, chosen or (_larger_side(fractions, wanted) if by is None else [int(parts.min())])
        )
        source = source_of(spec._replace(dataset=learning_from(spec.dataset, training_rows, is_chosen=bool(chosen))))
    view = Selection([source], kept)
    view.is_split = True
    return spec_over(view, [spec], shuffle, drop_last)


def _rows_in(parts: np.ndarray, wanted: list[int]) -> np.ndarray:
    is_kept = reduce(np.logical_or, (parts == part for part in wanted))
    return shared(["kept", is_kept], np.count_nonzero(is_kept), np.int64, lambda: np.flatnonzero(is_kept))


def _parts_of(dataset: Dataset, fractions: Sequence[float], key: int, stratify: Any, groups: Any) -> np.ndarray:
    """Each row's part. Rows that are made of one record, such as a conversation, are dealt as that record."""
    records = dataset.source_records()
    firsts = None if records is None else np.unique(records, return_index=True)[1]

    def classes(selector: Any, option: str) -> np.ndarray:
        if firsts is None:
            return row_classes(dataset, selector, option)
        if _number_listed(selector) == len(firsts) < len(dataset):
            selector = as_array(selector, option)[records]
        return np.unique(row_classes(dataset, selector, option)[firsts], return_inverse=True)[1]

    strata = None if stratify is None else classes(stratify, "stratify")
    if groups is None:
        size, dtype = len(dataset if firsts is None else firsts), np.min_scalar_type(len(fractions))
        recipe = size, list(map(float, fractions)), key, strata
        parts = shared(["parts", recipe], size, dtype, lambda: _parts_of_rows(*recipe))
    else:
        parts = _parts_of_groups(classes(groups, "groups"), fractions, key, strata)
    return parts if records is None else parts[records]


def _parts_in_order(times: np.ndarray, fractions: Sequence[float], records: np.ndarray | None) -> np.ndarray:
    """Lays the rows along a line in the order of their times. Each time goes to the part in which its middle lies."""
    if records is not None:
        times = times[np.unique(records, return_index=True)[1]][records]
    distinct, counts = np.unique(times, return_counts=True)
    middles = (np.cumsum(counts) - counts / 2) / len(times)
    firsts = middles.searchsorted(np.cumsum(fractions)[:-1])
    return (
        distinct[firsts[firsts < len(distinct)]].searchsorted(times, "right").astype(np.min_scalar_type(len(fractions)))
    )


def _without_overlaps(
    parts: np.ndarray, starts: np.ndarray, stops: np.ndarray, count: int, may_leave_out: bool
) -> np.ndarray:
    """Puts each row that overlaps one of an earlier part, as windows do, into no part at all."""
    apart = parts.copy()
    for part in range(1, count):
        earlier, own = np.flatnonzero(apart < part), np.flatnonzero(apart == part)
        earlier = earlier[starts[earlier].argsort()]
        reached = np.append(0, np.maximum.accumulate(stops[earlier]))
        apart[own[reached[starts[earlier].searchsorted(stops[own])] > starts[own]]] = count
    if not may_leave_out and (apart == count).any():
        raise DataError(
            "These rows overlap, as windows do, so parts that are drawn at random would share their data. Give by, to "
            "cut them in time, or groups, to hold out whole series."
        )
    return apart


def _rows_to_deal(dataset: Dataset, *selectors: Any) -> Dataset:
    """The dataset with its unlabelled rows, so that a row's part does not depend on which others have a label."""
    lists_the_labelled = len(dataset) in map(_number_listed, selectors)
    return dataset.sources[0].dataset if isinstance(dataset, LabelledRows) and not lists_the_labelled else dataset


def _number_listed(selector: Any) -> int | None:
    """How many values the user has listed, or None for a field or a function."""
    return len(selector) if isinstance(selector, Sized) and not isinstance(selector, str) else None


def _larger_side(fractions: Sequence[float], wanted: list[int]) -> list[int]:
    """The parts that are taken to be trained on. The specs for training and for evaluation come to the same ones."""
    if not math.isclose(min(fractions), max(fractions), abs_tol=1e-6):
        return [int(np.argmax(fractions))]
    others = [part for part in range(len(fractions)) if part not in wanted]
    return max(wanted, others, key=lambda side: (len(side), 0 in side))


def _checked_fractions(fractions: Sequence[float]) -> Sequence[float]:
    are_numbers = np.ndim(fractions) == 1 and np.asarray(fractions).dtype.kind in "iuf" and len(fractions) > 0
    if not are_numbers or min(fractions) < 0 or not math.isclose(sum(fractions), 1, abs_tol=1e-6):
        raise DataError(f"fractions must be shares that add up to 1, such as [0.9, 0.1], not {fractions!r}.")
    return fractions


def _checked_parts(option: str, part: Any, number: int) -> list[int]:
    wanted = [check_count(option, item, least=0) for item in ([part] if np.ndim(part) == 0 else part)]
    if not wanted or max(wanted) >= number or len(set(wanted)) < len(wanted):
        raise DataError(f"{option} must be a number from 0 to {number - 1}, or a list of different ones, not {part!r}.")
    return wanted


def _parts_of_rows(size: int, fractions: Sequence[float], key: int, strata: np.ndarray | None) -> np.ndarray:
    """Deals a shuffled line of rows as a mixture's draws are, so that every stretch and stratum gets its shares."""
    line, parts = lined_up(size, key, strata), np.empty(size, np.min_scalar_type(len(fractions)))
    # A stratum of one row keeps its place in the line whatever the seed, so the seed also picks where dealing starts.
    first, dealer = 0 if strata is None else key % MOST_ROWS, Dealer(fractions)
    for some in in_chunks(size):
        parts[line[some]] = dealer.deal(first + np.arange(some.start, some.stop))[0]
    return parts


def _parts_of_groups(groups: np.ndarray, fractions: Sequence[float], key: int, strata: np.ndarray | None) -> np.ndarray:
    """Each stratum's groups are laid around a circle that is cut by the fractions. A group goes where its middle is."""
    sizes = np.bincount(groups)
    stratum_of = np.zeros(len(sizes), np.int64) if strata is None else _commonest(strata, groups)
    line, totals = lined_up(len(sizes), key, stratum_of), np.bincount(stratum_of, sizes)
    middles = np.empty(len(sizes))
    middles[line] = np.cumsum(sizes[line]) - sizes[line] / 2
    # The circle is turned at random, or a stratum of one group would always fall into the same part.
    places = (middles / totals[stratum_of] + uniform(make_key("turn", key), stratum_of)) % 1
    return np.cumsum(fractions)[:-1].searchsorted(places, "right").astype(np.min_scalar_type(len(fractions)))[groups]


def _commonest(strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The stratum that each group has most rows of."""
    number = np.int64(strata.max()) + 1
    pairs, counts = np.unique(groups * number + strata, return_counts=True)
    group_of, stratum_of = np.divmod(pairs, number)
    by_count = np.lexsort((-counts, group_of))
    return stratum_of[by_count][np.unique(group_of[by_count], return_index=True)[1]]
