"""CSV and TSV as Parquet in the cache, with each column's type found from all of its rows."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from loaderspec._errors import DataError, check_choice, warn
from loaderspec._formats.arrow_cells import plain_numbers, split_by_arrow
from loaderspec._formats.delimited import Layout, TextOptions, column_index, match_column
from loaderspec._formats.doubtful_rows import doubt_of_header, doubt_of_last_row, doubt_of_nameless_columns
from loaderspec._formats.layouts import find_layout
from loaderspec._formats.records import RecordReader, Records
from loaderspec._progress import progress_bar
from loaderspec._storage import File, Folder, cache_key, cached, name_files, read_json

_VERSION = 2
_ROW_GROUP = 1 << 16
# Nulls in a column of numbers. In a column of text they are words.
_NULLS = ["", "na", "n/a", "#n/a", "null", "none", "nan"]
# A leading zero marks a code, such as a postcode, which a number would change.
_WHOLE = r"[-+]?(0|[1-9]\d*)"
_PATTERNS = {
    "bool": r"(?i)true|false",
    "whole": _WHOLE,
    ".": rf"(?i)({_WHOLE}(\.\d*)?|[-+]?\.\d+)(e[-+]?\d+)?|[-+]?inf(inity)?",
    ",": rf"(?i)({_WHOLE}(,\d*)?|[-+]?,\d+)(e[-+]?\d+)?|[-+]?inf(inity)?",
}


class _Guess:
    """The types that a column could still have."""

    def __init__(self, name: str, is_text: bool, marks: str) -> None:
        self.name = name
        self.kinds = [] if is_text else ["whole", "bool", *marks]
        self.integers = [pa.int64(), pa.uint64()]
        # Whether every cell with a mark could also be a whole number in groups of thousands, and the first such.
        self.grouped, self.example = True, ""
        # The first cell that was no number, and whether most others looked like one.
        self.odd, self.looks_numeric = "", False

    def typed(self, cells: pa.Array, place: Callable[[int], str]) -> pa.Array:
        """As the type that these cells and all earlier ones leave."""
        if (numbers := self._as_before(cells)) is not None:
            return numbers
        cells = pc.utf8_trim_whitespace(cells)
        self._see(cells, place)
        return self._convert(cells)

    @property
    def field(self) -> pa.Field:
        kind = self._convert(pa.array([], pa.string())).type
        return pa.field(self.name, kind, metadata={"odd": self.odd * self.looks_numeric})

    def _as_before(self, cells: pa.Array) -> pa.Array | None:
        """The quick way, for numbers that have nothing to add to what is known."""
        if self.kinds[:1] == ["whole"] and "bool" not in self.kinds and self.integers[:1] == [pa.int64()]:
            kind = pa.int64()
        elif self.kinds == ["."] and not self.grouped:
            kind = pa.float64()
        else:
            return None
        numbers = plain_numbers(cells, kind)
        numbers = plain_numbers(_present(pc.utf8_trim_whitespace(cells)), kind) if numbers is None else numbers
        if kind == pa.int64() and numbers is not None and len(self.integers) > 1:
            self.integers = (
                [kind] if pc.any(pc.starts_with(pc.utf8_ltrim_whitespace(cells), "-")).as_py() else self.integers
            )
        return numbers

    def _see(self, cells: pa.Array, place: Callable[[int], str]) -> None:
        if not self.kinds:
            return
        cells = _present(cells)
        for kind in list(self.kinds):
            fits = pc.match_substring_regex(cells, f"^(?:{_PATTERNS[kind]})$")
            if kind in ".,":
                # A float would round an id of 16 digits or more.
                fits = pc.and_(fits, pc.invert(pc.match_substring_regex(cells, r"^[-+]?\d{16,}$")))
            if not pc.all(fits, min_count=0).as_py():
                self.kinds.remove(kind)
                row = pc.index(fits, False).as_py()
                self.looks_numeric = pc.mean(pc.match_substring_regex(cells, r"^\PL*\pN\PL*$")).as_py() > 0.5
                self.odd = f"{place(row)} holds {cells[row].as_py()!r:.40}" if kind == "." or not self.odd else self.odd
            elif kind == "whole":
                self.integers = [integer for integer in self.integers if _casts(cells, integer)]
                # Whole numbers fit either mark, so there is no more to learn from these cells but their size.
                if self.integers and not pc.any(pc.greater(pc.utf8_length(cells), 15)).as_py():
                    self.kinds = [kind for kind in self.kinds if kind != "bool" or cells.null_count == len(cells)]
                    return
        marked = cells.filter(pc.match_substring_regex(cells, "[.,]"))
        if len(marked):
            self.grouped &= pc.all(pc.match_substring_regex(marked, r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$")).as_py()
            self.example = self.example or marked[0].as_py()

    def _convert(self, cells: pa.Array) -> pa.Array:
        kinds = [kind for kind in self.kinds if kind != "whole" or self.integers]
        if not kinds:
            return pc.if_else(pc.equal(cells, ""), None, cells)
        cells = _present(cells)
        if kinds[0] == "bool":
            return pc.equal(pc.utf8_lower(cells), "true")
        cells = pc.replace_substring(pc.utf8_ltrim(cells, "+"), ",", ".")
        return cells.cast(self.integers[0] if kinds[0] == "whole" else pa.float64())


def _present(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), pa.array(_NULLS)), None, cells)


def _casts(cells: pa.Array, integer: pa.DataType) -> bool:
    try:
        pc.utf8_ltrim(cells, "+").cast(integer)
    except pa.ArrowInvalid:
        return False
    return True


def as_parquet(
    files: Sequence[File], hints: Sequence[str], text: Collection[str], decimal: str | None, options: TextOptions
) -> File:
    """`hints` are columns that must be there, and `text` those to keep as text. A column of text that might have been
    numbers has the first cell that prevented it in its field's metadata."""
    check_choice("decimal", decimal, (None, ".", ","))

    def build(folder: Folder) -> None:
        layout = _shared_layout(files, hints, options)
        header = layout.names_or_numbers
        names = [name for name in header if name]
        # Naming one of its columns confirms a header.
        doubts = [doubt_of_header(files[0], names)] if options.header is None and not hints else []
        doubts.append(doubt_of_nameless_columns(files[0], layout, options))
        # A column takes the spelling that the user asked for.
        spelled = {header[column_index(files[0], hint, header)]: hint for hint in hints}
        guesses = [_Guess(spelled.get(name, name), spelled.get(name, name) in text, decimal or ".,") for name in names]
        table = folder.file("table.parquet")
        notes, is_final = _write(table, files, names, guesses, options)
        if decimal is None:
            _check_decimal_mark_is_clear(files[0], layout, guesses)
        if not is_final:
            _write(table, files, names, guesses, options)
        folder.file("notes.json").write_text(json.dumps([*filter(None, doubts), *notes]))

    folder = cached("table", [_VERSION, cache_key(files), sorted(hints), sorted(text), decimal, options], build)
    if notes := read_json(folder.file("notes.json")):
        warn(f"{name_files(files)}: {'; '.join(notes)}.")
    return folder.file("table.parquet").pinned()


