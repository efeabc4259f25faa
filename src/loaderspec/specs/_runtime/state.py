"""A Loader's saved state: its format, and whether it fits the Loader that is given it."""

import warnings
from collections.abc import Mapping
from typing import Any

from loaderspec._errors import DataError, check_count
from loaderspec.specs._contract.fingerprint import differences
from loaderspec.specs._order.base import ORDER_VERSION
from loaderspec.specs._runtime.indexed import Position

STATE_VERSION = 1
_KEYS = ("version", "order_version", "seed", "epoch", "rows", "done", "order", "fingerprint")


def write_state(seed: int, position: Position, order: str, fingerprint: dict[str, Any]) -> dict[str, Any]:
    place = position.epoch, position.rows, position.done
    state = dict(zip(_KEYS, (STATE_VERSION, ORDER_VERSION, seed, *place, order, dict(fingerprint))))
    if position.stream_state is not None:
        state["stream"] = position.stream_state
    return state


def read_state(state: Mapping[str, Any], order: str, fingerprint: dict[str, Any], strict: bool) -> tuple[int, Position]:
    """The seed and position to go on from."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise DataError("This is not a Loader's state: it has no 'version'. Pass what state_dict() returned.")
    if state["version"] != STATE_VERSION or state.get("order_version", ORDER_VERSION) != ORDER_VERSION:
        raise DataError(
            f"This state has version {state['version']} and order version {state.get('order_version')}; this "
            f"release reads {STATE_VERSION} and {ORDER_VERSION}. Upgrade loaderspec."
        )
    if missing := [key for key in _KEYS if key not in state]:
        raise DataError(f"This Loader state lacks {', '.join(missing)}. Pass all that state_dict() returned.")
    epoch, rows = (check_count(f"The state's {key}", state[key], least=0) for key in ("epoch", "rows"))
    changes = differences(state["fingerprint"], fingerprint)
    # What follows " at " in an order's name matters only within an epoch.
    same_kind = state["order"].partition(" at ")[0] == order.partition(" at ")[0]
    if state["order"] != order and not (same_kind and (rows == 0 or state["done"])):
        changes.append(f"the order was {state['order']!r} and is now {order!r}")
    if not changes:
        return state["seed"], Position(epoch, rows, state.get("stream"), state["done"])
    problem = f"The data has changed since this state was saved: {'; '.join(changes)}."
    if strict:
        raise DataError(
            f"{problem} Resuming would lose or repeat rows. Restore what changed, or go on regardless with "
            "strict=False (for a Trainer or a YAML, strict_resume=False)."
        )
    warnings.warn(f"{problem} Going on from row {rows} of epoch {epoch}: it may lose or repeat rows.", stacklevel=3)
    return state["seed"], Position(epoch, rows, done=state["done"])
