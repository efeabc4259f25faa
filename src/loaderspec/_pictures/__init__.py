"""What datasets of pictures stand on: decoding, augmentation, transforms and normalising."""

from loaderspec._pictures.augment import CropAndFlip, ResizeAndCrop, quickly_resized_crops
from loaderspec._pictures.dataset import ArrayImages, Images, MemoryImages, Treatment, classes_to_cut
from loaderspec._pictures.decoding import Decoding
from loaderspec._pictures.files import PictureFiles, PictureSettings
from loaderspec._pictures.normalizing import IMAGENET_MEAN, IMAGENET_STD, PixelNormalizer
from loaderspec._pictures.transforming import Transform, as_pixels, channels_first, stacked, transformed
from loaderspec._pictures.views import editable
