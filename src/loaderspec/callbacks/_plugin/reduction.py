"""Reducing microbatches to the global batch's gradient: the Composer `DataSpec` that splits, weighs and seeds them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from composer.core import DataSpec, State
from composer.utils import dist
from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError
from loaderspec.callbacks._plugin.filler import MetricGuard
from loaderspec.specs import DataloaderSpec, Loader
from loaderspec.specs._batch import Batch, PaddedFields, count_rows, split_at, split_batch
from loaderspec.specs._contract import Counter, seed_all
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime import cursor_of, to_device

# Part of the keys that seed the model, and so a stored format.
Purpose = Literal["train", "eval", "predict"]


@dataclass
class Microbatch:
    """A microbatch with its counts. Composer passes it on untouched, where it would rebuild a tuple or mapping."""

    data: Batch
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
        cursor = cursor_of(loader)
        cursor.attachment = self
        traits = cursor.source.traits
        self.row_counter: Counter | None = traits.count_rows
        self.token_counter: Counter | None = traits.count_loss_tokens
        self._all_token_counter = traits.count_tokens
        self._padding = traits.padding
        # SpecCallback sets these: the Loader being iterated (for evaluation, a twin of the user's) and what for.
        self.loader = loader
        self.purpose: Purpose = "train"
        self.state: State | None = None
        self.guard = MetricGuard()
        self.microbatch: Microbatch | None = None
        self.twins: dict[Purpose, Loader] = {}

    @staticmethod
    def of(loader: Loader) -> "LoaderData | None":
        """Composer shows callbacks the Loader alone, so its cursor is where they find the rest."""
        attached = cursor_of(loader).attachment
        return attached if isinstance(attached, LoaderData) else None

    @property
    def is_on_filler(self) -> bool:
        return self.microbatch is not None and not self.microbatch.rows

    def seed_model(self, phase: str, offset: int | None = None) -> None:
        """Seed by the step, or by a row's slot in the global batch, and so by nothing about the ranks."""
        step = cursor_of(self.loader).step
        assert step is not None and self.state is not None
        slot = 0 if offset is None else step.first + offset
        seed_all(make_key(f"{self.purpose} {phase}", self.state.rank_zero_seed, step.epoch, step.start + slot))

    def _begin_batch(self, batch: Batch) -> Any:
        self.microbatch = None
        self.seed_model("batch")
        return self._piece(batch, 0, self._samples(batch)) if self.purpose == "predict" else batch

    def _begin_microbatch(self, microbatch: Microbatch) -> Any:
        assert self.state is not None
        self.guard.drop_filler_updates()
        self.microbatch = microbatch
        self.seed_model("microbatch", microbatch.offset)
        return to_device(microbatch.data, self.state.device._device)

    def _rows_in(self, batch: Batch) -> int:
        return int(self.row_counter(batch)) if self.row_counter else count_rows(batch, self.loader.real_rows)

    def _samples(self, batch: Batch) -> int:
        if microbatch := batch if isinstance(batch, Microbatch) else self.microbatch:
            return microbatch.rows
        if self.loader.real_rows:
            # A batch that need not be split may be of any type.
            with suppress(DataError):
                return self._rows_in(batch)
        return self.loader.real_rows

    def _tokens(self, batch: Batch) -> dict[str, int]:
        if microbatch := batch if isinstance(batch, Microbatch) else self.microbatch:
            return {"total": microbatch.tokens, "loss_generating": microbatch.tokens + microbatch.stands_in}
        total = self._all_tokens_in(batch) if self.loader.real_rows else 0
        return {"total": total, "loss_generating": total}

    def _all_tokens_in(self, batch: Batch) -> int:
        """What Composer's clock counts: tokens that are not padding."""
        if self._all_token_counter is not None:
            return self._all_token_counter(batch)
        with suppress(AttributeError, IndexError, TypeError):
            if total := self._default_get_num_tokens_in_batch(batch):
                return total
        return int(self.token_counter(batch)) if self.token_counter else 0

    def _piece(self, data: Batch, offset: int, rows: int) -> Microbatch:
        if not self.loader.real_rows:
            return Microbatch(data, offset, 0, 0)
        counter = self.token_counter if self.purpose == "train" else None
        return Microbatch(data, offset, rows, int((counter or self._all_tokens_in)(data)))

    def _split(self, batch: Batch, size: int | float) -> list[Microbatch]:
        self.microbatch = None
        self.guard.undo_failed_try()
        pieces, counts = self._cut(batch, int(size))
        microbatches = list(map(self._piece, pieces, accumulate(counts, initial=0), counts))
        return self._level(microbatches if self.loader.real_rows else microbatches[:1])

    def _cut(self, batch: Batch, size: int) -> tuple[list[Any], list[int]]:
        split_fn = _split_fn_of(self.loader.spec, self._padding)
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


def _split_fn_of(spec: DataloaderSpec, padding: PaddedFields) -> Callable[[Batch, int], Sequence[Batch]]:
    """A spec of torch's wrappers that leaves the padding to the dataset within leaves the trimming to it too."""
    is_left_to_it = isinstance(spec.dataset, (Subset, ConcatDataset)) and spec.collate_fn is None
    return padding if padding.groups and is_left_to_it and spec.split_fn is split_batch else spec.split_fn
