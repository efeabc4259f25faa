"""The image classifiers of Composer 0.3, from torchvision where it has them. All take batches of `(images, labels)`."""

from collections.abc import Sequence

import torch
import torchvision
from composer.models import ComposerModel, Initializer
from torch import nn

from loaderspec.models._classifying import PictureClassifier, Task

__all__ = ["efficientnetb0", "mnist_classifier", "resnet18", "resnet50", "resnet56_cifar10", "resnet101"]


def _classifier(module: nn.Module, num_classes: int, task: Task, initializers: Sequence[str]) -> ComposerModel:
    for name in initializers:
        module.apply(Initializer(name).get_initializer())
    return PictureClassifier(module, num_classes, task)


class _MeanPool(nn.Module):
    """Computes what `AdaptiveAvgPool2d` does, but with a backward pass that is deterministic on a GPU."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        height, width = images.shape[-2:]
        if not (height % self.size or width % self.size):
            return nn.functional.avg_pool2d(images, (height // self.size, width // self.size))
        down, across = (
            nn.functional.adaptive_avg_pool1d(torch.eye(side).to(images), self.size) for side in (height, width)
        )
        return down.T @ images @ across


def mnist_classifier(
    *, num_classes: int = 10, task: Task = "classes", initializers: Sequence[str] = ()
) -> ComposerModel:
    """Returns a classifier with two convolutions, for images of one channel.

    Args:
        num_classes, task: As in `timm`. In a YAML they default to the training data's.
        initializers: Names of Composer's `Initializer`s, such as "kaiming_normal", which are applied in turn.
    """
    convolutions = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()]
    head = [_MeanPool(4), nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, num_classes)]
    return _classifier(nn.Sequential(*convolutions, *head), num_classes, task, initializers)


def resnet18(*, num_classes: int = 1000, task: Task = "classes", initializers: Sequence[str] = ()) -> ComposerModel:
    """Returns torchvision's ResNet-18, untrained. The options are those of `mnist_classifier`."""
    return _classifier(torchvision.models.resnet18(num_classes=num_classes), num_classes, task, initializers)


def resnet50(*, num_classes: int = 1000, task: Task = "classes", initializers: Sequence[str] = ()) -> ComposerModel:
    """Returns torchvision's ResNet-50, untrained. The options are those of `mnist_classifier`."""
    return _classifier(torchvision.models.resnet50(num_classes=num_classes), num_classes, task, initializers)


def resnet101(*, num_classes: int = 1000, task: Task = "classes", initializers: Sequence[str] = ()) -> ComposerModel:
    """Returns torchvision's ResNet-101, untrained. The options are those of `mnist_classifier`."""
    return _classifier(torchvision.models.resnet101(num_classes=num_classes), num_classes, task, initializers)


def efficientnetb0(
    *, num_classes: int = 1000, task: Task = "classes", drop_connect_rate: float = 0.2, initializers: Sequence[str] = ()
) -> ComposerModel:
    """Returns torchvision's EfficientNet-B0, untrained. `drop_connect_rate` is its rate of stochastic depth."""
    module = torchvision.models.efficientnet_b0(num_classes=num_classes, stochastic_depth_prob=drop_connect_rate)
    return _classifier(module, num_classes, task, initializers)


def resnet56_cifar10(
    *, num_classes: int = 10, task: Task = "classes", initializers: Sequence[str] = ()
) -> ComposerModel:
    """Returns He et al.'s ResNet-56 for images of 32 by 32 pixels. The options are those of `mnist_classifier`."""
    widths = [16] * 10 + [32] * 9 + [64] * 9
    stem = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    layers = [*stem, *map(_block, widths, widths[1:])]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, num_classes)]
    return _classifier(nn.Sequential(*layers, *head), num_classes, task, initializers)


def _block(inputs: int, outputs: int) -> torch.nn.Module:
    if inputs == outputs:
        return torchvision.models.resnet.BasicBlock(inputs, outputs)
    shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride=2, bias=False), nn.BatchNorm2d(outputs))
    return torchvision.models.resnet.BasicBlock(inputs, outputs, stride=2, downsample=shortcut)
