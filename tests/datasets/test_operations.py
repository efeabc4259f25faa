"""`filtered`, `mapped`, `concat` and `weighted`, and what all operations keep of large sources."""

import random
from collections import Counter
from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from cases import WORDS, write_cifar, write_lines
from composer.algorithms import RandAugment
from composer.models import ComposerClassifier
from operations import OPERATIONS
from support import Noisy, evaluation_loader, global_batches, no_warnings, numbers, rounded_digest, spec_of
from torch.utils.data import Subset
from training import trainer_for

from loaderspec import DataError, DataWarning, Loader, to_dataspec
from loaderspec._errors import FunctionError
from loaderspec._formats import ParquetShard
from loaderspec._formats import hdf5 as hdf5_format
from loaderspec.datasets import (
    bucketed,
    cifar10,
    concat,
    filtered,
    hdf5,
    mapped,
    mixture,
    split,
    synthetic,
    tabular,
    tokens,
    translation,
    weighted,
)
from loaderspec.specs._runtime import cursor_of


def counting(start, stop, **fields):
    return spec_of(range(start, stop), **fields)


def test_filtered_takes_a_function_a_field_a_mask_or_indices():
    source = spec_of([{"id": index, "good": index % 3 == 0} for index in range(10)], shuffle=False)
    for keep in lambda row: row["good"], "good", torch.arange(10) % 3 == 0, [9, 0, 3, 6], range(0, 10, 3):
        assert Loader(filtered.spec(source, keep=keep), 10).peek()["id"].tolist() == [0, 3, 6, 9]


def test_a_filter_runs_once_and_draws_alike_everywhere():
    dataset, kept = Noisy(50), []
    for seed in 1, 2:
        random.seed(seed)
        before = random.getstate()
        spec = filtered.spec(spec_of(dataset), keep=lambda sample: random.random() < 0.5)
        assert random.getstate() == before
        kept.append(sorted(numbers(batch[0] for batch in Loader(spec, 4))))
    assert kept[0] == kept[1]
    assert len(dataset.reads) == 2 * (50 + len(kept[0]))


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ([0, 1, 1, 0, 1], "more than once. If it is a mask"),
        ([True, False], "each of 5 rows"),
        ([5], "rows are 0 to 4"),
        ([-1], "rows are 0 to 4"),
        ([0.5], "booleans or indices"),
        ([], "leaves none"),
        (lambda row: None, "leaves none"),
        (lambda row: float("nan"), "NaN for row 0"),
    ],
)
def test_an_unsound_filter_is_refused(keep, message):
    with pytest.raises(DataError, match=message):
        filtered.spec(counting(0, 5), keep=keep)


def with_draw(sample):
    return *sample, torch.rand(())


def test_mapped_functions_draw_by_row_and_apart_from_their_source():
    twice = mapped.spec(mapped.spec(spec_of(Noisy(20)), function=with_draw), function=with_draw)
    batches = global_batches(twice, 6, epochs=2)
    assert batches == global_batches(twice, 6, 4, epochs=2, num_workers=2)
    rows = sum(batches, [])
    assert [row[:2] for row in rows] == sum(global_batches(spec_of(Noisy(20)), 6, epochs=2), [])
    assert len({draw for _, own, first, second in rows for draw in (own[2], first, second)}) == 3 * 40


def test_a_mapped_source_is_still_read_a_batch_at_a_time():
    source, sizes = synthetic.spec(12, 2), []
    read = source.dataset.read
    source.dataset.read = lambda rows: sizes.append(len(rows)) or read(rows)
    for batched in False, True:
        list(Loader(mapped.spec(source, function=tuple, batched=batched), 4))
    assert sizes == [4] * 6


def test_a_batched_function_that_draws_goes_row_by_row():
    spec = mapped.spec(counting(0, 20), function=lambda batch: batch + torch.rand(len(batch)), batched=True)
    with pytest.warns(DataWarning, match="one row at a time"):
        batches = global_batches(spec, 6)
    assert batches == global_batches(spec, 6, 4)
    assert len({row % 1 for batch in batches for row in batch}) == 20


