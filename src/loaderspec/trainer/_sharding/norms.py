"""The norm of a sharded model's gradient, and clipping by it."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from composer.core import State

from loaderspec._composer import device_of
from loaderspec.trainer._sharding.shards import first_copies, local_part

_MOST_GATHERED_BYTES = 64 << 20


@torch.no_grad()
def clip_gradients(state: State, kind: str, threshold: float, to_the_bit: bool) -> None:
    """Clips by "norm" or by "value", as torch does on one device."""
    gradients = [local_part(item.grad) for item in state.model.parameters() if item.grad is not None]
    if kind == "value":
        for gradient in gradients:
            gradient.clamp_(-threshold, threshold)
        return
    norm = _norm_to_the_bit(state) if to_the_bit else gradient_norm(state)
    if gradients:
        torch._foreach_mul_(gradients, torch.clamp(threshold / (norm + 1e-6), max=1.0))


def gradient_norm(state: State) -> torch.Tensor:
    """Returns the whole gradient's norm from one sum over the ranks, whose rounding depends on the sharding."""
    own = [part for part in _own_gradients(state) if len(part)]
    square = torch.nn.utils.get_total_norm(own).to(device_of(state), torch.float64).square()
    dist.all_reduce(square)
    return square.sqrt().float()


def _own_gradients(state: State) -> list[torch.Tensor]:
    """Returns this rank's stretch of each parameter's flattened gradient. Only one rank has each value."""
    counted = first_copies(state)
    return [
        local_part(item.grad).reshape(-1)
        if item in counted and item.grad is not None
        else local_part(item).new_empty(0)
        for item in state.model.parameters()
    ]


def _norm_to_the_bit(state: State) -> torch.Tensor:
    """Puts each parameter's gradient together on one rank, so that torch's own norm sees what it sees on one device."""
    own, device, world_size = _own_gradients(state), device_of(state), dist.get_world_size()
    gathered = torch.empty(world_size * len(own), dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(gathered, torch.tensor([part.nbytes for part in own], device=device))
    sizes = gathered.view(world_size, -1).cpu()
    totals = sizes.sum(dim=0).tolist()
    norms = torch.zeros(len(own), dtype=torch.float64, device=device)
    for by_receiver in _rounds(totals, world_size):
        mine = by_receiver[dist.get_rank()]
        sent = torch.cat([own[at].view(torch.uint8) for theirs in by_receiver for at in theirs])
        received = sent.new_empty(int(sizes[:, mine].sum()))
        sent_sizes = [sum(own[at].nbytes for at in theirs) for theirs in by_receiver]
        dist.all_to_all_single(received, sent, sizes[:, mine].sum(dim=1).tolist(), sent_sizes)
        pieces = received.split(sizes[:, mine].flatten().tolist()) if mine else ()
        for place, at in enumerate(mine):
            [norms[at]] = torch._foreach_norm([torch.cat(pieces[place :: len(mine)]).view(own[at].dtype)])
    dist.all_reduce(norms)
    return torch.nn.utils.get_total_norm([norm.to(part.dtype) for norm, part, size in zip(norms, own, totals) if size])


def _rounds(sizes: Sequence[int], world_size: int) -> Iterator[list[list[int]]]:
    """Yields, round by round, the parameters that each rank receives: at most a shard's worth, or else just one."""
    room = min(_MOST_GATHERED_BYTES, sum(sizes) // world_size)
    groups: list[list[int]] = []
    filled = 0
    for at, size in enumerate(sizes):
        if size and (not groups or filled + size > room):
            groups.append([])
            filled = 0
        if size:
            groups[-1].append(at)
            filled += size
    groups += [[] for _ in range(-len(groups) % world_size)]
    return (groups[first : first + world_size] for first in range(0, len(groups), world_size))
