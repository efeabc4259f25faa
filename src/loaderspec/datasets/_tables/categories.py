"""Numbers a column's categories, and finds them again in data that spells or stores them otherwise."""

import copy
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from loaderspec._errors import check_count, warn
from loaderspec._records import is_text, ticks_of, times_in
from loaderspec.datasets._tables.fitted import FIRST_ID, NULL_ID, UNKNOWN_ID, Fitted
from loaderspec.datasets._tables.transforms import ColumnTransform, leaf_type
from loaderspec.specs._batch import ragged_places
from loaderspec.specs._order import draw

_COUNTS_MERGED_FROM = 1 << 20
_CATEGORIES_A_VALUE = 4
_TEXTS_HASHED_AT_ONCE = 1 << 13
# A column with more categories than this holds ids or names, among which some always look alike.
_MOST_COMPARED = 256
# This matches every text that `_plainly_spelled` may change.
_HAS_OTHER_SPELLINGS = r"[^\x00-\x7f]|^-?\d+(\.|e\+|-\d\d-)|^(True|TRUE|False|FALSE)$"


class Categorify(Fitted):
    """Numbers categories in sorted order from 3. Id 0 is for padding, 1 for a null, and 2 for an unseen category.

    Args:
        columns: The columns to number, by default all features that are text.
        freq_threshold: A category that the training data has fewer times than this counts as unseen.
    """

    merges_spellings = True

    def __init__(self, columns: str | Sequence[str] | None = None, freq_threshold: int = 0) -> None:
        super().__init__(columns)
        self.freq_threshold = check_count("freq_threshold", freq_threshold, least=0)

    def suits(self, kind: pa.DataType) -> bool:
        return is_text(leaf_type(kind)) or pa.types.is_binary(leaf_type(kind))

    def as_spelled(self) -> "Categorify":
        """Returns a copy of this transform that keeps each spelling as a category of its own."""
        other = copy.copy(self)
        other.merges_spellings = False
        return other

    def learn(self, name: str, blocks: Iterator[pa.Array], rows: int) -> list[str]:
        tallies: list[pa.Table] = []
        for values in blocks:
            distinct, counts = pc.value_counts(values.filter(pc.invert(values.is_null(nan_is_null=True)))).flatten()
            tallies.append(pa.table({"value": _as_text(distinct), "count": counts}))
            # Merging waits until the new tallies outgrow the merged one, so that no value is merged many times.
            if sum(map(len, tallies[1:])) > max(_COUNTS_MERGED_FROM, len(tallies[0])):
                tallies = [_merged(tallies)]
        tally = _with_one_spelling(_merged(tallies)) if self.merges_spellings else _merged(tallies)
        return sorted(tally["value"].filter(pc.greater_equal(tally["count"], self.freq_threshold)).to_pylist())

    def step(self, learned: Sequence[str]) -> ColumnTransform:
        return CategoryIds(learned)


def warn_of_like_categories(categories: Sequence[str], place: str) -> None:
    """Warns of two categories that differ only in case or spacing. It does not refuse, since no row is lost."""
    spellings: dict[str, str] = {}
    for category in categories if len(categories) <= _MOST_COMPARED else ():
        plain = " ".join(unicodedata.normalize("NFKC", category).casefold().rstrip(".").split())
        if len(plain) > 1 and (first := spellings.setdefault(plain, category)) != category:
            warn(f"{place}: {first!r} and {category!r} are two categories. If they are one, spell them alike.")
            return


def _as_text(values: pa.Array) -> pa.Array:
    """Casts values to text, so that saved categories are JSON and fit a file in which the column has another type."""
    return values.cast(pa.large_string())


def _merged(tallies: list[pa.Table]) -> pa.Table:
    summed = pa.concat_tables(tallies).group_by("value", use_threads=False).aggregate([("count", "sum")])
    return pa.table({"value": summed["value"], "count": summed["count_sum"]})


def _with_one_spelling(tally: pa.Table) -> pa.Table:
    """Merges the counts of a word's Unicode forms, and those of 7 and 7.0 if all values are whole numbers."""
    values = tally["value"].combine_chunks()
    if not pc.any(pc.match_substring_regex(values, r"[^\x00-\x7f]|\.0$")).as_py():
        return tally
    are_whole = pc.all(pc.match_substring_regex(values, r"^-?\d+(\.0)?$")).as_py()
    keyed = tally.append_column("key", _plainly_spelled(values) if are_whole else pc.utf8_normalize(values, "NFD"))
    joined = keyed.group_by("key", use_threads=False).aggregate([("value", "min"), ("count", "sum")])
    return pa.table({"value": joined["value_min"], "count": joined["count_sum"]})


