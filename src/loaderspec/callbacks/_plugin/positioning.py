"""Giving a Loader the rank, the device and the seed that Composer has for it."""

from dataclasses import dataclass

from composer.core import State
from composer.utils import dist

from loaderspec._composer import device_of
from loaderspec._errors import DataError
from loaderspec.specs._runtime import Cursor, Dealing, Driver, find_rank


@dataclass
class TrainerFacts:
    """What `loaderspec.Trainer` tells the callback, since Composer's state does not. The defaults suit Composer's."""

    keeps_loss_scope: bool = False
    is_bit_exact: bool = False
    # The size of the whole microbatches that ranks take in the evaluation under way.
    exact_eval_size: int | None = None
    steps_schedulers_by_batch: bool | None = None


def ranks_per_batch(state: State) -> int:
    """Returns how many neighbouring ranks work on the same rows, as they do under tensor parallelism."""
    return 1 if state.tp_config is None else state.device_mesh.size(-1)


def take_over(cursor: Cursor, state: State, microbatch_size: int | None = None) -> None:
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
    cursor.driver = Driver(rank, world_size, device_of(state), dealing)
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
