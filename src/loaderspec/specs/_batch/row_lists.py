"""Finding, marking and unmarking the lists of a batch that hold one item a row.

Batches are marked on their way through a Loader. Users' code gets plain lists and tuples.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, reduce
from typing import Any

import numpy as np

from loaderspec._errors import warn
from loaderspec.specs._batch.joining import join_batches
from loaderspec.specs._batch.padding import PaddedFields
from loaderspec.specs._batch.row_sizes import as_not_by_row, keep_sizes, sizes_of
from loaderspec.specs._batch.trees import (
    ARRAYS,
    ROW_LISTS,
    Batch,
    RowList,
    RowTuple,
    children,
    copied,
    could_be_fields,
    is_plain_list,
    leaves,
    rebuild,
    rows_if_clear,
    shape_of,
    slice_rows,
)

# The keys that lead from a batch to a part of it.
KeyPath = tuple[Any, ...]
RowLists = Mapping[KeyPath, Any]


def _outermost(
    node: Any, is_wanted: Callable[[KeyPath, Any], bool], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    if is_wanted(path, node):
        yield path, node
    elif not is_plain_list(node):
        for key, part in (children(node) or {}).items():
            yield from _outermost(part, is_wanted, (*path, key))


def _converted(node: Any, path: KeyPath, convert: Callable[[Any], Any]) -> Any:
    """Returns a copy of `node` in which the part at `path`, if there is one, has been converted."""
    if not path:
        return convert(node)
    parts = children(node) or {}
    return rebuild(node, parts | {path[0]: _converted(parts[path[0]], path[1:], convert)}) if path[0] in parts else node


def row_lists_of(batch: Batch) -> RowLists:
    return dict(_outermost(batch, lambda _, node: isinstance(node, ROW_LISTS)))


def marked(batch: Batch, like: RowLists, any_length: bool = False) -> Batch:
    """Marks each list that stands where one of `like` did, if it is as long as that one or `any_length` is set."""
    for path, items in like.items():

        def mark(node: Any, length: int = len(items)) -> Any:
            if type(node) not in (list, tuple) or not (any_length or len(node) == length):
                return node
            return RowList(node) if type(node) is list else RowTuple(node)

        batch = _converted(batch, path, mark)
    return batch


def unmarked(batch: Batch) -> Batch:
    for path in row_lists_of(batch):
        batch = _converted(batch, path, lambda node: list(node) if isinstance(node, list) else tuple(node))
    return batch


def unmarked_unless_misread(batch: Batch) -> Batch:
    """Removes the marks, unless `split_batch` would then cut the batch the wrong way without noticing."""
    if not (lists := row_lists_of(batch)):
        return batch
    plain = unmarked(batch)
    if (rows := rows_if_clear(plain)) is None:
        return plain
    return batch if any(len(items) != rows or could_be_fields(items, rows) for items in lists.values()) else plain


# Runs a function again on other slots of the same batch, which may repeat, and returns its result.
Rerun = Callable[[Sequence[int]], Batch]


class RowListFinder:
    """Marks the row lists in one function's batches. In doubt, it reruns the function on more or fewer rows."""

    def __init__(self, name: str) -> None:
        self._name = name
        # For each list or array, whether its length follows the rows'. It is None if the function failed on a rerun.
        self._follows_rows: dict[KeyPath, bool | None] = {}

    def marked(
        self, batch: Batch, rows: int, rerun: Rerun, could_be_kept_rows: Callable[[Any], bool] = lambda items: False
    ) -> Batch:
        ask = cache(rerun)

        def holds_rows(path: KeyPath, node: Any) -> bool:
            if type(node) not in (list, tuple) or not node or is_plain_list(node):
                return isinstance(node, ROW_LISTS)
            if path not in self._follows_rows:
                if _are_fields(node, rows, could_be_kept_rows):
                    return False
                self._follows_rows[path] = _follows_rows(path, len(node), rows, ask)
            follows = self._follows_rows[path]
            return self._by_shapes(node, rows) if follows is None else follows

        return marked(batch, dict(_outermost(batch, holds_rows)))

    def with_axes_checked(self, batch: Batch, rows: int, rerun: Rerun, given: Any, given_fields: int) -> Batch:
        """Marks the arrays whose first axis only happens to be as long as the batch.

        It tests only arrays that the function has made, and only if another axis is as long or it has added fields.
        """
        arrays = _arrays_in(batch)
        in_doubt = [
            path
            for path, array in arrays.items()
            if shape_of(array)[:1] == (rows,) and (rows in shape_of(array)[1:] or len(arrays) > given_fields)
        ]
        passed_on, ask = set(map(id, _arrays_in(given).values())) if in_doubt else set(), cache(rerun)
        for path in (path for path in in_doubt if id(arrays[path]) not in passed_on):
            if path not in self._follows_rows:
                self._follows_rows[path] = _follows_rows(path, rows, rows, ask)
            if self._follows_rows[path] is False:
                batch = _converted(batch, path, as_not_by_row)
        return batch

    def _by_shapes(self, items: Sequence[Any], rows: int) -> bool:
        if len(items) == rows and could_be_fields(items, rows):
            warn(
                f"{self._name} makes a list of {rows} items for {rows} rows, and fails on more rows and on fewer, so "
                "the items are taken for fields. If each is a row, give the spec a split_fn and its dataset a "
                "count_rows(batch) method."
            )
        return len(items) == rows and not could_be_fields(items, rows)


