"""Adding up one step's losses by group of rows: by source in training, and by row in a replay."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from composer.core import Callback, State
from composer.loggers import Logger

from loaderspec._composer import device_of
from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._order import group_by
from loaderspec.trainer._recording.losses import OWN_METHOD, RowLosses, Shares, UnknownLossError
from loaderspec.trainer._scope import named_losses

# The groups' losses must add up to the model's to within this share. A small further term stays below.
_TOLERANCE = 0.05


class LossTally(Callback):
    """Hears a step's events, and keeps its sums on the device. `why_not` says why it has stopped, once it has."""

    def __init__(self, state: State, model: Any, data: LoaderData, scope: str | None) -> None:
        self._state, self._data, self._is_of_whole_batch = state, data, scope == "batch"
        self._losses = RowLosses(state, model, scope)
        self.why_not: str | None = None
        self._taken_again: tuple[np.ndarray, Shares] | None = None

    def begin_step(self, groups: np.ndarray, count: int) -> None:
        """Takes the number, below `count`, of the group of each of this rank's rows."""
        self._groups, self._count = groups, count

    def before_train_batch(self, state: State, logger: Logger) -> None:
        # Each microbatch's groups and their shares, and for those that are to be checked, the model's own loss.
        self._found: list[tuple[np.ndarray, Shares, torch.Tensor | None]] = []
        data, step = self._data, self._data.step
        # Where each microbatch begins among this rank's rows, by its offset. None if those are no longer the rows.
        self._starts: dict[int, int] | None = None
        rows = [microbatch.rows for microbatch in data.microbatches]
        if (step.microbatches or data.cutter.cuts_first_axis) and not step.is_reshaped and sum(rows) == step.count:
            self._starts = {item.offset: sum(rows[:at]) for at, item in enumerate(data.microbatches) if item.rows}

    def before_loss(self, state: State, logger: Logger) -> None:
        # Algorithms have had their say on the batch, and undo that after the loss.
        self._taken_again = None
        if not self._losses.tells_rows:
            self._unless_it_fails(self._take_again)

    def after_loss(self, state: State, logger: Logger) -> None:
        self._unless_it_fails(self._keep)

    def _unless_it_fails(self, work: Callable[[], None]) -> None:
        try:
            if self.why_not is None:
                work()
        except torch.OutOfMemoryError:
            raise
        except UnknownLossError as error:
            self.why_not = str(error)
        except Exception as error:
            self.why_not = f"on some of a microbatch's rows it raised {type(error).__name__}: {error}"

    def _groups_in_hand(self) -> np.ndarray | None:
        """Returns the group of each row that the loss is over, or None if it counts for nothing."""
        data, microbatch = self._data, self._data.microbatch
        if microbatch is None or not microbatch.rows or data.is_echo or (data.loss_counter and not microbatch.tokens):
            return None
        if self._is_of_whole_batch:
            # Other ranks' rows fall into one more group, which is left out.
            groups = np.full(microbatch.rows, self._count)
            groups[data.step.slots] = self._groups
            return groups
        if self._starts is None:
            raise UnknownLossError("a collate_fn, a split_fn or an algorithm has changed which rows the batch has")
        return self._groups[self._starts[microbatch.offset] :][: microbatch.rows]

    def _take_again(self) -> None:
        self._losses.try_once()
        if (groups := self._groups_in_hand()) is not None and (groups != groups[0]).any():
            assert self._data.microbatch is not None
            numbers, slots = zip(*group_by(groups))
            shares = self._losses.taken_again(slots, len(groups), self._data.microbatch.data, self._data.loss_counter)
            self._taken_again = np.array(numbers), shares

    @torch.no_grad()
    def _keep(self) -> None:
        if (groups := self._groups_in_hand()) is None:
            return
        if self._losses.tells_rows:
            shares = self._losses.by_row(len(groups))
        elif self._taken_again is not None:
            groups, shares = self._taken_again
        else:
            groups, shares = groups[:1], self._all_of_the_loss()
        self._found.append((groups, shares, named_losses(self._state.loss)["total"] if shares.is_checked else None))

    def _all_of_the_loss(self) -> Shares:
        microbatch, loss = self._data.microbatch, named_losses(self._state.loss)["total"].float().reshape(1)
        assert microbatch is not None
        count = microbatch.tokens if self._data.loss_counter else microbatch.rows
        return Shares(loss * count, torch.full_like(loss, count), is_checked=False)

    @torch.no_grad()
    def terms(self) -> torch.Tensor:
        """Returns this rank's terms: the groups' summed losses and their counts, each followed by one of the check."""
        totals, (found, self._found) = torch.zeros(2, self._count + 1, device=device_of(self._state)), (self._found, [])
        if self.why_not is not None or not found:
            return totals + (torch.inf if self.why_not else 0)
        groups = torch.from_numpy(np.concatenate([groups for groups, _, _ in found])).to(
            totals.device, non_blocking=True
        )
        sums = torch.cat([shares.sums for _, shares, _ in found]).float()
        counts = torch.cat([shares.counts for _, shares, _ in found]).float()
        totals.index_add_(1, groups, torch.stack([sums, counts]))[:, -1] = 0
        for _, (sums, counts, _), loss in found:
            if loss is not None:
                # How far the groups' losses are from the model's, and the size of that.
                totals[:, -1] += torch.stack([sums.sum() - loss * counts.sum(), loss * counts.sum()]).abs()
        return totals

    def means(self, totals: list[float]) -> list[float | None] | None:
        """Returns each group's loss, None for one without rows or tokens, or None at all if they cannot be told."""
        (*sums, error), (*counts, size) = totals[: self._count + 1], totals[self._count + 1 :]
        if error > _TOLERANCE * size or error == np.inf:
            self.why_not = self.why_not or f"it is not the mean of its rows' losses. {OWN_METHOD}"
            return None
        return [total / count if count else None for total, count in zip(sums, counts)]
