"""The program that talks to object stores, in a process of its own.

Their clients hang or mix up answers after a fork, and a trainer forks. So each process that needs one starts this
program, which imports nothing of loaderspec. A line of JSON on standard input holds a number and some requests. When
all are done, a line with that number gives their outcomes, and is followed by the bytes that they got. Bytes for the
cache go straight into its files instead.
"""

import asyncio
import inspect
import json
import os
import random
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import IO, Any
from urllib.parse import unquote

_REQUESTS_AT_ONCE = 64
_LONGEST_LINE = 1 << 24
_OBSTORE_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss", "azure", "http", "https")
_LONGEST_STALL_SECONDS, _LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 20, 10, 15
_FAULTS_BY_STATUS = {401: "denied", 403: "denied", 404: "missing", 410: "missing", 412: "changed", 416: "changed"}
_FAULTS_BY_TYPE = {
    "FileNotFoundError": "missing",
    "NotFoundError": "missing",
    "PermissionError": "denied",
    "PermissionDeniedError": "denied",
    "UnauthenticatedError": "denied",
    "PreconditionError": "changed",
    "ChangedError": "changed",
}

# A key, its size and its version.
Status = tuple[str, int, str]


class ChangedError(Exception):
    pass


class Obstore:
    def __init__(self, origin: str, patience: float) -> None:
        from obstore.store import from_url

        self._is_web = origin.startswith("http")
        endpoints = [value for name, value in os.environ.items() if "ENDPOINT" in name] + [origin]
        client = {
            "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
            "read_timeout": timedelta(seconds=min(_LONGEST_STALL_SECONDS, max(1, patience / 4))),
            "timeout": timedelta(seconds=max(600, patience)),
        }
        options: dict[str, Any] = {"client_options": client, "retry_config": {"max_retries": 0}}
        self._store = from_url(origin, **options, **(_aws_options() if origin.startswith("s3") else {}))

    def _key(self, key: str) -> str:
        return unquote(key) if self._is_web else key

    def status(self, key: str) -> Status:
        return self._status(self._store.head(self._key(key)))

    @staticmethod
    def _status(found: Any) -> Status:
        return found["path"], found["size"], found["e_tag"] or str(found["last_modified"])

    def list(self, prefix: str, after: str | None, most: int) -> list[Status] | None:
        if self._is_web:
            return None
        return list(map(self._status, next(iter(self._store.list(prefix or None, offset=after, chunk_size=most)), [])))

    async def get(self, key: str, start: int, stop: int, size: int, version: str) -> Any:
        """Awaited, since a thread that waited would be woken for every few kilobytes that arrive."""
        # A plain web server may know neither ranges nor strong tags.
        options: Any = {} if (start, stop) == (0, size) else {"range": (start, stop)}
        if version.startswith('"'):
            options["if_match"] = version
        answer = await self._store.get_async(self._key(key), options=options)
        _, found_size, found_version = self._status(answer.meta)
        if (found_size, found_version.strip('"')) != (size, version.strip('"')):
            raise ChangedError
        return memoryview(await answer.bytes_async())

    def put(self, key: str, path: str) -> None:
        with open(path, "rb") as source:
            self._store.put(key, source)


