"""Settings that a checkpoint holds too. Loading replaces the given ones, so those that changed are set again."""

import copy
import inspect
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from unittest.mock import patch

from composer.core import State, TimeUnit
from composer.utils import ensure_tuple
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from loaderspec._secrets import without_secrets
from loaderspec.specs._contract import digest

# Constructors take these too, but they hold a run's progress and are no settings.
_PROGRESS = ("last_epoch", "params", "initial_lr")
_SCHEDULE, _DURATION = "the schedule", "max_duration"


class Override(NamedTuple):
    """A given setting that the checkpoint's has replaced. Its `owner` is None if it is the Trainer's own."""

    owner: object
    name: str
    label: str
    given: Any
    in_effect: Any

    def __str__(self) -> str:
        return f"{self.label} is given as {self.given!r}, but the checkpoint's {self.in_effect!r} is in effect"


class GivenSettings:
    """The settings of the optimizer, schedulers, algorithms and callbacks, noted before a load replaces them."""

    def __init__(self, state: State, arguments: Mapping[str, Any]) -> None:
        # The optimizers are kept, because SAM is about to hide them.
        self._state, self._optimizers = state, list(state.optimizers)
        self._has_seed = arguments.get("seed") is not None
        self._groups = [dict(group) for optimizer in self._optimizers for group in optimizer.param_groups]
        self._attributes = {id(owner): dict(vars(owner)) for owner in self._owners}
        self.given = {label: value for _, _, label, value in self._current()}
        schedulers = ensure_tuple(arguments.get("schedulers"))
        self._unstepped = {
            item: copy.deepcopy(item.state_dict())
            for item in schedulers
            if isinstance(item, LRScheduler) and item.last_epoch <= 0
        }
        described = [(type(item).__name__, _described(item)) for item in schedulers]
        # The addresses of functions differ from run to run, and are left out.
        self.given[_SCHEDULE] = re.sub(r" at 0x\w+", "", repr([described, arguments.get("scale_schedule_ratio", 1.0)]))
        self.given[_DURATION] = str(state.max_duration)
        self._is_rate_stale = False

    @property
    def _owners(self) -> list[Any]:
        return [*self._state.schedulers, *self._state.algorithms, *self._state.callbacks]

    @property
    def recorded(self) -> dict[str, Any]:
        """What a checkpoint keeps of the settings, to notice a change. Text is hashed, since it may be a secret."""
        hashed = {
            label: digest(value) if isinstance(value, (str, list)) else value for label, value in self.given.items()
        }
        return without_secrets(hashed)

    def has_same_duration(self, saved: Mapping[str, Any] | None) -> bool:
        return saved is None or saved.get(_DURATION) == self.recorded[_DURATION]

    def put_into_effect(self, saved: Mapping[str, Any] | None, has_trained: bool) -> list[Override]:
        """Sets those that differ from what the checkpoint's run was given, and returns those that cannot be set.

        What the run itself has changed stays. If the checkpoint does not say what was given, that cannot be told apart
        in an algorithm or a callback, so theirs stay too.
        """
        kept, recorded = [], self.recorded
        for owner, name, label, value in list(self._current()):
            given = self.given.get(label, value)
            is_as_before = saved is not None and saved.get(label) == recorded.get(label)
            if given == value or (owner is not None and is_as_before):
                continue
            is_scheduler = any(owner is item for item in self._state.schedulers)
            if any(owner is item for item in self._optimizers):
                self._set_in_groups(label)
            elif owner is not None and (saved is not None or is_scheduler):
                setattr(owner, name, self._attributes[id(owner)][name])
                self._is_rate_stale |= is_scheduler
            else:
                kept.append(Override(owner, name, label, given, value))
        if saved is not None and has_trained:
            self._is_rate_stale |= any(saved.get(key) != recorded[key] for key in (_SCHEDULE, _DURATION))
        return kept

    def _set_in_groups(self, label: str) -> None:
        name, _, number = label.removeprefix("optimizer.").partition(" of group ")
        index = int(number or 0)
        group, given = self._optimizers[0].param_groups[index], self._groups[index]
        if name != "lr":
            group[name] = given[name]
            return
        group.update(lr=given["lr"], initial_lr=self.given[label])
        for scheduler in self._state.schedulers:
            if hasattr(scheduler, "base_lrs"):
                scheduler.base_lrs[index] = self.given[label]
        self._is_rate_stale = True

    def reschedule(self, unit: TimeUnit | None) -> None:
        """Puts a changed schedule where it would be, had it been given from the start."""
        state, clock, is_stale, self._is_rate_stale = self._state, self._state.timestamp, self._is_rate_stale, False
        if not (is_stale and int(clock.batch) and state.schedulers):
            return
        steps = int(clock.get(unit or TimeUnit.BATCH))
        # torch warns of a scheduler that steps before its optimizer has.
        with warnings.catch_warnings(action="ignore"):
            self._replay(steps)
            for scheduler in state.schedulers:
                if isinstance(scheduler, LambdaLR) and scheduler not in self._unstepped:
                    scheduler.last_epoch = steps - 1
                    # Composer's go by the clock, which it moves after it has stepped them.
                    with patch.object(state, "timestamp", clock.copy(batch=int(clock.batch) - 1)):
                        scheduler.step()

    def _replay(self, steps: int) -> None:
        """Steps torch's schedulers again from the start, since they work out each rate from the one before."""
        for scheduler, unstepped in self._unstepped.items():
            scheduler.load_state_dict(copy.deepcopy(unstepped))
        for group, given in zip(self._optimizers[0].param_groups, self._groups if self._unstepped else ()):
            group.update({name: value for name, value in given.items() if name != "params"})
        for scheduler in (item for _ in range(steps) for item in self._unstepped):
            scheduler.step()

    def _current(self) -> Iterator[tuple[object, str, str, Any]]:
        state = self._state
        if self._has_seed:
            yield None, "seed", "seed", state.rank_zero_seed
        for optimizer in self._optimizers:
            for index, group in enumerate(optimizer.param_groups):
                place = f" of group {index}" if index else ""
                for name, value in _plain(self._unscheduled(group, index)):
                    yield optimizer, name + place, f"optimizer.{name}{place}", value
        for owner in self._owners:
            attributes = {name: vars(owner).get(name) for name in inspect.signature(type(owner).__init__).parameters}
            for name, value in _plain(attributes):
                yield owner, name, f"{type(owner).__name__}.{name}", value

    def _unscheduled(self, group: dict[str, Any], index: int) -> dict[str, Any]:
        """Returns a group's settings, with the rate that the schedulers start from in place of the current one."""
        if not (schedulers := self._state.schedulers):
            return group
        base_rates = getattr(schedulers[0], "base_lrs", [])
        cycled = dict.fromkeys(("momentum", "betas") if "max_momentum" in group else ())
        return {**group, **cycled, "lr": base_rates[index] if index < len(base_rates) else group.get("initial_lr")}


def _described(scheduler: Any) -> dict[str, Any]:
    if isinstance(scheduler, LRScheduler):
        return scheduler.state_dict()
    return {name: str(value) for name, value in getattr(scheduler, "__dict__", {}).items() if not callable(value)}


def _plain(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        items = list(value) if isinstance(value, (list, tuple)) else [value]
        if name not in _PROGRESS and all(isinstance(item, (int, float, str)) for item in items):
            yield name, items if isinstance(value, (list, tuple)) else value
