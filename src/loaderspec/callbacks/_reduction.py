"""The Composer `DataSpec` that splits, counts and seeds a Loader's batches."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from composer.core import DataSpec, State
from composer.utils import dist

from loaderspec._errors import DataError
from loaderspec.specs import Loader
from loaderspec.specs._batch.trees import count_rows, split_at, split_batch
from loaderspec.specs._contract.seeding import seed_all
from loaderspec.specs._order.base import Mode
from loaderspec.specs._order.hashing import make_key
from loaderspec.specs._runtime.device import to_device

Counter = Callable[[Any], int]


@dataclass
class Microbatch:
    """A microbatch with its counts. Composer passes it on untouched, where it would rebuild a tuple or mapping."""

    data: Any
    # Where it starts in the rank's batch, and its real rows: 0 for filler.
    offset: int
    rows: int
    tokens: int
    # Weigh it as one token, for a global batch that has none: Composer divides by the total.
    stands_in: bool = False


class LoaderData(DataSpec):
    def __init__(self, loader: Loader) -> None:
        super().__init__(
            loader,
            batch_transforms=self._begin_batch,
            microbatch_transforms=self._begin_microbatch,
            split_batch=self._split,
            get_num_samples_in_batch=self._samples,
            get_num_tokens_in_batch=self._tokens,
        )
        self.row_counter: Counter | None = getattr(loader.dataset, "count_rows", None)
        self.token_counter: Counter | None = getattr(loader.dataset, "count_loss_tokens", None)
        # SpecCallback sets these: the Loader being iterated (for evaluation, a twin of the user's) and what for.
        self.loader = loader
        self.mode: Mode = "train"
        self.state: State | None = None
        self.on_split: Callable[[], None] = lambda: None
        self.on_microbatch: Callable[[], None] = lambda: None
        self.microbatch: Microbatch | None = None
        self.twins: dict[Mode, Loader] = {}

    def seed_model(self, purpose: str, offset: int | None = None) -> None:
        """Seed by the step, or by a row's slot in the global batch, and so by nothing about the ranks."""
        step = self.loader._step
        assert step is not None and self.state is not None
        slot = 0 if offset is None else step.first + offset
        seed_all(make_key(f"{self.mode} {purpose}", self.state.rank_zero_seed, step.epoch, step.start + slot))

    def _begin_batch(self, batch: Any) -> Any:
        self.microbatch = None
        self.seed_model("batch")
        return self._piece(batch, 0, self._samples(batch)) if self.mode == "predict" else batch

    def _begin_microbatch(self, microbatch: Microbatch) -> Any:
        assert self.state is not None
        self.on_microbatch()
        self.microbatch = microbatch
        self.seed_model("microbatch", microbatch.offset)
        return to_device(microbatch.data, self.state.device._device)

    def _rows_in(self, batch: Any) -> int:
        return int(self.row_counter(batch)) if self.row_counter else count_rows(batch, self.loader.real_rows)

    def _samples(self, batch: Any) -> int:
        if microbatch := batch if isinstance(batch, Microbatch) else self.microbatch:
            return microbatch.rows
        if self.loader.real_rows:
            # A batch that need not be split may be of any type.
            with suppress(DataError):
                return self._rows_in(batch)
        return self.loader.real_rows

    def _tokens(self, batch: Any) -> dict[str, int]:
        if microbatch := batch if isinstance(batch, Microbatch) else self.microbatch:
            return {"total": microbatch.tokens, "loss_generating": microbatch.tokens + microbatch.stands_in}
        total = self._all_tokens_in(batch) if self.loader.real_rows else 0
        return {"total": total, "loss_generating": total}

    def _all_tokens_in(self, batch: Any) -> int:
        """What Composer's clock counts: tokens that are not padding."""
        if hasattr(self.loader.dataset, "count_tokens"):
            return self.loader.dataset.count_tokens(batch)
        with suppress(AttributeError, IndexError, TypeError):
            if total := self._default_get_num_tokens_in_batch(batch):
                return total
        return int(self.token_counter(batch)) if self.token_counter else 0

    def _piece(self, data: Any, offset: int, rows: int) -> Microbatch:
        if not self.loader.real_rows:
            return Microbatch(data, offset, 0, 0)
        counter = self.token_counter if self.mode == "train" else None
        return Microbatch(data, offset, rows, int((counter or self._all_tokens_in)(data)))

    def _split(self, batch: Any, size: int | float) -> list[Microbatch]:
        self.microbatch = None
        self.on_split()
        pieces, counts = self._cut(batch, int(size))
        microbatches = list(map(self._piece, pieces, accumulate(counts, initial=0), counts))
        return self._level(microbatches if self.loader.real_rows else microbatches[:1])

    def _cut(self, batch: Any, size: int) -> tuple[list[Any], list[int]]:
        split_fn = self.loader.spec.split_fn
        trim = getattr(split_fn, "trim_padding", None)
        by_size = split_fn is split_batch or trim is not None
        try:
            rows = self._rows_in(batch)
        except DataError:
            if self.loader.real_rows > size:
                raise
            return [batch], [self.loader.real_rows]
        if by_size:
            bounds = [*range(0, max(rows, 1), size), rows]
            pieces = split_at(batch, bounds) if rows > size else [batch]
            return list(map(trim, pieces)) if trim else pieces, [b - a for a, b in zip(bounds, bounds[1:])]
        pieces = list(split_fn(batch, -(-rows // size)))
        counts = list(map(self._rows_in, pieces))
        if sum(counts) != rows:
            raise DataError(
                f"split_fn turned {rows} rows into pieces of {counts}, which would lose or repeat rows. "
                "Make it keep every row exactly once."
            )
        return [piece for piece, count in zip(pieces, counts) if count], [count for count in counts if count]

    def _level(self, microbatches: list[Microbatch]) -> list[Microbatch]:
        """Give all ranks equally many microbatches: DDP and FSDP may communicate in every one."""
        assert self.state is not None
        most, any_tokens = len(microbatches), int(any(microbatch.tokens for microbatch in microbatches))
        if dist.get_world_size() > 1:
            agreed = self.state.device.tensor_to_device(torch.tensor([most, any_tokens]))
            dist.all_reduce(agreed, reduce_operation="MAX")
            most, any_tokens = agreed.tolist()
        first = microbatches[0]
        first.stands_in = not any_tokens
        # Copied, because models and algorithms may change a microbatch in place.
        return microbatches + [Microbatch(deepcopy(first.data), 0, 0, 0) for _ in range(most - len(microbatches))]
