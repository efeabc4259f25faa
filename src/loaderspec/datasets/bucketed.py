"""Batching by length for your own dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from loaderspec._errors import DataError, check_count, listing, suggest, warn
from loaderspec.datasets._operations import inherited_fields, source_of
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Group, PadCollate, PaddedFields, Sample, named_fields
from loaderspec.specs._contract import (
    ItemView,
    Traits,
    borrowed_generators,
    checked_lengths,
    compared_on_resume,
    digest,
    fingerprint_of,
    plan_of,
)
from loaderspec.specs._order import Lengths, Plan

__all__ = ["spec"]

_ROWS_JUDGED = 8


@compared_on_resume(but=("dataset", "lengths"))
def spec(
    dataset: DataloaderSpec | Dataset[Any],
    *,
    lengths: Sequence[int] | np.ndarray | None = None,
    max_tokens: int | None = None,
    pad_values: Mapping[str | int, float] | float | None = None,
    return_lengths: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of rows of similar length.

    Args:
        dataset: A dataset, or a spec, whose other fields are kept.
        lengths: One for each row. Defaults to those of a text spec, or the dataset's `lengths` attribute.
        max_tokens: Cap each global batch at this many rows times its longest.
        pad_values: The fields to pad, by key or place in a tuple, or one value if samples are bare tensors. They are
            padded along every axis in which rows differ. Each microbatch is then trimmed, and fields of equal length
            stay aligned.
        return_lengths: Add each row's own size in the padded fields: as `<field>_lengths`, or at a tuple's end. Fields
            that stay aligned share those of the first.
    """
    base = dataset if isinstance(dataset, DataloaderSpec) else DataloaderSpec(dataset, drop_last, shuffle)
    found = _row_lengths(base, lengths)
    if return_lengths and (pad_values is None or collate_fn is not None):
        raise DataError("return_lengths is part of this spec's own padding. Give pad_values, and no collate_fn.")
    padding = None if pad_values is None else _padding(base.dataset, found.lengths, pad_values, return_lengths)
    bucketed = _Bucketed(base, found, max_tokens and check_count("max_tokens", max_tokens), padding)
    if max_tokens and shuffle and bucketed.is_fetched:
        warn(
            "max_tokens sorts the whole epoch, so blocks are fetched again and again unless the cache holds all the "
            "data. Without it, bucketing keeps to the blocks' order."
        )
    result = DataloaderSpec(bucketed, drop_last, shuffle, collate_fn or base.collate_fn, **inherited_fields([base]))
    if padding is None:
        return result
    given = None if return_lengths else result.collate_fn
    return result._replace(collate_fn=given or PadCollate(padding), split_fn=padding)


def _row_lengths(base: DataloaderSpec, given: Sequence[int] | np.ndarray | None) -> Lengths:
    known = plan_of(source_of(base).dataset).lengths
    if given is None and known is not None:
        return known()
    if given is None and not hasattr(base.dataset, "lengths") and len(base.dataset):
        raise DataError("This dataset does not say how long its rows are. Give lengths, one for each row.")
    return checked_lengths(getattr(base.dataset, "lengths", ()) if given is None else given, len(base.dataset))


def _padding(
    dataset: Any, lengths: np.ndarray, given: Mapping[str | int, float] | float, with_lengths: bool
) -> PaddedFields:
    """Judged by rows both short and long. Fields that are equally long in all of them must stay aligned."""
    pad_values = {str(key): value for key, value in given.items()} if isinstance(given, Mapping) else {"": given}
    probes = lengths.argsort()[np.linspace(0, len(lengths) - 1, min(_ROWS_JUDGED, len(lengths))).astype(int)]
    with borrowed_generators():
        samples = [dataset[index] for index in probes.tolist()]
    if not samples:
        return PaddedFields()
    rows = list(map(named_fields, samples))
    aligned: dict[tuple[tuple[int, ...], bytes], list[tuple[str, Any]]] = {}
    for name in sorted(pad_values, key=lambda name: (name != "attention_mask", name != "input_ids")):
        aligned.setdefault(_varying_axes(rows, name), []).append((name, pad_values[name]))
    groups = [Group(tuple(fields), axes=axes) for (axes, _), fields in aligned.items()]
    if not with_lengths:
        return PaddedFields(tuple(groups))
    is_named = isinstance(samples[0], Mapping)
    names = [f"{item.fields[0][0]}_lengths" if is_named else str(len(rows[0]) + at) for at, item in enumerate(groups)]
    for name in set(names) & rows[0].keys():
        raise DataError(f"The samples already have a field {name!r}. Rename it, or leave out return_lengths.")
    return PaddedFields(tuple(replace(item, lengths=name) for item, name in zip(groups, names)))


def _varying_axes(rows: list[dict[str, Any]], name: str) -> tuple[tuple[int, ...], bytes]:
    """The batch's axes along which a field's rows differ (the first after the rows, if none), and their sizes."""
    if name not in rows[0]:
        if not name:
            raise DataError(f"The samples have several fields, so pad_values must name some of: {listing(rows[0])}.")
        raise DataError(f"pad_values names {name!r}, which the samples lack. {suggest(name, rows[0])}")
    shapes = [np.shape(row[name]) for row in rows]
    if len(set(map(len, shapes))) > 1 or not shapes[0]:
        raise DataError(f"pad_values names {name!r}, whose rows have the shapes {listing(shapes)}. Name a sequence.")
    sizes = np.array(shapes)
    axes = np.flatnonzero(np.ptp(sizes, axis=0)).tolist() or [0]
    return tuple(axis + 1 for axis in axes), sizes[:, axes].tobytes()


class _Bucketed(ItemView):
    def __init__(
        self, base: DataloaderSpec, rows: Lengths, max_tokens: int | None, padding: PaddedFields | None
    ) -> None:
        super().__init__([base.dataset], base.collate_fn)
        self.dataset, self.rows, self.max_tokens = base.dataset, rows, max_tokens
        self.padding = padding or self.padding
        self._has_drawn_source = not super().plan().sees_each_once

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[index]

    def __getitems__(self, indices: list[int]) -> list[Sample]:
        return [self.dataset[index] for index in indices]

    @property
    def traits(self) -> Traits:
        traits = super().traits
        return replace(traits, padding=self.padding, was_reordered=traits.was_reordered or self._has_drawn_source)

    def plan(self) -> Plan:
        plan = super().plan()
        # That it starts from a full shuffle, unless order="blocks" was asked for, is part of the stored order.
        blocks = plan.blocks if plan.blocks is not None and plan.blocks.keeps_lanes else None
        return replace(plan, lengths=lambda: self.rows, bucket=True, max_tokens=self.max_tokens, blocks=blocks)

    def fingerprint(self) -> dict[str, Any]:
        return {**fingerprint_of(self.dataset), "lengths": digest(self.rows.lengths)}
