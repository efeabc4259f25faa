"""Adding up one step's losses by group of rows: by source in training, and by row in a replay."""

from typing import Any

import numpy as np
import torch
from composer.core import Callback, State
from composer.loggers import Logger

from loaderspec._composer import device_of
from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._order import group_by
from loaderspec.trainer._recording.losses import RowLosses, Shares, UnknownLossError
from loaderspec.trainer._scope import named_losses

# The groups' losses must add up to the model's to within this share. A small further term stays below.
_TOLERANCE = 0.05
_NO_MEAN = "it is not the mean of its rows' losses. Give the model a row_losses(outputs, batch) method"


class LossTally(Callback):
    """Hears a step's events, and keeps its sums on the device. `why_not` says why it has stopped, once it has."""

    def __init__(self, state: State, model: Any, data: LoaderData, scope: str | None) -> None:
        self._state, self._data, self._is_of_whole_batch = state, data, scope == "batch"
        self._losses = RowLosses(state, model, scope)
        self.why_not: str | None = None
        self._in_hand: tuple[np.ndarray, Shares | None] | None = None

    def begin_step(self, groups: np.ndarray, count: int) -> None:
        """Takes the number, below `count`, of the group of each of this rank's rows."""
        step = self._data.step
        self._groups, self._count = groups, count
        self._slots = np.concatenate(
            [np.arange(own.first, own.first + own.count) for own in step.microbatches or [step]]
        )

    def before_train_batch(self, state: State, logger: Logger) -> None:
        # Each group's summed loss and count, and then how far those are from the model's losses, and the size of these.
        self._sums = torch.zeros(2 * self._count + 2, device=device_of(state))

    def terms(self) -> torch.Tensor:
        """Returns this rank's terms of what `means` takes."""
        return self._sums if self.why_not is None else torch.full_like(self._sums, torch.inf)

    def means(self, totals: list[float]) -> list[float | None] | None:
        """Returns each group's loss, None for one without rows or tokens, or None at all if they cannot be told."""
        *each, error, size = totals
        if error > _TOLERANCE * size or error == np.inf:
            self.why_not = self.why_not or _NO_MEAN
            return None
        return [total / count if count else None for total, count in zip(each[: self._count], each[self._count :])]

    def before_loss(self, state: State, logger: Logger) -> None:
        # Algorithms have had their say on the batch, and undo that after the loss.
        if not self._is_of_whole_batch:
            self._divide()

    def after_loss(self, state: State, logger: Logger) -> None:
        if self._is_of_whole_batch:
            self._divide()
        in_hand, self._in_hand = self._in_hand, None
        if in_hand is not None:
            self._add(*in_hand)

    def _divide(self) -> None:
        if self.why_not is not None:
            return
        try:
            self._in_hand = self._shares()
        except torch.OutOfMemoryError:
            raise
        except UnknownLossError as error:
            self.why_not = str(error)
        except Exception as error:
            self.why_not = f"on some of a microbatch's rows it raised {type(error).__name__}: {error}"

    def _shares(self) -> tuple[np.ndarray, Shares | None] | None:
        """Returns groups and their shares of the microbatch in hand. One group has no shares: all the loss is its."""
        data, microbatch = self._data, self._data.microbatch
        if (shares := self._losses.by_row()) is None:
            self._losses.try_once()
        if microbatch is None or data.is_uncounted or (data.loss_counter and not microbatch.tokens):
            return None
        if self._is_of_whole_batch:
            groups: np.ndarray = np.full(microbatch.rows, -1)
            groups[self._slots] = self._groups
        elif (data.step.microbatches or data.cutter.cuts_first_axis) and self._has_its_own_rows:
            groups = self._groups[self._slots.searchsorted(data.step.first + microbatch.offset) :][: microbatch.rows]
        else:
            raise UnknownLossError("a collate_fn, a split_fn or an algorithm has changed which rows the batch has")
        if shares is not None:
            if shares.sums.shape != groups.shape:
                raise UnknownLossError(f"{len(groups)} rows gave losses of shape {list(shares.sums.shape)}")
            return groups, shares
        numbers, slots = zip(*group_by(groups))
        if len(numbers) == 1:
            return np.array(numbers), None
        return np.array(numbers), self._losses.by_taking_it_again(
            slots, len(groups), microbatch.data, data.loss_counter
        )

    @property
    def _has_its_own_rows(self) -> bool:
        data = self._data
        return not data.step.is_reshaped and sum(item.rows for item in data.microbatches) == data.step.count

    @torch.no_grad()
    def _add(self, groups: np.ndarray, shares: Shares | None) -> None:
        microbatch, device = self._data.microbatch, self._sums.device
        assert microbatch is not None
        loss = named_losses(self._state.loss)["total"].float().reshape(1)
        if shares is None:
            count = microbatch.tokens if self._data.loss_counter else microbatch.rows
            shares = Shares(loss * count, torch.full_like(loss, count))
        sums, counts = shares.sums.float(), shares.counts.float()
        if shares.is_whole:
            self._sums[-2:] += torch.cat([sums.sum() - loss * (total := counts.sum()), loss * total]).abs()
        if (groups < 0).any():
            own = torch.from_numpy(np.flatnonzero(groups >= 0)).to(device, non_blocking=True)
            sums, counts, groups = sums[own], counts[own], groups[groups >= 0]
        places = torch.from_numpy(np.append(groups, groups + self._count)).to(device, non_blocking=True)
        self._sums.index_add_(0, places, torch.cat([sums, counts]))
