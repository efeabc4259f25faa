"""Batching by length for your own dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from loaderspec._errors import DataError, check_count, suggest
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


@compared_on_resume(but=("dataset", "lengths"))
def spec(
    dataset: DataloaderSpec | Dataset[Any],
    *,
    lengths: Sequence[int] | np.ndarray | None = None,
    max_tokens: int | None = None,
    pad_values: Mapping[str | int, float] | float | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of rows of similar length.

    Args:
        dataset: A dataset, or a spec, whose other fields are kept.
        lengths: One for each row. Defaults to those of a text spec, or the dataset's `lengths` attribute.
        max_tokens: Cap each global batch at this many rows times its longest.
        pad_values: The fields to pad, by key or place in a tuple, or one value if samples are bare tensors. Each
            microbatch is then trimmed of them, and fields of equal length stay aligned.
    """
    base = dataset if isinstance(dataset, DataloaderSpec) else DataloaderSpec(dataset, drop_last, shuffle)
    found = _row_lengths(base, lengths)
    padding = None if pad_values is None else PaddedFields(_groups(base.dataset, found.lengths, pad_values))
    bucketed = _Bucketed(base, found, max_tokens and check_count("max_tokens", max_tokens), padding)
    result = DataloaderSpec(bucketed, drop_last, shuffle, collate_fn or base.collate_fn, **inherited_fields([base]))
    if padding is None:
        return result
    return result._replace(collate_fn=result.collate_fn or PadCollate(padding), split_fn=padding)


def _row_lengths(base: DataloaderSpec, given: Sequence[int] | np.ndarray | None) -> Lengths:
    known = plan_of(source_of(base).dataset).lengths
    if given is None and known is not None:
        return known()
    return checked_lengths(getattr(base.dataset, "lengths", ()) if given is None else given, len(base.dataset))


def _groups(dataset: Any, lengths: np.ndarray, given: Mapping[str | int, float] | float) -> tuple[Group, ...]:
    """Fields that are equally long in rows both short and long must stay aligned."""
    pad_values = {str(key): value for key, value in given.items()} if isinstance(given, Mapping) else {"": given}
    probes = lengths.argsort()[np.linspace(0, len(lengths) - 1, min(8, len(lengths))).astype(int)]
    with borrowed_generators():
        samples = [named_fields(dataset[index]) for index in probes.tolist()]
    aligned: dict[tuple[int, ...], list[tuple[str, Any]]] = {}
    for name in sorted(pad_values, key=lambda name: (name != "attention_mask", name != "input_ids")):
        if samples and name not in samples[0]:
            raise DataError(f"pad_values names {name!r}, which the samples lack. {suggest(name, samples[0])}")
        aligned.setdefault(tuple(len(sample[name]) for sample in samples), []).append((name, pad_values[name]))
    return tuple(Group(tuple(fields)) for fields in aligned.values())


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
        # That it starts from a full shuffle, whatever the source's blocks, is part of the stored order.
        return replace(super().plan(), lengths=lambda: self.rows, bucket=True, max_tokens=self.max_tokens, blocks=None)

    def fingerprint(self) -> dict[str, Any]:
        return {**fingerprint_of(self.dataset), "lengths": digest(self.rows.lengths)}
