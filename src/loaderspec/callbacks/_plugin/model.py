"""A Trainer's model: finding it, running it aside from the steps, and comparing its tokenizer with the data's."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from composer.core import State, get_precision_context
from composer.models import ComposerModel, HuggingFaceModel

from loaderspec._errors import DataError, warn
from loaderspec.specs._contract import Traits, borrowed_generators

# People give spare and special tokens, such as BERT's [unused0], names of their own.
_RENAMEABLE = re.compile(r"<[^<>]{2,}>|<s>|\[[^][]{2,}]|madeupword\d+")


def unwrapped_model(state: State) -> Any:
    """Returns the model that lies beneath DDP and torch.compile."""
    return next((module for module in state.model.modules() if isinstance(module, ComposerModel)), state.model)


def hugging_face_model(state: State) -> HuggingFaceModel | None:
    return model if isinstance(model := unwrapped_model(state), HuggingFaceModel) else None


@contextmanager
def without_a_trace(model: torch.nn.Module, state: State) -> Iterator[None]:
    """Runs the block in evaluation mode and the run's precision, then puts back the modes and random generators."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        precision = get_precision_context(state.precision, state.precision_config)
        with borrowed_generators(device=True), torch.no_grad(), precision:
            yield
    finally:
        # Casts that autocast keeps from a pass without gradients would cut the next pass off from the weights.
        torch.clear_autocast_cache()
        for module, was_training in modes:
            module.training = was_training


@contextmanager
def in_place_of_forward(model: torch.nn.Module, run: Callable[[Any], None]) -> Iterator[None]:
    """Has a call of the model call `run`, since FSDP gathers the outermost weights only around `forward`."""

    def forward(batch: Any) -> torch.Tensor:
        del model.forward
        try:
            run(batch)
        finally:
            model.forward = forward
        return torch.empty(0)

    model.forward = forward
    try:
        yield
    finally:
        del model.forward


def match_model_to_data(state: State, traits: Traits) -> None:
    """Refuses data that the model would misread, and tells our own models the data's tokenizer and label names."""
    if (model := hugging_face_model(state)) is None:
        return
    meanings = traits.meanings() if traits.meanings else {}
    tokenizer = traits.tokenizer() if traits.tokenizer else None
    if "tokenizer" in meanings:
        warn(
            f"The data was packed with {meanings['tokenizer']}, which is no longer there, and so cannot be held "
            "against the model's tokenizer. Pack it again to record its vocabulary."
        )
    if hasattr(model.tokenizer, "get_vocab") and (difference := _difference(model.tokenizer, tokenizer, meanings)):
        raise DataError(
            f"The {state.dataloader_label} data was made with another tokenizer than the model's, "
            f"{model.tokenizer.name_or_path or type(model.tokenizer).__name__}: {difference}. Tokenise it with the "
            "model's. To train on other tokens on purpose, give the model that tokenizer, or pretrained=False."
        )
    if hasattr(model, "describe_data"):
        model.describe_data(tokenizer, meanings.get("label_names") or traits.learned.get("label_names"))


def _difference(of_model: Any, of_data: Any, meanings: Mapping[str, Any]) -> str | None:
    if meanings.get("kind of token") == "bytes":
        return "its tokens are bytes"
    ids = of_model.get_vocab()
    tokens = {index: token for token, index in ids.items()}
    if "vocabulary" in meanings:
        theirs = dict(enumerate(meanings["vocabulary"]))
    else:
        theirs = {index: token for token, index in (of_data.get_vocab() if of_data else {}).items()}
    shared = sorted(index for index, token in theirs.items() if token is not None and index in tokens)
    differing = [index for index in shared if ids.get(theirs[index]) != index]
    for index in differing:
        if theirs[index] in ids or not any(map(_RENAMEABLE.fullmatch, (theirs[index], tokens[index]))):
            return f"id {index} is {theirs[index]!r} in the data and {tokens[index]!r} to the model"
    return None
