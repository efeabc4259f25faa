"""Reading a block of Foundry's keys, each of which is carried over, noted or refused."""

from collections.abc import Mapping
from typing import Any

from loaderspec._errors import suggest
from loaderspec.config._faults import Faults
from loaderspec.config._signatures import fits

# These replace a value that has been refused, so that it is not reported as missing too.
_STAND_INS = {"int": 1, "float": 1.0, "bool": True, "str": "?"}


class Block:
    """One mapping of a Foundry file. Reading a key removes it from `rest`, and `finish` refuses those left."""

    def __init__(self, given: Any, prefix: str, faults: Faults, notes: list[str]) -> None:
        self.prefix, self.faults, self.notes, self._known = prefix, faults, notes, list[str]()
        if not isinstance(given or {}, Mapping):
            faults.add(f"{prefix.rstrip('.')}: expected `key: value` lines, not {given!r:.60}.")
        self.rest = dict(given) if isinstance(given, Mapping) else {}

    def take(self, key: str, default: Any = None) -> Any:
        """Removes a key and returns its value, or `default` if it is absent or left blank."""
        self._known.append(key)
        return default if (value := self.rest.pop(key, None)) is None else value

    def expect(self, **annotations: str) -> None:
        """Checks the types of keys that will be renamed or moved, so that a fault is reported by Foundry's name."""
        for key, annotation in annotations.items():
            if self.rest.get(key) is not None and not fits(self.rest[key], annotation):
                self.refuse(key, f"expected {annotation}, not {self.rest[key]!r:.60}.")
                self.rest[key] = _STAND_INS.get(annotation)

    def inner(self, key: str) -> "Block":
        return self.beneath(self.take(key), key)

    def beneath(self, given: Any, path: str) -> "Block":
        return Block(given, f"{self.prefix}{path}.", self.faults, self.notes)

    def carry(self, *keys: str) -> dict[str, Any]:
        """Removes these keys, and returns those that have values. Ignoring the result drops them in silence."""
        return {key: value for key in keys if (value := self.take(key)) is not None}

    def note(self, why: str, *keys: str) -> None:
        """Removes these keys, and adds a note that says `why` if any of them was set."""
        if given := [self.prefix + key for key in keys if self.take(key, False) is not False]:
            self.notes.append(f"{', '.join(given)}: {why}")

    def refuse(self, key: str, why: str) -> None:
        self.faults.add(f"{self.prefix}{key}: {why}")

    def allow_only(self, **defaults: Any) -> None:
        """Removes these keys, and refuses any value but the default, since no other has an equivalent."""
        for key, default in defaults.items():
            if (value := self.take(key, default)) != default:
                remedy = "Remove it" if default is None else f"Set it to {str(default).lower()}"
                self.refuse(key, f"{value!r:.60} changes the result, and has no equivalent. {remedy}.")

    def finish(self) -> None:
        for key in self.rest:
            self.refuse(key, f"unknown key. {suggest(key, self._known)}")
