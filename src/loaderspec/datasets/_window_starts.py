"""Where windows may start: in stretches of rows that follow one another in one series, without a gap in time."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from loaderspec import extend
from loaderspec.extend import DataError

# The step in time is the one that this share of all steps do not exceed, so that a few stray rows cannot set it.
_SHORTEST_SHARE = 0.05
_FEWEST_STEPS_OF_A_RHYTHM = 20
# Many gaps that cost many windows may be no gaps: weekends, or weeks that are written as 202452.
_FEWEST_GAPS_TOLD, _LOST_SHARE_TOLD = 5, 0.1


class Links(NamedTuple):
    """Which rows follow one another.

    Attributes:
        order: The rows series by series, or None if they lie so.
        are_linked: Whether each of those is followed by the next.
        are_gaps: Whether only a gap in time keeps it from that. None without times.
        way_out: Says what would link more rows.
    """

    order: np.ndarray | None
    are_linked: np.ndarray
    are_gaps: np.ndarray | None = None
    way_out: str = "give time if series are interleaved"


def _regions(dataset: extend.Dataset) -> np.ndarray | None:
    """Returns a number for each row's region, if the rows are maps of several."""
    with suppress(DataError):
        return dataset.traits.values_of(extend.REGION) if dataset.traits.values_of else None
    return None


def links_of(dataset: extend.Dataset, groups: Any, time: Any, max_gap: float) -> Links:
    """Finds which rows follow one another. The arguments are those of `windows.spec`."""
    groups = _regions(dataset) if groups is None and time is not None else groups
    files, numbers, is_split = extend.row_places(dataset)
    series = None if groups is None else extend.row_classes(dataset, groups, "groups", as_stored=True)
    if time is None:
        of_one_series = np.diff(files) == 0 if series is None else series[1:] == series[:-1]
        return Links(None, of_one_series & (np.diff(numbers) == 1))
    times, order = extend.row_times(dataset, time, "time"), None
    if series is not None and np.count_nonzero(series[1:] != series[:-1]) > series.max():
        order = series.argsort(kind="stable")
        files, numbers, series, times = files[order], numbers[order], series[order], times[order]
    steps, are_linked = np.diff(times), np.ones(len(times) - 1, bool) if series is None else series[1:] == series[:-1]
    # A file whose time starts again is another episode.
    for at in np.flatnonzero(are_linked & (steps <= 0) & (np.diff(files) == 0))[:1].tolist():
        before, row = (at, at + 1) if order is None else order[at : at + 2].tolist()
        later, earlier = (dataset.locate(each) or f"row {each}" for each in (row, before))
        or_else = "; or if there are several series, give groups" if groups is None else ""
        raise DataError(f"{later} is no later in time than {earlier}. Sort the rows and remove repeats{or_else}.")
    are_linked &= steps > 0
    if is_split:
        are_linked &= (np.diff(numbers) == 1) | (False if order is None else np.diff(order) > 1)
    usual = _usual_steps(steps, are_linked, series, max_gap)
    are_gaps, way_out = are_linked & (steps > max_gap * usual), "give more rows"
    for at in np.flatnonzero(are_gaps)[:1].tolist():
        row = at + 1 if order is None else int(order[at + 1])
        place, size = dataset.locate(row) or f"row {row}", steps[at] / np.broadcast_to(usual, steps.shape)[at]
        way_out = f"raise max_gap: the first gap is of {size:.3g} usual steps, before {place}"
    return Links(order, are_linked & ~are_gaps, are_gaps, way_out)


def _usual_steps(steps: np.ndarray, count: np.ndarray, series: np.ndarray | None, max_gap: float) -> Any:
    """Returns the usual step in time, among those that `count`. A series that keeps to a longer one has its own."""

    def usual_among(some: np.ndarray) -> Any:
        return np.quantile(some, _SHORTEST_SHARE, method="lower") if len(some) else 1

    usual = usual_among(steps[count])
    if series is None:
        return usual
    of_step, sizes = series[1:], np.bincount(series[1:][count], minlength=series.max() + 1)
    short_steps = np.bincount(of_step[count & (steps <= max_gap * usual)], minlength=len(sizes))
    by_series, ends = np.full(len(sizes), usual), sizes.cumsum()
    if len(slower := np.flatnonzero((short_steps == 0) & (sizes >= _FEWEST_STEPS_OF_A_RHYTHM))):
        in_turn = steps[count][of_step[count].argsort(kind="stable")]
        for number in slower.tolist():
            own = in_turn[ends[number] - sizes[number] : ends[number]]
            by_series[number] = usual_among(own) if np.median(own) <= max_gap * usual_among(own) else usual
    return by_series[of_step] if len(slower) else usual


def _stretches(are_linked: np.ndarray, length: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds of the stretches of linked rows, and the number of windows in each."""
    bounds = np.concatenate([[0], np.flatnonzero(~are_linked) + 1, [len(are_linked) + 1]])
    return bounds, np.maximum(0, (np.diff(bounds) - length) // stride + 1)


def starts_of(links: Links, length: int, stride: int) -> np.ndarray:
    """Returns where each window starts."""
    bounds, counts = _stretches(links.are_linked, length, stride)
    sizes, way_out = np.diff(bounds), f"Lower past or future, or {links.way_out}."
    if not counts.any():
        raise DataError(
            f"A window has {length} rows, but at most {sizes.max()} follow one another between the ends of series, "
            f"files, gaps and splits. {way_out}"
        )
    if 2 * (unused := int(sizes[counts == 0].sum())) > bounds[-1]:
        extend.warn(f"{unused} of {bounds[-1]} rows lie in stretches too short for a window. {way_out}")
    elif links.are_gaps is not None and np.count_nonzero(links.are_gaps) >= _FEWEST_GAPS_TOLD:
        without_gaps = _stretches(links.are_linked | links.are_gaps, length, stride)[1].sum()
        if counts.sum() < (1 - _LOST_SHARE_TOLD) * without_gaps:
            extend.warn(f"Gaps in time leave {counts.sum()} of {without_gaps} windows. {way_out}")
    firsts = np.cumsum(counts) - counts
    return np.repeat(bounds[:-1] - stride * firsts, counts) + stride * np.arange(counts.sum())
