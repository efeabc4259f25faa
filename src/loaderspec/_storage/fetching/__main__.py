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
from typing import IO, Any

from stores import Bucket, store_at

_REQUESTS_AT_ONCE = 64
_LONGEST_LINE = 1 << 24
_LONGEST_PAUSE_SECONDS, _QUIET_SECONDS = 10, 15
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


def _describe(error: Exception) -> tuple[str, str]:
    """Returns an error's kind ("outage" if another try may help), and its cause in one line without secrets."""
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
    if "Encountered object with invalid path" in summary or "illegal character sequence" in text:
        return "stray", cause
    if status:
        number = int(status[1][:3])
        return "outage" if number >= 500 or number in (408, 429) else _FAULTS_BY_STATUS.get(number, "refused"), cause
    is_lasting = re.search(
        r"too many redirects|Received redirect|redirect without|non-partial|not supported|certificate|Content-Length",
        text,
        re.IGNORECASE,
    )
    return "refused" if is_lasting or isinstance(error, (ValueError, TypeError, ImportError)) else "outage", cause


class _Outages:
    """Remembers which stores are failing, so that after one request has given up the next do not wait as long again."""

    def __init__(self) -> None:
        # By store and by object, since one object may fail while the rest of its store works.
        self.given_up_until: dict[str, float] = {}
        self.last_told = 0.0
        # By store, as its Retry-After asks.
        self.left_alone_until: dict[str, float] = {}


_outages = _Outages()


async def _call(store: Any, operation: str, arguments: list[Any]) -> Any:
    method = getattr(store, operation)
    if inspect.iscoroutinefunction(method):
        return await method(*arguments)
    return await asyncio.to_thread(method, *arguments)


async def _as_whoever_may(store: Any, operation: str, arguments: list[Any]) -> Any:
    """Runs an operation. If a bucket denies it, it tries the cloud machine's identity, and keeps that if it works."""
    try:
        return await _call(store, operation, arguments)
    except Exception as denial:
        if not isinstance(store, Bucket) or _describe(denial)[0] != "denied":
            raise
        try:
            machine = await asyncio.to_thread(store.as_the_machine)
            if machine is not None:
                result = await _call(machine, operation, arguments)
                store.become(machine)
                return result
        except Exception as error:
            if _describe(error)[0] in ("missing", "changed"):
                raise
        raise denial


async def _with_retries(
    origin: str, patience: float, operation: str, arguments: list[Any]
) -> tuple[dict[str, Any], Any]:
    try:
        store = store_at(origin, patience)
        if not hasattr(store, operation):
            raise ValueError("this kind of store cannot be written to")
    except Exception as error:
        return {"fault": "refused", "cause": _describe(error)[1]}, b""
    began, pause, places = time.monotonic(), 0.05, (origin, f"{origin}/{arguments[0]}")
    while True:
        await asyncio.sleep(max(0, min(_outages.left_alone_until.get(origin, 0), began + patience) - time.monotonic()))
        try:
            result = await _as_whoever_may(store, operation, arguments)
            if operation == "get" and len(result) != (asked := arguments[2] - arguments[1]):
                raise ValueError(f"the server sent {len(result)} bytes for {asked}")
            for place in places:
                _outages.given_up_until.pop(place, None)
            return ({}, result) if operation == "get" else ({"result": result}, b"")
        except Exception as error:
            fault, cause = _describe(error)
            if (wait := getattr(error, "wait", 0)) > 0:
                _outages.left_alone_until[origin] = time.monotonic() + min(wait, patience)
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
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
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
