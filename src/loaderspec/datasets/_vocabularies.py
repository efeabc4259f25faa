"""Word and SentencePiece vocabularies for translation.

Users pickle these into their own checkpoints, so this module keeps its path.
"""

import base64
import itertools
import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any
from unicodedata import is_normalized, normalize

from loaderspec._errors import DataError, MissingFileError, import_extra
from loaderspec._storage import File, read_json

VOCABULARY_VERSION = 1
_SPECIALS = {"pad": "<pad>", "unk": "<unk>", "sos": "<sos>", "eos": "<eos>"}


class Vocabulary:
    """Maps tokens to ids. Keywords such as `pad_idx` and `unk_token`, or a `config` that has them, set the specials."""

    pad_idx: int
    unk_idx: int
    sos_idx: int
    eos_idx: int

    def __init__(self, config: Any = None, **given: Any) -> None:
        self.specials: dict[str, Any] = {}
        for index, (name, token) in enumerate(_SPECIALS.items()):
            for key, default in (f"{name}_idx", index), (f"{name}_token", token):
                value = given.pop(key, None)
                self.specials[key] = getattr(config, key, default) if value is None else value
        if given:
            raise TypeError(f"Unknown vocabulary options: {', '.join(given)}.")
        self.__dict__.update(self.specials)

    @property
    def special_ids(self) -> list[int]:
        return [self.pad_idx, self.unk_idx, self.sos_idx, self.eos_idx]

    def __len__(self) -> int:
        raise NotImplementedError

    def token_to_idx(self, token: str) -> int:
        raise NotImplementedError

    def idx_to_token(self, idx: int) -> str:
        raise NotImplementedError

    def _ids(self, sentence: str) -> list[int]:
        return self.tokens_to_indices(sentence.split())

    def _text(self, ids: list[int]) -> str:
        return " ".join(self.indices_to_tokens(ids))

    def to_json(self) -> dict[str, Any]:
        return {"version": VOCABULARY_VERSION, "specials": self.specials}

    def tokens_to_indices(self, tokens: Iterable[str]) -> list[int]:
        return [self.token_to_idx(token) for token in tokens]

    def indices_to_tokens(self, indices: Iterable[int]) -> list[str]:
        return [self.idx_to_token(int(index)) for index in indices]

    def encode(self, sentence: str, add_special_tokens: bool = True) -> list[int]:
        """Returns a sentence's ids, between SOS and EOS if `add_special_tokens`."""
        ids = self._ids(sentence)
        return [self.sos_idx, *ids, self.eos_idx] if add_special_tokens else ids

    def decode(self, indices: Any, skip_special_tokens: bool = True) -> Any:
        """Returns the text of a row of ids, or a list of texts for a batch. `<unk>` counts as a special token."""
        ids = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        if ids and not isinstance(ids[0], int) and getattr(ids[0], "ndim", 1):
            return [self.decode(row, skip_special_tokens) for row in ids]
        skipped = set(self.special_ids) if skip_special_tokens else set()
        return self._text([int(index) for index in ids if int(index) not in skipped])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vocabulary to a JSON file, which `load_vocab` reads."""
        with File(path).written_atomically() as temporary:
            temporary.write_text(json.dumps(self.to_json(), ensure_ascii=False))


class SimpleVocab(Vocabulary):
    """A vocabulary of words between spaces, case kept. Those seen `min_freq` times get ids in order of appearance.

    Ids start from 4, and pass over those of the special tokens. Its length is what an embedding needs. A word is the
    same in any Unicode form, and keeps the spelling that it first had.
    """

    def __init__(self, min_freq: int | None = None, *, config: Any = None, **specials: Any) -> None:
        super().__init__(config, **specials)
        self.min_freq = getattr(config, "min_freq", 2) if min_freq is None else min_freq
        self.token2idx = {self.specials[f"{name}_token"]: self.specials[f"{name}_idx"] for name in _SPECIALS}
        self.idx2token = {index: token for token, index in self.token2idx.items()}
        if len(self.idx2token) < len(_SPECIALS) or min(self.idx2token) < 0:
            raise DataError(
                f"The four special tokens need spellings and ids of their own, from 0, not {self.specials}."
            )
        self.token_freqs: dict[str, int] = {}

    def __len__(self) -> int:
        return max(len(self.token2idx) - 1, next(reversed(self.idx2token)), *self.special_ids) + 1

    def build_vocab(self, sentences: Iterable[str]) -> None:
        """Counts the words of these sentences, and gives ids to those that have now been seen `min_freq` times."""
        counts = Counter(word for sentence in sentences for word in sentence.split())
        add_counts(self, list(counts), list(counts.values()))

    def token_to_idx(self, token: str) -> int:
        if token in self.token2idx:
            return self.token2idx[token]
        composed = normalize("NFC", token)
        return self.token2idx.get(composed, self._ids_of_uncomposed.get(composed, self.unk_idx))

    @cached_property
    def _ids_of_uncomposed(self) -> dict[str, int]:
        """The ids of the words that are not spelt in the composed form, by that form."""
        return {normalize("NFC", word): at for word, at in self.token2idx.items() if not is_normalized("NFC", word)}

    def idx_to_token(self, idx: int) -> str:
        return self.idx2token.get(idx, self.specials["unk_token"])

    def to_json(self) -> dict[str, Any]:
        ids = sorted(self.idx2token.keys() - set(self.special_ids))
        return {**super().to_json(), "words": self.indices_to_tokens(ids)}


def add_counts(vocab: SimpleVocab, words: Sequence[str], counts: Sequence[int]) -> None:
    spellings = {normalize("NFC", word): word for word in (*vocab.token_freqs, *vocab.token2idx)}
    for written, count in zip(words, counts):
        word = written if written in vocab.token2idx else spellings.setdefault(normalize("NFC", written), written)
        vocab.token_freqs[word] = vocab.token_freqs.get(word, 0) + count
    _add_words(vocab, (word for word, count in vocab.token_freqs.items() if count >= vocab.min_freq))


def _add_words(vocab: SimpleVocab, words: Iterable[str]) -> None:
    free = (index for index in itertools.count(len(_SPECIALS)) if index not in vocab.idx2token)
    for word in words:
        if word not in vocab.token2idx:
            vocab.token2idx[word] = index = next(free)
            vocab.idx2token[index] = word
    vars(vocab).pop("_ids_of_uncomposed", None)


class SentencePieceVocab(Vocabulary):
    """A trained SentencePiece model, whose special ids must be ours: pad 0, unk 1, bos 2 and eos 3 by default."""

    def __init__(self, model_path: str | os.PathLike[str] | bytes, *, config: Any = None, **specials: Any) -> None:
        super().__init__(config, **specials)
        name = "The saved vocabulary" if isinstance(model_path, bytes) else str(model_path)
        if not isinstance(model_path, bytes) and not File(model_path).exists():
            raise MissingFileError(f"{name}: no such SentencePiece model. Check the path.")
        proto = model_path if isinstance(model_path, bytes) else File(model_path).read()
        try:
            self.sp = import_extra("sentencepiece", "text").SentencePieceProcessor(model_proto=proto)
            found = [self.sp.pad_id(), self.sp.unk_id(), self.sp.bos_id(), self.sp.eos_id()]
        except (RuntimeError, OSError) as error:
            raise DataError(f"{name} is not a SentencePiece model ({error}). Give its .model file.") from error
        wanted = self.special_ids
        if found != wanted:
            raise DataError(
                f"{name} has the ids {found} for pad, unk, bos and eos, so {wanted} would collide with real pieces. "
                "Train it with pad_id={}, unk_id={}, bos_id={}, eos_id={}.".format(*wanted)
            )

    def __len__(self) -> int:
        return self.sp.get_piece_size()

    def token_to_idx(self, token: str) -> int:
        return self.sp.piece_to_id(token)

    def idx_to_token(self, idx: int) -> str:
        return self.sp.id_to_piece(idx)

    def _ids(self, sentence: str) -> list[int]:
        return self.sp.encode(sentence)

    def _text(self, ids: list[int]) -> str:
        return self.sp.decode(ids) if ids else ""

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "sentencepiece": base64.b64encode(self.sp.serialized_model_proto()).decode()}


def load_vocab(source: Any) -> Vocabulary:
    """Returns the vocabulary in `source`: a saved `.json` file, a SentencePiece `.model` file, or a vocabulary."""
    if isinstance(source, Vocabulary):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise DataError(f"A vocabulary is a SimpleVocab, a SentencePieceVocab or a path, not {type(source).__name__}.")
    if File(source).suffix != ".json":
        return SentencePieceVocab(source)
    saved = read_json(File(source))
    if not isinstance(saved, dict) or saved.get("version") != VOCABULARY_VERSION:
        raise DataError(
            f"{source} is not a vocabulary of version {VOCABULARY_VERSION}. Check it, or upgrade loaderspec."
        )
    if "sentencepiece" in saved:
        return SentencePieceVocab(base64.b64decode(saved["sentencepiece"]), **saved["specials"])
    vocabulary = SimpleVocab(**saved["specials"])
    _add_words(vocabulary, saved["words"])
    return vocabulary
