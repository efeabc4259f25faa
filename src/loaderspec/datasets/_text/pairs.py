"""Sentence pairs: reading them, tokenising them once, and batching them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import torch

from loaderspec._errors import DataError, check_count, warn
from loaderspec._records import BLOCK_ROWS, TABLE_SUFFIXES, ColumnKey, RecordReader, TextOptions
from loaderspec._storage import File, Paths, find_split_files, in_parallel, read_lines
from loaderspec._tokenizers import describe_unknown
from loaderspec.datasets._store import Store
from loaderspec.datasets._text.cerebras import is_table
from loaderspec.datasets._text.dataset import StoredText
from loaderspec.datasets._text.parallel import parallel_files, side_files
from loaderspec.datasets._text.tokenizers import refuse_unknown_tokens, sample_of, unknown_share
from loaderspec.datasets._vocabularies import SentencePieceVocab, SimpleVocab, Vocabulary, add_counts
from loaderspec.specs._batch import Batch, Group, Ragged, Sample, ragged_places
from loaderspec.specs._contract import Traits, digest, spread
from loaderspec.specs._order import Lengths, Rows

_BLOCKS_AT_ONCE = 6
_ROWS_COUNTED_AT_ONCE = 1 << 16
_SIDES = ("src", "tgt")
_LINES_SEARCHED_FOR_A_HEADER = 100
_LONGEST_BY_DEFAULT = 512
# Shares of <unk>. A tiny corpus in any language can reach the first, but only text without spaces reaches the second.
_MOSTLY, _NEARLY_ALL = 0.5, 0.8


class PairSource:
    """Reads sentence pairs from two columns of tables, or from two lists of parallel files."""

    def __init__(self, path: Paths, tgt_path: Paths | None, columns: Sequence[ColumnKey], reading: TextOptions) -> None:
        self.columns, self.reading, self.parallel = list(columns), reading, tgt_path is not None
        if tgt_path is None:
            self.files = find_split_files(path, TABLE_SUFFIXES)
            if _is_one_side(self.files[0], columns[0], reading):
                raise DataError(
                    f"{self.files[0]} has no column 'src'. If it is one side of a parallel corpus, give the other as "
                    "tgt_path. If it is a table, set src_col and tgt_col."
                )
            return
        sources, targets = parallel_files(path, tgt_path)
        self.files = sources + targets

    def blocks(self, reader: RecordReader) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
        tables = ((block.texts(0), block.texts(1)) for block in reader.blocks(self.files, self.columns))
        for sources, targets in self._parallel(reader) if self.parallel else tables:
            if not (all(sources) and all(targets)):
                kept = [pair for pair in zip(sources, targets) if all(pair)]
                reader.notes["pairs with an empty side were skipped"] += len(sources) - len(kept)
                sources, targets = [pair[0] for pair in kept], [pair[1] for pair in kept]
            if sources:
                yield sources, targets

    def _parallel(self, reader: RecordReader) -> Iterator[tuple[list[str], list[str]]]:
        def lines(path: File) -> Iterator[str]:
            return chain.from_iterable(block.texts(0) for block in reader.lines([path]))

        half = len(self.files) // 2
        for paths in zip(self.files[:half], self.files[half:]):
            pairs = zip_longest(*map(lines, paths))
            while block := list(islice(pairs, BLOCK_ROWS)):
                # Blank lines at the end of one file pair with nothing.
                if None in block[-1] and any(None in pair and any(pair) for pair in block):
                    counts = [sum(1 for _ in lines(path)) for path in paths]
                    raise DataError(
                        f"{paths[0]} has {counts[0]} lines but {paths[1]} has {counts[1]}, so their pairs would be "
                        "misaligned. Find the missing or split line."
                    )
                yield [pair[0] or "" for pair in block], [pair[1] or "" for pair in block]


class SourcesAlone(PairSource):
    """Reads the source side, with empty targets. It keeps empty rows, so that outputs line up with the file."""

    def __init__(self, path: Paths, tgt_path: Paths | None, columns: Sequence[ColumnKey], reading: TextOptions) -> None:
        self.columns, self.reading, self.parallel = list(columns[:1]), reading, tgt_path is not None
        self.files = side_files(path) if self.parallel else find_split_files(path, TABLE_SUFFIXES)
        self.parallel = self.parallel or _is_one_side(self.files[0], columns[0], reading)

    def blocks(self, reader: RecordReader) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
        for block in reader.lines(self.files) if self.parallel else reader.blocks(self.files, self.columns):
            sources = [text or "" for text in block.texts(0)]
            yield sources, [""] * len(sources)


def _is_one_side(file: File, column: ColumnKey, reading: TextOptions) -> bool:
    """Whether a file is plain sentences: neither its suffix, nor an option, nor a header says that it is a table."""
    if is_table(file, reading) or column != "src":
        return False
    opening = islice(read_lines(file, reading.encoding), _LINES_SEARCHED_FOR_A_HEADER)
    return not any(re.search(r"\bsrc\b", line, re.IGNORECASE) for line in opening)


class _Words:
    """Numbers every word by its first appearance, so that one cache serves any vocabulary."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}
        self.counts: np.ndarray = np.zeros(1024, np.int64)

    def __call__(self, texts: Sequence[str]) -> Ragged:
        # Arrow would find one empty word in an empty text.
        cells = texts if all(texts) else [text or None for text in texts]
        rows = pyarrow.compute.utf8_split_whitespace(pyarrow.array(cells, pyarrow.large_string()))
        encoded, ids = rows.values.dictionary_encode(), self.ids
        known = np.array([ids.setdefault(word, len(ids)) for word in encoded.dictionary.to_pylist()], np.int32)
        if len(ids) > len(self.counts):
            self.counts = np.pad(self.counts, (0, len(ids)))
        local = encoded.indices.to_numpy()
        self.counts[known] += np.bincount(local)
        return Ragged(known[local], rows.offsets.to_numpy().astype(np.int64))


