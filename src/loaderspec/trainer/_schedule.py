"""A learning rate that warms up, stays, and decays at the end."""

import math
from typing import Literal

from composer.core import State, Time
from composer.optim import ComposerScheduler, LinearScheduler

from loaderspec._composer import convert_time
from loaderspec._errors import DataError, check_choice

# What is left of the decay, once a share of its time has passed.
_SHAPES = {
    "linear": lambda passed: 1 - passed,
    "cosine": lambda passed: (1 + math.cos(math.pi * passed)) / 2,
    "sqrt": lambda passed: 1 - math.sqrt(passed),
}


class WarmupStableDecayScheduler(ComposerScheduler):
    """The rate rises from 0 over `t_warmup`, stays, and falls to `alpha_f` times itself over the run's last `t_decay`.

    Only the decay depends on the run's length, so a checkpoint from before it suits a run of any other length.
    Times are Composer's, such as "100ba", and `shape` is the curve of the decay.
    """

    def __init__(
        self,
        t_warmup: str | Time,
        t_decay: str | Time = "0.1dur",
        alpha_f: float = 0.0,
        shape: Literal["linear", "cosine", "sqrt"] = "linear",
    ) -> None:
        check_choice("shape", shape, list(_SHAPES))
        self.t_warmup, self.t_decay, self.alpha_f, self.shape = t_warmup, t_decay, alpha_f, shape

    def __call__(self, state: State, ssr: float = 1.0) -> float:
        warmup, end = convert_time(self.t_warmup, state), convert_time("1dur", state, ssr)
        decay = convert_time(self.t_decay, state, ssr)
        if decay.unit != end.unit:
            raise DataError(f"t_decay is {self.t_decay}, and the run ends at {end}. Give it in that unit, or in dur.")
        rising = LinearScheduler(0.0, 1.0, warmup)(state) if warmup.value else 1.0
        passed = int(state.timestamp.get(end.unit)) - (end.value - decay.value)
        left = _SHAPES[self.shape](min(1, max(0, passed) / max(1, decay.value)))
        return min(rising, self.alpha_f + (1 - self.alpha_f) * left)
