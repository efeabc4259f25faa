"""Converts CSV and TSV to Parquet in the cache, with each column's type found from all of its rows."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loaderspec._errors import DataError, check_choice, warn
from loaderspec._progress import progress_bar
from loaderspec._records.csv_parser import NULL_MARKS, NULLS, bytes_of, plain_numbers
from loaderspec._records.delimited import ColumnKey, Layout, TextOptions, column_index, match_column
from loaderspec._records.layouts import find_layout, refuse_uncertain_header
from loaderspec._records.times import ISO_TIMES, parsed_times
from loaderspec._records.totals import data_rows
from loaderspec._storage import File, FileInputs, Folder, Progress, cached, name_files, read_json

_VERSION = 5
_ROW_GROUP = 1 << 16
# A leading zero marks a code, such as a postcode, which a number would change.
_WHOLE = r"[-+]?(0|[1-9]\d*)"
_PATTERNS = {
    "bool": r"(?i)true|false",
    "whole": _WHOLE,
    ".": rf"(?i)({_WHOLE}(\.\d*)?|[-+]?\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?",
    ",": rf"(?i)({_WHOLE}(,\d*)?|[-+]?,\d+)(e[-+]?\d+)?|[-+]?inf(inity)?",
}
# A number as a person or a spreadsheet may write it, which is a wider net than those that are read.
_LIKE_A_NUMBER = r"^[-+−(]?\p{Sc}?\s?-?(\d+([.,'’\pZ]\d{2,3})*([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\)?\pZ?[-%\p{Sc}]?$"
_LIKE_A_DATE = (
    r"(?i)^(\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|(\d\d?[-. ]+\pL{3,9}|\pL{3,9}\.? \d\d?)[-., ]+\d{4}|\d\d?-\pL{3}-\d\d)([T, ]+\d\d?:\d\d.*)?$"
)


class _Guess:
    """Narrows down one column's type as its cells are read. `kinds` are those that still fit, the best first."""

    def __init__(self, name: str, is_text: bool, marks: str, reads_times: bool) -> None:
        self.name = name
        self.kinds = [] if is_text else ["whole", "bool", *marks, *(ISO_TIMES if reads_times else ())]
        self.integers = [pa.int64(), pa.uint64()]
        # Whether every cell with a decimal mark could also be a number in thousands, and the first such cell.
        self.grouped, self.example = True, ""
        # Whether any cell so far had a value, and whether any stood for none by a mark such as "?".
        self.has_values = self.has_null_marks = False
        # For text that is mostly numbers or times, a sentence that names the cell that is neither.
        self.odd = ""

    def typed(self, cells: pa.Array, place: Callable[[int], str]) -> pa.Array:
        """Returns the cells as the best type that fits them and all earlier ones. `place` names a row's line."""
        if (numbers := self._as_before(cells)) is not None:
            return numbers
        cells = pc.utf8_trim_whitespace(cells)
        self._see(cells, place)
        return self._convert(cells)

    @property
    def field(self) -> pa.Field:
        kind = self._convert(pa.array([], pa.string())).type
        is_respelled = pa.types.is_timestamp(kind) or (self.has_null_marks and kind != pa.string())
        return pa.field(self.name, kind, metadata={"odd": self.odd, "respelled": "yes" * is_respelled})

    def _as_before(self, cells: pa.Array) -> pa.Array | None:
        """Casts the cells directly if they are plain numbers of the type found so far, and otherwise returns None."""
        if self.kinds[:1] == ["whole"] and "bool" not in self.kinds and self.integers[:1] == [pa.int64()]:
            kind = pa.int64()
        elif self.kinds == ["."] and not self.grouped:
            kind = pa.float64()
        else:
            return None
        numbers = plain_numbers(cells, kind)
        if numbers is None:
            numbers = plain_numbers(self._noting_marks(pc.utf8_trim_whitespace(cells)), kind)
        if kind == pa.int64() and numbers is not None and (bytes_of(cells) == ord("-")).any():
            self.integers = [kind]
        return numbers

    def _noting_marks(self, cells: pa.Array) -> pa.Array:
        """Replaces cells that stand for no value by nulls, and notes whether any was a mark such as "?"."""
        present = _present(cells)
        absent = pc.utf8_lower(cells.filter(present.is_null()))
        self.has_null_marks |= bool(pc.any(pc.is_in(absent, pa.array(NULL_MARKS))).as_py())
        return present

    def _see(self, cells: pa.Array, place: Callable[[int], str]) -> None:
        """Drops the kinds that these cells do not fit."""
        if not self.kinds:
            return
        cells, before = self._noting_marks(cells), self.kinds
        if cells.null_count == len(cells):
            return
        had_values, self.has_values = self.has_values, True
        if "whole" in before and pc.all(_fits(cells, "whole")).as_py():
            self.integers = [integer for integer in self.integers if _casts(cells, integer)]
            # Whole numbers fit either mark, so there is no more to learn from these cells but their size.
            if self.integers and not pc.any(pc.greater(pc.utf8_length(cells), 15)).as_py():
                self.kinds = [kind for kind in before if kind in ("whole", ".", ",")]
                return
        # The first value rules out most kinds at no cost.
        first = cells.drop_null()[:1]
        self.kinds = [kind for kind in before if all(pc.all(_fits(part, kind)).as_py() for part in (first, cells))]
        if not self.kinds:
            self.odd = _odd_cell(cells, before, had_values, place)
        marked = cells.filter(pc.match_substring_regex(cells, "[.,]"))
        if len(marked):
            self.grouped &= pc.all(pc.match_substring_regex(marked, r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$")).as_py()
            self.example = self.example or marked[0].as_py()

    def _convert(self, cells: pa.Array) -> pa.Array:
        kinds = [kind for kind in self.kinds if kind != "whole" or self.integers]
        if not kinds:
            return pc.if_else(pc.equal(cells, ""), None, cells)
        cells = _present(cells)
        if kinds[0] in ISO_TIMES:
            return cells.cast(ISO_TIMES[kinds[0]].type)
        if kinds[0] == "bool":
            return pc.equal(pc.utf8_lower(cells), "true")
        cells = pc.replace_substring(pc.utf8_ltrim(cells, "+"), ",", ".")
        return cells.cast(self.integers[0] if kinds[0] == "whole" else pa.float64())


def _present(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(NULLS)), None, cells)


def _fits(cells: pa.Array, kind: str) -> pa.Array:
    """Returns for each cell whether it can be of that kind, or null for a null."""
    if kind in ISO_TIMES:
        return pc.if_else(cells.is_null(), None, parsed_times(cells, kind).is_valid())
    fits = pc.match_substring_regex(cells, f"^(?:{_PATTERNS[kind]})$")
    # A float would round an id of 16 digits or more.
    return pc.and_(fits, pc.invert(pc.match_substring_regex(cells, r"^[-+]?\d{16,}$"))) if kind in ".," else fits


def _odd_cell(cells: pa.Array, kinds: list[str], had_values: bool, place: Callable[[int], str]) -> str:
    """Returns a sentence that names the cell which keeps a column of numbers or times from being read as such.

    It is empty if the column is plain text, or codes of one length.
    """
    fits = {kind: _fits(cells, kind) for kind in kinds}
    # Take the kind that fits most cells. In a tie, take the one whose first misfit comes latest.
    kind = max(kinds, key=lambda kind: (pc.sum(fits[kind]).as_py(), pc.index(fits[kind], False).as_py()))
    numbers, dates = (pc.mean(pc.match_substring_regex(cells, like)).as_py() for like in (_LIKE_A_NUMBER, _LIKE_A_DATE))
    are_codes = pc.all(pc.utf8_is_decimal(cells)).as_py() and len(pc.utf8_length(cells.drop_null()).unique()) == 1
    fits_most = kind != "bool" and (had_values or pc.mean(fits[kind]).as_py() > 0.5)
    if are_codes or not (fits_most or max(numbers, dates) > 0.5):
        return ""
    row = pc.index(fits[kind], False).as_py()
    cell = f"{place(row)} holds {cells[row].as_py()!r:.40}"
    if kind in ISO_TIMES or dates > 0.5:
        return f"It looks like times, but {cell}, which is no ISO time like 2024-12-31 23:59, or unlike the rest."
    return f"It looks like numbers, but {cell}."


def _casts(cells: pa.Array, integer: pa.DataType) -> bool:
    try:
        pc.utf8_ltrim(cells, "+").cast(integer)
    except pa.ArrowInvalid:
        return False
    return True


def as_parquet(
    files: Sequence[File],
    hints: Sequence[str],
    text: Collection[str],
    decimal: str | None,
    options: TextOptions,
    *,
    are_chosen: bool = False,
    reads_times: bool = False,
) -> File:
    """Converts delimited files into one Parquet file in the cache.

    A field's metadata has "odd", which names the cell that made text of a column of numbers or times, and "respelled",
    which is set if the column holds times, or marks such as "?" that became nulls.

    Args:
        hints: Columns that must be there, and by which the header is found.
        decimal: The decimal mark, or None to find it.
        text: Columns to keep as text.
        are_chosen: Only named columns will be read, so that nothing is lost with a column that has no name.
        reads_times: ISO 8601 dates and times become timestamps, and do not stay text.
    """
    check_choice("decimal", decimal, (None, ".", ","))

    def build(folder: Folder) -> None:
        layouts = _checked_layouts(files, hints, options)
        header = layouts[0].names_or_numbers
        # A column takes the spelling that the user asked for.
        spelled = {header[column_index(files[0], hint, header)]: hint for hint in hints}
        names = [spelled.get(name, name) for name in header if name]
        guesses = [_Guess(name, name in text, decimal or ".,", reads_times) for name in names]
        table = folder.file("table.parquet")
        facts, is_final = _write(table, dict(zip(files, layouts)), guesses, options)
        if decimal is None:
            _check_decimal_mark_is_clear(files[0], layouts[0], guesses)
        if not is_final:
            _write(table, dict(zip(files, layouts)), guesses, options)
        folder.file("facts.json").write_text(json.dumps(facts))

    key = [_VERSION, FileInputs(files), sorted(hints), sorted(set(text)), decimal, options, reads_times]
    folder = cached("table", key, build)
    facts = read_json(folder.file("facts.json"))
    if facts["nameless"] and not are_chosen:
        raise DataError(f"{facts['nameless']}. Name it in the header, or list the columns to read.")
    if facts["notes"]:
        warn(f"{name_files(files)}: {'; '.join(facts['notes'])}.")
    return folder.file("table.parquet").pinned()


def rows_by_file(converted: File) -> list[int]:
    """Returns how many rows each delimited file gave to a result of `as_parquet`."""
    return read_json(converted.sibling("facts.json"))["rows"]


def _checked_layouts(files: Sequence[File], hints: Sequence[str], options: TextOptions) -> list[Layout]:
    layouts = [find_layout(file, hints, options) for file in files]
    # Naming one of its columns confirms a header, unless that name could be the column's number.
    if options.header is None and all(hint.isdecimal() and int(hint) < layouts[0].width for hint in hints):
        refuse_uncertain_header(files[0], layouts[0], options)
    for file, layout in zip(files[1:], layouts[1:]):
        if extra := [n for n in layout.names_or_numbers if n and not match_column(n, layouts[0].names_or_numbers)]:
            raise DataError(f"Schemas disagree: {file} has a column {extra[0]!r} that {files[0]} lacks. Mend either.")
    return layouts


def _write(
    table: File, layouts: dict[File, Layout], guesses: list[_Guess], options: TextOptions
) -> tuple[dict[str, Any], bool]:
    """Writes the Parquet file. Returns notes for the user, and whether the first block's types held for all rows.

    If they did not, the file is incomplete, and a second call writes it with the types that `guesses` then have.
    """
    names, nameless = [guess.name for guess in guesses], []
    schemas: list[pa.Schema] = []
    notes: Counter[str] = Counter()
    counts = dict.fromkeys(layouts, 0)

    def blocks(progress: Progress) -> Iterator[pa.Table]:
        for file, layout in layouts.items():
            # Columns without a name at the front are an index, such as pandas writes.
            header = layout.names_or_numbers
            nameless_columns = [at for at, name in enumerate(header) if not name and any(header[:at])]
            # The first file's names now mark the header in every file.
            wanted: list[ColumnKey] = [*names, *nameless_columns]
            by_names = find_layout(file, wanted, options)
            positions = [column_index(file, key, by_names.names_or_numbers) for key in wanted]
            for rows in data_rows(file, by_names, options, progress, notes):
                cells, place = rows.cells, partial(rows.place, file)
                counts[file] += len(cells)
                for at in nameless_columns:
                    if (row := pc.index(pc.match_substring_regex(cells[at], r"\S"), True).as_py()) >= 0:
                        nameless.append(f"{place(row)}: column {at + 1} holds data but has no name")
                columns = [guess.typed(cells[at], place) for guess, at in zip(guesses, positions)]
                if not schemas or [column.type for column in columns] != schemas[-1].types:
                    schemas.append(_schema(guesses))
                if len(schemas) == 1:
                    yield pa.table(columns, schemas[0])

    with progress_bar("Converting", total=sum(file.size for file in layouts)) as bar:
        _write_row_groups(table, blocks(bar.update), _schema(guesses))
    facts = {"notes": [f"{count} {what}" for what, count in notes.items()], "nameless": next(iter(nameless), "")}
    return facts | {"rows": list(counts.values())}, all(
        schema.equals(_schema(guesses), check_metadata=True) for schema in schemas
    )


def _schema(guesses: list[_Guess]) -> pa.Schema:
    return pa.schema([guess.field for guess in guesses])


def _write_row_groups(table: File, blocks: Iterator[pa.Table], schema_if_empty: pa.Schema) -> None:
    """Writes each row group on a thread while the next is parsed. The order of rows depends on their size."""
    waiting = next(blocks, schema_if_empty.empty_table())
    # Floats seldom repeat, and looking for those that do would double the time.
    repeating = [field.name for field in waiting.schema if not pa.types.is_floating(field.type)]
    with (
        pq.ParquetWriter(table.local_path(), waiting.schema, use_dictionary=repeating) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        writing = pool.submit(int)
        for block in blocks:
            waiting = pa.concat_tables([waiting, block])
            if whole := len(waiting) - len(waiting) % _ROW_GROUP:
                writing.result()
                writing, waiting = pool.submit(writer.write_table, waiting[:whole], _ROW_GROUP), waiting[whole:]
        writing.result()
        if len(waiting):
            writer.write_table(waiting, _ROW_GROUP)


def _check_decimal_mark_is_clear(file: File, layout: Layout, guesses: list[_Guess]) -> None:
    is_european = layout.separator == ";" or any(guess.kinds[:1] == [","] for guess in guesses)
    for guess in guesses:
        if is_european and guess.kinds[:1] in ([","], ["."]) and guess.example and guess.grouped:
            raise DataError(
                f"{file}: {guess.example!r} in column {guess.name!r} could be a fraction or thousands. "
                "Set decimal to the decimal mark, and save numbers without thousands separators."
            )
