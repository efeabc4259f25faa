"""Gathering a file's faults, so that one round of edits can mend them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from loaderspec._errors import DataError


class _SeveralFaultsError(DataError):
    faults: list[DataError]


class Faults:
    """Collects `DataError`s, without repeats, and raises them as one."""

    def __init__(self) -> None:
        self._found: dict[str, DataError] = {}

    def add(self, message: str) -> None:
        self._found.setdefault(message, DataError(message))

    @contextmanager
    def noted(self) -> Iterator[None]:
        """Collects a `DataError` that ends the `with` block, and lets the code after the block run."""
        try:
            yield
        except DataError as error:
            for fault in error.faults if isinstance(error, _SeveralFaultsError) else [error]:
                self._found.setdefault(str(fault), fault)

    def raise_any(self) -> None:
        if len(self._found) > 1:
            several = _SeveralFaultsError(f"{len(self._found)} faults." + "".join(map("\n- {}".format, self._found)))
            several.faults = list(self._found.values())
            raise several
        for fault in self._found.values():
            raise fault
