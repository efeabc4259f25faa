"""Building a config's Trainer."""

import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from composer.core import Event, State
from composer.models import ComposerModel
from composer.utils import (
    create_interval_scheduler,
    dist,
    format_name_with_dist,
    get_device,
    parse_uri,
    reproducibility,
)

from loaderspec._errors import DataError, listing, suggest
from loaderspec._storage import Folder
from loaderspec.config._calls import (
    COLLECTIONS,
    PARAM_GROUPS,
    Call,
    collection_calls,
    listed,
    named_call,
    profiler_calls,
)
from loaderspec.config._holding_out import check_share_is_scored
from loaderspec.config._record import _ConfigWriter, resumed_folder
from loaderspec.config._schema import LOADER_OPTIONS, SECTIONS
from loaderspec.config.data import build, eval_loaders, train_loader
from loaderspec.specs._contract import traits_of
from loaderspec.trainer import Trainer
from loaderspec.trainer._checkpoints import overrides_of, patiently_together
from loaderspec.trainer._exact import one_thread
from loaderspec.trainer._recording import recorder_of

# Composer's default, in seconds.
_DIST_TIMEOUT = 300.0
# The key of a parameter group's regular expression, as LLM Foundry names it.
_PATTERN = "param_str_match"


def build_trainer(config: dict[str, Any], file: str = "") -> Trainer:
    """Builds the Trainer of a config, which was read from `file`."""
    check_share_is_scored(config)
    arguments = trainer_arguments_on_devices(config, resumed_folder(config))
    trainer = trainer_from(arguments)
    *_, writer = arguments["callbacks"]
    writer.note_resume(trainer.state, overrides_of(trainer), arguments)
    writer.tell(recorder_of(trainer), file)
    return trainer


def trainer_arguments_on_devices(
    config: dict[str, Any], run_folder: Folder | None, evaluates: bool = True
) -> dict[str, Any]:
    """Checks the devices and joins the other ranks, and then returns `trainer_arguments`."""
    _check_devices(config)
    if dist.get_world_size() > 1:
        # Joining before the data is prepared lets the others see that a slow machine is still alive.
        dist.initialize_dist(get_device(config.get("device")), config.get("dist_timeout", _DIST_TIMEOUT))
    # A model's first weights, too, may depend on the number of threads.
    with (
        patiently_together("prepare its data and its model"),
        one_thread() if config.get("bit_exact") else nullcontext(),
    ):
        return trainer_arguments(config, run_folder, evaluates)


def trainer_from(arguments: dict[str, Any]) -> Trainer:
    """Makes the Trainer, and rewords the errors that come from the config as `DataError`s."""
    try:
        return Trainer(**arguments)
    except (ValueError, FileNotFoundError) as error:
        raise DataError(str(error)) from error
    except (RuntimeError, AssertionError) as error:
        if "Error(s) in loading state_dict" in (cause := " ".join(str(error).split())):
            raise DataError(
                f"The checkpoint does not fit the model: {cause:.400} Give the sizes that it has."
            ) from error
        is_sharded = (arguments.get("parallelism_config") or {}).get("fsdp") is not None
        if not is_sharded or torch.cuda.is_available() or not re.search("CUDA|NVIDIA", str(error)):
            raise
        raise DataError("FSDP needs GPUs, and this machine has none. Pass fsdp_config=null after the file.") from error


def _check_devices(config: dict[str, Any]) -> None:
    device, gpus, ranks = config.get("device"), torch.cuda.device_count(), dist.get_local_world_size()
    if device == "gpu" and not torch.cuda.is_available():
        raise DataError("device is gpu, but this machine has none. Pass device=cpu after the file.")
    if device == "cpu" or (device is None and not torch.cuda.is_available()):
        _refuse_what_needs_a_gpu(config)
    if device in (None, "gpu") and torch.cuda.is_available() and ranks > gpus:
        raise DataError(
            f"{ranks} ranks need a GPU each, and this machine has {gpus}. "
            f"Start {gpus}, or pass device=cpu after the file."
        )


def _refuse_what_needs_a_gpu(config: dict[str, Any]) -> None:
    sizes = ("device_train_microbatch_size", "device_eval_microbatch_size")
    instead = {key: "1" for key in sizes if config.get(key) == "auto"}
    if config.get("precision") not in (None, "fp32"):
        instead["precision"] = "fp32"
    if instead:
        instead |= {"fsdp_config": "null"} if config.get("fsdp_config") is not None else {}
        overrides = " ".join(f"{key}={value}" for key, value in instead.items())
        raise DataError(f"As set, {listing(instead)} would need a GPU. On CPUs, pass {overrides} after the file.")


