"""Tokenises a text in pieces, so that no token reaches from a prompt into its answer and no space is gained."""

import json
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from loaderspec._errors import DataError
from loaderspec._tokenizers import PlainEncoder
from loaderspec.datasets._chat.controls import MARK, Controls
from loaderspec.datasets._text import Encoder

# The last tokens before a cut may differ from those of the whole text, so this many more are read than are kept.
_MARGIN = 64
# A long text is first cut at this many characters for each token that is wanted of it.
_CHARACTERS_PER_TOKEN = 8
# The reference tokenises so many in the time that a faster library takes to load.
_FAST_FROM_CHARACTERS = 1 << 20


class PieceTokenizer:
    """Gives the ids of each piece of a text. Of a long text it reads little more than the first `limit` tokens need."""

    def __init__(self, encoder: Encoder, controls: Controls, limit: int) -> None:
        self._controls, self._limit = controls, limit
        self._backends = {(False, False): encoder.backend()}
        self._fast: dict[tuple[bool, bool], PlainEncoder] = {}
        self._characters = Counter[tuple[bool, bool]]()
        tokenizer: Any = encoder.source
        self._control_ids = set(tokenizer.convert_tokens_to_ids(controls.tokens)) - {tokenizer.unk_token_id}
        self._first_cut = _CHARACTERS_PER_TOKEN * (limit + _MARGIN)

    def fills_limit(self, text: str) -> bool:
        """Whether a text is long, and leaves no room for another token."""
        return len(text) > 4 * self._limit and len(self.ids([[text]])[0][0]) >= self._limit

    def ids(self, texts: Sequence[Sequence[str]], from_end: bool = False) -> list[list[list[int]]]:
        """Returns each text's ids, piece by piece. With `from_end`, a text is one piece, and its end is kept."""
        found = self._encoded([_cut(pieces, self._first_cut, from_end) for pieces in texts])
        for at, pieces in enumerate(texts):
            size, whole = self._first_cut, sum(map(len, pieces))
            while size < whole and sum(map(len, found[at])) <= self._limit + _MARGIN:
                size *= 4
                [found[at]] = self._encoded([_cut(pieces, size, from_end)])
        return found

    def check_stays_text(self, pieces: Sequence[str], ids: list[list[int]]) -> None:
        """Refuses a spelling that this tokenizer can write in no other way than as the control token."""
        for piece, own in zip(pieces, ids):
            if MARK not in piece:
                continue
            if sum(map(self._control_ids.__contains__, own)) > len(self._controls.pattern.findall(piece)):
                raise DataError(
                    "it spells a control token, which this tokenizer cannot write as text. Correct or remove the row, "
                    "or set parse_specials=True if the token is meant"
                )

    def _encoded(self, texts: Sequence[Sequence[str]]) -> list[list[list[int]]]:
        found: list[list[list[int]]] = [[[] for _ in pieces] for pieces in texts]
        # By kind of backend: a stretch of text, how many of its ids to pass over, and the list that takes the others.
        waiting: dict[tuple[bool, bool], list[tuple[str, int, list[int]]]] = {}
        for pieces, lists in zip(texts, found):
            before = ""
            for piece, ids in zip(pieces, lists):
                for text, skipped, is_within_text in self._stretches(before, piece):
                    waiting.setdefault((is_within_text, MARK in piece), []).append((text, skipped, ids))
                before = piece or before
        # A piece's ids must be appended in order, and its stretch that continues earlier text is always the first.
        for kind in sorted(waiting, reverse=True):
            stretches = [text for text, _, _ in waiting[kind]]
            for (_, skipped, ids), own in zip(waiting[kind], self._ids_of(stretches, kind)):
                ids += own[skipped:]
        return found

    def _ids_of(self, texts: list[str], kind: tuple[bool, bool]) -> list[list[int]]:
        self._characters[kind] += sum(map(len, texts))
        if self._characters[kind] < _FAST_FROM_CHARACTERS:
            return [row.ids for row in self._backend(*kind).encode_batch_fast(texts, add_special_tokens=False)]
        if kind not in self._fast:
            self._fast[kind] = PlainEncoder(self._backend(*kind).to_str(), parses_specials=True)
        ids, bounds = self._fast[kind].encode(texts)
        return [ids[start:stop].tolist() for start, stop in pairwise(bounds.tolist())]

    def _stretches(self, before: str, piece: str) -> list[tuple[str, int, bool]]:
        """Cuts a piece so that it is tokenised as it would be after `before`, and not as the start of a text."""
        if not before or not piece:
            return [(piece, 0, False)]
        if token := next((token for token in self._controls.tokens if before.endswith(token)), None):
            return [(token + piece, 1, False)]
        cut = found.start() if (found := self._controls.pattern.search(piece)) else len(piece)
        return [(piece[:cut], 0, True), (piece[cut:], 0, False)]

    def _backend(self, is_within_text: bool, has_marks: bool) -> Any:
        if (is_within_text, has_marks) not in self._backends:
            plain = self._backends[False, False]
            described = json.loads(plain.to_str())
            changed = _without_first_space(described) if is_within_text else described
            changed = _removing_marks(changed, self._controls.tokens) if has_marks else changed
            self._backends[is_within_text, has_marks] = (
                plain if changed == described else type(plain).from_str(json.dumps(changed))
            )
        return self._backends[is_within_text, has_marks]


def _cut(pieces: Sequence[str], size: int, from_end: bool) -> list[str]:
    if from_end:
        return [piece[-size:] for piece in pieces]
    kept = []
    for piece in pieces:
        kept.append(piece[:size])
        size -= len(kept[-1])
    return kept


def _without_first_space(described: dict[str, Any]) -> dict[str, Any]:
    """Changes a tokenizer's JSON so that it puts no space before a text, as those of SentencePiece's kind do."""

    def changed(step: Any) -> Any:
        if isinstance(step, list):
            return list(map(changed, step))
        if not isinstance(step, dict):
            return step
        if step.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        settings = {"prepend_scheme": "never", "add_prefix_space": False}
        return {key: settings.get(key, changed(value)) for key, value in step.items()}

    # One that first splits at spaces has no other way to mark where any word begins.
    if "WhitespaceSplit" in str(described["pre_tokenizer"]):
        return described
    return described | {name: changed(described[name]) for name in ("normalizer", "pre_tokenizer")}


def _removing_marks(described: dict[str, Any], controls: Sequence[str]) -> dict[str, Any]:
    """Changes a tokenizer's JSON so that it finds the control tokens first, and then takes out the marks."""
    steps = [{"type": "Replace", "pattern": {"String": MARK}, "content": ""}, described["normalizer"]]
    added = [
        token | {"normalized": False} if token["content"] in controls else token for token in described["added_tokens"]
    ]
    return described | {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": list(filter(None, steps))},
    }
