"""Settings that a checkpoint holds too, and that so replace the given ones when it is loaded."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from composer.core import State

# What a run counts, or schedules, in attributes that its constructors also take.
_PROGRESS = ("last_epoch", "params", "initial_lr")


class Override(NamedTuple):
    """`owner` is the optimizer, scheduler, algorithm or callback whose setting it is, or None for the Trainer."""

    owner: object
    name: str
    label: str
    given: Any
    in_effect: Any

    def __str__(self) -> str:
        return f"{self.label} is given as {self.given!r}, but the checkpoint's {self.in_effect!r} is in effect"


class Settings:
    """Made before a load."""

    def __init__(self, state: State, has_seed: bool) -> None:
        # Kept, because SAM is about to hide the optimizer.
        self._state, self._optimizers, self._has_seed = state, list(state.optimizers), has_seed
        self._given = {(id(owner), label): value for owner, _, label, value in self._current()}

    def overrides(self) -> list[Override]:
        return [
            Override(owner, name, label, given, value)
            for owner, name, label, value in self._current()
            if (given := self._given.get((id(owner), label), value)) != value
        ]

    def _current(self) -> Iterator[tuple[object, str, str, Any]]:
        state = self._state
        if self._has_seed:
            yield None, "seed", "seed", state.rank_zero_seed
        for optimizer in self._optimizers:
            for index, group in enumerate(optimizer.param_groups):
                place = f" of group {index}" if index else ""
                for name, value in _plain(self._unscheduled(group, index)):
                    yield optimizer, name + place, f"optimizer.{name}{place}", value
        for owner in (*state.schedulers, *state.algorithms, *state.callbacks):
            attributes = {name: vars(owner).get(name) for name in inspect.signature(type(owner).__init__).parameters}
            for name, value in _plain(attributes):
                yield owner, name, f"{type(owner).__name__}.{name}", value

    def _unscheduled(self, group: dict[str, Any], index: int) -> dict[str, Any]:
        """A group's settings, with the rate that the schedulers start from, not the one that they have reached."""
        if not (schedulers := self._state.schedulers):
            return group
        base_rates = getattr(schedulers[0], "base_lrs", [])
        cycled = dict.fromkeys(("momentum", "betas") if "max_momentum" in group else ())
        return {**group, **cycled, "lr": base_rates[index] if index < len(base_rates) else group.get("initial_lr")}


def _plain(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        items = list(value) if isinstance(value, (list, tuple)) else [value]
        if name not in _PROGRESS and all(isinstance(item, (int, float, str)) for item in items):
            yield name, items if isinstance(value, (list, tuple)) else value
