"""Sentence pairs: reading them, tokenising them once, and batching them."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
import torch

from loaderspec._errors import DataError, check_count, warn
from loaderspec._formats import BLOCK_ROWS, TABLE_SUFFIXES, ColumnKey, RecordReader, TextOptions
from loaderspec._storage import File, Paths, find_files, find_split_files, natural, own_words, with_compression
from loaderspec.datasets._store import Store
from loaderspec.datasets._text.dataset import TextDataset
from loaderspec.datasets._text.unknown import sample_of, warn_of_unknown_tokens
from loaderspec.datasets._vocabularies import SentencePieceVocab, SimpleVocab, Vocabulary, add_counts
from loaderspec.specs._batch import Batch, Group, Ragged, Sample, ragged_places
from loaderspec.specs._contract import Traits, digest
from loaderspec.specs._order import Lengths, Rows

_BLOCKS_AT_ONCE = 6


class PairSource:
    """Two columns of tables, or two lists of parallel files."""

    def __init__(self, path: Paths, tgt_path: Paths | None, columns: Sequence[ColumnKey], reading: TextOptions) -> None:
        self.columns, self.reading, self.parallel = list(columns), reading, tgt_path is not None
        if tgt_path is None:
            self.files = find_split_files(path, TABLE_SUFFIXES)
            return
        sources, targets = (find_files(side, with_compression(".txt"), key=natural) for side in (path, tgt_path))
        if len(sources) != len(targets):
            raise DataError(f"path names {len(sources)} files and tgt_path {len(targets)}. Give one for each.")
        if shared := set(sources) & set(targets):
            warn(f"{min(map(str, shared))} is named as both sides, so its pairs are copies.")
        if isinstance(path, (str, os.PathLike)) and isinstance(tgt_path, (str, os.PathLike)):
            _warn_of_unlike_names(sources, targets)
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
    """The source side with empty targets. It keeps empty rows, so that outputs line up with the file."""

    def __init__(self, path: Paths, tgt_path: Paths | None, columns: Sequence[ColumnKey], reading: TextOptions) -> None:
        self.columns, self.reading, self.parallel = list(columns[:1]), reading, tgt_path is not None
        if self.parallel:
            self.files = find_files(path, with_compression(".txt"), key=natural)
        else:
            self.files = find_split_files(path, TABLE_SUFFIXES)

    def blocks(self, reader: RecordReader) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
        for block in reader.lines(self.files) if self.parallel else reader.blocks(self.files, self.columns):
            sources = [text or "" for text in block.texts(0)]
            yield sources, [""] * len(sources)


def _warn_of_unlike_names(sources: list[File], targets: list[File]) -> None:
    """The files of two folders or globs are paired by the order of their names."""
    words = (own_words(map(str, side)).values() for side in (sources, targets))
    for source, target, first, second in zip(sources, targets, *words):
        if first != second:
            warn(
                f"{source} is paired with {target}, whose name does not match. Give path and tgt_path as lists, in the "
                "same order."
            )
            return


class _Words:
    """Numbers every word by its first appearance, so that one cache serves any vocabulary."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}
        self.counts: np.ndarray = np.zeros(1024, np.int64)

    def __call__(self, texts: Sequence[str]) -> Ragged:
        rows = pyarrow.compute.utf8_split_whitespace(pyarrow.array(texts, pyarrow.large_string()))
        encoded, ids = rows.values.dictionary_encode(), self.ids
        known = np.array([ids.setdefault(word, len(ids)) for word in encoded.dictionary.to_pylist()], np.int32)
        if len(ids) > len(self.counts):
            self.counts = np.pad(self.counts, (0, len(ids)))
        local = encoded.indices.to_numpy()
        self.counts[known] += np.bincount(local)
        return Ragged(known[local], rows.offsets.to_numpy().astype(np.int64))


