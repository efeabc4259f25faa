"""A real Dask cluster of worker processes on loopback."""

import os
import signal
import threading
from contextlib import contextmanager, suppress

from distributed import Client, LocalCluster, WorkerPlugin


class Killer(WorkerPlugin):
    """Kills the first worker to begin a fourth task, in the midst of that."""

    def __init__(self, record):
        self.record, self.begun = record, 0

    def transition(self, key, start, finish, **_):
        self.begun += finish == "executing"
        if self.begun == 4:
            with suppress(FileExistsError):
                self.record.touch(exist_ok=False)
                threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGKILL)).start()


@contextmanager
def dask_cluster(workers, cache, kills_one=None):
    """Its workers have this process's variables, and so its bucket, but a cache of their own.

    With `kills_one`, that file is made when a worker is killed.
    """
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options |= {"env": {"LOADERSPEC_CACHE": str(cache)}, "silence_logs": 50}
    with LocalCluster(n_workers=workers, threads_per_worker=1, processes=True, **options) as cluster:
        if kills_one:
            with Client(cluster, set_as_default=False) as client:
                client.register_plugin(Killer(kills_one))
        yield cluster


def contents(folder, hidden=True):
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if hidden or not name.startswith(".")}


def contents_of_bucket(bucket, prefix):
    listed = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix=f"{prefix}/").get("Contents", [])
    return {entry["Key"].removeprefix(f"{prefix}/"): bucket.get(entry["Key"]) for entry in listed}
