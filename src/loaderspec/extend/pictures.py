"""The contract for datasets of pictures. It is a module of its own, since importing torchvision takes seconds."""

from loaderspec._pictures import IMAGENET_MEAN, IMAGENET_STD, PictureFiles, PictureSettings

__all__ = ["IMAGENET_MEAN", "IMAGENET_STD", "PictureFiles", "PictureSettings"]
