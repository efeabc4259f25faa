"""The promises, over every dataset module, every operation on every kind of source, and drawn nestings.

The quick run tries every source bare, and each operation on a few unlike sources.
"""

import functools
import json
import pickle
import threading
import warnings
from collections.abc import Mapping
from itertools import chain, islice

import numpy as np
import pytest
import torch
from cases import CASES
from hypothesis import assume, given, settings, strategies
from operations import OLDER_WRAPPERS, OPERATIONS
from support import ROOT, evaluation_loader, global_batches, pads_of, rounded_digest, rows_of, states_after_each_step
from torch.utils.data import DataLoader, IterableDataset

from loaderspec import Loader, verify
from loaderspec.config._names import built_ins
from loaderspec.extend import Rows, check_contract
from loaderspec.specs._contract import Dataset, plan_of, reader_of, traits_of
from loaderspec.specs._runtime import Dealing, Driver, cursor_of

# The halves of a mixture each lack a source.
pytestmark = pytest.mark.filterwarnings(
    "ignore:No row is left", "ignore:Classes are balanced", "ignore:.*max_tokens", "ignore:.*have no label"
)

BATCH = 5
SOURCES = [name for name in CASES if not name.startswith(("stream", "split"))]
WRAPPED = {f"{operation}_of_{source}": (operation, source) for operation in OPERATIONS for source in SOURCES}
UNLIKE_SOURCES = "user_dataset", "translation_bucketed", "tabular_parquet"
repeats_other_tests = pytest.mark.slow_except(*UNLIKE_SOURCES, "stream_rows", "extension_*", "mixture_of_built_ins")


