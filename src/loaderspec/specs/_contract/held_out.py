"""Keeping evaluation honest: on rows that were not trained on, not augmented, and read as the training rows are."""

import os
import re
from typing import Any

import numpy as np
from torch.utils.data import Subset

from loaderspec._errors import DataError, warn
from loaderspec.specs._contract.adapting import reader_of
from loaderspec.specs._contract.dataset import BatchDataset
from loaderspec.specs._contract.fingerprint import as_saved, digest, fingerprint_of, without_options
from loaderspec.specs._contract.origins import Origin, origins_of
from loaderspec.specs._contract.remaking import with_learned, without_augmentation
from loaderspec.specs._contract.seeding import borrowed_generators
from loaderspec.specs._contract.traits import numbered_otherwise, traits_of
from loaderspec.specs._order import Rows, draw

_TRAINING_LABEL = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_ON_PURPOSE = "To score training rows on purpose, label that evaluation `train`."
_KEYS_TRIED = 12


def as_evaluated(dataset: Any, training: Any | None, label: str) -> Any:
    """`dataset` without augmentation, and with the training data's classes, vocabularies and statistics.

    What cannot be made so is refused. `training` is the training dataset, if there is one.
    """
    trained = traits_of(training)
    try:
        dataset = with_learned(without_augmentation(dataset), trained.learned)
    except DataError as error:
        raise DataError(f"The {label} data cannot be read as the training data is: {error}") from error
    for name in numbered_otherwise(trained, traits_of(dataset)):
        raise DataError(
            f"The {label} data differs from the training data in {name}, so the model would misread it. Give both "
            f"the same {name}."
        )
    _check_own_classes(dataset, training, label)
    if "label_names" in trained.learned and trained.learned["label_names"] is None and _sorts_its_classes(dataset):
        raise DataError(
            f"The {label} data's labels are names, but the training data's are numbers. Give it label_names, in the "
            "order of those numbers."
        )
    if any(isinstance(each.dataset, BatchDataset) and each.dataset.is_augmented for each in origins_of(dataset)):
        raise DataError(f"The {label} data is cropped or flipped at random. Make its source with augment=False.")
    return dataset


def _sorts_its_classes(dataset: Any) -> bool:
    """Whether it has classes with names, whose order the user has not given."""
    sources = (each.dataset for each in origins_of(dataset) if isinstance(each.dataset, BatchDataset))
    return any(
        source.remake and source.traits.learned.get("label_names") and not source.remake.keywords.get("label_names")
        for source in sources
    )


def _check_own_classes(dataset: Any, training: Any | None, label: str) -> None:
    """torchvision's ImageFolder numbers the classes that it finds, so a folder that lacks one shifts the rest."""
    trained = _class_numbers(training)
    for name, number in _class_numbers(dataset).items():
        if trained.get(name, number) != number:
            raise DataError(
                f"Class {name!r} is number {number} in the {label} data and {trained[name]} in the training data. "
                "Give both the same class_to_idx, or read both with imagefolder.spec."
            )


def _class_numbers(dataset: Any) -> dict[Any, Any]:
    """Those of the one dataset beneath the wrappers, unless something may change its labels."""
    origin, *others = origins_of(dataset)
    if others or getattr(origin.dataset, "target_transform", None) is not None:
        return {}
    numbers = getattr(origin.dataset, "class_to_idx", None)
    is_mapped = any(hasattr(wrapper, "function") for wrapper in origin.wrappers)
    return numbers if isinstance(numbers, dict) and not is_mapped else {}


def check_held_out(dataset: Any, training: Any | None, label: str) -> None:
    """Refuses data that is meant to be held out, but has been trained on or learned from."""
    if training is None or _TRAINING_LABEL.search(label):
        return
    for scored in filter(_is_meant_as_held_out, origins_of(dataset)):
        for trained in origins_of(training):
            if _is_same_source(scored, trained):
                _check_rows(scored, trained, label)
                _check_lesson(scored, trained, label)
                _check_draws(scored, trained, label)


def has_same_source(first: Any, second: Any) -> bool:
    """Whether two datasets take rows from the same stored data."""
    return any(_is_same_source(one, other) for one in origins_of(first) for other in origins_of(second))


def _is_cut(origin: Origin) -> bool:
    return bool(origin.parts) or any(isinstance(getattr(each, "wrapper", each), Subset) for each in origin.wrappers)


def _is_folder(origin: Origin) -> bool:
    return isinstance(origin.dataset, BatchDataset) and origin.dataset.is_folder_of_classes


