"""The promises, over every dataset module."""

import json
import pickle
import threading
import warnings

import pytest
from cases import CASES
from support import ROOT, global_batches, rounded_digest, rows_of, states_after_each_step
from torch.utils.data import DataLoader, IterableDataset

from loaderspec import Loader, verify
from loaderspec.config._names import built_ins

BATCH = 5


@pytest.fixture(scope="module", params=CASES)
def spec(request, tmp_path_factory):
    return CASES[request.param](tmp_path_factory.mktemp(request.param))


def test_every_dataset_module_has_a_case():
    assert not [module for module in built_ins("dataset") if not any(name.startswith(module) for name in CASES)]


def test_batches_are_the_same_on_any_topology(spec):
    expected = global_batches(spec, BATCH, epochs=2)
    for world in 2, 3, 4, 7:
        assert global_batches(spec, BATCH, world, epochs=2) == expected
    for options in {"num_workers": 2}, {"prefetch_factor": 0}, {"num_workers": 1}:
        assert global_batches(spec, BATCH, 2, epochs=2, **options) == expected


def test_another_seed_or_epoch_gives_another_order(spec):
    two_epochs = global_batches(spec, BATCH, epochs=2)
    first, second = two_epochs[: len(two_epochs) // 2], two_epochs[len(two_epochs) // 2 :]
    assert first != second
    assert global_batches(spec, BATCH, seed=6) not in (first, second)


def test_resume_from_every_step_onto_another_world_size(spec):
    expected = global_batches(spec, BATCH, epochs=3)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Replaying")
        for step, state in enumerate(states_after_each_step(spec, BATCH, 3)):
            state = json.loads(json.dumps(state))
            assert global_batches(spec, BATCH, 2 + step % 2, epochs=3, state=state, seed=99) == expected[step:]


def test_each_row_comes_once_and_is_the_datasets_own(spec):
    rows = [row for batch in global_batches(spec, BATCH, 3) for row in batch]
    if isinstance(spec.dataset, IterableDataset):
        assert sorted(row[0] for row in rows) == list(range(23))
        return
    indices = list(Loader(spec, BATCH, seed=5).sampler)
    assert sorted(indices) == list(range(len(spec.dataset)))
    assert len(set(map(repr, rows))) == len(rows) == len(indices)
    if not getattr(spec.dataset, "is_random", True):
        plain = DataLoader(spec.dataset, batch_size=4, sampler=indices, collate_fn=spec.collate_fn)
        assert [row for batch in plain for row in rows_of(batch, getattr(spec.dataset, "pad_values", None))] == rows


@pytest.mark.parametrize("pieces", [1, 2, 3, 9])
def test_microbatches_rejoin_to_the_batch(spec, pieces):
    pads = getattr(spec.dataset, "pad_values", None)
    for batch in Loader(spec, BATCH):
        before = rows_of(batch, pads)
        assert [row for piece in spec.split_fn(batch, pieces) for row in rows_of(piece, pads)] == before
        assert rows_of(batch, pads) == before


def test_a_spec_pickles_after_use(spec):
    expected = global_batches(spec, BATCH)
    assert global_batches(pickle.loads(pickle.dumps(spec)), BATCH) == expected


def test_a_plain_dataloader_reads_every_row(spec):
    workers = 0 if isinstance(spec.dataset, IterableDataset) else 1
    plain = DataLoader(spec.dataset, batch_size=4, collate_fn=spec.collate_fn, num_workers=workers)
    assert sum(len(rows_of(batch)) for batch in plain) == sum(map(len, global_batches(spec, BATCH)))


def test_a_replaced_collate_gets_the_samples(spec):
    counts = list(Loader(spec._replace(collate_fn=len, prefetch_fn=None), BATCH, seed=5))
    assert counts == list(map(len, global_batches(spec, BATCH)))


def test_peek_stop_and_schemas(spec):
    expected, pads = global_batches(spec, BATCH), getattr(spec.dataset, "pad_values", None)
    before = set(threading.enumerate())
    with Loader(spec, BATCH, seed=5) as loader:
        assert loader.input_schema
        assert all(field.shape[0] is None for field in loader.output_schema.values())
        assert rows_of(loader.peek(), pads) == expected[0]
        batches = iter(loader)
        assert rows_of(next(batches), pads) == expected[0]
        assert rows_of(loader.peek(), pads) == rows_of(next(batches), pads) == expected[1]
        loader.stop()
        assert not [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("loaderspec")]
        assert [rows_of(batch, pads) for batch in loader] == expected


def test_verify_agrees(spec):
    assert "3 ranks" in verify(spec, BATCH, worker_counts=[1])


def test_the_stored_order_and_augmentation_never_change(request, spec):
    """The digests stand for order version 1. JPEG codecs may differ between machines."""
    name, found = request.node.callspec.params["spec"], global_batches(spec._replace(prefetch_fn=None), BATCH, epochs=2)
    if name.startswith("imagefolder"):
        found = list(Loader(spec, BATCH, seed=5).sampler)
    golden = json.loads((ROOT / "tests/golden_batches.json").read_text())
    assert rounded_digest(found) == golden[name]
