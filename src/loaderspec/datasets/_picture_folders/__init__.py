"""The index of a folder of pictures, and what its subfolders are."""

from loaderspec.datasets._picture_folders.index import PictureFolder, index_images
from loaderspec.datasets._picture_folders.layout import (
    folder_to_read,
    is_named_as_mask,
    refuse_doubtful_classes,
    refuse_pictures_without_class,
    training_classes,
)
