"""What each store's client is told, and how web servers and the Hub are asked. Every server is on loopback."""

import json
import os
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from loaderspec import DataError
from loaderspec._storage import File, Folder
from loaderspec._storage.fetching import stores

DATA = bytes(range(256)) * 4096


@pytest.fixture
def no_credentials(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "S3_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in {"HOME": tmp_path, "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize("host", ["s3.amazonaws.com", "a.blob.core.windows.net", "a.r2.cloudflarestorage.com"])
def test_https_is_plain_http_whoever_hosts_it(host):
    """No request is made."""
    assert type(stores.store_at(f"https://{host}", 1)) is stores.Web


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_without_credentials_a_bucket_is_taken_to_be_public(no_credentials, monkeypatch, scheme):
    from botocore.credentials import InstanceMetadataProvider

    monkeypatch.setattr(InstanceMetadataProvider, "load", lambda _: pytest.fail("the machine was asked"))
    assert stores.options_for(f"{scheme}://bucket", asks_machine=False)["skip_signature"]


@pytest.mark.parametrize(("scheme", "name"), [("gs", "GOOGLE_SERVICE_ACCOUNT"), ("az", "AZURE_STORAGE_ACCOUNT_KEY")])
def test_credentials_that_are_given_are_used(no_credentials, monkeypatch, scheme, name):
    monkeypatch.setenv(name, "dummy")
    assert stores.options_for(f"{scheme}://bucket", asks_machine=False) == {}


def test_a_profiles_endpoint_is_used(no_credentials, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\nendpoint_url = http://127.0.0.1:9\n")
    assert stores.options_for("s3://bucket", asks_machine=False)["endpoint"] == "http://127.0.0.1:9"


def test_a_stray_key_is_named_at_once_and_an_empty_object_hides_no_folder(bucket):
    bucket.put("sound", b"")
    bucket.put("sound/a.bin", b"a")
    assert not File(f"{bucket.url}/sound").exists()
    assert [file.name for file in Folder(f"{bucket.url}/sound").files()] == ["a.bin"]
    bucket.put("data/logs//job.log", b"done")
    bucket.relay.set()
    with pytest.raises(DataError, match="job.log.*two slashes in a row"):
        Folder(f"{bucket.url}/data").files(recursive=True)
    assert len(bucket.relay.requests()) < 4


@contextmanager
def serving(respond):
    """`respond` takes a request, and gives a status, headers and a body. Ranges are cut from the body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self)
            if status == 200 and "Range" in self.headers:
                first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
                headers["Content-Range"] = f"bytes {first}-{min(last, len(body) - 1)}/{len(body)}"
                status, body = 206, body[first : last + 1]
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.server.sent += self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sent, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_a_redirect_to_a_url_that_is_signed_for_get_is_followed(new_cache):
    def respond(request):
        if "signed" not in request.path:
            return 302, {"Location": "/blob?signed=get"}, b""
        return (200, {"ETag": '"1"'}, DATA) if request.command == "GET" else (403, {}, b"")

    new_cache()
    with serving(respond) as server:
        assert File(f"{server.url}/a.bin").read() == DATA


def test_a_server_is_left_alone_for_as_long_as_it_asks(new_cache):
    arrivals = []

    def respond(request):
        arrivals.append(time.monotonic())
        return (429, {"Retry-After": "1"}, b"") if len(arrivals) == 1 else (200, {"ETag": '"1"'}, DATA)

    new_cache()
    with serving(respond) as server:
        assert File(f"{server.url}/a.bin").read() == DATA
    assert arrivals[1] - arrivals[0] >= 1


def test_the_hub_gives_one_commit_and_only_what_is_asked_for(tmp_path, new_cache, monkeypatch):
    commits = [DATA * 8]

    def respond(request):
        named = re.search(r"/(\d{40})", request.path)
        commit = int(named[1]) if named else len(commits) - 1
        name, body = f"{commit:040}", commits[commit]
        if "/resolve/" not in request.path:
            listed = [{"type": "file", "path": "a.bin", "size": len(body), "oid": name}]
            is_listing = re.search("/tree/|/paths-info/", request.path)
            body = json.dumps(listed if is_listing else {"id": "me/corpus", "sha": name}).encode()
        return 200, {"ETag": f'"{name}"', "X-Repo-Commit": name}, body

    new_cache()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    with serving(respond) as server:
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_TOKEN": "dummy", "NO_PROXY": "127.0.0.1"}
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with File("hf://datasets/me/corpus/a.bin").pinned().open_uncached() as file:
            assert file.read(256) == DATA[:256]
            commits.append(bytes(len(commits[0])))
            file.seek(len(DATA))
            assert file.read(256) == DATA[:256]
    assert server.sent < len(DATA)
