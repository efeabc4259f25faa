"""Running a Trainer's model aside from its steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from composer.core import State, get_precision_context

from loaderspec.specs._contract import borrowed_generators


@contextmanager
def without_a_trace(model: torch.nn.Module, state: State) -> Iterator[None]:
    """In evaluation mode and the run's precision. The modes and the random generators are put back afterwards."""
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
    """Calling the model then calls `run`. FSDP gathers the outermost weights only around `forward`."""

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
