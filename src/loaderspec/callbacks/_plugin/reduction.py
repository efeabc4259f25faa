"""Reducing microbatches to the global batch's gradient: the Composer `DataSpec` that splits, weighs and seeds them."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from composer.core import DataSpec, State
from composer.utils import dist
from torch import Tensor, strided

from loaderspec._composer import default_token_count, device_of
from loaderspec._errors import DataError
from loaderspec.callbacks._plugin.cutting import Cutter
from loaderspec.callbacks._plugin.filler import MetricGuard
from loaderspec.callbacks._plugin.ranks import Tally, check_bad_rows, ranks_per_batch, tally_all_ranks
from loaderspec.callbacks._plugin.whole_batch import WholeBatch
from loaderspec.specs import Loader
from loaderspec.specs._batch import Batch, RowLists, copied, map_tensors, marked, row_lists_of, unmarked
from loaderspec.specs._contract import Counter, Step, UncountedError, seed_all
from loaderspec.specs._order import make_key
from loaderspec.specs._runtime import Microbatches, attachments_of, cursor_of, to_device

# These words are part of the keys that seed the model, and so are a stored format.
Purpose = Literal["train", "eval", "predict"]
_ALIGNMENT = 64


@dataclass
class Microbatch:
    """A microbatch with its counts. Composer passes it on untouched, where it would rebuild a tuple or mapping."""

    data: Batch
    # Where it starts in the rank's batch, and its real rows: 0 for filler.
    offset: int
    rows: int
    tokens: int
    # Whether it weighs one token although the global batch has none, since Composer divides by the total.
    stands_in: bool = False


class LoaderData(DataSpec):
    """Cuts a Loader's batches into microbatches for Composer, and counts and seeds each of them."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(
            loader,
            batch_transforms=self._begin_batch,
            microbatch_transforms=self._begin_microbatch,
            split_batch=self._split,
            get_num_samples_in_batch=self._samples,
            get_num_tokens_in_batch=self._tokens,
        )
        attachments_of(loader)[LoaderData] = self
        traits = cursor_of(loader).source.traits
        self.row_counter: Counter | None = traits.count_rows
        self.token_counter: Counter | None = traits.count_loss_tokens
        self.was_given_a_counter = False
        self._all_token_counter = traits.count_tokens
        self.padding, self.is_packed = traits.padding, traits.is_packed
        # SpecCallback sets these: the Loader being iterated (for evaluation, a twin of the user's) and what for.
        self.loader = loader
        self.purpose: Purpose = "train"
        self.state: State | None = None
        self.guard = MetricGuard()
        self.microbatches: list[Microbatch] = []
        self.microbatch: Microbatch | None = None
        # `loaderspec.Trainer` sets this while it trains a model that counts its own loss tokens.
        self.models_counter: Counter | None = None
        # The rows that all ranks have replaced in this epoch.
        self.bad_rows = 0
        # All ranks' tokens once algorithms have had their say on the batch, if they were counted.
        self.trained_tokens: int | None = None
        # The tokens in this rank's batch, when they were last counted for the clock.
        self.clocked_tokens = 0
        self._whole: WholeBatch | None = None
        # Where the current batch has lists of one item a row.
        self.row_lists: RowLists = {}

    @staticmethod
    def of(loader: Loader) -> "LoaderData | None":
        """Returns the LoaderData that wraps a Loader, if any. Composer shows callbacks the Loader alone."""
        return attachments_of(loader).get(LoaderData)

    @property
    def loss_counter(self) -> Counter | None:
        """The function that counts what the loss averages over, or None if it averages over rows."""
        return self.models_counter or self.token_counter

    @property
    def is_echo(self) -> bool:
        """Whether an earlier rank has the same rows, and is the one to count them."""
        assert self.state is not None
        return dist.get_global_rank() % ranks_per_batch(self.state) > 0

    @property
    def is_uncounted(self) -> bool:
        """Whether metrics and predictions must leave out the current microbatch."""
        return self.microbatch is not None and (not self.microbatch.rows or self.is_echo)

    def seed_model(self, phase: str, offset: int | None = None) -> None:
        """Seeds the model's draws by the step, or by a row's slot in the global batch, and never by the rank."""
        step = self.step
        assert self.state is not None
        slot = 0 if offset is None else step.first + offset
        seed_all(make_key(f"{self.purpose} {phase}", self.state.rank_zero_seed, step.epoch, step.start + slot))

    def _begin_batch(self, batch: Batch) -> Any:
        self.microbatches, self.microbatch, self.trained_tokens = [], None, None
        self.seed_model("batch")
        is_first = self._whole is None
        self._whole = WholeBatch(batch, self.padding, is_first) if isinstance(batch, Microbatches) else None
        if self._whole is not None:
            self.row_lists = row_lists_of(batch[0])
            return self._whole.shown
        self.row_lists = row_lists_of(batch)
        batch = unmarked(batch) if self.row_lists else batch
        if self.purpose == "predict":
            # Composer runs a rank's batch uncut, and counts it for the clock.
            return self._piece(batch, 0, self._real_rows_in(batch, self.loader.real_rows))
        return batch

    def _begin_microbatch(self, microbatch: Microbatch) -> Any:
        assert self.state is not None
        self.guard.drop_filler_updates()
        self.microbatch = microbatch
        self.seed_model("microbatch", microbatch.offset)
        return to_device(microbatch.data, device_of(self.state))

    # Composer counts a microbatch to weigh its loss, and a rank's batch to move the clock.

    def _samples(self, batch: Batch) -> int:
        if microbatch := self._weighed(batch):
            return microbatch.rows
        return sum(self._real_rows_in(*part) for part in self._clocked(batch))

    def _tokens(self, batch: Batch) -> dict[str, int]:
        if microbatch := self._weighed(batch):
            return {"total": microbatch.tokens, "loss_generating": microbatch.tokens + microbatch.stands_in}
        total = self.clocked_tokens = sum(self.all_tokens_in(unmarked(part)) for part, _ in self._clocked(batch))
        return {"total": total, "loss_generating": total}

    def _weighed(self, batch: Batch) -> Microbatch | None:
        if self.purpose == "predict":
            return None
        return batch if isinstance(batch, Microbatch) else self.microbatch

    def _clocked(self, batch: Batch) -> list[tuple[Batch, int]]:
        return [] if self.is_echo else [(part, own.count) for part, own in self.as_read(batch) if own.count]

    @property
    def step(self) -> Step:
        """This rank's part of the current global batch."""
        step = cursor_of(self.loader).step
        assert step is not None
        return step

    def as_read(self, batch: Batch) -> list[tuple[Batch, Step]]:
        """Returns the parts in which a rank's batch was made, each with the step that tells its rows."""
        if self._whole is None:
            return [(batch, self.step)]
        return list(zip(self._whole.microbatches, self.step.microbatches))

    @property
    def cutter(self) -> Cutter:
        is_weighed_by_rows = self.purpose == "train" and self.loss_counter is None
        ranks = None if self.step.microbatches else cursor_of(self.loader).replayed_ranks
        return Cutter(self.loader.spec, self.padding, self.row_counter, self.step, is_weighed_by_rows, ranks)

    def marked(self, piece: Batch) -> Batch:
        """Returns a piece of the current batch with marks on its lists of one item a row."""
        return marked(piece, self.row_lists, any_length=True)

    def parts_of(self, batch: Batch) -> list[tuple[Batch, int]]:
        """Returns the parts in which a rank's batch was made, marked and with their real rows, but no filler."""
        return [(self.marked(part), rows) for part, rows in self._clocked(batch)]

    @property
    def rows_in_hand(self) -> int:
        """The number of rows in the current microbatch, even if they are filler."""
        assert self.microbatch is not None
        with suppress(DataError):
            return self.microbatch.rows or self.cutter.rows_in(self.marked(self.microbatch.data), 2)
        return 2

    def begin_whole_loss(self) -> None:
        """Seeds all ranks alike for a loss of the global batch, which then counts as the current microbatch."""
        tokens = self._tally(self.microbatches, 0).tokens if self.loss_counter else 0
        self.microbatch = Microbatch(None, 0, self.loader.global_rows, tokens)
        self.seed_model("loss")

    def _real_rows_in(self, batch: Batch, expected: int) -> int:
        if expected:
            # A batch that need not be split may be of any type.
            with suppress(DataError):
                return self.cutter.rows_in(marked(batch, self.row_lists), expected)
        return expected

    def all_tokens_in(self, batch: Batch) -> int:
        """Counts the tokens that are not padding, which are those that Composer's clock goes by."""
        if self._all_token_counter is not None:
            return self._all_token_counter(batch)
        with suppress(AttributeError, IndexError, TypeError):
            if total := default_token_count(self, batch):
                return total
        with suppress(UncountedError):
            return int(self.token_counter(batch)) if self.token_counter else 0
        return 0

    def _piece(self, data: Batch, offset: int, rows: int) -> Microbatch:
        if not (rows and self.loader.real_rows):
            return Microbatch(data, offset, 0, 0)
        counter = self.loss_counter if self.purpose == "train" else None
        return Microbatch(data, offset, rows, int((counter or self.all_tokens_in)(data)))

    def _split(self, batch: Batch, size: int | float) -> list[Microbatch]:
        self.microbatch = None
        self.guard.undo_failed_try()
        if self._whole is not None:
            self._whole.check_unchanged(batch)
            # Ranks were dealt equally many microbatches if they need to have.
            if self.loader.max_bad_rows:
                self._tally([], 0)
            self.microbatches = list(self._uncut(batch))
            return self.microbatches
        pieces, counts = self.cutter.cut(marked(batch, self.row_lists), self.loader.real_rows, int(size))
        microbatches = list(map(self._piece, pieces, accumulate(counts, initial=0), counts))
        trained_tokens = self._tokens(batch)["total"] if self.purpose == "train" else 0
        self.microbatches = self._level(microbatches if self.loader.real_rows else microbatches[:1], trained_tokens)
        return self.microbatches

    def count_again(self) -> None:
        """Weighs the current microbatches anew, after a change of `models_counter`."""
        for microbatch in self.microbatches:
            microbatch.tokens = self._piece(microbatch.data, microbatch.offset, microbatch.rows).tokens

    def _uncut(self, batch: Batch) -> Iterator[Microbatch]:
        """Yields the microbatches as they were made. The `split_fn` sees each, since it may trim them."""
        for part, own in self.as_read(batch):
            pieces, counts = self.cutter.cut(part, own.count, sys.maxsize)
            if len(pieces) != 1:
                raise DataError(
                    f"bit_exact cannot be kept: split_fn was asked for 1 microbatch and made {len(pieces)}. "
                    "Make it return no more than it is asked for."
                )
            yield self._piece(map_tensors(_aligned, pieces[0]), own.first - self.step.first, own.count and counts[0])

    def _tally(self, microbatches: list[Microbatch], trained_tokens: int) -> Tally:
        assert self.state is not None
        cursor, tokens = cursor_of(self.loader), sum(item.tokens for item in microbatches)
        own = Tally(len(microbatches), tokens, 0 if self.is_echo else len(cursor.bad_rows), trained_tokens)
        total = tally_all_ranks(own, self.state)
        self.bad_rows = total.bad_rows
        check_bad_rows(cursor, total.bad_rows)
        return total

    def _level(self, microbatches: list[Microbatch], trained_tokens: int) -> list[Microbatch]:
        """Adds filler until all ranks have equally many microbatches: DDP and FSDP may communicate in every one."""
        total, first = self._tally(microbatches, trained_tokens), microbatches[0]
        first.stands_in, self.trained_tokens = not total.tokens, total.trained_tokens
        # Copied, because models and algorithms may change a microbatch in place.
        lacking = total.microbatches - len(microbatches)
        return microbatches + [Microbatch(deepcopy(first.data), 0, 0, 0) for _ in range(lacking)]


def _aligned(tensor: Tensor) -> Tensor:
    """Copies a tensor that is not aligned as fresh memory is, since a kernel's rounding may go by alignment."""
    return copied(tensor) if tensor.layout != strided or tensor.data_ptr() % _ALIGNMENT else tensor