def on_few_sources(names):
    """Leaves the names that end in any other source to the full run."""
    return [pytest.param(name, marks=() if name.endswith(UNLIKE_SOURCES) else pytest.mark.slow) for name in names]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Makes each of the cases once."""
    return functools.cache(lambda name: CASES[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module", params=[*CASES, *on_few_sources(WRAPPED)])
def spec(request, made):
    if request.param in CASES:
        return made(request.param)
    operation, source = WRAPPED[request.param]
    return OPERATIONS[operation](made(source))


def test_every_dataset_module_has_a_case():
    assert not [
        module for module in built_ins("dataset") if not any(name.startswith(module) for name in CASES | WRAPPED)
    ]


def test_batches_are_the_same_on_any_topology(request, spec):
    expected = global_batches(spec, BATCH, epochs=2)
    for world in 2, 3, 4, 7:
        assert global_batches(spec, BATCH, world, epochs=2) == expected
    assert global_batches(spec, BATCH, 2, epochs=2, prefetch_factor=0) == expected
    # Forks are most of this file's time. Each source has new workers for each epoch, and each operation keeps them.
    is_wrapped = request.node.callspec.params["spec"] in WRAPPED
    are_kept = is_wrapped and cursor_of(Loader(spec, BATCH, num_workers=1)).source.uses_processes
    for workers in 1, 2:
        assert global_batches(spec, BATCH, 2, epochs=2, num_workers=workers, persistent_workers=are_kept) == expected


def test_bit_exacts_microbatches_hold_the_same_rows_on_any_world(spec):
    def microbatches_on(rank, world):
        with Loader(spec, BATCH, seed=5) as loader:
            cursor = cursor_of(loader)
            cursor.driver = Driver(rank, world, torch.device("cpu"), Dealing(2))
            return [[rows_of(part, pads_of(spec)) for part in batch] if cursor.step.count else [] for batch in loader]

    expected = [[rows[at : at + 2] for at in range(0, len(rows), 2)] for rows in global_batches(spec, BATCH)]
    for world in 1, 2, 4:
        by_step = zip(*(microbatches_on(rank, world) for rank in range(world)), strict=True)
        assert [list(chain(*by_rank)) for by_rank in by_step] == expected


def test_the_journals_checksums_are_the_same_on_any_world(spec):
    def checksums(world, dealing=None):
        by_rank = []
        for rank in range(world):
            with Loader(spec, BATCH, seed=5) as loader:
                cursor_of(loader).driver = Driver(rank, world, torch.device("cpu"), dealing, has_checksums=True)
                by_rank.append([[term or 0 for term in cursor_of(loader).step.checksums] for _ in islice(loader, 4)])
        return (np.sum(by_rank, axis=0) % 2**32).tolist()

    assert checksums(1) == checksums(3) == checksums(2, Dealing(1, in_turn=True))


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


def test_each_row_comes_once_and_is_the_datasets_own(request, spec):
    # The mixtures among the cases are weighed by their sources' sizes.
    check_rows(spec, has_weights=request.node.callspec.params["spec"] not in CASES)


def check_rows(spec, has_weights):
    rows = [row for batch in global_batches(spec, BATCH, 3) for row in batch]
    if isinstance(spec.dataset, IterableDataset):
        assert sorted(row[0] for row in rows) == list(range(23))
        return
    indices, dataset = list(Loader(spec, BATCH, seed=5).sampler), reader_of(spec.dataset).dataset
    assert len(rows) == len(indices)
    assert sorted(evaluation_loader(spec, BATCH).sampler) == list(range(len(dataset)))
    if plan_of(dataset).sees_each_once or not has_weights:
        assert sorted(indices) == list(range(len(dataset)))
        assert len(set(map(repr, rows))) == len(rows)
    if not dataset.is_random:
        plain = DataLoader(spec.dataset, batch_size=4, sampler=indices, collate_fn=spec.collate_fn)
        batches = map(spec.prefetch_fn or (lambda batch: batch), plain)
        assert [row for batch in batches for row in rows_of(batch, pads_of(spec))] == rows


@pytest.mark.parametrize("pieces", [1, 2, 3, 9])
def test_microbatches_rejoin_to_the_batch(spec, pieces):
    pads = pads_of(spec)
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
    expected, pads = global_batches(spec, BATCH), pads_of(spec)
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


@pytest.mark.parametrize("name", CASES)
def test_a_loader_describes_itself_in_a_line(made, name):
    spec = made(name)
    said = repr(Loader(spec, BATCH, seed=5))
    assert said.endswith("batches of 5, seed 5, rank 0 of 1, 0 rows into epoch 0>")
    assert "\n" not in said
    assert not isinstance(spec.dataset, Dataset) or f": {len(spec.dataset)} rows" in said


@repeats_other_tests
def test_verify_agrees(spec):
    assert "3 ranks" in verify(spec, BATCH, worker_counts=[])


@repeats_other_tests
def test_the_contract_that_extensions_are_given_holds(spec):
    assert check_contract(lambda: spec) is None


def test_the_stored_order_and_augmentation_never_change(request, spec):
    """The digests stand for order version 1. JPEG codecs may differ between machines."""
    name, found = request.node.callspec.params["spec"], global_batches(spec._replace(prefetch_fn=None), BATCH, epochs=2)
    if "imagefolder" in name:
        found = list(Loader(spec, BATCH, seed=5).sampler)
    golden = json.loads((ROOT / "tests/golden_batches.json").read_text())
    assert rounded_digest(found) == golden[name]


def check_traits_are_kept(source, wrapped, keeps_blocks=True):
    ours, theirs = reader_of(wrapped.dataset, wrapped.collate_fn), reader_of(source.dataset, source.collate_fn)
    kept, had = ours.dataset.traits, theirs.dataset.traits
    assert (kept.padding, kept.learned, kept.masks_loss) == (had.padding, had.learned, had.masks_loss)
    assert (wrapped.split_fn, wrapped.prefetch_fn) == (source.split_fn, source.prefetch_fn)
    for name in "count_tokens", "count_loss_tokens", "decode", "stored_schema", "batch_schema", "label_columns":
        assert getattr(kept, name) == getattr(had, name) or not (getattr(kept, name) or getattr(had, name)), name
    given = {name: value for name, value in (had.model_options or dict)().items() if value is not None}
    assert kept.model_options() == given
    assert Loader(wrapped, BATCH).output_schema == Loader(source, BATCH).output_schema
    plan, before = plan_of(ours.dataset), plan_of(theirs.dataset)
    assert (plan.bucket, plan.max_tokens, plan.lengths is None) == (
        before.bucket,
        before.max_tokens,
        not before.lengths,
    )
    assert (plan.blocks is None) == (before.blocks is None) or not keeps_blocks
    assert plan.draws is not None or before.draws is None


@pytest.mark.parametrize("name", WRAPPED)
def test_an_operation_keeps_what_its_source_has(made, name):
    operation, source = WRAPPED[name][0], made(WRAPPED[name][1])
    wrapped = OPERATIONS[operation](source)
    check_traits_are_kept(source, wrapped)
    assert (wrapped.shuffle, wrapped.drop_last) == (source.shuffle, source.drop_last)
    if not operation.startswith("mapped"):
        readers = [reader_of(spec.dataset, spec.collate_fn) for spec in (source, wrapped)]
        assert readers[1].thread_safe == readers[0].thread_safe
        assert readers[1].batched or not readers[0].batched


@pytest.mark.filterwarnings("ignore:torch's", "ignore:A Subset")
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("wrapper", ["torch_subset", "torch_concat"])
def test_torchs_wrappers_keep_what_a_source_has(made, wrapper, source):
    spec = made(source)
    wrapped = OLDER_WRAPPERS[wrapper](spec)
    check_traits_are_kept(spec, wrapped, keeps_blocks=wrapper == "torch_concat")
    readers = [reader_of(each.dataset, each.collate_fn) for each in (spec, wrapped)]
    assert readers[0].thread_safe == readers[1].thread_safe
    # Both wrappers put the source's last row among their first.
    last, keys = len(spec.dataset) - 1, np.array([7], np.uint64)
    at = 0 if wrapper == "torch_subset" else len(wrapped.dataset.datasets[0]) - 1
    found, expected = (reader.read(Rows(np.array([row]), keys)) for reader, row in zip(readers[::-1], (at, last)))
    assert rows_of(found, pads_of(spec)) == rows_of(expected, pads_of(spec))


def types_of(batch):
    if isinstance(batch, Mapping):
        return {name: types_of(part) for name, part in batch.items()}
    if isinstance(batch, tuple) or (isinstance(batch, list) and torch.is_tensor(batch[0])):
        return type(batch).__name__, [types_of(part) for part in batch]
    # A list may be of a subclass that marks it as having one item a row.
    return "list" if isinstance(batch, list) else type(batch).__name__, getattr(batch, "dtype", None)


@pytest.mark.filterwarnings("ignore:torch's", "ignore:A Subset")
@pytest.mark.parametrize("source", SOURCES)
def test_no_wrapper_changes_a_batchs_types(made, source):
    spec = made(source)._replace(drop_last=False)
    expected = types_of(Loader(spec, BATCH).peek())
    found = {name: types_of(Loader(wrap(spec), BATCH).peek()) for name, wrap in (OPERATIONS | OLDER_WRAPPERS).items()}
    assert found == dict.fromkeys(found, expected)


@pytest.mark.filterwarnings("ignore:torch's", "ignore:A Subset")
@settings(max_examples=120)
@given(
    source=strategies.sampled_from(SOURCES),
    names=strategies.lists(strategies.sampled_from([*OPERATIONS, *OLDER_WRAPPERS]), min_size=2, max_size=4),
    world=strategies.integers(2, 7),
    step=strategies.integers(0, 99),
)
@pytest.mark.slow
def test_any_nesting_keeps_the_promises(made, source, names, world, step):
    # A Subset that is out of order is refused around a mixture's stages, which is tested with the other refusals.
    assume("torch_subset" not in names[names.index("mix") :] if "mix" in names else True)
    spec = made(source)._replace(drop_last=False)
    for name in names:
        spec = (OPERATIONS | OLDER_WRAPPERS)[name](spec)
    expected = global_batches(spec, BATCH, epochs=2)
    assert global_batches(pickle.loads(pickle.dumps(spec)), BATCH, world, epochs=2) == expected
    states = states_after_each_step(spec, BATCH, 2)
    state = json.loads(json.dumps(states[step % len(states)]))
    assert global_batches(spec, BATCH, world, epochs=2, state=state, seed=99) == expected[step % len(states) :]
    check_rows(spec, has_weights=True)
    had, kept = traits_of(made(source).dataset), traits_of(spec.dataset)
    assert (kept.padding, kept.learned.keys()) == (had.padding, had.learned.keys())
    # A split learns anew if the operations beneath it have left rows out.
    if "split" not in names[1:]:
        assert (kept.learned, kept.count_loss_tokens) == (had.learned, had.count_loss_tokens)
