"""The format of a Loader's saved state."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from loaderspec._errors import DataError, check_count
from loaderspec.specs._contract import Fingerprint, OwnData, as_saved, fingerprint_of
from loaderspec.specs._order import ORDER_VERSION
from loaderspec.specs._runtime.source import Position, Source
from loaderspec.specs._steering import Sources, is_timed, next_tokens, write_course

# The second is that of a run that has been steered, which a release that knows only the first would misread.
STATE_VERSIONS = 1, 2
# Goes up when a correction makes the same files give other rows or values.
READING_VERSION = 2
_REQUIRED = ("version", "order_version", "seed", "epoch", "rows", "done", "order", "fingerprint")


class Identity:
    """What a dataset and its sources are known by. Make it before a run can change a user's attributes."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.own_data, self.sources = dataset, OwnData(dataset), Sources(dataset)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.dataset)

    def sources_in(self, source: Source) -> list[Any]:
        return self.sources.listed(self.fingerprint, self.own_data, source.names is not None)


def write_state(position: Position, source: Source, identity: Identity) -> dict[str, Any]:
    settings, course = source.settings, source.course_in(position.epoch)
    state = {
        "version": STATE_VERSIONS[bool(course and course.history)],
        "order_version": ORDER_VERSION,
        "reading_version": READING_VERSION,
        "seed": settings.seed,
        "epoch": position.epoch,
        "rows": position.rows,
        "done": position.done,
        "order": str(source.name),
        "order_kind": source.name.kind,
        "fingerprint": as_saved(identity.fingerprint),
        "batch_size": settings.batch_size,
    }
    mark, epochs = source.numbering.mark_at(position.epoch, position.rows, position.done), source.epochs
    if_any = {
        "next_step": mark and list(map(int, mark)),
        "epoch_rows": epochs and epochs.size,
        "excluded": len(settings.excluded) or None,
        "stream": position.stream_state,
        "earlier_plan": settings.earlier_plan,
        "own_data": as_saved(identity.own_data.facts) if any(identity.own_data.facts.values()) else None,
    }
    if course is not None:
        assert source.planner is not None
        orders = list(map(source.planner.order_name, course.tracks))
        cutting = {
            "first_end": epochs and epochs.first_end,
            "drop_last": source.spec.drop_last,
            "clock": timing_of(source),
        }
        if_any["course"] = write_course(course, identity.sources_in(source), orders, state["fingerprint"]) | cutting
    return state | {key: value for key, value in if_any.items() if value is not None}


def timing_of(source: Source) -> list[Any]:
    """Returns all beside the spec that decides where stages with times start. A state keeps it, to notice a change."""
    planner, settings = source.planner, source.settings
    if planner is None or not is_timed(planner.schedule):
        return []
    clock = settings.clock
    return [clock.duration, next_tokens(planner.schedule, clock), settings.cut, *(clock.estimate or ())[:2]]


def saved_position(state: Mapping[str, Any]) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError("This is not a Loader's state: it has no 'version'. Pass what state_dict() returned.")
    known = {"version": STATE_VERSIONS, "order_version": (ORDER_VERSION,), "reading_version": (READING_VERSION,)}
    for name, versions in known.items():
        if state.get(name, versions[0]) not in versions:
            raise DataError(
                f"This state has {name.replace('_', ' ')} {state[name]}, and this release reads {versions[-1]}. "
                "Upgrade loaderspec."
            )
    if missing := [key for key in _REQUIRED if key not in state]:
        raise DataError(f"This Loader state lacks {', '.join(missing)}. Pass all that state_dict() returned.")
    epoch, rows = (check_count(f"The state's {key}", state[key], least=0) for key in ("epoch", "rows"))
    return Position(epoch, rows, state.get("stream"), state["done"])
