"""Every dataset gives from a bucket what it gives from a disk."""

import http.server
import json
import os
import pickle
import sys
import threading
from types import SimpleNamespace

import cases
import h5py
import numpy as np
import pyarrow.parquet
import pytest
from relay import free_port, serve
from support import global_batches, invoke, no_warnings, on_ranks, states_after_each_step, whole, write_h5
from writers import numbered_ids, write_mds_tokens

from loaderspec import DataError, Loader
from loaderspec._storage import File
from loaderspec.datasets import hdf5, huggingface, tabular, tokens

WITH_FILES = [
    name
    for name in cases.CASES
    if not name.startswith(("user", "synthetic", "stream", "bucketed", "huggingface", "split"))
    and name not in ("mixture_of_built_ins", "tabular_in_memory")
]


@pytest.mark.parametrize("name", WITH_FILES)
@pytest.mark.slow_except("tokens_*", "hdf5_*", "tabular_parquet", "imagefolder_*", "webdataset_*", "arrays_in_patches")
def test_a_url_gives_the_same_batches_and_states(tmp_path, bucket, monkeypatch, name):
    def from_the_bucket(spec):
        def as_url(value):
            is_path = isinstance(value, os.PathLike)
            return (
                str(value).replace(str(tmp_path / "remote"), bucket.upload(tmp_path / "remote")) if is_path else value
            )

        return lambda *values, **options: spec(*map(as_url, values), **{k: as_url(v) for k, v in options.items()})

    for folder in "local", "remote":
        (tmp_path / folder).mkdir()
    local = cases.CASES[name](tmp_path / "local")
    for alias, module in list(vars(cases).items()):
        if getattr(module, "__package__", "") == "loaderspec.datasets":
            monkeypatch.setattr(cases, alias, SimpleNamespace(**{**vars(module), "spec": from_the_bucket(module.spec)}))
    monkeypatch.setattr(cases, "pages", from_the_bucket(cases.pages))
    remote = cases.CASES[name](tmp_path / "remote")
    (tmp_path / "remote").rename(tmp_path / "gone")

    expected = global_batches(local, 5, epochs=2)
    assert global_batches(remote, 5, world=2, epochs=2) == expected
    assert global_batches(pickle.loads(pickle.dumps(remote)), 5, epochs=2) == expected
    assert states_after_each_step(remote, 5, 1) == states_after_each_step(local, 5, 1)
    assert bucket.relay.bytes_sent()


@pytest.mark.parametrize("layout", [{}, {"chunks": (7, 512)}, {"chunks": (7, 512), "compression": "gzip"}])
def test_hdf5_by_blocks(tmp_path, bucket, layout):
    ids = numbered_ids(100, 512)
    for number, part in enumerate(np.split(ids, [31])):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file.create_dataset("x", data=part, **layout)
            file["name"] = [str(row) for row in part[:, 0]]
    local, remote = (
        hdf5.spec(path, keys=["x", "name"], order="blocks") for path in (tmp_path, bucket.upload(tmp_path))
    )
    assert whole(remote)["x"].tolist() == ids.tolist()
    assert global_batches(remote, 10, world=2) == global_batches(local, 10)


