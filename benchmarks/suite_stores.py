"""Tokens from a bucket and from local MDS: 1 GiB in rows of 1024, batches of 64, shuffled.

The bucket is SeaweedFS, whose `weed` must be on the PATH, behind the relay in `scripts`.
"""

import asyncio
import atexit
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import chain
from pathlib import Path

from harness import contender, memory, passes, table, torch_loader, workers
from suite_tokens import BATCH, LENGTH, as_batch

sys.path.append(str(Path(__file__).absolute().parent.parent / "scripts"))
from relay import Relay, free_port, serve, variables_for

ROWS, SHARD_ROWS, MIB = 1 << 19, 1 << 13, 1 << 20
DATA_BYTES = 2 * ROWS * LENGTH
LINK = {"latency": 0.03, "bytes_per_second": 40 * MIB}
LOCAL_MDS = "local MDS of uint16, 1024 × 64"


def shard_tokens(index):
    """The first two tokens of a row give its number."""
    import numpy as np

    rows = np.random.default_rng(index).integers(0, 50_000, (SHARD_ROWS, LENGTH), dtype=np.uint16)
    rows[:, 0], rows[:, 1] = index, np.arange(SHARD_ROWS)
    return rows


def start_store(folder):
    if shutil.which("weed") is None:
        sys.exit("This suite needs SeaweedFS. Install conda-forge's seaweedfs, and put its `weed` on the PATH.")
    # It also takes each port plus 10,000.
    ports = dict(zip(("master", "volume", "filer", "s3"), range(19333, 19337)))
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 -s3.port.iceberg=0 "
    options += "-master.volumeSizeLimitMB=512 -volume.max=40 -volume.preStopSeconds=0 -volume.minFreeSpace=0"
    (folder / "weed").mkdir()
    # It takes these credentials for its own.
    os.environ.update(variables_for(f"http://127.0.0.1:{ports['s3']}"))
    command = ["weed", "server", f"-dir={folder}/weed", *options.split()]
    atexit.register(serve(command + [f"-{name}.port={port}" for name, port in ports.items()], ports["s3"]).kill)

    # LitData speaks only TLS, so all do.
    def openssl(arguments):
        common = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"]
        subprocess.run(["openssl", *common, *arguments.split()], cwd=folder, check=True, capture_output=True)

    openssl("-subj /CN=benchmark -keyout authority.key -out authority.pem")
    openssl(
        "-subj /CN=127.0.0.1 -CA authority.pem -CAkey authority.key -addext subjectAltName=IP:127.0.0.1 "
        "-addext basicConstraints=CA:FALSE -keyout server.pem -out server.pem"
    )
    relay = {"plain": free_port(), "tls": free_port(), "direct": ports["s3"]}
    atexit.register(Relay.start(relay["plain"], ports["s3"], relay["tls"], folder / "server.pem").kill)
    (folder / "ports.json").write_text(json.dumps(relay))


def direct_client(folder):
    """It goes round the relay."""
    import boto3

    endpoint = f"http://127.0.0.1:{json.loads((folder / 'ports.json').read_text())['direct']}"
    os.environ.update(variables_for(endpoint))
    return boto3.Session().client("s3", endpoint_url=endpoint)


def upload(folder, name):
    client = direct_client(folder)
    client.create_bucket(Bucket=name)
    for path in (folder / name).iterdir():
        client.put_object(Bucket=name, Key=f"data/{path.name}", Body=path.read_bytes())


