"""Finds the rows of totals in delimited text, so that they are not read as data.

A label such as "Total" only makes a row a suspect, since a shop or a film may be called that. Its numbers decide.
Adding them up takes a second pass over the file, which is made only when there is a suspect.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, compress, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import DataError, listing
from loaderspec._records.csv_parser import NUMBER, bytes_of, plain_numbers
from loaderspec._records.delimited import DelimitedRows, Forgive, Layout, TextOptions, forgive_nothing, read_blocks
from loaderspec._storage import File, Progress

_TOTAL = (
    "(?:grand|sub|sous)?[- ]?(?:totals?|total[eit]|totales|totaal|totaux|sum|summ[ae]|suma|somm?[ae]|gesamt|insgesamt"
    "|(?:gesamt|zwischen|end)summe|(?:gesamt)?ergebnis|eindtotaal|razem|ogółem|celkem|összesen|yhteensä|toplam|i alt"
    "|jumlah|tổng cộng|итого?|всего|разом|σύνολο|[合总總総小][计計]|計|[합총소]계|المجموع|कुल|รวม)"
)
_BARE_LABEL = re.compile(rf"\W*(?:{_TOTAL}|all|overall)\W*", re.IGNORECASE)
# Also with a few more words, as in "North Total" or "Total (EUR)". This pattern and the next are for Arrow.
_LABEL = rf"(?i)^\PL*(?:(?:\S+\s+){{0,3}}{_TOTAL}(?:\PL.{{0,30}})?|(?:all|overall)\PL*)$"
_AMOUNT = r"^\s*[-+(]?\s?\p{Sc}?\s?-?[.,]?\d[\d.,'’\pZ]*([eE][-+]?\d+)?\)?\s?[%\p{Sc}]?\s*$"
_MEAN = r"(?i)^\PL*(?:average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|média|среднее|平均)\PL*$"
_COLUMNS_SEARCHED, _ROWS_COMPARED, _SUBTOTALS_KEPT = 4, 64, 32
# A total is worked out from more digits than its file shows.
_TOLERANCE = 1e-3


def data_rows(
    file: File,
    layout: Layout,
    options: TextOptions,
    progress: Progress | None,
    notes: Counter[str],
    forgive: Forgive = forgive_nothing,
) -> Iterator[DelimitedRows]:
    """Yields what `read_blocks` does, less the rows of totals. It refuses a row that is in doubt."""
    totals: set[int] | None = set() if options.totals == "keep" else None
    for block, is_last in _marking_last(read_blocks(file, layout, options, progress, notes, forgive)):
        columns = block.cells.columns
        if totals is None and (_labelled_rows(columns, is_last) or (is_last and _ends_large(columns, layout))):
            totals = _lines_of_totals(file, layout, options)
        kept = block.without(np.flatnonzero(np.isin(block.lines, list(totals)))) if totals else block
        if kept.lines:
            yield kept


def _marking_last(blocks: Iterator[DelimitedRows]) -> Iterator[tuple[Any, bool]]:
    """Yields each block, and whether it is the last."""
    return ((block, following is None) for block, following in pairwise(chain(blocks, [None])))


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _amounts(cells: pa.Array, layout: Layout) -> np.ndarray:
    """Reads cells as numbers, whatever their currency sign, thousands separator and decimal mark. Others give NaN."""
    # Plain numbers are many times quicker. Beside semicolons, a point may stand between thousands.
    if layout.separator != ";" and (plain := plain_numbers(cells, pa.float64())) is not None:
        return plain.to_numpy(zero_copy_only=False)
    if not pc.any(is_amount := pc.match_substring_regex(cells, _AMOUNT)).as_py():
        return np.full(len(cells), np.nan)
    cells = pc.if_else(is_amount, cells, "")
    commas, points = (_matches(cells, rf"[{mark}](\d\d?|\d{{4,}})([^\d.,]|$)").any() for mark in ",.")
    mark = "," if commas or (layout.separator == ";" and not points) else "."
    digits = pc.replace_substring_regex(pc.replace_substring(cells, "(", "-"), rf"[^-\deE{mark}]", "")
    digits = pc.replace_substring(digits, ",", ".")
    numbers = pc.if_else(pc.match_substring_regex(digits, r"^-?(\d+\.?\d*|\.\d+)([eE]-?\d\d?)?$"), digits, None)
    return numbers.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _labelled_rows(columns: Sequence[pa.Array], is_last: bool) -> dict[int, int]:
    """Maps each row with a label such as "Total" to that label's column, unless all else in the row is words."""
    searched = [at for at, cells in enumerate(columns) if at < 2 or not NUMBER.fullmatch(str(cells[0]))]
    possible = _without_rows_of_words(columns)
    found: dict[int, int] = {}
    for at in searched[:_COLUMNS_SEARCHED]:
        rows = np.flatnonzero(_matches(columns[at], _LABEL)).tolist() if _may_have_labels(possible[at]) else []
        # "Average" is also a common grade, so it counts only where it stands once, near the end.
        if is_last and len(means := np.flatnonzero(_matches(columns[at], _MEAN))) == 1:
            rows += means[means >= len(columns[at]) - 3].tolist()
        for row in rows:
            others = [str(cells[row]).strip() for other, cells in enumerate(columns) if other != at]
            if not any(others) or any(re.match(r"\W*\d|=", cell) for cell in others):
                found.setdefault(row, at)
    return found


