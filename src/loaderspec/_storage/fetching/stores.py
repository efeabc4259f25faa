"""The clients of each kind of store, for the fetcher. Like it, this imports nothing of loaderspec."""

import os
import re
import time
import urllib.request
from datetime import timedelta
from email.utils import parsedate_to_datetime
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

_S3, _GOOGLE, _AZURE = ("s3", "s3a"), ("gs",), ("az", "abfs", "abfss", "azure")
_LONGEST_STALL_SECONDS, _MOST_CONNECTIONS = 20, 64
_SIGN_OF_CREDENTIALS = {
    _GOOGLE: re.compile(r"GOOGLE_(SERVICE_ACCOUNT|APPLICATION_CREDENTIALS|BEARER_TOKEN)|SERVICE_ACCOUNT$"),
    _AZURE: re.compile(r"AZURE_\w*(KEY|TOKEN|SECRET|TOKEN_FILE|USE_EMULATOR|USE_AZURE_CLI|MSI_ENDPOINT)$"),
}

# A key, its size and its version.
Status = tuple[str, int, str]


class ChangedError(Exception):
    """An object is no longer the version that was asked for."""


class HttpError(Exception):
    """A web server has refused a request. `wait` is how many seconds it has asked to be left alone."""

    def __init__(self, status: int, reason: str | None, wait: float) -> None:
        super().__init__(f"status code: {status} {reason or ''}")
        self.status, self.wait = status, wait


@cache
def store_at(origin: str, patience: float) -> "Bucket | Web | Fsspec":
    scheme = origin.partition(":")[0]
    if scheme in (*_S3, *_GOOGLE, *_AZURE):
        return Bucket(origin, patience)
    return Web(origin, patience) if scheme in ("http", "https") else (Hub if scheme == "hf" else Fsspec)(origin)


def _longest_stall(patience: float) -> float:
    return min(_LONGEST_STALL_SECONDS, max(1, patience / 4))


class Bucket:
    """S3, GCS or Azure. Without credentials it is taken to be public, and the machine is not asked for its own."""

    def __init__(self, origin: str, patience: float, asks_machine: bool = False) -> None:
        self._origin, self._patience = origin, patience
        self._options = options_for(origin, asks_machine)
        self._store = self._client(retries=0)

    def _client(self, retries: int) -> Any:
        from obstore.store import from_url

        endpoints = [value for name, value in os.environ.items() if name.endswith(("ENDPOINT", "_URL", "_URL_S3"))]
        client: Any = {
            "allow_http": any(url.startswith("http://") for url in (*endpoints, self._options.get("endpoint", ""))),
            "read_timeout": timedelta(seconds=_longest_stall(self._patience) if not retries else self._patience),
            "timeout": timedelta(seconds=max(600, self._patience)),
        }
        return from_url(self._origin, client_options=client, retry_config={"max_retries": retries}, **self._options)

    def as_the_machine(self) -> "Bucket | None":
        """Returns this bucket under the cloud machine's own identity, or None if there is nothing further to try."""
        is_barred = any(
            os.environ.get(name, "").lower() == "true" for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK")
        )
        if is_barred or not self._options.get("skip_signature"):
            return None
        other = Bucket(self._origin, self._patience, asks_machine=True)
        return None if other._options.get("skip_signature") else other

    def become(self, other: "Bucket") -> None:
        vars(self).clear()
        vars(self).update(vars(other))

    def status(self, key: str) -> Status:
        return self._status(self._store.head(key))

    @staticmethod
    def _status(found: Any) -> Status:
        return found["path"], found["size"], found["e_tag"] or str(found["last_modified"])

    def list(self, prefix: str, after: str | None, most: int) -> list[Status]:
        return list(map(self._status, next(iter(self._store.list(prefix or None, offset=after, chunk_size=most)), [])))

    async def get(self, key: str, start: int, stop: int, size: int, version: str) -> Any:
        """Fetches a range. It is a coroutine, since a thread would be woken for every few kilobytes that arrive."""
        options: Any = {} if (start, stop) == (0, size) else {"range": (start, stop)}
        if version.startswith('"'):
            options["if_match"] = version
        answer = await self._store.get_async(key, options=options)
        _, found_size, found_version = self._status(answer.meta)
        if (found_size, found_version.strip('"')) != (size, version.strip('"')):
            raise ChangedError
        return memoryview(await answer.bytes_async())

    @cached_property
    def _writer(self) -> Any:
        """A client that repeats a part that fails, where the fetcher would repeat the whole of a large upload."""
        return self._client(retries=5)

    def put(self, key: str, path: str) -> None:
        with open(path, "rb") as source:
            self._writer.put(key, source)

    def delete(self, key: str) -> None:
        self._store.delete(key)


