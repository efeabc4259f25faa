"""Which fields of a batch are padded, and trimming a microbatch to its own longest row.

A row's end is known from the sizes noted when it was padded, from an attention mask, or from a field of lengths.
It is never told by a cell's value, since a real cell may equal the pad value.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from loaderspec.specs._batch.row_sizes import RowSizes, is_dense, is_pad, sizes_of, with_sizes
from loaderspec.specs._batch.trees import Batch, children, leaves, rebuild, shape_of, split_batch

# The label that losses and metrics pass over.
IGNORED = -100


@dataclass(frozen=True)
class Group:
    """Fields that are padded together, on the same side, with their pad values. Tokens are counted in the first."""

    fields: tuple[tuple[str, Any], ...]
    left: bool = False

    def __post_init__(self) -> None:
        # Tuples compare their items by identity first, so groups that pad with the same NaN object are equal.
        object.__setattr__(self, "fields", tuple((name, math.nan if pad != pad else pad) for name, pad in self.fields))

    @cached_property
    def mask(self) -> str | None:
        """The name of the attention mask of the group's `input_ids`, which also shows padding that was stored."""
        names = dict(self.fields)
        sides = [name.removesuffix("input_ids") for name in names if name.endswith("input_ids")]
        return next((mask for side in sides if (mask := f"{side}attention_mask") in names), None)


def group(left: bool = False, **pad_values: Any) -> Group:
    return Group(tuple(pad_values.items()), left)


class LengthsField(NamedTuple):
    """A field added to each batch, with each row's size in the fields `of` along `axes`: by default, all but rows."""

    name: str
    of: tuple[str, ...]
    axes: tuple[int, ...] | None