def write_mds(folder):
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns={"tokens": "ndarray:uint16"}, size_limit=16 * MIB) as writer:
        for row in chain.from_iterable(map(shard_tokens, range(ROWS // SHARD_ROWS))):
            writer.write({"tokens": row})


def prepare(folder):
    start_store(folder)
    write_mds(folder / "mds")
    upload(folder, "mds")


def connect(folder):
    """A machine with an empty cache. Returns the relay and the cache's folder."""
    ports = json.loads((folder / "ports.json").read_text())
    os.environ.update(variables_for(f"https://127.0.0.1:{ports['tls']}"))
    os.environ.update(dict.fromkeys(("SSL_CERT_FILE", "AWS_CA_BUNDLE"), str(folder / "authority.pem")))
    for old in folder.glob("machine*"):
        shutil.rmtree(old)
    os.environ["LOADERSPEC_CACHE"] = cache = tempfile.mkdtemp(prefix="machine", dir=folder)
    os.sync()
    return Relay(ports["plain"]), cache


def cpu_seconds():
    """Of this process and all that it has started."""
    import psutil

    ours = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [ours, *ours.children(recursive=True)])


def remote_epoch(name, relay, make_batches):
    """`make_batches` gives matrices of tokens."""
    import numpy as np

    relay.set(**LINK)
    began, cpu_before, numbers = time.perf_counter(), cpu_seconds(), []
    batches = make_batches()
    for ids in batches:
        if not numbers:
            first_seconds, first_bytes = time.perf_counter() - began, relay.bytes_sent()
        numbers.append(np.asarray(ids)[:, :2].astype(np.int64) @ [SHARD_ROWS, 1])
    seconds, cpu = time.perf_counter() - began, cpu_seconds() - cpu_before
    assert sorted(np.concatenate(numbers).tolist()) == list(range(ROWS))
    parts = statistics.mean(len(set((rows * 32 // ROWS).tolist())) for rows in numbers)
    later_rate = (relay.bytes_sent() - first_bytes) / (seconds - first_seconds)
    return {
        "Loader": name,
        "First batch, s": round(first_seconds, 2),
        "MiB fetched by then": round(first_bytes / MIB, 1),
        "% of the link's rate, over the epoch": round(100 * DATA_BYTES / seconds / LINK["bytes_per_second"]),
        "After the first batch": round(100 * later_rate / LINK["bytes_per_second"]),
        "Fetched ÷ data": round(relay.bytes_sent() / DATA_BYTES, 2),
        "CPU µs a row": round(cpu / ROWS * 1e6, 1),
        "32nds of the data in a batch (a full shuffle: 27.8)": round(parts, 1),
    }


def widened(batches):
    for ids in batches:
        as_batch(ids)
        yield ids


REMOTE = "An epoch from a bucket, with 30 ms of latency and 40 MiB a second"


@table(REMOTE, settings=[{"window": 64}, {"window": 4}], is_repeated=True)
def ours_remote(folder, window):
    from loaderspec import Loader
    from loaderspec.datasets import tokens

    def batches():
        spec = tokens.spec("s3://mds/data", max_seq_len=LENGTH, window=window)
        return (batch["input_ids"] for batch in Loader(spec, BATCH))

    return remote_epoch(f"loaderspec, window={window}" + " (default)" * (window == 64), connect(folder)[0], batches)


def token_column(rows):
    import numpy as np

    return np.stack([row["tokens"] for row in rows])


@table(REMOTE, "streaming", [*workers(0, 2), {"workers": 0, "block": 2 * SHARD_ROWS}])
def streaming_remote(folder, workers, block=None):
    import streaming

    relay, cache = connect(folder)
    streaming.base.util.clean_stale_shared_memory()

    def batches():
        options = {"shuffle": True, "batch_size": BATCH, "shuffle_block_size": block, "predownload": block}
        dataset = streaming.StreamingDataset(remote="s3://mds/data", local=cache, **options)
        return widened(torch_loader(dataset, BATCH, workers, shuffle=False, collate_fn=token_column))

    return remote_epoch(f"Streaming, {workers=}" + f", shuffle_block_size={block}" * bool(block), relay, batches)


def flat_shard(index):
    yield shard_tokens(index).ravel()


@table(REMOTE, "tokens", [*workers(0, 2), {"workers": 0, "one_at_a_time": True}], is_repeated=True)
def litdata_remote(folder, workers, one_at_a_time=False):
    # By default it downloads 16 shards side by side, whatever `max_pre_download` says.
    os.environ["LITDATA_ASYNC_CHUNK_PREFETCH"] = str(int(not one_at_a_time))
    import litdata
    import numpy as np
    from litdata.streaming.item_loader import TokensLoader

    if not (folder / "litdata").exists():
        options = {"chunk_size": SHARD_ROWS * LENGTH, "item_loader": TokensLoader(), "num_workers": 1}
        litdata.optimize(flat_shard, list(range(ROWS // SHARD_ROWS)), str(folder / "litdata"), **options)
        upload(folder, "litdata")
    relay, cache = connect(folder)

    def batches():
        options = {"item_loader": TokensLoader(LENGTH), "shuffle": True, "cache_dir": cache}
        dataset = litdata.StreamingDataset("s3://litdata/data", **options)
        return widened(torch_loader(dataset, BATCH, workers, shuffle=False, collate_fn=np.stack))

    return remote_epoch(f"LitData, {workers=}" + ", one shard at a time" * one_at_a_time, relay, batches)


@table(REMOTE, is_repeated=True)
def bare_download(folder):
    os.environ["TOKIO_WORKER_THREADS"] = "1"
    from obstore.store import from_url

    relay, cache = connect(folder)
    store, ranges = from_url("s3://mds"), []
    for path in (folder / "mds").glob("*.mds"):
        ranges += [(path.name, start, start + MIB) for start in range(0, path.stat().st_size, MIB)]

    async def save(name, start, stop):
        async with turns:
            data = await store.get_range_async(f"data/{name}", start=start, end=stop)
        (Path(cache) / f"{name}-{start}").write_bytes(data)

    async def save_all():
        await asyncio.gather(*(save(*bounds) for bounds in ranges))

    relay.set(**LINK)
    turns, before = asyncio.Semaphore(32), cpu_seconds()
    asyncio.run(save_all())
    microseconds = (cpu_seconds() - before) / ROWS * 1e6
    return {"Loader": "Limit: obstore alone, saving ranges to files", "CPU µs a row": round(microseconds, 1)}


@contender(LOCAL_MDS, "loaderspec")
def ours_on_mds(folder):
    from suite_tokens import our_loader

    return passes(our_loader(folder / "mds"), BATCH)


@contender(LOCAL_MDS, "StreamingDataset", "streaming", workers(0, 2))
def streaming_local(folder, workers):
    import streaming

    streaming.base.util.clean_stale_shared_memory()
    dataset = streaming.StreamingDataset(local=str(folder / "mds"), shuffle=True, batch_size=BATCH)
    return passes(torch_loader(dataset, BATCH, workers, shuffle=False, collate_fn=token_column), as_batch)


@contender(LOCAL_MDS, "Streaming's LocalDataset", "streaming", workers(0, 2))
def streaming_by_index(folder, workers):
    import streaming

    dataset = streaming.LocalDataset(str(folder / "mds"))
    return passes(torch_loader(dataset, BATCH, workers, collate_fn=token_column), as_batch)


@contender(LOCAL_MDS, "Zephon", "zephon", [{"runner": runner} for runner in ("inline", "threads", "process")])
def zephon_local(folder, runner):
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    def one_pass():
        order = StaticMixtureWorkSource(
            [Dataset.from_path("mds", str(folder / "mds"))], {"mds": 1.0}, shuffle_within_shard=True
        )
        for batch in Pipeline(order).batch(BATCH).options(runner=runner, max_workers=2):
            yield as_batch(token_column([record.payload for record in batch.records]))

    return one_pass


@table("A bucket with ten times the data, and a cache of 256 MiB", settings=[{"copies": 1}, {"copies": 10}])
def remote_memory(folder, copies):
    from loaderspec import Loader
    from loaderspec.datasets import tokens

    index, client = json.loads((folder / "mds/index.json").read_text()), direct_client(folder)
    shards, index["shards"] = index["shards"][:32], []
    size = copies * sum(shard["raw_data"]["bytes"] for shard in shards)
    for name, shard in (
        (f"{copy}-{shard['raw_data']['basename']}", shard) for copy in range(copies) for shard in shards
    ):
        data = (folder / "mds" / shard["raw_data"]["basename"]).read_bytes()
        client.put_object(Bucket="mds", Key=f"times{copies}/{name}", Body=data)
        index["shards"].append({**shard, "raw_data": {**shard["raw_data"], "basename": name}})
    client.put_object(Bucket="mds", Key=f"times{copies}/index.json", Body=json.dumps(index).encode())
    relay, cache = connect(folder)
    os.environ["LOADERSPEC_CACHE_LIMIT"] = "256MiB"
    relay.set()
    before, added, on_disk = memory(), [], 0
    for step, _ in enumerate(Loader(tokens.spec(f"s3://mds/times{copies}", max_seq_len=LENGTH), BATCH)):
        if step % 200 == 0:
            added.append(memory() - before)
            on_disk = max(on_disk, int((Path(cache) / "blocks/total").read_bytes()))
    return {
        "Data, MiB": round(size / MIB),
        "Private memory added, MiB: median": round(statistics.median(added)),
        "Highest": round(max(added)),
        "Cache at its fullest, MiB": round(on_disk / MIB),
        "Fetched ÷ data": round(relay.bytes_sent() / size, 2),
    }


@table("Opening an index of 100,000 shards in a bucket", is_repeated=True)
def large_index(folder):
    from loaderspec import Loader
    from loaderspec.datasets import tokens

    index = json.loads((folder / "mds/index.json").read_text())
    shard = index["shards"][0]
    index["shards"] = [{**shard, "raw_data": {**shard["raw_data"], "basename": f"{at}.mds"}} for at in range(100_000)]
    direct_client(folder).put_object(Bucket="mds", Key="many/index.json", Body=json.dumps(index).encode())
    relay, _ = connect(folder)
    relay.set(**LINK)
    began = time.perf_counter()
    loader = Loader(tokens.spec("s3://mds/many", max_seq_len=LENGTH), BATCH)
    opened = time.perf_counter()
    next(iter(loader.sampler))
    return {
        "Data, GiB": round(100_000 * shard["raw_data"]["bytes"] / (1 << 30)),
        "Opening, s": round(opened - began, 1),
        "Laying out the epoch, s": round(time.perf_counter() - opened, 1),
        "Requests": len(relay.requests()),
    }
