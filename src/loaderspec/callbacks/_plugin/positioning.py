"""Putting a Loader where Composer's clock is, on the right rank, and in agreement with the other ranks."""

from typing import Any

import torch
from composer.core import State
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec.specs._contract import UnreadableRowError, without_options
from loaderspec.specs._runtime import Cursor, Driver, find_rank


def take_over(cursor: Cursor, state: State) -> None:
    """Give a cursor its data-parallel rank, its device and, unless it has one, the Trainer's seed."""
    # Composer puts the tensor-parallel axis last, so the ranks that share a batch are neighbours.
    degree = 1 if state.tp_config is None else state.tp_config.tensor_parallel_degree
    rank, world_size = dist.get_global_rank() // degree, dist.get_world_size() // degree
    given = cursor.given_rank
    if given != (None, None) and find_rank(*given) != (rank, world_size):
        raise DataError(
            f"The Loader was given rank {given[0]} of {given[1]}, but this is data-parallel rank {rank} of "
            f"{world_size}, so rows would be lost or repeated. Leave out rank and world_size."
        )
    cursor.driver = Driver(rank, world_size, state.device._device)
    cursor.inherit_seed(state.rank_zero_seed)


def hand_back(cursor: Cursor) -> None:
    if cursor.driver is not None:
        cursor.release()
        cursor.driver = None


def cut_epoch_steps(cursor: Cursor, state: State) -> int | None:
    """The steps that Composer cuts each epoch to, if it takes fewer than there are."""
    steps = cursor.source.steps
    if state.dataloader_len is None or (steps is not None and int(state.dataloader_len) >= steps):
        return None
    return int(state.dataloader_len)


def is_past_the_cut(cursor: Cursor, state: State) -> bool:
    """Composer does not notice this itself, because it restarts its count of an epoch's steps on resume."""
    steps = cut_epoch_steps(cursor, state)
    return steps is not None and int(state.timestamp.batch_in_epoch) >= steps


def check_ranks_agree(cursor: Cursor) -> None:
    if dist.get_world_size() == 1:
        return
    state = cursor.state_dict()
    facts: dict[str, Any] = {
        "the global batch size": cursor.global_batch_size,
        **{name: state[name] for name in ("seed", "epoch", "done", "order")},
        "position": state["rows"],
        "drop_last": cursor.spec.drop_last,
        "skip_steps": cursor.skips.ranges,
        # An option may rightly hold a function that knows its rank.
        **without_options(state["fingerprint"]),
    }
    first, *others = dist.all_gather_object(facts)
    for rank, theirs in enumerate(others, 1):
        if differing := [key for key in {**first, **theirs} if first.get(key) != theirs.get(key)]:
            found = "; ".join(
                f"{key} is {first.get(key)!r} on rank 0 and {theirs.get(key)!r} there" for key in differing
            )
            raise DataError(
                f"Rank {rank} disagrees with rank 0: {found}. The run would lose and repeat rows. "
                "Give every rank the same seed, options and data."
            )


def check_bad_rows(cursor: Cursor, state: State) -> int:
    """The rows that all ranks have replaced in this epoch. Past the limit they stop together."""
    total = state.device.tensor_to_device(torch.tensor(len(cursor.bad_rows)))
    dist.all_reduce(total)
    count = int(total) * cursor.ranks[1] // dist.get_world_size()
    if count > cursor.max_bad_rows:
        faults = [fault for found in dist.all_gather_object(cursor.bad_rows) for fault in found.values()]
        raise UnreadableRowError(
            f"{count} rows of this epoch are unreadable, and max_bad_rows is {cursor.max_bad_rows}. "
            f"Repair the data or raise the limit. {' '.join(faults[-3:])}"
        )
    return count
