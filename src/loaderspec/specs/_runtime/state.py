"""A Loader's saved state: its format, and whether it fits the Loader that is given it."""

from collections.abc import Mapping
from typing import Any

from loaderspec._errors import DataError, check_count, warn
from loaderspec.specs._contract import Change, Fingerprint, OwnData, as_saved, changes
from loaderspec.specs._order import ORDER_VERSION, OrderName
from loaderspec.specs._runtime.migration import ORDER, corrections_for, is_earlier, order_kind_of
from loaderspec.specs._runtime.source import Position, Source

STATE_VERSION = 1
# Goes up when a correction makes the same files give other rows or values.
READING_VERSION = 2
_REQUIRED = ("version", "order_version", "seed", "epoch", "rows", "done", "order", "fingerprint")


def write_state(position: Position, source: Source, fingerprint: Fingerprint, own_data: OwnData) -> dict[str, Any]:
    state = {
        "version": STATE_VERSION,
        "order_version": ORDER_VERSION,
        "reading_version": READING_VERSION,
        "seed": source.settings.seed,
        "epoch": position.epoch,
        "rows": position.rows,
        "done": position.done,
        "order": str(source.name),
        "order_kind": source.name.kind,
        "fingerprint": as_saved(fingerprint),
    }
    if_any = {"stream": position.stream_state, "earlier_plan": source.settings.earlier_plan}
    if_any["own_data"] = as_saved(own_data.facts) if any(own_data.facts.values()) else None
    return state | {key: value for key, value in if_any.items() if value is not None}


def check_state(
    state: Mapping[str, Any],
    position: Position,
    source: Source,
    fingerprint: Fingerprint,
    own_data: OwnData,
    strict: bool,
) -> Position:
    """Compares a state that was saved at `position` with the data, and returns the position to go on from."""
    found = list(changes(state["fingerprint"], fingerprint, source.drawn_by(position)))
    in_attributes = [] if found else list(own_data.changes(state.get("own_data", {})))
    found += in_attributes
    if not _has_order(state, source.name, position):
        found.append(Change(ORDER, state["order"], str(source.name)))
    corrections = corrections_for(state, source, found) if is_earlier(state) else []
    settled = {name for correction in corrections for name in correction.changes}
    found = [change for change in found if change.name not in settled]
    news = f"It was saved by release 0.1, and now {'; '.join(map(str, corrections))}. " if corrections else ""
    going_on = f"Going on from row {position.rows} of epoch {position.epoch}"
    if not found:
        if corrections:
            warn(f"This state's data is read otherwise. {news}{going_on}.")
        return position
    problem = f"The data has changed since this state was saved: {'; '.join(map(str, found))}. {news}"
    if strict:
        raise DataError(
            f"{problem}Resuming would lose or repeat rows. Restore what changed, or go on regardless with "
            "strict=False (for a Trainer or a YAML, strict_resume=False)."
            + " A fingerprint() method of your dataset would be compared in place of its attributes."
            * bool(in_attributes)
        )
    warn(f"{problem}{going_on}: it may lose or repeat rows.")
    return position._replace(stream_state=None)


def saved_position(state: Mapping[str, Any]) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError("This is not a Loader's state: it has no 'version'. Pass what state_dict() returned.")
    known = {"version": STATE_VERSION, "order_version": ORDER_VERSION, "reading_version": READING_VERSION}
    for name, version in known.items():
        if state.get(name, version) != version:
            raise DataError(
                f"This state has {name.replace('_', ' ')} {state[name]}, and this release reads {version}. "
                "Upgrade loaderspec."
            )
    if missing := [key for key in _REQUIRED if key not in state]:
        raise DataError(f"This Loader state lacks {', '.join(missing)}. Pass all that state_dict() returned.")
    epoch, rows = (check_count(f"The state's {key}", state[key], least=0) for key in ("epoch", "rows"))
    return Position(epoch, rows, state.get("stream"), state["done"])


def _has_order(state: Mapping[str, Any], name: OrderName, position: Position) -> bool:
    """Within an epoch the order must be the same. Between two, it need only be of the same kind."""
    if state["order"] == str(name):
        return True
    return order_kind_of(state, name) == name.kind and bool(name.detail) and (position.rows == 0 or position.done)