def _tokenised(source: PairSource, models: Sequence[Any]) -> Store:
    """Stores the columns `src` and `tgt`. Each has its model's ids, or else numbers of the words in `facts`."""

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        words = [_Words(), _Words()]

        def encode(side: int, blocks: list[tuple[Sequence[str], Sequence[str]]]) -> Ragged:
            model, texts = models[side], list(chain.from_iterable(block[side] for block in blocks))
            return words[side](texts) if model is None else Ragged.of(model.encode(texts))

        found = source.blocks(reader)
        # Each distinct word of a block costs a Python call, so larger blocks cost less.
        while group := list(islice(found, _BLOCKS_AT_ONCE)):
            yield dict(zip(_SIDES, in_parallel(partial(encode, blocks=group), range(2))))
        facts["words"] = [[list(side.ids), side.counts[: len(side.ids)].tolist()] for side in words]

    protos = [None if model is None else digest(model.serialized_model_proto()) for model in models]
    return Store(source.files, ["pairs", source.parallel, source.columns, protos], fill, source.reading)


def _ids_of(words: Sequence[str], vocab: Vocabulary) -> np.ndarray:
    """Returns the words' ids. A special token that is spelled out in the text, such as "<pad>", counts as unknown."""
    ids = np.array(vocab.tokens_to_indices(words), np.int64)
    return np.where(np.isin(ids, vocab.special_ids), vocab.unk_idx, ids)