def _arrays_in(batch: Batch) -> dict[KeyPath, Any]:
    """Returns a batch's arrays by their paths, except those within lists of one item a row."""
    found = _outermost(batch, lambda _, node: isinstance(node, (*ARRAYS, *ROW_LISTS)))
    return {path: node for path, node in found if isinstance(node, ARRAYS)}


def _are_fields(items: Sequence[Any], rows: int, could_be_kept_rows: Callable[[Any], bool]) -> bool:
    """Returns whether shapes alone prove that a list's items are fields, and not one item for each row."""
    if not could_be_fields(items, rows):
        return False
    has_unlike_items = len({getattr(item, "ndim", None) for item in items}) > 1
    return has_unlike_items or len(items) > rows or (len(items) < rows and not could_be_kept_rows(items))


def _follows_rows(path: KeyPath, length: int, rows: int, rerun: Rerun) -> bool | None:
    """Returns whether the length of the part at `path` changes with the number of rows. None means unknown."""

    def length_for(*slots: int) -> int | None:
        with suppress(Exception):
            return len(reduce(lambda node, key: (children(node) or {})[key], path, rerun(slots)))
        return None

    if (doubled := length_for(*range(rows), *range(rows))) is None:
        fewer = length_for(*range(rows - 1)) if length == rows > 1 else None
        return None if fewer is None else fewer < length
    # A function may drop repeated rows.
    return doubled > length or (1 < length <= rows and length_for(0) == 1)


class BatchFunction:
    """Runs a user's function on a batch without its marks, and gives the result marks and row sizes again."""

    def __init__(self, function: Callable[[Batch], Batch], name: str) -> None:
        self._function, self._finder = function, RowListFinder(name)

    def __call__(self, batch: Batch, expected_rows: int) -> Batch:
        def rerun(slots: Sequence[int]) -> Batch:
            parts = [slice_rows(batch, slot, slot + 1, rows) for slot in slots]
            return self._function(copied(unmarked(join_batches(parts, np.arange(len(slots)), PaddedFields()))))

        lists, outline = row_lists_of(batch), _outline(batch)
        sized = {name: leaf for name, leaf in leaves(batch) if sizes_of(leaf) is not None}
        result = self._function(unmarked(batch) if lists else batch)
        for name, leaf in leaves(result) if sized else ():
            if name in sized:
                keep_sizes(sized[name], leaf)
        rows = rows_if_clear(batch, expected_rows) or expected_rows
        result = marked(result, lists) if _outline(result) == outline else self._finder.marked(result, rows, rerun)
        return self._finder.with_axes_checked(result, rows, rerun, batch, len(outline))


def _outline(batch: Batch) -> list[tuple[str, int | None]]:
    return [(name, getattr(leaf, "ndim", None)) for name, leaf in leaves(batch)]
