"""What the ranks tell each other: once, that they have the same data, and at each step, how much of it."""

from typing import Any, NamedTuple

import torch
from composer.core import State
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec.specs._contract import UnreadableRowError, without_options
from loaderspec.specs._runtime import Cursor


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
