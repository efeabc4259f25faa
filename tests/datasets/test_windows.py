"""`windows` gives what a plain loop gives, and `split(by=...)` keeps the future out of training."""

import datetime

import numpy as np
import pyarrow
import pytest
import torch
import xarray
from cases import write_lines
from hypothesis import given, settings
from hypothesis import strategies as st
from support import no_warnings, spec_of, whole, write_h5

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import arrays, concat, filtered, hdf5, mixture, split, synthetic, tabular, windows
from loaderspec.extend import check_contract


def table(**columns):
    rows = len(next(iter(columns.values())))
    return tabular.spec(pyarrow.table({"row": range(rows), **columns}), columns=["row"], drop_last=False)


def rows_in(spec, name="row"):
    """Each window's values, past and future together."""
    past, future = (side[0] if isinstance(side, tuple) else side for side in whole(spec))
    return torch.cat([past[name], future[name]], 1).tolist()


def by_a_plain_loop(series, times, length, stride):
    found = []
    for name in set(series):
        runs = []
        for row in (row for row, own in enumerate(series) if own == name):
            if not runs or times[row] != times[runs[-1][-1]] + 1:
                runs.append([])
            runs[-1].append(row)
        found += [run[at : at + length] for run in runs for at in range(0, len(run) - length + 1, stride)]
    return sorted(found)


@pytest.mark.filterwarnings("ignore:.*too short for a window")
@settings(max_examples=80)
@given(
    steps=st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([1, 1, 1, 1, 2, 9])), max_size=14),
    is_sorted=st.booleans(),
    past=st.integers(1, 3),
    future=st.integers(0, 2),
    stride=st.integers(1, 3),
    written=st.sampled_from([int, float, lambda day: str(np.datetime64("2024-02-25") + day)]),
)
def test_windows_are_those_of_a_plain_loop(steps, is_sorted, past, future, stride, written):
    steps = [("a", 1)] * 5 + (sorted(steps, key=lambda step: step[0]) if is_sorted else steps)
    series = [name for name, _ in steps]
    times = [sum(size for other, size in steps[: at + 1] if other == name) for at, name in enumerate(series)]
    source = table(shop=series, day=list(map(written, times)))
    spec = windows.spec(source, past=past, future=future, stride=stride, groups="shop", time="day")
    assert rows_in(spec) == by_a_plain_loop(series, times, past + future, stride)
    assert [side[0]["row"].shape[1] for side in whole(spec)] == [past, future]


def test_overlapping_windows_keep_the_contract():
    check_contract(lambda: windows.spec(table(shop=["a", "b"] * 20, t=np.arange(40) // 2), **OF_SHOPS))


OF_SHOPS = {"past": 2, "future": 1, "groups": "shop", "time": "t"}


@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("opened", ["hdf5", "arrays", "npz", "csv", "concat"])
def test_no_window_crosses_from_one_episode_into_the_next(tmp_path, opened, has_times):
    for number, rows in enumerate([range(4), range(4, 7)]):
        write_h5(tmp_path / f"{number}.h5", row=list(rows), t=range(len(rows)))
        np.savez(tmp_path / f"{number}.npz", row=list(rows), t=range(len(rows)))
        write_lines(tmp_path / f"{number}.csv", ["row,t", *(f"{row},{t}" for t, row in enumerate(rows))])
    source = {
        "hdf5": lambda: hdf5.spec(tmp_path, keys="row"),
        "arrays": lambda: arrays.spec(tmp_path / "*.h5", keys="row"),
        "npz": lambda: arrays.spec(tmp_path / "*.npz"),
        "csv": lambda: tabular.spec(tmp_path / "*.csv"),
        "concat": lambda: concat.spec([arrays.spec(tmp_path / f"{number}.h5") for number in range(2)]),
    }[opened]()
    spec = windows.spec(source, past=2, future=1, time="t" if has_times else None)
    assert rows_in(spec) == [[0, 1, 2], [1, 2, 3], [4, 5, 6]]


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_a_time_coordinate_joins_files_and_shows_gaps_with_no_option(tmp_path):
    for name, hours in ("a", [0, 6, 12]), ("b", [18, 30, 36]):
        times = np.datetime64("2020-01-01T00") + np.array(hours, "m8[h]")
        xarray.Dataset({"hour": ("time", hours)}, {"time": times}).to_netcdf(tmp_path / f"{name}.nc")
    spec = windows.spec(arrays.spec(tmp_path, keys="hour"), past=1, future=1)
    assert rows_in(spec, "hour") == [[0, 6], [6, 12], [12, 18], [30, 36]]


def test_months_are_even_steps_and_max_gap_bridges_weekends():
    months = [datetime.date(2023, month, 1) for month in (1, 2, 3, 4, 6, 7)]
    assert rows_in(windows.spec(table(t=months), past=2, time="t")) == [[0, 1], [1, 2], [2, 3], [4, 5]]
    workdays = table(t=[day for day in range(14) if day % 7 < 5])
    assert [len(windows.spec(workdays, past=5, time="t", max_gap=gap).dataset) for gap in (1.5, 3)] == [2, 6]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["1,0", "3,0", "2,0"], r"a.csv, data row 2 is no later in time than .*Sort the rows"),
        (["1,0", "1,0", "2,0"], "remove repeats; or if there are several series, give groups"),
        (["1,0", ",0", "2,0"], "has no value for time"),
        (["01/02/2024,0", "02/02/2024,0"], "order in time is not known"),
        (["1,0", "2,0"], "A window has 3 rows, but at most 2"),
    ],
)
def test_times_that_cannot_be_followed_are_refused(tmp_path, lines, message):
    source = tabular.spec(write_lines(tmp_path / "a.csv", ["t,x", *lines]), columns=["x"])
    with pytest.raises(DataError, match=message):
        windows.spec(source, past=3, time="t")


