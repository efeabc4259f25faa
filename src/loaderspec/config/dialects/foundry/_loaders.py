"""Translating Foundry's `text` and `finetuning` loaders into our loader blocks."""

import re
from typing import Any, NamedTuple

from loaderspec.config.dialects.foundry._block import Block

_SHUFFLING = ("shuffle_algo", "shuffle_block_size", "num_canonical_nodes", "sampling_granularity", "batching_method")
_FETCHING = ("download_retry", "download_timeout", "validate_hash", "keep_zip", "predownload", "cache_limit")
_PLACES = dict.fromkeys(("local", "remote", "split"), "str")
_BUILDERS = ("json", "csv", "parquet", "arrow")


class Context(NamedTuple):
    """What a loader's translation needs to know of the rest of the file."""

    tokenizer: Any
    seed: int
    keeps_documents_apart: bool
    is_encoder_decoder: bool | None
    training_dataset: dict[str, Any]


def loader_of(block: Block, context: Context, is_training: bool) -> dict[str, Any]:
    name, dataset = block.take("name"), block.inner("dataset")
    block.note("threads read ahead instead. To tune them, set these at the top.", "num_workers", "prefetch_factor")
    block.carry("pin_memory", "persistent_workers", "timeout")
    dataset.expect(max_seq_len="int", shuffle="bool", eos_token_id="int", decoder_only_format="bool", hf_name="str")
    dataset.expect(packing_ratio="float | Literal['auto']", **_PLACES)
    drop_last, label = block.take("drop_last", False), {} if is_training else block.carry("label")
    block.finish()
    for key in ["max_seq_len", "decoder_only_format"] if name == "finetuning" else ["max_seq_len"]:
        if key in context.training_dataset and key not in dataset.rest:
            dataset.rest[key] = context.training_dataset[key]
            dataset.notes.append(f"{dataset.prefix}{key} is missing, so it is train_loader's.")
    if dataset.take("shuffle_seed", context.seed) != context.seed:
        dataset.notes.append(f"{dataset.prefix}shuffle_seed: the order comes from the run's seed.")
    dataset.note("the order is loaderspec's own.", *_SHUFFLING)
    dataset.note("files are read in place, or through loaderspec's cache.", *_FETCHING)
    dataset.allow_only(replication=1, sampling_method="balanced")
    shared = {"tokenizer": context.tokenizer, **dataset.carry("max_seq_len")}
    shared["shuffle"] = dataset.take("shuffle", False)
    if name == "text":
        ours = _over_streams(dataset, "tokens", shared | _text_options(dataset, context))
    elif name == "finetuning":
        ours = _finetuning(dataset, shared, context)
    else:
        block.refuse("name", f"{name!r} has no equivalent. There are text and finetuning.")
        return {"name": "tokens", "dataset": {"path": ""}, **label}
    dataset.finish()
    return {**ours, **label, **({"drop_last": drop_last} if is_training else {})}


def _text_options(dataset: Block, context: Context) -> dict[str, Any]:
    dataset.allow_only(mlm_probability=None)
    dtype = dataset.take("token_encoding_type", "int64")
    options = {} if dtype == "int64" else {"dtype": dtype}
    # Foundry counts a stream's samples by its stored rows, which further windows would upset.
    options["truncate"] = dataset.take("truncate", True)
    if options["truncate"]:
        dataset.notes.append(f"{dataset.prefix}max_seq_len cuts longer rows, as in Foundry. truncate: false keeps all.")
    end = dataset.take("eos_token_id")
    dataset.carry("bos_token_id", "override_eos_token_id_mismatch_error", "override_bos_token_id_mismatch_error")
    if context.keeps_documents_apart and end is not None:
        dataset.notes.append(f"{dataset.prefix}eos_token_id: positions restart with each document, too.")
        return options | {"document_mask": True, "eos_id": end}
    if context.keeps_documents_apart:
        dataset.refuse("eos_token_id", "attn_uses_sequence_id needs it: documents are told apart by their ends.")
    return options


def _finetuning(dataset: Block, shared: dict[str, Any], context: Context) -> dict[str, Any]:
    options = shared | dataset.carry("preprocessing_fn", "target_prompts", "target_responses")
    if (decoder_only := dataset.take("decoder_only_format")) is None:
        dataset.refuse("decoder_only_format", "is required. Set it to true, or for T5 to false.")
    elif decoder_only == context.is_encoder_decoder:
        dataset.refuse("decoder_only_format", f"does not suit the model. Set it to {str(not decoder_only).lower()}.")
    options |= {"encoder_decoder": True} if decoder_only is False else {}
    # Rows are padded to their batch's longest, and documents are told apart without these.
    dataset.carry("allow_pad_trimming", "pad_to_longest", "eos_token_id", "bos_token_id", "safe_load")
    dataset.carry("max_leftover_bins_to_keep", "auto_packing_replication")
    packs = dataset.take("packing_ratio", 1) != 1
    if packs:
        dataset.notes.append(
            f"{dataset.prefix}packing_ratio: rows are packed full, whatever the ratio. No example is lost, and none "
            "attends to another."
        )
    if (name := dataset.take("hf_name")) is None:
        ours = _over_streams(dataset, "finetuning", options)
    else:
        ours = {"name": "finetuning", "dataset": _hub_source(dataset, name) | options}
    return {"name": "packed", "dataset": {"spec": ours, "max_seq_len": shared.get("max_seq_len")}} if packs else ours


