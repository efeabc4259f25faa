"""The callback's state in a sharded checkpoint, which is loaded key by key into the state of a fresh Trainer."""

from typing import Any

_BOX = "boxed"


def boxed(state: dict[str, Any]) -> dict[str, Any]:
    """One key, whatever `state` holds: torch looks into mappings and lists, but stores a tuple whole."""
    return {_BOX: (state,)}


def unboxed(saved: dict[str, Any]) -> dict[str, Any]:
    return saved[_BOX][0] if _BOX in saved else saved
