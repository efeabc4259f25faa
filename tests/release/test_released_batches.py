"""The release's batches still come, from the start and from its stored states."""

import warnings
from functools import cache
from itertools import islice

import pytest
from released_cases import CASES, SEED, own
from released_digests import STATE_EPOCH, digest, golden, merlin_golden, middle_step, stored
from released_interface import DATASETS

from loaderspec import DataError, Loader

BATCHES, STATES = stored("batches"), stored("states")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def spec_for(tmp_path_factory):
    return cache(lambda name: CASES[name].make(tmp_path_factory.mktemp(name)))


def test_every_case_is_recorded_and_every_dataset_module_has_a_state():
    assert set(BATCHES) == {*CASES, "merlin"}
    assert set(STATES) == {name for name, case in CASES.items() if case.has_state}
    assert not [module for module in DATASETS if not any(name.startswith(f"{module}_") for name in STATES)]


# A new run of this case keeps to max_tokens. One that the release began goes on in its order, as tested below.
@pytest.mark.parametrize("name", [name for name in CASES if name != "mixture_of_bucketed_sources"])
def test_batches_are_the_released_ones(name, spec_for):
    assert golden(CASES[name], spec_for(name)) == BATCHES[name]


def test_merlins_loader_gives_the_released_batches():
    assert merlin_golden() == BATCHES["merlin"]


def test_a_bad_row_has_31_stand_ins():
    tried = set()

    class Unreadable:
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            tried.add(index)
            raise OSError("unreadable")

    with Loader(own(Unreadable()), 1, seed=SEED, max_bad_rows=100) as loader, pytest.raises(DataError):
        next(iter(loader))
    assert len(tried) == 1 + 31


@pytest.mark.parametrize("name", STATES)
def test_a_released_state_goes_on_with_the_released_batches(name, spec_for):
    case, expected = CASES[name], BATCHES[name][f"epoch {STATE_EPOCH}"]
    # Another seed, which the state's must replace.
    with case.loader(spec_for(name), seed=SEED + 1) as loader, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*data has changed")
        loader.load_state_dict(STATES[name], strict=True)
        step = middle_step(case, loader)
        assert list(map(digest, islice(loader, 2))) == [expected[f"step {step}"], expected[f"step {step + 1}"]]