def _without_rows_of_words(columns: Sequence[pa.Array]) -> Sequence[pa.Array]:
    """Spares a table of sentences most of the search: a row whose cells all begin with a letter holds no totals."""
    if len(columns) == 1 or any(NUMBER.fullmatch(str(cells[0])) for cells in columns):
        return columns
    is_words = np.all([pc.utf8_is_alpha(pc.utf8_slice_codeunits(cells, 0, 1)) for cells in columns], axis=0)
    return [cells.filter(~is_words) for cells in columns]


def _may_have_labels(cells: pa.Array) -> bool:
    """Rules out most blocks with a looser pattern of a label, since Unicode's class of letters is slow to compile."""
    has_letters = bytes_of(cells).max(initial=0) >= ord("A")
    return bool(has_letters and _matches(cells.unique(), _LABEL.replace(r"\PL", "[^a-z]")).any())


def _ends_large(columns: Sequence[pa.Array], layout: Layout) -> bool:
    """Whether half of the last row's numbers are well above those before them, as sums without a label would be."""
    cells = pa.concat_arrays([cells[-_ROWS_COMPARED:] for cells in columns])
    sizes = np.abs(np.nan_to_num(_amounts(cells, layout))).reshape(len(columns), -1)
    large = np.count_nonzero(sizes[:, -1] > 1.2 * sizes[:, :-1].max(axis=1, initial=0))
    return 2 * large >= np.count_nonzero(sizes[:, -1]) > 0


class _Suspect(NamedTuple):
    """A row that may hold totals.

    Attributes:
        label: The column of its label, if it has one.
        values: Its numbers, with NaN for other cells.
        above: The `_tally` of the ordinary rows above it, of which there are `rows_above`.
    """

    line: int
    cells: list[str]
    label: int | None
    values: np.ndarray
    above: np.ndarray
    rows_above: int

    @property
    def name(self) -> str:
        return "" if self.label is None else self.cells[self.label].lower()

    @property
    def amounts(self) -> np.ndarray:
        """The row's numbers, less any ids or keys to the left of its label."""
        right = np.where(np.arange(len(self.values)) > (self.label or 0), self.values, np.nan)
        return self.values if self.label is None or np.isnan(right).all() else right


def _tally(values: np.ndarray) -> np.ndarray:
    """Returns what each row adds to each column's sum, and to the column's count of numbers other than 0."""
    numbers = np.nan_to_num(values)
    return np.stack([numbers, numbers != 0], axis=-2)


class _Ordinary:
    """Sums and counts, by column, of the rows that are not suspected of holding totals."""

    def __init__(self, width: int) -> None:
        self.rows, self.tally, self.largest = 0, np.zeros((2, width)), np.zeros(width)
        self.numbers, self.blanks, self.words = np.zeros((3, width), np.int64)

    def add(self, values: np.ndarray, columns: Sequence[pa.Array]) -> None:
        self.rows += len(values)
        self.tally = self.tally + _tally(values).sum(axis=0)
        self.largest = np.maximum(self.largest, np.abs(np.nan_to_num(values)).max(axis=0, initial=0))
        self.numbers += np.isfinite(values).sum(axis=0)
        others = [cells.filter(np.isnan(numbers)) for cells, numbers in zip(columns, values.T)]
        self.blanks += [_matches(cells, r"^\s*$").sum() for cells in others]
        self.words += [_matches(cells, r"^\s*\pL|\pL\pL").sum() for cells in others]


