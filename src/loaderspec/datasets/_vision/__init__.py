"""What the image datasets share: their base, augmentation, and the index of a folder."""

from loaderspec.datasets._vision.augment import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    CropAndFlip,
    Normalize,
    ResizeAndCrop,
    quickly_resized_crops,
)
from loaderspec.datasets._vision.dataset import ArrayImages, Images, MemoryImages, Treatment, channels_first
from loaderspec.datasets._vision.decoding import check_pixel_range, decode, decode_rgbx, upright_rgb
from loaderspec.datasets._vision.index import class_names, index_images
from loaderspec.datasets._vision.views import editable

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "ArrayImages",
    "CropAndFlip",
    "Images",
    "MemoryImages",
    "Normalize",
    "ResizeAndCrop",
    "Treatment",
    "channels_first",
    "check_pixel_range",
    "class_names",
    "decode",
    "decode_rgbx",
    "editable",
    "index_images",
    "quickly_resized_crops",
    "upright_rgb",
]
