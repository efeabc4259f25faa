"""Collating samples: stacking them as torch does, or padding them into tensors that know each row's size."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate, collate_numpy_array_fn, collate_tensor_fn, default_collate_fn_map

from loaderspec._errors import FunctionError
from loaderspec.specs._batch.buffers import LARGEST_COPIED_BYTES, empty, empty_on_slab
from loaderspec.specs._batch.padding import LengthsField, PaddedFields, named_fields, with_fields
from loaderspec.specs._batch.row_sizes import RowSizes, is_dense, is_pad, sizes_of, with_sizes
from loaderspec.specs._batch.trees import Batch, Sample, is_plain_list, leaves, shape_of


class StackingError(FunctionError, RuntimeError, TypeError, KeyError):
    """Rows were read, but cannot be made into a batch. It is also each of the errors that torch raises then."""

    __str__ = FunctionError.__str__


# This is set in a Loader's worker process, whose batches travel in slabs. torch's own workers cannot send those.
in_our_worker = threading.Event()
_DTYPE = attrgetter("dtype")
_NUMBERS = (int, float, np.uint8, np.int32, np.int64, np.float32, np.float64)


def stack(samples: Sequence[Sample], name: str = "") -> Batch:
    """Collates samples as torch does. `name` is the field that they are of, for error messages."""
    by_type = default_collate_fn_map | _QUICKER
    try:
        if set(map(type, samples)) == {tuple} and len(set(map(len, samples))) == 1:
            # torch's way of turning rows into columns takes longer than stacking light ones does.
            columns = (list(map(itemgetter(at), samples)) for at in range(len(samples[0])))
            return [collate(column, collate_fn_map=by_type) for column in columns]
        return collate(list(samples), collate_fn_map=by_type)
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        if (fault := _fault(samples, name, error)) is None:
            raise
        raise StackingError(fault) from error


def _stacked(cells: list[Any], **options: Any) -> torch.Tensor:
    """Stacks tensors, among which rows of another source may be numbers or arrays."""
    if len(set(map(type, cells))) > 1:
        cells = [cell if torch.is_tensor(cell) else collate([cell], **options)[0] for cell in cells]
    return (_stacked_in_worker if in_our_worker.is_set() else collate_tensor_fn)(cells, **options)


def _stacked_arrays(cells: list[Any], **options: Any) -> torch.Tensor:
    """Stacks arrays of one kind in one step, where torch would make a tensor of each."""
    needs_slab = in_our_worker.is_set() and cells[0].nbytes * len(cells) > LARGEST_COPIED_BYTES
    if not needs_slab and set(map(type, cells)) <= {np.ndarray, np.memmap} and len(set(map(_DTYPE, cells))) == 1:
        # torch then says what is wrong with them.
        with suppress(ValueError, TypeError):
            return torch.from_numpy(np.array(cells))
    return collate_numpy_array_fn(cells, **options)


def _stacked_numbers(cells: list[Any], **options: Any) -> torch.Tensor:
    """Stacks numbers of one type through NumPy, which is several times as quick as torch."""
    kind = type(cells[0])
    if kind in _NUMBERS and len(set(map(type, cells))) == 1:
        with suppress(OverflowError):
            return torch.from_numpy(np.array(cells, kind))
    return collate(cells, collate_fn_map=default_collate_fn_map)


_QUICKER = {torch.Tensor: _stacked, np.ndarray: _stacked_arrays} | dict.fromkeys(_NUMBERS, _stacked_numbers)


def _stacked_in_worker(tensors: list[torch.Tensor], **options: Any) -> torch.Tensor:
    """Stacks large tensors onto a slab. torch would make new shared memory for each batch, however small."""
    first = tensors[0]
    if type(first) is not torch.Tensor or not first.is_cpu or first.layout != torch.strided or first.is_nested:
        return collate_tensor_fn(tensors, **options)
    if first.nbytes * len(tensors) <= LARGEST_COPIED_BYTES or len({tensor.dtype for tensor in tensors}) > 1:
        return torch.stack(tensors)
    return torch.stack(tensors, out=empty_on_slab((len(tensors), *first.shape), first.dtype))


def _fault(samples: Sequence[Sample], name: str, error: Exception) -> str | None:
    """Returns what is wrong with the samples that torch could not collate, or None if they are not at fault."""
    first, *others = (dict(leaves(sample, name)) for sample in samples)
    for other in others:
        for field in {**first, **other}:
            called = _called(field)
            if field not in first or field not in other:
                return f"Some rows have {called} and others lack it. Give all the same fields, or set a collate_fn."
            if _shape(first[field]) != _shape(other[field]):
                return (
                    f"Rows differ in the shape of {called}: {_shape(first[field])} and {_shape(other[field])}. Name it "
                    "in the pad_values of bucketed.spec or huggingface.spec, or set a collate_fn that pads or lists it."
                )
    if isinstance(error, RuntimeError):
        # An error such as a lack of shared memory is no fault of the samples.
        return None
    return f"torch's default collation cannot batch these rows: {error}. Return tensors, or set a collate_fn."


def _shape(leaf: object) -> tuple[int | None, ...]:
    return (len(leaf),) if is_plain_list(leaf) else shape_of(leaf)  # type: ignore[arg-type]


@dataclass(frozen=True)
class PadCollate:
    """A `collate_fn` that pads the fields of `padding` along every axis in which rows differ, and stacks the rest."""

    padding: PaddedFields

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        rows = [named_fields(sample) for sample in samples]
        for name in (name for row in rows if row.keys() != rows[0].keys() for name in row.keys() ^ rows[0].keys()):
            raise StackingError(f"Some rows have field {name!r} and others lack it. Give all the same fields.")
        sides = {name: (value, item.left) for item in self.padding.groups for name, value in item.fields}
        parts = {}
        for name in rows[0]:
            values = [row[name] for row in rows]
            parts[name] = _padded(name, values, *sides[name]) if name in sides else stack(values, name)
            if name not in sides and is_dense(parts[name]):
                with_sizes(parts[name], RowSizes())
        batch = with_fields(samples[0], parts)
        if not self.padding.lengths:
            return batch
        lengths = {item.name: _lengths(parts, item) for item in self.padding.lengths}
        return {**batch, **lengths} if isinstance(batch, Mapping) else tuple((parts | lengths).values())


def note_sizes(batch: Batch, samples: Sequence[Sample], padding: PaddedFields) -> None:
    """Gives sizes to the fields that a user's `collate_fn` has padded exactly as `PadCollate` would have."""
    parts = named_fields(batch) if padding.groups else {}
    for name, pad in padding.pad_values.items():
        if not is_dense(theirs := parts.get(name)) or sizes_of(theirs) is not None:
            continue
        # The function may have used up its samples, or have been given a form of its own.
        with suppress(LookupError, TypeError, ValueError, RuntimeError):
            ours = _padded(name, [named_fields(sample)[name] for sample in samples], pad, padding.is_left(name))
            if ours.shape == theirs.shape and ((ours == theirs) | (is_pad(ours, pad) & is_pad(theirs, pad))).all():
                with_sizes(theirs, sizes_of(ours))