def test_a_function_may_edit_its_sample_without_changing_the_data():
    def increment(row):
        row[0]["x"][0] += 1
        return row[0]["x"][0]

    loader = Loader(mapped.spec(spec_of([({"x": [0]}, "label")]), function=increment), 1)
    assert numbers(loader.epochs(3)) == [1, 1, 1]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("make", [torch.zeros, np.zeros])
def test_a_function_may_edit_its_arrays_in_place(make, batched):
    def increment(row):
        row[0] += 1
        return row

    rows = [[make(2)]]
    spec = mapped.spec(spec_of(rows, collate_fn=lambda rows: [rows[0][0][None]]), function=increment, batched=batched)
    assert [batch[0].tolist() for batch in Loader(spec, 1).epochs(3)] == [[[1, 1]]] * 3
    assert not rows[0][0].any()


def test_rows_of_equally_many_tokens_need_no_counter(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(99))
    source = tokens.spec(tmp_path, max_seq_len=4)
    kept = mapped.spec(source, function=lambda row: {name: row[name] for name in ("input_ids", "labels")})
    assert kept.dataset.traits.count_loss_tokens(Loader(kept, 2).peek()) == 6
    with no_warnings():
        pairs = mapped.spec(source, function=lambda row: (row["input_ids"], row["labels"]))
        assert to_dataspec(Loader(pairs, 2)).token_counter is None


def test_a_function_that_renames_unequal_labels_must_say_how_to_count_them(pairs):
    def counter(**options):
        spec = mapped.spec(translation.spec(pairs), function=lambda both: {"tgt": both[1]}, batched=True, **options)
        return partial(found, Loader(spec, 4).peek()) if (found := to_dataspec(Loader(spec, 4)).token_counter) else None

    with pytest.raises(DataError, match="Give mapped.spec a count_loss_tokens"):
        counter()()
    assert counter(count_loss_tokens=lambda batch: len(batch["tgt"]) * 10)() == 40
    assert counter(count_loss_tokens="rows") is None


@pytest.mark.parametrize(
    "make",
    [
        lambda: counting(0, 5, collate_fn=lambda rows: rows["x"]),
        lambda: mapped.spec(counting(0, 5), function=lambda row: object()),
        lambda: mapped.spec(counting(0, 5), function=lambda batch: object(), batched=True),
        lambda: mapped.spec(by_length(0, 5), function=lambda row: "text"),
    ],
)
def test_the_data_is_not_blamed_for_a_functions_fault(make):
    for join in concat.spec, partial(mixture.spec, weights=[1]):
        with pytest.raises(DataError) as error:
            Loader(join([make()]), 2).peek()
        assert isinstance(error.value, FunctionError) or "Mend that function" in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": lambda row: None}, "returned None"),
        (
            {"function": lambda row: 1 / (row - 3)},
            "Row 3 could not be read: the mapped function raised ZeroDivisionError",
        ),
        ({"function": lambda batch: batch[batch > 0], "batched": True}, "made 0 rows of 1"),
        ({"function": "module.function"}, "package.module:function"),
    ],
)
def test_an_unsound_function_is_named(options, message):
    with pytest.raises(DataError, match=message):
        list(Loader(mapped.spec(counting(0, 5), **options), 5))


def test_concat_is_end_to_end_or_shuffled_together():
    parts = [counting(0, 30, shuffle=False), counting(30, 100, shuffle=False)]
    assert numbers(Loader(concat.spec(parts), 7)) == list(range(100))
    assert numbers(Loader(concat.spec(parts, shuffle=True), 7)) == numbers(Loader(counting(0, 100), 7))


@pytest.mark.parametrize("shuffle", [False, True])
def test_concat_gives_an_epoch_of_each_source_however_that_draws(shuffle):
    resized = weighted.spec(counting(0, 10), weights=[1] * 5 + [0] * 5, num_samples=20)
    loader = Loader(concat.spec([resized, counting(10, 40)], shuffle=shuffle), 7)
    for _ in range(3):
        rows = numbers(loader)
        assert Counter(rows) == {**dict.fromkeys(range(5), 4), **dict.fromkeys(range(10, 40), 1)}
        assert (rows == sorted(rows)) != shuffle


