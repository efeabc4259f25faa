"""Each row's part of a loss over tokens, for the models and the Trainer."""

import torch
from torch.nn import functional

# Logits are taken to float32 this many at a time, since all of a large vocabulary's would not fit.
_LOGITS_AT_ONCE = 1 << 24


def token_losses(logits: torch.Tensor, targets: torch.Tensor, ignored: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's summed cross-entropy, and its number of targets. The last axis of `logits` is the classes."""
    at_once = max(1, _LOGITS_AT_ONCE // logits.shape[-1])
    parts = zip(logits.flatten(0, -2).split(at_once), targets.flatten().long().split(at_once))
    losses = [
        functional.cross_entropy(some.float(), own, ignore_index=ignored, reduction="none") for some, own in parts
    ]
    return torch.cat(losses).view(len(targets), -1).sum(dim=1), (targets != ignored).reshape(len(targets), -1).sum(
        dim=1
    )
