"""An instant or a duration in a table is the same number however its file stores it."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cases import write_lines
from support import no_warnings, whole

from loaderspec import DataError
from loaderspec.datasets import tabular
from loaderspec.datasets.tabular import Bucketize, Cast, Categorify, Log1p, Normalize

DAYS = [datetime(2020, 1, day, tzinfo=UTC) for day in (1, 2, 4)]
MICROSECONDS = [int(day.timestamp()) * 10**6 for day in DAYS]
INSTANTS = [
    *(pa.array(DAYS, pa.timestamp(unit, zone)) for unit, zone in [("s", None), ("ns", "Asia/Tokyo"), ("us", "UTC")]),
    *(pa.array([day.date() for day in DAYS], kind) for kind in (pa.date32(), pa.date64())),
]
DURATIONS = [pa.array([timedelta(seconds=s) for s in (1, 2, 4)], pa.duration(unit)) for unit in ("s", "ms", "ns")]


def numbers(source, *steps, **options):
    source = pa.table({"t": source}) if isinstance(source, pa.Array) else source
    return whole(tabular.spec(source, transforms=steps, **options))[0]["t"].tolist()


def test_times_are_microseconds_whatever_their_unit_or_zone():
    for times in *INSTANTS, pa.array([day.isoformat() for day in DAYS]):
        assert numbers(times, Cast("int64", "t")) == MICROSECONDS
        assert numbers(times, Cast("int32", "t", unit="D")) == [18262, 18263, 18265]
    for times in DURATIONS:
        assert numbers(times, Cast("int64", "t")) == [10**6, 2 * 10**6, 4 * 10**6]


@pytest.mark.parametrize("pair", [(1, 2), (3, 0)], ids=["two zones", "dates and times"])
def test_the_files_of_one_table_may_differ(tmp_path, pair):
    for name, at in enumerate(pair):
        pq.write_table(pa.table({"t": INSTANTS[at]}), tmp_path / f"{name}.parquet")
    assert numbers(tmp_path, Cast("int64", "t")) == MICROSECONDS * 2


@pytest.mark.parametrize(
    "spelling", ["{}", "{} 00:00", "{}T00:00:00.000", "{}T00:00:00Z", "{}T05:30:00+05:30", "{} 00:00:00.0000000"]
)
def test_iso_times_in_a_csv_are_times(tmp_path, spelling):
    path = write_lines(tmp_path / "a.csv", ["t,city", *(f"{spelling.format(day.date())},a" for day in DAYS)])
    with no_warnings():
        assert numbers(path, Categorify(), Cast("int64", "t")) == MICROSECONDS
    assert numbers(path, Categorify(["t", "city"])) == [3, 4, 5]
    with pytest.raises(DataError, match="holds timestamp.* Add a Cast"):
        numbers(path, Categorify())


@pytest.mark.parametrize("odd", ["2020-02-30", "01/02/2020", "2020-01-03T00:00Z"])
def test_a_cell_that_is_no_such_time_is_named_at_once(tmp_path, odd):
    path = write_lines(tmp_path / "a.csv", ["t,x", "2020-01-01,1", "2020-01-02,1", f"{odd},1"])
    with pytest.raises(DataError, match=f"looks like times, but .* line 4 holds '{odd}'"):
        tabular.spec(path, transforms=[Cast("int64", "t")])


@pytest.mark.parametrize("date", ["05/01/2024", "2024/01/05", "5.1.2024", "5 January 2024", "Jan 5, 2024 9:30 PM"])
def test_other_dates_do_not_become_categories_unasked(tmp_path, date):
    path = write_lines(tmp_path / "a.csv", ["T,x", f'"{date}",1'])
    with pytest.raises(DataError, match="'t' would become categories. It looks like times, but .* line 2"):
        numbers(path, Categorify(), Cast("int64", "t"))


@pytest.mark.parametrize("steps", [[Normalize("t")], [Log1p("t"), Normalize("t")], [Bucketize(3, "t")]])
@pytest.mark.parametrize("columns", [INSTANTS, DURATIONS], ids=["instants", "durations"])
def test_statistics_fit_any_unit_even_if_they_state_none(steps, columns):
    for training in columns:
        ticks = training.view(pa.int32() if training.type.bit_width == 32 else pa.int64())
        ticks = pa.array(ticks.to_numpy().astype(np.float64))
        of_ticks = tabular.spec(pa.table({"t": ticks}), transforms=steps).dataset.learned
        of_times = tabular.spec(pa.table({"t": training}), transforms=[Cast("int64", "t"), *steps]).dataset.learned
        assert of_times["statistics"]["t"]["unit"] == "us"
        for validation in columns:
            assert numbers(validation, Cast("int64", "t"), *steps, **of_ticks) == numbers(ticks, *steps)
            assert numbers(validation, Cast("int64", "t"), *steps, **of_times) == numbers(
                training, Cast("int64", "t"), *steps
            )


def test_a_resume_can_tell_when_times_are_not_counted_as_they_are_stored():
    def facts(times, **options):
        return tabular.spec(pa.table({"t": times}), transforms=[Cast("int64", "t", **options)]).dataset.fingerprint()

    assert facts(INSTANTS[1])["times counted in"] == {"t": "us"}
    assert "times counted in" not in {**facts(INSTANTS[2]), **facts(INSTANTS[1], unit="ns")}


@pytest.mark.parametrize(
    ("times", "steps", "message"),
    [
        (pa.array([1500], pa.timestamp("ns")), [Cast("int64", "t")], "finer than a microsecond"),
        (INSTANTS[3], [Cast("int32", "t")], "too large for int32.* 'D' for days"),
        (INSTANTS[0], [Cast("int64", "t"), Bucketize([1.5e9], "t")], "could be in 's'.* Give Cast their unit"),
        (pa.array([1]), [Cast("int64", "t", unit="s")], "unit does nothing"),
    ],
)
def test_what_would_change_a_time_is_refused(times, steps, message):
    with pytest.raises(DataError, match=message):
        numbers(times, *steps)


def test_a_longer_unit_rounds_down():
    assert numbers(pa.array([-1, 1999], pa.timestamp("ms")), Cast("int64", "t", unit="s")) == [-1, 1]
