"""Saying why a row could not be read, and what would help."""

from loaderspec._errors import DataError, FunctionError, NotTheRowsFaultError, ShortageError, causes_of, shortage

_OR_REPLACE = "or set max_bad_rows to replace such rows in training"


class UnreadableRowError(DataError):
    """A row could not be read."""


class RowFault:
    """Words the failure to read `row`. With `is_users_code`, a user's dataset may be at fault as well as its data."""

    def __init__(self, row: str, error: BaseException, is_users_code: bool = False) -> None:
        while isinstance(error, UnreadableRowError) and error.__cause__ is not None:
            error, is_users_code = error.__cause__, True
        self._row, self._error, self._is_users_code = row, error, is_users_code

    def __str__(self) -> str:
        error = self._error
        cause = str(error) if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
        return f"{self._row} could not be read: {cause.rstrip('.')}."

    def raise_unless_the_rows_own(self) -> None:
        for cause in causes_of(self._error):
            if isinstance(cause, NotTheRowsFaultError):
                raise cause
        if remedy := shortage(self._error):
            raise ShortageError(f"{self} {remedy}.") from self._error

    def error(self, otherwise: str = _OR_REPLACE) -> UnreadableRowError:
        self.raise_unless_the_rows_own()
        return UnreadableRowError(f"{self} {self.remedy}, {otherwise}.")

    @property
    def remedy(self) -> str:
        if isinstance(self._error, FunctionError):
            return "Mend that function"
        if any(isinstance(cause, PermissionError) for cause in causes_of(self._error)):
            return "Get permission to read it"
        if any(isinstance(cause, FileNotFoundError) for cause in causes_of(self._error)):
            return "Put the file back"
        return "Mend the dataset's code or that row's data" if self._is_users_code else "Repair the data"
