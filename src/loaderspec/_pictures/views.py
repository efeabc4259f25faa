"""Letting Composer's image algorithms add their transform beneath an operation."""

import copy
from collections.abc import Callable
from typing import Any

from torchvision.datasets import VisionDataset
from torchvision.transforms import Compose

from loaderspec.specs._contract import Dataset, OwnDataset, Reader, Selection, View, fingerprint_of


def editable(view: View) -> View:
    """Returns `view`, made into a VisionDataset if all its rows come from such datasets with one transform."""
    leaves = _leaves(view)
    are_editable = all(isinstance(leaf, VisionDataset) and hasattr(leaf, "transform") for leaf in leaves)
    return _VisionView(view) if are_editable and len({id(leaf.transform) for leaf in leaves}) == 1 else view


class _VisionView(Selection, VisionDataset):
    """A view whose `transform` can be set. That edits copies of its sources, which a validation set may share."""

    root = None

    def __init__(self, view: View) -> None:
        super().__init__([Reader(view, None)])
        self.depth, self._has_own_transform = view.depth, False

    @property
    def transform(self) -> Callable[..., Any] | None:
        # Composer never assigns to a Compose but edits it in place, so it must be handed one of this view's own.
        if isinstance(shared := _leaves(self)[0].transform, Compose) and not self._has_own_transform:
            self.transform = Compose(list(shared.transforms))
        return _leaves(self)[0].transform

    @transform.setter
    def transform(self, transform: Callable[..., Any] | None) -> None:
        self.sources, self._has_own_transform = _with_transform(self, transform).sources, True

    def fingerprint(self) -> dict[str, Any]:
        return fingerprint_of(self.sources[0].dataset)


def _leaves(dataset: Dataset) -> list[Any]:
    if isinstance(dataset, View):
        return [leaf for source in dataset.sources for leaf in _leaves(source.dataset)]
    return [dataset.dataset if isinstance(dataset, OwnDataset) else dataset]


def _with_transform(dataset: Any, transform: Callable[..., Any] | None) -> Any:
    clone = copy.copy(dataset)
    if isinstance(clone, View):
        clone.sources = [Reader(_with_transform(each.dataset, transform), each.collate_fn) for each in clone.sources]
    elif isinstance(clone, OwnDataset):
        clone.dataset = _with_transform(clone.dataset, transform)
    else:
        clone.transform = transform
    return clone
