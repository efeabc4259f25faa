"""A Loader as a `tf.data.Dataset`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, import_extra, suggest
from loaderspec.specs._batch import ROW_LISTS, children, is_plain_list, leaves
from loaderspec.specs._contract import Dataset, traits_of


def to_tf_dataset(
    loader: Any, columns: str | Sequence[str] | None = None, label_cols: str | Sequence[str] | None = None
) -> Any:
    """Returns a `tf.data.Dataset` of a Loader's batches. Each pass over it is the Loader's next epoch.

    Args:
        loader: The Loader to read.
        columns: The fields to give as a dict of features. By default a batch keeps its structure, less any None.
        label_cols: The fields to give as labels, making `(features, labels)`. A single one is a bare tensor.
    """
    tf = import_extra("tensorflow", "tensorflow")
    features, labels = ([names] if isinstance(names, str) else list(names or ()) for names in (columns, label_cols))
    dataset = getattr(loader, "dataset", None)
    traits = traits_of(dataset)

    def arrange(batch: Any) -> Any:
        if not features and not labels:
            return _plain(batch)
        fields = _fields(batch, traits.label_columns)
        targets = {name: _plain(fields.pop(name)) for name in _resolved(labels, fields)}
        inputs = {name: _plain(fields[name]) for name in _resolved(features or list(fields), fields)}
        return inputs if not targets else (inputs, targets if len(targets) > 1 else next(iter(targets.values())))

    # Only a built-in dataset that pads nothing is known to keep its widths.
    keeps_widths = isinstance(dataset, Dataset) and dataset.reads_batches and not traits.padding.groups
    if keeps_widths and (spec := getattr(loader, "spec", None)) is not None:
        keeps_widths = spec.collate_fn in (None, spec.dataset.collate_fn)

    first = loader.peek()
    padded_shapes = {tuple(np.shape(leaf)) for name, leaf in leaves(first) if name in traits.padding.pad_values}

    def signature(array: np.ndarray) -> Any:
        is_features = array.dtype.kind == "f" and array.ndim != 3 and array.shape not in padded_shapes
        varies = 1 if keeps_widths or is_features else 2
        shape = [None if axis < varies else size for axis, size in enumerate(array.shape)]
        return tf.TensorSpec(shape, tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype))

    result = tf.data.Dataset.from_generator(
        lambda: map(arrange, loader), output_signature=tf.nest.map_structure(signature, arrange(first))
    )
    with suppress(TypeError):
        result = result.apply(tf.data.experimental.assert_cardinality(len(loader)))
    return result


def _plain(node: Any) -> Any:
    if isinstance(node, torch.Tensor):
        return node.detach().cpu().numpy()
    parts = children(node)
    if parts is None or is_plain_list(list(node) if isinstance(node, ROW_LISTS) else node):
        return np.asarray(node)
    kept = {key: _plain(part) for key, part in parts.items() if part is not None}
    if not isinstance(node, (tuple, list)):
        return kept
    return tuple(kept.values()) if len(kept) > 1 else next(iter(kept.values()))


def _fields(batch: Any, label_columns: Sequence[str] | None) -> dict[str, Any]:
    if label_columns is None:
        return {name: leaf for name, leaf in leaves(batch) if leaf is not None}
    features, labels = batch
    return {**features, **(labels if isinstance(labels, dict) else dict(zip(label_columns, [labels])))}


def _resolved(names: Sequence[str], fields: dict[str, Any]) -> list[str]:
    """Returns the batch's keys for these names: `label` may be `labels`, and a ragged column has two keys."""
    found = []
    for name in names:
        options = [[name], ["labels"] if name == "label" else [name], [f"{name}__values", f"{name}__offsets"]]
        match = next((option for option in options if all(key in fields for key in option)), None)
        if match is None:
            raise DataError(f"The batches have no field {name!r}. {suggest(name, fields)}")
        found += match
    return found
