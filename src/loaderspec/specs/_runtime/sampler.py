"""The sampler that trainers expect to find on a DataLoader."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DistributedSampler


class LoaderSampler(DistributedSampler[int]):
    """Tells Composer and Lightning that the Loader shards itself, without padding, and passes on `set_epoch`."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        if name in ("rank", "seed", "epoch", "drop_last"):
            return getattr(self._loader, name)
        if name == "num_replicas":
            return self._loader.world_size
        if name == "shuffle":
            return self._loader.spec.shuffle
        if name == "dataset":
            return () if self._loader._is_stream else self._loader.dataset
        if name == "total_size":
            return len(self.dataset)  # type: ignore[arg-type]
        raise AttributeError(name)

    def set_epoch(self, epoch: int) -> None:
        if self._loader._driver is None:
            self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        for step in self._loader._source.plan(self._loader.epoch, 0):
            yield from step.rows.indices[: step.count].tolist()

    def __len__(self) -> int:
        return sum(step.count for step in self._loader._source.plan(self._loader.epoch, 0))
