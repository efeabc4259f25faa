"""Pairs the source files of a parallel corpus with its target files."""

import os
import re
import unicodedata
from collections import Counter
from functools import reduce
from operator import and_

from loaderspec._errors import DataError
from loaderspec._storage import File, Paths, entries_of, find_files, natural, refuse_mixed_splits, with_compression

# Latin words, numbers without their leading zeros, and single letters of other scripts.
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[1-9][0-9]*|0(?![0-9])|[^\W\d_]")
_AS_LISTS = "If they belong together, give path and tgt_path as lists of files, in the same order"


def side_files(path: Paths) -> list[File]:
    return find_files(path, with_compression(".txt"), key=natural)


def parallel_files(path: Paths, tgt_path: Paths) -> tuple[list[File], list[File]]:
    """Returns the source files and the target files in matching order, and refuses sides that do not match."""
    sources, targets = side_files(path), side_files(tgt_path)
    if len(sources) != len(targets):
        raise DataError(f"path names {len(sources)} files and tgt_path {len(targets)}. Give one for each.")
    for source, target in zip(sources, targets):
        if source == target or (not source.is_remote and source.is_same(target)):
            raise DataError(
                f"{source} is named as both sides, so its pairs would be copies. Give its translation as tgt_path, or "
                "a copy of the file if the model is to copy."
            )
    are_listed = _lists_each(path, sources) and _lists_each(tgt_path, targets)
    source_names, target_names = _telling_parts(sources), _telling_parts(targets)
    # Lists may pair any names. But the same names in another order are a slip, unless both directions are wanted.
    are_crossed = sorted(source_names) == sorted(target_names) and set(sources).isdisjoint(targets)
    for source, target, first, second in zip(sources, targets, source_names, target_names):
        if first != second and (are_crossed or not are_listed):
            remedy = "List both sides in the same order" if are_crossed else _AS_LISTS
            raise DataError(f"{source} would be paired with {target}, whose name does not match. {remedy}.")
        if not are_listed:
            place = f"The pair of {source} and {target}"
            refuse_mixed_splits(place, [source.name, target.name], _AS_LISTS, needs_training_name=True)
    return sources, targets


def _lists_each(path: Paths, files: list[File]) -> bool:
    return not isinstance(path, (str, os.PathLike)) and len(entries_of(path)) == len(files)


def _telling_parts(files: list[File]) -> list[list[str]]:
    """Returns the words and numbers in each file's path, less those that all have, such as their language's name."""
    parts = [Counter(map(str.lower, _NAME_PART.findall(unicodedata.normalize("NFC", str(file))))) for file in files]
    shared = reduce(and_, parts)
    return [sorted((own - shared).elements()) for own in parts]
