"""A Loader's saved state: its format, and whether it fits the Loader that is given it."""

from collections.abc import Mapping
from typing import Any

from loaderspec._errors import DataError, check_count, warn
from loaderspec.specs._contract import Fingerprint, as_saved, changes
from loaderspec.specs._order import ORDER_VERSION, OrderName
from loaderspec.specs._runtime.source import Position, Source

STATE_VERSION = 1
_REQUIRED = ("version", "order_version", "seed", "epoch", "rows", "done", "order", "fingerprint")


def write_state(position: Position, source: Source, fingerprint: Fingerprint) -> dict[str, Any]:
    state = {
        "version": STATE_VERSION,
        "order_version": ORDER_VERSION,
        "seed": source.settings.seed,
        "epoch": position.epoch,
        "rows": position.rows,
        "done": position.done,
        "order": str(source.name),
        "order_kind": source.name.kind,
        "fingerprint": as_saved(fingerprint),
    }
    return state if position.stream_state is None else {**state, "stream": position.stream_state}


def read_state(state: Mapping[str, Any], source: Source, fingerprint: Fingerprint, strict: bool) -> Position:
    """The position to go on from."""
    position = _saved_position(state)
    found = list(changes(state["fingerprint"], fingerprint, source.drawn_by(position)))
    is_reordered = "order_kind" not in state and source.traits.was_reordered
    if not is_reordered and not _has_order(state, source.name, position):
        found.append(f"the order was {state['order']!r} and is now {str(source.name)!r}")
    going_on = f"Going on from row {position.rows} of epoch {position.epoch}"
    if found:
        problem = f"The data has changed since this state was saved: {'; '.join(found)}."
        if strict:
            raise DataError(
                f"{problem} Resuming would lose or repeat rows. Restore what changed, or go on regardless with "
                "strict=False (for a Trainer or a YAML, strict_resume=False)."
            )
        warn(f"{problem} {going_on}: it may lose or repeat rows.")
        return position._replace(stream_state=None)
    if is_reordered:
        warn(
            "This state was saved by release 0.1, which ignored a nested spec's weights, num_samples or set_epoch. "
            f"They now apply, so the order has changed. {going_on}: rows of this epoch may be lost or repeated."
        )
    return position


def _saved_position(state: Mapping[str, Any]) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError("This is not a Loader's state: it has no 'version'. Pass what state_dict() returned.")
    if state["version"] != STATE_VERSION or state.get("order_version", ORDER_VERSION) != ORDER_VERSION:
        raise DataError(
            f"This state has version {state['version']} and order version {state.get('order_version')}; this "
            f"release reads {STATE_VERSION} and {ORDER_VERSION}. Upgrade loaderspec."
        )
    if missing := [key for key in _REQUIRED if key not in state]:
        raise DataError(f"This Loader state lacks {', '.join(missing)}. Pass all that state_dict() returned.")
    epoch, rows = (check_count(f"The state's {key}", state[key], least=0) for key in ("epoch", "rows"))
    return Position(epoch, rows, state.get("stream"), state["done"])


def _has_order(state: Mapping[str, Any], name: OrderName, position: Position) -> bool:
    """Within an epoch the order must be the same. Between two, it need only be of the same kind."""
    if state["order"] == str(name):
        return True
    # Release 0.1 saved no kind, but an order's name starts with it.
    same_kind = state["order_kind"] == name.kind if "order_kind" in state else state["order"].startswith(name.kind)
    return same_kind and bool(name.detail) and (position.rows == 0 or position.done)
