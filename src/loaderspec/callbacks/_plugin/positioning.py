"""Putting a Loader where Composer's clock is, on the right rank."""

from typing import NamedTuple

from composer.core import State
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec.specs._contract import Step
from loaderspec.specs._runtime import Cursor, Dealing, Driver, Position, find_rank


def ranks_per_batch(state: State) -> int:
    """Under tensor parallelism, neighbouring ranks work on the same rows: Composer puts that axis last."""
    return 1 if state.tp_config is None else state.device_mesh.size(-1)


def take_over(cursor: Cursor, state: State, microbatch_size: int | None = None) -> None:
    """Give a cursor its data-parallel rank, its device and, unless it has one, the Trainer's seed.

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
    cursor.driver = Driver(rank, world_size, state.device._device, dealing)
    cursor.inherit_seed(state.rank_zero_seed)


def follow_length(cursor: Cursor, state: State) -> None:
    """Composer takes a loader's length once, and would cut later epochs of a dataset that has grown."""

    def take_length() -> None:
        state.dataloader_len = cursor.source.steps

    if cursor.driver is not None and not cursor.is_stream and cut_epoch_steps(cursor, state) is None:
        cursor.driver = cursor.driver._replace(before_pass=take_length)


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


def set_steps_tokens(state: State, tokens: int) -> None:
    """For the step that has just ended. Composer counts a batch before algorithms such as SeqLengthWarmup cut it."""
    clock = state.timestamp
    if excess := int(clock.token) - int(state.previous_timestamp.token) - tokens:
        names = "token", "token_in_epoch", "token_in_iteration"
        state.timestamp = clock.copy(**{name: int(getattr(clock, name)) - excess for name in names})


class Bookmark(NamedTuple):
    """Where the clock and the cursor were before a batch was asked for."""

    clock: int
    step: Step | None
    position: Position

    @classmethod
    def of(cls, cursor: Cursor, state: State) -> "Bookmark":
        return cls(int(state.timestamp.batch), cursor.step, cursor.position)

    def is_unfinished(self, cursor: Cursor, state: State) -> bool:
        """Whether that batch was handed out, but has not been trained on."""
        return cursor.step is not self.step and int(state.timestamp.batch) == self.clock
