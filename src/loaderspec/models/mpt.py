"""LLM Foundry's dense MPT. With its learned positions and biases it is a GPT-2, and not transformers' `Mpt`."""

import math
import re
from functools import partial
from typing import Any, Literal

import torch
from composer.models import ComposerModel
from torch import nn

from loaderspec._errors import DataError, import_extra
from loaderspec.models._loading import load_named_tokenizer
from loaderspec.models._sharding import SeededFill, materialise
from loaderspec.models._wrapping import Wrapped, language_metrics

__all__ = ["mpt_causal_lm"]

# This maps Foundry's names for modules to GPT-2's.
_RENAMED = {
    "blocks": "h",
    "norm_1": "ln_1",
    "norm_2": "ln_2",
    "norm_f": "ln_f",
    "Wqkv": "c_attn",
    "out_proj": "c_proj",
    "ffn": "mlp",
    "up_proj": "c_fc",
    "down_proj": "c_proj",
}


def mpt_causal_lm(
    *,
    d_model: int = 2048,
    n_heads: int = 16,
    n_layers: int = 24,
    expansion_ratio: float = 4,
    max_seq_len: int = 2048,
    vocab_size: int = 50368,
    resid_pdrop: float = 0.0,
    emb_pdrop: float = 0.0,
    attn_pdrop: float = 0.0,
    norm_eps: float = 1e-5,
    tie_word_embeddings: bool = True,
    init_device: Literal["cpu", "meta"] = "cpu",
    tokenizer: Any = None,
    use_train_metrics: bool = True,
) -> ComposerModel:
    """Returns a model that is initialised as Foundry's MPT is, loads that model's weights, and exports as a GPT-2.

    Args:
        d_model, n_heads, n_layers: The model's width, its attention heads and its blocks.
        expansion_ratio: The width of a block's feed-forward layer, as a multiple of `d_model`.
        max_seq_len, vocab_size: In a YAML these default to the training data's.
        resid_pdrop, emb_pdrop, attn_pdrop: The dropout of the blocks' outputs, the embeddings and the attention.
        norm_eps: What layer normalisation adds to the variance.
        tie_word_embeddings: Score tokens with the weights of the input embedding.
        init_device, tokenizer, use_train_metrics: These mean what they do for `hf_causal_lm`.
    """
    if d_model % n_heads or (d_model * expansion_ratio) % 1:
        raise DataError(f"d_model ({d_model}) must be a multiple of n_heads, and whole when times expansion_ratio.")
    transformers, tokenizer = import_extra("transformers", "text"), load_named_tokenizer(tokenizer)
    if tokenizer is not None and len(tokenizer) > vocab_size:
        raise DataError(f"The tokenizer has {len(tokenizer)} ids, but vocab_size is {vocab_size}. Raise it.")
    config = transformers.GPT2Config(
        n_embd=d_model,
        n_head=n_heads,
        n_layer=n_layers,
        n_inner=int(d_model * expansion_ratio),
        n_positions=max_seq_len,
        vocab_size=vocab_size,
        activation_function="gelu",
        resid_pdrop=resid_pdrop,
        embd_pdrop=emb_pdrop,
        attn_pdrop=attn_pdrop,
        layer_norm_epsilon=norm_eps,
        tie_word_embeddings=tie_word_embeddings,
        bos_token_id=tokenizer and tokenizer.bos_token_id,
        eos_token_id=tokenizer and tokenizer.eos_token_id,
    )
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(config)
    for block in model.transformer.h:
        block.attn.c_proj.residual_sums = block.mlp.c_proj.residual_sums = 2 * n_layers
    model.param_init_fn, model.loss_type = SeededFill(model, _fill_as_foundry_does), "ForCausalLM"
    if init_device == "cpu":
        materialise(model)
    wrapped = Wrapped(model, tokenizer, shift_labels=True, **language_metrics(use_train_metrics))
    wrapped.register_load_state_dict_pre_hook(partial(_rename_foundrys_weights, is_tied=tie_word_embeddings))
    return wrapped


def _fill_as_foundry_does(module: Any) -> None:
    """Draws weights from Kaiming's normal distribution, narrowed for the layers that add to the residual stream."""
    if isinstance(module, nn.LayerNorm):
        module.reset_parameters()
        return
    # GPT-2's own layers hold their weights transposed.
    fan_in = module.weight.shape[isinstance(module, (nn.Linear, nn.Embedding))]
    module.weight.normal_(std=math.sqrt(2 / fan_in / getattr(module, "residual_sums", 1)))
    if getattr(module, "bias", None) is not None:
        module.bias.zero_()


def _rename_foundrys_weights(_: Any, weights: dict[str, Any], prefix: str, *__: Any, is_tied: bool) -> None:
    if not any(".Wqkv." in name for name in weights):
        return
    for name in list(weights):
        value, is_transposed = weights.pop(name), re.search(r"(Wqkv|_proj)\.weight$", name)
        weights[".".join(_RENAMED.get(part, part) for part in name.split("."))] = value.T if is_transposed else value
    if is_tied:
        weights[f"{prefix}model.lm_head.weight"] = weights[f"{prefix}model.transformer.wte.weight"]