@pytest.mark.parametrize("order", [None, "blocks", "full"])
def test_parquet_fetches_only_the_columns_that_it_reads(tmp_path, bucket, order):
    table = pyarrow.table({"id": range(40), "wide": [os.urandom(1 << 20) for _ in range(40)]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=5, write_statistics=False)
    local, remote = (tabular.spec(path, columns=["id"], order=order) for path in (tmp_path, bucket.upload(tmp_path)))
    assert global_batches(remote, 4, world=2) == global_batches(local, 4)
    assert (bucket.relay.bytes_sent() < 1 << 20) == (order != "full")


def test_hugging_face_files_and_saved_datasets(tmp_path, bucket):
    from datasets import Dataset

    Dataset.from_dict({"label": range(9)}).save_to_disk(tmp_path / "saved")
    Dataset.from_dict({"label": range(9)}).to_json(tmp_path / "rows.jsonl")
    url = bucket.upload(tmp_path)
    for name in "saved", "rows.jsonl":
        assert global_batches(huggingface.spec(f"{url}/{name}"), 3) == global_batches(
            huggingface.spec(tmp_path / name), 3
        )


def test_pack_reads_and_writes_urls(bucket, tmp_path):
    bucket.put("books/a.txt", b"one")
    bucket.put("books/b.jsonl", b'{"text": "two"}\n')
    arguments = "pack", f"{bucket.url}/books/*", f"{bucket.url}/corpus.h5"
    assert invoke(*arguments).exit_code == 0
    (tmp_path / "corpus.h5").write_bytes(bucket.get("corpus.h5"))
    with h5py.File(tmp_path / "corpus.h5") as file:
        assert file["data"][:].tobytes() == b"one\0two\0"
    assert "--overwrite" in invoke(*arguments).output


def test_globs_lists_odd_names_and_folder_markers(bucket):
    names = ["a b/é+1%20.bin", "a b/2.bin", "a b/deeper/3.bin", "a bc/4.bin"]
    for number, name in enumerate(names):
        bucket.put(name, np.full(2, 1000 + number, np.uint16).tobytes())
    bucket.put("a b/", b"")
    bucket.put("a b/deeper/", b"")

    def files_read(path):
        batch = whole(tokens.spec(path, max_seq_len=1))
        return (batch["input_ids"].flatten()[::2] - 1000).tolist()

    with no_warnings():
        assert files_read(f"{bucket.url}/a b/") == [1, 2, 0]
        assert files_read(f"{bucket.url}/a b/**/*.bin") == [1, 2, 0]
        assert files_read(f"{bucket.url}/a*/?.bin") == [1, 3]
        assert files_read([f"{bucket.url}/{name}" for name in names[::3]]) == [0, 3]


def test_a_listing_of_several_pages_loses_no_file(bucket, monkeypatch):
    from loaderspec._storage import Folder, remote

    monkeypatch.setattr(remote, "_KEYS_A_PAGE", 3)
    urls = [bucket.put(f"data/{name}", b"") for name in ("a", "a-b/c", "a.b", "b/c", "b/d", "c", "d", "e", "f")]
    assert sorted(map(str, Folder(f"{bucket.url}/data").files(recursive=True))) == sorted(urls)
    assert len(bucket.relay.requests()) > 2


def test_a_web_server(tmp_path, bucket):
    write_mds_tokens(tmp_path, numbered_ids(200, 64), size_limit=30_000)
    bucket.upload(tmp_path)
    url = f"http://127.0.0.1:{bucket.relay.port}/{bucket.name}/data"
    for order in "full", "blocks":
        assert global_batches(tokens.spec(url, order=order), 8) == global_batches(tokens.spec(tmp_path, order=order), 8)


def test_a_web_server_that_knows_no_ranges_gives_whole_files_or_says_so(tmp_path, bucket):
    np.arange(1000, 100_000, dtype=np.uint32).tofile(tmp_path / "a.bin")
    port = free_port()
    server = serve([sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", tmp_path, port], port)
    try:
        url, options = f"http://127.0.0.1:{port}/a.bin", {"max_seq_len": 1000, "dtype": "uint32"}
        assert global_batches(tokens.spec(url, **options), 8) == global_batches(tokens.spec(tmp_path, **options), 8)
        with pytest.raises(DataError, match="answers requests for ranges"):
            whole(tokens.spec(url, order="blocks", **options))
    finally:
        server.kill()
        server.wait()


def test_nothing_is_reused_from_a_server_that_gives_no_version(new_cache):
    class Bare(http.server.BaseHTTPRequestHandler):
        body = b"old"

        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", "3")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    new_cache()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bare) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            for Bare.body in b"old", b"new":
                assert File(f"http://127.0.0.1:{server.server_port}/a.txt").read() == Bare.body
        finally:
            server.shutdown()


def test_other_schemes_go_through_fsspec(tmp_path, new_cache):
    new_cache()
    write_mds_tokens(tmp_path, numbered_ids(200, 64), size_limit=30_000)
    remote, local = (tokens.spec(path, order="blocks") for path in (f"local://{tmp_path}", tmp_path))
    assert global_batches(remote, 8) == global_batches(local, 8)


def test_hdf5_that_points_to_other_files_is_refused(tmp_path, bucket):
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["x"] = h5py.ExternalLink(write_h5(tmp_path / "source.h5", x=[1, 2]), "x")
    with pytest.raises(DataError, match="'x' lies in other files"):
        hdf5.spec(f"{bucket.upload(tmp_path)}/link.h5", keys="x")


def test_workers_and_ranks_that_are_forked_in_mid_fetch_read_rightly(tmp_path, bucket, new_cache):
    write_mds_tokens(tmp_path, numbered_ids(400, 512), size_limit=200_000)
    spec = tokens.spec(bucket.upload(tmp_path), order="blocks", window=4)
    expected = global_batches(tokens.spec(tmp_path, order="blocks", window=4), 8)
    bucket.relay.set(latency=0.03)
    with Loader(spec, 8, seed=5) as busy:
        batches = iter(busy)
        next(batches), next(batches)
        new_cache()
        assert on_ranks(2, global_batches, spec, 8) == [expected] * 2
        new_cache()
        assert global_batches(spec._replace(multiprocessing_context="fork"), 8, num_workers=2) == expected
        assert [batch["input_ids"].tolist() for batch in batches] == [[row[1] for row in rows] for rows in expected[2:]]


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a.bin", "https://127.0.0.1/a.bin?X-Amz-Signature=hunter2"])
def test_a_url_with_a_secret_is_refused_without_showing_it(url):
    with pytest.raises(DataError, match="login or a query") as error:
        tokens.spec(url, max_seq_len=4)
    assert "hunter2" not in str(error.value)


def test_credentials_may_come_from_a_profile_and_are_kept_nowhere(tmp_path, bucket, new_cache, monkeypatch):
    url, cache = bucket.put("a.bin", np.arange(1000, 1100, dtype=np.uint16).tobytes()), new_cache().parent
    (tmp_path / "credentials").write_text("[mine]\naws_access_key_id=dummy-id\naws_secret_access_key=dummy-secret\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    spec = tokens.spec(url, max_seq_len=4)
    kept = [json.dumps(states_after_each_step(spec, 4, 1)).encode(), pickle.dumps(spec)]
    kept += [path.read_bytes() for path in cache.rglob("*") if path.is_file()]
    assert b"dummy" not in b"".join(kept)
    assert {request["signed by"] for request in bucket.relay.requests()} == {"dummy-id"}
