"""Reading Cerebras' two CSV layouts for BERT into a store."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loaderspec._errors import DataError
from loaderspec._records import RecordReader, Records
from loaderspec._storage import File
from loaderspec.datasets._filling import Fill
from loaderspec.datasets._store import mark
from loaderspec.datasets._text.cerebras import check_row_count, number_lists, string_lists
from loaderspec.datasets._text.tokenizers import Encoder
from loaderspec.datasets._text.unicode_forms import Respeller
from loaderspec.specs._batch import Ragged


def _counted(reader: RecordReader, files: dict[File, int | None], columns: Sequence[str]) -> Iterator[Records]:
    for file, listed in files.items():
        found = 0
        for block in reader.blocks([file], columns):
            found += len(block.numbers)
            yield block
        check_row_count(file, listed, found)


def _require(block: Records, sound: np.ndarray, problem: str) -> None:
    """Refuses the first row of the block that is not `sound`."""
    if not sound.all():
        raise DataError(f"{block.place(int(sound.argmin()))}: {problem}")


def _kept(rows: np.ndarray, kept: np.ndarray) -> Ragged:
    return Ragged.from_lengths(rows[kept].astype(np.int32), kept.sum(axis=1))


def premasked_blocks(files: dict[File, int | None], names: Sequence[str], disable_nsp: bool, limit: int | None) -> Fill:
    """Returns what fills a store from tables that are already masked, and have the columns `names`."""
    optional = ["masked_lm_positions", "masked_lm_weights", "masked_lm_mask"]
    optional += [] if disable_nsp else ["token_type_ids", "next_sentence_label"]
    columns = ["input_ids", "attention_mask", "labels", *(name for name in optional if name in names)]

    def blocks(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        for block in _counted(reader, files, columns):
            cells = {name: number_lists(block, at, name) for at, name in enumerate(columns)}
            label_width = "labels" if "masked_lm_positions" in cells else "input_ids"
            for name, cell in cells.items():
                like = label_width if name == "labels" or name.startswith("masked") else "input_ids"
                expected = 1 if name == "next_sentence_label" else cells[like].lengths
                _require(block, cell.lengths == expected, f"{name} has the wrong length. Write the row again.")
            rows = {name: cell.padded(0) for name, cell in cells.items()}
            used = rows["attention_mask"] != 0
            lengths = used.sum(axis=1)[:, None]
            is_prefix = (used == (np.arange(used.shape[1]) < lengths)).all(axis=1)
            _require(block, is_prefix, "attention_mask must be 1s, then 0s.")
            fitting = lengths[:, 0] <= (limit or np.inf)
            _require(block, fitting, f"the row is longer than max_seq_len={limit}. Raise that.")
            labels = rows["labels"]
            positions = rows.get("masked_lm_positions", np.broadcast_to(np.arange(labels.shape[1]), labels.shape))
            chosen = rows["masked_lm_weights"] != 0 if "masked_lm_weights" in rows else labels > 0
            if "masked_lm_mask" in rows and (chosen & (rows["masked_lm_mask"] == 0)).any():
                chosen &= rows["masked_lm_mask"] != 0
                mark(facts, "loss mask", "masked_lm_mask")
            inside = (positions >= 0) & (positions < lengths)
            _require(block, (inside | ~chosen).all(axis=1), "a masked position lies outside the row's tokens.")
            facts["width"] = max(facts.get("width", 0), used.shape[1])
            facts["predictions"] = max(facts.get("predictions", 0), labels.shape[1])
            if not used.all():
                facts.setdefault("pad_id", int(rows["input_ids"][~used][0]))
            stored = {name: _kept(rows[name], used) for name in ["input_ids", "token_type_ids"] if name in rows}
            stored |= {"positions": _kept(positions, chosen), "labels": _kept(labels, chosen)}
            yield stored | {name: cells[name] for name in ["next_sentence_label"] if name in cells}

    return blocks


def _cut(row: list[int], limit: int, ends: tuple[int, int]) -> Iterator[list[int]]:
    """Cuts a row into parts of at most `limit`, each with the row's [CLS] and last [SEP], if it has those."""
    head, tail = row[: row[0] == ends[0]], row[-1:] * (row[-1] == ends[1])
    body, room = row[len(head) : len(row) - len(tail)], limit - len(head) - len(tail)
    return (head + body[start : start + room] + tail for start in range(0, len(body) or 1, room))


def dynamic_blocks(files: dict[File, int | None], encoder: Encoder, disable_nsp: bool, limit: int | None) -> Fill:
    """Returns what fills a store from tables of `tokens`, which are masked only when they are read."""
    columns = ["tokens"] if disable_nsp else ["tokens", "segment_ids", "is_random_next"]

    def blocks(reader: RecordReader, facts: dict[str, Any]) -> Iterator[dict[str, Ragged]]:
        known, unknown = encoder.vocabulary, encoder.special("unk", "[UNK]")
        ends, respell = (encoder.special("cls", "[CLS]"), encoder.special("sep", "[SEP]")), Respeller(encoder, True)

        def other(token: str) -> int:
            [spelling] = respell([token.lower() if encoder.do_lower else token], facts)
            index = known.get(spelling)
            reader.notes["tokens are not in the vocabulary"] += index is None
            return unknown if index is None else index

        for block in _counted(reader, files, columns):
            rows = [
                [known[token] if token in known else other(token) for token in row] for row in string_lists(block, 0)
            ]
            _require(block, np.array(list(map(bool, rows))), "the row has no tokens. Remove it.")
            if disable_nsp and limit:
                rows = [part for row in rows for part in _cut(row, limit, ends)]
            ids = Ragged.of(rows)
            facts["width"] = max(facts.get("width", 0), int(ids.lengths.max()))
            if disable_nsp:
                yield {"input_ids": ids}
                continue
            fitting = ids.lengths <= (limit or np.inf)
            _require(block, fitting, f"the pair is longer than max_seq_len={limit}. Raise that, or set disable_nsp.")
            types, labels = number_lists(block, 1, "segment_ids"), number_lists(block, 2, "is_random_next")
            _require(block, types.lengths == ids.lengths, "segment_ids and tokens differ in length.")
            _require(block, labels.lengths == 1, "is_random_next must be 0 or 1.")
            _require(block, np.isin(labels.values, (0, 1)), "is_random_next must be 0 or 1.")
            yield {"input_ids": ids, "token_type_ids": types, "next_sentence_label": labels}

    return blocks