def _is_meant_as_held_out(origin: Origin) -> bool:
    """Whoever names one file for both has said what they want. A part, or train=False, promises other rows."""
    return _is_cut(origin) or _is_folder(origin)


def _is_same_source(first: Origin, second: Origin) -> bool:
    if first.dataset is second.dataset:
        return True
    if _is_folder(first) and _is_folder(second) and not (first.parts or second.parts):
        return os.path.realpath(first.dataset.root) == os.path.realpath(second.dataset.root)
    ours, theirs = (without_options(as_saved(fingerprint_of(each.dataset))) for each in (first, second))
    if "content" in ours:
        return ours["content"] == theirs.get("content")
    if ours != theirs or type(first.dataset) is not type(second.dataset):
        return False
    # Of a user's dataset only the class and the length are known. That is enough if both sides split it.
    return len(ours) > 1 or bool(first.parts and second.parts and _place(first) == _place(second))


def _place(origin: Origin) -> str | None:
    return reader_of(origin.dataset).dataset.locate(0)


def _stored(dataset: Any, rows: np.ndarray) -> np.ndarray:
    return dataset.stored_rows(rows) if isinstance(dataset, BatchDataset) else rows


def _is_cut_into_other_rows(first: Any, second: Any) -> bool:
    """Whether the same files give other rows, as a corpus does in windows of another length."""
    keep_all = (_stored(each, np.array([len(each) - 1]))[0] == len(each) - 1 for each in (first, second))
    return len(first) != len(second) and all(keep_all)


def _check_rows(scored: Origin, trained: Origin, label: str) -> None:
    if scored.parts and _is_cut_into_other_rows(scored.dataset, trained.dataset):
        raise DataError(
            f"The {label} data is part of a split, but the training data makes other rows of the same files "
            f"({len(trained.dataset)} for {len(scored.dataset)}), so they overlap. Split the same spec for both."
        )
    ours, theirs = (_stored(each.dataset, each.rows()) for each in (scored, trained))
    if not (shared := len(np.intersect1d(ours, theirs, assume_unique=True))):
        return
    problem = f"{shared} of the {len(ours)} rows of the {label} data are trained on"
    if scored.parts and any(digest(scored.parts[0].kept) == digest(part.kept) for part in trained.parts):
        warn(f"{problem}: both name the same part of a split. {_ON_PURPOSE}")
    elif scored.parts:
        raise DataError(
            f"{problem}. Train and evaluate on different parts of one split: give both the same spec, fractions, seed, "
            f"stratify and groups, and filter the parts afterwards. {_ON_PURPOSE}"
        )
    elif _is_folder(scored):
        raise DataError(
            f"{problem}: both read {scored.dataset}. Lay the pictures out as train/<class>/ and val/<class>/, or hold "
            f"out a part with split.spec. {_ON_PURPOSE}"
        )
    elif _is_cut(trained) and shared < min(len(ours), len(theirs)):
        raise DataError(f"{problem}: the two subsets overlap. Take both from one random_split. {_ON_PURPOSE}")


def _check_lesson(scored: Origin, trained: Origin, label: str) -> None:
    lesson = trained.dataset.lesson if isinstance(trained.dataset, BatchDataset) else None
    if lesson is None or lesson.is_chosen:
        return
    if np.isin(np.setdiff1d(scored.rows(), trained.rows()), lesson.indices).any():
        raise DataError(
            f"The training data's vocabularies or statistics were learned from rows of the {label} data, since a split "
            "takes its largest side for training. Give the split learn_from, with the part that is trained on."
        )


def _check_draws(scored: Origin, trained: Origin, label: str) -> None:
    """A held-out part shares its source's code with the training part, and so that code's augmentation."""
    source = reader_of(scored.dataset).dataset
    if not scored.parts or not source.runs_user_code or not _varies(source, scored.rows()[:1]):
        return
    transform = getattr(source, "transform", None)
    if transform is not None and source.remake and transform is getattr(trained.dataset, "transform", None):
        raise DataError(
            f"The {label} data has the training data's transform, which is random. Split a second spec of the same "
            "files for it, with a transform that draws nothing."
        )
    if scored.dataset is trained.dataset:
        warn(
            f"The {label} data comes from the dataset that is trained on, whose rows are random. If that is "
            "augmentation, split a second dataset for it that has none."
        )


def _varies(dataset: BatchDataset, row: np.ndarray) -> bool:
    with borrowed_generators():
        samples = dataset.samples(Rows(row.repeat(_KEYS_TRIED), draw(0, np.arange(_KEYS_TRIED))))
        return len(set(map(digest, samples))) > 1