def by_length(start, stop, **options):
    lengths = [1 + index * 7 % 20 for index in range(start, stop)]
    rows = [torch.full((length,), index + 1) for index, length in enumerate(lengths, start)]
    return bucketed.spec(rows, lengths=lengths, pad_values=0, drop_last=False, **options)


def test_concat_refuses_sources_that_are_batched_differently():
    with pytest.raises(DataError, match="differ in max_tokens"):
        concat.spec([by_length(0, 9, max_tokens=50), by_length(0, 9)])
    with pytest.raises(DataError, match="lengths of others are not known"):
        concat.spec([by_length(0, 9), by_length(0, 9)._replace(dataset=[torch.ones(3)])])


@pytest.mark.parametrize("num_samples", [None, 17, 1000])
def test_each_row_comes_its_expected_number_of_times(num_samples):
    weights = np.arange(100) % 7 * 0.3
    expected = weights / weights.sum() * (num_samples or 100)
    spec = weighted.spec(counting(0, 100), weights=weights, num_samples=num_samples)
    loader = Loader(spec, 64)
    counts = np.array([np.bincount(numbers(loader), minlength=100) for _ in range(60)])
    assert (counts.sum(axis=1) == (num_samples or 100)).all()
    assert (np.abs(counts - expected) < 1).all()
    assert np.abs(counts.sum(axis=0) - 60 * expected).max() < 3
    assert sorted(numbers(evaluation_loader(spec, 64))) == list(range(100))


@pytest.mark.parametrize("num_samples", [None, 30])
def test_classes_are_balanced_in_every_epoch_also_after_a_filter(num_samples):
    labels = np.array([0, 0, 0, 0, 0, 0, 0, 1, 1, 2] * 30)
    balanced = weighted.spec(counting(0, 300), balance_by=labels, num_samples=num_samples)
    for spec in balanced, filtered.spec(balanced, keep=(labels == 0) | (np.arange(300) < 100)):
        loader = Loader(spec, 64)
        assert all(np.ptp(np.bincount(labels[numbers(loader)])) <= 1 for _ in range(5))


def test_nested_weights_multiply():
    twice = weighted.spec(weighted.spec(counting(0, 3), weights=[1, 2, 1]), weights=[1, 1, 3], num_samples=60)
    assert np.bincount(numbers(Loader(twice, 9))).tolist() == [10, 20, 30]
    both = mixture.spec([counting(0, 3), counting(3, 7)], weights=[3, 4], num_samples=84, drop_last=False)
    again = weighted.spec(both, weights=[0, 1, 2, 0, 0, 3, 1])
    assert np.bincount(numbers(Loader(again, 9))).tolist() == [0, 12, 24, 0, 0, 36, 12]


@pytest.mark.parametrize("join", [concat.spec, partial(mixture.spec, weights=[3, 1], drop_last=False)])
def test_classes_are_balanced_across_sources_that_have_weights_of_their_own(join):
    sources = [weighted.spec(counting(0, 90), weights=range(90)), counting(90, 100)]
    rows = numbers(Loader(weighted.spec(join(sources), balance_by=lambda row: row >= 90), 7))
    assert (len(rows), sum(row >= 90 for row in rows)) == (100, 50)


def test_a_token_budget_has_room_for_every_stage_of_a_mixture():
    rows = [[torch.ones(length)] * 200 for length in (2, 20)]
    staged = mixture.spec(list(map(spec_of, rows)), weights=[1, 0], stages=[{"start": 400, "weights": [0, 1]}])
    spec = bucketed.spec(staged, lengths=[2] * 200 + [20] * 200, max_tokens=40, pad_values=0)
    loader = Loader(spec, 16)
    assert [sum(map(len, loader)) for _ in range(3)] == [400] * 3
    hidden = bucketed.spec(
        concat.spec([staged, spec_of(rows[0][:1])]), lengths=[2] * 200 + [20] * 200 + [2], max_tokens=40, collate_fn=len
    )
    loader = Loader(hidden, 16)
    assert [sum(loader) for _ in range(3)] == [401] * 3


