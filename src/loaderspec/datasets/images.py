"""Pictures that a table lists, with their labels or their masks."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch

from loaderspec import extend
from loaderspec.datasets._listed_labels import NO_LABELS, Labelling, labels_in
from loaderspec.extend import DataError, DataloaderSpec, Paths
from loaderspec.extend.pictures import IMAGENET_MEAN, IMAGENET_STD, PictureFiles, PictureSettings

__all__ = ["spec"]

_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm")
# What a mask's name may add to its picture's.
_MASK_ENDING = re.compile(r"[-_.](mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_READING = "encoding", "header", "separator", "quoting"


@extend.compared_on_resume(
    but=("table", "root", "suffix", "labelled", "resize_size", "label_names", "data_subset", *_READING)
)
def spec(
    table: Paths,
    *,
    image_col: str | int,
    root: str | os.PathLike[str] | None = None,
    suffix: str = "",
    label_cols: str | int | Sequence[str | int] | None = None,
    label_separator: str | None = None,
    label_names: Sequence[str] | str | os.PathLike[str] | None = None,
    mask_col: str | int | None = None,
    views: int = 1,
    train: bool = True,
    crop_size: int = 224,
    resize_size: int | None = None,
    augment: bool | None = None,
    quick_resize: bool = False,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    pixel_range: Sequence[float] | None = None,
    alpha: Literal["white", "black", "drop"] | None = None,
    frame: int | None = None,
    data_subset: str | None = None,
    transform: Callable[[Any], Any] | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    separator: str | None = None,
    quoting: bool | None = None,
    labelled: bool = True,
    shuffle: bool = True,
    drop_last: bool | None = None,
) -> DataloaderSpec:
    """Batches of `(images, labels)`, as `imagefolder` gives, whose options for pictures these are too.

    Args:
        table: CSV, TSV, JSON or Parquet with a row for each picture. Or a folder, whose subfolders `image_col` and
            `mask_col` hold pictures and masks of the same names.
        image_col: The column of paths or URLs.
        root, suffix: The folder from which relative paths lead, by default the table's, and what to add to each.
        label_cols: One column gives each picture's class as int64, or for a list of labels, float32 with a 1 for each.
            Several columns of numbers give float32 [B, columns]. With none, every label is -1.
        label_separator: What stands between a picture's several labels in one column, such as "|" or " ".
        label_names: The classes in order, or a JSON file of them. By default names are sorted, and numbers stay so.
        mask_col: A column of masks, which get their picture's crop and flip. They take the labels' place as int64
            [B, crop, crop], or with labels come as `{"labels": ..., "masks": ...}`.
        views: With more than 1, images and masks are lists of so many batches, each cropped by another draw.
        encoding, header, separator, quoting: How a text table is read, as in `tabular.spec`.
        labelled: False, for predicting, reads neither labels nor masks.
    """
    settings = PictureSettings(
        train,
        crop_size,
        resize_size,
        augment,
        quick_resize,
        mean,
        std,
        pixel_range,
        alpha,
        frame,
        data_subset,
        transform,
    )
    label_cols = [label_cols] if isinstance(label_cols, (str, int)) else list(label_cols or ())
    extend.refuse_idle_options(
        "without exactly one of label_cols", label_separator=label_separator and len(label_cols) != 1
    )
    if transform is not None and mask_col is not None:
        raise DataError(
            "A transform could move a picture and not its mask. Leave it out, and change both with mapped.spec."
        )
    label_cols, mask_col = (label_cols, mask_col) if labelled else ([], None)
    of_files = [image_col] if mask_col is None else [image_col, mask_col]
    if isinstance(table, (str, os.PathLike)) and extend.Folder(table).folder(str(image_col)).exists():
        extend.refuse_idle_options("to a folder of pictures", label_cols=label_cols, root=root, suffix=suffix)
        folder, listing, columns = extend.Folder(table).absolute(), None, []
        paths = _paired(folder, list(map(str, of_files)))
    else:
        listing = extend.Listing(table, extend.TextOptions(encoding, None, header, separator, quoting))
        folder = listing.folder if root is None else extend.Folder(root)
        columns = listing.read([*of_files, *label_cols])
        paths, columns = columns[: len(of_files)], columns[len(of_files) :]
    place, labelling = str(listing or folder), NO_LABELS
    if listing is not None and label_cols:
        labelling = labels_in(dict(zip(label_cols, columns)), listing, label_separator, label_names)
    files = [extend.ListedFiles(folder, each, suffix) for each in paths]
    for each in files:
        each.refuse_if_absent(place, "Give root, the folder that the paths lead from, or a suffix such as '.jpg'")
    dataset = _Listed(place, listing, files, labelling, settings, extend.check_count("views", views))
    drop_last = train if drop_last is None else drop_last
    return dataset.as_spec(shuffle=shuffle, drop_last=drop_last, prefetch_fn=dataset.normalize)


def _paired(folder: extend.Folder, subfolders: Sequence[str]) -> list[list[str]]:
    """Returns the paths of a folder's pictures, and of the mask that has each one's name."""
    by_name: list[dict[str, str]] = []
    for inner in map(folder.folder, subfolders):
        by_name.append({})
        for path in ("/".join(file.parts_below(folder) or ()) for file in extend.find_files(str(inner), _SUFFIXES)):
            name = path.removeprefix(f"{subfolders[len(by_name) - 1]}/").rpartition(".")[0]
            name = name if name in by_name[0] or len(by_name) == 1 else _MASK_ENDING.sub("", name)
            if by_name[-1].setdefault(name, path) != path:
                raise DataError(
                    f"{folder} has both {by_name[-1][name]} and {path}. Remove one, or list them in a table."
                )
    for name in sorted(by_name[0].keys() ^ by_name[-1].keys()):
        path = by_name[0].get(name) or by_name[-1][name]
        raise DataError(f"{folder.file(path)} has no partner of the same name. Add that, or list the pairs in a table.")
    return [[paths[name] for name in by_name[0]] for paths in by_name]


class _Listed(PictureFiles):
    """`files` are the pictures, and perhaps their masks. `listing` is the table that names them, if there is one."""

    def __init__(
        self,
        place: str,
        listing: extend.Listing | None,
        files: Sequence[extend.ListedFiles],
        labelling: Labelling,
        settings: PictureSettings,
        views: int,
    ) -> None:
        labels, self.label_names = labelling
        self._listing, self._files, self._views, self._has_labels = listing, files, views, labels is not None
        labels = np.full(len(files[0]), -1) if labels is None else labels
        are_classes = labels.ndim == 1 and labels.dtype.kind == "i"
        classes = len(self.label_names or ()) or (max(2, int(labels.max()) + 1) if are_classes else 1)
        super().__init__(place, labels, classes, settings, groups=labels if are_classes else None)
        self.stored_in = files[0]

    def file(self, stored: int) -> extend.File:
        return self._files[0][stored]

    def labels_of(self, stored: np.ndarray) -> torch.Tensor:
        return super().labels_of(stored).float() if self.labels.ndim > 1 else super().labels_of(stored)

    def read(self, rows: extend.Rows) -> tuple[Any, Any]:
        count = self._views
        if count > 1:
            # A picture's views are read side by side, so that it is decoded once.
            keys = extend.draw(rows.keys[:, None], (1 << 33) + np.arange(count))
            rows = extend.Rows(rows.indices.repeat(count), keys.ravel())
        images, labels = super().read(rows)
        if len(self._files) == 1:
            return self._by_view(images), labels[::count].contiguous()
        each = zip(self.stored_rows(rows.indices).tolist(), rows.keys.tolist())
        masks = np.stack([self.cropped_mask(row, self._files[1][row], key) for row, key in each], dtype=np.int64)
        by_view = self._by_view(torch.from_numpy(masks))
        targets = {"labels": labels[::count].contiguous(), "masks": by_view} if self._has_labels else by_view
        return self._by_view(images), targets

    def _by_view(self, batch: Any) -> Any:
        if self._views > 1 and isinstance(batch, list):
            raise DataError("The transform gives several views, and so does views. Leave one out")
        return batch if self._views == 1 else [batch[view :: self._views].contiguous() for view in range(self._views)]

    def samples(self, rows: extend.Rows) -> Iterable[Any]:
        is_plain = self._views == len(self._files) == 1
        return super().samples(rows) if is_plain else extend.Dataset.samples(self, rows)

    def fetches(self, indices: np.ndarray) -> Iterator[Any]:
        return chain.from_iterable(files.fetches(self.stored_rows(indices)) for files in self._files)

    @property
    def traits(self) -> extend.Traits:
        traits = super().traits
        return replace(
            traits,
            learned={"label_names": self.label_names} if self._has_labels else {},
            model_options=lambda: {**(traits.model_options or dict)(), "task": self._task()},
            values_of=self._values_of,
        )

    def _task(self) -> str:
        if len(self._files) > 1 or not self._has_labels:
            return "masks" if len(self._files) > 1 else "unlabelled"
        if self.labels.ndim == 1:
            return "classes" if self.labels.dtype.kind == "i" else "regression"
        if self.labels.min() == -1 and np.isin(self.labels, (-1, 0, 1)).all():
            return "doubtful"
        return "multilabel" if self.labels.min() >= 0 and self.labels.max() <= 1 else "regression"

    def _values_of(self, name: str) -> np.ndarray | None:
        """Returns the labels, or any column of the table, such as a patient to group by."""
        if self._listing is None or self._listing.first_of([name]) is None:
            return super()._values_of(name)
        return self._listing.read([name])[0].to_numpy(zero_copy_only=False)[self.stored_rows(np.arange(len(self)))]

    def stored_files(self) -> Sequence[extend.File]:
        return () if self._listing is None else self._listing.files

    def content(self) -> str:
        return extend.digest([extend.fingerprint_files(self.stored_files()), self._files[0].fingerprint()])
