"""Writing and removing checkpoints so that each is whole or absent, whenever the job is killed."""

import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from composer.core import State
from composer.utils import dist
from torch.distributed.checkpoint import CheckpointException

from loaderspec._composer import save_checkpoint
from loaderspec._errors import WriteError, cannot_write, disk_fault, writing
from loaderspec._storage import cleared, flush, put_in_place
from loaderspec.trainer._checkpoints.files import aside
from loaderspec.trainer._checkpoints.sharded import shard_of
from loaderspec.trainer._checkpoints.together import together


def write_checkpoint(state: State, path: Path, **options: Any) -> Path | None:
    """All ranks write the file, or the sharded folder, at `path`. Returns the file that this rank wrote, if any."""
    unfinished, is_first = aside(path), dist.get_global_rank() == 0
    shard = shard_of(dist.get_global_rank()) if state.fsdp_sharded_state_dict_enabled else ""
    with cleared(unfinished.parent) if is_first else nullcontext():
        with together(), writing(path):
            if is_first:
                (unfinished / shard).parent.mkdir(parents=True)
        has_written, fault = save_to(state, unfinished / shard, path, options)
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


def save_to(state: State, file: Path, path: Path, options: dict[str, Any]) -> tuple[bool, WriteError | None]:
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
