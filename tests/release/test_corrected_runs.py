"""A run of release 0.1 that meets a correction goes on with the right values, or is told the line that goes on."""

import json
import warnings

import pytest
import released_cases
from corrected_cases import BATCH, CASES, STEPS, WITH_OTHER_ROWS, numbered_arrays
from released_digests import digest, stored
from support import ROOT, no_warnings, whole

from loaderspec import DataError, DataWarning, Loader

RUNS = stored("corrected_runs")

pytestmark = pytest.mark.filterwarnings("ignore:.*have no label")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.as_before])
def test_a_run_whose_values_were_wrong_goes_on_from_its_place_and_says_so(name, tmp_path):
    spec = CASES[name].make(tmp_path)
    resumed, unbroken = Loader(spec, BATCH), Loader(spec, BATCH, seed=5)
    with pytest.warns(DataWarning, match=f"release 0.1.*{CASES[name].says}.*from row 8 of epoch 0"):
        resumed.load_state_dict(RUNS[name]["state"])
    later = resumed.state_dict()
    assert list(map(digest, resumed)) == list(map(digest, unbroken))[STEPS:]
    with no_warnings():
        resumed.load_state_dict(later)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.as_before])
def test_a_run_whose_rows_or_ids_have_changed_is_told_the_line_that_goes_on(name, tmp_path):
    case, state = CASES[name], RUNS[name]["state"]
    with pytest.raises(DataError, match=f"release 0.1.*{case.says}") as refusal:
        Loader(case.make(tmp_path), BATCH).load_state_dict(state)
    assert case.line in str(refusal.value).replace("'", '"')
    assert case.line in (ROOT / "CHANGELOG.md").read_text().partition("### Resuming a run of 0.1")[2]
    loader = Loader(case.as_before(tmp_path), BATCH)
    with warnings.catch_warnings(action="ignore"):
        loader.load_state_dict(state, strict=case.is_strict)
    assert digest(next(iter(loader))) == RUNS[name]["next"]


@pytest.mark.parametrize("name", WITH_OTHER_ROWS)
def test_a_run_whose_rows_cannot_be_restored_is_told_so_and_may_go_on_from_its_place(name, tmp_path):
    case, state = WITH_OTHER_ROWS[name], RUNS[name]["state"]
    resumed, unbroken = (Loader(case.make(tmp_path), BATCH, seed=5) for _ in range(2))
    with pytest.raises(DataError, match=f"release 0.1.*{case.says}.*strict_resume=False"):
        resumed.load_state_dict(state)
    with pytest.warns(DataWarning, match="from row 8 of epoch 0"):
        resumed.load_state_dict(state, strict=False)
    assert list(map(digest, resumed)) == list(map(digest, unbroken))[STEPS:]


def test_a_correction_does_not_excuse_another_change(tmp_path):
    state = RUNS["statistics"]["state"]
    spec = CASES["statistics"].make(tmp_path)
    with pytest.raises(DataError, match="the order was 'shuffled' and is now 'sequential'"):
        Loader(spec._replace(shuffle=False), BATCH).load_state_dict(state)
    with pytest.raises(DataError, match="statistics was"):
        Loader(spec, BATCH).load_state_dict({**state, "reading_version": 2})


def test_a_mixture_that_began_without_its_token_budget_keeps_its_order_through_later_resumes(tmp_path):
    name = "mixture_of_bucketed_sources"
    case = released_cases.CASES[name]
    spec = case.make(tmp_path)
    first, second = case.loader(spec), case.loader(spec)
    with pytest.warns(DataWarning, match="max_tokens, though not in a run that began without"):
        first.load_state_dict(stored("states")[name])
    assert len(first) == stored("batches")[name]["epoch 1"]["steps"] != len(second)
    with no_warnings():
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert digest(first.peek()) == digest(second.peek())


def test_a_run_on_all_of_some_numbered_files_keeps_their_order_through_later_resumes():
    first, second = (Loader(numbered_arrays(None), BATCH) for _ in range(2))
    with no_warnings():
        first.load_state_dict(RUNS["all numbered files"]["state"])
        second.load_state_dict(first.state_dict())
    assert digest(first.peek()) == digest(second.peek()) == RUNS["all numbered files"]["next"]


def test_numbered_files_are_read_by_their_numbers_and_a_split_holds_out_the_same_rows():
    case = CASES["numbered files"]
    rows, as_before = (whole(make(None))["t"].tolist() for make in (case.make, case.as_before))
    assert rows == sorted(as_before) != as_before
