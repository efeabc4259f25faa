"""Giving a Loader its rank, device and seed, and what ranks tell each other: their data, and how much of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from composer.core import State
from composer.utils import dist

from loaderspec._composer import device_of
from loaderspec._errors import DataError
from loaderspec.specs._contract import UnreadableRowError, digest, without_options
from loaderspec.specs._runtime import Cursor, Dealing, Driver, find_rank


@dataclass
class TrainerFacts:
    """What `loaderspec.Trainer` tells the callback, since Composer's state does not. The defaults suit Composer's."""

    keeps_loss_scope: bool = False
    is_bit_exact: bool = False
    has_checksums: bool = False
    # The size of the whole microbatches that ranks take in the evaluation under way.
    exact_eval_size: int | None = None
    steps_schedulers_by_batch: bool | None = None


def ranks_per_batch(state: State) -> int:
    """Returns how many neighbouring ranks work on the same rows, as they do under tensor parallelism."""
    return 1 if state.tp_config is None else state.device_mesh.size(-1)


def take_over(cursor: Cursor, state: State, microbatch_size: int | None = None, has_checksums: bool = False) -> None:
    """Gives a cursor its data-parallel rank, its device and, unless it has one, the Trainer's seed.

    With a `microbatch_size`, ranks take whole microbatches.
    """
    degree = ranks_per_batch(state)
    rank, world_size = dist.get_global_rank() // degree, dist.get_world_size() // degree
    given = cursor.given_rank
    if given != (None, None) and find_rank(*given) != (rank, world_size):
        raise DataError(
            f"The Loader was given rank {given[0]} of {given[1]}, but this is data-parallel rank {rank} of "
            f"{world_size}, so rows would be lost or repeated. Leave out rank and world_size."
        )
    dealing = None if microbatch_size is None else Dealing(microbatch_size, in_turn=state.fsdp_enabled)
    cursor.driver = Driver(rank, world_size, device_of(state), dealing, has_checksums=has_checksums)
    cursor.inherit_seed(state.rank_zero_seed)


def hand_back(cursor: Cursor) -> None:
    if cursor.driver is not None:
        cursor.release()
        cursor.driver = None


def cut_epoch_steps(cursor: Cursor, state: State) -> int | None:
    """Returns the steps that Composer cuts each epoch to, or None if it takes them all."""
    steps = cursor.source.steps
    if state.dataloader_len is None or (steps is not None and int(state.dataloader_len) >= steps):
        return None
    return int(state.dataloader_len)


class Tally(NamedTuple):
    """A rank's counts for a step: microbatches, loss tokens, the epoch's replaced rows, and tokens for the clock."""

    microbatches: int
    tokens: int
    bad_rows: int
    trained_tokens: int


def tally_all_ranks(own: Tally, state: State) -> Tally:
    """Returns the most microbatches on any rank, and the sums of the other counts, from one collective."""
    if dist.get_world_size() == 1:
        return own
    gathered = dist.all_gather(state.device.tensor_to_device(torch.tensor(own)))
    microbatches, *counts = torch.stack(gathered).T.tolist()
    return Tally(max(microbatches), *map(sum, counts))


def check_bad_rows(cursor: Cursor, count: int) -> None:
    """Stops all ranks together once they have replaced more rows in this epoch than `max_bad_rows` allows."""
    if count > cursor.max_bad_rows:
        faults = [fault for found in dist.all_gather_object(cursor.bad_rows) for fault in found.values()]
        raise UnreadableRowError(
            f"{count} rows of this epoch are unreadable, and max_bad_rows is {cursor.max_bad_rows}. "
            f"Mend the causes or raise the limit. {' '.join(faults[-3:])}"
        )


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
        "the hash of exclude_rows": digest(cursor.excluded.by_source),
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
