"""Batching by length for your own dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from torch.utils.data import Dataset

from loaderspec._errors import DataError, check_choice, check_count, listing, suggest, warn
from loaderspec._operations import inherited_fields, source_of
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch import Group, LengthsField, PadCollate, PaddedFields, Sample, named_fields
from loaderspec.specs._contract import (
    Selection,
    Traits,
    borrowed_generators,
    checked_lengths,
    compared_on_resume,
    digest,
    fingerprint_of,
    plan_of,
    reader_of,
    seed_host,
    traits_of,
)
from loaderspec.specs._order import Lengths, Plan

__all__ = ["spec"]

# This limits a dataset whose rows must be read to be measured. A list is measured whole.
_MOST_ROWS_MEASURED = 256


@compared_on_resume(but=("dataset", "lengths"))
def spec(
    dataset: DataloaderSpec | Dataset[Any],
    *,
    lengths: Sequence[int] | np.ndarray | None = None,
    max_tokens: int | None = None,
    pad_values: Mapping[str | int, float] | float | None = None,
    return_lengths: bool | Literal["shapes"] = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Batches of rows of similar length.

    Args:
        dataset: A dataset, or a spec, whose other fields are kept.
        lengths: One for each row. Defaults to those of a text spec, or the dataset's `lengths` attribute.
        max_tokens: Cap each global batch at this many rows times its longest. Defaults to the spec's own cap.
        pad_values: The fields to pad, by key or place in a tuple, or one value if samples are bare tensors. They are
            padded along every axis in which rows differ. Each microbatch is then trimmed to its own longest row.
        return_lengths: Add each row's own size in the padded fields, along the axes in which rows differ: as
            `<field>_lengths`, or at a tuple's end. Fields of equal sizes share those of the first. With "shapes",
            every padded field gets its own, for all its axes.
        drop_last: Defaults to the spec's own, and for a bare dataset to True.
    """
    if drop_last is None:
        drop_last = dataset.drop_last if isinstance(dataset, DataloaderSpec) else True
    base = dataset if isinstance(dataset, DataloaderSpec) else DataloaderSpec(dataset, drop_last, shuffle)
    found = _row_lengths(base, lengths)
    check_choice("return_lengths", return_lengths, (False, True, "shapes"))
    if return_lengths and (pad_values is None or collate_fn is not None):
        raise DataError("return_lengths is part of this spec's own padding. Give pad_values, and no collate_fn.")
    padding = None if pad_values is None else _padding(base.dataset, found.lengths, pad_values, return_lengths)
    bucketed = _Bucketed(base, found, None if max_tokens is None else check_count("max_tokens", max_tokens), padding)
    if max_tokens and shuffle and bucketed.is_fetched:
        warn(
            "max_tokens sorts the whole epoch, so blocks are fetched again and again unless the cache holds all the "
            "data. Without it, bucketing keeps to the blocks' order."
        )
    result = DataloaderSpec(bucketed, drop_last, shuffle, collate_fn or base.collate_fn, **inherited_fields([base]))
    if padding is None:
        return result
    if return_lengths or result.collate_fn is None:
        collate_fn = PadCollate(padding)
    elif collate_fn is None and isinstance(getattr(result.collate_fn, "padding", None), PaddedFields):
        # The collate_fn is a built-in source's own, which must now pad these fields too.
        collate_fn = replace(result.collate_fn, padding=padding)  # type: ignore[type-var]
    if not bucketed.reads_batches:
        # So the dataset is padded in another spec too, such as one of its Subset.
        bucketed.collate_fn = collate_fn or result.collate_fn
    return result._replace(collate_fn=collate_fn or result.collate_fn, split_fn=padding)


def _row_lengths(base: DataloaderSpec, given: Sequence[int] | np.ndarray | None) -> Lengths:
    known = plan_of(source_of(base).dataset).lengths
    if given is None and known is not None:
        return known()
    if given is None and not hasattr(base.dataset, "lengths") and len(base.dataset):
        raise DataError("This dataset does not say how long its rows are. Give lengths, one for each row.")
    return checked_lengths(getattr(base.dataset, "lengths", ()) if given is None else given, len(base.dataset))


def _padding(
    dataset: Any, lengths: np.ndarray, given: Mapping[str | int, float] | float, return_lengths: bool | str
) -> PaddedFields:
    pad_values = {str(key): value for key, value in given.items()} if isinstance(given, Mapping) else {"": given}
    names = sorted(pad_values, key=lambda name: (name != "attention_mask", name != "input_ids"))
    with borrowed_generators():
        first = _sample(dataset, 0)
    fields = named_fields(first)
    _shapes_of(fields, names)
    source = traits_of(dataset)
    groups = _groups({name: pad_values[name] for name in names}, source)
    if not return_lengths:
        return PaddedFields(groups, source.padding.lengths)
    shared = [((name,), None) for name in names] if return_lengths == "shapes" else _measured(dataset, lengths, names)
    added = tuple(
        LengthsField(f"{of[0]}_lengths" if isinstance(first, Mapping) else str(len(fields) + at), of, axes)
        for at, (of, axes) in enumerate(shared)
    )
    for name in {item.name for item in added} & fields.keys():
        raise DataError(f"The samples already have a field {name!r}. Rename it, or leave out return_lengths.")
    return PaddedFields(groups, added)


