"""Reading evaluation data as the training data is read, and without augmentation."""

from collections.abc import Iterator, Mapping
from typing import Any

from loaderspec._errors import DataError
from loaderspec.specs._contract.dataset import Dataset
from loaderspec.specs._contract.fingerprint import as_saved
from loaderspec.specs._contract.origins import origins_of
from loaderspec.specs._contract.remaking import with_learned, without_augmentation
from loaderspec.specs._contract.traits import numbered_otherwise, traits_of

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