def _counted(side: Ragged, indices: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the numbers of the words in these rows, in order of first appearance, and the count of each."""
    counts, in_order = np.zeros(size, np.int64), [np.empty(0, np.int64)]
    for start in range(0, len(indices), _ROWS_COUNTED_AT_ONCE):
        numbers = side.take(indices[start : start + _ROWS_COUNTED_AT_ONCE]).values
        new, firsts = np.unique(numbers[counts[numbers] == 0], return_index=True)
        in_order.append(new[firsts.argsort()])
        counts += np.bincount(numbers, minlength=size)
    found = np.concatenate(in_order)
    return found, counts[found]


class Pairs(StoredText):
    """Rows of `(src, tgt)`, each SOS, ids, EOS. A vocabulary that is not `given` is learned from this data.

    Rows are cut to `max_seq_len`. Without one, a very long row is refused.
    """

    def __init__(
        self,
        source: PairSource,
        given: Sequence[Vocabulary | None],
        max_seq_len: int | None,
        *,
        min_freq: int | None = None,
        config: Any = None,
    ) -> None:
        self.source, self.min_freq, self.config = source, min_freq, config
        self.max_seq_len = _LONGEST_BY_DEFAULT if max_seq_len is None else check_count("max_seq_len", max_seq_len, 2)
        models = [vocab.sp if isinstance(vocab, SentencePieceVocab) else None for vocab in given]
        self.store = _tokenised(source, models)
        self.learned_sides = [side for side, vocab in enumerate(given) if vocab is None]
        self.vocabularies: list[Vocabulary] = []
        # For each side, the id of each stored number, unless ids are what is stored.
        self.tables: list[np.ndarray | None] = []
        self.has_other_forms = False
        for vocab, model, (words, counts) in zip(given, models, self.store.facts.pop("words")):
            vocab = self._vocabulary(words, counts) if vocab is None else vocab
            table = None if model is not None else _ids_of(words, vocab)
            self.vocabularies.append(vocab)
            self.tables.append(table)
            if table is not None and isinstance(vocab, SimpleVocab):
                known = np.flatnonzero(table != vocab.unk_idx).tolist()
                self.has_other_forms |= any(words[number] not in vocab.token2idx for number in known)
        self.src_vocab, self.tgt_vocab = self.vocabularies
        self.groups = [Group(((str(side), vocab.pad_idx),)) for side, vocab in enumerate(self.vocabularies)]
        self._check_lengths(may_cut=max_seq_len is not None)
        self.unknown_shares = [self._check_unknown_tokens(side) for side in range(2)]

    def _vocabulary(self, words: Sequence[str], counts: Sequence[int]) -> SimpleVocab:
        vocab = SimpleVocab(self.min_freq, config=self.config)
        add_counts(vocab, words, counts)
        return vocab

    def _check_lengths(self, may_cut: bool) -> None:
        lengths = np.maximum(*(side.lengths for side in self.sides)) + 2
        cut = int((lengths > self.max_seq_len).sum())
        if cut and not may_cut:
            raise DataError(
                f"{self.store.place}: {cut} pairs have more than {self.max_seq_len} tokens. Set max_seq_len to "
                f"{lengths.max()} to keep them whole, or to {self.max_seq_len} to cut them."
            )
        self.store.report({f"pairs were truncated to {self.max_seq_len} tokens": cut})

    def _place(self, side: int) -> str:
        return f"{self.store.place}, {_SIDES[side]} side"

    def _check_unknown_tokens(self, side: int) -> float:
        """Refuses or warns of a side with too many <unk>, and returns their share."""
        sample, table, unknown = sample_of(self.sides[side].values), self.tables[side], self.vocabularies[side].unk_idx
        share = unknown_share(sample if table is None else table[sample], unknown)
        if table is None:
            remedy = f"Give a SentencePiece model of its language as {_SIDES[side]}_vocab"
            refuse_unknown_tokens(self._place(side), self.sides[side].values, unknown, remedy)
        elif side in self.learned_sides:
            self._refuse_rare_words(side, share, _NEARLY_ALL)
        elif share > _MOSTLY:
            warn(
                f"{describe_unknown(self._place(side), share)} Unless this is held-out data, check that "
                f"{_SIDES[side]}_vocab is of its language."
            )
        return share

    def _refuse_rare_words(self, side: int, share: float, most: float) -> None:
        if share > most:
            raise DataError(
                f"{describe_unknown(self._place(side), share)} Words end at spaces, and rare ones are left out. For a "
                f"small corpus, set min_freq=1. For text without spaces, give a SentencePiece model as "
                f"{_SIDES[side]}_vocab, and for held-out data the training vocabulary."
            )

    def begin_pass(self) -> None:
        # Not judged sooner, because a small held-out set gets the training vocabularies only after it is made.
        for side in self.learned_sides:
            self._refuse_rare_words(side, self.unknown_shares[side], _MOSTLY)

    def learn(self, indices: np.ndarray) -> dict[str, Any]:
        learned = {}
        for side in self.learned_sides:
            stored, (words, _) = self.sides[side], self.store.record()["facts"]["words"][side]
            numbers, counts = _counted(stored, indices, len(words))
            vocab = self._vocabulary([words[number] for number in numbers.tolist()], counts.tolist())
            sample = _ids_of(words, vocab)[sample_of(stored.take(spread(indices)).values)]
            self._refuse_rare_words(side, unknown_share(sample, vocab.unk_idx), _MOSTLY)
            learned[f"{_SIDES[side]}_vocab"] = vocab
        return learned

    @property
    def sides(self) -> tuple[Ragged, Ragged]:
        return self.store["src"], self.store["tgt"]

    @property
    def traits(self) -> Traits:
        learned = {"src_vocab": self.src_vocab, "tgt_vocab": self.tgt_vocab}
        return replace(super().traits, count_loss_tokens=self.count_loss_tokens, learned=learned)

    def side_lengths(self, side: Ragged) -> np.ndarray:
        return np.minimum(side.lengths + 2, self.max_seq_len)

    def row_lengths(self) -> Lengths:
        source, target = map(self.side_lengths, self.sides)
        longer = np.maximum(source, target)
        # Ties are sorted by the sides' difference, up and down in turn, so that the other side needs little padding.
        return Lengths(longer, np.where(longer % 2, source - target, target - source))

    def _side(self, side: int, indices: np.ndarray, sizes: list[int]) -> Iterator[torch.Tensor]:
        stored, table, vocab = self.sides[side], self.tables[side], self.vocabularies[side]
        starts, lengths = stored.bounds(indices)
        # Each row is taken with one more token at each end, which SOS and EOS then replace.
        places, offsets = ragged_places(starts - 1, np.minimum(lengths + 2, self.max_seq_len))
        if len(stored.values):
            ids = stored.values.take(places, mode="clip")
            ids = ids if table is None else table.take(ids)
        else:
            ids = np.empty(len(places), np.int64)
        ids[offsets[:-1]], ids[offsets[1:] - 1] = vocab.sos_idx, vocab.eos_idx
        return iter(Ragged(ids, offsets).padded_batches(sizes, vocab.pad_idx))

    def read(self, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        return self.read_many([rows])[0]

    def read_many(self, batches: Sequence[Rows]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        indices, sizes = np.concatenate([rows.indices for rows in batches]), list(map(len, batches))
        return list(zip(self._side(0, indices, sizes), self._side(1, indices, sizes)))

    def count_loss_tokens(self, batch: Batch) -> int:
        return int((batch[1][:, 1:] != self.tgt_vocab.pad_idx).sum())

    def decode(self, sample: Sample) -> str:
        return " → ".join(vocab.decode(ids) for vocab, ids in zip(self.vocabularies, sample))

    def fingerprint(self) -> dict[str, Any]:
        vocabularies = digest([str(vocab.to_json()) for vocab in self.vocabularies])
        options = {"columns": self.source.columns, "max_seq_len": self.max_seq_len}
        forms = {"unicode": "either form"} if self.has_other_forms else {}
        return {"content": self.store.content, "vocabularies": vocabularies, **options, **forms}

    def model_options(self) -> dict[str, Any]:
        sizes = {"src_vocab_size": len(self.src_vocab), "tgt_vocab_size": len(self.tgt_vocab)}
        return {**sizes, "max_seq_len": self.max_seq_len, "pad_idx": self.tgt_vocab.pad_idx}
