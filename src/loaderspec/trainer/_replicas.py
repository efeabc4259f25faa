"""Keeping tensors alike that every rank has a whole copy of, where DDP does not."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from composer.utils import dist

_BUCKET_BYTES = 8 << 20
# From this size on, copying a tensor into a bucket costs more than a message of its own.
_SENT_ALONE_BYTES = 2 << 20


def saved_buffers(model: torch.nn.Module) -> list[torch.Tensor]:
    """Returns the buffers that a checkpoint holds. The others are caches, whose sizes may differ between ranks."""
    return [
        buffer
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]


def take_rank_zeros(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Overwrites every rank's tensors with the values that rank 0 has."""
    _in_buckets(tensors, device, lambda flat: dist.broadcast(flat.view(torch.uint8), src=0))


def sum_in_place(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    """Overwrites every rank's tensors with their sums over the ranks."""
    _in_buckets(tensors, device, dist.all_reduce)


def on_any_rank(flags: Sequence[bool], device: torch.device) -> list[bool]:
    """Returns, for each flag, whether some rank has set it."""
    found = torch.tensor(flags, dtype=torch.uint8, device=device)
    if flags:
        dist.all_reduce(found, reduce_operation="MAX")
    return found.bool().tolist()


def drop_unused_gradients(parameters: Sequence[torch.Tensor], used: set[torch.Tensor], device: torch.device) -> None:
    """Leaves no gradient on a parameter that no rank has among its `used`."""
    for parameter, is_used in zip(parameters, on_any_rank([item in used for item in parameters], device)):
        parameter.grad = parameter.grad if is_used else None


def average_gradients(parameters: Sequence[torch.Tensor], device: torch.device) -> None:
    """Does what DDP does at the end of a backward pass. A parameter that no rank has used keeps no gradient."""
    if dist.get_world_size() == 1:
        return
    gradients = []
    for parameter, is_used in zip(parameters, on_any_rank([item.grad is not None for item in parameters], device)):
        if is_used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad.div_(dist.get_world_size()))
    sum_in_place((gradient for gradient in gradients if not gradient.is_sparse), device)
    for gradient in gradients:
        if gradient.is_sparse:
            dist.all_reduce(gradient)


@torch.no_grad()
def _in_buckets(
    tensors: Iterable[torch.Tensor], device: torch.device, collective: Callable[[torch.Tensor], None]
) -> None:
    if dist.get_world_size() == 1:
        return
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous() and bucket[0].device.type == device.type:
            collective(bucket[0].view(-1))
            continue
        flat = torch.cat([tensor.reshape(-1).to(device) for tensor in bucket])
        collective(flat)
        for tensor, values in zip(bucket, flat.split([tensor.numel() for tensor in bucket])):
            tensor.copy_(values.view(tensor.shape))


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yields groups of one dtype, so that many small tensors travel in one message."""
    filling: dict[torch.dtype, list[torch.Tensor]] = {}
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors:
        if tensor.nbytes >= _SENT_ALONE_BYTES:
            yield [tensor]
            continue
        filling.setdefault(tensor.dtype, []).append(tensor)
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
        if sizes[tensor.dtype] >= _BUCKET_BYTES:
            del sizes[tensor.dtype]
            yield filling.pop(tensor.dtype)
    yield from filling.values()
