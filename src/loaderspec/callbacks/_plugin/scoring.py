"""Evaluation and prediction, on Loaders of their own that keep every row and leave training's position alone."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from composer.core import State

from loaderspec.callbacks._plugin.agreement import check_ranks_agree
from loaderspec.callbacks._plugin.positioning import cut_epoch_steps, hand_back, take_over
from loaderspec.callbacks._plugin.reduction import LoaderData, Purpose
from loaderspec.specs import Loader
from loaderspec.specs._contract import as_evaluated, check_held_out, restore_generators, save_generators
from loaderspec.specs._runtime import Cursor, cursor_of


class Scoring:
    def __init__(self) -> None:
        # Set while one of our Loaders is being scored.
        self.data: LoaderData | None = None
        self._driven: list[Cursor] = []
        self._generators: tuple[Any, ...] = ()
        # The training dataset that each twin was made for, and the twins that all ranks are known to agree on.
        self._trained_on: WeakKeyDictionary[Loader, Any] = WeakKeyDictionary()
        self._agreed: WeakSet[Loader] = WeakSet()

    def prepare(self, state: State, data: LoaderData, purpose: Purpose, label: str) -> Loader:
        """The Loader that is scored in place of the user's. Data that would give a false score is refused."""
        training, twin = getattr(state.train_dataloader, "dataset", None), data.twins.get(purpose)
        if twin is None or self._trained_on.get(twin, self) is not training:
            if purpose == "eval":
                check_held_out(data.dataloader.dataset, training, label)
            dataset = as_evaluated(data.dataloader.dataset, training, label)
            twin = data.twins[purpose] = _twin_of(data.dataloader, dataset, purpose)
            self._trained_on[twin] = training
        return twin

    def begin(self, state: State, data: LoaderData | None, purpose: Purpose) -> None:
        """`data` is None for a dataloader that is not ours."""
        self.data, self._generators = data, save_generators(device=True)
        if data is None:
            return
        data.loader, data.purpose = self.prepare(state, data, purpose, state.dataloader_label), purpose
        twin = cursor_of(data.loader)
        if twin.driver is None:
            take_over(twin, state, data.exact_eval_size)
            self._driven.append(twin)
        twin.seek(0, 0)
        if data.loader not in self._agreed:
            check_ranks_agree(twin)
            self._agreed.add(data.loader)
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
