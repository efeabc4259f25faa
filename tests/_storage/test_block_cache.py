"""The cache that a machine's ranks and jobs share."""

import multiprocessing
import os
import random
import resource
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import global_batches, invoke, on_ranks
from writers import numbered_ids, write_mds_tokens

from loaderspec import DataError, Loader
from loaderspec._storage import cache_limit, cached, cached_bytes
from loaderspec.datasets import mixture, tabular, tokens

ROWS, LENGTH = 1024, 512
DATA_BYTES = 4 * ROWS * LENGTH


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_mds_tokens(tmp_path_factory.mktemp("mds"), numbered_ids(ROWS, LENGTH), size_limit=DATA_BYTES // 16)


def size_of(blocks):
    return sum(path.stat().st_size for path in blocks.iterdir() if path.name != "total")


def test_ranks_fetch_each_block_once_and_a_later_job_none(folder, bucket):
    url = bucket.upload(folder)

    def read():
        return global_batches(tokens.spec(url, order="blocks"), 32)

    assert on_ranks(4, read) == [global_batches(tokens.spec(folder, order="blocks"), 32)] * 4
    reads = Counter((request["path"], request["range"]) for request in bucket.relay.requests() if request["range"])
    assert set(reads.values()) == {1}
    bucket.relay.set()
    read()
    assert not [request for request in bucket.relay.requests() if request["range"]]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_an_epoch_loads_right_in_a_quarter_of_its_size(tmp_path, bucket, new_cache, monkeypatch, compression):
    ids = numbered_ids(ROWS, LENGTH)
    url = bucket.upload(write_mds_tokens(tmp_path, ids, size_limit=DATA_BYTES // 64, compression=compression))
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", str(DATA_BYTES // 4))
    blocks, found = new_cache(), []
    for batch in Loader(tokens.spec(url, order="blocks", window=8), 8):
        found += batch["input_ids"].tolist()
    assert sorted(found) == ids.tolist()
    assert DATA_BYTES // 8 < size_of(blocks) <= DATA_BYTES // 4
    assert bucket.relay.bytes_sent() < 1.3 * DATA_BYTES


def test_row_groups_that_are_fetched_ahead_stay_until_they_are_read(tmp_path, bucket, monkeypatch):
    values = np.random.default_rng(0).random(160 * 4000)
    pq.write_table(pa.table({"x": values}), path := tmp_path / "a.parquet", row_group_size=4000)
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", str(path.stat().st_size // 4))
    spec = tabular.spec(bucket.put("a.parquet", path.read_bytes()), order="blocks", window=4)
    found = np.concatenate([features["x"] for features, _ in Loader(spec, 200)])
    assert np.array_equal(np.sort(found), np.sort(values))
    assert bucket.relay.bytes_sent() < 1.1 * path.stat().st_size


def test_an_entry_that_is_finished_while_room_is_made_is_still_counted(new_cache, monkeypatch):
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", "3500")
    blocks, is_written, may_finish, glob = new_cache(), threading.Event(), threading.Event(), Path.glob

    def slowly():
        yield bytes(1000)
        is_written.set()
        may_finish.wait()

    def list_and_let_it_finish(folder, pattern):
        listed = list(glob(folder, pattern))
        may_finish.set()
        maker.join(0.3)
        return listed

    (maker := threading.Thread(target=cached_bytes, args=["slow", "a block", slowly], daemon=True)).start()
    is_written.wait()
    monkeypatch.setattr(Path, "glob", list_and_let_it_finish)
    for key in range(3):
        cached_bytes(key, "a block", lambda: [bytes(1000)])
    assert may_finish.is_set()
    maker.join()
    assert size_of(blocks) <= 3500


def test_a_cap_that_is_too_small_says_what_to_do(folder, bucket, monkeypatch):
    url = bucket.upload(folder)
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", "512KiB")
    with pytest.raises(DataError, match='needs all 2.0\\d* MiB.*only 512 KiB.*set order="blocks"'):
        tokens.spec(url)
    with pytest.raises(DataError, match="a window of 64 blocks.*LOADERSPEC_CACHE_LIMIT, or lower window"):
        tokens.spec(url, order="blocks")
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", "3MiB")
    with pytest.raises(DataError, match="and other datasets 2.0"):
        mixture.spec([tokens.spec(url), tokens.spec(bucket.upload(folder, "other"))], weights=[1, 1])


@pytest.mark.parametrize(
    ("given", "size"), [("64MiB", 64 << 20), ("1.5 GB", 1_500_000_000), ("4096", 4096), ("2t", 2e12)]
)
def test_the_cap_is_a_size(monkeypatch, given, size):
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", given)
    assert cache_limit() == size
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", f"-{given}")
    with pytest.raises(DataError, match="must be a size such as"):
        cache_limit()


def test_damaged_entries_are_fetched_again(folder, bucket, new_cache):
    url, blocks = bucket.upload(folder), new_cache()
    expected = global_batches(tokens.spec(url, order="blocks"), 32)
    for number, path in enumerate(path for path in blocks.iterdir()):
        data = path.read_bytes()
        path.write_bytes([b"", data[:-9], bytes([data[0] ^ 1]) + data[1:], bytes(len(data))][number % 4])
    with pytest.warns(UserWarning, match="is damaged, and is being fetched again"):
        assert global_batches(tokens.spec(url, order="blocks"), 32) == expected


def read_for_ever(seed):
    chance = random.Random(seed)
    while True:
        key = chance.randrange(50)
        data = cached_bytes(key, "a block", lambda key=key: (bytes([key]) * 10_000 for _ in range(5))).data
        if data.tobytes() != bytes([key]) * 50_000:
            os._exit(3)


@pytest.mark.slow
def test_kills_leave_no_wrong_byte_no_lock_and_no_excess(new_cache, monkeypatch):
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", "400kB")
    blocks, context, running = new_cache(), multiprocessing.get_context("fork"), []
    for seed in range(34):
        if seed < 30:
            running.append(context.Process(target=read_for_ever, args=[seed]))
            running[-1].start()
        if seed >= 4:
            time.sleep(0.02)
            (victim := running.pop(0)).kill()
            victim.join()
            assert victim.exitcode == -9
    assert 0 < size_of(blocks) <= 400_000
    for key in range(50):
        data = cached_bytes(key, "a block", lambda key=key: [bytes([key]) * 50_000]).data
        assert np.all(data == key) and len(data) == 50_000
    assert not list(blocks.glob("*.unfinished"))


MAKERS = {
    "a block": lambda pause: cached_bytes("key", "a block", lambda: [pause() or b"bytes"]),
    "prepared data": lambda pause: cached("text", "key", lambda folder: pause() or folder.file("a").write_text("a")),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_a_long_wait_for_a_suspended_process_is_told(new_cache, monkeypatch, capfd, kind):
    monkeypatch.setattr("loaderspec._progress.SECONDS_BETWEEN_LINES", 0.05)
    root = new_cache().parent
    holder = multiprocessing.get_context("fork").Process(
        target=MAKERS[kind], args=[lambda: signal.raise_signal(signal.SIGSTOP)]
    )
    holder.start()
    os.waitpid(holder.pid, os.WUNTRACED)
    threading.Timer(1, os.kill, [holder.pid, signal.SIGCONT]).start()
    with ThreadPoolExecutor() as pool:
        list(pool.map(MAKERS[kind], [lambda: pytest.fail("It was made twice.")] * 3))
    holder.join()
    assert capfd.readouterr().err.count(f"Waiting for a file that is being written to the cache {root}.") == 1


def test_the_command_shows_and_clears_only_what_is_ours(folder, bucket, new_cache):
    blocks = new_cache()
    with Loader(tokens.spec(bucket.upload(folder), order="blocks"), 32) as loader:
        before = list(loader)
        (blocks / "notes.txt").write_text("mine")
        (blocks.parent / "photos-2024").mkdir()
        assert "downloaded or unpacked: 2." in invoke("cache").output
        assert "downloaded or unpacked: 0 bytes in 0 files" in invoke("cache", "--clear").output
        assert (blocks / "notes.txt").exists() and (blocks.parent / "photos-2024").exists()
        assert len(list(loader)) == len(before)


def test_a_cache_that_cannot_be_written_is_named_and_keeps_nothing(folder, bucket, new_cache):
    spec = tokens.spec(bucket.upload(folder), max_seq_len=LENGTH, order="blocks")
    blocks = new_cache()

    def read_with_small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        with pytest.raises(DataError, match=f"Cannot keep {bucket.url}.* in the cache {blocks}.*too large"):
            list(Loader(spec, 32, max_bad_rows=1000))

    on_ranks(1, read_with_small_files)
    assert global_batches(spec, 32) == global_batches(tokens.spec(folder, order="blocks"), 32)
