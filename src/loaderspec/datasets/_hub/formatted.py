"""A Hugging Face dataset's rows as it formats them itself: with a transform, with decoded pictures, or as a stream."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from loaderspec._errors import DataError, warn
from loaderspec.datasets._hub.fields import (
    LABEL_COLUMNS,
    Collation,
    LabelCounter,
    TokenFacts,
    are_packed,
    content_of,
    find_groups,
    is_causal,
    meanings_of,
)
from loaderspec.datasets._labels import LabelNames, number_labels
from loaderspec.datasets._text import Sentences
from loaderspec.specs._batch import PaddedFields
from loaderspec.specs._contract import BuiltIn, Traits, borrowed_generators

_ROWS_JUDGED = 8


class _Formatted(BuiltIn):
    def __init__(
        self,
        data: Any,
        columns: Sequence[str] | None,
        sentences: Sentences | None,
        label_names: LabelNames,
        tokens: TokenFacts,
        collation: Collation,
    ) -> None:
        self.data, self.columns, self.sentences = data, columns, sentences
        self.label_names = None if label_names is None else number_labels({}, label_names)[1]
        self.meanings = meanings_of(data, tokens, label_names)
        self.options = {"tokenizing": sentences and sentences.options, "label_names": self.label_names}
        with borrowed_generators():
            samples = self._first_rows()
        self.padding = PaddedFields(tuple(find_groups(samples, tokens, collation)))
        self.is_packed, self.tokenizer = are_packed(samples), tokens.tokenizer
        has_labels = collation.collate_fn is None and "labels" in self.padding.pad_values
        self.label_counter = LabelCounter(is_causal(samples)) if has_labels else None

    @property
    def traits(self) -> Traits:
        return Traits(
            count_loss_tokens=self.label_counter,
            padding=self.padding,
            is_packed=self.is_packed,
            tokenizer=lambda: self.tokenizer,
            learned={"label_names": self.label_names},
            meanings=lambda: self.meanings,
        )

    def _first_rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def _row(self, row: dict[str, Any]) -> dict[str, Any]:
        default = [name for name in row if name in LABEL_COLUMNS] if self.sentences else row
        kept = {name: row[name] for name in (default if self.columns is None else self.columns)}
        for name in LABEL_COLUMNS:
            if isinstance(label := kept.get(name), str):
                if self.label_names is None:
                    raise DataError(f"Column {name!r} holds text, such as {label!r}. Give the classes as label_names.")
                kept[name] = number_labels({label: f"Column {name!r}"}, self.label_names)[0][0]
        if self.sentences is None:
            return kept
        notes: Counter[str] = Counter()
        encoded = self.sentences.encode([[row[str(name)] or ""] for name in self.sentences.columns], notes)
        if notes.total():
            warn(f"Some rows are being truncated to {self.sentences.limit} tokens.")
        return {name: flat.values for name, flat in encoded.items()} | kept


class FormattedRows(_Formatted):
    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._row(self.data[index])

    def _first_rows(self) -> list[dict[str, Any]]:
        return [self[index] for index in range(min(len(self), _ROWS_JUDGED))]

    def fingerprint(self) -> dict[str, Any]:
        return {"content": content_of(self.data)}


class FormattedStream(_Formatted):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._row, self.data)

    def __getattr__(self, name: str) -> Any:
        """What `Stream` asks of its source."""
        if name in ("state_dict", "load_state_dict", "set_epoch", "cast_column", "_ex_iterable"):
            return getattr(self.data, name)
        raise AttributeError(name)

    def _first_rows(self) -> list[dict[str, Any]]:
        if not (rows := list(map(self._row, self.data.take(_ROWS_JUDGED)))):
            raise DataError("The stream has no rows. Check its split and filters.")
        return rows
