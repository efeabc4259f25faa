"""Blocks that are fetched in groups are the same, and fail the same, as those fetched alone."""

import os
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import on_ranks

from loaderspec import DataError
from loaderspec._storage import File, Memo, Range, fetched_together
from loaderspec._storage.block_cache import WantedBlock, cached_bytes, cached_together
from loaderspec.specs._contract import Fetch
from loaderspec.specs._runtime.fetching import FetchQueue

DATA = np.random.default_rng(0).bytes(5 << 20)


def ranges_asked_for(bucket):
    return [request["range"] for request in bucket.relay.requests() if request["method"] == "GET"]


def test_ranges_of_any_kind_come_back_in_their_order_and_are_fetched_once(tmp_path, bucket):
    (tmp_path / "a.bin").write_bytes(DATA)
    remote, local = File(bucket.put("a.bin", DATA)), File(tmp_path / "a.bin")
    small = [(start, start + 100) for start in range(4000, 0, -100)]
    bounds = [*small, (7, 7), (1, len(DATA)), *small[::3]]
    for _ in range(2):
        found = fetched_together([Range(file, *pair) for pair in bounds for file in (remote, local)])
        assert [data.tobytes() for data in found] == [DATA[start:stop] for start, stop in bounds for _ in range(2)]
    # The long one takes two requests.
    assert len(ranges_asked_for(bucket)) == len(small) + 2


def test_many_ranges_need_few_open_files(bucket):
    file = File(bucket.put("a.bin", DATA[:300]))

    def fetch():
        resource.setrlimit(resource.RLIMIT_NOFILE, [len(os.listdir("/dev/fd")) + 100] * 2)
        return b"".join(fetched_together([Range(file, at, at + 1) for at in range(300)]))

    assert on_ranks(1, fetch) == [DATA[:300]]


def test_a_failure_in_a_group_names_its_own_file_and_leaves_nothing_behind(bucket, new_cache):
    files, blocks = [File(bucket.put(f"{name}.bin", DATA[:100])).pinned() for name in "abc"], new_cache()
    ranges = [Range(file, 10, 20) for file in files]
    bucket.relay.set(faults=[403], within="b.bin")
    with pytest.raises(DataError, match=r"b\.bin cannot be read: access was denied"):
        fetched_together(ranges)
    assert not list(blocks.glob("*.unfinished"))
    assert b"".join(fetched_together(ranges)) == DATA[10:20] * 3


def test_a_group_does_not_wait_for_an_entry_that_another_is_making(new_cache):
    new_cache()

    def write(paths):
        for at, path in paths.items():
            with open(path, "r+b") as file:
                file.write(bytes([at]))

    def make_meanwhile():
        first, held, last = cached_together([WantedBlock(key, "a block", 1) for key in "abc"], write)
        assert (first.data.tolist(), held, last.data.tolist()) == ([0], None, [2])
        yield b"\7"

    assert cached_bytes("b", "a block", make_meanwhile).data.tolist() == [7]


def test_room_is_made_for_a_whole_group_before_any_of_it_is_written(new_cache, monkeypatch):
    monkeypatch.setenv("LOADERSPEC_CACHE_LIMIT", "10kB")
    blocks = new_cache()

    def write(paths):
        taken = sum(path.stat().st_size for path in blocks.iterdir() if path.name != "total")
        assert 4 * 1000 < taken <= int((blocks / "total").read_bytes()) <= 10_000

    for group in range(5):
        found = cached_together([WantedBlock((group, at), "a block", 1000) for at in range(4)], write)
        assert [len(entry.data) for entry in found] == [1000] * 4
    with pytest.raises(DataError, match=r"the second needs 10 KiB or more at once"):
        cached_together([WantedBlock("a", "the first", 1), WantedBlock("b", "the second", 10 << 10)], write)
    assert not list(blocks.glob("*.unfinished"))


def test_a_value_that_is_forgotten_while_it_is_computed_is_not_kept():
    memo = Memo(3)

    def outdated():
        memo.forget("key")
        assert memo.get("key", lambda: "new") == "new"
        return "old"

    assert memo.get("key", outdated) == "old"
    assert memo.get("key", lambda: "computed again") == "new"


def test_a_memo_computes_only_what_it_lacks_and_returns_more_than_it_keeps():
    memo, calls = Memo(3), []

    def squares(keys):
        calls.append(keys)
        return [key * key for key in keys]

    assert memo.get_all({1: 1, 2: 1}, squares) == {1: 1, 2: 4}
    assert memo.get_all(dict.fromkeys([2, 3, 4, 5], 1), squares) == {2: 4, 3: 9, 4: 16, 5: 25}
    assert memo.get_all({5: 1, 2: 1}, squares) == {5: 25, 2: 4}
    assert calls == [[1, 2], [3, 4, 5], [2]]


def test_a_sound_block_is_not_blamed_for_a_corrupt_one_in_its_group():
    memo, has_begun = Memo(10), threading.Event()

    def load(keys):
        if "corrupt" in keys:
            has_begun.set()
            time.sleep(0.2)
            raise DataError("corrupt")
        return keys

    with ThreadPoolExecutor() as pool:
        group = pool.submit(memo.get_all, {"sound": 1, "corrupt": 1}, load)
        has_begun.wait()
        assert memo.get_all({"sound": 1}, load) == {"sound": "sound"}
    assert isinstance(group.exception(), DataError)


def test_the_queue_groups_like_fetches_in_their_order_and_goes_on_after_errors():
    groups, may_end, brought = [], threading.Event(), threading.Semaphore(0)

    def bring(keys):
        groups.append(keys)
        brought.release(len(keys))
        may_end.wait()
        raise DataError("an outage")

    def wait_for(count):
        assert all(brought.acquire(timeout=30) for _ in range(count))

    sizes, queue = [10 << 20] * 3 + [1] * 97, FetchQueue()
    queue.add(Fetch(key, size, 0, bring if key else lambda keys: bring(keys)) for key, size in enumerate(sizes))
    wait_for(34)
    assert not brought.acquire(timeout=0.1)
    assert sorted(groups) == [[0], [1], list(range(2, 18)), list(range(18, 34))]
    may_end.set()
    wait_for(66)
    queue.close()
    assert sorted(key for group in groups for key in group) == list(range(100))