def _hub_source(dataset: Block, name: str) -> dict[str, Any]:
    split, given = dataset.take("split"), dataset.inner("hf_kwargs")
    dataset.note("is not read beside hf_name.", "local", "remote", "streams")
    source = {"path": name, "split": split, "config": given.take("name")}
    given.carry("keep_in_memory", "num_proc", "cache_dir", "token")
    if name in _BUILDERS:
        folder, files = given.take("data_dir"), given.take("data_files")
        files = files.get(split) if isinstance(files, dict) else files
        if files is None and folder is None:
            given.refuse("data_files", f"names no files for the split {split!r}. Give them, or data_dir.")
        named = [_joined(folder, file) for file in (files if isinstance(files, list) else [files])]
        source = {"path": _as_path(folder or ""), "split": split} if files is None else {"path": named}
    elif "://" in name:
        source = {"path": f"{name.rstrip('/')}/{split}.*"}
    given.allow_only(**dict.fromkeys(given.rest))
    return {key: value for key, value in source.items() if value is not None}


def _as_path(folder: str) -> str:
    """Puts `./` before a relative folder, which would otherwise be looked up on the Hub if it did not exist."""
    return f"./{folder}" if re.fullmatch(r"[\w-][\w./-]*", str(folder)) else folder


def _joined(*parts: Any) -> str:
    return "/".join(str(part).rstrip("/") for part in parts if part)


def _mds_folder(block: Block, split: str | None) -> str:
    """Returns where a stream's data is. Beside a `remote` folder, the `local` one is only Streaming's copy."""
    remote, local = block.take("remote"), block.take("local")
    if not (remote or local):
        block.refuse("local", "nothing says where the data is. Give local or remote.")
    return _joined(remote or local, block.take("split") or split)


def _over_streams(dataset: Block, name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns a loader block for one folder of MDS, or for several streams that are read as one dataset."""
    streams, rows = dataset.inner("streams"), _count(dataset, "epoch_size")
    blocks = [streams.inner(key) for key in list(streams.rest)]
    for block in blocks:
        block.expect(proportion="float", **_PLACES)
    split = dataset.take("split")
    specs = [{"name": name, "dataset": {"path": _mds_folder(each, split), **options}} for each in blocks or [dataset]]
    dataset.note("is not read beside streams.", "local", "remote")
    shares = [block.take("proportion") for block in blocks]
    parts: list[dict[str, Any]] = []
    for block, spec in zip(blocks, specs):
        repeat, chosen = block.take("repeat", 1), _count(block, "choose")
        block.carry(*_FETCHING)
        block.finish()
        if not isinstance(repeat, (int, float)) or repeat % 1 or not 0 <= repeat <= 100:
            block.refuse("repeat", "only whole numbers up to 100 carry over. Give the number of rows as choose.")
        elif chosen != 0:
            parts += [spec if chosen is None else _mixture([spec], [1], chosen, options)] * int(repeat)
    if any(share is not None for share in shares):
        if None in shares:
            dataset.refuse("streams", "some have a proportion. Give each one.")
        return _mixture(specs, [share or 0 for share in shares], rows, options)
    whole = specs[0] if not blocks else {"name": "concat", "dataset": {"specs": parts}}
    return whole if rows is None else _mixture([whole], [1], rows, options)


def _mixture(specs: list[Any], weights: list[Any], rows: int | None, options: dict[str, Any]) -> dict[str, Any]:
    counted = {} if rows is None else {"num_samples": rows}
    return {
        "name": "mixture",
        "dataset": {"specs": specs, "weights": weights, "shuffle": options["shuffle"], **counted},
    }


def _count(block: Block, key: str) -> int | None:
    """Takes a number of rows, which Streaming also lets users write as 10k, 1.5m or 2b."""
    if (given := block.take(key)) is None:
        return None
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmbt]?)", str(given).lower()):
        return round(float(match[1]) * 1000 ** ["", "k", "m", "b", "t"].index(match[2]))
    block.refuse(key, f"expected a number of rows, not {given!r:.60}.")
    return None
