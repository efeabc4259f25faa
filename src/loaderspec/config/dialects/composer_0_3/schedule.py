"""Composer 0.3's learning-rate rules.

Composer's later schedulers cannot express them: those share one interval, ramp only from 0, and run a step late.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from composer.core import State

from loaderspec._errors import DataError

_KEYS = {
    "constant": (),
    "step": ("step_size", "gamma"),
    "multistep": ("milestones", "gamma"),
    "exponential": ("gamma",),
    "cosine_decay": ("T_max", "alpha_f"),
    "cosine_warmrestart": ("T_0", "T_mult", "alpha_f"),
    "warmup": ("warmup_iters", "warmup_factor", "warmup_method"),
}


class OldSchedule:
    """A scheduler that multiplies several of Composer 0.3's schedules.

    Args:
        parts: The schedules, as `loaderspec migrate` writes them.
        ratio: The factor by which every schedule but the warmup is stretched.
    """

    def __init__(self, parts: Sequence[Mapping[str, Any]], ratio: float = 1.0) -> None:
        for part in parts:
            if set(part) != {"name", "interval", *_KEYS.get(part.get("name", ""), ("a known name",))}:
                raise DataError(f"{dict(part)} is not a part of a schedule. Each has a name, an interval and: {_KEYS}.")
        self.parts, self.ratio = parts, ratio

    def __call__(self, state: State) -> float:
        # Composer asks for the next step's rate before it moves the clock on, except when it builds the scheduler.
        step = int(state.timestamp.batch) + bool(state.schedulers)
        epoch_steps = len(state.train_dataloader)

        def unit(part: Mapping[str, Any]) -> int:
            return epoch_steps if part["interval"] == "epoch" else 1

        def ticks(part: Mapping[str, Any], time: str) -> int:
            counts = {name: int(count) for count, name in re.findall(r"(\d+)(ep|ba)", time)}
            return (counts.get("ep", 0) * epoch_steps + counts.get("ba", 0)) // unit(part)

        warmup = sum(ticks(part, part["warmup_iters"]) * unit(part) for part in self.parts if part["name"] == "warmup")
        result = 1.0
        for part in self.parts:
            name, tick, paused = part["name"], step // unit(part), -(-warmup // unit(part))
            if name == "warmup" and tick < paused:
                rise = tick / paused if part["warmup_method"] == "linear" else 0
                result *= part["warmup_factor"] + (1 - part["warmup_factor"]) * rise
            elif name == "step":
                result *= part["gamma"] ** (tick // max(1, int(ticks(part, part["step_size"]) * self.ratio)))
            elif name == "multistep":
                result *= part["gamma"] ** sum(tick >= int(ticks(part, at) * self.ratio) for at in part["milestones"])
            elif name == "exponential":
                result *= part["gamma"] ** (max(0, tick - paused) / self.ratio)
            elif name == "cosine_decay":
                length = int((ticks(part, part["T_max"]) + paused) * self.ratio) - paused
                result *= _cosine(max(0, tick - paused) / max(1, length), part["alpha_f"])
            elif name == "cosine_warmrestart":
                period = max(1, int(ticks(part, part["T_0"]) * self.ratio))
                tick = tick % period if part["T_mult"] == 1 else tick
                while tick >= period:
                    tick, period = tick - period, period * part["T_mult"]
                result *= _cosine(tick / period, part["alpha_f"])
        return result


def _cosine(progress: float, floor: float) -> float:
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2
