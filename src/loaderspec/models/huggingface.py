"""Hugging Face models by name. They share the options that `hf_causal_lm` describes."""

from typing import Any, get_args

from composer.models import ComposerModel
from torchmetrics import MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy

from loaderspec._errors import DataError, check_choice
from loaderspec.models._embedding import Embedder, Pooling, stored_pooling
from loaderspec.models._loading import Dtype, InitDevice, ModelSource
from loaderspec.models._preferring import Dpo
from loaderspec.models._wrapping import Wrapped, language_metrics

__all__ = ["hf_causal_lm", "hf_classifier", "hf_dpo", "hf_embedding", "hf_masked_lm", "hf_t5"]


def hf_causal_lm(
    pretrained_model_name_or_path: str,
    *,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    dtype: Dtype = "float32",
    tokenizer: Any = None,
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    use_train_metrics: bool = True,
    allow_embedding_resizing: bool = False,
    init_device: InitDevice = "cpu",
    vocab_size: int | None = None,
    features: str = "huggingface",
) -> ComposerModel:
    """Returns a model of the next token, which keeps the documents of a packed row apart.

    Args:
        pretrained_model_name_or_path: A name on the Hub or a folder. Without `pretrained`, also a type such as "gpt2".
        pretrained: False takes only the architecture, and draws new weights.
        config_overrides: Settings of the model's config to change, such as its number of layers.
        dtype: The type of the weights that the optimizer updates. For mixed precision, set the Trainer's `precision`.
        tokenizer: The one that the data must agree with. Defaults to that of the pretrained weights.
        peft_config: The options of a `peft.LoraConfig`. Only its adapters are then trained, and any tokens that you
            have added.
        revision: A branch, a tag or a commit on the Hub.
        attn_implementation: transformers' name for a kernel, such as "flash_attention_2".
        gradient_checkpointing: Keep only each block's input, and run it again in the backward pass.
        use_train_metrics: Log perplexity and token accuracy for training steps, too.
        allow_embedding_resizing: Give the model rows for tokens that you added to its tokenizer.
        init_device: Under FSDP, "meta" for a new model or "mixed" for a pretrained one spares each rank a whole copy.
        vocab_size, features: The data's, which are checked against the model. A YAML fills them in.
    """
    _check_features(features)
    name, may_grow = pretrained_model_name_or_path, allow_embedding_resizing
    source = ModelSource(name, revision, pretrained, config_overrides, attn_implementation, init_device, may_grow)
    model, tokenizer = source.load("CausalLM", dtype, tokenizer, peft_config, gradient_checkpointing, vocab_size)
    return Wrapped(model, tokenizer, shift_labels=True, **language_metrics(use_train_metrics))


def hf_dpo(
    pretrained_model_name_or_path: str,
    *,
    beta: float = 0.1,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    dtype: Dtype = "float32",
    tokenizer: Any = None,
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    vocab_size: int | None = None,
) -> ComposerModel:
    """Returns a causal model that learns from `preference` data. Its other options are those of `hf_causal_lm`.

    Args:
        beta: The smaller it is, the further the model may stray from what it was at the start.
    """
    if not beta > 0:
        raise DataError(f"beta is {beta}. Give a positive number, such as 0.1.")
    source = ModelSource(pretrained_model_name_or_path, revision, pretrained, config_overrides, attn_implementation)
    return Dpo(*source.load("CausalLM", dtype, tokenizer, peft_config, gradient_checkpointing, vocab_size), beta)


def hf_embedding(
    pretrained_model_name_or_path: str,
    *,
    pooling: Pooling | None = None,
    scale: float = 20.0,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    dtype: Dtype = "float32",
    tokenizer: Any = None,
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    vocab_size: int | None = None,
) -> ComposerModel:
    """Returns a sentence encoder that learns from `pairs` data, with the global batch's other texts as negatives.

    Args:
        pooling: A text's embedding is the mean over its tokens, the first token's or the last's. Defaults to what a
            model of sentence-transformers was trained with, or else to the mean.
        scale: What cosine similarities are multiplied by: the inverse of the temperature.
    """
    if not scale > 0:
        raise DataError(f"scale is {scale}. Give a positive number, such as 20.")
    source = ModelSource(pretrained_model_name_or_path, revision, pretrained, config_overrides, attn_implementation)
    model, tokenizer = source.load("", dtype, tokenizer, peft_config, gradient_checkpointing, vocab_size)
    if model.config.is_encoder_decoder:
        raise DataError(f"{source.name} has a decoder too, which hf_embedding cannot run. Name an encoder.")
    pooling = pooling or (stored_pooling(source.name, revision) if pretrained else "mean")
    check_choice("pooling", pooling, get_args(Pooling))
    if getattr(model, "pooler", None) is not None:
        # BERT's head for sentence pairs is never run, and is kept only so that the export is whole.
        model.pooler.requires_grad_(False)
    return Embedder(model, tokenizer, pooling, scale)


def hf_masked_lm(
    pretrained_model_name_or_path: str,
    *,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    next_sentence: bool = False,
    dtype: Dtype = "float32",
    tokenizer: Any = None,
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    use_train_metrics: bool = True,
    vocab_size: int | None = None,
    features: str = "huggingface",
) -> ComposerModel:
    """Returns a model of masked tokens, for `bert` data. Its other options are those of `hf_causal_lm`.

    Args:
        next_sentence: Also train BERT's head for next-sentence prediction. The model then has no metrics.
    """
    _check_features(features)
    kind, metrics = ("PreTraining", {}) if next_sentence else ("MaskedLM", language_metrics(use_train_metrics))
    source = ModelSource(pretrained_model_name_or_path, revision, pretrained, config_overrides, attn_implementation)
    return Wrapped(*source.load(kind, dtype, tokenizer, peft_config, gradient_checkpointing, vocab_size), **metrics)


def hf_t5(
    pretrained_model_name_or_path: str,
    *,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    dtype: Dtype = "float32",
    tokenizer: Any = None,
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    use_train_metrics: bool = True,
    vocab_size: int | None = None,
    features: str = "huggingface",
) -> ComposerModel:
    """Returns an encoder-decoder model, such as T5 or BART. Its options are those of `hf_causal_lm`."""
    _check_features(features)
    source = ModelSource(pretrained_model_name_or_path, revision, pretrained, config_overrides, attn_implementation)
    model, tokenizer = source.load("Seq2SeqLM", dtype, tokenizer, peft_config, gradient_checkpointing, vocab_size)
    return Wrapped(model, tokenizer, **language_metrics(use_train_metrics))


def hf_classifier(
    pretrained_model_name_or_path: str,
    *,
    num_classes: int,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    dtype: Dtype = "float32",
    tokenizer: Any = None,
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    vocab_size: int | None = None,
) -> ComposerModel:
    """Returns a model that classifies or scores whole texts. Its other options are those of `hf_causal_lm`.

    Args:
        num_classes: The number of classes, or 1 for a regression. In a YAML it defaults to the training data's.
    """
    overrides = {"num_labels": num_classes, **(config_overrides or {})}
    source = ModelSource(pretrained_model_name_or_path, revision, pretrained, overrides, attn_implementation)
    loaded = source.load("SequenceClassification", dtype, tokenizer, peft_config, gradient_checkpointing, vocab_size)
    metric = MulticlassAccuracy(num_classes, average="micro") if num_classes > 1 else MeanSquaredError()
    return Wrapped(*loaded, eval_metrics=[metric])


def _check_features(features: str) -> None:
    if features != "huggingface":
        raise DataError(f"A Hugging Face model would misread {features} features. Set the dataset's to huggingface.")
