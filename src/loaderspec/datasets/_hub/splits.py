"""Choosing a split: of a dataset that has several, or among the files of a folder."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from loaderspec._errors import DataError, NoHeldOutSplitError, listing, suggest
from loaderspec._labels import NO_LABEL
from loaderspec._storage import TRAINING_NAMES, VALIDATION_NAMES, named_for_split, own_words, refuse_mixed_splits
from loaderspec.datasets._hub.fields import judged_places
from loaderspec.datasets._hub.labels import is_null, label_column

# The names of each kind of split. Held-out kinds stand in the order in which they are taken for evaluation.
_KINDS = {
    "train": TRAINING_NAMES,
    "validation": VALIDATION_NAMES,
    "evaluation": ("eval", "evaluation", "holdout", "heldout"),
    "test": ("test", "testing"),
}
# This matches the Hub's own shards, whose names begin with their split's, whatever that is called.
_HUB_SHARD = re.compile(r"(.*/)?(?!data-|part-)\w+-\d{5}-of-\d{5}.*")
_STREAMED_ROWS_JUDGED = 64

# Opens the split that has these names, or the files that have them.
Load = Callable[[list[str]], Any]


class Wanted(NamedTuple):
    """The spec's `split`, `train` and `labelled`."""

    split: str | None
    train: bool = True
    labelled: bool = True


def split_of(data: Any, wanted: Wanted) -> Any:
    """Returns the wanted split of a `DatasetDict`. Any other dataset is returned as it is."""
    if not isinstance(data, dict):
        if wanted.split is not None:
            raise DataError(f"This dataset has no splits, so split={wanted.split!r} cannot apply. Leave it out.")
        return data
    if wanted.split is not None:
        if wanted.split not in data:
            raise DataError(f"The dataset has no split {wanted.split!r}. {suggest(wanted.split, data)}")
        return data[wanted.split]
    if not wanted.train and "validation" in data:
        return data["validation"]
    if not wanted.train and any((kinds := _kinds_of(data)).values()):
        return _held_out("The dataset", kinds, partial(_one_of, data), wanted.labelled)
    return _one_of(data, list(data))


def _one_of(data: Mapping[str, Any], names: list[str]) -> Any:
    if len(names) > 1 and "train" not in names:
        raise DataError(f"The dataset has the splits {listing(names)}. Set split.")
    return data["train" if "train" in names else names[0]]


def split_among_files(place: object, names: list[str], wanted: Wanted, load: Load) -> Any | None:
    """Loads the wanted split of the folder that has these files. Returns None if all are to be read."""
    kinds = _kinds_of(names)
    training, unnamed = (_of_kind(kinds, kind) for kind in ("train", None))
    if wanted.split not in (None, "train"):
        chosen = named_for_split(names, wanted.split) or _of_kind(kinds, wanted.split)
        chosen = chosen or _of_kind(kinds, "evaluation") * (wanted.split == "test")
    elif wanted.split is None and not wanted.train:
        return _held_out(place, kinds, load, wanted.labelled) if training or not unnamed else None
    elif wanted.split is None and (not training or len(training) + len(unnamed) == len(names)):
        return None
    elif training:
        if strays := [name for name in unnamed if not _HUB_SHARD.fullmatch(name)]:
            raise DataError(
                f"{place} holds {listing(strays, 3)} beside {listing(training, 3)}, and its name does not say which "
                "split it is of. Name the files to read, with a list or a glob."
            )
        chosen = training
    else:
        refuse_mixed_splits(place, names, "Name the files of one split")
        chosen = names if unnamed else []
    if not chosen:
        raise DataError(f"{place} has no file named for the split {wanted.split!r}. Name the files to read.")
    return load(chosen)


def _kinds_of(names: Iterable[str]) -> dict[str, str | None]:
    """Returns the kind of split that each name says. Words that all names share count only if no others do."""

    def kind(words: Iterable[str]) -> str | None:
        stems = {re.sub(r"(set|data)$", "", word) for word in words}
        found = [name for name, spellings in _KINDS.items() if stems.intersection(spellings)]
        return None if not found or ("train" in found and len(found) > 1) else found[-1]

    kinds = {name: kind(words) for name, words in own_words(names).items()}
    if any(kinds.values()):
        return kinds
    # Adding an empty name, which shares no word with the others, makes their common words count.
    return {name: kind(words) for name, words in own_words([*kinds, ""]).items() if name}


def _of_kind(kinds: Mapping[str, str | None], kind: str | None) -> list[str]:
    return [name for name in kinds if kinds[name] == kind]


def _held_out(place: object, kinds: Mapping[str, str | None], load: Load, needs_labels: bool) -> Any:
    training = _of_kind(kinds, "train")
    for kind in "validation", "evaluation", "test":
        if names := _of_kind(kinds, kind):
            data = load(names)
            if kind == "validation" or not (needs_labels and training) or _has_labels(data, partial(load, training)):
                return data
    if not needs_labels:
        return load(training)
    raise NoHeldOutSplitError(
        f"{place} has no validation split, and no test split with labels: it has {listing(kinds, 5)}. Hold out a part "
        "with split.spec, or to read its training rows on purpose, set split='train'."
    )


def _has_labels(test: Any, load_training: Callable[[], Any]) -> bool:
    """Returns whether a test set has labels. Publishers withhold them by leaving the column out, or with -1."""
    plain = test.with_format(None)
    if hasattr(plain, "select"):
        rows = plain.with_format("arrow")[judged_places(plain) if len(plain) else []].to_pylist()
    else:
        rows = list(plain.take(_STREAMED_ROWS_JUDGED))
    if not rows:
        return False
    if (column := label_column(rows[0])) is None:
        return set(load_training().column_names or ()) <= rows[0].keys()
    return not all(is_null(row[column]) or row[column] in (NO_LABEL, str(NO_LABEL), "") for row in rows)