def _aws_options() -> dict[str, Any]:
    """Only boto3 knows profiles and single sign-on. Without any credentials, a bucket may be public."""
    variables = os.environ
    endpoint = next(
        filter(None, map(variables.get, ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"))), None
    )
    options: dict[str, Any] = {} if endpoint is None else {"endpoint": endpoint}
    if "AWS_ACCESS_KEY_ID" in variables and ("AWS_REGION" in variables or "AWS_DEFAULT_REGION" in variables):
        return options
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=variables.get("AWS_REGION"))
    if session.get_credentials() is None:
        return {**options, "skip_signature": True, "region": session.region_name or "us-east-1"}
    # boto3 renews credentials ten minutes before they end, and obstore asks five minutes before this time is up.
    return {**options, "credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=10))}


class Fsspec:
    """Other schemes, such as hf://. They have no conditional request, so the version is asked for after each read."""

    def __init__(self, origin: str) -> None:
        import fsspec

        scheme, _, self._host = origin.partition("://")
        self._system = fsspec.filesystem(scheme)

    def _status(self, found: dict[str, Any]) -> Status:
        version = next((found[name] for name in ("blob_id", "ETag", "etag", "mtime") if found.get(name)), "")
        return found["name"].removeprefix(f"{self._host}/"), found["size"], str(version)

    def status(self, key: str) -> Status:
        if (found := self._system.info(f"{self._host}/{key}"))["type"] != "file":
            raise FileNotFoundError(key)
        return self._status(found)

    def list(self, prefix: str, after: str | None, most: int) -> list[Status]:
        # It has no pages, so the first holds all.
        found = {} if after else self._system.find(f"{self._host}/{prefix}", detail=True)
        return [status for status in map(self._status, found.values()) if status[0] != prefix]

    def get(self, key: str, start: int, stop: int, size: int, version: str) -> bytes:
        data = self._system.cat_file(f"{self._host}/{key}", start, stop)
        if self.status(key)[1:] != (size, version):
            raise ChangedError
        return data

    def put(self, key: str, path: str) -> None:
        self._system.put_file(path, f"{self._host}/{key}")


@cache
def _store_at(origin: str, patience: float) -> Obstore | Fsspec:
    return Obstore(origin, patience) if origin.partition(":")[0] in _OBSTORE_SCHEMES else Fsspec(origin)


def _describe(error: Exception) -> tuple[str, str]:
    """Its kind ("outage" if another try may help), and its cause in a line without any signature."""
    text = re.sub(r"\?\S*", "", str(error))
    summary, _, details = text.partition("\n\nDebug source")
    status = re.search(r"status code: (\d{3}[\w ]*)", summary)
    # The provider's answer may repeat the request's headers.
    codes = re.findall(r"<Code>(\w+)</Code>", summary)
    innermost = re.findall(r'(?:message|error): "([^"]*)"|\b(TimedOut|IncompleteBody|IncompleteMessage)\b', details)
    first_line = re.sub(r"^Generic \w+ error: |Error performing .*? - ", "", summary.strip().split("\n")[0])
    causes = [status[1], *codes] if status else [first_line, *map("".join, innermost[-1:])]
    cause = ": ".join(filter(None, causes)) or type(error).__name__
    known = (_FAULTS_BY_TYPE[kind.__name__] for kind in type(error).__mro__ if kind.__name__ in _FAULTS_BY_TYPE)
    if kind := next(known, None):
        return kind, cause
    if status:
        number = int(status[1][:3])
        return "outage" if number >= 500 or number in (408, 429) else _FAULTS_BY_STATUS.get(number, "refused"), cause
    is_lasting = re.search(r"redirect|non-partial|not supported|certificate|Content-Length", text, re.IGNORECASE)
    return "refused" if is_lasting or isinstance(error, (ValueError, TypeError, ImportError)) else "outage", cause


class _Outages:
    """Once a request has been given up on, those that follow at once do not each wait all over again."""

    def __init__(self) -> None:
        # By store and by object, since one object may fail while the rest of its store works.
        self.given_up_until: dict[str, float] = {}
        self.last_told = 0.0


_outages = _Outages()


async def _with_retries(
    origin: str, patience: float, operation: str, arguments: list[Any]
) -> tuple[dict[str, Any], Any]:
    try:
        method = getattr(_store_at(origin, patience), operation)
    except Exception as error:
        return {"fault": "refused", "cause": _describe(error)[1]}, b""
    call: Any = method if inspect.iscoroutinefunction(method) else partial(asyncio.to_thread, method)
    began, pause, places = time.monotonic(), 0.05, (origin, f"{origin}/{arguments[0]}")
    while True:
        try:
            result = await call(*arguments)
            if operation == "get" and len(result) != (asked := arguments[2] - arguments[1]):
                raise ValueError(f"the server sent {len(result)} bytes for {asked}")
            for place in places:
                _outages.given_up_until.pop(place, None)
            return ({}, result) if operation == "get" else ({"result": result}, b"")
        except Exception as error:
            fault, cause = _describe(error)
        now = time.monotonic()
        if fault != "outage" or any(now < _outages.given_up_until.get(place, 0) for place in places):
            return {"fault": fault, "cause": cause}, b""
        if now - began >= patience:
            _outages.given_up_until |= dict.fromkeys(places, now + min(patience, _LONGEST_PAUSE_SECONDS))
            return {"fault": fault, "cause": cause}, b""
        if now - max(began, _outages.last_told) > _QUIET_SECONDS:
            _outages.last_told = now
            print(f"{origin}: {cause}. Trying again for up to {began + patience - now:.0f} s.", file=sys.stderr)
        await asyncio.sleep(min(random.uniform(pause / 2, pause), began + patience - now))
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _save(data: Any, path: str, offset: int) -> dict[str, Any]:
    try:
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(data)
    except OSError as error:
        return {"errno": error.errno}
    return {}


async def _serve(answers: IO[bytes]) -> None:
    loop, turns = asyncio.get_running_loop(), asyncio.Semaphore(_REQUESTS_AT_ONCE)
    loop.set_default_executor(ThreadPoolExecutor(_REQUESTS_AT_ONCE))
    lines = asyncio.StreamReader(_LONGEST_LINE)
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)

    async def carry_out(
        patience: float, origin: str, operation: str, arguments: list[Any], into: tuple[str, int] | None
    ) -> tuple[dict[str, Any], Any]:
        async with turns:
            head, body = await _with_retries(origin, patience, operation, arguments)
        return (head, body) if into is None or head else (_save(body, *into), b"")

    async def answer(number: int, patience: float, requests: list[list[Any]]) -> None:
        heads, bodies = zip(*await asyncio.gather(*(carry_out(patience, *request) for request in requests)))
        line = json.dumps([number, heads, sum(map(len, bodies))]).encode() + b"\n"
        # The trainer may have just ended.
        with suppress(BrokenPipeError):
            answers.writelines([line, *bodies])
            answers.flush()

    async with asyncio.TaskGroup() as tasks:
        async for line in lines:
            tasks.create_task(answer(*json.loads(line)))
        # Nobody is left to hear the answers.
        os._exit(0)


def main() -> None:
    # Schedulers and terminals signal every process of a job, and the trainer may need one more batch before it saves.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    # obstore would start a thread for each core, in every rank, and they would spend their time waking one another.
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.environ.setdefault("TOKIO_WORKER_THREADS", str(max(1, cores // 2)))
    # Whatever a library prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    asyncio.run(_serve(answers))


if __name__ == "__main__":
    main()