def options_for(origin: str, asks_machine: bool) -> dict[str, Any]:
    """Returns what obstore is told about a bucket, beyond what it reads from the environment itself."""
    scheme = origin.partition(":")[0]
    if scheme in _S3:
        return _aws_options(asks_machine)
    has_credentials = any(map(_SIGN_OF_CREDENTIALS[_GOOGLE if scheme in _GOOGLE else _AZURE].match, os.environ))
    has_credentials |= (
        scheme in _GOOGLE and (Path.home() / ".config/gcloud/application_default_credentials.json").exists()
    )
    return {} if has_credentials or asks_machine else {"skip_signature": True}


def _aws_options(asks_machine: bool) -> dict[str, Any]:
    """Returns S3's options. Unless the environment has them all it asks boto3, which knows profiles and sign-on."""
    variables = os.environ
    names = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "S3_ENDPOINT_URL"
    endpoint = next(filter(None, map(variables.get, names)), None)
    has_profiles = Path(variables.get("AWS_CONFIG_FILE", "~/.aws/config")).expanduser().is_file()
    is_told_all = "AWS_ACCESS_KEY_ID" in variables and ("AWS_REGION" in variables or "AWS_DEFAULT_REGION" in variables)
    if is_told_all and (endpoint or not has_profiles):
        return {"endpoint": endpoint} if endpoint else {}
    import boto3
    import botocore.session
    from obstore.auth.boto3 import Boto3CredentialProvider

    core = botocore.session.Session()
    if not asks_machine:
        core.get_component("credential_provider").remove("iam-role")
    profile = core.get_scoped_config()
    service = core.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    endpoint = endpoint or service.get("endpoint_url") or profile.get("endpoint_url")
    options: dict[str, Any] = {"endpoint": endpoint} if endpoint else {}
    session = boto3.Session(botocore_session=core, region_name=variables.get("AWS_REGION"))
    if session.get_credentials() is None:
        return {**options, "skip_signature": True, "region": session.region_name or "us-east-1"}
    # boto3 renews credentials ten minutes before they end, and obstore asks five minutes before this time is up.
    return {**options, "credential_provider": Boto3CredentialProvider(session, ttl=timedelta(minutes=10))}


