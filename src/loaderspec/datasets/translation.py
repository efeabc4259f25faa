"""Sentence pairs for translation, and TorchLingo's data interface on top of them."""

from typing import Any

from loaderspec._errors import refuse_idle_options
from loaderspec._records import TextOptions
from loaderspec._storage import Paths
from loaderspec.datasets._compat import BucketBatchSampler, Config, NMTDataset, collate_fn, create_dataloaders
from loaderspec.datasets._text import Pairs, PairSource, SourcesAlone
from loaderspec.datasets._vocabularies import SentencePieceVocab, SimpleVocab, load_vocab
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import compared_on_resume

__all__ = [
    "BucketBatchSampler",
    "Config",
    "NMTDataset",
    "SentencePieceVocab",
    "SimpleVocab",
    "collate_fn",
    "create_dataloaders",
    "load_vocab",
    "spec",
]


@compared_on_resume(
    but=("labelled", "tgt_path", "src_col", "tgt_col", "src_vocab", "tgt_vocab", "min_freq", "max_seq_len")
)
def spec(
    path: Paths,
    *,
    tgt_path: Paths | None = None,
    src_col: str | int = "src",
    tgt_col: str | int = "tgt",
    src_vocab: Any = None,
    tgt_vocab: Any = None,
    min_freq: int = 2,
    max_seq_len: int | None = None,
    bucket: bool = True,
    max_tokens: int | None = None,
    encoding: str = "utf-8",
    max_ragged_rows: int = 0,
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of `(src, tgt)`: int64 rows of SOS, ids and EOS, each side padded to its own longest.

    Args:
        path: Tables, or with `tgt_path` the source side of parallel text files.
        src_col, tgt_col: Column names, or numbers from 0 for a table without a header.
        src_vocab, tgt_vocab: A vocabulary, a saved one, or a SentencePiece model's path. By default each is built from
            the words seen `min_freq` times in this data, and becomes the dataset's attribute of that name.
        max_seq_len: A longer row is cut, and keeps its EOS. Without it, a row of over 512 tokens is refused.
        bucket: When shuffling, batch rows of similar length.
        max_tokens: Cap each global batch at this many rows times its longest side.
        encoding, max_ragged_rows, header, separator, quoting: How text files are read, as in `tabular.spec`.
        labelled: False, for predicting, reads the source side alone. Each target is then empty, and no row is skipped.
    """
    reading = TextOptions(encoding, max_ragged_rows, header, separator, quoting)
    if tgt_path is not None:
        reason = "with tgt_path, where each line is a sentence"
        refuse_idle_options(reason, src_col=src_col != "src", tgt_col=tgt_col != "tgt")
        reading.refuse_unless_delimited((), reason)
    source = (PairSource if labelled else SourcesAlone)(path, tgt_path, [src_col, tgt_col], reading)
    reading.refuse_unless_delimited(source.files)
    given = [None if vocab is None else load_vocab(vocab) for vocab in (src_vocab, tgt_vocab)]
    pairs = Pairs(source, given, max_seq_len, min_freq=min_freq)
    return pairs.as_spec(shuffle=shuffle, drop_last=drop_last, bucket=bucket, max_tokens=max_tokens)