def test_bucketed_keeps_its_sources_token_budget():
    assert max(batch.numel() for batch in Loader(bucketed.spec(by_length(0, 99, max_tokens=50)), 16)) <= 50


def test_classes_are_balanced_over_stages_together():
    staged = mixture.spec([counting(0, 4)] * 2, weights=[1, 0], stages=[{"start": 8, "weights": [0, 1]}])
    with pytest.warns(UserWarning, match="stages together"):
        assert len(Loader(weighted.spec(staged, balance_by=[0, 0, 0, 1, 0, 1, 1, 1]), 4)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give weights, balance_by or num_samples"),
        ({"weights": [1] * 3, "balance_by": [1] * 3}, "either"),
        ({"weights": [1, 1]}, "each of 3 rows"),
        ({"weights": [1, -1, 1]}, "row 1 has -1"),
        ({"weights": [1, 1, np.nan]}, "row 2 has nan"),
        ({"weights": [0] * 3}, "all 0"),
        ({"weights": ["a"] * 3}, "use balance_by"),
        ({"num_samples": 0}, "at least 1"),
    ],
)
def test_unsound_weights_are_refused(options, message):
    with pytest.raises(DataError, match=message):
        weighted.spec(counting(0, 3), **options)


def test_a_filter_that_leaves_no_row_with_a_weight_is_refused():
    spec = filtered.spec(weighted.spec(counting(0, 3), weights=[0, 0, 1]), keep=[0, 1])
    with pytest.raises(DataError, match="weight of 0"):
        list(Loader(spec, 2))


def test_nesting_has_a_limit():
    spec = counting(0, 3)
    with pytest.raises(DataError, match="more than 32 deep"):
        for _ in range(33):
            spec = concat.spec([spec])


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    lines = [" ".join(WORDS[: 1 + index * 7 % 37]) for index in range(6000)]
    return write_lines(tmp_path_factory.mktemp("pairs") / "a.tsv", ["src\ttgt", *map("\t".join, zip(lines, lines))])


def padding_share(spec):
    sources = [source for source, _ in Loader(spec, 32)]
    return sum(int((source == 0).sum()) for source in sources) / sum(source.numel() for source in sources)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_bucketing_and_token_budgets_are_kept(pairs, operation):
    assert padding_share(translation.spec(pairs, bucket=False)) > 0.4
    assert padding_share(operation(translation.spec(pairs))) < 0.01
    loader = Loader(operation(translation.spec(pairs, max_tokens=400)), 64)
    for _ in range(2):
        sizes = [source.shape for source, _ in loader]
        assert len(sizes) == len(loader)
        assert max(size.numel() for size in sizes) <= 400 < 1.15 * np.mean([size.numel() for size in sizes])
        assert sum(size[0] for size in sizes) == len(loader.dataset)


def test_torchs_subset_keeps_bucketing_and_counting(pairs):
    source = translation.spec(pairs)
    with no_warnings():
        loader = Loader(spec_of(Subset(source.dataset, range(100))), 8)
    assert loader.state_dict()["order_kind"] == "bucketed"
    # With neither a collate_fn nor a split_fn, it is padded, trimmed and weighed as its source is.
    assert to_dataspec(loader).token_counter == source.dataset.traits.count_loss_tokens
    assert loader.peek()[0].shape[0] == 8
    assert to_dataspec(Loader(spec_of(loader.dataset, collate_fn=len), 8)).token_counter is None


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.slow_except("split", "mapped")
def test_a_row_group_is_decoded_about_once_and_by_one_rank(tmp_path, monkeypatch, operation):
    pq.write_table(pa.table({"id": np.arange(2_000_000)}), tmp_path / "a.parquet", row_group_size=10_000)
    spec, decoded, take = (
        operation(tabular.spec(tmp_path, order="blocks", drop_last=False)),
        [],
        ParquetShard.take_block,
    )
    monkeypatch.setattr(ParquetShard, "take_block", lambda *given: decoded.append(1) or take(*given))
    if operation is OPERATIONS["mapped"]:
        assert "200 blocks in 16 distant lanes" in Loader(spec, 4096).state_dict()["order"]
        return
    loader = Loader(spec, 4096)
    assert sum(len(features["id"]) for features, _ in loader) == len(spec.dataset)
    assert len(decoded) <= 200 * 1.25
    decoded.clear()
    assert len(list(Loader(spec, 4096, rank=3, world_size=8))) == len(loader)
    assert len(decoded) <= 200 / 4
    decoded.clear()
    assert len(list(evaluation_loader(spec._replace(shuffle=False), 4096))) == len(loader)
    assert len(decoded) <= 200 * 1.05


