"""Padding samples into a batch, and trimming a microbatch to its own longest row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.specs._batch.stacking import stack
from loaderspec.specs._batch.trees import Batch, children, rebuild, split_batch

# The label that losses and metrics pass over.
IGNORED = -100


@dataclass(frozen=True)
class Group:
    """Fields that share a width, with their pad values. The first one's padding shows where each row ends.

    Attributes:
        axes: Those of the batch along which rows differ.
        lengths: The field that holds each row's own size along them, and then shows where it ends instead.
    """

    fields: tuple[tuple[str, Any], ...]
    left: bool = False
    axes: tuple[int, ...] = (1,)
    lengths: str | None = None


def group(left: bool = False, **pad_values: Any) -> Group:
    return Group(tuple(pad_values.items()), left)


@dataclass(frozen=True)
class PaddedFields:
    """The fields of a batch that are padded. As a `split_fn`, it trims each piece to its own longest row.

    Dropout depends on a tensor's width, which therefore must not depend on the rest of the rank's batch.
    """

    groups: tuple[Group, ...] = ()

    @property
    def pad_values(self) -> dict[str, Any]:
        return {name: value for item in self.groups for name, value in item.fields}

    def is_left(self, name: str) -> bool:
        return any(item.left for item in self.groups if name in dict(item.fields))

    def axes_of(self, name: str) -> tuple[int, ...]:
        return next((item.axes for item in self.groups if name in dict(item.fields)), ())

    def __call__(self, batch: Batch, n_microbatches: int) -> list[Any]:
        return [self.trim_padding(piece) for piece in split_batch(batch, n_microbatches)]

    def trim_padding(self, batch: Batch) -> Any:
        parts = named_fields(batch)
        for item in self.groups:
            ruler = parts.get(item.fields[0][0])
            if isinstance(ruler, torch.Tensor) and len(ruler):
                for axis in item.axes:
                    parts |= self._trimmed(parts, item, axis)
        return _like(batch, parts)

    def _trimmed(self, parts: dict[str, Any], item: Group, axis: int) -> dict[str, Any]:
        ruler = item.fields[0][0]
        width = parts[ruler].shape[axis]
        alike = [name for name, part in parts.items() if tuple(getattr(part, "shape", ()))[axis:][:1] == (width,)]
        if item.lengths in parts:
            start, stop = 0, max(1, int(parts[item.lengths].view(-1, len(item.axes))[:, item.axes.index(axis)].max()))
        elif ruler == "attention_mask" and set(alike) - set(self.pad_values):
            # A field that we do not know, such as one from a user's collator, must stay aligned.
            return {}
        else:
            # Labels may reach beyond the inputs. A mask speaks for the ids, whose pad value may be a guess.
            pads = {name: pad for name, pad in item.fields if name in alike and (name == ruler or name != "input_ids")}
            marks = [(parts[name] != pad).transpose(0, axis).flatten(1).any(dim=1) for name, pad in pads.items()]
            used = torch.stack(marks).any(dim=0).nonzero()
            start, stop = (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 1)
        kept = (slice(None),) * axis + (slice(start, None) if item.left else slice(stop),)
        return {name: parts[name][kept].contiguous() for name, _ in item.fields if name in alike}

    def count_tokens(self, batch: Batch) -> int:
        parts = named_fields(batch)
        return sum(int((parts[name] != pad).sum()) for name, pad in (g.fields[0] for g in self.groups) if name in parts)


@dataclass(frozen=True)
class PadCollate:
    """A `collate_fn` that pads those fields, and stacks the others."""

    padding: PaddedFields

    def __call__(self, samples: Sequence[Any]) -> Any:
        rows = [named_fields(sample) for sample in samples]
        sides = {name: (value, item.left) for item in self.padding.groups for name, value in item.fields}
        parts = {}
        for name in rows[0]:
            values = [row[name] for row in rows]
            if name in sides:
                pad, left = sides[name]
                parts[name] = _stack_padded(_of_one_dtype(name, values, pad), pad, left)
            else:
                parts[name] = stack(values, name)
        lengths = {item.lengths: _lengths(rows, item) for item in self.padding.groups if item.lengths is not None}
        return _with_more(_like(samples[0], parts), lengths)


def _lengths(rows: list[dict[str, Any]], item: Group) -> torch.Tensor:
    shapes = torch.tensor([np.shape(row[item.fields[0][0]]) for row in rows])
    return shapes[:, [axis - 1 for axis in item.axes]].squeeze(1)


def _of_one_dtype(name: str, values: list[Any], pad: float) -> list[torch.Tensor]:
    """The widest of the rows'. An empty list has none of its own."""
    rows = [torch.as_tensor(value) for value in values]
    dtypes = {row.dtype for row, value in zip(rows, values) if row.numel() or hasattr(value, "dtype")}
    dtype = reduce(torch.promote_types, dtypes or [torch.as_tensor(pad).dtype])
    check_pad(name, pad, dtype)
    return [row if row.dtype == dtype else row.to(dtype) for row in rows]


@cache
def check_pad(name: str, pad: float, dtype: torch.dtype) -> None:
    if not (dtype.is_floating_point or dtype.is_complex) and torch.as_tensor(pad).to(dtype).item() != pad:
        raise DataError(
            f"{f'Field {name!r}' if name else 'A sample'} holds {dtype}, so it cannot be padded with {pad}. Give "
            "another value in pad_values, or a wider type."
        )


def _stack_padded(rows: list[torch.Tensor], pad: float, left: bool) -> torch.Tensor:
    if len({row.shape[1:] for row in rows}) > 1:
        return torch.stack(pad_alike(rows, pad, left, from_axis=0))
    return torch.nn.utils.rnn.pad_sequence(rows, True, pad, "left" if left else "right")


def pad_alike(tensors: Sequence[torch.Tensor], pad: float, left: bool, from_axis: int) -> list[torch.Tensor]:
    """Each padded to the largest size of any, along `from_axis` and all later axes."""
    sizes = np.array([tensor.shape[from_axis:] for tensor in tensors])
    # torch takes the last axis first.
    lacking = (sizes.max(axis=0) - sizes)[:, ::-1].tolist()
    sides = [[count for gap in gaps for count in ((gap, 0) if left else (0, gap))] for gaps in lacking]
    return [torch.nn.functional.pad(tensor, own, value=pad) for tensor, own in zip(tensors, sides)]


def _with_more(batch: Batch, fields: dict[str, Any]) -> Batch:
    """A mapping gets them by name, and any other batch at its end."""
    if not fields:
        return batch
    if isinstance(batch, Mapping):
        return {**batch, **fields}
    return (*named_fields(batch).values(), *fields.values())


def named_fields(node: Any) -> dict[str, Any]:
    """A flat batch's fields by name: a tuple's are "0", "1" and so on, and a bare tensor's is ""."""
    parts = children(node)
    return {"": node} if parts is None else {str(key): part for key, part in parts.items()}


def _like(node: Any, named: dict[str, Any]) -> Any:
    parts = children(node)
    return named[""] if parts is None else rebuild(node, {key: named[str(key)] for key in parts})
