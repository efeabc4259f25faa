"""Restoring a checkpoint's weights into a config's model, in a Trainer that saves and logs nothing."""

import copy
import logging
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from composer.models import HuggingFaceModel
from composer.utils import format_name_with_dist, partial_format

from loaderspec._errors import DataError
from loaderspec.callbacks import LmEval
from loaderspec.callbacks._plugin import match_model_to_data, unwrapped_model
from loaderspec.config._calls import collection_calls
from loaderspec.config._kept import run_folder_at
from loaderspec.config.building import trainer_arguments_on_devices, trainer_from
from loaderspec.specs import Loader
from loaderspec.specs._contract import facts_named, fingerprint_of, traits_of
from loaderspec.trainer import Trainer
from loaderspec.trainer._checkpoints import LATEST, Checkpoint, find_checkpoint, read_checkpoint

# Given in place of a checkpoint, this asks for the model as the config builds it.
NO_CHECKPOINT = "none"
_ONLY_FOR_TRAINING = ("save_", "load_", "autoresume", "callbacks", "loggers", "profiler", "scheduler", "eval_interval")
_ABOUT_THE_TRAINING_LOADER = ("max_bad_rows", "skip_steps", "exclude_rows", "train_subset_num_batches")
_CHANGE_AN_ADAPTER = ("r", "lora_alpha", "use_rslora", "use_dora", "alpha_pattern", "rank_pattern")
_CHANGE_NO_SCORE = re.compile(r"^_|version|dtype|use_cache|architectures|drop|label|token_id")
_AS_TRAINED = "Give the config and overrides that trained it, which are in the config.yaml beside it."


class Restored(NamedTuple):
    """A Trainer with a checkpoint's weights, its config's training Loader, and the checkpoint's path and step."""

    trainer: Trainer
    training: Loader
    place: str | None
    step: int


def chosen_checkpoint(config: dict[str, Any], given: str | None) -> str | None:
    """Returns the checkpoint to load: `given`, or else the run's latest, or else the one that the config loads."""
    if given == NO_CHECKPOINT:
        return None
    location = given or config.get("save_folder") or config.get("load_path")
    latest = config.get("save_latest_filename", LATEST) or LATEST
    if location is None or ("{run_name}" in location and not config.get("run_name")):
        lacking = "save_folder" if location is None else "run_name"
        raise DataError(
            f"The config has no {lacking}, so its checkpoints cannot be found. Give --checkpoint PATH, or "
            f"--checkpoint {NO_CHECKPOINT} for the model as it is built."
        )
    location, latest = (partial_format(name, rank=0) for name in (location, latest))
    return find_checkpoint(*(format_name_with_dist(name, config.get("run_name", "")) for name in (location, latest)))


def restore(config: dict[str, Any], place: str | None, evaluates: bool = True) -> Restored:
    kept = {key: value for key, value in config.items() if not key.startswith(_ONLY_FOR_TRAINING)}
    run_folder = run_folder_at(os.path.dirname(place)) if place else None
    if place is not None:
        # It would report a new head as untrained, although the checkpoint is about to fill it.
        logging.getLogger("transformers.modeling_utils").addFilter(lambda line: "LOAD REPORT" not in line.getMessage())
    arguments = trainer_arguments_on_devices(kept, run_folder, evaluates)
    training, evaluation = arguments.pop("train_dataloader"), arguments["eval_dataloader"] or {}
    arguments = {key: value for key, value in arguments.items() if key not in _ABOUT_THE_TRAINING_LOADER}
    if (fsdp := (arguments.get("parallelism_config") or {}).get("fsdp")) is not None:
        # Every rank reads all the weights, however they were saved.
        fsdp = {**fsdp, "state_dict_type": "full", "load_monolith_rank0_only": False}
        arguments["parallelism_config"] = {**arguments["parallelism_config"], "fsdp": fsdp}
    trainer = trainer_from({**arguments, "callbacks": [], "console_stream": "stderr"})
    match_model_to_data(trainer.state, traits_of(training.dataset))
    if place is None:
        return Restored(trainer, training, None, 0)
    checkpoint = read_checkpoint(place)
    if config.get("strict_resume", True):
        _check_same_training_data(training, evaluation, checkpoint)
    _check_settings_agree(unwrapped_model(trainer.state), checkpoint, config.get("strict_resume", True))
    try:
        saved = {"model": checkpoint.weights, "algorithms": checkpoint.algorithms}
        trainer.state.load_model_state(saved, trainer.logger, strict=True)
    except RuntimeError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise DataError(f"{place} does not fit the config's model: {cause:.400} {_AS_TRAINED}") from error
    return Restored(trainer, training, place, checkpoint.step)


def benchmarks(config: dict[str, Any], tasks: str, include_path: str | None) -> LmEval:
    """Builds the harness for these tasks, with the other options of the config's `lm_eval` callback, if any."""
    calls = [call for call in collection_calls(config, "callbacks") if call.target.attribute == LmEval.__name__]
    given: dict[str, Any] = {"tasks": tasks} | ({} if include_path is None else {"include_path": include_path})
    return LmEval(**(calls[0].options if calls else {}) | given)


def _check_same_training_data(training: Loader, evaluation: dict[str, Loader], checkpoint: Checkpoint) -> None:
    """Refuses training data other than the checkpoint's, if ids are learned from it or a part of it is scored."""
    if not (saved := checkpoint.loader_state):
        return
    has_learned = any(value is not None for value in traits_of(training.dataset).learned.values())
    scored = [each for loader in evaluation.values() for each in facts_named("content", fingerprint_of(loader.dataset))]
    if not has_learned and not any(content in scored for content in facts_named("content", saved["fingerprint"])):
        return
    try:
        # Nothing is resumed here, so the warnings about how a resume would go on do not apply.
        with warnings.catch_warnings(action="ignore"):
            copy.copy(training).load_state_dict({**saved, "excluded": 0})
    except DataError as error:
        raise DataError(
            f"{checkpoint.place} was trained on other data than train_loader names, so its ids and classes may mean "
            "other things, and a held-out share may have been trained on. Leave train_loader and val_fraction as they "
            f"were, and name new data in eval_loader. {error}"
        ) from error


def _check_settings_agree(model: Any, checkpoint: Checkpoint, strict: bool) -> None:
    """Refuses model settings other than the checkpoint's, with which the same weights would compute otherwise."""
    if checkpoint.hugging_face is None or not isinstance(model, HuggingFaceModel):
        return
    trained, built = checkpoint.hugging_face["model"], model.get_metadata()["model"]
    if ("peft_config" in trained) != ("peft_config" in built):
        how = "with" if "peft_config" in trained else "without"
        raise DataError(f"{checkpoint.place} was trained {how} LoRA's peft_config, unlike this model. {_AS_TRAINED}")
    for key, change in _changes(trained, built, "peft_config"):
        if key in _CHANGE_AN_ADAPTER:
            raise DataError(f"{checkpoint.place} was trained with peft_config's {change}. {_AS_TRAINED}")
    for key, change in _changes(trained, built, "config"):
        if strict and not _CHANGE_NO_SCORE.search(key):
            raise DataError(
                f"{checkpoint.place} was trained with the model's {change}. {_AS_TRAINED} If the change is meant, "
                "pass strict_resume=false."
            )


def _changes(trained: dict[str, Any], built: dict[str, Any], part: str) -> Iterator[tuple[str, str]]:
    before, now = (described.get(part, {}).get("content", {}) for described in (trained, built))
    for key in before:
        if key in now and before[key] != now[key]:
            yield key, f"{key} at {before[key]!r}, and it is now {now[key]!r}"