@pytest.mark.parametrize("time", [None, "t"])
def test_no_window_bridges_rows_that_were_left_out(time):
    source = filtered.spec(table(t=range(7)), keep=np.arange(7) != 3)
    assert rows_in(windows.spec(source, past=2, time=time)) == [[0, 1], [1, 2], [4, 5], [5, 6]]


def test_no_window_bridges_a_held_out_part_however_long_max_gap_is():
    source = split.spec(table(t=range(9)), fractions=[1 / 3] * 3, part=[0, 2], by="t")
    assert rows_in(windows.spec(source, past=3, time="t", max_gap=99)) == [[0, 1, 2], [6, 7, 8]]


@settings(max_examples=40)
@given(times=st.lists(st.integers(0, 12), max_size=40), share=st.sampled_from([0.3, 0.5, 0.7]))
def test_parts_by_time_follow_one_another_and_hold_every_row(times, share):
    times = np.array([*times, *range(13)])
    parts = [split.spec(table(t=times), fractions=[share, 1 - share], part=part, by="t") for part in range(2)]
    early, late = (whole(part)[0]["row"].tolist() for part in parts)
    assert times[early].max() < times[late].min()
    assert sorted(early + late) == list(range(len(times)))
    assert abs(len(early) - share * len(times)) <= np.bincount(times).max() / 2


@pytest.mark.parametrize("splits_first", [True, False])
def test_nothing_is_learned_from_the_future_even_if_it_is_the_larger_part(splits_first):
    source = tabular.spec(
        pyarrow.table({"t": range(40), "x": np.arange(40.0)}), columns=["x"], transforms=[tabular.Normalize("x")]
    )

    def values(part):
        cut, options = {"fractions": [0.25, 0.75], "part": part, "by": "t"}, {"past": 2, "future": 1, "time": "t"}
        if splits_first:
            return np.unique(rows_in(windows.spec(split.spec(source, **cut), **options), "x"))
        return np.unique(rows_in(split.spec(windows.spec(source, **options), **cut), "x"))

    early, late = values(0), values(1)
    assert early.mean() == pytest.approx(0, abs=1e-6)
    assert early.max() < late.min()


