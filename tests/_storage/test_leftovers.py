"""What stays on a machine: it is private, it is on a local disk, and what a killed process left is removed."""

import errno
import fcntl
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import global_batches, on_ranks
from writers import numbered_ids, write_mds_tokens

from loaderspec import DataWarning
from loaderspec._storage import File, cache_folder, cache_root, locked, temporary_folder
from loaderspec.datasets import tabular, tokens
from loaderspec.trainer._checkpoints.lock import FolderLock


def killed_within(block):
    def main():
        with block() as place:
            (place / "large" if isinstance(place, Path) else Path(place.local_path())).write_text("partial")
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(EOFError):
        on_ranks(1, main)


def test_a_killed_writers_file_goes_at_the_next_write(tmp_path):
    killed_within(File(tmp_path / "corpus.h5").written_atomically)
    assert os.listdir(tmp_path)
    with File(tmp_path / "corpus.h5").written_atomically() as file:
        file.write_text("whole")
    assert os.listdir(tmp_path) == ["corpus.h5"]


def test_a_killed_process_temporary_folder_goes_and_a_living_ones_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with temporary_folder() as living:
        killed_within(temporary_folder)
        assert list(tmp_path.glob("*/large"))
        with temporary_folder():
            assert living.exists() and not list(tmp_path.glob("*/large"))
    assert not os.listdir(tmp_path)


def test_a_killed_holders_lock_is_free_even_while_its_child_lives(tmp_path):
    def die():
        with locked(tmp_path / "lock"):
            if not os.fork():
                (tmp_path / "pid").write_text(str(os.getpid()))
                (tmp_path / "pid").rename(tmp_path / "child")
                time.sleep(60)
                os._exit(0)
            while not (tmp_path / "child").exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    (holder := multiprocessing.get_context("fork").Process(target=die)).start()
    os.waitpid(holder.pid, 0)
    try:
        with locked(tmp_path / "lock", waiting=None):
            pass
    finally:
        os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


@pytest.mark.parametrize("exists", [False, True])
def test_others_can_read_nothing_in_the_cache(tmp_path, bucket, monkeypatch, exists):
    cache = tmp_path / "cache"
    if exists:
        cache.mkdir(0o755)
    monkeypatch.setenv("LOADERSPEC_CACHE", str(cache))
    (tmp_path / "rows.csv").write_text("name,ill\nRow7,1\nRow8,0\n")
    tabular.spec(tmp_path / "rows.csv", transforms=[tabular.Categorify()])
    File(bucket.put("private.txt", b"Row7")).read()
    copies = [path for path in cache.rglob("*") if path.is_file() and b"Row7" in path.read_bytes()]
    assert len(copies) > 1
    for path in copies:
        assert stat.S_IMODE((cache / path.relative_to(cache).parts[0]).stat().st_mode) == 0o700


@pytest.mark.parametrize(("kind", "is_moved"), [("ext4", False), ("nfs4", True), ("lustre", True)])
def test_the_default_cache_leaves_a_shared_home(tmp_path, monkeypatch, request, kind, is_moved):
    request.addfinalizer(cache_folder._on_this_machine.cache_clear)
    mounts, read_text = f"root / ext4 rw 0 0\nserver:/home {tmp_path}/home {kind} rw 0 0\n", Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path: mounts if path.name == "mounts" else read_text(path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("LOADERSPEC_CACHE")
    assert cache_root() == tmp_path / (f"loaderspec-cache-{os.getuid()}" if is_moved else "home/loaderspec")


def test_a_cache_works_and_a_save_folder_warns_where_there_is_no_flock(tmp_path, bucket, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    url = bucket.upload(write_mds_tokens(tmp_path, numbered_ids(200, 64), size_limit=30_000))
    remote, local = (tokens.spec(path, order="blocks") for path in (url, tmp_path))
    assert global_batches(remote, 8) == global_batches(local, 8)
    with pytest.warns(DataWarning, match="cannot be locked .*a second job there would go unnoticed"):
        (lock := FolderLock()).acquire(tmp_path)
    lock.release()


def test_a_program_that_ends_in_mid_pass_prints_nothing(tmp_path, bucket):
    url = bucket.upload(write_mds_tokens(tmp_path, numbered_ids(4000, 512), size_limit=50_000))
    bucket.relay.set(latency=0.02)
    program = "from loaderspec import Loader; from loaderspec.datasets import tokens; "
    program += f"batches = iter(Loader(tokens.spec('{url}', order='blocks'), 8)); next(batches); next(batches)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
