"""TorchLingo's documented data interface, as thin layers on our sentence pairs."""

import copy
import difflib
import random
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from loaderspec._errors import DataError, check_count, refuse_idle_options, suggest
from loaderspec._records import TABLE_SUFFIXES, RecordReader, TextOptions
from loaderspec._storage import File, is_url
from loaderspec.datasets._text import Pairs, PairSource
from loaderspec.datasets._vocabularies import SentencePieceVocab, load_vocab
from loaderspec.specs._batch import Group, PadCollate, PaddedFields
from loaderspec.specs._order import Rows

_DEFAULTS = {
    **{"pad_token": "<pad>", "unk_token": "<unk>", "sos_token": "<sos>", "eos_token": "<eos>"},
    **{"pad_idx": 0, "unk_idx": 1, "sos_idx": 2, "eos_idx": 3},
    **{"src_col": "src", "tgt_col": "tgt", "src_tok_col": "src_tokenized", "tgt_tok_col": "tgt_tokenized"},
    **{"batch_size": 64, "num_workers": 4, "max_seq_length": 512, "min_freq": 2, "seed": 42},
    **{"use_bucketing": False, "bucket_boundaries": None, "use_sentencepiece": False},
    **{"sentencepiece_model": None, "sentencepiece_src_model": None, "sentencepiece_tgt_model": None},
}
# The boundaries for data with too few distinct lengths, keyed by the longest row that each list serves.
_FIXED_BOUNDARIES = {20: [10, 15], 50: [10, 20, 30, 40], 100: [10, 20, 40, 60, 80], np.inf: [10, 20, 40, 80, 120, 200]}


class Config:
    """Holds defaults for the functions here. Other `settings`, such as a model's, become attributes for your code."""

    def __init__(self, **settings: Any) -> None:
        for name in settings.keys() - _DEFAULTS.keys():
            close = difflib.get_close_matches(name, _DEFAULTS, n=1, cutoff=0.88)
            if close and not name.startswith("sentencepiece_"):
                raise DataError(f"Config has no setting {name!r}. Did you mean {close[0]!r}?")
        self.__dict__.update(_DEFAULTS, device="cuda" if torch.cuda.is_available() else "cpu")
        self.__dict__.update({name: value for name, value in settings.items() if value is not None})
        for side in "", "src_", "tgt_":
            self._name_sentencepiece_files(f"sentencepiece_{side}")

    def _name_sentencepiece_files(self, stem: str) -> None:
        if prefix := self.get(f"{stem}model_prefix") or self.get("sentencepiece_model_prefix"):
            for name, ending in ("model_prefix", ""), ("model", ".model"), ("vocab", ".vocab"):
                setattr(self, stem + name, self.get(stem + name) or f"{prefix}{ending}")

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def to_dict(self) -> dict[str, Any]:
        return dict(self.__dict__)

    def copy(self) -> "Config":
        return copy.deepcopy(self)


def _setting(value: Any, config: Any, name: str) -> Any:
    return getattr(config or Config(), name, _DEFAULTS.get(name)) if value is None else value


