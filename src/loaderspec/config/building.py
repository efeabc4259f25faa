"""Building a config's Trainer."""

from collections.abc import Callable
from typing import Any

import torch
from composer.core import Callback, Event, State
from composer.models import ComposerModel
from composer.utils import create_interval_scheduler, dist, format_name_with_dist, parse_uri, reproducibility

from loaderspec._errors import DataError
from loaderspec._storage import Folder
from loaderspec.config._calls import COLLECTIONS, collection_calls, listed, named_call, profiler_calls
from loaderspec.config._schema import LOADER_OPTIONS, SECTIONS
from loaderspec.config._yaml import to_yaml
from loaderspec.config.data import build, eval_loaders, train_loader
from loaderspec.specs._contract import to_json, traits_of
from loaderspec.trainer import Trainer


def build_trainer(config: dict[str, Any]) -> Trainer:
    if config.get("device") == "gpu" and not torch.cuda.is_available():
        raise DataError("device is gpu, but this machine has none. Pass device=cpu after the file.")
    arguments = trainer_arguments(config)
    try:
        return Trainer(**arguments)
    except (ValueError, FileNotFoundError) as error:
        raise DataError(str(error)) from error


def trainer_arguments(config: dict[str, Any]) -> dict[str, Any]:
    training = train_loader(config)
    evaluation = eval_loaders(config, training.spec)
    reproducibility.seed_all(config["seed"])
    from_data = (traits_of(training.dataset).model_options or dict)()
    model = build(named_call("model", config["model"], "model"), **from_data)
    if not isinstance(model, ComposerModel):
        raise DataError(
            f"model.name: {config['model']['name']} gave a {type(model).__name__}, which is not a ComposerModel. "
            "Wrap it, for example in composer.models.ComposerClassifier."
        )
    arguments = {key: value for key, value in config.items() if key not in (*SECTIONS, *LOADER_OPTIONS)}
    arguments |= {key: [build(call) for call in collection_calls(config, key)] for key in COLLECTIONS}
    arguments["callbacks"].append(_ConfigWriter(config))
    for entry in listed(config, "optimizer"):
        arguments["optimizers"] = build(named_call("optimizer", *entry), model.parameters())
    arguments["schedulers"] = [build(named_call("scheduler", *entry)) for entry in listed(config, "scheduler")] or None
    if calls := profiler_calls(config):
        arguments["profiler"] = build(calls[1], schedule=build(calls[0]), trace_handlers=[])
    if isinstance(config.get("eval_interval"), list):
        arguments["eval_interval"] = _at_any(config["eval_interval"])
    if parallelism := {kind: config[f"{kind}_config"] for kind in ("fsdp", "tp") if config.get(f"{kind}_config")}:
        arguments["parallelism_config"] = {**(config.get("parallelism_config") or {}), **parallelism}
    return {**arguments, "model": model, "train_dataloader": training, "eval_dataloader": evaluation or None}


def _at_any(intervals: list[str]) -> Callable[[State, Event], bool]:
    checks = [
        create_interval_scheduler(item, checkpoint_events=False, final_events={Event.FIT_END}) for item in intervals
    ]
    evaluated: dict[int, Event] = {}

    def is_due(state: State, event: Event) -> bool:
        # Each evaluator asks in turn; a step that two intervals share is evaluated at the first event that is due.
        step = int(state.timestamp.batch)
        if step not in evaluated and any(check(state, event) for check in checks):
            evaluated.clear()
            evaluated[step] = event
        return evaluated.get(step) == event

    return is_due


class _ConfigWriter(Callback):
    """Writes the resolved config, and what was learned from the data, beside the checkpoints."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.is_due = config, True

    # Not at the start of `fit`, whose checks may yet refuse this run.
    def batch_start(self, state: State, logger: Any) -> None:
        folder, is_due, self.is_due = self.config.get("save_folder"), self.is_due, False
        if not is_due or folder is None or parse_uri(folder)[0] or dist.get_global_rank() != 0:
            return
        files = {"config.yaml": to_yaml({**self.config, "run_name": state.run_name})}
        for name, value in traits_of(state.train_dataloader.dataset).learned.items():
            if value is not None:
                files[f"{name}.json"] = to_json(value)
        for name, text in files.items():
            with Folder(format_name_with_dist(folder, state.run_name)).file(name).written_atomically() as temporary:
                temporary.write_text(text)
