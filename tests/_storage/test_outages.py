"""A store that fails: for a while, for good, or by changing its objects."""

import time

import psutil
import pyarrow.parquet
import pytest
from cases import table_of, write_pictures
from support import global_batches
from writers import numbered_ids, write_mds_tokens

from loaderspec import DataError, Loader
from loaderspec._storage import File
from loaderspec.datasets import concat, imagefolder, mapped, mds, tabular, tokens

BY_BLOCKS = {"order": "blocks", "window": 2}


@pytest.fixture
def url(tmp_path, bucket):
    return bucket.upload(write_mds_tokens(tmp_path, numbered_ids(200, 512), size_limit=100_000))


@pytest.mark.parametrize("order", ["full", "blocks"])
@pytest.mark.slow_except("blocks")
def test_faults_that_pass_change_no_batch(tmp_path, bucket, url, monkeypatch, order):
    monkeypatch.setenv("LOADERSPEC_RETRY_SECONDS", "8")
    faults = [503, None, "reset", None, "cut", "cut", None, 500, None, 429, None, "stall", "cut", None, 503, "cut"]
    bucket.relay.set(faults=faults)
    found = global_batches(tokens.spec(url, order=order), 8)
    assert found == global_batches(tokens.spec(tmp_path, order=order), 8)
    assert [request["fault"] for request in bucket.relay.requests()].count("cut") == 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(503, "503 Service Unavailable"), ("reset", "reset"), ("cut", "Incomplete|end of file"), ("stall", "TimedOut")],
)
@pytest.mark.slow_except("503*", "reset*")
def test_an_outage_stops_the_run_in_time_with_the_url_and_the_cause(bucket, url, monkeypatch, fault, cause):
    loader = Loader(tokens.spec(url, max_seq_len=512, **BY_BLOCKS), 8, max_bad_rows=1000)
    loader.state_dict()
    monkeypatch.setenv("LOADERSPEC_RETRY_SECONDS", "1")
    bucket.relay.set(faults=[fault], repeats=True)
    began = time.monotonic()
    with pytest.raises(DataError, match=rf"{url}/shard.\d+.mds cannot be read: .*({cause}).*tried for 1 s"):
        list(loader)
    assert time.monotonic() - began < 60
    assert len(bucket.relay.requests()) > 2


def test_an_object_that_was_given_up_on_is_not_waited_for_again_while_others_work(bucket, monkeypatch):
    """As when it was being fetched ahead, and now its read comes up."""
    monkeypatch.setenv("LOADERSPEC_RETRY_SECONDS", "4")
    failing, sound = (File(bucket.put(name, bytes(100))).pinned() for name in ("failing.bin", "sound.bin"))
    tries = []
    for start in 0, 10:
        bucket.relay.set(faults=[503], repeats=True, within="failing.bin")
        sound.fetched(start, 50)
        with pytest.raises(DataError, match=r"failing\.bin cannot be read: 503"):
            failing.fetched(start, 50)
        tries.append([request["fault"] for request in bucket.relay.requests()].count(503))
    assert tries[0] > 3 and tries[1] == 1


def wrapped_mds(folder, bucket):
    rows = mds.spec(bucket.upload(write_mds_tokens(folder, numbered_ids(200, 512))), **BY_BLOCKS)
    return concat.spec([mapped.spec(rows, function=dict)])


def pictures(folder, bucket):

    return imagefolder.spec(bucket.upload(write_pictures(folder, count=70)), crop_size=4)


def table(folder, bucket):

    pyarrow.parquet.write_table(table_of(200), folder / "a.parquet", row_group_size=20)
    return tabular.spec(bucket.upload(folder), columns=["id"], **BY_BLOCKS)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("make", [wrapped_mds, pictures, table])
@pytest.mark.slow_except("wrapped_mds-0", "table-*")
def test_an_outage_is_never_a_bad_row(tmp_path, bucket, new_cache, monkeypatch, make, workers):
    spec = make(tmp_path, bucket)._replace(multiprocessing_context="fork" if workers else None)
    with Loader(spec, 8, num_workers=workers, max_bad_rows=1000) as loader:
        loader.state_dict()
        new_cache()
        monkeypatch.setenv("LOADERSPEC_RETRY_SECONDS", "1")
        bucket.relay.set(faults=[503], repeats=True)
        with pytest.raises(DataError, match=f"{bucket.url}.* cannot be read: 503"):
            next(iter(loader))


def test_what_is_missing_or_forbidden_is_named_at_once(bucket, url):
    for path in f"{url}-typo", f"{url}/*.bin", "s3://no-such-bucket/data":
        with pytest.raises(DataError, match="no such file or folder|does not exist"):
            tokens.spec(path)
    bucket.delete("data/shard.00002.mds")
    with pytest.raises(DataError, match=f"{url}/shard.00002.mds does not exist"):
        tokens.spec(url)
    bucket.relay.set(faults=[403], repeats=True)
    with pytest.raises(DataError, match=f"{url}.*access was denied.*403"):
        tokens.spec(url)
    assert len(bucket.relay.requests()) < 10


def test_a_bucket_that_cannot_be_listed_is_still_read(tmp_path, bucket, url):
    bucket.relay.set(faults=[403], repeats=True, within="list-type")
    assert global_batches(tokens.spec(url), 8) == global_batches(tokens.spec(tmp_path), 8)


@pytest.mark.parametrize(("change", "message"), [("put", "was replaced or changed"), ("delete", "was deleted")])
def test_an_object_that_changes_during_the_run_is_named(bucket, url, change, message):
    with Loader(tokens.spec(url, max_seq_len=512, **BY_BLOCKS), 8, max_bad_rows=1000) as loader:
        loader.state_dict()
        key = "data/shard.00002.mds"
        bucket.put(key, bucket.get(key)[:-1] + b"\x01") if change == "put" else bucket.delete(key)
        with pytest.raises(DataError, match=f"{url}/shard.00002.mds {message}"):
            list(loader)


def test_a_wrong_hash_is_named_and_not_kept(tmp_path, bucket):
    url = bucket.upload(write_mds_tokens(tmp_path, numbered_ids(20, 8), hashes=["xxh3_64"]))
    good = bucket.get("data/shard.00000.mds")
    bucket.put("data/shard.00000.mds", good[:-1] + b"\x01")
    for _ in range(2):
        with pytest.raises(DataError, match=f"{url}/shard.00000.mds has the xxh3_64 hash"):
            list(Loader(tokens.spec(url), 4, max_bad_rows=1000))


def test_a_fetcher_that_is_killed_is_replaced(tmp_path, bucket, url):
    bucket.relay.set(latency=0.02)
    found = []
    for step, batch in enumerate(Loader(tokens.spec(url, **BY_BLOCKS), 8, seed=5)):
        found.append(batch["input_ids"].tolist())
        if step == 1:
            running = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
            [fetcher] = [child for child in running if child.cmdline()[-1].endswith("fetching")]
            fetcher.kill()
    assert found == [[row[1] for row in rows] for rows in global_batches(tokens.spec(tmp_path, **BY_BLOCKS), 8)]
