"""The release's batches still come, from the start and from its stored states."""

import warnings
from functools import cache
from itertools import islice

import cases
import pytest
from operations import OPERATIONS
from released_cases import CASES, SEED, Case, own
from released_digests import STATE_EPOCH, digest, golden, middle_step, stored
from released_interface import DATASETS
from support import pads_of, rounded_digest, rows_of

from loaderspec import DataError, Loader
from loaderspec.specs._runtime import cursor_of

BATCHES, STATES = stored("batches"), stored("states")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def spec_for(tmp_path_factory):
    return cache(lambda name: CASES[name].make(tmp_path_factory.mktemp(name)))


def test_every_case_is_recorded_and_every_dataset_module_has_a_state():
    assert set(BATCHES) == set(CASES)
    assert set(STATES) == {name for name, case in CASES.items() if case.has_state}
    assert not [module for module in DATASETS if not any(name.startswith(f"{module}_") for name in STATES)]


class AsBegunThen(Case):
    """Its Loaders read as one does that has loaded a state of the release."""

    def loader(self, spec, seed=SEED):
        loader = super().loader(spec, seed)
        cursor_of(loader)._earlier_plan = "0.1"
        return loader


# A new run of these mixes better, or draws as it would without its wrapper.
REORDERED = (
    *("tabular", "tokens_in_blocks", "hdf5_stored_in_blocks", "hdf5_images_in_blocks"),
    *("hdf5_hollow_over_256", "hdf5_hollow_of_8_rows", "hdf5_hollow_of_512"),
    *("mixture_of_bucketed", "mixture_of_row", "mixture_of_stored_row", "mixture_of_chunks", "mixture_of_own_one"),
    *("subset_of", "concat_of", "bucketed_over_bert", "bucketed_over_cifar10"),
)


@pytest.mark.parametrize("name", CASES)
def test_batches_are_the_released_ones(name, spec_for):
    case = AsBegunThen(*CASES[name]) if name.startswith(REORDERED) else CASES[name]
    assert golden(case, spec_for(name)) == BATCHES[name]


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


@pytest.mark.parametrize("name", stored("earlier_batches"))
def test_a_run_that_began_in_blocks_keeps_its_order_beneath_each_operation(name, tmp_path):
    operation, _, source = ("", "", name) if name in cases.CASES else name.partition("_of_")
    spec = OPERATIONS.get(operation, lambda spec: spec)(cases.CASES[source](tmp_path))._replace(prefetch_fn=None)
    state = {**Loader(spec, 5, seed=5).state_dict(), "earlier_plan": "0.1"}
    with Loader(spec, 5) as loader:
        loader.load_state_dict(state, strict=False)
        batches = [rows_of(batch, pads_of(spec)) for batch in loader.epochs(2)]
    assert rounded_digest(batches) == stored("earlier_batches")[name]