def _tokenised(source: PairSource, models: Sequence[Any]) -> Store:
    """Columns `src` and `tgt`: a side's SentencePiece ids, or without a model its words' numbers in `facts`."""

    def fill(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        words = [_Words(), _Words()]

        def encode(side: int, texts: list[str]) -> Ragged:
            model = models[side]
            return words[side](texts) if model is None else Ragged.of(model.encode(texts))

        found = source.blocks(reader)
        with ThreadPoolExecutor(2) as pool:
            # Each distinct word of a block costs a Python call, so larger blocks cost less.
            while group := list(islice(found, _BLOCKS_AT_ONCE)):
                sides = [list(chain.from_iterable(side)) for side in zip(*group)]
                yield dict(zip(("src", "tgt"), pool.map(encode, range(2), sides)))
        facts["words"] = [[list(side.ids), side.counts[: len(side.ids)].tolist()] for side in words]

    protos = [None if model is None else digest(model.serialized_model_proto()) for model in models]
    return Store(source.files, ["pairs", source.parallel, source.columns, protos], fill, source.reading)


class Pairs(TextDataset):
    """Rows of `(src, tgt)`, each SOS, ids, EOS. A vocabulary that is not `given` is learned from this data."""

    def __init__(
        self,
        source: PairSource,
        given: Sequence[Vocabulary | None],
        max_seq_len: int,
        *,
        min_freq: int | None = None,
        config: Any = None,
        bucket: bool = False,
        max_tokens: int | None = None,
    ) -> None:
        self.source, self.max_seq_len = source, check_count("max_seq_len", max_seq_len, least=2)
        models = [vocab.sp if isinstance(vocab, SentencePieceVocab) else None for vocab in given]
        self.store = _tokenised(source, models)
        self.vocabularies: list[Vocabulary] = []
        # For each side, the id of each stored number, unless ids are what is stored.
        self.tables: list[np.ndarray | None] = []
        for vocab, model, (words, counts) in zip(given, models, self.store.facts.pop("words")):
            if vocab is None:
                vocab = SimpleVocab(min_freq, config=config)
                add_counts(vocab, words, counts)
            self.vocabularies.append(vocab)
            # A literal "<pad>" in the text is a word like any unknown one, not padding.
            ids = np.array([] if model is not None else vocab.tokens_to_indices(words), np.int64)
            self.tables.append(
                None if model is not None else np.where(np.isin(ids, vocab.special_ids), vocab.unk_idx, ids)
            )
        self.src_vocab, self.tgt_vocab = self.vocabularies
        groups = [Group(((str(side), vocab.pad_idx),)) for side, vocab in enumerate(self.vocabularies)]
        super().__init__(groups, bucket, max_tokens)
        cut = np.maximum(*(side.lengths for side in self.sides)) + 2 > self.max_seq_len
        self.store.report({f"pairs were truncated to {self.max_seq_len} tokens": int(cut.sum())})
        self._warn_of_unknown_tokens()

    def _warn_of_unknown_tokens(self) -> None:
        for name, side, table, vocab in zip(("src", "tgt"), self.sides, self.tables, self.vocabularies):
            sample, remedy = sample_of(side.values), f"Give a SentencePiece model of its language as {name}_vocab"
            if table is not None:
                sample, remedy = table[sample], f"Words are split at spaces, and rare ones dropped. {remedy}"
            warn_of_unknown_tokens(f"{self.store.place}, {name} side", sample, vocab.unk_idx, remedy)

    @property
    def sides(self) -> tuple[Ragged, Ragged]:
        return self.store["src"], self.store["tgt"]

    @property
    def traits(self) -> Traits:
        return replace(
            super().traits,
            count_loss_tokens=self.count_loss_tokens,
            learned={"src_vocab": self.src_vocab, "tgt_vocab": self.tgt_vocab},
            model_options=self.model_options,
            decode=self.decode,
        )

    def __len__(self) -> int:
        return len(self.store)

    def side_lengths(self, side: Ragged) -> np.ndarray:
        return np.minimum(side.lengths + 2, self.max_seq_len)

    def row_lengths(self) -> Lengths:
        source, target = map(self.side_lengths, self.sides)
        longer = np.maximum(source, target)
        # Ties by the difference between the sides, turning at each length, keep the shorter side even too.
        return Lengths(longer, np.where(longer % 2, source - target, target - source))

    def _side(self, side: int, indices: np.ndarray, sizes: list[int]) -> Iterator[torch.Tensor]:
        stored, table, vocab = self.sides[side], self.tables[side], self.vocabularies[side]
        starts, lengths = stored.bounds(indices)
        # With a neighbour's token at each end, which SOS and EOS then replace.
        places, offsets = ragged_places(starts - 1, np.minimum(lengths + 2, self.max_seq_len))
        ids = stored.values.take(places, mode="clip")
        ids = ids if table is None else table.take(ids)
        ids[offsets[:-1]], ids[offsets[1:] - 1] = vocab.sos_idx, vocab.eos_idx
        return map(torch.from_numpy, Ragged(ids, offsets).padded_batches(sizes, vocab.pad_idx))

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
        return {"content": self.store.content, "vocabularies": vocabularies, **options}

    def locate(self, index: int) -> str:
        return self.store.place

    def model_options(self) -> dict[str, Any]:
        sizes = {"src_vocab_size": len(self.src_vocab), "tgt_vocab_size": len(self.tgt_vocab)}
        return {**sizes, "max_seq_len": self.max_seq_len, "pad_idx": self.tgt_vocab.pad_idx}
