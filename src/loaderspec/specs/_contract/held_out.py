"""Reading evaluation data as the training data is read, and refusing any that has been trained on or learned from."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import product, starmap
from typing import Any

import numpy as np

from loaderspec._errors import DataError, warn
from loaderspec.specs._contract.adapting import reader_of
from loaderspec.specs._contract.borrowing import borrowed_generators
from loaderspec.specs._contract.dataset import Dataset
from loaderspec.specs._contract.fingerprint import as_saved, digest
from loaderspec.specs._contract.origins import Origin, origins_of
from loaderspec.specs._contract.remaking import with_learned, without_augmentation
from loaderspec.specs._contract.traits import numbered_otherwise, traits_of
from loaderspec.specs._order import Rows, draw

_TRAINING_LABEL = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_ON_PURPOSE = "To score training rows on purpose, label that evaluation `train`."
_KEYS_TRIED = 12
# The fact of a fingerprint that stands for each thing that a dataset learns.
_FACTS = {"categories": "categories", "statistics": "statistics", "src_vocab": "vocabularies"}


def as_evaluated(dataset: Any, training: Any | None, label: str) -> Any:
    """Returns `dataset` unaugmented and with what `training` has learned, or refuses it if that cannot be done."""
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
    sources = _built_in_sources(dataset)
    has_numbers = "label_names" in trained.learned and trained.learned["label_names"] is None
    if has_numbers and any("label_names" in source.learned_by_itself() for source in sources):
        raise DataError(
            f"The {label} data's labels are names, but the training data's are numbers. Give it label_names, in the "
            "order of those numbers."
        )
    if any(source.is_augmented for source in sources):
        raise DataError(f"The {label} data is cropped or flipped at random. Make its source with augment=False.")
    return dataset


def _built_in_sources(dataset: Any) -> list[Dataset]:
    return [origin.dataset for origin in origins_of(dataset) if isinstance(origin.dataset, Dataset)]


def _check_own_classes(dataset: Any, training: Any | None, label: str) -> None:
    """Refuses other class numbers. torchvision's ImageFolder shifts them if a folder lacks a class."""
    trained = _class_numbers(training)
    for name, number in _class_numbers(dataset).items():
        if trained.get(name, number) != number:
            raise DataError(
                f"Class {name!r} is number {number} in the {label} data and {trained[name]} in the training data. "
                "Give both the same class_to_idx, or read both with imagefolder.spec."
            )


def _class_numbers(dataset: Any) -> dict[Any, Any]:
    """Returns the `class_to_idx` beneath the wrappers, or nothing if there are several or labels are mapped."""
    origin, *others = origins_of(dataset)
    if others or getattr(origin.dataset, "target_transform", None) is not None:
        return {}
    numbers = getattr(origin.dataset, "class_to_idx", None)
    is_mapped = any(hasattr(wrapper, "function") for wrapper in origin.wrappers)
    return numbers if isinstance(numbers, dict) and not is_mapped else {}


def check_learned_as_saved(dataset: Any, saved: Mapping[str, Any], label: str) -> None:
    """Refuses a dataset that has learned other vocabularies or statistics than the `saved` fingerprint has."""
    for source in _built_in_sources(dataset):
        for name in filter(source.learned_by_itself().__contains__, _FACTS):
            trained = list(facts_named(_FACTS[name], saved))
            if trained and as_saved(source.fingerprint()[_FACTS[name]]) not in trained:
                raise DataError(
                    f"The {label} data has learned its own {name}, which are not the checkpoint's, so the model would "
                    "misread it. Give the Trainer the training data too, or give this spec **train.dataset.learned."
                )


def facts_named(name: str, fingerprint: Mapping[str, Any]) -> Iterator[Any]:
    """Yields the values of one fact in a fingerprint and in those of its sources."""
    for key, value in fingerprint.items():
        if key == name:
            yield value
        elif key.startswith("source "):
            yield from facts_named(name, value)


def check_held_out(dataset: Any, training: Any | None, label: str) -> None:
    """Refuses data that is meant to be held out, but has been trained on or learned from."""
    if training is None or _TRAINING_LABEL.search(label):
        return
    for scored, trained in product(origins_of(dataset), origins_of(training)):
        if not _is_same_source(scored, trained):
            _check_files(scored, trained, label)
        elif scored.indices is None and trained.indices is None and not _is_folder(scored):
            _check_ranges(scored.facts, trained.facts, label)
        else:
            _check_rows(scored, trained, label)
            _check_lesson(scored, trained, label)
        _check_draws(scored, trained, label)


def has_same_source(first: Any, second: Any) -> bool:
    return any(starmap(_is_same_source, product(origins_of(first), origins_of(second))))


def _is_folder(origin: Origin) -> bool:
    return isinstance(origin.dataset, Dataset) and origin.dataset.is_folder_of_classes


def _is_same_source(first: Origin, second: Origin) -> bool:
    if first.dataset is second.dataset:
        return True
    if _is_folder(first) and _is_folder(second) and not (first.parts or second.parts):
        return os.path.realpath(first.dataset.root) == os.path.realpath(second.dataset.root)
    ours, theirs = first.facts, second.facts
    if "content" in ours:
        return ours["content"] == theirs.get("content")
    if ours != theirs or type(first.dataset) is not type(second.dataset):
        return False
    # Of a user's dataset only the class and the length are known. That is enough if both sides split it.
    return len(ours) > 1 or bool(first.parts and second.parts and _place(first) == _place(second))