def _plainly_spelled(texts: pa.Array) -> pa.Array:
    """Gives one spelling to a word in any Unicode form, a whole number of any type, a boolean or a time in any unit."""
    if (times := times_in(texts)) is not None:
        return _as_text(ticks_of(times, "us", rounds_down=True))
    floats = pc.if_else(pc.match_substring_regex(texts, r"^-?\d(\.\d+)?e\+\d\d?$"), texts, None).cast(pa.float64())
    exact = pc.if_else(pc.and_(pc.less(pc.abs(floats), 2.0**53), pc.equal(pc.floor(floats), floats)), floats, None)
    texts = pc.coalesce(_as_text(exact.cast(pa.int64())), pc.replace_substring_regex(texts, r"^(-?\d+)\.0*$", r"\1"))
    is_boolean = pc.match_substring_regex(texts, "^(True|TRUE|False|FALSE)$")
    return pc.if_else(is_boolean, pc.utf8_lower(texts), pc.utf8_normalize(texts, "NFD"))


class CategoryIds(ColumnTransform):
    """Gives each value the id of the category that is spelled as it is, or else of the one that means the same."""

    fills_nulls = True

    def __init__(self, categories: Sequence[str]) -> None:
        self._exact, self.id_count = _Texts(pa.array(categories, pa.large_string())), FIRST_ID + len(categories)

    def convert(self, name: str, values: pa.Array) -> pa.Array:
        ids = pc.add(self.places_of(values), FIRST_ID)
        return pc.if_else(values.is_null(nan_is_null=True), NULL_ID, ids.fill_null(UNKNOWN_ID))

    def places_of(self, values: pa.Array) -> pa.Array:
        """Returns each value's position among the categories, or a null if it is not one of them."""
        texts = _as_text(values)
        places = self._exact.places_of(texts)
        if places.null_count == texts.null_count:
            return places
        is_unmatched = pc.and_(places.is_null(), texts.is_valid())
        others = texts.filter(is_unmatched)
        if self._plain is self._exact and not _may_be_respelled(others):
            return places
        return pc.replace_with_mask(places, is_unmatched, self._plain.places_of(_plainly_spelled(others)))

    @cached_property
    def _plain(self) -> "_Texts":
        known = self._exact.known
        return _Texts(_plainly_spelled(known)) if _may_be_respelled(known) else self._exact


def _may_be_respelled(texts: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, _HAS_OTHER_SPELLINGS)).as_py())


class _Texts:
    """Finds texts among the `known` ones. Unlike `pc.index_in`, it does not hash all of those again to find a few."""

    def __init__(self, known: pa.Array) -> None:
        self.known = known

    def places_of(self, texts: pa.Array) -> pa.Array:
        are_few = 0 < _CATEGORIES_A_VALUE * len(texts) < len(self.known)
        if not are_few or self._index is None:
            return pc.index_in(texts, self.known if len(texts) else texts).cast(pa.int64())
        known_hashes, known_places = self._index
        hashes, places = _hashes(texts), np.empty(len(texts), np.int64)
        # In ascending order, the search stays in the processor's cache.
        order = hashes.argsort()
        places[order] = known_places.take(known_hashes.searchsorted(hashes[order]), mode="clip")
        return pc.if_else(pc.equal(self.known.take(places), texts), places, None)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The known texts' hashes in ascending order, and each one's position. It is None if two hashes are equal."""
        hashes = _hashes(self.known)
        places = hashes.argsort()
        hashes = hashes[places]
        return None if (hashes[1:] == hashes[:-1]).any() else (hashes, places)


def _hashes(texts: pa.Array) -> np.ndarray:
    """Hashes each of an array of large strings, as the sum of a hash of each byte with its position."""
    offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset :][: len(texts) + 1]
    data, hashes = np.frombuffer(texts.buffers()[2] or b"", np.uint8), []
    for start in range(0, len(texts), _TEXTS_HASHED_AT_ONCE):
        bounds = offsets[start : start + _TEXTS_HASHED_AT_ONCE + 1]
        within, ends = ragged_places(np.zeros(len(bounds) - 1, np.int64), np.diff(bounds))
        sums = np.append(np.uint64(0), draw(data[bounds[0] : bounds[-1]], within).cumsum())
        hashes.append(np.diff(sums[ends]))
    return np.concatenate(hashes)
