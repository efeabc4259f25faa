"""Holding out a share of the training data, for an evaluation loader that names no data of its own."""

from typing import Any

from loaderspec._errors import DataError
from loaderspec.config._calls import eval_blocks

# The options by which a dataset is given its data.
_DATA_OPTIONS = ("path", "dataset", "table")


def lacks_data(block: Any) -> bool:
    """Returns whether a loader block's path is null, as a recipe's is until `variables.val_path` is given."""
    options = block.get("dataset") if isinstance(block, dict) else None
    if isinstance(options, dict) and block.get("name") == "windows":
        return lacks_data(options.get("spec"))
    return isinstance(options, dict) and any(options.get(name, "") is None for name in _DATA_OPTIONS)


def with_training_data(block: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of an evaluation block that `lacks_data`, with the training block's path filled in."""
    if block["dataset"].get("tgt_path") is not None:
        raise DataError("The evaluation data has a tgt_path, but no path. Give both, or neither.")
    training = config["train_loader"].get("dataset") or {}
    if block.get("name") == "windows":
        inner = with_training_data(block["dataset"]["spec"], {"train_loader": training.get("spec") or {}})
        return {**block, "dataset": {**block["dataset"], "spec": inner}}
    taken = {name: training.get(name) for name in _DATA_OPTIONS if name in block["dataset"]}
    return {**block, "dataset": {**block["dataset"], **taken}}


def part_of_training(config: dict[str, Any], is_held_out: bool) -> dict[str, Any]:
    """Returns a block for the share that `val_fraction` holds out, or for the rest of the training data."""
    block, share = config["train_loader"], config.get("val_fraction")
    return block if share is None else _part_of(block, share, is_held_out)


def _part_of(block: dict[str, Any], share: float, is_held_out: bool) -> dict[str, Any]:
    options = block.get("dataset") or {}
    if block["name"] == "mixture" and isinstance(specs := options.get("specs"), dict):
        # Each named source is split by itself, so that what it holds out stays as others come and go.
        parts = {name: _part_of(source, share, is_held_out) for name, source in specs.items() if source is not None}
        return {**block, "dataset": {**options, "specs": parts}}
    source = {"name": block["name"], "dataset": options}
    split = {"spec": source, "fractions": [1 - share, share], "part": int(is_held_out), "learn_from": 0}
    part = {"name": "split", "dataset": split}
    if block["name"] == "windows":
        # The share is of the last rows, or without times of whole series, and no window reaches across the cut.
        is_by_series = options.get("time") is None and options.get("groups") is not None
        split |= {"groups": options["groups"]} if is_by_series else {"by": options.get("time") or "row number"}
        split["spec"] = options["spec"]
        return {**block, "dataset": {**options, "spec": part}}
    if block["name"] == "chat" and options.get("pack"):
        # The share is of conversations, and not of the rows that they are packed into.
        source["dataset"] = {**options, "pack": False}
        part = {"name": "packed", "dataset": {"spec": part, "max_seq_len": options["max_seq_len"]}}
    return {**block, **part}


def check_share_is_scored(config: dict[str, Any]) -> None:
    """Refuses a `val_fraction` whose share would be neither trained on nor scored."""
    blocks = eval_blocks(config).values()
    if config.get("val_fraction") is not None and blocks and not any(lacks_data(block) for block, _ in blocks):
        raise DataError(
            "val_fraction holds out a share of the training data, but eval_loader names other data, so that share "
            "would never be scored. Give either val_fraction or a path to evaluate on."
        )


def how_to_get_a_score(config: dict[str, Any]) -> str:
    """Returns the sentence that tells a run without held-out data what to add."""
    if "val_path" in config.get("variables", ()):
        return "Give variables.val_path, or train a new run with a share held out: variables.val_fraction=0.1."
    return "Give an eval_loader, or train with a share held out: val_fraction=0.1."
