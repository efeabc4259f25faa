"""Telling folders of classes from folders of splits, of folds and of masks."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from loaderspec._errors import DataError, NoHeldOutSplitError, listing
from loaderspec._labels import distinct_labels, refuse_like_labels
from loaderspec._storage import HELD_OUT_NAMES, TRAINING_NAMES, Folder, refuse_mixed_splits
from loaderspec.datasets._picture_folders.index import PictureFolder, is_stray

_MASK_WORD = re.compile(r"(mask|seg|segmap|segmentation|annotation|label|labelmap|trimap)s?")
_IMAGE_WORD = re.compile(r"(image|img|jpegimage|photo)s?")
_SPLIT_WORD = re.compile(rf"({'|'.join((*TRAINING_NAMES, *HELD_OUT_NAMES))}|eval|holdout)(set|data)?")
_PART_WORD = re.compile(r"fold|split|part|batch|shard|chunk")
_CONFIRM = "or if these are the classes, list them in label_names"


def _has_word(name: str, word: re.Pattern[str]) -> bool:
    return any(word.fullmatch(each.lower()) for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


@lru_cache(maxsize=1024)
def is_named_as_mask(name: str) -> bool:
    return _has_word(name, _MASK_WORD)


def _splits(root: Folder, train: bool) -> list[Folder]:
    folders = {folder.name.lower(): folder for folder in (root.folders() if root.exists() else ())}
    return [folders[name] for name in (TRAINING_NAMES if train else HELD_OUT_NAMES) if name in folders]


def _has_classes(folder: Folder) -> bool:
    """Returns whether a folder has folders in it, which tells a split from a class that is called "train"."""
    return any(not is_stray(inner.name) for inner in folder.folders())


def folder_to_read(
    root: Folder, train: bool, labelled: bool, exclude: Sequence[str], classes: Collection[str]
) -> Folder:
    """Returns the split that `train` asks for, or `root` if that holds the classes. The user gave `classes`."""
    wanted, others = _splits(root, train), _splits(root, not train)
    if wanted and others and not labelled:
        return wanted[0]
    splits = list(filter(_has_classes, [*wanted, *others]))
    # A split may also hold a class of its own name.
    if all(split.name in classes and not split.folder(split.name).exists() for split in splits):
        return root
    if not wanted:
        error, name = (DataError, "train") if train else (NoHeldOutSplitError, "val")
        raise error(f"{root} has no {name} folder. Check the path and the train option.")
    if labelled and not _has_classes(wanted[0]):
        raise DataError(
            f"{wanted[0]} has no class folders. Lay its images out as {wanted[0]}/<class>/<image>.jpg, or give the "
            "path of a split that has them."
        )
    if labelled and len(wanted) == 1 and not others:
        beside = [name for name in PictureFolder(root, exclude).class_names() if not _has_word(name, _SPLIT_WORD)]
        if beside:
            raise DataError(
                f"{wanted[0]} may be a split, or a class beside {listing(beside, 3)}. Give its own path to read it "
                f"alone; {_CONFIRM}."
            )
    return wanted[0]


def training_classes(folder: Folder, exclude: Sequence[str]) -> list[str] | None:
    """Returns the classes of the training folder beside a held-out one, or None if there is no such pair."""
    beside: list[Folder] = []
    if folder.name.lower() in HELD_OUT_NAMES:
        # The folder above may be closed to this user.
        with suppress(DataError):
            beside = list(filter(_has_classes, _splits(folder.parent, train=True)))
    if not beside:
        return None
    classes = distinct_labels(PictureFolder(beside[0], exclude).class_names())
    if strange := distinct_labels([*classes, *PictureFolder(folder, exclude).class_names()])[len(classes) :]:
        raise DataError(
            f"{folder} has classes that {beside[0]} lacks ({listing(strange, 3)}), so they have no label in training. "
            "Lay both out as <class>/<image>.jpg, leave those out with exclude, or list all classes in label_names."
        )
    return classes


def refuse_pictures_without_class(folder: Folder, facts: dict[str, Any], first_path: str) -> None:
    """Refuses pictures outside the class folders, and masks within them. `facts` are the folder's index's."""
    if facts["tops"] == [""]:
        raise DataError(
            f"{folder} has no images in class folders. Lay them out as {folder}/<class>/<image>.jpg; or to read them "
            "without labels, set labelled=False."
        )
    if "" in facts["tops"]:
        raise DataError(
            f"{folder} itself holds pictures, such as {first_path}, which are in no class's folder. Move them into "
            f"one, or leave them out, as with exclude=[{first_path!r}]."
        )
    for mask in facts["masks"]:
        ending = re.sub(r".*(?=[-_.](mask|seg))|[\d_]*\.\w+$", "", mask, flags=re.IGNORECASE)
        raise DataError(
            f"{folder.file(mask)} is named as the mask of a picture beside it, and would be trained on as one more "
            f"picture. List both in a table for images.spec, or leave the masks out with exclude=['*{ending}*']."
        )


def refuse_doubtful_classes(folder: Folder, facts: dict[str, Any]) -> None:
    """Refuses the folders of an index if they may well be something other than classes."""
    tops, paths = facts["tops"], [path.split("/") for path in facts["filled"]]
    refuse_like_labels({name: str(folder.folder(name)) for name in tops})
    inner = sorted({path[1] for path in paths if len(path) > 1})
    refuse_mixed_splits(folder, tops, f"Name one split's folder; {_CONFIRM}", needs_training_name=True)
    refuse_mixed_splits(folder, inner, f"Lay them out as <split>/<class>/; {_CONFIRM}", needs_training_name=True)
    for names in tops, inner:
        masks = list(filter(is_named_as_mask, names))
        if masks and any(_has_word(name, _IMAGE_WORD) and name not in masks for name in names):
            pattern = masks[0] if names is tops else f"*/{masks[0]}"
            raise DataError(
                f"{folder} holds images and, in {pattern}, their masks, which would be trained on as pictures of a "
                f"class. Read both with images.spec, or leave those out with exclude=[{pattern!r}]; {_CONFIRM}."
            )
    are_parts = all(_has_word(name, _SPLIT_WORD) or _has_word(name, _PART_WORD) for name in tops)
    deeper = sorted("/".join(path) for path in paths if len(path) > 1)
    if (len(tops) == 1 and len(deeper) > 1) or (are_parts and len(inner) > 1):
        raise DataError(
            f"{folder} would have only the {'class' if len(tops) == 1 else 'classes'} {listing(tops, 3)}, but its "
            f"pictures lie in {listing(deeper, 3)}. Name the folder that directly holds the classes; {_CONFIRM}."
        )
