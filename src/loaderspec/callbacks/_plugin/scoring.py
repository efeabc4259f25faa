"""Evaluation and prediction, on Loaders of their own that keep every row and leave training's position alone."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from composer.core import State

from loaderspec.callbacks._plugin.ranks import check_ranks_agree, cut_epoch_steps, hand_back, take_over
from loaderspec.callbacks._plugin.reduction import LoaderData, Purpose
from loaderspec.specs import Loader
from loaderspec.specs._contract import Restore, as_evaluated, check_held_out, save_generators
from loaderspec.specs._runtime import Cursor, cursor_of


@dataclass
class _Twin:
    """The Loader that is scored in place of the user's, with the training dataset that it was made for."""

    loader: Loader
    training: Any
    is_agreed_on: bool = False


class Scoring:
    """Swaps a user's Loader for a twin while it is evaluated or predicted on."""

    def __init__(self) -> None:
        # Set while one of our Loaders is being scored.
        self.data: LoaderData | None = None
        self._driven: list[Cursor] = []
        self._restore_generators: Restore | None = None
        self._twins: WeakKeyDictionary[LoaderData, dict[Purpose, _Twin]] = WeakKeyDictionary()

    def prepare(self, state: State, data: LoaderData, purpose: Purpose, label: str) -> _Twin:
        """Returns the twin for that purpose, and refuses data that would give a false score."""
        training, twins = getattr(state.train_dataloader, "dataset", None), self._twins.setdefault(data, {})
        if purpose not in twins or twins[purpose].training is not training:
            if purpose == "eval":
                check_held_out(data.dataloader.dataset, training, label)
            dataset = as_evaluated(data.dataloader.dataset, training, label)
            twins[purpose] = _Twin(_twin_of(data.dataloader, dataset, purpose), training)
        return twins[purpose]

    def begin(self, state: State, data: LoaderData | None, purpose: Purpose, microbatch_size: int | None) -> None:
        """Has Composer read the twin. `data` is None for a foreign dataloader; for the size, see `take_over`."""
        self.data, self._restore_generators = data, save_generators(device=True)
        if data is None:
            return
        twin = self.prepare(state, data, purpose, state.dataloader_label)
        data.loader, data.purpose, cursor = twin.loader, purpose, cursor_of(twin.loader)
        if cursor.driver is None:
            take_over(cursor, state, microbatch_size)
            self._driven.append(cursor)
        cursor.seek(0, 0)
        if not twin.is_agreed_on:
            check_ranks_agree(cursor)
            twin.is_agreed_on = True
        steps = cut_epoch_steps(cursor_of(data.dataloader), state)
        state.set_dataloader(data.loader, state.dataloader_label, -1 if steps is None else steps)

    def end(self) -> None:
        if self._restore_generators is not None:
            self._restore_generators()
            self._restore_generators = None
        if (data := self.data) is not None:
            cursor_of(data.loader).close_passes()
            data.loader, data.purpose, data.microbatch, self.data = data.dataloader, "train", None, None

    def release(self) -> None:
        while self._driven:
            hand_back(self._driven.pop())


def _twin_of(loader: Loader, dataset: Any, purpose: Purpose) -> Loader:
    cursor = cursor_of(loader)
    twin = Loader(
        loader.spec._replace(dataset=dataset, drop_last=False, shuffle=loader.spec.shuffle and purpose != "predict"),
        loader.global_batch_size,
        seed=cursor.given_seed,
        rank=cursor.given_rank[0],
        world_size=cursor.given_rank[1],
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        device=loader.device,
        pin_memory=loader.pin_memory,
    )
    cursor_of(twin).each_once = True
    return twin
