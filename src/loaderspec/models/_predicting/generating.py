"""Generating greedily, so that a row's result does not depend on the rest of its batch."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from composer.utils import dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn import functional

from loaderspec._answer_ends import answer_end
from loaderspec.models._predicting.columns import up_to_end
from loaderspec.specs._batch import IGNORED

# These stand for messages in a trial chat. No template holds them, so they can be found again in its text.
_ANSWER, _QUESTION = "a2d8b6f4e0", "q7f3e9c1a5"


def end_tokens(tokenizer: Any) -> list[int | None]:
    """Returns the ids of the tokenizer's end token, and of the one with which its chat template ends an answer."""
    turns = [
        {"role": role, "content": text} for role, text in [("user", "?"), ("assistant", _ANSWER), ("user", _QUESTION)]
    ]
    added = tokenizer.get_added_vocab()
    # A tokenizer may have no template, and a template may raise anything.
    with suppress(Exception):
        last, inner = (
            tokenizer.apply_chat_template(turns[:count], tokenize=False).partition(_ANSWER)[2] for count in (2, 3)
        )
        if end := answer_end(last, inner.partition(_QUESTION)[0], added):
            return [tokenizer.eos_token_id, added[end.token]]
    return [tokenizer.eos_token_id]


def references(model: Any, batch: Mapping[str, Any]) -> list[np.ndarray]:
    """Returns the answer that each row comes with: an encoder-decoder's labels, or those after the last prompt."""
    labels = batch["labels"]
    is_answer = labels != IGNORED
    if not model.config.is_encoder_decoder:
        is_answer &= _before_last_answer(labels, batch.get("attention_mask", torch.ones_like(labels))) == 0
    return list(map(np.compress, is_answer.cpu().numpy(), labels.cpu().numpy()))


def continuations(model: Any, batch: Mapping[str, Any], max_new_tokens: int) -> list[np.ndarray]:
    """Generates what follows each row, up to its end token, `max_new_tokens` or the model's last position."""
    ids = batch["input_ids"]
    mask = batch.get("attention_mask", torch.ones_like(ids))
    budgets, positions, skipped = [max_new_tokens] * len(ids), sys.maxsize, 1
    if not model.config.is_encoder_decoder:
        mask = _before_last_answer(batch["labels"], mask) if "labels" in batch else mask
        padding_first = (mask != 0).long().argsort(dim=1, stable=True)
        ids, mask, skipped = ids.gather(1, padding_first), mask.gather(1, padding_first), ids.shape[1]
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or positions
        budgets = [max(1, min(max_new_tokens, positions - length + 1)) for length in mask.sum(dim=1).tolist()]
    ends = model.bare.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    with _positions_below(positions, model.bare):
        generated = model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=max(budgets),
            max_length=None,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            pad_token_id=ends[0] or 0,
            synced_gpus=dist.get_world_size() > 1 and _is_sharded(model),
        )
    return [up_to_end(row[skipped:][:budget], ends) for row, budget in zip(generated.cpu().numpy(), budgets)]


def generated_after(model: Any, prefix: torch.Tensor, most: int, **inputs: Any) -> list[np.ndarray]:
    """Generates up to `most` tokens after a decoder's `prefix`, without the rules of a model's own `generate`."""
    from transformers import GenerationConfig, GenerationMixin

    end = model.bare.generation_config.eos_token_id
    settings = GenerationConfig(max_length=prefix.shape[1] + most, do_sample=False, eos_token_id=end, pad_token_id=end)

    def generate(input_ids: None, pad_token_id: int, **rest: Any) -> Any:
        """Leaves out two arguments that Composer always passes on."""
        return GenerationMixin.generate(model.bare, **rest)

    with patch.object(model.bare, "generate", generate):
        generated = model.generate(
            None,
            decoder_input_ids=prefix,
            generation_config=settings,
            pad_token_id=end,
            synced_gpus=dist.get_world_size() > 1 and _is_sharded(model),
            **inputs,
        )
    return [up_to_end(row[prefix.shape[1] :], [end]) for row in generated.cpu().numpy()]


def _is_sharded(model: torch.nn.Module) -> bool:
    """Returns whether each step gathers weights, so that all ranks must take as many. Composer's check misses FSDP2."""
    return any(isinstance(module, (FullyShardedDataParallel, FSDPModule)) for module in model.modules())


def _before_last_answer(labels: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Returns the mask without each row's last answer. A row of running text has none, and keeps its whole mask."""
    is_prompt = (labels == IGNORED) & (mask != 0)
    follows_prompt = (labels[:, 1:] != IGNORED) & is_prompt[:, :-1]
    places = torch.arange(1, labels.shape[1], device=labels.device)
    starts = functional.pad(follows_prompt * places, (1, 0)).amax(dim=1, keepdim=True)
    return mask * ((starts <= 1) | (torch.arange(labels.shape[1], device=labels.device) < starts))


@contextmanager
def _positions_below(limit: int, model: torch.nn.Module) -> Iterator[None]:
    """Clamps position ids, since a row that has reached the limit is still run beside the others."""

    def clamp(_: torch.nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        if options.get("position_ids") is not None:
            options["position_ids"] = options["position_ids"].clamp(max=limit - 1)

    with model.register_forward_pre_hook(clamp, with_kwargs=True):
        yield
