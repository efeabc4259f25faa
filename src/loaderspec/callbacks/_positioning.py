"""What a Loader needs from Composer's state: its rank, its device, and the agreement of the other ranks."""

from typing import Any

import torch
from composer.core import State
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec.specs import Loader
from loaderspec.specs._contract.fingerprint import differences
from loaderspec.specs._contract.reading import UnreadableRowError
from loaderspec.specs._order.base import Mode
from loaderspec.specs._runtime.ranks import find_rank


class Driver:
    """Marks a Loader as positioned by the plugin, and gives it its data-parallel rank."""

    def __init__(self, state: State, loader: Loader) -> None:
        # Composer puts the tensor-parallel axis last, so the ranks that share a batch are neighbours.
        degree = 1 if state.tp_config is None else state.tp_config.tensor_parallel_degree
        self.rank, self.world_size = dist.get_global_rank() // degree, dist.get_world_size() // degree
        given = loader._given_rank
        if given != (None, None) and find_rank(*given) != (self.rank, self.world_size):
            raise DataError(
                f"The Loader was given rank {given[0]} of {given[1]}, but this is data-parallel rank {self.rank} of "
                f"{self.world_size}, so rows would be lost or repeated. Leave out rank and world_size."
            )
        self._loader, self._before = loader, (loader.device, loader.pin_memory)
        loader._driver = self
        loader.pin_memory = True
        if loader.spec.prefetch_fn is not None and loader.device is None:
            loader.device = state.device._device

    def release(self) -> None:
        self._loader._release()
        self._loader._driver = None
        self._loader.device, self._loader.pin_memory = self._before


def inherit_seed(loader: Loader, state: State) -> None:
    """A Loader without a seed of its own takes each Trainer's in turn."""
    if loader._seed is None or loader._seed_is_inherited:
        loader._seed, loader._seed_is_inherited = state.rank_zero_seed, True


def twin_for(loader: Loader, mode: Mode) -> Loader:
    """A Loader of its own for evaluation or prediction, which keeps every row and leaves training's position alone."""
    twin = Loader(
        loader.spec._replace(drop_last=False, shuffle=loader.spec.shuffle and mode != "predict"),
        loader.global_batch_size,
        seed=None if loader._seed_is_inherited else loader._seed,
        rank=loader._given_rank[0],
        world_size=loader._given_rank[1],
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        device=loader.device,
    )
    twin._mode = mode
    return twin


def check_ranks_agree(loader: Loader) -> None:
    if dist.get_world_size() == 1:
        return
    facts: dict[str, Any] = {"the global batch size": loader.global_batch_size, **loader.state_dict()}
    facts["skip_steps"] = loader._skips.ranges
    facts.pop("stream", None)
    facts.update(facts.pop("fingerprint") | {"position": facts.pop("rows"), "drop_last": loader.drop_last})
    everyone = dist.all_gather_object(facts)
    for rank, theirs in enumerate(everyone):
        if changes := differences(everyone[0], theirs, "{key} is {0!r} on rank 0 and {1!r} there"):
            raise DataError(
                f"Rank {rank} disagrees with rank 0: {'; '.join(changes)}. The run would lose and repeat rows. "
                "Give every rank the same seed, options and data."
            )


def check_bad_rows(state: State, loader: Loader) -> int:
    """The rows that all ranks have replaced in this epoch. Past the limit they stop together."""
    total = state.device.tensor_to_device(torch.tensor(len(loader.bad_rows)))
    dist.all_reduce(total)
    count = int(total) * loader.world_size // dist.get_world_size()
    if count > loader.max_bad_rows:
        faults = [fault for found in dist.all_gather_object(loader.bad_rows) for fault in found.values()]
        raise UnreadableRowError(
            f"{count} rows of this epoch are unreadable, and max_bad_rows is {loader.max_bad_rows}. "
            f"Repair the data or raise the limit. {' '.join(faults[-3:])}"
        )
    return count
