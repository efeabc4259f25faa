"""Sending requests to the fetcher, the child process that talks to stores, and turning its failures into errors."""

import fcntl
import itertools
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from loaderspec._errors import ChangedFileError, DataError, MissingShardError, RemoteError, replaced_in_use

_RETRY_SECONDS = 180
_PIPE_BYTES = 1 << 20

# The outcome of each request, and the bytes that they got.
_Answer = tuple[list[dict[str, Any]], bytes]


class Request(NamedTuple):
    """One of the fetcher's operations, whose first argument is a key. `into` is a file and an offset to write at."""

    origin: str
    operation: str
    arguments: tuple[Any, ...]
    into: tuple[str, int] | None = None

    @property
    def url(self) -> str:
        return f"{self.origin}/{self.arguments[0]}"


class DeniedError(RemoteError):
    """The store refuses access."""


class _Fetcher:
    """A running fetcher. It ends when this process does, since its input then closes."""

    def __init__(self) -> None:
        if find_spec("obstore") is None:
            raise ImportError("URLs need the obstore package. From the loaderspec folder, run: pip install '.[remote]'")
        self.environment = _settings()
        command = [sys.executable, str(Path(__file__).with_name("fetching"))]
        # In a session of its own, so that a signal to the job's group cannot end it before it has begun to ignore them.
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests, self._answers = self._process.stdin, self._process.stdout
        with suppress(OSError, AttributeError):
            fcntl.fcntl(self._answers, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._waiting: dict[int, Future[_Answer]] = {}
        self._numbers, self._lock, self.is_alive = itertools.count(), threading.Lock(), True
        threading.Thread(target=self._hand_out_answers, name="fetcher", daemon=True).start()

    def ask(self, requests: Sequence[Request], patience: float) -> _Answer:
        answer: Future[_Answer] = Future()
        with self._lock:
            if not self.is_alive:
                raise BrokenPipeError
            self._waiting[number := next(self._numbers)] = answer
            line = json.dumps([number, patience, requests]).encode() + b"\n"
            while line:
                line = line[self._requests.write(line) :]
        return answer.result()

    def _hand_out_answers(self) -> None:
        # A buffer of its own, whose lock a forked child never touches.
        with open(self._answers.fileno(), "rb", closefd=False) as answers:
            while (line := answers.readline()).endswith(b"\n"):
                number, heads, length = json.loads(line)
                if len(body := answers.read(length)) < length:
                    break
                self._waiting.pop(number).set_result((heads, body))
                del body
        with self._lock:
            self.is_alive = False
            self.close_pipes()
        self._process.wait()
        for answer in self._waiting.values():
            answer.set_exception(BrokenPipeError())

    def retire(self) -> None:
        with self._lock:
            self.is_alive = False
            self._requests.close()

    def close_pipes(self) -> None:
        self._requests.close()
        self._answers.close()


def _settings() -> list[tuple[str, str]]:
    """Returns the variables that configure stores. A fetcher reads them once, so a change needs a new fetcher."""
    prefixes = ("AWS_", "S3_", "GOOGLE_", "AZURE_", "HF_", "SSL_")
    return [(name, os.environ[name]) for name in os.environ if name.startswith(prefixes)]


class _Connection:
    """Holds this process's fetcher, and starts another if that has died or its settings have changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fetcher: _Fetcher | None = None
        # The stores that have granted a request.
        self.granted: set[str] = set()

    def fetcher(self, checks_settings: bool) -> _Fetcher:
        with self._lock:
            if self._fetcher is not None and checks_settings and self._fetcher.environment != _settings():
                self._fetcher.retire()
                self.granted.clear()
            if self._fetcher is None or not self._fetcher.is_alive:
                self._fetcher = _Fetcher()
            return self._fetcher

    def leave_to_the_parent(self) -> None:
        if self._fetcher is not None:
            self._fetcher.close_pipes()
        self._lock, self._fetcher = threading.Lock(), None


_connection = _Connection()
os.register_at_fork(after_in_child=_connection.leave_to_the_parent)


def _patience() -> float:
    given = os.environ.get("LOADERSPEC_RETRY_SECONDS") or _RETRY_SECONDS
    with suppress(ValueError):
        if 1 <= float(given) <= 86400:
            return float(given)
    raise DataError(f"LOADERSPEC_RETRY_SECONDS must be a number from 1 to 86400, not {given!r}.")


def has_granted(origin: str) -> bool:
    return origin in _connection.granted


def request(origin: str, operation: str, *arguments: Any) -> Any:
    [head], body = carry_out([Request(origin, operation, arguments)])
    return body if operation == "get" else head["result"]


def carry_out(requests: Sequence[Request]) -> _Answer:
    """Runs requests side by side. A failure is raised only once all have ended, so that none writes afterwards."""
    patience = _patience()
    for _ in range(3):
        with suppress(BrokenPipeError):
            heads, body = _connection.fetcher(requests[0].operation != "get").ask(requests, patience)
            break
    else:
        raise RemoteError(
            f"{requests[0].url} cannot be read: the process that fetches it keeps dying. It may be out of memory."
        )
    for asked, head in zip(requests, heads):
        if "errno" in head:
            raise OSError(head["errno"], os.strerror(head["errno"]))
        if "fault" in head:
            raise _error(asked.url, asked.operation, head["fault"], head["cause"].rstrip("."), patience)
        _connection.granted.add(asked.origin)
    return heads, body


def _error(url: str, operation: str, fault: str, cause: str, patience: float) -> DataError:
    verb = {"put": "written", "delete": "written", "list": "listed"}.get(operation, "read")
    failed = f"{url} cannot be {verb}"
    if fault == "missing" and operation == "get":
        return ChangedFileError(f"{url} was deleted or moved while it was in use. Put it back, and run again.")
    if fault == "missing" and operation == "put":
        return RemoteError(f"{failed}: its bucket does not exist. Check the URL, or create the bucket.")
    if fault == "missing":
        return MissingShardError(f"{url} does not exist. Check the URL, and that all the files were uploaded.")
    if fault == "changed":
        return replaced_in_use(url)
    if fault == "denied":
        return DeniedError(f"{failed}: access was denied ({cause}). Check the credentials and their permissions.")
    if fault == "stray":
        return RemoteError(
            f"{failed}: {cause}. A key with two slashes in a row or a control character stops any listing above it. "
            "Rename that object, or name the files or a folder beside it."
        )
    if fault == "refused":
        return RemoteError(
            f"{failed}: {cause}. Check the URL, the region and the endpoint, and that the server answers requests "
            "for ranges."
        )
    return RemoteError(
        f"{failed}: {cause}. It was tried for {patience:g} s, which LOADERSPEC_RETRY_SECONDS sets. Check the store "
        "and the network, and run again."
    )
