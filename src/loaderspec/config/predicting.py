"""Gathering a model's outputs for a Loader's rows from all ranks, and writing them in the dataset's order."""

import os
from contextlib import nullcontext
from itertools import compress
from typing import Any

import numpy as np
import pyarrow
import torch
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec._records import Write, table_writer
from loaderspec._storage import File
from loaderspec.callbacks._plugin import LoaderData, in_place_of_forward, unwrapped_model
from loaderspec.config._yaml import leaves
from loaderspec.config.restoring import Restored
from loaderspec.models._predicting import Predictions, predictions_of
from loaderspec.specs import Loader
from loaderspec.specs._contract import REFERENCE, Traits, traits_of
from loaderspec.specs._runtime import cursor_of


def check_is_no_input(output: File, config: dict[str, Any]) -> None:
    """Refuses an output that exists, and that any value of the config names."""
    for _, value in leaves(config):
        if isinstance(value, str) and (value == str(output) or _is_same_file(value, str(output))) and output.exists():
            raise DataError(f"--output would replace {value}, which the config reads. Name another file.")


def _is_same_file(first: str, second: str) -> bool:
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def write_predictions(restored: Restored, loader: Loader, output: File, max_new_tokens: int) -> int:
    """Writes the model's output for each of the Loader's rows, and returns the number of rows."""
    if traits_of(loader.dataset).is_packed:
        raise DataError(
            "The rows are packed beneath another operation, so an output would mix several examples. Put `packed` "
            "around that operation in place of `pack: true`, or name unpacked data in eval_loader."
        )
    model = unwrapped_model(restored.trainer.state)
    with table_writer(output) if dist.get_global_rank() == 0 else nullcontext(lambda _: None) as write:
        writer = _PredictionWriter(loader, traits_of(restored.training.dataset), write)
        with in_place_of_forward(model, lambda batch: writer.add(predictions_of(model, batch, max_new_tokens))):
            restored.trainer.predict(loader, return_outputs=False)
    return writer.rows_written


class _PredictionWriter:
    def __init__(self, loader: Loader, training: Traits, write: Write) -> None:
        self._loader, self._training, self._write = loader, training, write
        meanings = training.meanings() if training.meanings else {}
        self._label_names = meanings.get("label_names") or training.learned.get("label_names") or ()
        self._references = _references_of(loader.dataset)
        own = traits_of(loader.dataset)
        self._identifiers = {name: own.stored_values_of(name) for name in own.identifiers if own.stored_values_of}
        self.rows_written = 0

    def add(self, columns: Predictions) -> None:
        data = LoaderData.of(self._loader)
        assert data is not None
        own = None if data.is_uncounted else self._table(data.loader, self._with_names(columns))
        for table in dist.all_gather_object(own):
            if table is not None:
                if "row" not in table.column_names:
                    table = table.add_column(0, "row", [np.arange(len(table)) + self.rows_written])
                self._write(table)
                self.rows_written += len(table)

    def _with_names(self, columns: Predictions) -> Predictions:
        """Adds a column with the class names or the text that the predicted ids stood for in the training data."""
        if "probabilities" in columns and len(self._label_names) == columns["probabilities"].shape[1]:
            if columns["prediction"].ndim == 2:
                marks = columns["prediction"].tolist()
                several = [list(compress(self._label_names, own)) for own in marks]
                return {"predicted_labels": pyarrow.array(several, pyarrow.list_(pyarrow.string())), **columns}
            names = [self._label_names[index] for index in columns["prediction"].tolist()]
            return {"predicted_label": names, **columns}
        if "token_ids" in columns and "prediction" not in columns:
            texts = list(map(self._text_of, columns["token_ids"]))
            return columns if None in texts else {"prediction": texts, **columns}
        return columns

    def _text_of(self, ids: np.ndarray) -> str | None:
        if (vocabulary := self._training.learned.get("tgt_vocab")) is not None:
            return vocabulary.decode(ids.tolist())
        return self._training.decode({"input_ids": torch.from_numpy(ids)}) if self._training.decode else None

    def _table(self, loader: Loader, columns: Predictions) -> pyarrow.Table:
        cursor = cursor_of(loader)
        table = pyarrow.table({name: _as_arrow(values) for name, values in columns.items()})
        # A stream's rows have no numbers, so `add` counts them in the order in which they come.
        if cursor.step is None or cursor.step.rows is None or cursor.reader is None:
            return table
        rows = cursor.step.rows.indices
        if len(rows) != len(table):
            raise DataError(
                f"{len(rows)} rows gave {len(table)} outputs, so they cannot be matched. Use a collate_fn and a model "
                "that keep one entry a row."
            )
        if self._references is not None and "prediction" in table.column_names:
            after = table.column_names.index("prediction") + 1
            table = table.add_column(after, "reference", pyarrow.array(self._references[rows], pyarrow.string()))
        for name, values in self._identifiers.items():
            if values is not None and name not in ("row", "source", *table.column_names):
                table = table.add_column(0, name, pyarrow.array(values[rows]))
        places = pyarrow.array(map(cursor.reader.dataset.locate, rows.tolist()), pyarrow.string())
        return table.add_column(0, "source", places).add_column(0, "row", [rows.astype(np.int64)])


def _references_of(dataset: Any) -> np.ndarray | None:
    """Returns the answers that a dataset of prompts was stored with, or None for any other dataset."""
    values_of = traits_of(dataset).values_of
    try:
        return values_of(REFERENCE) if values_of else None
    except DataError:
        return None


def _as_arrow(values: Any) -> pyarrow.Array:
    if not torch.is_tensor(values):
        return pyarrow.array(values)
    cells = (values.float() if values.is_floating_point() and values.itemsize < 4 else values).cpu().numpy()
    array = pyarrow.array(cells.ravel())
    for axis in range(cells.ndim - 1, 0, -1):
        array = pyarrow.ListArray.from_arrays(np.arange(np.prod(cells.shape[:axis]) + 1) * cells.shape[axis], array)
    return array
