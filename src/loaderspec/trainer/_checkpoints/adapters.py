"""Exporting a model with LoRA: as one plain model, or as an adapter for the base that it names."""

import copy
import math
import re
import warnings
from typing import Any

import torch

from loaderspec._errors import DataError, import_extra

# These move a part of each weight into its adapter, so the weights beneath are no longer the base's.
_CHANGE_THE_BASE = ("pissa", "olora")


def merged(model: Any) -> Any:
    """Merges the adapter into its base, in float32, since its changes are mostly below the rounding of bfloat16."""
    was_tied = getattr(model.float().config.get_text_config(), "tie_word_embeddings", False)
    # An adapter on one of two tied tables must not reach the other.
    if (head := model.get_output_embeddings()) is not None:
        for module in head.modules():
            if "weight" in module._parameters:  # noqa: SLF001
                module.weight = torch.nn.Parameter(module.weight.detach().clone())
    with warnings.catch_warnings():
        # Whether they stay tied is decided below.
        warnings.filterwarnings("ignore", ".*no longer tied")
        plain = model.merge_and_unload()
    tables, config = (plain.get_input_embeddings(), plain.get_output_embeddings()), plain.config
    if was_tied and tables[1] is not None:
        is_tied = torch.equal(tables[0].weight, tables[1].weight)
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = is_tied
        tables[1].weight = tables[0].weight if is_tied else tables[1].weight
    return plain


def for_its_base(model: Any, initialisation: object) -> Any:
    """Returns the same model as an adapter on the weights that its base was published with."""
    config = model.active_peft_config
    if not config.base_model_name_or_path:
        raise DataError("The adapter's base was built anew, so it exists nowhere else. Drop --adapter.")
    if not str(initialisation).startswith(_CHANGE_THE_BASE):
        return model
    bare = model.get_base_model()
    try:
        base = type(bare).from_pretrained(config.base_model_name_or_path, revision=config.revision, dtype=torch.float32)
    except OSError as error:
        raise DataError(
            f"This adapter is worked out from {config.base_model_name_or_path}, which cannot be read."
        ) from error
    base.resize_token_embeddings(bare.config.get_text_config().vocab_size, mean_resizing=False)
    widened = import_extra("peft", "peft").get_peft_model(base, _twice_the_rank(config), revision=config.revision)
    widened.load_state_dict(_with_what_was_moved(model.float(), widened.state_dict()))
    widened.get_base_model().generation_config = getattr(bare, "generation_config", None)
    return widened


def _twice_the_rank(config: Any) -> Any:
    """Returns a LoRA config with twice the rank and the same scale."""
    config, growth = copy.deepcopy(config), math.sqrt(2) if config.use_rslora else 2
    config.r, config.lora_alpha = 2 * config.r, growth * config.lora_alpha
    config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {name: growth * alpha for name, alpha in config.alpha_pattern.items()}
    return config


def _with_what_was_moved(model: Any, published: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weights with the base's as published, and the difference as further ranks of each adapter."""
    weights = model.state_dict()
    for name in [found[1] for key in weights if (found := re.fullmatch(r"(.*)\.lora_A\.default\.weight", key))]:
        layer, stored = model.get_submodule(name), f"{name}.base_layer.weight"
        moved, rank = (weights[stored] - published[stored]) / layer.scaling["default"], layer.r["default"]
        left, values, right = torch.svd_lowrank(moved.T if layer.fan_in_fan_out else moved, min(2 * rank, *moved.shape))
        down, up = f"{name}.lora_A.default.weight", f"{name}.lora_B.default.weight"
        weights[down] = torch.cat([weights[down], right[:, :rank].T])
        weights[up] = torch.cat([weights[up], (left * values)[:, :rank]], dim=1)
        weights[stored] = published[stored]
    return weights
