"""Transforms that are fitted on the training data, against NumPy and pandas; and looking up embeddings."""

import json
import os
import unicodedata
from functools import partial
from itertools import permutations

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from cases import write_lines
from support import no_warnings, on_ranks, whole

from loaderspec import DataError, DataWarning, Loader
from loaderspec.config._load import load_config
from loaderspec.config.building import build_trainer
from loaderspec.datasets import concat, split, tabular
from loaderspec.datasets._tables import categories, fitted
from loaderspec.datasets.tabular import Bucketize, Categorify, EmbeddingOperator, FillNull, Log1p, Normalize


def column(spec, name="x"):
    return whole(spec)[0][name].numpy()


def of(cells, *transforms, **options):
    return tabular.spec(pa.table({"x": cells}), transforms=transforms, **options)


@pytest.fixture
def prices(tmp_path):
    values = 1e9 + np.sort(np.random.default_rng(0).lognormal(3, 1, 1000))
    values[::97] = np.nan
    pq.write_table(pa.table({"x": pa.array(values, from_pandas=True)}), tmp_path / "a.parquet", row_group_size=70)
    return tmp_path / "a.parquet", values


def test_normalize_equals_numpys_and_passes_to_validation(prices, tmp_path):
    path, values = prices
    training = tabular.spec(path, transforms=[Normalize("x")])
    mean, deviation = np.nanmean(values), np.nanstd(values)
    np.testing.assert_allclose(column(training), (values - mean) / deviation, atol=1e-4)
    (tmp_path / "statistics.json").write_text(json.dumps(training.dataset.statistics))
    for given in training.dataset.learned, {"statistics": tmp_path / "statistics.json"}:
        assert column(of([mean + deviation], Normalize("x"), **given)) == pytest.approx([1], abs=1e-4)
    with pytest.raises(DataError, match="differ in statistics"):
        concat.spec([training, of([1.0], Normalize("x"))])
    with pytest.raises(DataError, match="nothing that Bucketize could use for 'x'"):
        of([1.0], Bucketize(2, "x"), **training.dataset.learned)
    with pytest.raises(DataError, match="statistics was"):
        Loader(of([1.0], Normalize("x")), 1).load_state_dict(Loader(of([1.0], Normalize("x"), **given), 1).state_dict())


def test_a_constant_column_becomes_zeros():
    assert column(of([0.1] * 7, Normalize("x"))) == pytest.approx(np.zeros(7), abs=1e-9)


def test_what_is_cached_follows_the_transforms_before(prices):
    path, values = prices
    plain, logged = (tabular.spec(path, transforms=[*first, Normalize("x")]) for first in ([], [Log1p("x")]))
    means = [spec.dataset.statistics["x"]["Normalize"]["mean"] for spec in (plain, logged)]
    assert means == pytest.approx([np.nanmean(values), np.nanmean(np.log1p(values))])


@pytest.mark.parametrize("sampled", [False, True])
def test_buckets_hold_equal_shares(prices, monkeypatch, sampled):
    (path, values), buckets = prices, 4 + sampled
    if sampled:
        monkeypatch.setattr(fitted, "_ROWS_FOR_QUANTILES", 500)
    spec = tabular.spec(path, transforms=[Bucketize(buckets, "x")])
    expected = np.nan_to_num(3 + pandas.qcut(values, buckets, labels=False), nan=1)
    # pandas puts a value that is on a boundary below it.
    assert np.sum(column(spec) != expected) <= (100 if sampled else buckets - 1)
    assert spec.dataset.model_options() == {"cardinalities": {"x": 3 + buckets}, "continuous": {}}


def test_given_boundaries_work_as_in_digitize_on_lists_too():
    values = np.array([-1, 0, 0.7, 0.8, np.inf], "f4")
    found = column(of([values, values[:0]], Bucketize([0, 0.7, 5], "x")), "x__values")
    assert found.tolist() == (3 + np.digitize(values, np.array([0, 0.7, 5], "f4"))).tolist()


def test_the_logarithm_keeps_the_sign():
    np.testing.assert_allclose(
        column(of([0, 9, -9, None], Log1p("x"))), [0, np.log(10), -np.log(10), np.nan], rtol=1e-6
    )


def test_rare_categories_count_as_unseen(tmp_path, monkeypatch):
    monkeypatch.setattr(categories, "_COUNTS_MERGED_FROM", 5)
    cells = pandas.Series(np.random.default_rng(0).zipf(1.5, 500).astype(str))
    pq.write_table(pa.table({"x": cells}), tmp_path / "a.parquet", row_group_size=9)
    for least in 0, 3:
        common = sorted(cells.value_counts().loc[lambda counts, least=least: counts >= least].index)
        spec = tabular.spec(tmp_path, transforms=[Categorify(freq_threshold=least)])
        assert column(spec).tolist() == [3 + common.index(cell) if cell in common else 2 for cell in cells]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: of(["a"], Normalize("x")), "Normalize cannot learn from column 'x'.*not numbers"),
        (lambda: of([np.nan], Bucketize(2, "x")), "no numbers to learn from"),
        (lambda: of([1], Normalize("x"), Normalize("x")), "Two Normalize"),
        (lambda: of([1], Normalize("x"), statistics=[1]), "mapping by column"),
        (lambda: Bucketize([2, 1], "x"), "numbers that rise"),
        (lambda: Bucketize(10**9, "x"), "at most 65536"),
        (lambda: EmbeddingOperator(np.eye(2), id_lookup_table=np.array([0.5, 1])), "not exact whole numbers"),
        (lambda: EmbeddingOperator(np.eye(2), unknown_value=[1, 2, 3]), "one number or 2"),
        (lambda: of(["a"], Categorify("x"), lookup(["a", "b"])), "no other transform"),
    ],
)
def test_what_cannot_work_is_named(make, message):
    with pytest.raises(DataError, match=message):
        make()


