"""What `bit_exact` cannot make exact, found before the first step."""

from collections.abc import Mapping
from typing import Any

import torch
from composer import algorithms
from composer.core import Precision, State
from composer.utils import dist
from torch import nn
from torch.distributed import get_process_group_ranks

from loaderspec._composer import device_of
from loaderspec._errors import DataError
from loaderspec.specs import Loader
from loaderspec.specs._contract import Stream
from loaderspec.trainer._sharding import Unit

_ON_A_RANKS_BATCH = (
    algorithms.Alibi,
    algorithms.CutOut,
    algorithms.ProgressiveResizing,
    algorithms.SelectiveBackprop,
    algorithms.SeqLengthWarmup,
)
_FSDP_OPTIONS = {
    "use_orig_params": (False, "which hides where each parameter ends"),
    "activation_checkpointing_reentrant": (True, "which adds gradients in another order"),
}
_LEAVE_OUT = "Leave it out"


def refusal(fault: str, remedy: str) -> DataError:
    return DataError(f"bit_exact cannot be kept with {fault}. {remedy}, or set bit_exact to false.")


def check_run(state: State, units: list[Unit], has_microbatch_size: bool) -> None:
    _check_data(state, has_microbatch_size)
    _check_algorithms(state)
    _check_model(state)
    _check_sharding(units)
    _check_machines_alike(state)


def _check_machines_alike(state: State) -> None:
    device = device_of(state)
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    own = f"torch {torch.__version__} on {kind} with microbatches of {state.device_train_microbatch_size}"
    first, *others = dist.all_gather_object(own)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            raise refusal(f"ranks that differ: rank 0 has {first}, and rank {rank} has {theirs}", "Make them alike")


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuses the arguments that Composer would act on, or fail on, before there is a state to look at."""
    if arguments.get("device_train_microbatch_size") == "auto":
        raise refusal("device_train_microbatch_size auto, which goes by each device's memory", "Give a number")
    given = arguments.get("parallelism_config") or {}
    parallelism = given if isinstance(given, Mapping) else vars(given)
    if parallelism.get("tp") is not None:
        raise refusal("tensor parallelism, which cuts up each layer's sums by rank", _LEAVE_OUT)
    sharding = parallelism.get("fsdp") or {}
    for option, (refused, why) in _FSDP_OPTIONS.items():
        if (sharding if isinstance(sharding, Mapping) else vars(sharding)).get(option) is refused:
            raise refusal(f"FSDP's {option} set to {refused}, {why}", _LEAVE_OUT)
    if arguments.get("compile_config") is not None or hasattr(arguments.get("model"), "_orig_mod"):
        raise refusal("torch.compile, whose kernels depend on the shapes that a rank has seen", _LEAVE_OUT)
    if arguments.get("precision") in (Precision.AMP_FP8, Precision.AMP_FP8.value):
        raise refusal("amp_fp8, whose scales depend on the microbatches that a rank has seen", "Use amp_bf16")


def _check_data(state: State, has_microbatch_size: bool) -> None:
    if not isinstance(loader := state.train_dataloader, Loader):
        raise refusal(f"a {type(loader).__name__} as training data, which deals out its own rows", "Pass a spec")
    if isinstance(loader.dataset, Stream) and loader.dataset.sharded:
        raise refusal("a sharded stream, whose batches depend on the ranks", "Let every rank read the whole stream")
    if not has_microbatch_size:
        raise refusal("the default microbatch, which is a rank's share", "Give device_train_microbatch_size")


def _check_algorithms(state: State) -> None:
    for algorithm in state.algorithms:
        name = type(algorithm).__name__
        if isinstance(algorithm, algorithms.SAM):
            raise refusal(f"{name}, which takes a norm of its own between two passes", _LEAVE_OUT)
        elif isinstance(algorithm, algorithms.GyroDropout):
            raise refusal(f"{name}, which counts the microbatches that a rank has run", _LEAVE_OUT)
        elif isinstance(algorithm, algorithms.ChannelsLast) and state.fsdp_enabled:
            raise refusal(f"{name} under FSDP, which lays weights out in its own way", _LEAVE_OUT)
        elif isinstance(algorithm, algorithms.ColOut) and algorithm.batch:
            raise refusal(f"{name}, which works on a rank's whole batch", "Give it batch=False")
        elif isinstance(algorithm, _ON_A_RANKS_BATCH):
            raise refusal(f"{name}, which works on a rank's whole batch", _LEAVE_OUT)
        elif algorithm.backwards_create_graph:
            raise refusal(f"{name}, which differentiates a rank's own gradient", _LEAVE_OUT)


def _check_model(state: State) -> None:
    for name, module in state.model.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise refusal(
                f"the lazy layer {name}, whose weights each rank would draw", "Run a batch through the model first"
            )
        is_embedding = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.weight.requires_grad
        if isinstance(module, nn.SyncBatchNorm):
            raise refusal(f"the SyncBatchNorm {name}, which pools all ranks' microbatches", "Use plain BatchNorm")
        elif is_embedding and module.sparse:
            raise refusal(f"the sparse gradients of {name}", "Give it sparse=False")
        elif is_embedding and module.max_norm is not None:
            raise refusal(f"the max_norm of {name}, which rescales only the rows that a rank looks up", _LEAVE_OUT)
        elif hasattr(module, "_orig_mod"):
            raise refusal(
                f"torch.compile of {name}, whose kernels depend on the shapes that a rank has seen", _LEAVE_OUT
            )


def _check_sharding(units: list[Unit]) -> None:
    """Refuses units whose copies are not on consecutive ranks, as Composer's mesh has them and the sums expect."""
    world_size = dist.get_world_size()
    for unit in units:
        expected = list(range(dist.get_global_rank() % unit.shards, world_size, unit.shards))
        replicas = [dist.get_global_rank()] if unit.replicas is None else get_process_group_ranks(unit.replicas)
        if replicas != expected:
            raise refusal("FSDP's process_group", "Use data_parallel_replicate_degree")
