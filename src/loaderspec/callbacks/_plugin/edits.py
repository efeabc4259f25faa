"""Noticing that a tensor has been written to."""

import zlib

import torch


def edit_mark(tensor: torch.Tensor, compares_values: bool) -> tuple[int, int]:
    """Changes with every write that torch counts. Those through `.data` or NumPy show only in the values."""
    if not compares_values or tensor.layout != torch.strided:
        return tensor._version, 0
    return tensor._version, zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
