"""Classifiers of pictures from timm and Hugging Face, pretrained or not. They take batches of `(images, labels)`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from composer.models import ComposerModel
from PIL import Image

from loaderspec._errors import DataError, import_extra, suggest
from loaderspec.models._classifying import (
    PictureClassifier,
    Renormalizer,
    Task,
    check_task,
    images_of,
    loss_of,
    metrics_of,
    predicted,
)
from loaderspec.models._loading import Dtype, ModelSource
from loaderspec.models._predicting import Predictions
from loaderspec.models._wrapping import Wrapped

__all__ = ["hf_image_classifier", "timm"]

_PROBLEMS = {
    "classes": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


def timm(
    model_name: str,
    *,
    num_classes: int,
    task: Task = "classes",
    pretrained: bool = True,
    options: dict[str, Any] | None = None,
    pixel_mean: Sequence[float] = (0.485, 0.456, 0.406),
    pixel_std: Sequence[float] = (0.229, 0.224, 0.225),
) -> ComposerModel:
    """Returns any model of the timm library, with a head for the data's classes.

    Args:
        model_name: timm's name, such as "resnet18.a1_in1k", or one on the Hub, such as "timm/resnet18.a1_in1k".
        num_classes, task: How many classes there are, and whether a picture has one of them ("classes"), any number
            ("multilabel") or a value for each ("regression"). In a YAML both come from the training data.
        pretrained: False takes only the architecture, and draws new weights.
        options: Further arguments of `timm.create_model`, such as `drop_path_rate`.
        pixel_mean, pixel_std: What the data is normalised with, which a YAML fills in. A pretrained model converts
            its pixels to the normalisation that it was trained with, unless these are empty.
    """
    library, name = import_extra("timm", "timm"), model_name.removeprefix("timm/")
    name = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if ":" not in name and not library.is_model(name):
        raise DataError(f"timm has no model {model_name!r}. {suggest(name.partition('.')[0], library.list_models())}")
    try:
        module = library.create_model(name, pretrained=pretrained, num_classes=num_classes, **options or {})
    except (OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise DataError(f"Cannot load the model {model_name!r}: {cause} Check the name.") from error
    known, is_changed = module.pretrained_cfg, {"in_chans", "img_size", "dynamic_img_size"} & set(options or ())
    own = (known["mean"], known["std"]) if pretrained and "in_chans" not in is_changed else ((), ())
    side = known["input_size"][-1] if known.get("fixed_input_size") and not is_changed - {"in_chans"} else 0
    return PictureClassifier(module, num_classes, task, Renormalizer((pixel_mean, pixel_std), own), side)


def hf_image_classifier(
    pretrained_model_name_or_path: str,
    *,
    num_classes: int,
    task: Task = "classes",
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    dtype: Dtype = "float32",
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    pixel_mean: Sequence[float] = (0.485, 0.456, 0.406),
    pixel_std: Sequence[float] = (0.229, 0.224, 0.225),
) -> ComposerModel:
    """Returns a Hugging Face classifier, such as ViT. Its options are those of `timm` and `hf_causal_lm`."""
    check_task(task)
    overrides = {"num_labels": num_classes, "problem_type": _PROBLEMS[task], **(config_overrides or {})}
    source = ModelSource(pretrained_model_name_or_path, revision, pretrained, overrides, attn_implementation)
    model, _ = source.load("ImageClassification", dtype, None, peft_config, gradient_checkpointing, None)
    return _HuggingFaceClassifier(model, task, _processing(source), (pixel_mean, pixel_std))


def _processing(source: ModelSource) -> dict[str, Any]:
    """Returns the settings of the image processor that is stored with pretrained weights, if there is one."""
    # An export is to resize pictures as our datasets did in training.
    bilinear = {"resample": int(Image.Resampling.BILINEAR)}
    with suppress(OSError, ValueError):
        if source.pretrained:
            auto = import_extra("transformers", "text").AutoImageProcessor
            return (
                auto.from_pretrained(source.name, revision=source.revision, trust_remote_code=False).to_dict()
                | bilinear
            )
    return {}


class _HuggingFaceClassifier(Wrapped):
    def __init__(self, model: Any, task: Task, processing: dict[str, Any], of_data: Sequence[Sequence[float]]) -> None:
        super().__init__(model, None, eval_metrics=metrics_of(task, model.config.num_labels))
        self.task, self.processing = task, processing
        own = [processing.get(name) or () for name in ("image_mean", "image_std")]
        self._renormalize = Renormalizer(of_data, own if processing.get("do_normalize", True) else [(0.0,), (1.0,)])

    def forward(self, batch: Any) -> torch.Tensor:
        try:
            return self.model(pixel_values=self._renormalize(images_of(batch)).to(self.bare.dtype)).logits
        except ValueError as error:
            if "image size" not in str(error):
                raise
            raise DataError(f"{error} Set the dataset's crop_size to the model's.") from None

    def loss(self, outputs: torch.Tensor, batch: Any) -> torch.Tensor:
        return loss_of(self.task, outputs.float(), batch[1])

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        return (self(batch) if outputs is None else outputs).float()

    def update_metric(self, batch: Any, outputs: torch.Tensor, metric: Any) -> None:
        metric.update(outputs, batch[1].to(outputs.device))

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        return predicted(self.task, self.forward(batch))
