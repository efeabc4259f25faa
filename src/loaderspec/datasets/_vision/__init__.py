"""What the image datasets share: their base, decoding, augmentation, and the index and layout of a folder."""

from loaderspec.datasets._vision.augment import CropAndFlip, ResizeAndCrop, quickly_resized_crops
from loaderspec.datasets._vision.dataset import ArrayImages, Images, MemoryImages, Treatment, classes_to_cut
from loaderspec.datasets._vision.decoding import Decoding
from loaderspec.datasets._vision.index import PictureFolder, index_images
from loaderspec.datasets._vision.layout import (
    folder_to_read,
    is_named_as_mask,
    refuse_doubtful_classes,
    refuse_pictures_without_class,
    training_classes,
)
from loaderspec.datasets._vision.normalizing import IMAGENET_MEAN, IMAGENET_STD, PixelNormalizer
from loaderspec.datasets._vision.transforming import Transform, as_pixels, channels_first, stacked, transformed
from loaderspec.datasets._vision.views import editable
