"""Hugging Face models by name."""

from typing import Any

from composer.metrics import LanguageCrossEntropy
from composer.models import ComposerModel, HuggingFaceModel
from torchmetrics import MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy

from loaderspec._errors import DataError, import_extra, suggest

__all__ = ["hf_causal_lm", "hf_classifier", "hf_masked_lm", "hf_t5"]


def hf_causal_lm(
    pretrained_model_name_or_path: str,
    *,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    vocab_size: int | None = None,
    features: str = "huggingface",
) -> ComposerModel:
    """`pretrained=False` takes only the architecture. `vocab_size` and `features` are the data's, and are checked."""
    model = _load("CausalLM", pretrained_model_name_or_path, pretrained, config_overrides, vocab_size, features)
    return _language_model(model, shift_labels=True)


def hf_masked_lm(
    pretrained_model_name_or_path: str,
    *,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    next_sentence: bool = False,
    vocab_size: int | None = None,
    features: str = "huggingface",
) -> ComposerModel:
    """With `next_sentence`, BERT's second head is trained too, and there is no metric."""
    kind = "PreTraining" if next_sentence else "MaskedLM"
    model = _load(kind, pretrained_model_name_or_path, pretrained, config_overrides, vocab_size, features)
    return HuggingFaceModel(model) if next_sentence else _language_model(model, shift_labels=False)


def hf_t5(
    pretrained_model_name_or_path: str,
    *,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    vocab_size: int | None = None,
    features: str = "huggingface",
) -> ComposerModel:
    model = _load("Seq2SeqLM", pretrained_model_name_or_path, pretrained, config_overrides, vocab_size, features)
    return _language_model(model, shift_labels=False)


def hf_classifier(
    pretrained_model_name_or_path: str,
    *,
    num_classes: int,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    vocab_size: int | None = None,
) -> ComposerModel:
    """One class means regression."""
    overrides = {"num_labels": num_classes, **(config_overrides or {})}
    model = _load("SequenceClassification", pretrained_model_name_or_path, pretrained, overrides, vocab_size)
    metric = MulticlassAccuracy(num_classes, average="micro") if num_classes > 1 else MeanSquaredError()
    return HuggingFaceModel(model, use_logits=True, eval_metrics=[metric], shift_labels=False)


def _language_model(model: Any, shift_labels: bool) -> ComposerModel:
    return HuggingFaceModel(model, use_logits=True, eval_metrics=[LanguageCrossEntropy()], shift_labels=shift_labels)


def _load(
    kind: str,
    name: str,
    pretrained: bool,
    overrides: dict[str, Any] | None,
    vocab_size: int | None,
    features: str = "huggingface",
) -> Any:
    if features != "huggingface":
        raise DataError(f"A Hugging Face model would misread {features} features. Set the dataset's to huggingface.")
    transformers = import_extra("transformers", "text")
    try:
        is_type = not pretrained and name in transformers.CONFIG_MAPPING
        load = transformers.AutoConfig.for_model if is_type else transformers.AutoConfig.from_pretrained
        config = load(name)
        for key, value in (overrides or {}).items():
            if not hasattr(config, key):
                raise DataError(f"config_overrides: {name} has no setting {key!r}. {suggest(key, config.to_dict())}")
            setattr(config, key, value)
        if (vocab_size or 0) > config.vocab_size:
            if pretrained or "vocab_size" in (overrides or {}):
                raise DataError(
                    f"The data has {vocab_size} ids, but {name} has {config.vocab_size}. Use its tokenizer."
                )
            config.vocab_size = vocab_size
        auto = getattr(transformers, f"AutoModelFor{kind}")
        model = auto.from_pretrained(name, config=config) if pretrained else auto.from_config(config)
    except OSError as error:
        raise DataError(f"Cannot load the model {name!r}: {str(error).splitlines()[0]} Check the name.") from error
    return model.train()
