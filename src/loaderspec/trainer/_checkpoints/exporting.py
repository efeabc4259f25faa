"""Exporting a checkpoint's model as a folder that can be used without Composer."""

import json
from pathlib import Path
from typing import Any

import torch
import yaml
from composer.models import HuggingFaceModel

from loaderspec._errors import DataError, import_extra, listing, warn, writing
from loaderspec._secrets import without_secrets
from loaderspec._storage import File, temporary_folder, written_atomically
from loaderspec._weight_names import OF_REFERENCE
from loaderspec.trainer._checkpoints.adapters import for_its_base, merged
from loaderspec.trainer._checkpoints.reading import Checkpoint, find_checkpoint, read_checkpoint

# These algorithms rebuild a model's layers, which its config then no longer describes.
_SURGERY = ("Alibi", "GatedLinearUnits", "Factorize")
# The files that say how to turn data into the model's inputs, and its outputs into classes.
_LEARNED = ("src_vocab", "tgt_vocab", "label_names", "categories", "statistics", "units")


def export_model(location: str, folder: str, adapter: bool, dtype: str | None) -> tuple[str, list[str]]:
    """Writes the model at `location` into `folder`, which appears only when it is whole.

    With `adapter`, a PEFT adapter is written alone instead of merged. Returns the checkpoint's place and the files.
    """
    target = Path(folder).expanduser().resolve()
    if "://" in folder:
        raise DataError(f"{folder} is not on a disk. Export to a local folder, and upload that.")
    if target.exists() and any(target.iterdir()):
        raise DataError(f"{folder} is not empty, and its files would mix with the model's. Name a new folder.")
    checkpoint = read_checkpoint(find_checkpoint(location))
    if adapter and "peft_config" not in (checkpoint.hugging_face or {}).get("model", {}):
        raise DataError(f"{checkpoint.place} was trained without peft_config, so it has no adapter. Drop --adapter.")
    with writing(target), written_atomically(target) as unfinished:
        unfinished.mkdir()
        write = _write_plain if checkpoint.hugging_face is None else write_hugging_face
        write(checkpoint, unfinished, adapter, dtype and getattr(torch, dtype))
    return checkpoint.place, sorted(path.name for path in target.iterdir())


def _write_plain(checkpoint: Checkpoint, folder: Path, _: bool, dtype: Any) -> None:
    """Writes the state dict and, if the run kept them, its config's `model` and what it learned from its data."""
    warn("This is not a Hugging Face model. Load model.pt with its class's load_state_dict.")
    weights = {
        name: value.to(dtype) if dtype and torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in checkpoint.weights.items()
    }
    torch.save(weights, folder / "model.pt")
    run = File(checkpoint.place).parent
    for file in filter(lambda file: file.exists(), (run.file(f"{name}.json") for name in _LEARNED)):
        (folder / file.name).write_bytes(b"".join(file.pieces()))
    if (config := run.file("config.yaml")).exists():
        model = dict(yaml.safe_load(b"".join(config.pieces()))).get("model")
        (folder / "config.yaml").write_text(yaml.safe_dump({"model": without_secrets(model)}), encoding="utf-8")


def write_hugging_face(checkpoint: Checkpoint, folder: Path, adapter: bool, dtype: Any) -> None:
    """Writes the model, or only its adapter, and the tokenizer, as `from_pretrained` reads them."""
    assert checkpoint.hugging_face is not None
    described = checkpoint.hugging_face["model"]
    model = _rebuilt(checkpoint, described)
    if adapter:
        model = for_its_base(model, described["peft_config"]["content"].get("init_lora_weights"))
        if model.can_generate():
            model.get_base_model().generation_config.save_pretrained(folder)
    elif "peft_config" in described:
        model = merged(model)
    (model.to(dtype) if dtype else model).save_pretrained(folder)
    for name, content in {} if adapter else described.get("json_files", {}).items():
        if not (file := folder / name).resolve().is_relative_to(folder.resolve()):
            raise DataError(f"{checkpoint.place} asks for the file {name}, which lies outside the model's folder.")
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(content, indent=2))
    if adapter and not model.can_generate() and "json_files" not in described:
        (folder / "label_names.json").write_text(json.dumps(list(model.config.id2label.values())))
    if described.get("processing"):
        (folder / "preprocessor_config.json").write_text(json.dumps(described["processing"], indent=2))
    if not checkpoint.hugging_face.get("tokenizer"):
        if "processing" not in described:
            warn(f"{checkpoint.place} holds no tokenizer. Save the data's into the folder.")
        return
    for name in checkpoint.hugging_face["tokenizer"]:
        if "/" in name or "/" in checkpoint.hugging_face["tokenizer"][name].get("file_extension", ""):
            raise DataError(f"{checkpoint.place} asks for the tokenizer's file {name}, which lies outside its folder.")
    with temporary_folder() as scratch:
        load = HuggingFaceModel.load_huggingface_tokenizer_from_saved_state
        load(checkpoint.hugging_face, tokenizer_save_dir=str(scratch)).save_pretrained(folder)


def _rebuilt(checkpoint: Checkpoint, described: dict[str, Any]) -> Any:
    transformers = import_extra("transformers", "text")
    if changed := [name for name, *_ in checkpoint.algorithms if name in _SURGERY]:
        raise DataError(
            f"{listing(changed)} changed the layers of {checkpoint.place}, and from_pretrained cannot rebuild them. "
            "Use it through eval and predict."
        )
    content = described["config"]["content"]
    # Under FSDP or PEFT, the class that Composer notes is the wrapper's.
    names = [
        described["config"]["class"].rpartition(".")[2].removeprefix("FSDP"),
        *(content.get("architectures") or ()),
    ]
    name = next((name for name in names if hasattr(transformers, name)), None)
    if name is None or content.get("model_type") not in transformers.CONFIG_MAPPING:
        raise DataError(f"transformers has no {names[-1]}, and a model's own code is never run. Export it in Python.")
    config = transformers.CONFIG_MAPPING[content["model_type"]].from_dict(content)
    # DPO's frozen copy is left behind.
    weights = {key.removeprefix("model."): item for key, item in checkpoint.weights.items() if key.startswith("model.")}
    weights = {key: item for key, item in weights.items() if not OF_REFERENCE.search(key)}
    stored = next(value.dtype for value in weights.values() if value.is_floating_point())
    model = getattr(transformers, name)._from_config(config, dtype=stored)  # noqa: SLF001
    if "generation_config" in described:
        model.generation_config = transformers.GenerationConfig.from_dict(described["generation_config"])
    if "peft_config" in described:
        peft, options = import_extra("peft", "peft"), described["peft_config"]["content"]
        model.name_or_path = options.get("base_model_name_or_path") or ""
        model = peft.get_peft_model(
            model, peft.get_peft_config(options | {"init_lora_weights": True}), revision=options.get("revision")
        )
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise DataError(f"{checkpoint.place} does not fit a plain {name}: {cause:.400} Export it in Python.") from error
    return model