def _groups(pad_values: dict[str, float], source: Traits) -> tuple[Group, ...]:
    """The source's groups, with these values. New fields join the first, and so share its side and its mask."""
    groups = [
        replace(item, fields=tuple((name, pad_values.pop(name, pad)) for name, pad in item.fields))
        for item in source.padding.groups
    ] or [Group(())]
    if source.masks_loss and "attention_mask" in pad_values:
        groups.append(Group((("attention_mask", pad_values.pop("attention_mask")),)))
    groups[0] = replace(groups[0], fields=(*groups[0].fields, *pad_values.items()))
    return tuple(item for item in groups if item.fields)


def _sample(dataset: Any, index: int) -> Sample:
    """Reads a row with the generators seeded, so that all ranks measure the same."""
    seed_host(index)
    return dataset[index]


def _shapes_of(fields: dict[str, Any], names: list[str]) -> list[tuple[int, ...]]:
    for name in names:
        if name not in fields and not name:
            raise DataError(f"The samples have several fields, so pad_values must name some of: {listing(fields)}.")
        if name not in fields:
            raise DataError(f"pad_values names {name!r}, which the samples lack. {suggest(name, fields)}")
    shapes = [tuple(np.shape(fields[name])) for name in names]
    if () in shapes:
        raise DataError(f"pad_values names {names[shapes.index(())]!r}, which holds one value a row. Name a sequence.")
    return shapes


def _measured(
    dataset: Any, lengths: np.ndarray, names: list[str]
) -> list[tuple[tuple[str, ...], tuple[int, ...] | None]]:
    """The fields that can share their lengths, and the batch's axes that those must cover.

    `PadCollate` refuses a batch in which rows that were not measured show that this is too little.
    """
    samples = dataset
    if type(dataset) not in (list, tuple):
        places = np.linspace(0, len(lengths) - 1, min(len(lengths), _MOST_ROWS_MEASURED)).round().astype(int)
        rows = np.sort(lengths.argsort(kind="stable")[places])
        samples, lengths = (_sample(dataset, index) for index in rows.tolist()), lengths[rows]
    with borrowed_generators():
        by_row = [_shapes_of(named_fields(sample), names) for sample in samples]
    shared: dict[tuple[tuple[int, ...], bytes], list[str]] = {}
    for name, shapes in zip(names, zip(*by_row)):
        if len(set(map(len, shapes))) > 1:
            raise DataError(f"pad_values names {name!r}, whose rows have the shapes {listing(set(shapes))}. Mend them.")
        sizes = np.array(shapes)
        axes = _axes_to_report(sizes, lengths)
        shared.setdefault((tuple(axis + 1 for axis in axes), sizes[:, axes].tobytes()), []).append(name)
    return [(tuple(of), axes) for (axes, _), of in shared.items()]


def _axes_to_report(sizes: np.ndarray, lengths: np.ndarray) -> list[int]:
    """The axes in which these rows differ. If they differ in none: the one that `lengths` measures, or else all."""
    varying = np.flatnonzero(np.ptp(sizes, axis=0)).tolist()
    measured = np.flatnonzero((sizes == lengths[:, None]).all(axis=0)).tolist()
    return varying or (measured if len(measured) == 1 else list(range(sizes.shape[1])))


class _Bucketed(Selection):
    def __init__(
        self, base: DataloaderSpec, rows: Lengths, max_tokens: int | None, padding: PaddedFields | None
    ) -> None:
        super().__init__([reader_of(base.dataset, base.collate_fn)])
        self.rows, self.max_tokens = rows, max_tokens
        self.padding = padding or self.padding

    @property
    def traits(self) -> Traits:
        traits = super().traits
        if traits.count_tokens is None and "input_ids" in self.padding.pad_values:
            traits = replace(traits, count_tokens=self.padding.count_tokens)
        return replace(traits, padding=self.padding)

    def plan(self) -> Plan:
        plan = super().plan()
        max_tokens = self.max_tokens or plan.max_tokens
        return replace(plan, lengths=lambda: self.rows, bucket=True, max_tokens=max_tokens)

    def fingerprint(self) -> dict[str, Any]:
        return {**fingerprint_of(self.given_datasets[0]), "lengths": digest(self.rows.lengths)}
