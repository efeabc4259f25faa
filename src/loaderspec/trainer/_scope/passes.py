"""Running a rank's microbatches forward, and keeping of each what the whole batch's loss and metrics will need."""

from contextlib import suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from composer.core import State
from composer.utils import dist
from torchmetrics import Metric

from loaderspec._composer import device_of
from loaderspec._errors import DataError
from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._batch import Batch, copied, is_dense, join_batches, leaves, map_tensors, slice_rows, unmarked
from loaderspec.trainer._scope.deferred import fetched
from loaderspec.trainer._scope.gathering import Gathering, Part
from loaderspec.trainer._scope.layout import Layout, layout_of
from loaderspec.trainer._scope.snapshot import on_trial


class Runner:
    """Runs the model on one Loader's microbatches, and learns from the first where their rows are."""

    def __init__(self, state: State, model: Any, data: LoaderData) -> None:
        self._state, self._model, self._data = state, model, data
        self._layout: Layout | None = None

    def forward(self, run: Any, batch: Batch, is_alone: bool) -> Any:
        """Returns the outputs of `run`, the model or its wrapper. A microbatch that `is_alone` needs no layout."""
        if self._layout is not None or is_alone:
            return run(batch)
        rows, given = self._data.rows_in_hand, copied(batch)
        other, other_rows = self._with_other_rows(given, rows)
        found: dict[str, Any] = {"batch": other}
        try:
            with on_trial(self._model), torch.no_grad():
                found["outputs"] = detached(self._model(copied(other)))
        except Exception:
            # A model may take only one number of rows. Under FSDP the ranks would now be out of step.
            if self._state.fsdp_enabled:
                raise
        # Casts that autocast keeps from a pass without gradients would cut the next pass off from the weights.
        torch.clear_autocast_cache()
        outputs = run(batch)
        own = layout_of({"batch": given, "outputs": outputs}, found, (rows, other_rows)) if rows != other_rows else {}
        self._layout = dist.all_gather_object(own)[0]
        return outputs

    def _with_other_rows(self, batch: Batch, rows: int) -> tuple[Batch, int]:
        """Returns the batch less one row, or with its only row twice, or failing that as it is; and its rows."""
        data, whole = self._data, self._data.marked(copied(batch))
        with suppress(DataError):
            if not data.cutter.cuts_first_axis:
                pieces, counts = data.cutter.cut(whole, rows, max(1, rows - 1))
                return pieces[0], counts[0]
            if data.cutter.rows_in(whole, rows) > 1:
                return unmarked(slice_rows(whole, 0, rows - 1, rows)), rows - 1
            return unmarked(join_batches([whole, whole], np.arange(2), data.padding)), 2
        return batch, rows

    def part(self, batch: Batch, outputs: Any) -> Part:
        """Returns the current microbatch's part of the global batch and its outputs."""
        microbatch = self._data.microbatch
        assert microbatch is not None
        slot, value = self._data.step.first + microbatch.offset, {"batch": batch, "outputs": outputs}
        return Part(slot, self._data.rows_in_hand, not microbatch.rows, value)

    def gathering(self, parts: list[Part], scale: int = 1) -> Gathering:
        return Gathering(parts, self._layout or {}, self._data.padding, device_of(self._state), scale)

    def update_metrics(self, parts: list[Part], metrics: list[Metric], is_alone: bool, is_training: bool) -> None:
        """Updates the metrics with the whole batch. All ranks do, to gather its fields, but only the first counts."""
        gathering = None if is_alone else self.gathering(parts)
        whole = parts[0].value if gathering is None else gathering.value
        batch, outputs = copied(whole["batch"]) if is_alone else whole["batch"], whole["outputs"]
        if dist.get_global_rank() > 0:
            self._data.guard.note_filler(metrics)
        forward = self._model.forward
        # The model's forward pass on the whole batch gives the outputs that its microbatches gave.
        with patch.object(self._model, "forward", lambda given: outputs if given is batch else forward(given)):
            scored = self._model.eval_forward(batch, outputs) if is_training else self._model.eval_forward(batch)
        for metric in metrics:
            self._model.update_metric(batch, scored, metric)
        for metric in (module for each in metrics for module in each.modules() if isinstance(module, Metric)):
            for name, value in metric.metric_state.items():
                # A metric may keep a tensor without reading it.
                setattr(metric, name, fetched(value))
        self._data.guard.drop_filler_updates()
        if gathering is not None:
            gathering.close()


def detached(outputs: Any) -> Any:
    """Returns the outputs without their graph, and without the larger tensors that they may be views of."""

    def alone(tensor: torch.Tensor) -> torch.Tensor:
        is_a_part = is_dense(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes
        return tensor.detach().clone() if is_a_part else tensor.detach()

    return map_tensors(alone, outputs)


def tensors_in(node: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(node) if torch.is_tensor(leaf)]


class WholeBatchScorer:
    """Stands in for the model in Composer's evaluation loop, so that metrics see each global batch whole."""

    def __init__(self, state: State, model: Any, data: LoaderData, label: str) -> None:
        self._state, self._model, self._data, self._label = state, model, data, label
        self._runner = Runner(state, model, data)
        self._parts: list[Part] = []

    def eval_forward(self, batch: Batch) -> Any:
        microbatch, microbatches = self._data.microbatch, self._data.microbatches
        assert microbatch is not None
        is_alone = len(microbatches) == dist.get_world_size() == 1
        outputs = self._runner.forward(self._model, copied(batch), is_alone)
        earlier = [] if microbatch is microbatches[0] else self._parts
        self._parts = [*earlier, self._runner.part(batch if is_alone else microbatch.data, detached(outputs))]
        if microbatch is microbatches[-1]:
            parts, self._parts = self._parts, []
            metrics = list(self._state.eval_metrics[self._label].values())
            self._runner.update_metrics(parts, metrics, is_alone, is_training=False)
        return outputs

    def update_metric(self, *_: Any) -> None:
        """Does nothing: `eval_forward` updates all metrics after a batch's last microbatch."""
