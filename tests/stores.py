"""A real S3 server on loopback, behind the relay."""

import uuid
from types import SimpleNamespace

import pytest
from relay import s3_on_loopback, variables_for


class Bucket:
    """Its `client` goes round the relay, so that a test's own requests are neither logged nor hit by faults."""

    def __init__(self, client, relay):
        self.client, self.relay, self.name = client, relay, uuid.uuid4().hex[:12]
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data, ACL="public-read")
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix="data"):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"


@pytest.fixture(scope="session")
def s3_server():
    with s3_on_loopback() as (endpoint, relay):
        yield SimpleNamespace(endpoint=endpoint, relay=relay, client=None)


@pytest.fixture
def new_cache(tmp_path_factory, monkeypatch):
    """Each call is a move to another machine. It returns that one's folder of blocks."""

    def move():
        monkeypatch.setenv("LOADERSPEC_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        return folder / "blocks"

    return move


@pytest.fixture
def bucket(s3_server, new_cache, monkeypatch):
    import boto3

    new_cache()
    for name, value in variables_for(f"http://127.0.0.1:{s3_server.relay.port}").items():
        monkeypatch.setenv(name, value)
    s3_server.client = s3_server.client or boto3.Session().client("s3", endpoint_url=s3_server.endpoint)
    s3_server.relay.set()
    yield Bucket(s3_server.client, s3_server.relay)
    s3_server.relay.set()
