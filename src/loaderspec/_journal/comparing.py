"""Finding the first step at which two runs part, and what parted there."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from loaderspec._errors import DataError
from loaderspec._journal.layout import BY_MODULE, HAS_ROWS, HAS_VALUES, IS_SKIPPED
from loaderspec._journal.reading import Journal, Start

# Without bit_exact, two losses differ if they are further apart than this share.
_LOSS_TOLERANCE = 0.01
_STEPS_AT_ONCE = 1 << 16
# These settings change no step.
_IDLE = re.compile(
    r"(run_name|save_|load_|autoresume|strict_resume|log|console|progress_bar|python_log|auto_log|profiler|variables"
    r"|eval_|global_eval|device_eval|dist_timeout|Progress|\w+(Logger|Saver|Monitor)\.)"
    r"|.*\b(num_workers|prefetch_factor|persistent_workers|pin_memory)$"
)
# These change a step's rounding and its random draws, unless a run is bit_exact.
_LAYOUT = re.compile(r"world size|device_train_microbatch_size|fsdp_config|tp_config|parallelism_config")


class Parting(NamedTuple):
    """How two runs compare.

    Attributes:
        step: The first at which they part, or None.
        compared: The first and the last step that both journals have.
        cause: "skipped", "data", "setting" or "arithmetic".
        differs: What differed at that step: "skipped", "rows", "values", "loss", or any of `BY_MODULE`.
        modules: Those whose first checksum to differ did, in the model's order.
        module: The last of those, at which the backward pass began to differ, unless the forward pass already had.
        losses: Each run's at that step, or None where it was skipped.
        settings, data, environment: What differs between the runs at that step, as both values by name.
        is_exact: Whether both runs were bit_exact there, or else in all steps.
    """

    step: int | None
    compared: tuple[int, int]
    is_exact: bool
    cause: str | None = None
    differs: tuple[str, ...] = ()
    module: str | None = None
    modules: tuple[str, ...] = ()
    losses: tuple[float | None, ...] = ()
    settings: Mapping[str, list[Any]] = {}
    data: Mapping[str, list[Any]] = {}
    environment: Mapping[str, list[Any]] = {}


def compare(first: Journal, second: Journal) -> Parting:
    if not (stretches := list(_in_common(first, second))):
        spans = (
            f"{journal.run} has steps {journal.starts[0].first} to {journal.stop - 1}" for journal in (first, second)
        )
        raise DataError(f"The runs have no step in common: {', and '.join(spans)}.")
    compared = stretches[0][2].start, stretches[-1][2].stop - 1
    for ours, theirs, steps in stretches:
        heeds_loss = _heeds_loss(ours, theirs)
        for begin in steps[::_STEPS_AT_ONCE]:
            some = range(begin, min(steps.stop, begin + _STEPS_AT_ONCE))
            records = [start.steps[some.start - start.first : some.stop - start.first] for start in (ours, theirs)]
            found = differences_in(records[0], records[1], ours.facts["modules"], theirs.facts["modules"], heeds_loss)
            if len(parted := np.flatnonzero(np.any([each.any(axis=1) for each in found.values()], axis=0))):
                at = int(parted[0])
                one_step = {name: each[at] for name, each in found.items()}
                return _parting(some[at], compared, ours, theirs, one_step)
    is_exact = all(_are_exact(ours, theirs) for ours, theirs, _ in stretches)
    settings = _differing(*map(_settings_of, stretches[-1][:2]))
    return Parting(
        None, compared, is_exact, settings={name: both for name, both in settings.items() if not _LAYOUT.match(name)}
    )


def _in_common(first: Journal, second: Journal) -> Iterator[tuple[Start, Start, range]]:
    """Yields each stretch of steps that one start of each run has made, in order."""
    for ours in first.starts:
        for theirs in second.starts:
            if steps := range(max(ours.first, theirs.first), min(ours.stop, theirs.stop)):
                yield ours, theirs, steps


def _are_exact(ours: Start, theirs: Start) -> bool:
    return bool(ours.facts["modules"] and theirs.facts["modules"])


def _heeds_loss(ours: Start, theirs: Start) -> bool:
    """Whether another loss is a parting. Runs that differ only in their ranks or microbatches drift apart anyway."""
    differing = _differing(_settings_of(ours), _settings_of(theirs))
    return not differing or not all(map(_LAYOUT.match, differing))


def differences_in(
    ours: np.ndarray, theirs: np.ndarray, our_modules: list[str], their_modules: list[str], heeds_loss: bool
) -> dict[str, np.ndarray]:
    """Marks what differs between two arrays of steps, by step and then by each module that both have."""
    both, either = ours["flags"] & theirs["flags"], ours["flags"] | theirs["flags"]
    is_trained = (either & IS_SKIPPED == 0)[:, None]
    found = {"skipped": ((both ^ either) & IS_SKIPPED != 0)[:, None]}
    other_values = (both & HAS_VALUES != 0) & (ours["values"] != theirs["values"])
    # Other numbers for the same values, as in a copy of the data that lacks its first rows, are no difference.
    other_rows = (both & HAS_ROWS != 0) & (ours["rows"] != theirs["rows"]) & (other_values | (both & HAS_VALUES == 0))
    found |= {"rows": other_rows[:, None], "values": other_values[:, None]}
    is_exact = bool(our_modules and their_modules)
    are_alike = np.isclose(ours["loss"], theirs["loss"], 0 if is_exact else _LOSS_TOLERANCE, 0, equal_nan=True)
    found["loss"] = ~are_alike[:, None] & is_trained & (is_exact or heeds_loss)
    shared = [name for name in our_modules if name in set(their_modules)]
    own, other = ([modules.index(name) for name in shared] for modules in (our_modules, their_modules))
    for kind, name in enumerate(BY_MODULE):
        found[name] = (ours["modules"][:, kind, own] != theirs["modules"][:, kind, other]) & is_trained
    return found


def _parting(step: int, compared: tuple[int, int], ours: Start, theirs: Start, found: dict[str, np.ndarray]) -> Parting:
    differs, is_exact = tuple(name for name, each in found.items() if each.any()), _are_exact(ours, theirs)
    shared = [name for name in ours.facts["modules"] if name in theirs.facts["modules"]]
    first_kind = next((found[name] for name in BY_MODULE if name in differs), ())
    modules = tuple(name for name, is_other in zip(shared, first_kind) if is_other)
    settings = _differing(_settings_of(ours), _settings_of(theirs))
    layout = {name: settings.pop(name) for name in list(settings) if _is_only_layout(name, is_exact)}
    cause = "data" if {"rows", "values"} & set(differs) else "setting" if settings else "arithmetic"
    records = [start.steps[step - start.first] for start in (ours, theirs)]
    return Parting(
        step,
        compared,
        is_exact,
        "skipped" if "skipped" in differs else cause,
        differs,
        module=modules[-1] if modules and (len(modules) == 1 or "loss" not in differs) else None,
        modules=modules,
        losses=tuple(None if record["flags"] & IS_SKIPPED else float(record["loss"]) for record in records),
        settings=settings,
        data=_differing(*(_data_of(start) for start in (ours, theirs))) if cause == "data" else {},
        environment=layout | _differing(*(_environment_of(start) for start in (ours, theirs))),
    )


def _is_only_layout(name: str, is_exact: bool) -> bool:
    return bool(_LAYOUT.match(name)) and not (is_exact and name == "device_train_microbatch_size")


def _settings_of(start: Start) -> dict[str, Any]:
    settings = {**start.facts["settings"], "world size": start.facts["world_size"]}
    return {name: value for name, value in settings.items() if not _IDLE.match(name)}


def _data_of(start: Start) -> dict[str, Any]:
    return dict(_flattened((start.facts.get("loader") or {}).get("fingerprint", {})))


def _environment_of(start: Start) -> dict[str, Any]:
    return {**start.facts["versions"], "devices": start.facts.get("devices")}


def _flattened(facts: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in facts.items():
        yield from _flattened(value, f"{prefix}{name}: ") if isinstance(value, Mapping) else [(prefix + name, value)]


def _differing(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {
        name: [ours.get(name), theirs.get(name)] for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)
    }
