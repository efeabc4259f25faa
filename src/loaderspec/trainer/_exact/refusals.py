"""What `bit_exact` cannot make exact, found before the first step."""

from collections.abc import Iterator, Mapping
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

# What is refused and why, then what to do about it.
_Fault = tuple[str, str]


def refusal(fault: str, remedy: str) -> DataError:
    return DataError(f"bit_exact cannot be kept with {fault}. {remedy}, or set bit_exact to false.")


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuses the arguments that Composer would act on, or fail on, before there is a state to look at."""
    for fault in _faults_in_arguments(arguments):
        raise refusal(*fault)


def check_run(state: State, units: list[Unit], has_microbatch_size: bool) -> None:
    for fault in (
        *_faults_in_data(state, has_microbatch_size),
        *_faults_in_algorithms(state),
        *_faults_in_model(state),
        *_faults_in_sharding(units),
    ):
        raise refusal(*fault)


def check_machines_alike(state: State) -> None:
    device = device_of(state)
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    own = f"torch {torch.__version__} on {kind} with microbatches of {state.device_train_microbatch_size}"
    first, *others = dist.all_gather_object(own)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            raise refusal(f"ranks that differ: rank 0 has {first}, and rank {rank} has {theirs}", "Make them alike")


def _faults_in_arguments(arguments: Mapping[str, Any]) -> Iterator[_Fault]:
    if arguments.get("device_train_microbatch_size") == "auto":
        yield "device_train_microbatch_size auto, which goes by each device's memory", "Give a number"
    given = arguments.get("parallelism_config") or {}
    parallelism = given if isinstance(given, Mapping) else vars(given)
    if parallelism.get("tp") is not None:
        yield "tensor parallelism, which cuts up each layer's sums by rank", _LEAVE_OUT
    sharding = parallelism.get("fsdp") or {}
    for option, (refused, why) in _FSDP_OPTIONS.items():
        if (sharding if isinstance(sharding, Mapping) else vars(sharding)).get(option) is refused:
            yield f"FSDP's {option} set to {refused}, {why}", _LEAVE_OUT
    if arguments.get("compile_config") is not None or hasattr(arguments.get("model"), "_orig_mod"):
        yield "torch.compile, whose kernels depend on the shapes that a rank has seen", _LEAVE_OUT
    if arguments.get("precision") in (Precision.AMP_FP8, Precision.AMP_FP8.value):
        yield "amp_fp8, whose scales depend on the microbatches that a rank has seen", "Use amp_bf16"


def _faults_in_data(state: State, has_microbatch_size: bool) -> Iterator[_Fault]:
    if not isinstance(loader := state.train_dataloader, Loader):
        yield f"a {type(loader).__name__} as training data, which deals out its own rows", "Pass a spec"
    elif isinstance(loader.dataset, Stream) and loader.dataset.sharded:
        yield "a sharded stream, whose batches depend on the ranks", "Let every rank read the whole stream"
    if not has_microbatch_size:
        yield "the default microbatch, which is a rank's share", "Give device_train_microbatch_size"


def _faults_in_algorithms(state: State) -> Iterator[_Fault]:
    for algorithm in state.algorithms:
        name = type(algorithm).__name__
        if isinstance(algorithm, algorithms.SAM):
            yield f"{name}, which takes a norm of its own between two passes", _LEAVE_OUT
        elif isinstance(algorithm, algorithms.GyroDropout):
            yield f"{name}, which counts the microbatches that a rank has run", _LEAVE_OUT
        elif isinstance(algorithm, algorithms.ChannelsLast) and state.fsdp_enabled:
            yield f"{name} under FSDP, which lays weights out in its own way", _LEAVE_OUT
        elif isinstance(algorithm, algorithms.ColOut) and algorithm.batch:
            yield f"{name}, which works on a rank's whole batch", "Give it batch=False"
        elif isinstance(algorithm, _ON_A_RANKS_BATCH):
            yield f"{name}, which works on a rank's whole batch", _LEAVE_OUT
        elif algorithm.backwards_create_graph:
            yield f"{name}, which differentiates a rank's own gradient", _LEAVE_OUT


def _faults_in_model(state: State) -> Iterator[_Fault]:
    for name, module in state.model.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            yield f"the lazy layer {name}, whose weights each rank would draw", "Run a batch through the model first"
            continue
        is_embedding = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.weight.requires_grad
        if isinstance(module, nn.SyncBatchNorm):
            yield f"the SyncBatchNorm {name}, which pools all ranks' microbatches", "Use plain BatchNorm"
        elif is_embedding and module.sparse:
            yield f"the sparse gradients of {name}", "Give it sparse=False"
        elif is_embedding and module.max_norm is not None:
            yield f"the max_norm of {name}, which rescales only the rows that a rank looks up", _LEAVE_OUT
        elif hasattr(module, "_orig_mod"):
            yield f"torch.compile of {name}, whose kernels depend on the shapes that a rank has seen", _LEAVE_OUT


def _faults_in_sharding(units: list[Unit]) -> Iterator[_Fault]:
    """Finds units whose copies are not on consecutive ranks, as Composer's mesh has them and the sums expect."""
    world_size = dist.get_world_size()
    for unit in units:
        expected = list(range(dist.get_global_rank() % unit.shards, world_size, unit.shards))
        replicas = [dist.get_global_rank()] if unit.replicas is None else get_process_group_ranks(unit.replicas)
        if replicas != expected:
            yield "FSDP's process_group", "Use data_parallel_replicate_degree"