def lookup(ids):
    return EmbeddingOperator(np.array([[1.0], [2.0]]), "x", id_lookup_table=np.array(ids), unknown_value=-5)


@pytest.mark.parametrize(
    ("ids", "cells"),
    [
        (["b", "a"], ["a", "?", "b", None]),
        ([b"b", b"a"], ["a", "?", "b", None]),
        ([9.0, 7.0], [7, 8, 9, -1]),
        ([9, 7], [7.0, 8.0, 9.0, None]),
    ],
)
def test_embeddings_are_found_by_text_and_by_whole_floats(ids, cells):
    assert column(of(cells, lookup(ids)), "embeddings").ravel().tolist() == [2, -5, 1, -5]


def test_ids_in_a_csv_stay_text_beside_a_categorify(tmp_path):
    path = write_lines(tmp_path / "a.csv", ["x,city", "7,Oslo", "07,Lima"])
    spec = tabular.spec(path, transforms=[Categorify(), lookup(["07", "7"])])
    assert (column(spec, "embeddings").ravel().tolist(), column(spec, "city").tolist()) == ([2, 1], [4, 3])


def test_a_yaml_run_passes_statistics_on_and_saves_them(tmp_path):
    steps = [{"name": "log1p", "columns": "x"}, {"name": "normalize", "columns": "x"}]
    steps += [{"name": "bucketize", "buckets": 2, "columns": ["z"]}, {"name": "categorify", "freq_threshold": 2}]
    config = {
        "model": {"name": "tabular_mlp"},
        "max_duration": "1ep",
        "global_train_batch_size": 2,
        "save_folder": "out",
    }
    for key, rows in ("train_loader", ["0,1,a,0", "3,2,a,1"]), ("eval_loader", ["3,9,b,1"]):
        path = write_lines(tmp_path / f"{key}.csv", ["x,z,city,y", *rows])
        config[key] = {"name": "tabular", "dataset": {"path": str(path), "labels": "y", "transforms": steps}}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))

    def main():
        os.chdir(tmp_path)
        trainer = build_trainer(load_config("run.yaml"))
        trainer.fit()
        return {
            name: value.item() for name, value in trainer.state.evaluators[0].dataloader.dataloader.peek()[0].items()
        }

    assert on_ranks(1, main) == [pytest.approx({"x": 1, "z": 4, "city": 2})]
    saved = json.loads((tmp_path / "out/statistics.json").read_text())
    scaling = {"Normalize": pytest.approx({"mean": np.log(2), "std": np.log(2)}), "Normalize after": ["Log1p"]}
    assert saved == {"x": scaling, "z": {"Bucketize": [2]}}


