"""Putting LoRA's adapters on a model, so that everything which needs training is trained and can be exported."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from loaderspec._errors import DataError, import_extra, suggest
from loaderspec._weight_names import AT_START, OF_TRAINED_TABLE

_TASKS = {"CausalLM": "CAUSAL_LM", "Seq2SeqLM": "SEQ_2_SEQ_LM", "SequenceClassification": "SEQ_CLS"}
# peft's other initialisations need data or quantised weights before training, or change how it is trained.
_INITIALISATIONS = re.compile(r"True|False|gaussian|orthogonal|olora|pissa(_niter_\d+)?")


def with_adapters(model: Any, given: dict[str, Any], kind: str, added_ids: Sequence[int], revision: str | None) -> Any:
    """Returns the model with the adapters that `given` describes. The embeddings of `added_ids` are trained too."""
    peft = import_extra("peft", "peft")
    config = peft.LoraConfig(**_checked({"task_type": _TASKS.get(kind), **given}))
    tables = _tables_of(model)
    adapted = [name for name in tables if _is_adapted(name, config)]
    if adapted and model.config.is_encoder_decoder:
        raise DataError(
            f"peft_config names {adapted[0]}, which an encoder and a decoder share, and so could not be exported. "
            "Leave it out, or train without LoRA."
        )
    frozen = [name for name in tables if name not in adapted]
    if added_ids and frozen and config.trainable_token_indices is None:
        is_tied = len({id(table.weight) for table in tables.values()}) == 1
        if is_tied and adapted:
            # peft cannot train single rows of a table whose twin has an adapter.
            config.modules_to_save = [*(config.modules_to_save or ()), *frozen]
        else:
            config.trainable_token_indices = {name: list(added_ids) for name in frozen[: 1 if is_tied else None]}
    if model.device.type == "meta":
        # There are no weights to start from. Rank 0's adapters take the place of these.
        config.init_lora_weights = True
    # An empty list asks that no rows be trained.
    config.trainable_token_indices = config.trainable_token_indices or None
    return peft.get_peft_model(model, config, revision=revision)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    if str(kind := options.pop("peft_type", "LORA")).upper() != "LORA":
        raise DataError(f"peft_config.peft_type is {kind!r}, and only LORA is trained. Leave it out.")
    known = [field.name for field in dataclasses.fields(import_extra("peft", "peft").LoraConfig)]
    for key in options.keys() - known:
        raise DataError(f"peft_config.{key}: unknown key. {suggest(key, known)}")
    if not _INITIALISATIONS.fullmatch(str(how := options.get("init_lora_weights", True))):
        raise DataError(
            f"peft_config.init_lora_weights is {how!r}, which needs more than the model's weights. Give true, "
            "gaussian, orthogonal, olora or pissa."
        )
    return options | {"task_type": options["task_type"] and options["task_type"].upper()}


def _tables_of(model: Any) -> dict[str, Any]:
    """Returns the token tables by name: the input embedding, and then the head that scores tokens."""
    tables = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    names = {module: name for name, module in model.named_modules()}
    return {names[table]: table for table in tables}


def _is_adapted(name: str, config: Any) -> bool:
    """Returns whether the config already trains all of a table, by an adapter or as a copy."""
    is_target = import_extra("peft.tuners.tuners_utils", "peft").check_target_module_exists
    has_targets = config.target_modules not in (None, "all-linear")
    return bool(has_targets and is_target(config, name)) or name.endswith(tuple(config.modules_to_save or ()))


def with_rows_of_added_tokens(names: Sequence[str], owner: Any, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """A load hook that fills partly trained token tables from a checkpoint in which they were frozen whole."""
    tables = {name: found[1] for name in names if (found := OF_TRAINED_TABLE.fullmatch(name))}
    stored = {table: weights.pop(f"{prefix}{table}.weight", None) for table in set(tables.values())}
    for name, table in tables.items():
        if (rows := stored[table]) is not None:
            weights[prefix + name] = (
                rows[_trained_rows(owner.model.active_peft_config, table)] if "delta" in name else rows
            )


def _trained_rows(config: Any, table: str) -> list[int]:
    """Returns the ids whose rows are trained in a table. A tied table has those of the one that it is tied to."""
    ids = config.trainable_token_indices
    if not isinstance(ids, dict):
        return ids
    return next((own for name, own in ids.items() if table.endswith(name)), next(iter(ids.values())))


def add_copy_of_adapter(model: Any) -> None:
    """Gives a PEFT model a second, frozen adapter called `AT_START`."""
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    config = copy.deepcopy(model.active_peft_config)
    # PiSSA and initialisations like it would change the base's weights a second time.
    config.init_lora_weights = True
    model.add_adapter(AT_START, config)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in trained)


def name_of_original(name: str) -> str:
    """Returns the name that a parameter of `AT_START` has in the trained adapter. Other names stay as they are."""
    return re.sub(rf"\.{AT_START}(\.|$)", r".default\1", name)


@contextmanager
def as_at_start(model: Any) -> Iterator[Any]:
    """Runs the model with `AT_START`. peft's `set_adapter` would also change what is frozen, which breaks FSDP."""
    layers = {module: module._active_adapter for module in model.modules() if "_active_adapter" in vars(module)}  # noqa: SLF001
    try:
        for layer, active in layers.items():
            layer._active_adapter = AT_START if isinstance(active, str) else [AT_START]  # noqa: SLF001
        yield model
    finally:
        for layer, active in layers.items():
            layer._active_adapter = active  # noqa: SLF001
