"""What all classifiers of pictures share: their batches, and the loss, metrics and predictions of each task."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import composer.metrics
import torch
from composer.loss import soft_cross_entropy
from composer.models import ComposerClassifier
from torch import nn
from torch.nn import functional
from torchmetrics import MeanSquaredError, Metric, MetricCollection
from torchmetrics.classification import BinaryF1Score, MulticlassAccuracy

from loaderspec._errors import DataError, check_choice, listing
from loaderspec.models._predicting import Predictions, classes_of

# A picture has one class, any number of labels, or a value for each of several numbers.
Task = Literal["classes", "multilabel", "regression"]
_NO_TASKS = {
    "doubtful": "columns with -1, which may mean no or unsure. Write 0 or 1 for it; or if they are amounts, set the "
    "model's task to regression",
    "unlabelled": "no labels. Give the dataset label_cols",
    "masks": "masks. Use a model of your own",
}


class CrossEntropy(composer.metrics.CrossEntropy):
    """Cross-entropy as a mean over rows. Composer's is a mean over microbatches, and so changes with the ranks."""

    def update(self, preds: torch.Tensor, targets: torch.Tensor) -> None:
        self.sum_loss += len(preds) * soft_cross_entropy(preds, targets, ignore_index=self.ignore_index)
        self.total_batches += len(preds)


class F1(BinaryF1Score):
    """The F1 score over all labels of all rows. It takes logits, which torchmetrics would guess from their range."""

    def update(self, preds: torch.Tensor, target: torch.Tensor) -> None:
        super().update((preds > 0).long(), (target > 0.5).long())


class SquaredError(MeanSquaredError):
    def update(self, preds: torch.Tensor, target: torch.Tensor) -> None:
        super().update(preds.float().reshape(-1), target.float().reshape(-1))


def check_task(task: Task) -> None:
    if task in _NO_TASKS:
        raise DataError(f"A classifier learns labels, and the data has {_NO_TASKS[task]}.")
    check_choice("task", task, get_args(Task))


def loss_of(task: Task, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if task == "classes":
        return soft_cross_entropy(scores, labels)
    if labels.numel() != scores.numel():
        raise DataError(
            f"With task {task} the model gives {scores.shape[1]} numbers a picture, and the labels have the shape "
            f"{list(labels.shape)}. Set num_classes to the number of label columns, or leave task to the data."
        )
    loss = functional.binary_cross_entropy_with_logits if task == "multilabel" else functional.mse_loss
    return loss(scores.float(), labels.float().reshape(scores.shape))


def metrics_of(task: Task, classes: int) -> list[Metric]:
    if task == "classes":
        return [CrossEntropy(), MulticlassAccuracy(classes, average="micro")]
    return [F1() if task == "multilabel" else SquaredError()]


def predicted(task: Task, scores: torch.Tensor) -> Predictions:
    if task == "multilabel":
        return {"prediction": (scores > 0).long(), "probabilities": scores.float().sigmoid()}
    return classes_of(scores) if task == "classes" or scores.shape[1] == 1 else {"prediction": scores.float()}


def images_of(batch: Any) -> torch.Tensor:
    if isinstance(batch, Mapping):
        raise DataError(
            f"An image classifier takes (images, labels), and this batch maps {listing(batch)}. Set the dataset's "
            "label_col and crop_size, or make the pair with mapped.spec."
        )
    if not torch.is_tensor(batch[0]):
        raise DataError("An image classifier takes one view of each picture. For several, use a model of your own.")
    return batch[0]


class Renormalizer:
    """Turns pixels that the data has normalised into those that pretrained weights expect.

    Args:
        of_data, of_model: The mean and the std of each. If either has none, pixels stay as they are.
    """

    def __init__(self, of_data: Sequence[Sequence[float]], of_model: Sequence[Sequence[float]]) -> None:
        self._factor = self._shift = None
        if all(map(len, (*of_data, *of_model))):
            mean, std, wanted_mean, wanted_std = (torch.tensor(each).view(-1, 1, 1) for each in (*of_data, *of_model))
            self._factor, self._shift = std / wanted_std, (mean - wanted_mean) / wanted_std

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if self._factor is None or self._shift is None:
            return images
        self._factor, self._shift = self._factor.to(images.device), self._shift.to(images.device)
        # Grey pictures get all the model's channels by this.
        return torch.addcmul(self._shift, images, self._factor)


class PictureClassifier(ComposerClassifier):
    """Trains a module that gives a score for each class. `side` is the pictures' only size, if it needs one."""

    def __init__(
        self, module: nn.Module, classes: int, task: Task, renormalize: Renormalizer | None = None, side: int = 0
    ) -> None:
        check_task(task)
        of_training = None if task == "classes" else MetricCollection(metrics_of(task, classes))
        super().__init__(module, classes, of_training, MetricCollection(metrics_of(task, classes)))
        self.task, self._renormalize, self._side = task, renormalize, side

    def forward(self, batch: Any) -> torch.Tensor:
        images = images_of(batch)
        if self._side and images.shape[-1] != self._side:
            raise DataError(
                f"The model takes pictures of {self._side} pixels, and these have {images.shape[-1]}. Set the "
                f"dataset's crop_size to that, or give the model options: {{img_size: {images.shape[-1]}}}."
            )
        return self.module(images if self._renormalize is None else self._renormalize(images))

    def loss(self, outputs: Any, batch: Any, *arguments: Any, **options: Any) -> torch.Tensor:
        if self.task == "classes":
            return super().loss(outputs, batch, *arguments, **options)
        return loss_of(self.task, outputs, batch[1])

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        return predicted(self.task, self.forward(batch))
