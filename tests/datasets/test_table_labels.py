"""A table's missing label is never invented and never trained on, and its classes are numbered from 0."""

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from cases import write_lines
from support import no_warnings, whole

from loaderspec import DataError, DataWarning, Loader
from loaderspec.datasets import tabular
from loaderspec.datasets.tabular import Categorify, FillNull, Normalize
from loaderspec.models.tabular_mlp import tabular_mlp


def stored(labels, form, folder):
    table = pa.table({"row": range(len(labels)), "y": labels})
    if form == "parquet":
        pq.write_table(table, folder / "a.parquet", row_group_size=1)
    if form == "csv":
        table.to_pandas().to_csv(folder / "a.csv", index=False)
    return table if form == "memory" else folder


@pytest.mark.parametrize("form", ["memory", "parquet", "csv"])
@pytest.mark.parametrize(
    "labels",
    [[0, 1, None, 1], [0, 1, np.nan, 1], [0, 1, np.inf, 1], ["a", "b", None, "b"], ["a", "b", "NA", "b"]],
    ids=str,
)
def test_a_row_without_a_label_is_refused_or_skipped_but_predicted(tmp_path, form, labels):
    path, options = stored(labels, form, tmp_path), {"labels": "y", "transforms": [FillNull(0)], "drop_last": False}
    with pytest.raises(DataError, match=r"row (group )?2.* has no label: its 'y' is .* Set missing_labels"):
        list(Loader(tabular.spec(path, **options), 4, max_bad_rows=9))
    with pytest.warns(DataWarning, match="1 rows without a label were skipped"):
        spec = tabular.spec(path, missing_labels="skip", **options)
    [(features, found)] = Loader(spec, 4)
    assert sorted(zip(features["row"].tolist(), found.tolist())) == [(0, 0), (1, 1), (3, 1)]
    assert spec.dataset.stored_rows(np.arange(3)).tolist() == [0, 1, 3]
    assert len(tabular.spec(path, missing_labels="skip", labelled=False, **options).dataset) == 4


def test_each_of_several_labels_counts_and_skipped_rows_teach_nothing():
    table = pa.table({"x": [1, 3, 50, 70], "y": [1, 2, None, 4], "z": [[1.0], [], [3.0], [4.0, np.nan]]})
    with pytest.warns(DataWarning, match="2 rows"):
        spec = tabular.spec(table, labels=["y", "z"], transforms=[Normalize("x")], missing_labels="skip")
    assert whole(spec)[0]["x"].tolist() == [-1, 1]


def test_missing_labels_are_kept_or_filled_only_when_asked():
    table = pa.table({"x": [None, 2], "y": [1.5, None]})
    features, labels = whole(tabular.spec(table, labels="y", transforms=[FillNull(0)], missing_labels="keep"))
    np.testing.assert_equal([features["x"].tolist(), labels.tolist()], [[0, 2], [1.5, np.nan]])
    assert whole(tabular.spec(table, labels="y", transforms=[FillNull(-1, ["x", "y"])]))[1].tolist() == [1.5, -1]


@pytest.mark.parametrize("steps", [[], [Categorify(freq_threshold=2)]])
def test_classes_are_numbered_from_0_as_the_training_data_has_them(tmp_path, steps):
    def table(labels, **options):
        return tabular.spec(pandas.DataFrame({"x": 1, "y": labels}), labels="y", transforms=steps, **options)

    with no_warnings():
        train = table(["dog", "cat", "emu", "cat"])
    assert (whole(train)[1].tolist(), train.dataset.model_options()["num_classes"]) == ([1, 0, 2, 0], 3)
    assert whole(table(["emu"], **train.dataset.learned))[1].tolist() == [2]
    with pytest.raises(DataError, match="'yak' in 'y' is not one of the training data's classes"):
        whole(table(["yak"], **train.dataset.learned))
    with pytest.raises(DataError, match="differ only in case.* categories"):
        table(["cat", "Cat"])
    with pytest.raises(DataError, match="looks like numbers, but .* line 4 holds 'l'"):
        tabular.spec(write_lines(tmp_path / "a.csv", ["x,y", "1,0", "2,1", "3,l"]), labels="y")


def test_the_mlp_takes_any_feature_but_no_unusable_label():
    features = {"x": torch.tensor([np.nan, np.inf, 1])}
    model = tabular_mlp(cardinalities={}, continuous={"x": 1}, task="binary")
    outputs = model((features, None))
    model.loss(outputs, (features, torch.tensor([[0], [1], [1]]))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    for label in 3, np.nan:
        with pytest.raises(DataError, match=f"cannot use the label {label}"):
            model.loss(outputs, (features, torch.tensor([0, 1, label])))
    with pytest.raises(DataError, match="3 classes"):
        tabular_mlp(cardinalities={}, continuous={"x": 1}, num_classes=3)
