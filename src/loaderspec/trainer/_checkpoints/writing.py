"""Writing, uploading and removing checkpoints so that each is whole or absent, whenever the job is killed."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any

from composer.core import State
from composer.utils import dist
from torch.distributed.checkpoint import CheckpointException

from loaderspec._composer import save_checkpoint
from loaderspec._errors import WriteError, cannot_write, disk_fault, writing
from loaderspec._storage import File, cleared, flush, put_in_place, temporary_folder
from loaderspec.trainer._checkpoints.bucket import point
from loaderspec.trainer._checkpoints.files import aside
from loaderspec.trainer._checkpoints.lock import Lease
from loaderspec.trainer._checkpoints.sharded import INDEX, shard_of
from loaderspec.trainer._checkpoints.together import patiently_together, together


def write_checkpoint(state: State, path: Path, **options: Any) -> Path | None:
    """All ranks write the file, or the sharded folder, at `path`. Returns the file that this rank wrote, if any."""
    unfinished, is_first = aside(path), dist.get_global_rank() == 0
    shard = shard_of(dist.get_global_rank()) if state.fsdp_sharded_state_dict_enabled else ""
    with cleared(unfinished.parent) if is_first else nullcontext():
        with together(), writing(path):
            if is_first:
                (unfinished / shard).parent.mkdir(parents=True)
        has_written, fault = _save_to(state, unfinished / shard, path, options)
        with together():
            if fault is not None:
                raise fault
        with together(), writing(path):
            if is_first:
                _move_into_place(unfinished, path)
    if has_written and not is_first:
        # Rank 0 has moved this shard, unless this machine has a disk of its own, from which it will be uploaded.
        with suppress(FileNotFoundError):
            path.mkdir(parents=True, exist_ok=True)
            (unfinished / shard).replace(path / shard)
    return path / shard if has_written else None


def _save_to(state: State, file: Path, path: Path, options: dict[str, Any]) -> tuple[bool, WriteError | None]:
    """Has Composer save to `file`. Returns whether this rank wrote it, and any failure, which names `path`."""
    try:
        return save_checkpoint(state, str(file), options), None
    except CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        refusal, shard = disk_fault(cause), path / shard_of(rank)
        fault = cannot_write(shard, refusal) if refusal else WriteError(f"Cannot write {shard}: {cause!r}.")
    except Exception as error:
        if (refusal := disk_fault(error)) is None:
            raise
        fault = cannot_write(path, refusal)
    # The ranks that did not fail are waiting at a barrier in Composer's save.
    dist.barrier()
    return False, fault


def _move_into_place(unfinished: Path, path: Path) -> None:
    flush(unfinished)
    if path.is_dir():
        # A folder cannot replace another in one move.
        path.rename(aside(path).with_name(".retired"))
    put_in_place(unfinished, path)
    flush(path.parent)


def remove_checkpoint(path: Path) -> None:
    """Removes a checkpoint. A folder is first moved away, so that a kill cannot leave half of it under its name."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    retired = aside(path).with_name(".retired")
    retired.parent.mkdir(exist_ok=True)
    path.rename(retired)
    shutil.rmtree(retired.parent)


class Uploads:
    """Uploads one checkpoint at a time, from a copy on the disk that is removed once it has arrived.

    A sharded checkpoint's index and the link to the latest are sent last, so that what they name is always whole.
    """

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._sending: Future[None] | None = None
        # What rank 0 does once every rank's shard has arrived.
        self._conclude: Callable[[], None] | None = None
        self._url = ""

    @property
    def is_sending(self) -> bool:
        return self._sending is not None and not self._sending.done()

    def save(self, state: State, url: str, link: str | None, **options: Any) -> None:
        """All ranks write their part to the disk, and begin to send it."""
        self.finish()
        is_first, is_sharded = dist.get_global_rank() == 0, state.fsdp_sharded_state_dict_enabled
        with ExitStack() as copy:
            folder = copy.enter_context(temporary_folder())
            file = folder / (shard_of(dist.get_global_rank()) if is_sharded else File(url).name)
            has_written, fault = _save_to(state, file, folder if is_sharded else file, options)
            with together(), writing(file):
                if fault is not None:
                    raise fault
                if is_first:
                    self.lease.check()
            index = (folder / INDEX).read_bytes() if is_first and is_sharded else None
            kept = copy.pop_all()

        def conclude() -> None:
            if index is not None:
                with File(f"{url}/{INDEX}").written_atomically() as target, target.create() as stream:
                    stream.write(index)
            if is_first and link is not None:
                point(link, url)

        def send() -> None:
            with kept:
                if has_written:
                    File(f"{url}/{file.name}" if is_sharded else url).upload(file)
            if not is_sharded:
                conclude()

        thread = ThreadPoolExecutor(1, "loaderspec-upload")
        self._url, self._conclude, self._sending = url, conclude if is_sharded else None, thread.submit(send)
        thread.shutdown(wait=False)

    def finish(self) -> None:
        """All ranks wait until the checkpoint has arrived. If any rank's upload failed, all raise."""
        (sending, self._sending), (conclude, self._conclude) = (self._sending, None), (self._conclude, None)
        if sending is None:
            return
        with patiently_together(f"upload {self._url}"):
            sending.result()
        if conclude is not None:
            with together():
                conclude()

    def wait(self) -> None:
        """Waits for this rank's upload alone and ignores its errors, for a run whose other ranks may have failed."""
        if self._sending is not None:
            self._sending.exception()
        self._sending = self._conclude = None
