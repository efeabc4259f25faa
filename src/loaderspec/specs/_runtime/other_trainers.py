"""What trainers expect of a DataLoader, and refusals where one would resume or score a bare Loader wrongly."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from loaderspec._errors import DataError
from loaderspec.specs._batch import Batch
from loaderspec.specs._contract import Step
from loaderspec.specs._runtime.cursor import Cursor
from loaderspec.specs._runtime.indexed import IndexedSource

LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def check_can_be_run_by(caller: str, cursor: Cursor) -> None:
    if caller == "composer.trainer.trainer" and cursor.driver is None:
        raise DataError(
            "Composer's own Trainer would replay this Loader on resume and miscount uneven batches. Pass "
            "to_dataspec(loader) with callbacks=[SpecCallback()], or use loaderspec.Trainer."
        )
    if caller == "transformers.trainer":
        raise DataError(
            "Hugging Face's own Trainer cannot resume a Loader, and miscounts a short batch. Give the specs to "
            "loaderspec.integrations.transformers.Trainer."
        )


def refuse_lightning() -> Iterator[Batch]:
    """Refuses at the first batch. An error from `iter` itself would be hidden by another in Lightning's teardown."""
    yield from ()
    raise DataError(
        "By itself, Lightning would leave out a Loader's last rows in validation, and weigh uneven ranks wrongly. "
        "Add loaderspec.integrations.lightning.EachRowOnce() to the Trainer's callbacks."
    )


class Lookahead:
    """Keeps a Loader's counts and state at the batch in use, under a trainer that takes the next one early."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor, self._unused = cursor, deque[Step](maxlen=2)

    def follow(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        self._unused.clear()
        for batch in batches:
            assert self._cursor.step is not None
            self._unused.append(self._cursor.step)
            yield batch

    def begin_step(self) -> None:
        if self._unused:
            step = self._unused.popleft()
            self._cursor.go_back_to(step, is_latest=not self._unused)


class LoaderSampler(DistributedSampler[int]):
    """Tells Composer and Lightning that the Loader shards itself, without padding, and passes on `set_epoch`."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor

    def __getattr__(self, name: str) -> Any:
        if name in ("seed", "epoch"):
            return getattr(self._cursor, name)
        if name in ("shuffle", "drop_last"):
            return getattr(self._cursor.spec, name)
        if name == "rank":
            return self._cursor.ranks[0]
        if name == "num_replicas":
            return self._cursor.ranks[1]
        if name == "dataset":
            return () if self._cursor.is_stream else self._cursor.spec.dataset
        if name == "total_size":
            return len(self.dataset)  # type: ignore[arg-type]
        raise AttributeError(name)

    def set_epoch(self, epoch: int) -> None:
        if (driver := self._cursor.driver) is None:
            self._cursor.set_epoch(epoch)
        elif driver.before_pass is not None:
            driver.before_pass()

    def _steps(self) -> Iterator[Step]:
        source = self._cursor.source
        if not isinstance(source, IndexedSource):
            raise TypeError("A stream's rows have no indices.")
        return source.steps_from(*self._cursor.beginning_of(self._cursor.epoch)[:2])

    def __iter__(self) -> Iterator[int]:
        for step in self._steps():
            assert step.rows is not None
            yield from step.rows.indices[: step.count].tolist()

    def __len__(self) -> int:
        return sum(step.count for step in self._steps())
