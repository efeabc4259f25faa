"""Single sentences and pairs, tokenised as a classifier takes them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from loaderspec._errors import DataError, check_count
from loaderspec.datasets._store import Store
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.datasets._text.unicode_forms import Respeller
from loaderspec.specs._batch import Group, Ragged, group


class Sentences:
    """Tokenises one or two columns of text for a `Store`, and reads them back. Fields' names begin with `prefix`."""

    def __init__(self, encoder: Encoder, columns: Any, max_seq_len: int | None, prefix: str = "") -> None:
        self.prefix = prefix
        self.encoder, self.columns = encoder, [columns] if isinstance(columns, (str, int)) else list(columns)
        if len(self.columns) not in (1, 2):
            raise DataError(f"text_cols must name one column, or two for pairs, not {self.columns}.")
        source = encoder.source
        own_limit = getattr(source, "model_max_length", 512)
        self.limit = check_count("max_seq_len", max_seq_len or (own_limit if own_limit < 10**9 else 512), least=4)
        self.has_types = source is None or "token_type_ids" in source.model_input_names
        self.left = getattr(source, "padding_side", "right") == "left"
        # Padding is masked, so a tokenizer without a pad token can use its end token.
        self.pad_id = encoder.special("pad", "[PAD]", getattr(source, "eos_token", None) or "<pad>")
        self.options = [encoder.key, self.columns, self.limit, self.has_types]
        self._backend: Any = None
        self._respell = Respeller(encoder)

    def encode(self, texts: Sequence[Sequence[str]], notes: Counter[str], facts: dict[str, Any]) -> dict[str, Ragged]:
        texts = [self._respell(column, facts) for column in texts]
        self._backend = self._backend or self.encoder.backend(self.limit)
        rows = self._backend.encode_batch_fast(list(texts[0]) if len(texts) == 1 else list(zip(*texts)))
        notes[f"rows were truncated to {self.limit} tokens"] += sum(bool(row.overflowing) for row in rows)
        types = {"token_type_ids": Ragged.of([row.type_ids for row in rows], np.int8)} if self.has_types else {}
        return self._prefixed({"input_ids": Ragged.of([row.ids for row in rows]), **types})

    @property
    def group(self) -> Group:
        return group(self.left, **self._prefixed({"attention_mask": 0, "input_ids": self.pad_id, "token_type_ids": 0}))

    def read(self, store: Store, indices: np.ndarray) -> dict[str, np.ndarray]:
        stored = store[f"{self.prefix}input_ids"]
        ids = stored.take_padded(indices, self.pad_id, left=self.left)
        used = np.arange(ids.shape[1]) < stored.bounds(indices)[1][:, None]
        batch = {"input_ids": ids, "attention_mask": (used[:, ::-1] if self.left else used).astype(np.int64)}
        if self.has_types:
            batch["token_type_ids"] = store[f"{self.prefix}token_type_ids"].take_padded(indices, 0, left=self.left)
        return self._prefixed(batch)

    def _prefixed(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: field for name, field in fields.items()}
