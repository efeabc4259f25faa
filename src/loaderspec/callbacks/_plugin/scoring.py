"""Evaluation and prediction, on Loaders of their own that keep every row and leave training's position alone."""

from typing import Any

from composer.core import State

from loaderspec._errors import warn
from loaderspec.callbacks._plugin.agreement import check_ranks_agree
from loaderspec.callbacks._plugin.positioning import cut_epoch_steps, hand_back, take_over
from loaderspec.callbacks._plugin.reduction import LoaderData, Purpose
from loaderspec.specs import Loader
from loaderspec.specs._contract import numbered_otherwise, restore_generators, save_generators, traits_of
from loaderspec.specs._runtime import Cursor, cursor_of


class Scoring:
    def __init__(self) -> None:
        # Set while one of our Loaders is being scored.
        self.data: LoaderData | None = None
        self._driven: list[Cursor] = []
        self._generators: tuple[Any, ...] = ()

    def begin(self, state: State, data: LoaderData | None, purpose: Purpose) -> None:
        """`data` is None for a dataloader that is not ours."""
        self.data, self._generators = data, save_generators(device=True)
        if data is None:
            return
        is_new = purpose not in data.twins
        if is_new:
            data.twins[purpose] = _twin_of(data.dataloader, purpose)
        data.loader, data.purpose = data.twins[purpose], purpose
        twin = cursor_of(data.loader)
        if twin.driver is None:
            take_over(twin, state, data.exact_eval_size)
            self._driven.append(twin)
        twin.seek(0, 0)
        if is_new:
            check_ranks_agree(twin)
            _warn_if_numbered_otherwise(twin, state)
        steps = cut_epoch_steps(cursor_of(data.dataloader), state)
        state.set_dataloader(data.loader, state.dataloader_label, -1 if steps is None else steps)

    def end(self) -> None:
        if self._generators:
            restore_generators(self._generators)
            self._generators = ()
        if (data := self.data) is not None:
            cursor_of(data.loader).close_passes()
            data.loader, data.purpose, data.microbatch, self.data = data.dataloader, "train", None, None

    def release(self) -> None:
        while self._driven:
            hand_back(self._driven.pop())


def _warn_if_numbered_otherwise(cursor: Cursor, state: State) -> None:
    if not isinstance(training := state.train_dataloader, Loader):
        return
    for name in numbered_otherwise(traits_of(training.dataset), cursor.source.traits):
        warn(
            f"The {state.dataloader_label} data differs from the training data in {name}, so the model would misread "
            f"it. Give its spec the training dataset's {name}."
        )


def _twin_of(loader: Loader, purpose: Purpose) -> Loader:
    cursor = cursor_of(loader)
    twin = Loader(
        loader.spec._replace(drop_last=False, shuffle=loader.spec.shuffle and purpose != "predict"),
        loader.global_batch_size,
        seed=cursor.given_seed,
        rank=cursor.given_rank[0],
        world_size=cursor.given_rank[1],
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        device=loader.device,
    )
    cursor_of(twin).each_once = True
    return twin