def _survey(blocks: Iterator[DelimitedRows], layout: Layout) -> tuple[list[_Suspect], _Ordinary]:
    """Reads a whole file, and returns the suspects (the labelled rows and the last one) and sums of the others."""
    suspects, ordinary = [], _Ordinary(layout.width)
    for block, is_last in _marking_last(blocks):
        lines, columns = block.lines, block.cells.columns
        labels = {**({len(lines) - 1: None} if is_last else {}), **_labelled_rows(columns, is_last)}
        values = np.stack([_amounts(cells, layout) for cells in columns], axis=1)
        is_ordinary = ~np.isin(np.arange(len(lines)), list(labels))
        tallies = ordinary.tally + (_tally(values) * is_ordinary[:, None, None]).cumsum(axis=0)
        for passed, row in enumerate(sorted(labels)):
            cells, rows_above = [str(cells[row]).strip() for cells in columns], ordinary.rows + row - passed
            suspects.append(
                _Suspect(lines[row], cells, labels[row], values[row].copy(), tallies[row].copy(), rows_above)
            )
        ordinary.add(values[is_ordinary], [cells.filter(is_ordinary) for cells in columns])
    return suspects, ordinary


def _lines_of_totals(file: File, layout: Layout, options: TextOptions) -> set[int]:
    # The reading that gives the rows refuses the ragged ones.
    suspects, ordinary = _survey(read_blocks(file, layout, options, None, Counter(), lambda *_: None), layout)
    # True is a row of totals, False is data, and None is in doubt.
    verdicts: list[bool | None] = []
    labelled = [row for row in suspects if row.label is not None]
    if (last := suspects[-1]).label is None:
        verdicts = [_judge_unlabelled(last, ordinary)]
        if verdicts == [False]:
            ordinary.add(last.values[None], [pa.array([cell]) for cell in last.cells])
    if labelled and ordinary.rows:
        verdicts = _judge_labelled(labelled, ordinary) + verdicts
    for row, verdict in zip(suspects, verdicts):
        if verdict is None and options.totals != "skip":
            way_out = "Set totals to 'skip' if so, or to 'keep' if it is data"
            if options.totals is None:
                way_out = "Remove it if so; if it is data, move it to the top"
            raise DataError(f"{file}, line {row.line} ({listing(row.cells, 5):.100}) may hold totals. {way_out}.")
    return {row.line for row, verdict in zip(suspects, verdicts) if verdict is not False}


def _addends(amounts: np.ndarray, spans: Sequence[np.ndarray]) -> np.ndarray:
    """Returns for each column how many numbers add up to its amount in one of these tallies, or 0 if none matches."""
    sums, counts = np.stack(spans, axis=1)
    return np.where((np.abs(sums - amounts) <= _TOLERANCE * np.abs(amounts)) & (amounts != 0), counts, 0).max(axis=0)


def _judge_unlabelled(last: _Suspect, ordinary: _Ordinary) -> bool | None:
    """Whether a last row without a label holds totals, or None if that is in doubt.

    Its sums are the only evidence, and it takes several, because small numbers often add up by chance.
    """
    addends = _addends(last.values, [ordinary.tally])
    is_sum = (addends >= 3) & (np.abs(last.values) > ordinary.largest)
    if not 2 * is_sum.sum() >= np.count_nonzero(np.nan_to_num(last.values)) > 0:
        return False
    evidence = addends[is_sum].sum()
    has_gap = any(not cell and not blanks for cell, blanks in zip(last.cells, ordinary.blanks))
    if (has_gap and evidence >= 4) or (evidence >= 8 and (np.abs(last.values) > 2 * ordinary.largest)[is_sum].any()):
        return True
    return None if has_gap or evidence >= 4 else False


