"""Which rank this process is."""

import os

import torch.distributed as dist

from loaderspec._errors import DataError, check_count


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fills in a missing rank or world size from the process group, else the launcher's variables, else 0 and 1."""
    if has_process_group():
        found = dist.get_rank(), dist.get_world_size()
    else:
        found = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    rank = check_count("rank", found[0] if rank is None else rank, least=0)
    world_size = check_count("world_size", found[1] if world_size is None else world_size)
    if rank >= world_size:
        raise DataError(f"rank {rank} does not exist in a world of {world_size}. Ranks count from 0.")
    return rank, world_size


def ranks_on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def share_of(rows: int, rank: int, world_size: int) -> tuple[int, int]:
    """Returns the start and the stop of a rank's slots in a global batch. The first ranks take the remainder."""
    size, extra = divmod(rows, world_size)
    first = rank * size + min(rank, extra)
    return first, first + size + (rank < extra)
