"""Hugging Face models by name. They share the options that `hf_causal_lm` describes."""

from typing import Any, get_args

from composer.models import ComposerModel
from torchmetrics import MeanSquaredError
from torchmetrics.classification import MulticlassAccuracy

from loaderspec._errors import DataError, check_choice
from loaderspec.models._embedding import Embedder, Pooling, stored_pooling
from loaderspec.models._loading import Dtype, InitDevice, Source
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
    """A model of the next token, which keeps the documents of a packed row apart.

    Args:
        pretrained: False takes only the architecture.
        dtype: Of the weights that the optimizer updates. For mixed precision, set the Trainer's `precision`.
        tokenizer: The one that the data must agree with. Defaults to that of the pretrained weights.
        peft_config: The options of a `peft.LoraConfig`. Only its adapters are then trained, and any tokens that you
            have added.
        revision: A branch, a tag or a commit on the Hub.
        attn_implementation: transformers' name for a kernel, such as "flash_attention_2".
        gradient_checkpointing: Keep only each block's input, and run it again in the backward pass.
        use_train_metrics: Log perplexity and token accuracy for training steps, too.
        allow_embedding_resizing: Give the model rows for tokens that you added to its tokenizer.
        init_device: So that under FSDP not every rank holds the whole model: "meta" for a new one, "mixed" for a
            pretrained one.
        vocab_size, features: The data's, which are checked. A YAML fills them in.
    """
    source = Source(
        "CausalLM",
        pretrained_model_name_or_path,
        pretrained,
        config_overrides,
        vocab_size,
        features,
        allow_embedding_resizing,
        init_device,
        revision=revision,
        attention=attn_implementation,
        recomputes=gradient_checkpointing,
    )
    return Wrapped(
        *source.load(dtype, peft_config, tokenizer),
        shift_labels=True,
        **language_metrics(use_train_metrics),
    )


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
    """A causal model that learns from `preference` data. A smaller `beta` lets it stray further from its start."""
    if not beta > 0:
        raise DataError(f"beta is {beta}. Give a positive number, such as 0.1.")
    source = Source(
        "CausalLM",
        pretrained_model_name_or_path,
        pretrained,
        config_overrides,
        vocab_size,
        revision=revision,
        attention=attn_implementation,
        recomputes=gradient_checkpointing,
    )
    return Dpo(*source.load(dtype, peft_config, tokenizer), beta)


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
    """A sentence encoder that learns from `pairs` data. The other texts of the global batch are an anchor's negatives.

    Args:
        pooling: A text's embedding is the mean over its tokens, the first token's or the last's. Defaults to what a
            model of sentence-transformers was trained with, or else to the mean.
        scale: What cosine similarities are multiplied by: the inverse of the temperature.
    """
    if not scale > 0:
        raise DataError(f"scale is {scale}. Give a positive number, such as 20.")
    source = Source(
        "",
        pretrained_model_name_or_path,
        pretrained,
        config_overrides,
        vocab_size,
        revision=revision,
        attention=attn_implementation,
        recomputes=gradient_checkpointing,
    )
    model, tokenizer = source.load(dtype, peft_config, tokenizer)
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
    """With `next_sentence`, BERT's second head is trained too, and there is no metric."""
    kind = "PreTraining" if next_sentence else "MaskedLM"
    source = Source(
        kind,
        pretrained_model_name_or_path,
        pretrained,
        config_overrides,
        vocab_size,
        features,
        revision=revision,
        attention=attn_implementation,
        recomputes=gradient_checkpointing,
    )
    metrics = {} if next_sentence else language_metrics(use_train_metrics)
    return Wrapped(*source.load(dtype, peft_config, tokenizer), **metrics)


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
    source = Source(
        "Seq2SeqLM",
        pretrained_model_name_or_path,
        pretrained,
        config_overrides,
        vocab_size,
        features,
        revision=revision,
        attention=attn_implementation,
        recomputes=gradient_checkpointing,
    )
    return Wrapped(*source.load(dtype, peft_config, tokenizer), **language_metrics(use_train_metrics))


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
    """One class means regression."""
    overrides = {"num_labels": num_classes, **(config_overrides or {})}
    source = Source(
        "SequenceClassification",
        pretrained_model_name_or_path,
        pretrained,
        overrides,
        vocab_size,
        revision=revision,
        attention=attn_implementation,
        recomputes=gradient_checkpointing,
    )
    metric = MulticlassAccuracy(num_classes, average="micro") if num_classes > 1 else MeanSquaredError()
    return Wrapped(*source.load(dtype, peft_config, tokenizer), eval_metrics=[metric])
