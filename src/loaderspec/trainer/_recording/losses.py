"""Telling how much of a microbatch's loss is owed to which of its rows, from the outputs that it already has."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from composer.core import State, get_precision_context
from composer.models import HuggingFaceModel
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from loaderspec.specs._batch import IGNORED, ROW_LISTS, Batch, children, copied, is_dense, map_tensors, rebuild
from loaderspec.specs._contract import Counter, borrowed_generators
from loaderspec.trainer._scope import Snapshot, named_losses

# The outputs by which Hugging Face's models show that their loss has a further term, which belongs to no row.
_OF_FURTHER_TERMS = {"aux_loss", "router_logits", "encoder_router_logits", "seq_relationship_logits"}
# Logits are taken to float32 this many at a time, since all of a large vocabulary's would not fit.
_LOGITS_AT_ONCE = 1 << 24
OWN_METHOD = "Give the model a row_losses(outputs, batch) method"


class UnknownLossError(Exception):
    """Says why a loss cannot be divided among rows."""


class Shares(NamedTuple):
    """For each group of rows, its summed loss and how many rows or tokens that is over.

    Attributes:
        is_checked: Their weighted mean is to be held against the model's loss.
    """

    sums: torch.Tensor
    counts: torch.Tensor
    is_checked: bool = True


class _Collectives(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.are_used = False

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.are_used |= "c10d" in function.namespace
        return function(*arguments, **(keywords or {}))


class RowLosses:
    """Divides a model's loss among rows. If it `tells_rows`, that takes no further call of the loss."""

    def __init__(self, state: State, model: Any, scope: str | None) -> None:
        self._state, self._model, self._scope = state, model, scope
        self._is_tried = self._leaves_traces = False
        self._own_method = getattr(model, "row_losses", None)
        loss = getattr(model.loss, "__func__", None)
        is_hugging_faces = isinstance(model, HuggingFaceModel) and loss is HuggingFaceModel.loss
        # Another model that predicts tokens may have laid its rows out in any order.
        is_ours = getattr(loss, "__module__", "") in ("loaderspec.models.tiny_gpt", "loaderspec.models.tiny_translator")
        self.tells_rows = callable(self._own_method) or is_hugging_faces or is_ours

    def by_row(self, rows: int) -> Shares:
        """Returns each row's share of the loss that has just been taken."""
        state = self._state
        if callable(self._own_method):
            with self._precision():
                found = self._own_method(state.outputs, state.batch)
            shares = Shares(found, torch.ones_like(found)) if torch.is_tensor(found) else Shares(*found)
        else:
            shares = _kept_by_autograd(state.loss, rows) or _of_hugging_face(self._model, state.outputs, state.batch)
        if shares.sums.shape != (rows,):
            raise UnknownLossError(f"{rows} rows gave losses of shape {list(shares.sums.shape)}")
        return shares

    def try_once(self) -> None:
        """Finds out whether the loss can be taken again, and whether that leaves traces. All ranks call it alike."""
        if self._is_tried:
            return
        if self._scope is not None:
            raise UnknownLossError(f'its loss_scope is "{self._scope}", so it is no mean over rows. {OWN_METHOD}')
        self._is_tried, before, outputs = True, Snapshot(self._model), map_tensors(_as_input, self._state.outputs)
        try:
            with _Collectives() as collectives:
                read = _inputs_of(self._loss(outputs, copied(self._state.batch)))
            self._leaves_traces = before.has_changed()
        finally:
            before.restore()
        if collectives.are_used:
            raise UnknownLossError(f"it exchanges values with other ranks. {OWN_METHOD}")
        axes = [item.ndim for item in read if getattr(item, "is_an_output", False)]
        if not axes or not all(axes):
            raise UnknownLossError(f"forward has already worked it out for the whole microbatch. {OWN_METHOD}")

    @torch.no_grad()
    def taken_again(self, groups: Sequence[np.ndarray], rows: int, on_host: Batch, counter: Counter | None) -> Shares:
        """Takes the loss of each group of rows by itself. `counter` counts loss tokens in the microbatch `on_host`."""
        state, sums, counts = self._state, [], []
        before = Snapshot(self._model) if self._leaves_traces else None
        try:
            for slots in groups:
                counts.append(int(counter(rows_of(on_host, slots, rows))) if counter else len(slots))
                loss = self._loss(rows_of(state.outputs, slots, rows), rows_of(state.batch, slots, rows))
                sums.append(loss * counts[-1] if counts[-1] else torch.zeros_like(loss))
        finally:
            if before is not None:
                before.restore()
        return Shares(torch.stack(sums), torch.tensor(counts).to(sums[0].device, non_blocking=True))

    def _loss(self, outputs: Any, batch: Batch) -> torch.Tensor:
        with borrowed_generators(device=True), self._precision():
            return named_losses(self._model.loss(outputs, batch))["total"].float().reshape(())

    def _precision(self) -> Any:
        return get_precision_context(self._state.precision, self._state.precision_config)


