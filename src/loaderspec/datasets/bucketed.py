"""Batching by length for your own dataset."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from loaderspec._errors import DataError, check_count, suggest
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._batch.padding import Group, PadCollate, Padding, named_fields
from loaderspec.specs._contract.fingerprint import digest, fingerprint_of
from loaderspec.specs._contract.seeding import borrowed_generators
from loaderspec.specs._order.base import Order, OrderRequest
from loaderspec.specs._order.lengths import Lengths, length_order

__all__ = ["spec"]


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
        lengths: One for each row. Defaults to the dataset's `lengths` attribute.
        max_tokens: Cap each global batch at this many rows times its longest.
        pad_values: The fields to pad, by key or place in a tuple, or one value if samples are bare tensors. Each
            microbatch is then trimmed of them, and fields of equal length stay aligned.
    """
    base = dataset if isinstance(dataset, DataloaderSpec) else DataloaderSpec(dataset, drop_last, shuffle)
    found = np.asarray(getattr(base.dataset, "lengths", ()) if lengths is None else lengths)
    if found.shape != (len(base.dataset),) or found.dtype.kind not in "iu" or found.min(initial=0) < 0:
        raise DataError(
            f"lengths must be {len(base.dataset)} whole numbers, one a row, not {found.dtype} {found.shape}."
        )
    bucketed = _Bucketed(base.dataset, found.astype(np.int64), max_tokens and check_count("max_tokens", max_tokens))
    if pad_values is not None:
        named = (
            {str(key): value for key, value in pad_values.items()}
            if isinstance(pad_values, Mapping)
            else {"": pad_values}
        )
        padding = Padding(_groups(base.dataset, found, named))
        bucketed.pad_values = named
        base = base._replace(collate_fn=base.collate_fn or PadCollate(padding), split_fn=padding)
    return base._replace(
        dataset=bucketed, collate_fn=collate_fn or base.collate_fn, shuffle=shuffle, drop_last=drop_last
    )


def _groups(dataset: Any, lengths: np.ndarray, pad_values: dict[str, Any]) -> tuple[Group, ...]:
    """Fields that are equally long in rows both short and long must stay aligned."""
    probes = lengths.argsort()[np.linspace(0, len(lengths) - 1, min(8, len(lengths))).astype(int)]
    with borrowed_generators():
        samples = [named_fields(dataset[index]) for index in probes.tolist()]
    aligned: dict[tuple[int, ...], list[tuple[str, Any]]] = {}
    for name in sorted(pad_values, key=lambda name: (name != "attention_mask", name != "input_ids")):
        if samples and name not in samples[0]:
            raise DataError(f"pad_values names {name!r}, which the samples lack. {suggest(name, samples[0])}")
        aligned.setdefault(tuple(len(sample[name]) for sample in samples), []).append((name, pad_values[name]))
    return tuple(Group(tuple(fields)) for fields in aligned.values())


class _Bucketed(Dataset[Any]):
    pad_values: dict[str, Any]

    def __init__(self, dataset: Any, lengths: np.ndarray, max_tokens: int | None) -> None:
        self.dataset, self.lengths, self.max_tokens = dataset, lengths, max_tokens

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name in ("count_rows", "count_loss_tokens", "locate"):
            return getattr(self.dataset, name)
        raise AttributeError(name)

    def make_order(self, request: OrderRequest) -> Order:
        return length_order(Lengths(self.lengths, self.lengths), self.max_tokens, request)

    def fingerprint(self) -> dict[str, Any]:
        return {**fingerprint_of(self.dataset), "lengths": digest(self.lengths)}
