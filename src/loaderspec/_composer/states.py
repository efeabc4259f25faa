"""States that Composer saves but cannot load: with unused parameters, tensor parallelism, SAM, or varying keys."""

import re
from functools import partial
from typing import Any, cast

import torch
from composer.algorithms.sam import SAMOptimizer
from composer.core import State
from composer.utils import dist
from torch.distributed.tensor import DTensor, Replicate

from loaderspec._composer.patches import device_of
from loaderspec._errors import DataError
from loaderspec._weight_names import OF_TRAINED_TABLE, WRAPPERS
from loaderspec.specs._batch import map_tensors

_BOX = "boxed"
_OF_DDP = re.compile(r"^module\.(?=model\.)")


def mend_optimizer_load(state: State) -> None:
    """Has this state save and load its optimizer in the ways that the functions below make possible."""

    def load_optim_state(checkpoint: dict[str, Any], strict: bool = True) -> None:
        for saved in (checkpoint["optimizers"] or {}).values():
            if state.tp_config is None:
                _add_tables_of_added_tokens(saved, state)
                # torch's load asks for every parameter's entry, even if it has had no gradient yet.
                for name in (name for group in saved.get("param_groups", ()) for name in group["params"]):
                    saved["state"].setdefault(name, {})
            elif state.fsdp_sharded_state_dict_enabled:
                saved["state"] = map_tensors(lambda tensor: _own_part(tensor, state), saved.get("state", {}))
            else:
                raise DataError(
                    "Under tensor parallelism, ranks may get the wrong part of a full checkpoint's optimizer state. "
                    "Resume without tensor parallelism, or with load_weights_only. To resume with it, save with "
                    "FSDP's state_dict_type set to sharded."
                )
        State.load_optim_state(state, checkpoint, strict)

    state.load_optim_state, state.get_optim_state_dict = load_optim_state, partial(_optimizer_state, state)


def _optimizer_state(state: State) -> dict[str, Any]:
    """Gets the state with unused parameters frozen: FSDP1 saves an optimizer only if all others have state."""
    unused = []
    if state.fsdp_config_version == 1 and state.optimizers:
        optimizer = state.optimizers[0]
        trained = [item for group in optimizer.param_groups for item in group["params"] if item.requires_grad]
        has_entry = torch.tensor([bool(optimizer.state.get(item)) for item in trained], dtype=torch.uint8)
        dist.all_reduce(has_entry := state.device.tensor_to_device(has_entry), reduce_operation="MAX")
        unused = [item for item, found in zip(trained, has_entry.tolist()) if not found] if has_entry.any() else []
    try:
        for parameter in unused:
            parameter.requires_grad = False
        return State.get_optim_state_dict(state)
    finally:
        for parameter in unused:
            parameter.requires_grad = True


def _add_tables_of_added_tokens(saved: dict[str, Any], state: State) -> None:
    """Adds the parameters with which peft trains some rows of a table, if the run was saved without them."""
    groups = saved.get("param_groups") or []
    known = {name for group in groups for name in group["params"]}
    names = (_OF_DDP.sub("", WRAPPERS.sub("", name)) for name, _ in state.model.named_parameters())
    for group in groups[:1]:
        group["params"] = [
            *group["params"],
            *(name for name in names if OF_TRAINED_TABLE.fullmatch(name) and name not in known),
        ]


def _own_part(tensor: torch.Tensor, state: State) -> torch.Tensor:
    """Returns this tensor-parallel rank's part, sharded over the data ranks. FSDP would give each the first part."""
    if not isinstance(tensor, DTensor) or tensor.device_mesh != state.device_mesh:
        return tensor
    *by_data, by_tensor = tensor.placements
    replicated = [Replicate()] * len(by_data)
    part = cast(DTensor, tensor.to(device_of(state))).redistribute(placements=[*replicated, by_tensor])
    data_mesh = state.device_mesh[state.device_mesh.mesh_dim_names[:-1]]
    return DTensor.from_local(part.to_local(), data_mesh, replicated).redistribute(placements=by_data)


def sam_optimizer(state: State) -> SAMOptimizer | None:
    return next((optimizer for optimizer in state.optimizers if isinstance(optimizer, SAMOptimizer)), None)


def save_optimizer_beneath(sam: SAMOptimizer, state: State) -> None:
    """Has checkpoints hold the optimizer beneath SAM, which is the one that is loaded: SAM wraps it afterwards."""
    of_optimizer = state.get_optim_state_dict
    sams_own = sam.defaults.keys() - sam.base_optimizer.defaults.keys()

    def get_optim_state_dict() -> dict[str, Any]:
        wrappers, state.optimizers = list(state.optimizers), sam.base_optimizer
        try:
            saved = of_optimizer()
        finally:
            state.optimizers = wrappers
        # Under FSDP, only one rank may have anything.
        for group in (group for found in saved.values() for group in found.get("param_groups", ())):
            for key in sams_own:
                group.pop(key, None)
        return saved

    state.get_optim_state_dict = get_optim_state_dict


def boxed(state: dict[str, Any]) -> dict[str, Any]:
    """Puts `state` under one key, since a sharded load fills only a fresh Trainer's keys. A tuple is stored whole."""
    return {_BOX: (state,)}


def unboxed(saved: dict[str, Any]) -> dict[str, Any]:
    return saved[_BOX][0] if _BOX in saved else saved
