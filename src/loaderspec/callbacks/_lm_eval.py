"""Benchmarks of a language model. lm-evaluation-harness asks the questions and does all the scoring."""

import copy
import os
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
from composer.core import Callback, Event, State, Time
from composer.loggers import Logger
from composer.utils import create_interval_scheduler, dist

from loaderspec._composer import device_of
from loaderspec._errors import DataError, import_extra, suggest
from loaderspec._secrets import shown
from loaderspec.callbacks._plugin import hugging_face_model, in_place_of_forward, without_a_trace

_KINDS_OF_REQUEST = ("loglikelihood", "loglikelihood_rolling", "generate_until")


class LmEval(Callback):
    """Scores a Hugging Face model on the harness's `tasks`, at each `interval` and at the end of training.

    Args:
        tasks: The tasks' names, in a list or between commas.
        interval: How often to score, as one of Composer's times, such as "1000ba".
        include_path: A folder with tasks of your own.
        num_fewshot, limit, apply_chat_template, batch_size: These mean what they do in the harness's own command.
    """

    def __init__(
        self,
        tasks: str | Sequence[str],
        interval: str | int | Time = "1dur",
        include_path: str | None = None,
        num_fewshot: int | None = None,
        limit: int | float | None = None,
        apply_chat_template: bool = False,
        batch_size: int = 1,
    ) -> None:
        self._harness = import_extra("lm_eval", "harness")
        self._tasks = tasks.split(",") if isinstance(tasks, str) else list(tasks)
        self._include_path, self._batch_size = include_path, batch_size
        self._options = {"num_fewshot": num_fewshot, "limit": limit, "apply_chat_template": apply_chat_template}
        self._is_due = create_interval_scheduler(interval, checkpoint_events=False, final_events={Event.FIT_END})

    @cached_property
    def _known(self) -> Any:
        """The harness's index of tasks. Its own thousands take seconds to read, and are left out if none is named."""
        index = partial(import_extra("lm_eval.tasks", "harness").TaskManager, include_path=self._include_path)
        own = index(include_defaults=False)
        known = own if set(self._tasks) <= set(own.all_tasks) else index()
        for name in self._tasks:
            if name not in known.all_tasks:
                hint = suggest(name, known.all_tasks, most=5)
                raise DataError(f"The harness has no task {name!r}. {hint} For your own, give include_path.")
        return known

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            # These refuse now what would otherwise fail after hours of training.
            _language_model(state)
            _ = self._known
        if event not in (Event.BATCH_END, Event.EPOCH_END, Event.FIT_END) or not self._is_due(state, event):
            return
        scores = self.scores(state)
        metrics = {f"metrics/{label}/{name}": value for label in scores for name, value in scores[label].items()}
        logger.log_metrics(metrics)
        if dist.get_global_rank() == 0:
            values = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            print(shown(f"After {int(state.timestamp.batch)} steps: {values}"), file=sys.stderr, flush=True)

    def scores(self, state: State) -> dict[str, dict[str, float]]:
        """Returns each task's metrics, under `lm_eval/<task>`. All ranks call it together, and get the same."""
        model, results = _language_model(state), {}

        def evaluate(_: Any) -> None:
            subject = import_extra("lm_eval.models.huggingface", "harness").HFLM(
                _AsPublished(model, device_of(state)),
                tokenizer=copy.deepcopy(model.tokenizer),
                batch_size=self._batch_size,
            )
            # Under FSDP or tensor parallelism, every rank takes part in every pass.
            for kind in () if state.fsdp_enabled or state.tp_config else _KINDS_OF_REQUEST:
                setattr(subject, kind, partial(_shared_among_ranks, getattr(subject, kind)))
            options = {"task_manager": self._known, "bootstrap_iters": 0, "log_samples": False, **self._options}
            # The harness keeps its results from any other rank.
            with patch.dict(os.environ, LOCAL_RANK="0"):
                results.update(self._harness.simple_evaluate(subject, tasks=self._tasks, **options)["results"])

        with without_a_trace(model, state), in_place_of_forward(model, evaluate):
            model(None)
        return {f"lm_eval/{task}": _numbers_in(found) for task, found in results.items()}


def _language_model(state: State) -> Any:
    model = hugging_face_model(state)
    if model is None or model.tokenizer is None or not (model.shift_labels or model.config.is_encoder_decoder):
        raise DataError("The harness scores a Hugging Face language model with a tokenizer, such as hf_causal_lm.")
    return model


class _AsPublished(torch.nn.Module):
    """Offers what the harness uses of a transformers model. Given the real one, it would tie its weights anew."""

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__()
        self.config, self.device = model.config, device
        self._run, self.generate = model.model.__call__, model.generate

    def forward(self, input_ids: torch.Tensor, **others: Any) -> Any:
        return self._run(input_ids=input_ids, use_cache=False, **others)

    def tie_weights(self) -> None:
        """Does nothing: they are tied already, if they are meant to be."""


def _shared_among_ranks(answer: Callable[..., list[Any]], requests: list[Any]) -> list[Any]:
    """Has each rank answer a stretch of the requests, and returns all the answers on every rank."""
    rank, ranks = dist.get_global_rank(), dist.get_world_size()
    start, stop = len(requests) * rank // ranks, len(requests) * (rank + 1) // ranks
    own = answer(requests[start:stop], disable_tqdm=True) if start < stop else []
    return [found for theirs in dist.all_gather_object(own) for found in theirs]


def _numbers_in(found: dict[str, Any]) -> dict[str, float]:
    """Returns the metrics among a task's results. The harness names each with its filter, as in `acc,none`."""
    metrics = {name: value for name, value in found.items() if "," in name and "_stderr," not in name}
    return {name.removesuffix(",none"): float(value) for name, value in metrics.items()}
