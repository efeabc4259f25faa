"""Padding samples into a batch, and trimming a microbatch to its own longest row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from loaderspec._errors import DataError
from loaderspec.specs._batch.trees import Batch, children, rebuild, split_batch

# The label that losses and metrics pass over.
IGNORED = -100


@dataclass(frozen=True)
class Group:
    """Fields that share a width, with their pad values. The first one's padding shows where each row ends."""

    fields: tuple[tuple[str, Any], ...]
    left: bool = False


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

    def __call__(self, batch: Batch, n_microbatches: int) -> list[Any]:
        return [self.trim_padding(piece) for piece in split_batch(batch, n_microbatches)]

    def trim_padding(self, batch: Batch) -> Any:
        parts = named_fields(batch)
        for item in self.groups:
            ruler = item.fields[0][0]
            if ruler not in parts or not len(parts[ruler]):
                continue
            width = parts[ruler].shape[1]
            alike = [name for name, part in parts.items() if tuple(getattr(part, "shape", ()))[1:2] == (width,)]
            if ruler == "attention_mask" and set(alike) - set(self.pad_values):
                # A field that we do not know, such as one from a user's collator, must stay aligned.
                continue
            # Labels may reach beyond the inputs. A mask speaks for the ids, whose pad value may be a guess.
            pads = {name: pad for name, pad in item.fields if name in alike and (name == ruler or name != "input_ids")}
            marks = [(parts[name] != pad).transpose(0, 1).flatten(1).any(dim=1) for name, pad in pads.items()]
            used = torch.stack(marks).any(dim=0).nonzero()
            start, stop = (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 1)
            kept = slice(start, None) if item.left else slice(stop)
            for name, _ in item.fields:
                if name in alike:
                    parts[name] = parts[name][:, kept].contiguous()
        return _like(batch, parts)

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
                tensors = [torch.as_tensor(value) for value in values]
                parts[name] = torch.nn.utils.rnn.pad_sequence(tensors, True, pad, "left" if left else "right")
            elif len({tuple(getattr(value, "shape", ())) for value in values}) > 1:
                raise DataError(
                    f"Rows differ in the shape of field {name!r}, and there is no rule to pad it. Give it one shape, "
                    "or give the spec a collate_fn that pads it."
                )
            else:
                parts[name] = default_collate(values)
        return _like(samples[0], parts)


def named_fields(node: Any) -> dict[str, Any]:
    """A flat batch's fields by name: a tuple's are "0", "1" and so on, and a bare tensor's is ""."""
    parts = children(node)
    return {"": node} if parts is None else {str(key): part for key, part in parts.items()}


def _like(node: Any, named: dict[str, Any]) -> Any:
    parts = children(node)
    return named[""] if parts is None else rebuild(node, {key: named[str(key)] for key in parts})