def test_balancing_a_sorted_table_balances_every_batch_and_gives_the_right_rows(tmp_path):
    ids = np.arange(200_000)
    pq.write_table(pa.table({"id": ids, "y": ids >= 198_000}), tmp_path / "a.parquet", row_group_size=2000)
    train = split.spec(tabular.spec(tmp_path, labels="y", order="blocks"), fractions=[0.9, 0.1], part=0, stratify="y")
    loader = Loader(weighted.spec(train, balance_by="y"), 1024)
    batches = list(loader)
    assert max(abs(labels.float().mean() - 0.5) for _, labels in batches) <= 1 / 16
    assert all(((features["id"] >= 198_000) == labels).all() for features, labels in batches)
    train_ids = np.array(
        numbers(features["id"] for features, _ in evaluation_loader(train._replace(shuffle=False), 9999))
    )
    loader.seek(0, 0)
    assert numbers(features["id"] for features, _ in batches) == train_ids[list(loader.sampler)].tolist()


def test_a_split_of_large_hdf5_chunks_keeps_their_order(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(20_000), chunks=(100,), compression="gzip")
    calls, inflate = [], hdf5_format._inflate
    monkeypatch.setattr(hdf5_format, "_inflate", lambda *given: calls.append(1) or inflate(*given))
    monkeypatch.setattr(hdf5_format, "_SHUFFLED_IN_CACHE_BYTES", 1000)
    spec = split.spec(hdf5.spec(tmp_path, keys="x", drop_last=False), fractions=[0.9, 0.1], part=0)
    # On one thread, so that the count does not depend on how far two drift apart.
    assert len(set(numbers(batch["x"] for batch in Loader(spec, 32, num_workers=1)))) == 18_000
    assert len(calls) <= 230


def test_composers_image_algorithms_reach_the_training_part_alone(tmp_path):
    source = cifar10.spec(write_cifar(tmp_path), augment=False)
    train, val = (split.spec(source, fractions=[0.8, 0.2], part=part, drop_last=False) for part in (0, 1))
    before = global_batches(train, 4), global_batches(val, 4)
    model = ComposerClassifier(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10)), 10)
    options = {"global_train_batch_size": 4, "max_duration": "1ba", "algorithms": [RandAugment()]}
    trainer_for(model, train_dataloader=train, **options).fit()
    assert global_batches(train, 4) != before[0]
    assert global_batches(val, 4) == before[1]


