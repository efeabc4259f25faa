"""A real Dask cluster of worker processes on loopback."""

from contextlib import contextmanager


@contextmanager
def dask_cluster(workers, cache):
    """Its workers have this process's variables, and so its bucket, but a cache of their own."""
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options |= {"env": {"LOADERSPEC_CACHE": str(cache)}, "silence_logs": 50}
    with LocalCluster(n_workers=workers, threads_per_worker=1, processes=True, **options) as cluster:
        yield cluster


def contents(folder, hidden=True):
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if hidden or not name.startswith(".")}


def contents_of_bucket(bucket, prefix):
    listed = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix=f"{prefix}/").get("Contents", [])
    return {entry["Key"].removeprefix(f"{prefix}/"): bucket.get(entry["Key"]) for entry in listed}