def _as_input(output: torch.Tensor) -> torch.Tensor:
    """Returns a copy of an output that `_inputs_of` will find, if the loss reads it."""
    if output.grad_fn is None:
        return output
    leaf = output.detach().requires_grad_()
    leaf.is_an_output = True  # type: ignore[attr-defined]
    return leaf.clone()


def _inputs_of(loss: torch.Tensor) -> list[torch.Tensor]:
    """Returns the tensors that would get a gradient from this loss."""
    nodes = [] if loss.grad_fn is None else [loss.grad_fn]
    seen = set(nodes)
    for node in nodes:
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        nodes += earlier
        seen |= earlier
    return [node.variable for node in nodes if hasattr(node, "variable")]


def rows_of(node: Any, slots: np.ndarray, rows: int) -> Any:
    """Returns a copy of some of the `rows` rows of a batch or of outputs, also where each row has several entries."""
    if is_dense(node) and node.ndim and len(node) and len(node) % rows == 0:
        chosen = torch.from_numpy(slots).to(node.device, non_blocking=True)
        return node.unflatten(0, (rows, -1)).index_select(0, chosen).flatten(0, 1)
    if isinstance(node, np.ndarray) and node.ndim and len(node) == rows:
        return node[slots]
    if isinstance(node, ROW_LISTS) or (type(node) in (list, tuple) and len(node) == rows and isinstance(node[0], str)):
        return type(node)(node[slot] for slot in slots)
    parts = children(node)
    return node if parts is None else rebuild(node, {key: rows_of(part, slots, rows) for key, part in parts.items()})


def _kept_by_autograd(loss: Any, rows: int) -> Shares | None:
    """Returns the rows' shares of a plain cross-entropy, from the log-probabilities that its backward pass needs."""
    node = getattr(loss, "grad_fn", None)
    if node is None or node.name() != "NllLossBackward0" or node._saved_weight is not None:  # noqa: SLF001
        return None
    scores, targets, ignored = node._saved_self, node._saved_target, node._saved_ignore_index  # noqa: SLF001
    # Autograd gives it without its sign.
    ignored = ctypes.c_int64(ignored).value
    losses = functional.nll_loss(scores, targets, ignore_index=ignored, reduction="none")
    return _by_row(losses, targets != ignored, rows)._replace(is_checked=False)


def _by_row(losses: torch.Tensor, has_loss: torch.Tensor, rows: int) -> Shares:
    return Shares(losses.view(rows, -1).sum(1, dtype=torch.float32), has_loss.view(rows, -1).sum(1))


def _of_hugging_face(model: HuggingFaceModel, outputs: Any, batch: Any) -> Shares:
    """Works the rows' losses out again from the logits, as is needed where the model is compiled."""
    outputs = outputs if isinstance(outputs, Mapping) else {}
    logits = outputs.get("logits", outputs.get("prediction_logits"))
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    if not (torch.is_tensor(logits) and torch.is_tensor(labels)):
        raise UnknownLossError(f"its outputs have no logits, or its batches no labels. {OWN_METHOD}")
    is_checked = not any(outputs.get(name) is not None for name in _OF_FURTHER_TERMS)
    kind = getattr(model.config, "problem_type", None)
    if kind in ("regression", "multi_label_classification") and labels.numel() == logits.numel():
        loss = functional.mse_loss if kind == "regression" else functional.binary_cross_entropy_with_logits
        sums = loss(logits.float(), labels.view_as(logits).float(), reduction="none").reshape(len(logits), -1).mean(1)
        return Shares(sums, torch.ones_like(sums))
    if labels.is_floating_point() or labels.numel() != logits.shape[:-1].numel():
        raise UnknownLossError(f"its labels are no class for each of its logits. {OWN_METHOD}")
    if model.shift_labels and labels.ndim > 1:
        labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
    at_once, targets = max(1, _LOGITS_AT_ONCE // logits.shape[-1]), labels.flatten().long()
    parts = zip(logits.flatten(0, -2).split(at_once), targets.split(at_once))
    losses = torch.cat([functional.cross_entropy(some.float(), own, reduction="none") for some, own in parts])
    return _by_row(losses, targets != IGNORED, len(labels))._replace(is_checked=is_checked)
