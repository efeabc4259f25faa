"""The sampler that trainers expect to find on a DataLoader."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from loaderspec.specs._contract import Step
from loaderspec.specs._runtime.cursor import Cursor
from loaderspec.specs._runtime.indexed import IndexedSource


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
        return source.steps_from(self._cursor.epoch, 0)

    def __iter__(self) -> Iterator[int]:
        for step in self._steps():
            assert step.rows is not None
            yield from step.rows.indices[: step.count].tolist()

    def __len__(self) -> int:
        return sum(step.count for step in self._steps())
