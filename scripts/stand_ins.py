"""Running FSDP on CPUs, for the tests, the soak and the benchmarks."""

import os

import torch
from torch import nn
from torch.distributed.fsdp import _init_utils


def stand_in_for_gpus(version=1):
    """In a forked rank, lets Composer's FSDP1 or FSDP2, and tensor parallelism, run on gloo."""
    os.environ["FSDP_VERSION"] = str(version)
    torch.cuda.current_device = lambda: torch.device("cpu")
    _init_utils._check_module_states_for_sync_module_states = lambda states: None
    to_empty = nn.Module.to_empty
    nn.Module.to_empty = lambda module, device, **options: to_empty(module, device="cpu", **options)
    scatter = torch.distributed.reduce_scatter_tensor

    def scatter_mean(output, input, op=torch.distributed.ReduceOp.SUM, group=None, async_op=False):
        """Gloo would sum."""
        scatter(output, input, group=group)
        if op == torch.distributed.ReduceOp.AVG:
            output /= torch.distributed.get_world_size(group)

    torch.distributed.reduce_scatter_tensor = scatter_mean
