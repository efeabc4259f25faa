"""Transforms that are fitted on the training data, against NumPy and pandas; and looking up embeddings."""

import json
import os

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from cases import write_lines
from support import no_warnings, on_ranks, whole

from loaderspec import DataError, Loader
from loaderspec.config._load import load_config
from loaderspec.config.building import build_trainer
from loaderspec.datasets import concat, tabular
from loaderspec.datasets._tables import fitted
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
    monkeypatch.setattr(fitted, "_COUNTS_MERGED_FROM", 5)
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

    assert worst(order="full") < 0.06 < worst() <= 2 / 3


def test_a_value_that_fills_a_share_gets_a_bucket_to_itself():
    assert column(of([0] * 6 + [1] * 4, Bucketize(2, "x"))).tolist() == [3] * 6 + [4] * 4
    assert column(of([-1, *[0] * 17, 5, 9], Bucketize(4, "x"))).tolist() == [3, *[4] * 17, 5, 5]


def test_validation_data_with_other_transforms_is_noticed():
    learned = of([1, 10, 100], Log1p("x"), Normalize("x")).dataset.learned
    with no_warnings():
        of([5, None], FillNull(0), Log1p("x"), Normalize("x"), **learned)
    with pytest.warns(UserWarning, match="went through Log1p, Normalize, and this goes through Normalize"):
        of([5], Normalize("x"), **learned)
    with pytest.raises(DataError, match=r"boundaries \[7.0\] here, but \[3.0\]"):
        of([5], Bucketize([7], "x"), **of([1], Bucketize([3], "x")).dataset.learned)


def test_ids_match_whether_a_file_stores_them_as_integers_or_as_floats():
    integers, floats = [7, 12345678901], [7.0, 12345678901.0]
    for training, validation in (integers, floats), (floats, integers):
        train = of(training, Categorify("x"))
        assert column(of(validation, Categorify("x"), **train.dataset.learned)).tolist() == column(train).tolist()
    with pytest.warns(UserWarning, match="none of the first 20 values of 'x', such as '7.0', is among .* such as '7'"):
        of(["7.0"] * 20, Categorify("x"), categories={"x": ["7"]})


def test_a_transform_that_would_take_the_labels_unasked_says_so():
    for transform, cells in (FillNull(0), [1, None]), (Categorify(), ["yes", "no"]):
        with pytest.warns(UserWarning, match="also .* labels in 'x'"):
            of(cells, transform, labels="x")
    for make in lambda: Normalize([]), lambda: Log1p(None):
        with pytest.raises(DataError, match="has no columns"):
            make()
