"""Telling training data from held-out data by the names of files and folders."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_

from loaderspec._errors import DataError, listing

# What files and folders of each split are called, in the order in which they are looked for.
TRAINING_NAMES = ("train", "training")
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing", "dev")
VALIDATION_NAMES = tuple(name for name in HELD_OUT_NAMES if not name.startswith("test"))
_HELD_OUT_WORD = re.compile(rf"({'|'.join(HELD_OUT_NAMES)}|eval|evaluation|holdout|heldout)(set|data)?|newstest")
_TRAINING_WORD = re.compile(rf"({'|'.join(TRAINING_NAMES)})(set|data)?")
_FILLERS = ("set", "data", "split", "part", "shard", "of", "gz", "zst", "bz", "xz")


def _words(name: str) -> Counter[str]:
    return Counter(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+", name))


def own_words(names: Iterable[str]) -> dict[str, Counter[str]]:
    """Returns each name's words and numbers, without those that all share, such as a corpus's name."""
    words = {name: _words(name) for name in names}
    shared = reduce(and_, words.values()) if words else Counter()
    return {name: found - shared for name, found in words.items()}


def named_for_split(names: Sequence[str], split: str) -> list[str]:
    """Returns the names that contain `split`. If none does, "val", "dev" and the like stand for one another."""
    own = own_words(names)
    has_splits = any(word in (*TRAINING_NAMES, *HELD_OUT_NAMES) for words in own.values() for word in words)
    words = own if has_splits else {name: _words(name) for name in names}
    spellings = [split, *(VALIDATION_NAMES if split in VALIDATION_NAMES else ())]
    found = ([name for name in names if _words(spelling) <= words[name]] for spelling in spellings)
    return next(filter(None, found), [])


def refuse_mixed_splits(place: object, names: Iterable[str], remedy: str, needs_training_name: bool = False) -> None:
    """Refuses to read `names`, which lie below `place`, as one dataset, if only some are named as held out.

    Beside a training name, any name with a word such as "val" is held out. Beside other names it must say nothing else,
    so that a book called "A Test of Nerve" is just a book.
    """
    words = own_words(names)
    held_out = [name for name, found in words.items() if any(map(_HELD_OUT_WORD.fullmatch, found))]
    others = sorted(words.keys() - held_out)
    if training := [name for name in others if any(map(_TRAINING_WORD.fullmatch, words[name]))]:
        others = training
    else:
        held_out = [name for name in held_out if not needs_training_name and _is_only_held_out(name, words[name])]
    if held_out and others:
        raise DataError(
            f"{place} holds several splits: {listing(sorted(held_out), 3)} beside {listing(others, 3)}. Read as one "
            f"dataset, the held-out rows would be trained on. {remedy}."
        )


def _is_only_held_out(name: str, own: Counter[str]) -> bool:
    """Whether the file, or a folder on the way to it, is told from the others by a held-out word and numbers alone."""
    for part in name.split("/"):
        telling = [word for word in _words(part) & own if word not in _FILLERS and not word.isdigit()]
        if telling and all(map(_HELD_OUT_WORD.fullmatch, telling)):
            return True
    return False