def _place(origin: Origin) -> str | None:
    return reader_of(origin.dataset).dataset.locate(0)


def _stored(dataset: Any, rows: np.ndarray) -> np.ndarray:
    return dataset.stored_rows(rows) if isinstance(dataset, Dataset) else rows


def _starts_at_first_row(dataset: Any) -> bool:
    """Whether no option, such as `data_subset`, has left out any row before its last."""
    return bool(_stored(dataset, np.array([len(dataset) - 1]))[0] == len(dataset) - 1)


def _is_cut_into_other_rows(first: Any, second: Any) -> bool:
    """Whether the same files give other rows, as a corpus does in windows of another length."""
    return len(first) != len(second) and _starts_at_first_row(first) and _starts_at_first_row(second)


def _check_ranges(scored: dict[str, Any], trained: dict[str, Any], label: str) -> None:
    """Compares two fingerprints' `data_subset`, since a corpus may have too many rows to list."""
    ours, theirs = scored.get("data_subset"), trained.get("data_subset")
    # Whoever names the very same rows for both has said what they want.
    if not ours or not theirs or ours == theirs or scored.get("max_seq_len") != trained.get("max_seq_len"):
        return
    shared = sum(max(0, min(one[1], other[1]) - max(one[0], other[0])) for one, other in product(ours, theirs))
    if not shared or scored.get("subset_by_class") != trained.get("subset_by_class"):
        return
    problem = f"Some rows of the {label} data are trained on: its data_subset overlaps the training data's"
    remedy = f"Give them ranges that do not, such as 0-0.95 and 0.95-1. {_ON_PURPOSE}"
    # As with a Subset, a sample of the training data may be meant.
    if shared < min(sum(stop - start for start, stop in ranges) for ranges in (ours, theirs)):
        raise DataError(f"{problem}. {remedy}")
    warn(f"{problem}. {remedy}")


def _check_rows(scored: Origin, trained: Origin, label: str) -> None:
    if scored.parts and _is_cut_into_other_rows(scored.dataset, trained.dataset):
        raise DataError(
            f"The {label} data is part of a split, but the training data makes other rows of the same files "
            f"({len(trained.dataset)} for {len(scored.dataset)}), so they overlap. Split the same spec for both."
        )
    if not scored.parts and scored.facts.get("max_seq_len") != trained.facts.get("max_seq_len"):
        return
    ours, theirs = (_stored(each.dataset, each.rows()) for each in (scored, trained))
    if not (shared := np.count_nonzero(theirs.take(theirs.searchsorted(ours), mode="clip") == ours)):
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
    elif shared < min(len(ours), len(theirs)):
        raise DataError(f"{problem}: the two subsets overlap. Take both from one split. {_ON_PURPOSE}")
    elif shared < len(ours):
        warn(f"{problem}, since it takes in the training data's rows. {_ON_PURPOSE}")


def _check_files(scored: Origin, trained: Origin, label: str) -> None:
    if isinstance(scored.dataset, Dataset) and isinstance(trained.dataset, Dataset) and not trained.parts:
        ours, theirs = ({*map(str, each.dataset.stored_files())} for each in (scored, trained))
        if ours and ours < theirs:
            raise DataError(
                f"{min(ours)} is the {label} data, and also one of the training data's files. Move it, or name the "
                f"training files with a glob or a list. {_ON_PURPOSE}"
            )


def _check_lesson(scored: Origin, trained: Origin, label: str) -> None:
    lesson = trained.dataset.lesson if isinstance(trained.dataset, Dataset) else None
    if lesson is None and trained.indices is not None and isinstance(trained.dataset, Dataset):
        leaking = {"categories", "statistics", "src_vocab", "tgt_vocab"} & {*trained.dataset.learned_by_itself()}
        if leaking and not trained.parts and len(np.setdiff1d(scored.rows(), trained.rows())):
            warn(f"The {min(leaking)} were learned from all rows, the {label} data's too. Hold it out with split.spec.")
    if lesson is None or lesson.is_chosen:
        return
    if np.isin(np.setdiff1d(scored.rows(), trained.rows()), lesson.indices).any():
        raise DataError(
            f"The training data's vocabularies or statistics were learned from rows of the {label} data, since a split "
            "takes its largest side for training. Give the split learn_from, with the part that is trained on."
        )


def _check_draws(scored: Origin, trained: Origin, label: str) -> None:
    """Objects to held-out data that shares random code with the training data, and so its augmentation."""
    is_own_source = scored.dataset is trained.dataset
    transform = getattr(scored.dataset, "transform", None) if isinstance(scored.dataset, Dataset) else None
    shares_transform = transform is not None and transform is getattr(trained.dataset, "transform", None)
    if not (scored.parts if is_own_source else shares_transform):
        return
    source = reader_of(scored.dataset).dataset
    if not source.runs_user_code or not _varies(source, scored.rows()[:1]):
        return
    if shares_transform:
        raise DataError(
            f"The {label} data has the training data's transform, which is random. Give it a transform that draws "
            "nothing; for a part, split a second spec of the same files."
        )
    warn(
        f"The {label} data comes from the dataset that is trained on, whose rows are random. If that is "
        "augmentation, split a second dataset for it that has none."
    )


def _varies(dataset: Dataset, row: np.ndarray) -> bool:
    with borrowed_generators():
        samples = dataset.samples(Rows(row.repeat(_KEYS_TRIED), draw(0, np.arange(_KEYS_TRIED))))
        return len(set(map(digest, samples))) > 1