@dataclass(frozen=True)
class PaddedFields:
    """The fields of a batch that are padded. As a `split_fn`, it trims each piece to its own longest row.

    Dropout depends on a tensor's width, which therefore must not depend on the rest of the rank's batch.
    """

    groups: tuple[Group, ...] = ()
    lengths: tuple[LengthsField, ...] = ()

    @classmethod
    def of_all(cls, each: Sequence["PaddedFields"]) -> "PaddedFields":
        groups = dict.fromkeys(item for padding in each for item in padding.groups)
        return cls(tuple(groups), tuple(dict.fromkeys(item for padding in each for item in padding.lengths)))

    @property
    def pad_values(self) -> dict[str, Any]:
        return {name: value for item in self.groups for name, value in item.fields}

    def is_left(self, name: str) -> bool:
        return any(item.left for item in self.groups if name in dict(item.fields))

    def axes_of(self, name: str, ndim: int) -> Iterable[int]:
        """Returns the axes of a batch's field along which rows may differ."""
        stated = next((item.axes for item in self.lengths if name in item.of), None)
        return stated or (range(1, ndim) if name in self.pad_values else ())

    def __call__(self, batch: Batch, n_microbatches: int) -> list[Any]:
        return [self.trim_padding(piece) for piece in split_batch(self.with_stated_sizes(batch), n_microbatches)]

    def with_stated_sizes(self, batch: Batch, only_to_count: bool = False) -> Batch:
        """Returns the batch with row sizes taken from its fields of lengths, wherever those still fit the tensors.

        A field in whose padding a user's function may have put values gets none, so that it is never trimmed.

        Args:
            only_to_count: Give such a field its sizes too, since nothing will be cut by them.
        """
        if not self.lengths:
            return batch
        parts = named_fields(batch)
        for item in self.lengths:
            for name in item.of:
                if not (is_dense(part := parts.get(name)) and is_dense(lengths := parts.get(item.name)) and len(part)):
                    continue
                stated = dict(zip(self.axes_of(name, part.ndim), lengths.reshape(len(lengths), -1).T.tolist()))
                if not lengths.is_floating_point() and all(part.shape[at:][:1] == (max(stated[at]),) for at in stated):
                    by_axis = tuple(stated.get(at, [part.shape[at]] * len(part)) for at in range(1, part.ndim))
                    sizes = RowSizes(by_axis, None, self.is_left(name))
                    if only_to_count or _has_blank_padding(part, sizes, list(stated), self.pad_values[name]):
                        parts[name] = with_sizes(part.view_as(part), sizes)
        return with_fields(batch, parts)

    def trim_padding(self, batch: Batch) -> Any:
        """Cuts off the padding that all rows have, unless a field that cannot be cut may be aligned with it."""
        parts = named_fields(batch)
        parts |= self._cut_to_sizes(parts)
        for item in self.groups:
            parts |= self._cut_to_mask(parts, item)
        return with_fields(batch, parts)

    def _cut_to_sizes(self, parts: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields that their row sizes allow to be trimmed. Those with equal sizes stay aligned."""
        cut = {name: found for name, part in parts.items() if (found := _without_common_padding(part)) is not None}
        trimmed = {name: found for name, found in cut.items() if found is not parts[name]}
        for name in list(trimmed):
            widths = {before for before, after in zip(parts[name].shape, cut[name].shape) if before != after}
            if _has_width(parts, widths, but={*cut, *self._under_other_masks(name, parts)}):
                del trimmed[name]
        return trimmed

    def _under_other_masks(self, name: str, parts: dict[str, Any]) -> list[str]:
        """Returns the fields that have another mask, and so are not aligned with this one, such as a decoder's."""
        others = [item for item in self.groups if item.mask in parts and name not in dict(item.fields)]
        return [field for item in others for field, _ in item.fields] if name in self.pad_values else []

    def _cut_to_mask(self, parts: dict[str, Any], item: Group) -> dict[str, Any]:
        """Returns a group's fields without the columns that are padding in every row, as its mask shows them."""
        if item.mask is None or not is_dense(mask := parts.get(item.mask)) or mask.ndim != 2:
            return {}
        width = mask.shape[1]
        pads = {name: pad for name, pad in item.fields if _is_aligned(parts.get(name), mask)}
        used = (mask != 0).any(dim=0)
        if not used.any() or used[0 if item.left else -1] or _has_width(parts, {width}, but=self.pad_values.keys()):
            return {}
        # Labels may reach beyond the inputs. The ids are not looked at, since their pad value may be a guess.
        for name in pads.keys() - {item.mask, item.mask.replace("attention_mask", "input_ids")}:
            used |= ~is_pad(parts[name], pads[name]).transpose(0, 1).flatten(1).all(dim=1).to(used.device)
        places = used.nonzero()
        kept = slice(int(places[0]), None) if item.left else slice(int(places[-1]) + 1)
        return {name: parts[name][:, kept].contiguous() for name in pads}

    def count_tokens(self, batch: Batch) -> int:
        """Counts the tokens that are not padding, by each group's mask or else by its first field."""
        parts, tokens = named_fields(self.with_stated_sizes(batch, only_to_count=True)), 0
        for item in self.groups:
            name, pad = (item.mask, 0) if item.mask in parts else item.fields[0]
            if name not in parts:
                continue
            if name != item.mask and (sizes := sizes_of(parts[name])) is not None:
                tokens += sizes.count_real_cells(parts[name].shape)
            else:
                # A user's function has lost the sizes. Going by the pad value is nearer than counting padding too.
                tokens += int((~is_pad(torch.as_tensor(parts[name]), pad)).sum())
        return tokens

    def count_padding(self, batch: Batch) -> tuple[int, int]:
        """Returns the cells of padding and all the cells, by each group's mask or else by its fields' row sizes."""
        parts, real, cells = named_fields(self.with_stated_sizes(batch, only_to_count=True)), 0, 0
        for item in self.groups:
            if item.mask is not None and is_dense(mask := parts.get(item.mask)):
                real, cells = real + int(mask.count_nonzero()), cells + mask.numel()
                continue
            for part in (parts.get(name) for name, _ in item.fields):
                if part is not None and (sizes := sizes_of(part)) is not None:
                    real, cells = real + sizes.count_real_cells(part.shape), cells + part.numel()
        return cells - real, cells


def _without_common_padding(part: Any) -> torch.Tensor | None:
    """Trims a tensor by its row sizes. Returns None if it has none, or if its padding has since been written to."""
    if (sizes := sizes_of(part)) is None:
        return None
    kept = part
    for axis, own in enumerate(sizes.by_axis, 1):
        # Models fail on a width of 0.
        width, full = max(1, max(own, default=0)), part.shape[axis]
        if own and width < full:
            rest = kept.narrow(axis, 0 if sizes.left else width, full - width)
            if sizes.pad is not None and not is_pad(rest, sizes.pad).all():
                return None
            kept = kept.narrow(axis, full - width if sizes.left else 0, width)
    return part if kept is part else with_sizes(kept.contiguous(), sizes)


def _has_blank_padding(part: torch.Tensor, sizes: RowSizes, axes: list[int], pad: float) -> bool:
    """Returns whether the padding along these axes holds `pad`, or is the same throughout, as after normalising."""
    cells = part.movedim(axes, list(range(1, 1 + len(axes))))
    is_padding = torch.zeros(cells.shape[: 1 + len(axes)], dtype=torch.bool)
    for at, axis in enumerate(axes, 1):
        places = torch.arange(part.shape[axis]).flip(0) if sizes.left else torch.arange(part.shape[axis])
        is_padding.movedim(at, -1)[...] |= places >= torch.tensor(sizes.by_axis[axis - 1]).view(-1, *[1] * len(axes))
    padding, is_ever_wide = cells[is_padding.to(part.device)], is_padding.flatten(1).sum(1).max() > 1
    # Where no row has more than one cell of padding, equal cells may be values that a function shifted there.
    return bool(is_pad(padding, pad).all() or (is_ever_wide and (padding == padding[:1]).all()))


def _has_width(parts: dict[str, Any], widths: set[int], but: Iterable[str]) -> bool:
    """Returns whether any field not in `but`, such as one that a user has added, has an axis of such a size."""
    others = {name: parts[name] for name in parts.keys() - but}
    return any(widths.intersection(shape_of(leaf)[1:]) for _, leaf in leaves(others))


def _is_aligned(part: Any, mask: torch.Tensor) -> bool:
    """Returns whether a field is as wide as the mask, unless their row sizes show that to be by chance."""
    if not is_dense(part) or part.shape[:2] != mask.shape:
        return False
    own, masks = sizes_of(part), sizes_of(mask)
    return own is None or masks is None or own.by_axis[:1] == masks.by_axis[:1]


def named_fields(node: Any) -> dict[str, Any]:
    """Returns a flat batch's fields by name. A tuple's are called "0", "1" and so on, and a bare tensor is ""."""
    parts = children(node)
    return {"": node} if parts is None else {str(key): part for key, part in parts.items()}


def with_fields(node: Any, named: dict[str, Any]) -> Any:
    """Undoes `named_fields`: returns a batch of the same type as `node` that holds these fields."""
    parts = children(node)
    return named[""] if parts is None else rebuild(node, {key: named[str(key)] for key in parts})