class NMTDataset(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """Sentence pairs from the table `data_file`. An item is two int64 vectors, each of SOS, ids and EOS.

    Args:
        src_col, tgt_col, src_tok_col, tgt_tok_col: The columns of raw text, and of any text that is already split.
        src_vocab, tgt_vocab: Vocabularies or their files. By default they are built from this data.
        max_length, eos_idx: A longer item is cut to this length, and ends in this id.
        config: A `Config`, for the arguments that are left out.
        separator, quoting: How a text file is read, as in `tabular.spec`.
    """

    def __init__(
        self,
        data_file: Any,
        src_col: str | None = None,
        tgt_col: str | None = None,
        src_tok_col: str | None = None,
        tgt_tok_col: str | None = None,
        src_vocab: Any = None,
        tgt_vocab: Any = None,
        max_length: int | None = None,
        eos_idx: int | None = None,
        config: Any = None,
        *,
        separator: str | None = None,
        quoting: bool | None = None,
    ) -> None:
        self.data_file = data_file if is_url(data_file) else Path(data_file)
        self._config, self._eos_idx = config, eos_idx
        if not File(data_file).name.lower().endswith(TABLE_SUFFIXES):
            raise DataError(
                f"{data_file}: unsupported format. Use .tsv, .csv, .parquet or .json; for parallel text files, use "
                "translation.spec(path, tgt_path=...)."
            )
        self.src_col, self.tgt_col = _setting(src_col, config, "src_col"), _setting(tgt_col, config, "tgt_col")
        self.src_tok_col = _setting(src_tok_col, config, "src_tok_col")
        self.tgt_tok_col = _setting(tgt_tok_col, config, "tgt_tok_col")
        self.max_length = _setting(max_length, config, "max_seq_length")
        self.eos_idx = _setting(eos_idx, config, "eos_idx")
        reading = TextOptions(separator=separator, quoting=quoting)
        self._source = PairSource(data_file, None, [self.src_col, self.tgt_col], reading)
        reading.refuse_unless_delimited(self._source.files)
        names = RecordReader(reading).column_names(File(data_file), self._source.columns)
        lacking = [name for name in (self.src_tok_col, self.tgt_tok_col) if name not in names]
        self.has_tokenized = not lacking
        # The usual names are read only where a file has them. Any other name must be there.
        if lacking and (self.src_tok_col, self.tgt_tok_col) != (_DEFAULTS["src_tok_col"], _DEFAULTS["tgt_tok_col"]):
            raise DataError(
                f"{data_file} has no column {lacking[0]!r}. {suggest(lacking[0], names)} To read raw text, leave out "
                "src_tok_col and tgt_tok_col."
            )
        self._use(src_vocab, tgt_vocab)

    def _use(self, *given: Any) -> None:
        vocabularies = [None if vocab is None else load_vocab(vocab) for vocab in given]
        source = copy.copy(self._source)
        # Items come from the same columns as the vocabulary. SentencePiece does its own splitting of the raw text.
        if self.has_tokenized:
            choices = zip(vocabularies, source.columns, (self.src_tok_col, self.tgt_tok_col))
            source.columns = [raw if isinstance(vocab, SentencePieceVocab) else split for vocab, raw, split in choices]
        self._pairs = Pairs(source, vocabularies, self.max_length, config=self._config)

    src_vocab = property(lambda self: self._pairs.src_vocab, lambda self, vocab: self._use(vocab, self.tgt_vocab))
    tgt_vocab = property(lambda self: self._pairs.tgt_vocab, lambda self, vocab: self._use(self.src_vocab, vocab))
    src_sentences = src_texts = property(lambda self: self._sentences[0])
    tgt_sentences = tgt_texts = property(lambda self: self._sentences[1])

    @cached_property
    def _sentences(self) -> list[list[str]]:
        blocks = list(self._source.blocks(RecordReader(self._source.reading)))
        return [[text for block in blocks for text in block[side]] for side in range(2)]

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: list[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        chosen, sides = np.array(indices), []
        for stored, batch in zip(self._pairs.sides, self._pairs.read(Rows.keyed_by_index(chosen))):
            lengths = stored.bounds(chosen)[1] + 2
            if self._eos_idx is not None:
                batch[torch.from_numpy(lengths > self.max_length), -1] = self._eos_idx
            sides.append([torch.from_numpy(row[:length]) for row, length in zip(batch.numpy(), lengths.tolist())])
        return list(zip(*sides))


def collate_fn(
    batch: Sequence[Any], pad_idx: int | None = None, config: Any = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a batch of items as `(src, tgt)`, each padded on the right with `pad_idx` to its own longest row."""
    pad = _setting(pad_idx, config, "pad_idx")
    source, target = PadCollate(PaddedFields((Group((("0", pad), ("1", pad))),)))(batch)
    return source, target


class BucketBatchSampler(Sampler[list[int]]):
    """Yields whole batches from buckets of source length, shuffled by `random`. Each bucket's remainder is dropped.

    `bucket_boundaries` are the longest lengths in the buckets, by default percentiles of the dataset's lengths.
    """

    def __init__(self, dataset: Any, batch_size: int, bucket_boundaries: Sequence[int] | None = None) -> None:
        self.dataset, self.batch_size = dataset, check_count("batch_size", batch_size)
        if isinstance(dataset, NMTDataset):
            lengths = dataset._pairs.side_lengths(dataset._pairs.sides[0])
        else:
            lengths = np.array([len(dataset[index][0]) for index in range(len(dataset))], np.int64)
        self.bucket_boundaries = _boundaries(lengths) if bucket_boundaries is None else sorted(bucket_boundaries)
        places = np.searchsorted(self.bucket_boundaries, lengths)
        self.buckets = [np.flatnonzero(places == at).tolist() for at in range(len(self.bucket_boundaries) + 1)]
        self.num_batches = sum(len(bucket) // batch_size for bucket in self.buckets)
        if not self.num_batches:
            raise DataError(
                f"BucketBatchSampler would yield 0 batches: the dataset has {len(dataset)} examples, batch_size="
                f"{batch_size}, and the largest bucket has {max(map(len, self.buckets))}. Use a smaller batch_size."
            )

    def __iter__(self) -> Iterator[list[int]]:
        size, batches = self.batch_size, []
        for bucket in map(list, self.buckets):
            random.shuffle(bucket)
            batches += [bucket[start : start + size] for start in range(0, len(bucket) - size + 1, size)]
        random.shuffle(batches)
        return iter(batches)

    def __len__(self) -> int:
        return self.num_batches


def _boundaries(lengths: np.ndarray) -> list[int]:
    if not len(lengths):
        return [10, 20, 40]
    ordered = np.sort(lengths)
    found = sorted({int(ordered[(len(ordered) - 1) * percent // 100]) for percent in (20, 40, 60, 80, 95)})
    if len(found) >= 3:
        return found
    return next(list(fixed) for most, fixed in _FIXED_BOUNDARIES.items() if ordered[-1] <= most)


def _sentencepieces(source_path: Any, target_path: Any, config: Any) -> tuple[SentencePieceVocab, SentencePieceVocab]:
    """Loads the source's and the target's vocabularies, which are one object if they have one file."""
    if source_path is None:
        shared = _setting(None, config, "sentencepiece_model")
        source_path = _setting(None, config, "sentencepiece_src_model") or shared
        target_path = _setting(target_path, config, "sentencepiece_tgt_model") or shared
    if source_path is None:
        raise AssertionError("use_sentencepiece needs a model. Give sp_model_path.")
    source = SentencePieceVocab(source_path, config=config)
    is_shared = target_path is None or Path(target_path) == Path(source_path)
    return source, source if is_shared else SentencePieceVocab(target_path, config=config)


def create_dataloaders(
    train_file: Any,
    val_file: Any = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    use_sentencepiece: bool = False,
    sp_model_path: Any = None,
    sp_tgt_model_path: Any = None,
    use_bucketing: bool = False,
    bucket_boundaries: Sequence[int] | None = None,
    device: Any = None,
    pad_idx: int | None = None,
    config: Any = None,
) -> tuple[DataLoader[Any], DataLoader[Any] | None, Any, Any]:
    """Returns `(train_loader, val_loader or None, src_vocab, tgt_vocab)`.

    Args:
        train_file, val_file: Tables or `NMTDataset`s. The second is given the first one's vocabularies.
        use_sentencepiece, sp_model_path, sp_tgt_model_path: Whether to use SentencePiece models, and their files.
        use_bucketing, bucket_boundaries: Whether training batches come from a `BucketBatchSampler`, and its buckets.
        device: With "cuda", batches are in pinned memory.
        config: A `Config`, for the arguments that are None.
    """
    batch_size = _setting(batch_size, config, "batch_size")
    is_ready = isinstance(train_file, NMTDataset)
    refuse_idle_options(
        "to an NMTDataset, which has its vocabularies", use_sentencepiece=use_sentencepiece and is_ready
    )
    if not use_sentencepiece:
        paths = {"sp_model_path": sp_model_path, "sp_tgt_model_path": sp_tgt_model_path}
        asked = {"Config.use_sentencepiece": _setting(None, config, "use_sentencepiece") and not is_ready}
        refuse_idle_options("unless create_dataloaders is given use_sentencepiece=True", **paths, **asked)
    if not use_bucketing:
        asked = {
            "bucket_boundaries": bucket_boundaries,
            "Config.use_bucketing": _setting(None, config, "use_bucketing"),
        }
        refuse_idle_options("unless create_dataloaders is given use_bucketing=True", **asked)
    train = train_file
    if not is_ready:
        source, target = (
            _sentencepieces(sp_model_path, sp_tgt_model_path, config) if use_sentencepiece else (None, None)
        )
        train = NMTDataset(train_file, src_vocab=source, tgt_vocab=target, config=config)
    loader = partial(
        DataLoader,
        num_workers=_setting(num_workers, config, "num_workers"),
        collate_fn=partial(collate_fn, pad_idx=_setting(pad_idx, config, "pad_idx")),
        pin_memory=_setting(device, config, "device") == "cuda",
    )
    if use_bucketing:
        boundaries = _setting(bucket_boundaries, config, "bucket_boundaries")
        train_loader = loader(train, batch_sampler=BucketBatchSampler(train, batch_size, boundaries))
    else:
        train_loader = loader(train, batch_size=batch_size, shuffle=True)
    if isinstance(val_file, NMTDataset):
        val_file._use(train.src_vocab, train.tgt_vocab)
    elif val_file is not None:
        val_file = NMTDataset(val_file, src_vocab=train.src_vocab, tgt_vocab=train.tgt_vocab, config=config)
    val_loader = None if val_file is None else loader(val_file, batch_size=batch_size)
    return train_loader, val_loader, train.src_vocab, train.tgt_vocab