def _addends_of_each(rows: list[_Suspect], ordinary: _Ordinary) -> np.ndarray:
    """Returns each row's `_addends`. It may sum the rows since the start, since a subtotal, or those below it."""
    nothing = np.zeros_like(ordinary.tally)
    found, subtotals, as_data, as_any = [], [nothing], nothing, nothing
    for row, below in zip(rows, [*(row.above for row in rows[1:]), ordinary.tally]):
        above = row.above + as_data
        spans = [above, row.above + as_any, *(above - start for start in subtotals[-_SUBTOTALS_KEPT:])]
        spans += [below - row.above, *([] if row.rows_above else [ordinary.tally])]
        found.append(_addends(row.amounts, spans))
        as_any = as_any + _tally(row.values)
        if found[-1].any():
            subtotals.append(above)
        else:
            as_data = as_data + _tally(row.values)
    return np.array(found)


def _judge_labelled(rows: list[_Suspect], ordinary: _Ordinary) -> list[bool | None]:
    """Returns for each labelled row whether it holds totals, or None if that is in doubt."""
    addends, times = _addends_of_each(rows, ordinary), Counter(row.name for row in rows)
    # Subtotals vouch for each other: most of them add up in the same column, which chance does not do.
    hits, sure_hits = (addends > 0).sum(axis=0), (addends > 1).sum(axis=0)
    is_summed = (2 * hits > len(rows)) & (hits > 1) & (sure_hits >= np.where(hits == len(rows), 1, 2))
    are_subtotals = [own[is_summed].any() for own in addends]
    names_of_subtotals = {row.name for row in compress(rows, are_subtotals)}
    verdicts: list[bool | None] = []
    largest = ordinary.largest
    for row, own, is_subtotal in zip(rows, addends, are_subtotals):
        if is_subtotal or _is_plainly_totals(row, own, ordinary):
            verdicts.append(True)
        elif row.name in names_of_subtotals or _is_doubtful(row, own, ordinary, largest, times[row.name] == 1):
            verdicts.append(None)
        else:
            verdicts.append(False)
            largest = np.fmax(largest, np.abs(row.values))
    return verdicts


def _is_plainly_totals(row: _Suspect, addends: np.ndarray, ordinary: _Ordinary) -> bool:
    amounts, at = row.amounts, row.label or 0
    is_at_end, is_bare = row.rows_above == ordinary.rows, bool(_BARE_LABEL.fullmatch(row.name))
    is_number, others = np.isfinite(amounts), np.arange(len(amounts)) != at
    # In a column of numbers or dates, no such word is data but "all", which may be a setting.
    is_misplaced = not ordinary.words[at] and 2 * ordinary.blanks[at] < ordinary.rows
    if is_misplaced and (is_bare or is_at_end) and row.name != "all":
        return True
    if is_at_end and pc.match_substring_regex(row.name, _MEAN).as_py():
        is_mean = np.isclose(amounts, ordinary.tally[0] / ordinary.numbers.clip(1), rtol=0.01, atol=0.05)
        return is_number.any() and is_mean[is_number].all()
    if is_bare and is_at_end:
        is_empty = others.any() and not any(compress(row.cells, others)) and not ordinary.blanks[others].all()
        counts_rows = ((amounts == ordinary.rows) & (ordinary.numbers == 0)).any()
        has_formula = any(re.match(r"=\w+\(", cell) for cell in row.cells)
        if (
            is_empty
            or counts_rows
            or has_formula
            or (ordinary.rows == 1 and addends.any() and addends[is_number].all())
        ):
            return True
    # A small whole number within the column's range, such as a class, may equal a sum by chance.
    is_telling = np.abs(amounts) > ordinary.largest
    if is_bare and is_at_end:
        is_telling |= (np.abs(amounts) >= 10) | (amounts % 1 > 0)
    sums = addends[is_telling & (addends > 1)]
    return sums.sum() >= 4 or 2 * len(sums) > is_number.sum()


def _is_doubtful(row: _Suspect, addends: np.ndarray, ordinary: _Ordinary, largest: np.ndarray, is_alone: bool) -> bool:
    """Whether a row adds up in part, or is too large for data, as a total is once its rows have been edited."""
    if is_alone and _BARE_LABEL.fullmatch(row.name) and (addends > 1).any():
        return True
    if row.rows_above < ordinary.rows and not (row.rows_above and re.search("sub|grand|sous|zwischen", row.name)):
        return False
    sizes, has_numbers = np.abs(row.amounts), ordinary.tally[1] > 1
    is_huge = (sizes > 2 * largest) | (2 * sizes >= np.abs(ordinary.tally[0]))
    return bool((has_numbers & (sizes > largest) & is_huge).any())
