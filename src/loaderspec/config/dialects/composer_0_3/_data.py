"""Composer 0.3's datasets and models."""

from typing import Any

from loaderspec._errors import DataError
from loaderspec.config.dialects.composer_0_3._reading import (
    Nullable,
    Required,
    boolean,
    choice,
    integer,
    list_of,
    one_of,
    text,
)

_ORDER = {"shuffle": True, "drop_last": True}
_ON_DISK = {"is_train": Required(boolean), "datadir": Required(text), **_ORDER}
_DATASETS: dict[str, dict[str, Any]] = {
    "mnist": {**_ON_DISK, "download": Required(boolean)},
    "cifar10": {**_ON_DISK, "download": Required(boolean)},
    "imagenet": {**_ON_DISK, "resize_size": Required(integer), "crop_size": Required(integer)},
    "synthetic": {
        **_ORDER,
        "total_dataset_size": Required(integer),
        "data_shape": Required(list_of(integer)),
        "num_unique_samples_to_create": 100,
        "data_type": (one_of("gaussian", "separable"), "gaussian"),
        "label_type": (one_of("classification_int", "classification_one_hot", "random_int"), "classification_int"),
        "num_classes": 2,
        "label_shape": (list_of(integer), [1]),
        "device": "cpu",
        "memory_format": "contiguous_format",
    },
    "lm": {
        **{"shuffle": True, "drop_last": False, "num_tokens": 0, "seed": 5, "subsample_ratio": 1.0},
        **{"train_sequence_length": 1024, "val_sequence_length": 1024, "tokenizer_name": Required(text)},
        "datadir": Required(list_of(text)),
        "split": Required(one_of("train", "validation", "test")),
    },
}
_INITIALIZERS = one_of("kaiming_normal", "kaiming_uniform", "xavier_uniform", "bn_uniform", "bn_ones")
_MODEL: dict[str, Any] = {"initializers": (list_of(_INITIALIZERS), []), "num_classes": Nullable(integer)}
_MODELS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("mnist_classifier", "resnet18", "resnet50", "resnet101", "resnet56_cifar10"), _MODEL),
    "efficientnetb0": {**_MODEL, "drop_connect_rate": 0.2},
    "gpt2": {
        **_MODEL,
        "tokenizer_name": Required(text),
        "model_config": {},
        "pretrained_model_name": Nullable(text),
        "use_pretrained": False,
    },
}
_GPT2_SETTINGS = {
    *("vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner", "activation_function", "resid_pdrop"),
    *("embd_pdrop", "attn_pdrop", "layer_norm_epsilon", "initializer_range", "scale_attn_weights", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn"),
    "tie_word_embeddings",
}


def loader_block(given: Any, place: str, notes: list[str]) -> tuple[dict[str, Any], int | None]:
    """Returns our loader block for a dataset of Composer 0.3, and the shorter side of its images."""
    name, old = choice(given, _DATASETS, place)
    options: dict[str, Any]
    side = {"mnist": 28, "cifar10": 32}.get(name, old.get("crop_size"))
    if name == "synthetic":
        options = {
            "size": old["total_dataset_size"],
            "shape": old["data_shape"],
            "num_unique": old["num_unique_samples_to_create"],
        }
        options |= {key: old[key] for key in ("data_type", "label_type", "num_classes", "label_shape")}
        options["num_classes"] = 10 if old["label_type"] == "random_int" else old["num_classes"]
        side = min(old["data_shape"][-2:])
        for key, default in ("device", "cpu"), ("memory_format", "contiguous_format"):
            if old[key].lower() != default:
                notes.append(
                    f"{place}.synthetic.{key} has no equivalent: batches are contiguous and start on the host."
                )
    elif name == "lm":
        if old["num_tokens"] and old["subsample_ratio"] != 1:
            raise DataError(f"{place}.lm sets both num_tokens and subsample_ratio. Keep one.")
        cut = {"num_tokens": old["num_tokens"]} if old["num_tokens"] else {"ratio": old["subsample_ratio"]}
        options = {"dataset": old["datadir"], "split": old["split"], "subsample": {"seed": old["seed"], **cut}}
        notes.append(f"{place}.lm: tokenizer_name and the sequence lengths never had an effect, and are left out.")
    else:
        options = {"path": old["datadir"], "train": old["is_train"]}
        options |= {key: old[key] for key in ("download", "resize_size", "crop_size") if key in old}
    block = {
        "name": {"imagenet": "imagefolder", "lm": "huggingface"}.get(name, name),
        "dataset": {**options, "shuffle": old["shuffle"]},
    }
    if place == "val_dataset" and old["drop_last"]:
        notes.append("val_dataset's drop_last has no equivalent: evaluation sees every row.")
    return block | ({"drop_last": old["drop_last"]} if place == "train_dataset" else {}), side


def model_block(given: Any, notes: list[str]) -> dict[str, Any]:
    name, old = choice(given, _MODELS, "model")
    if name in ("mnist_classifier", "gpt2") and old.pop("initializers"):
        notes.append(f"model.{name}.initializers never had an effect, and is left out.")
    if name != "gpt2":
        return {"name": name, **{key: value for key, value in old.items() if value not in (None, [])}}
    if bool(old["model_config"]) == bool(old["pretrained_model_name"]) or (
        old["use_pretrained"] and old["model_config"]
    ):
        raise DataError(
            "model.gpt2 needs either model_config or pretrained_model_name, and use_pretrained needs the name."
        )
    unused = [
        "tokenizer_name",
        *["num_classes"] * bool(old["num_classes"]),
        *sorted(old["model_config"].keys() - _GPT2_SETTINGS),
    ]
    notes.append(f"model.gpt2: these do not affect the model, and are left out: {', '.join(unused)}.")
    return {
        "name": "hf_causal_lm",
        "pretrained_model_name_or_path": old["pretrained_model_name"] or "gpt2",
        "pretrained": old["use_pretrained"],
        "config_overrides": {key: value for key, value in old["model_config"].items() if key in _GPT2_SETTINGS},
    }