@pytest.mark.parametrize("earlier_plan", ["0.1", None])
@pytest.mark.slow_except("None")
def test_the_order_of_large_operations_never_changes(tmp_path, earlier_plan):
    """Past the sizes at which the permutation, the windows and the lanes change their ways."""
    ids = np.arange(60_000)
    pq.write_table(pa.table({"y": ids >= 59_000}), tmp_path / "a.parquet", row_group_size=500)
    table = tabular.spec(tmp_path, labels="y", order=None if earlier_plan else "blocks")
    specs = {
        "split": split.spec(table, fractions=[0.7, 0.2, 0.1], part=[0, 2], seed=3, stratify="y"),
        "groups": split.spec(table, fractions=[0.7, 0.3], part=0, stratify="y", groups=ids * 7 % 1001),
        "balanced": weighted.spec(table, balance_by="y"),
        "weighted": weighted.spec(counting(0, 9000), weights=ids[:9000] % 13, num_samples=7000),
        "concat": concat.spec([table, tabular.spec(pa.table({"y": ids[:9000] > 5}), labels="y")]),
        "budget": weighted.spec(by_length(0, 5000, max_tokens=150), weights=ids[:5000] % 3),
        "nested": mixture.spec([mixture.spec([counting(0, 5000)] * 2, weights=[9, 1]), counting(0, 9)], weights=[5, 1]),
    }
    found = {}
    for name, spec in specs.items():
        loader = Loader(spec, 16, seed=5)
        cursor_of(loader)._earlier_plan = earlier_plan
        loader.set_epoch(1)
        state = loader.state_dict()
        found[name] = rounded_digest(
            [
                list(loader.sampler),
                state["order"],
                [value for key, value in state["fingerprint"].items() if "hash" in key],
            ]
        )
    expected = {
        "split": "7e1100d5fb52ff30",
        "groups": "97022fda499de807",
        "balanced": "f303e6f1b10047df",
        "weighted": "8b13d7750d40d8b6",
        "concat": "2c646e4ea7c119b4",
        "budget": "b061bd9800de638a",
        "nested": "60bbf8ee6ad43694",
    }
    in_distant_lanes = {
        "split": "a9854db892509af4",
        "groups": "27f188fba9b2e819",
        "balanced": "4ae74318037da679",
        "concat": "074486e7e2f801ea",
    }
    assert found == expected | ({} if earlier_plan else in_distant_lanes)


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_may_give_pairs_another_form(pairs, batched):
    options = (
        {"batched": True}
        if batched
        else {"collate_fn": lambda rows: {"src": torch.stack([row["src"][:2] for row in rows])}}
    )
    with no_warnings():
        spec = mapped.spec(translation.spec(pairs), function=lambda row: {"src": row[0]}, **options)
        assert list(Loader(spec, 4).peek()) == ["src"]


def test_a_stored_mask_must_be_of_booleans():
    table = tabular.spec(pa.table({"x": [1, 2], "text": ["true", "false"], "unsure": [True, None]}), columns=["x"])
    for name, message in ("text", "'true' for row 0"), ("unsure", "None for row 1"):
        with pytest.raises(DataError, match=message):
            filtered.spec(table, keep=name)


def test_torchs_wrappers_may_be_summed_in_a_loop_and_changed_between_epochs():
    parts = [synthetic.spec(2, 1, seed=seed).dataset for seed in range(40)]
    subset = Subset(sum(parts[1:], parts[0]), [0, 1])
    loader = Loader(spec_of(subset, shuffle=False), 2)
    for subset.indices in [0, 1], torch.tensor([-2, 79]):
        [(inputs, _)] = loader
        assert torch.equal(inputs, torch.stack([subset[row][0] for row in range(2)]))


@pytest.mark.parametrize("other", [{"x": 1, "w": 2}, {"x": 0.5}, (1,), {"x": torch.ones(2).long()}])
def test_concat_refuses_users_rows_that_disagree(other):
    with pytest.raises(DataError, match="sources disagree"):
        Loader(concat.spec([spec_of([{"x": 1}]), spec_of([other])]), 2).peek()


def test_concat_joins_users_rows_to_built_in_ones():
    both = concat.spec([synthetic.spec(3, 2), spec_of([(torch.ones(2), 7)])], shuffle=False)
    assert Loader(both, 4).peek()[1][3] == 7


def test_a_function_that_defeats_the_normalising_of_images_is_named(tmp_path):
    images = cifar10.spec(write_cifar(tmp_path))
    with pytest.raises(DataError, match="floats of up to 255"):
        mapped.spec(images, function=lambda sample: (sample[0] + 0.1, sample[1]))
    scales_floats_too = images._replace(prefetch_fn=lambda batch: (batch[0] / 255, batch[1]))
    assert Loader(mapped.spec(scales_floats_too, function=lambda row: (row[0] + 0.0, row[1])), 4).peek()[0].max() <= 1
    for function in (lambda sample: sample[0]), (lambda sample: (sample[0].flatten(), sample[1])):
        with pytest.raises(DataError, match="prefetch_fn=None"):
            Loader(mapped.spec(images, function=function), 4).peek()