def _shared_layout(files: Sequence[File], hints: Sequence[str], options: TextOptions) -> Layout:
    layout = find_layout(files[0], hints, options)
    for file in files[1:]:
        theirs = find_layout(file, hints, options).names_or_numbers
        if extra := [name for name in theirs if name and not match_column(name, layout.names_or_numbers)]:
            raise DataError(f"Schemas disagree: {file} has a column {extra[0]!r} that {files[0]} lacks. Mend either.")
    return layout


def _write(
    table: File, files: Sequence[File], names: list[str], guesses: list[_Guess], options: TextOptions
) -> tuple[list[str], bool]:
    """Returns what the user should know of the rows, and whether the first rows' types held for all."""
    doubts: dict[File, str | None] = {}
    schemas: list[pa.Schema] = []

    def blocks(reader: RecordReader) -> Iterator[pa.Table]:
        for block in _read_ahead(reader.blocks(files, names)):
            texts = [cells if isinstance(cells, pa.Array) else pa.array(cells, pa.string()) for cells in block.columns]
            doubts[block.file] = doubt_of_last_row([cells[-1].as_py() for cells in texts], block.place(-1))
            columns = [guess.typed(cells, block.place) for guess, cells in zip(guesses, texts)]
            if not schemas or [column.type for column in columns] != schemas[-1].types:
                schemas.append(_schema(guesses))
            if len(schemas) == 1:
                yield pa.table(columns, schemas[0])

    with progress_bar("Converting", total=sum(file.size for file in files)) as bar:
        reader = RecordReader(options, bar.update, split_by_arrow)
        _write_row_groups(table, blocks(reader), _schema(guesses))
    notes = [*(f"{count} {what}" for what, count in reader.notes.items()), *islice(filter(None, doubts.values()), 1)]
    return notes, all(schema.equals(_schema(guesses), check_metadata=True) for schema in schemas)


def _read_ahead(blocks: Iterator[Records]) -> Iterator[Records]:
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(next, blocks, None)
        while (block := following.result()) is not None:
            following = pool.submit(next, blocks, None)
            yield block


def _schema(guesses: list[_Guess]) -> pa.Schema:
    return pa.schema([guess.field for guess in guesses])


def _write_row_groups(table: File, blocks: Iterator[pa.Table], schema_if_empty: pa.Schema) -> None:
    """Each is written while the next is parsed. Their size is part of the order of rows."""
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