def _lengths(parts: dict[str, Any], item: LengthsField) -> torch.Tensor:
    """Returns the values of a field of lengths. Refuses a batch whose padding they would not describe."""
    remedy = "Give bucketed.spec return_lengths='shapes', which adds each padded field's whole shape."
    found = []
    for name in item.of:
        if (sizes := sizes_of(parts.get(name))) is None:
            raise StackingError(f"The samples no longer have {_called(name)}. Put bucketed.spec around mapped.spec.")
        by_axis = dict(enumerate(sizes.by_axis, 1))
        found.append([by_axis.pop(axis, None) for axis in item.axes or list(by_axis)])
        if None in found[-1] or any(len(set(own)) > 1 for own in by_axis.values()):
            raise StackingError(f"Rows differ along an axis of {_called(name)} that its lengths leave out. {remedy}")
        if found[-1] != found[0]:
            raise StackingError(
                f"Fields {item.of[0]!r} and {name!r} share their lengths, but some rows differ in them. {remedy}"
            )
    return torch.tensor(list(zip(*found[0]))).squeeze(1)


def _padded(name: str, values: list[Any], pad: float, left: bool) -> torch.Tensor:
    rows = _of_one_dtype(name, values, pad)
    shapes = [row.shape for row in rows]
    if len(ranks := set(map(len, shapes))) > 1 or 0 in ranks:
        raise StackingError(
            f"Rows have {sorted(ranks)} axes in {_called(name)}, which cannot be padded. Name a sequence."
        )
    if len({shape[1:] for shape in shapes}) > 1:
        cells = torch.stack(pad_alike(rows, pad, left, from_axis=0))
    else:
        cells = torch.nn.utils.rnn.pad_sequence(rows, True, pad, "left" if left else "right")
    return with_sizes(cells, RowSizes(tuple(map(list, zip(*shapes))), pad, left))


def pad_rows(
    rows: Sequence[np.ndarray], dtype: Any, pad: float, write: Callable[[np.ndarray, np.ndarray], object]
) -> torch.Tensor:
    """Returns a padded field of a batch, in one pass over long rows. `write(row, place)` puts a row in its place."""
    lengths = list(map(len, rows))
    cells = empty((len(rows), max(lengths)), dtype)
    for own, row in zip(cells, rows):
        write(row, own[: len(row)])
        own[len(row) :] = pad
    return with_sizes(torch.from_numpy(cells), RowSizes((lengths,), pad, False))


def _of_one_dtype(name: str, values: list[Any], pad: float) -> list[torch.Tensor]:
    """Returns the rows as tensors of the widest of their types. An empty list has no type of its own."""
    try:
        rows = [torch.as_tensor(value) for value in values]
    except (TypeError, ValueError, RuntimeError) as error:
        raise StackingError(
            f"Only arrays of numbers can be padded, and {_called(name)} is not one: {error}."
        ) from error
    dtypes = {row.dtype for row, value in zip(rows, values) if row.numel() or hasattr(value, "dtype")}
    dtype = reduce(torch.promote_types, dtypes or [torch.as_tensor(pad).dtype])
    check_pad(name, pad, dtype)
    return [row if row.dtype == dtype else row.to(dtype) for row in rows]


@cache
def check_pad(name: str, pad: float, dtype: torch.dtype) -> None:
    if not (dtype.is_floating_point or dtype.is_complex) and torch.as_tensor(pad).to(dtype).item() != pad:
        raise StackingError(
            f"{f'Field {name!r}' if name else 'A sample'} holds {dtype}, so it cannot be padded with {pad}. Give "
            "another value in pad_values, or a wider type."
        )


def pad_alike(tensors: Sequence[torch.Tensor], pad: float, left: bool, from_axis: int) -> list[torch.Tensor]:
    """Pads each tensor to the largest size that any has, along `from_axis` and all later axes."""
    sizes = np.array([tensor.shape[from_axis:] for tensor in tensors])
    # torch takes the last axis first.
    lacking = (sizes.max(axis=0) - sizes)[:, ::-1].tolist()
    sides = [[count for gap in gaps for count in ((gap, 0) if left else (0, gap))] for gaps in lacking]
    return [torch.nn.functional.pad(tensor, own, value=pad) for tensor, own in zip(tensors, sides)]


def _called(name: str) -> str:
    return f"field {name!r}" if name else "the sample"
