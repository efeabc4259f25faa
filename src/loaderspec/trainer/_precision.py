"""The precision of a run that names none."""

from collections.abc import Mapping
from typing import Any

import torch


def default_precision(arguments: Mapping[str, Any]) -> str | None:
    """bf16 on a GPU that has it. None leaves it to Composer, which takes fp16 on a GPU and fp32 elsewhere."""
    device = arguments.get("device")
    if getattr(device, "name", device) not in (None, "gpu") or not torch.cuda.is_available():
        return None
    if torch.cuda.get_device_capability()[0] >= 8:
        return "amp_bf16"
    # Loss scaling, which fp16 needs, refuses weights that are in half precision themselves.
    is_half = any(item.requires_grad and item.element_size() == 2 for item in arguments["model"].parameters())
    return "fp32" if is_half else None