class Web:
    """A web server, or a store that is named by its HTTP address. No request is signed."""

    def __init__(self, origin: str, patience: float) -> None:
        import urllib3

        self._origin, parts = origin, urlsplit(origin)
        proxy = None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)
        retries = urllib3.Retry(None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False)
        options: dict[str, Any] = {
            "maxsize": _MOST_CONNECTIONS,
            "retries": retries,
            "timeout": _longest_stall(patience),
        }
        self._pool = urllib3.ProxyManager(proxy, **options) if proxy else urllib3.PoolManager(**options)

    def _ask(self, method: str, key: str, **headers: str) -> Any:
        url = f"{self._origin}/{quote(unquote(key))}"
        answer = self._pool.request(method, url, headers=headers, preload_content=False, decode_content=False)
        if answer.status < 300:
            return answer
        answer.close()
        raise HttpError(answer.status, answer.reason, _seconds_in(answer.headers.get("Retry-After", "0")))

    @staticmethod
    def _status(key: str, answer: Any) -> Status:
        size = answer.headers.get("Content-Range", "").rpartition("/")[2] or answer.headers.get("Content-Length", "")
        if not size.isdigit():
            raise ValueError("the server gives no Content-Length")
        return key, int(size), answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")

    def status(self, key: str) -> Status:
        try:
            answer = self._ask("HEAD", key)
        except HttpError as error:
            if error.status not in (400, 401, 403, 405, 501):
                raise
            # A redirect may lead to a URL that is signed for GET alone.
            answer = self._ask("GET", key, Range="bytes=0-0")
        with answer:
            return self._status(key, answer)

    def list(self, prefix: str, after: str | None, most: int) -> None:
        """Returns None, since a web server lists no folders."""

    def get(self, key: str, start: int, stop: int, size: int, version: str) -> bytes:
        # A plain web server may know no ranges.
        is_whole = (start, stop) == (0, size)
        with self._ask("GET", key, **{} if is_whole else {"Range": f"bytes={start}-{stop - 1}"}) as answer:
            if self._status(key, answer)[1:] != (size, version):
                raise ChangedError
            if not is_whole and answer.status != 206:
                raise ValueError("the server sent the whole file for a range")
            return answer.read()


def _seconds_in(retry_after: str) -> float:
    """Returns the seconds that a Retry-After header asks for. It holds either a number or a date."""
    try:
        if retry_after.isdigit():
            return int(retry_after)
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    except ValueError:
        return 0


class Fsspec:
    """Any other store, through fsspec. That has no conditional request, so the version is checked after each read."""

    def __init__(self, origin: str) -> None:
        import fsspec

        scheme, _, self._host = origin.partition("://")
        self._system = fsspec.filesystem(scheme)

    def _status(self, found: dict[str, Any]) -> Status:
        version = next((found[name] for name in ("blob_id", "ETag", "etag", "mtime") if found.get(name)), "")
        return found["name"].removeprefix(f"{self._host}/"), found["size"], str(version)

    def status(self, key: str) -> Status:
        self._system.invalidate_cache()
        if (found := self._system.info(f"{self._host}/{key}"))["type"] != "file":
            raise FileNotFoundError(key)
        return self._status(found)

    def list(self, prefix: str, after: str | None, most: int) -> list[Status]:
        self._system.invalidate_cache()
        # It has no pages, so the first holds all.
        found = {} if after else self._system.find(f"{self._host}/{prefix}", detail=True)
        return [status for status in map(self._status, found.values()) if status[0] != prefix]

    def _read(self, path: str, start: int, stop: int) -> bytes:
        # `cat_file` would read megabytes ahead.
        with self._system.open(path, "rb", cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start)

    def get(self, key: str, start: int, stop: int, size: int, version: str) -> bytes:
        data = self._read(f"{self._host}/{key}", start, stop)
        if self.status(key)[1:] != (size, version):
            raise ChangedError
        return data

    def put(self, key: str, path: str) -> None:
        self._system.put_file(path, f"{self._host}/{key}")


class Hub(Fsspec):
    """Hugging Face's hub. Each file is read from one commit, so a push changes nothing and needs no checking for."""

    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._pinned: dict[tuple[str, int, str], str] = {}

    def get(self, key: str, start: int, stop: int, size: int, version: str) -> bytes:
        if (key, size, version) not in self._pinned:
            from huggingface_hub import HfApi

            place = self._system.resolve_path(f"{self._host}/{key}")
            commit = HfApi().repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
            kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
            path = f"{kind}{place.repo_id}@{commit}/{place.path_in_repo}"
            if self._status(self._system.info(path))[1:] != (size, version):
                raise ChangedError
            self._pinned[key, size, version] = path
        return self._read(self._pinned[key, size, version], start, stop)
