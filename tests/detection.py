"""A user's detection dataset and model: images of varied size, in lists."""

import torch
from composer.models import ComposerModel
from torch import nn
from torchmetrics import SumMetric

from loaderspec import DataloaderSpec


class Scenes:
    """In many rows the boxes, and in all the channels, are as many as a small batch has rows."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        image = torch.rand(3, 4 + index % 3, 5 + index % 2) + index / 10
        return image, {"boxes": torch.rand(1 + index % 4, 4), "id": torch.tensor(index)}


def zipped(samples):
    return tuple(zip(*samples))


def scenes(size: int = 11, shuffle: bool = True):
    return DataloaderSpec(Scenes(size), drop_last=False, shuffle=shuffle, collate_fn=zipped)


class Detector(ComposerModel):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 2), nn.Linear(4, 4)

    def forward(self, batch):
        return [self.head(self.conv(image).tanh().mean((1, 2))) for image in batch[0]]

    def loss(self, outputs, batch):
        errors = [(box - target["boxes"]).square().mean() for box, target in zip(outputs, batch[1], strict=True)]
        return torch.stack(errors).mean()

    def eval_forward(self, batch, outputs=None):
        return self(batch)

    def get_metrics(self, is_train=False):
        return {} if is_train else {"ids": SumMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(sum(2.0 ** target["id"] for target in batch[1]))