def test_a_full_order_mixes_a_sorted_table_of_few_row_groups(tmp_path):
    pq.write_table(pa.table({"y": np.arange(30000) // 15000}), tmp_path / "a.parquet", row_group_size=7000)

    def worst(**options):
        batches = Loader(tabular.spec(tmp_path, labels="y", **options), 1000).epochs(3)
        return max(abs(labels.float().mean() - 0.5) for _, labels in batches)

    assert worst(order="full") == worst() < 0.06 < worst(order="blocks") <= 2 / 3


def test_a_value_that_fills_a_share_gets_a_bucket_to_itself():
    assert column(of([0] * 6 + [1] * 4, Bucketize(2, "x"))).tolist() == [3] * 6 + [4] * 4
    assert column(of([-1, *[0] * 17, 5, 9], Bucketize(4, "x"))).tolist() == [3, *[4] * 17, 5, 5]


def test_validation_data_with_other_transforms_is_refused():
    learned = of([1, 10, 100], Log1p("x"), Normalize("x")).dataset.learned
    with no_warnings():
        of([5, None], FillNull(0), Log1p("x"), Normalize("x"), **learned)
    with pytest.raises(DataError, match="went through Log1p, Normalize, and this goes through Normalize"):
        of([5], Normalize("x"), **learned)
    table = pa.table({"x": [1], "z": [2]})
    for steps in [Normalize("x"), Normalize("z")], [Categorify("x"), Categorify("z")]:
        with pytest.raises(DataError, match="'z' went through .*, and this goes through .none"):
            tabular.spec(table, transforms=steps[:1], **tabular.spec(table, transforms=steps).dataset.learned)
    with pytest.raises(DataError, match="differ in transforms of 'x'"):
        concat.spec([of([1], Log1p("x")), of([1])])
    with pytest.raises(DataError, match=r"boundaries \[7.0\] here, but \[3.0\]"):
        of([5], Bucketize([7], "x"), **of([1], Bucketize([3], "x")).dataset.learned)


@pytest.mark.parametrize(
    "spellings",
    [
        [[7, 12345678901], [7.0, 12345678901.0], ["7", "12345678901"], ["7.0", "12345678901.0"]],
        [["café", "한"], [unicodedata.normalize("NFD", word) for word in ("café", "한")]],
        [[True, False], ["True", "False"]],
        [pa.array([0, 86400], pa.timestamp("s")), pa.array([0, 1], pa.date32()), ["1970-01-01T00:00", "1970-01-02"]],
    ],
)
def test_categories_match_however_a_file_spells_or_stores_them(spellings):
    for training, validation in permutations(spellings, 2):
        train = of(training, Categorify("x"))
        assert column(of(validation, Categorify("x"), **train.dataset.learned)).tolist() == column(train).tolist()


def test_one_category_in_two_spellings_is_one_but_codes_stay_apart():
    assert column(of(["é", "e\u0301", "z"], Categorify(freq_threshold=2))).tolist() == [3, 3, 2]
    assert column(of(["1", "1.0", "2"], Categorify())).tolist() == [3, 3, 4]
    assert column(of(["250", "250.0", "250.1", "007", "7"], Categorify())).tolist() == [4, 5, 6, 3, 7]
    with pytest.warns(DataWarning, match="none of the first 20 values of 'x', such as '07', is among .* such as '7'"):
        of(["07"] * 20, Categorify("x"), categories={"x": ["7"]})
    with pytest.warns(DataWarning, match="'OSLO' and 'Oslo' are two categories"):
        of(["Oslo", "OSLO"], Categorify())


def test_columns_in_another_order_match_by_name():
    cells, steps = {"a": ["p", "q"], "b": ["r", "s"], "x": [1, 3]}, [Categorify(), Normalize("x")]
    train = tabular.spec(pa.table(cells), transforms=steps)
    other = tabular.spec(pa.table(dict(reversed(cells.items()))), transforms=steps, **train.dataset.learned)
    assert column(concat.spec([train, other]), "b").tolist() == [3, 4, 3, 4]


@pytest.fixture
def shop(tmp_path):
    random = np.random.default_rng(0)
    cells = {"user": random.integers(0, 40, 300).astype(str), "x": random.normal(size=300), "z": random.random(300)}
    table = pa.table({**cells, "row": np.arange(300), "y": ["no", "yes"] * 149 + ["no", "rare"]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=32)
    steps = [Categorify(freq_threshold=2), Normalize("x"), Bucketize(4, "z")]
    return table, partial(tabular.spec, labels="y", transforms=steps)


def test_what_some_rows_teach_is_what_a_table_of_them_learns(shop, tmp_path):
    (table, make), rows = shop, np.r_[3:40:2, 170:260]
    dataset, alone = make(tmp_path).dataset, make(table.take(rows)).dataset.learned
    learned = dataset.learn(rows)
    assert learned["categories"] == {"user": alone["categories"]["user"], "y": ["no", "rare", "yes"]}
    assert learned["statistics"]["z"] == alone["statistics"]["z"]
    assert learned["statistics"]["x"]["Normalize"] == pytest.approx(alone["statistics"]["x"]["Normalize"])
    assert dataset.learn(np.arange(300)) == dataset.learned
    assert list(make(tmp_path, statistics=learned["statistics"]).dataset.learn(rows)) == ["categories"]
    assert make(tmp_path, **learned).dataset.learn(rows) == {}


@pytest.mark.parametrize("by", [{"groups": "user"}, {"stratify": "z"}])
def test_a_partition_does_not_depend_on_what_was_learned(shop, tmp_path, by):
    train = split.spec(shop[1](tmp_path), fractions=[0.7, 0.3], part=0, **by)
    held_out = split.spec(shop[1](tmp_path, **train.dataset.learned), fractions=[0.7, 0.3], part=1, **by)
    assert sorted([*column(train, "row"), *column(held_out, "row")]) == list(range(300))


@pytest.mark.parametrize("cells", [["9", "10", "?", "11", "8"], ["é", "e\u0301", "f", "a", "z"]])
def test_a_partition_goes_by_cells_as_they_are_written(tmp_path, cells):
    path = write_lines(tmp_path / "a.csv", ["row,x", *(f"{row},{cell}" for row, cell in enumerate(cells * 9))])
    table = tabular.spec(path, transforms=[Categorify(), FillNull(0)])
    for seed in range(3):
        parts = [split.spec(table, fractions=[0.6, 0.4], part=0, seed=seed, groups=by) for by in ("x", cells * 9)]
        assert column(parts[0], "row").tolist() == column(parts[1], "row").tolist()


def test_a_transform_that_would_spoil_labels_needs_its_columns():
    for make in lambda: Normalize([]), lambda: Log1p(None):
        with pytest.raises(DataError, match="has no columns"):
            make()