def trainer_arguments(
    config: dict[str, Any], run_folder: Folder | None = None, evaluates: bool = True
) -> dict[str, Any]:
    """Builds the Trainer's arguments. The data keeps the vocabularies and statistics that lie in `run_folder`."""
    training = train_loader(config, run_folder)
    evaluation = eval_loaders(config, training.spec) if evaluates else {}
    reproducibility.seed_all(config["seed"])
    from_data = (traits_of(training.dataset).model_options or dict)()
    # An empty mapping asks for the defaults.
    parallelism = {kind: block for kind in ("fsdp", "tp") if (block := config.get(f"{kind}_config")) is not None}
    parallelism = {**(config.get("parallelism_config") or {}), **parallelism}
    model = _model(config["model"], from_data, is_sharded=parallelism.get("fsdp") is not None)
    if config["model"].get("init_device") == "mixed" and isinstance(parallelism.get("fsdp"), dict):
        parallelism["fsdp"] = {**parallelism["fsdp"], "sync_module_states": True}
    arguments = {key: value for key, value in config.items() if key not in (*SECTIONS, *LOADER_OPTIONS)}
    arguments |= {key: [build(call) for call in collection_calls(config, key)] for key in COLLECTIONS}
    arguments["callbacks"].append(_ConfigWriter(config))
    for entry in listed(config, "optimizer"):
        arguments["optimizers"] = _optimizer(named_call("optimizer", *entry), model)
    arguments["schedulers"] = [build(named_call("scheduler", *entry)) for entry in listed(config, "scheduler")] or None
    if calls := profiler_calls(config):
        arguments["profiler"] = build(calls[1], schedule=build(calls[0]), trace_handlers=[])
    if isinstance(config.get("eval_interval"), list):
        arguments["eval_interval"] = _at_any(config["eval_interval"])
    if not evaluation:
        arguments = {key: value for key, value in arguments.items() if not key.startswith("eval_")}
    if parallelism:
        arguments["parallelism_config"] = parallelism
    return {**arguments, "model": model, "train_dataloader": training, "eval_dataloader": evaluation or None}


def _model(block: dict[str, Any], from_data: Mapping[str, Any], is_sharded: bool) -> ComposerModel:
    call = named_call("model", block, "model")
    fills_itself = call.target.is_built_in and not is_sharded
    if fills_itself and call.options.get("init_device") == "mixed":
        call = call._replace(options={**call.options, "init_device": "cpu"})
    model = build(call, **from_data)
    if not isinstance(model, ComposerModel):
        raise DataError(
            f"model.name: {block['name']} gave a {type(model).__name__}, which is not a ComposerModel. "
            "Wrap it, for example in composer.models.ComposerClassifier."
        )
    if fills_itself and call.options.get("init_device") == "meta":
        model.materialise()
    return model


def _optimizer(call: Call, model: torch.nn.Module) -> Any:
    """Builds the optimizer, with other settings for the parameters that `param_groups` names."""
    options = dict(call.options)
    blocks, place = options.pop(PARAM_GROUPS, None) or [], f"{call.place}.{PARAM_GROUPS}"
    if not isinstance(blocks, list):
        raise DataError(f"{place}: expected a list of blocks, each with {_PATTERN} and its settings.")
    left, groups = dict(model.named_parameters()), []
    for number, block in enumerate(blocks):
        names = _names_in_group(block, list(left), f"{place}.{number}")
        settings = {key: value for key, value in block.items() if key != _PATTERN}
        groups.append({**settings, "params": [left.pop(name) for name in names]})
    rest = [{"params": list(left.values())}] if left else []
    optimizer = build(call._replace(options=options), rest + groups if groups else model.parameters())
    for number, block in enumerate(blocks):
        # torch would keep any key, and ignore it.
        for key in block.keys() - optimizer.defaults.keys() - {_PATTERN}:
            raise DataError(f"{place}.{number}.{key}: unknown key. {suggest(key, optimizer.defaults)}")
    return optimizer


def _names_in_group(block: Any, names: list[str], place: str) -> list[str]:
    pattern = block.get(_PATTERN) if isinstance(block, dict) else None
    if not isinstance(pattern, str):
        raise DataError(f"{place} needs {_PATTERN}: a regular expression that is searched for in parameters' names.")
    try:
        found = list(filter(re.compile(pattern).search, names))
    except re.error as error:
        raise DataError(f"{place}.{_PATTERN}: {pattern!r} is no regular expression ({error}). Correct it.") from None
    if not found:
        raise DataError(f"{place}: {pattern!r} matches none of the parameters that are left: {listing(names)}.")
    return found


def _at_any(intervals: list[str]) -> Callable[[State, Event], bool]:
    """Returns an `eval_interval` that is due whenever one of several intervals is."""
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


def kept_at(checkpoint: object, config: dict[str, Any], run_name: str) -> str:
    """Returns where a checkpoint is kept. For a remote `save_folder`, Composer knows only its temporary copy."""
    scheme, bucket, prefix = parse_uri(format_name_with_dist(config.get("save_folder") or "", run_name))
    _, found, rest = str(checkpoint).rpartition(f"/{prefix.strip('/')}/")
    is_a_copy = scheme and found and checkpoint != config.get("load_path")
    return f"{scheme}://{bucket}{found}{rest}" if is_a_copy else str(checkpoint)