def test_windows_are_split_by_whole_series_and_never_at_random():
    spec = windows.spec(table(shop=list("abcd") * 10, t=np.arange(40) // 4), **OF_SHOPS)
    parts = [rows_in(split.spec(spec, fractions=[0.5, 0.5], part=part, groups="shop")) for part in range(2)]
    assert sorted({row % 4 for window in part for row in window} for part in parts) != [set(range(4))] * 2
    assert not set(np.ravel(parts[0])) & set(np.ravel(parts[1]))
    for wrapped in spec, filtered.spec(spec, keep=np.arange(32) > 0), concat.spec([spec, spec]):
        with pytest.raises(DataError, match="overlap, as windows do"):
            split.spec(wrapped, fractions=[0.5, 0.5], part=0)


def test_a_users_own_rows_are_stacked_with_their_texts():
    rows = [{"x": torch.full((2,), row), "said": f"step {row}", "episode": row // 3} for row in range(6)]
    with no_warnings():
        past, future = whole(windows.spec(spec_of(rows), past=2, future=1, groups="episode"))
    assert past["x"].tolist() == [[[0, 0], [1, 1]], [[3, 3], [4, 4]]]
    assert (past["said"], future["said"]) == ([["step 0", "step 1"], ["step 3", "step 4"]], [["step 2"], ["step 5"]])


def test_all_the_maps_of_a_window_get_one_patch(tmp_path):
    np.save(tmp_path / "map", np.broadcast_to(np.arange(50), (30, 50)))
    past, future = next(iter(Loader(windows.spec(arrays.spec(tmp_path, patch=[3]), past=2, future=2), 16)))
    maps = torch.cat([past["map"], future["map"]], 1)
    assert (maps == maps[:, :1]).all()
    assert len(maps[:, 0, 0].unique()) > 5


def test_the_sources_prefetch_fn_sees_plain_rows():
    def doubled(batch):
        assert batch[0].ndim == 2
        return 2 * batch[0], batch[1]

    source = synthetic.spec(9, (4,))
    plain, changed = (whole(windows.spec(each, past=3)) for each in (source, source._replace(prefetch_fn=doubled)))
    assert torch.equal(changed[0][0], 2 * plain[0][0])
    assert list(changed[1][0].shape) == [7, 0, 4]


def test_windows_over_a_mixture_stay_within_a_source():
    spec = windows.spec(mixture.spec([table(t=range(3)), table(t=range(4))], weights=[1, 1]), past=3)
    assert {tuple(window) for past, _ in Loader(spec, 2).epochs(3) for window in past[0]["row"].tolist()} == {
        (0, 1, 2),
        (1, 2, 3),
    }


@pytest.mark.parametrize(
    "form",
    [
        "%Y/%-m/%-d %-H:%M",
        "%d.%m.%Y %H:%M:%S",
        "%-m/%-d/%Y",
        "%d/%m/%Y",
        "%d %b %Y",
        "%b-%-d-%Y",
        "%m/%d/%Y %I:%M:%S %p",
        "%Y%m%d",
    ],
)
def test_dates_that_can_be_read_in_one_way_only_are_read(form):
    days = [datetime.datetime(2023, 12, 30) + datetime.timedelta(days) for days in (0, 1, 2, 4, 5)]
    spec = windows.spec(table(t=[day.strftime(form) for day in days]), past=2, time="t")
    assert rows_in(spec) == [[0, 1], [1, 2], [3, 4]]


@pytest.mark.parametrize(("form", "unit"), [("%Y%m", "M"), ("%Y%m%d", "W"), ("%Y%m%d%H", "h"), ("%Y%m%d%H%M", "m")])
@pytest.mark.parametrize("kind", [int, float])
def test_dates_that_are_written_as_one_number_have_no_gaps(form, unit, kind):
    moments = (np.datetime64("1999-12-30", unit) + np.arange(200)).astype("M8[s]").tolist()
    with no_warnings():
        spec = windows.spec(table(t=[kind(moment.strftime(form)) for moment in moments]), past=3, time="t")
    assert len(spec.dataset) == 198


def test_quarters_are_times_and_a_counter_is_no_date():
    quarters = [f"{year}Q{quarter}" for year in (1974, 1975) for quarter in "1234"]
    assert len(windows.spec(table(t=quarters), past=3, time="t").dataset) == 6
    assert len(windows.spec(table(t=range(200_001, 200_201)), past=3, time="t").dataset) == 198


def test_gaps_that_cost_many_windows_are_told_with_the_first():
    weeks = [100 * year + week for year in range(2010, 2020) for week in range(1, 53)]
    with pytest.warns(DataWarning, match="leave 410 of 509 windows.*first gap is of 49 usual steps, before .*52"):
        windows.spec(table(t=weeks), past=12, time="t")


def test_a_series_that_keeps_to_a_longer_step_has_its_own():
    times, series = [*range(100), *range(0, 2400, 24), 0, 50, 100], ["hourly"] * 100 + ["daily"] * 100 + ["few"] * 3
    found = rows_in(windows.spec(table(t=times, id=series), past=2, time="t", groups="id"))
    assert found == [[row, row + 1] for row in range(199) if row != 99]


def test_no_window_joins_maps_of_different_regions(tmp_path):
    for number, (west, dtype) in enumerate([(0.1, "f4"), (0.1, "f8"), (100.1, "f8")]):
        days = np.datetime64("2020-01-01") + np.arange(5 * number, 5 * number + 5)
        rows = np.arange(5.0 * number, 5 * number + 5)[:, None].repeat(2, 1)
        coordinates = {"time": days.astype("M8[ns]"), "lon": np.array([west, west + 1], dtype)}
        xarray.Dataset({"row": (("time", "lon"), rows)}, coordinates).to_netcdf(tmp_path / f"{number}.nc")
    found = rows_in(windows.spec(arrays.spec(tmp_path, keys="row", axis="time"), past=2))
    assert [first for (first, _), _ in found] == [row for row in range(14) if row != 9]
