"""Translating Foundry's tokenizer and model blocks into ours."""

from typing import Any

from loaderspec.config.dialects.foundry._block import Block

_KERNEL = "only chooses a kernel. PyTorch's own attention and loss are used."
_NO_CODE = "a model's or a tokenizer's own code is never run."


def tokenizer_of(block: Block) -> Any:
    """Returns the tokenizer's name, or a mapping of its name and its settings if it has any."""
    name, settings = block.take("name"), block.inner("kwargs")
    block.finish()
    if name in (None, "tiktoken"):
        block.refuse("name", "give the name or the folder of a Hugging Face tokenizer.")
    settings.note(_NO_CODE, "trust_remote_code")
    # The datasets cut rows themselves, and the Hub's client finds its own token.
    settings.carry("model_max_length", "use_auth_token", "token")
    settings.note("rows are padded on the right, and the padding is masked.", "padding_side")
    return {"name": name, **settings.rest} if settings.rest else name


def model_of(block: Block, tokenizer: Any) -> tuple[dict[str, Any], bool]:
    """Returns our model block, and whether the model is meant to keep a row's documents apart."""
    name = block.take("name")
    if name not in ("mpt_causal_lm", "hf_causal_lm", "hf_t5"):
        if ":" not in str(name):
            block.refuse("name", f"{name!r} has no equivalent. There are mpt_causal_lm, hf_causal_lm and hf_t5.")
        return {"name": str(name), **block.rest} if ":" in str(name) else {"name": "mpt_causal_lm"}, False
    options, attention = _mpt(block) if name == "mpt_causal_lm" else _hugging_face(block, name)
    block.note("only the usual metrics are logged.", "additional_train_metrics", "additional_eval_metrics")
    options |= block.carry("use_train_metrics")
    block.finish()
    return {"name": name, **options, "tokenizer": tokenizer}, attention


def _mpt(block: Block) -> tuple[dict[str, Any], bool]:
    # Foundry's defaults are spelled out, or the data's sizes would take their place.
    options = {"max_seq_len": 2048, "vocab_size": 50368} | block.carry("max_seq_len", "vocab_size")
    options |= block.carry("d_model", "n_heads", "n_layers", "expansion_ratio", "resid_pdrop", "emb_pdrop", "norm_eps")
    options |= block.carry("tie_word_embeddings")
    options["init_device"] = "meta" if block.take("init_device") in ("meta", "mixed") else "cpu"
    block.note(_KERNEL, "loss_fn", "fc_type", "use_cache", "use_pad_tok_in_ffn")
    block.allow_only(learned_pos_emb=True, no_bias=False, embedding_fraction=1.0, attention_bias=True)
    block.allow_only(**dict.fromkeys(("logit_scale", "head_dim", "block_overrides", "final_logit_softcapping")))
    if block.take("norm_type", "layernorm") not in ("layernorm", "low_precision_layernorm"):
        block.refuse("norm_type", "only layernorm has an equivalent. For another, use hf_causal_lm.")

    attention = block.inner("attn_config")
    attention.note(_KERNEL, "attn_impl", "fused_qkv")
    attention.allow_only(attn_type="multihead_attention", sliding_window_size=-1)
    attention.allow_only(**dict.fromkeys(("alibi", "rope", "nope", "qk_ln", "qk_gn", "prefix_lm"), False))
    attention.allow_only(**dict.fromkeys(("clip_qkv", "softmax_scale", "attn_logit_softcapping", "kv_dim")))
    # These do nothing without the settings above.
    attention.carry("alibi_bias_max", "rope_theta", "rope_impl", "rope_dail_config", "rope_hf_config", "kv_n_heads")
    options |= attention.carry("attn_pdrop")
    keeps_apart = attention.take("attn_uses_sequence_id", False)
    attention.finish()

    mixing = block.inner("ffn_config")
    if (kind := mixing.take("ffn_type", "mptmlp")) != "mptmlp":
        what = "a mixture of experts" if "moe" in str(kind) else "a kind of layer"
        mixing.refuse("ffn_type", f"{kind} is {what} that has no equivalent. Only the dense mptmlp has.")
    else:
        mixing.allow_only(**dict.fromkeys(mixing.rest))

    start = block.inner("init_config")
    start.allow_only(name="kaiming_normal_", fan_mode="fan_in", init_nonlinearity="relu", init_div_is_residual=True)
    start.allow_only(init_gain=0, init_std=None, emb_init_std=None, emb_init_uniform_lim=None)
    start.finish()
    return options, keeps_apart


def _hugging_face(block: Block, name: str) -> tuple[dict[str, Any], bool]:
    options = block.carry("pretrained_model_name_or_path", "pretrained", "peft_config")
    if name == "hf_causal_lm":
        options |= block.carry("init_device", "allow_embedding_resizing")
    block.note("every rank builds the whole model.", "init_device")
    block.note(_KERNEL, "use_flash_attention_2", "attn_implementation")
    block.note(_NO_CODE, "trust_remote_code")
    block.note("checkpoints also hold the frozen weights.", "should_save_peft_only")
    block.carry("use_auth_token", "token", "use_logits")
    block.allow_only(load_in_8bit=False, pretrained_lora_id_or_path=None, z_loss=0, adapt_vocab_for_denoising=False)

    overrides = block.inner("config_overrides")
    attention = overrides.inner("attn_config")
    attention.note(_KERNEL, "attn_impl")
    keeps_apart = attention.take("attn_uses_sequence_id", False)
    # transformers' own MPT would accept the others, and ignore them.
    carried = attention.carry("clip_qkv", "softmax_scale")
    attention.allow_only(**dict.fromkeys(attention.rest))
    overrides.note(_KERNEL, "loss_fn", "use_cache")
    if changed := overrides.rest | ({"attn_config": carried} if carried else {}):
        options["config_overrides"] = changed
    return options, keeps_apart
