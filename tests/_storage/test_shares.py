"""How much each machine fetches. Counted from what the datasets ask the cache for, and at the relay."""

import json
import time

import numpy as np
import pytest
from support import no_warnings
from writers import numbered_ids, write_mds_tokens

from loaderspec import Loader
from loaderspec.datasets import bucketed, mixture, split, tokens, weighted
from loaderspec.specs._contract import reader_of

MACHINES, LENGTH, FILE_BYTES = 8, 256, 8 << 20


@pytest.fixture
def source(bucket):
    def make(name, size=FILE_BYTES, **options):
        url = bucket.put(f"{name}.bin", np.resize(np.arange(1000, 1999, dtype=np.uint16), size // 2 + 1).tobytes())
        return tokens.spec(url, max_seq_len=LENGTH, order="blocks", **options)

    return make


def bytes_asked_for(spec, batch_size, machines):
    dataset = reader_of(spec.dataset).dataset
    by_machine = (Loader(spec, batch_size, rank=rank, world_size=machines).sampler for rank in range(machines))
    return sum(fetch.size for rows in by_machine for fetch in dataset.fetches(np.array(list(rows))))


WRAPPERS = {
    "bare": lambda make: make("a"),
    "num_samples": lambda make: make("a", num_samples=16_000),
    "data_subset": lambda make: make("a", data_subset="0.1-0.9"),
    "split": lambda make: split.spec(make("a"), fractions=[0.9, 0.1], part=0),
    "weighted": lambda make: weighted.spec(make("a"), weights=1 + np.arange(FILE_BYTES // 2 // LENGTH) % 3),
}


@pytest.mark.parametrize("batch_size", [256, 1000])
@pytest.mark.parametrize("name", WRAPPERS)
def test_eight_machines_need_little_more_than_one(source, name, batch_size):
    spec = WRAPPERS[name](source)
    assert bytes_asked_for(spec, batch_size, MACHINES) <= 1.2 * bytes_asked_for(spec, batch_size, 1)


@pytest.mark.parametrize("batch_size", [256, 1000])
def test_and_not_much_more_of_a_mixture(source, batch_size):
    spec = mixture.spec([source(name, share << 21) for name, share in zip("abc", (6, 3, 1))], weights=[6, 3, 1])
    assert bytes_asked_for(spec, batch_size, MACHINES) <= 1.5 * (10 << 21)


@pytest.mark.slow
def test_the_relay_counts_the_same(tmp_path, bucket, new_cache):
    ids = numbered_ids(2048, 1024)
    url, found = bucket.upload(write_mds_tokens(tmp_path, ids, size_limit=1 << 19)), []
    for rank in range(MACHINES):
        new_cache()
        with no_warnings(), Loader(tokens.spec(url, order="blocks"), 64, rank=rank, world_size=MACHINES) as loader:
            found += [row for batch in loader for row in batch["input_ids"].tolist()]
    assert sorted(found) == ids.tolist()
    assert bucket.relay.bytes_sent() <= 1.2 * ids.nbytes


def test_machines_that_would_fetch_the_same_blocks_are_told(source, monkeypatch):
    with no_warnings():
        next(iter(Loader(source("a", 1 << 20, window=2), 64, rank=0, world_size=MACHINES)))
    monkeypatch.setattr("loaderspec.specs._runtime.fetching._TRIFLING_BYTES", 1 << 19)
    with pytest.warns(UserWarning, match="together they fetch about 4.0 times the data"):
        next(iter(Loader(source("a", 1 << 20, window=2), 64, rank=0, world_size=MACHINES)))
    with pytest.warns(UserWarning, match="max_tokens sorts the whole epoch"):
        bucketed.spec(source("a", 1 << 20), lengths=[LENGTH] * 2048, max_tokens=1000)


def test_a_resume_fetches_only_the_window_that_it_lands_in(source, bucket):
    spec = source("a", window=8)
    with Loader(spec, 8) as loader:
        loader.seek(3, 1000)
        state = loader.state_dict()
    bucket.relay.set()
    with Loader(spec, 8) as resumed:
        resumed.load_state_dict(state)
        next(iter(resumed))
        time.sleep(0.3)
    assert 8 <= len(bucket.relay.requests()) <= 16
    assert bucket.relay.bytes_sent() <= 16 * (16 << 10)


@pytest.mark.slow
def test_an_index_of_a_hundred_thousand_shards_needs_no_request_for_each(tmp_path, bucket):
    index = json.loads((write_mds_tokens(tmp_path, numbered_ids(100, 8)) / "index.json").read_text())
    [shard] = index["shards"]
    index["shards"] = [{**shard, "raw_data": {**shard["raw_data"], "basename": f"{at}.mds"}} for at in range(100_000)]
    bucket.put("data/index.json", json.dumps(index).encode())
    assert len(tokens.spec(f"{bucket.url}/data", max_seq_len=8).dataset) == 10_000_000
    assert {request["path"] for request in bucket.relay.requests()} == {f"/{bucket.name}/data/index.json"}
