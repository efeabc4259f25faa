"""Two optimizer states that Composer saves but cannot load: one with unused parameters, and one that SAM wraps."""

from typing import Any

from composer.algorithms.sam import SAMOptimizer
from composer.core import State


def load_unused_parameters_too(state: State) -> None:
    """A parameter that has had no gradient yet has no entry, and torch's load asks for every one's."""

    def load_optim_state(checkpoint: dict[str, Any], strict: bool = True) -> None:
        for saved in (checkpoint["optimizers"] or {}).values() if not state.fsdp_enabled else ():
            for name in (name for group in saved.get("param_groups", ()) for name in group["params"]):
                saved["state"].setdefault(name, {})
        State.load_optim_state(state, checkpoint, strict)

    state.load_optim_state = load_optim_state


def sam_optimizer(state: State) -> SAMOptimizer | None:
    return next((optimizer for optimizer in state.optimizers if isinstance(optimizer, SAMOptimizer)), None)


def save_optimizer_beneath(sam: SAMOptimizer, state: State) -> None:
    """From now on checkpoints hold the real optimizer, which is the one that is loaded: SAM wraps it afterwards."""
    sams_own = sam.defaults.keys() - sam.base_optimizer.defaults.keys()

    def get_optim_state_dict() -> dict[str, Any]:
        wrappers, state.optimizers = list(state.optimizers), sam.base_optimizer
        try:
            saved = State.get_optim_state_dict(state)
        finally:
            state.optimizers = wrappers
        # Under FSDP, only one rank may have anything.
        for group in (group for found in saved.values() for group in found.get("param_groups", ())):
            for key in sams_own:
                group.pop(key, None)
        return saved

    state.get_optim_state_dict = get_optim_state_dict
