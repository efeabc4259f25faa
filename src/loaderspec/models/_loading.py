"""Loading a Hugging Face model and its tokenizer."""

import dataclasses
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from composer.utils import dist

from loaderspec._errors import DataError, check_choice, import_extra, refuse_idle_options, suggest
from loaderspec.models._adapters import with_adapters
from loaderspec.models._sharding import SeededFill, recompute_by_block

# "auto" is whatever the weights were stored as.
Dtype = Literal["float32", "bfloat16", "float16", "auto"]
# With "mixed", rank 0 alone loads the weights, and FSDP hands them to the others.
InitDevice = Literal["cpu", "meta", "mixed"]

_OF_PICTURES = "ImageClassification"

# transformers' Mpt always behaves as if LLM Foundry's settings had these values.
_FIXED_IN_MPT: dict[str, Any] = {
    "expansion_ratio": 4,
    "no_bias": True,
    "logit_scale": None,
    "alibi": True,
    "alibi_bias_max": 8,
    "qk_ln": False,
    "attn_type": "multihead_attention",
    "resid_pdrop": 0,
    "emb_pdrop": 0,
}


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """Which model to load, and how to change it. `may_grow` lets a pretrained model get rows for added tokens."""

    name: str
    revision: str | None
    pretrained: bool
    overrides: dict[str, Any] | None
    attention: str | None
    init_device: InitDevice = "cpu"
    may_grow: bool = False

    def load(
        self, kind: str, dtype: Dtype, tokenizer: Any, peft_config: Any, recomputes: bool, vocab_size: int | None
    ) -> tuple[Any, Any]:
        """Returns the model, with any adapters, and the given tokenizer or else that of its weights.

        `kind` ends the name of an `AutoModelFor…`, or is empty for a model with no head. `vocab_size` is the data's.
        """
        refuse_idle_options("to a folder", revision=self.revision is not None and Path(self.name).is_dir())
        needs_own = kind != _OF_PICTURES and (tokenizer is None or peft_config is not None)
        own = self._own_tokenizer() if needs_own else None
        tokenizer = own if tokenizer is None else load_named_tokenizer(tokenizer)
        size = max(vocab_size or 0, len(tokenizer) if self.may_grow and tokenizer is not None else 0)
        model, stored_size = self._bare_model(kind, dtype, size, has_adapters=peft_config is not None)
        if recomputes:
            recompute_by_block(model)
        if peft_config is not None:
            # Some models have spare rows, so that tokens may be added without resizing.
            first_added = stored_size if own is None else min(len(own), stored_size)
            in_use = min(_vocab_size(model.config), max(size, len(tokenizer or ())))
            added = range(first_added, in_use) if self.pretrained else ()
            model = with_adapters(model, peft_config, kind, added, self.revision)
        return model.train(), tokenizer

    def _bare_model(self, kind: str, dtype: Dtype, vocab_size: int, has_adapters: bool) -> tuple[Any, int]:
        """Returns transformers' model, and the number of tokens that it had before any resizing."""
        check_choice("dtype", dtype, get_args(Dtype))
        check_choice("init_device", self.init_device, get_args(InitDevice))
        if self.init_device == "meta" and (self.pretrained or has_adapters):
            raise DataError("init_device meta leaves no weights to start from. Use mixed.")
        is_hollow = self.init_device == "meta" or (self.init_device == "mixed" and dist.get_global_rank() > 0)
        auto = getattr(import_extra("transformers", "text"), f"AutoModelFor{kind}" if kind else "AutoModel")
        try:
            config = self._config(kind, vocab_size)
            dtype = config.dtype if dtype == "auto" and (is_hollow or not self.pretrained) else dtype
            options = {"dtype": dtype, "trust_remote_code": False}
            options |= {} if self.attention is None else {"attn_implementation": self.attention}
            if self.pretrained and not is_hollow:
                model = self._with_weights(auto, config, kind, options)
            else:
                with torch.device("meta") if is_hollow else nullcontext():
                    model = auto.from_config(config, **options)
        except OSError as error:
            cause, what = str(error).splitlines()[0], "the name" + " and the revision" * bool(self.revision)
            raise DataError(f"Cannot load the model {self.name!r}: {cause} Check {what}.") from error
        except (ImportError, ValueError) as error:
            if "Unrecognized configuration class" in str(error):
                raise self._unfit(config, kind) from error
            if self.attention is None or isinstance(error, DataError):
                raise
            raise DataError(f"attn_implementation {self.attention!r} cannot be used: {error}") from error
        if vocab_size > (stored_size := _vocab_size(config)):
            model.resize_token_embeddings(vocab_size, mean_resizing=not is_hollow)
        if not self.pretrained:
            # An adapter would record this name as its base, although the model of that name has other weights.
            model.name_or_path = ""
        if is_hollow:
            model.param_init_fn = SeededFill(model, model._init_weights)  # noqa: SLF001
        return model, stored_size

    def _with_weights(self, auto: Any, config: Any, kind: str, options: dict[str, Any]) -> Any:
        """Loads pretrained weights. Only a classifier's head may be new, for another number of classes."""
        if not kind.endswith("Classification"):
            return auto.from_pretrained(self.name, config=config, revision=self.revision, **options)
        options = options | {"ignore_mismatched_sizes": True, "output_loading_info": True}
        model, report = auto.from_pretrained(self.name, config=config, revision=self.revision, **options)
        for key, stored, wanted in report["mismatched_keys"]:
            if wanted[0] != config.num_labels or stored[1:] != wanted[1:]:
                raise DataError(
                    f"config_overrides give {key} another shape than it has in {self.name}. Leave them out, or set "
                    "pretrained to false."
                )
        return model

    def _unfit(self, config: Any, kind: str) -> DataError:
        way_out = "Name another" if _vocab_size(config) else "For pictures, use hf_image_classifier"
        job = kind or "embedding text"
        return DataError(f"{self.name} is a {config.model_type}, which transformers cannot use for {job}. {way_out}.")

    def _config(self, kind: str, vocab_size: int) -> Any:
        transformers = import_extra("transformers", "text")
        if Path(self.name, "adapter_config.json").exists() and not Path(self.name, "config.json").exists():
            raise DataError(f"{self.name} holds an adapter alone. Export the checkpoint without --adapter.")
        if not self.pretrained and self.name in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.for_model(self.name)
            if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
                # T5's published configs do the same.
                config.decoder_start_token_id = config.pad_token_id
        else:
            config = transformers.AutoConfig.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
        self._override(config, self.overrides or {})
        _check_is_transformers_mpt(config)
        if not _vocab_size(config) and kind != _OF_PICTURES:
            raise self._unfit(config, kind)
        text = config.get_text_config()
        if vocab_size > _vocab_size(config) and not (self.pretrained and self.may_grow):
            if self.pretrained or "vocab_size" in (self.overrides or {}):
                growing = ", or set allow_embedding_resizing if you added tokens to it" * (kind == "CausalLM")
                raise DataError(
                    f"The data has {vocab_size} ids, but {self.name} has {text.vocab_size}. Use its tokenizer{growing}."
                )
            text.vocab_size = vocab_size
        return config

    def _override(self, config: Any, overrides: dict[str, Any]) -> None:
        for key, value in overrides.items():
            if not hasattr(config, key):
                hint = suggest(key, config.to_dict())
                raise DataError(f"config_overrides: {self.name} has no setting {key!r}. {hint}")
            if isinstance(value, dict) and hasattr(getattr(config, key), "to_dict"):
                self._override(getattr(config, key), value)
            else:
                setattr(config, key, value)

    def _own_tokenizer(self) -> Any:
        """Returns the tokenizer that is stored with the pretrained weights, if there is one."""
        auto = import_extra("transformers", "text").AutoTokenizer
        if self.pretrained:
            with suppress(OSError, ValueError, TypeError, ImportError):
                own = auto.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
                # For a folder without a tokenizer's files, transformers makes one with next to no tokens.
                return own if len(own) > 2 * len(own.all_special_ids) + 1 else None
        return None


def _vocab_size(config: Any) -> int:
    """Returns 0 for a model that reads no text."""
    return getattr(config.get_text_config(), "vocab_size", None) or 0


def _check_is_transformers_mpt(config: Any) -> None:
    """Refuses those of LLM Foundry's settings that transformers' Mpt would accept and ignore."""
    for key, only in _FIXED_IN_MPT.items() if config.model_type == "mpt" else ():
        if (value := getattr(config.attn_config, key, getattr(config, key, only))) != only:
            raise DataError(
                f"transformers' Mpt would ignore {key}={value!r}, and so be another model. For Foundry's MPT with "
                "learned positions, use mpt_causal_lm."
            )


def load_named_tokenizer(given: Any) -> Any:
    """Loads a tokenizer by its name, or by a mapping of `name` and its settings. Anything else is returned as it is."""
    if not isinstance(given, (str, dict)):
        return given
    options = {"name": given} if isinstance(given, str) else dict(given)
    name = options.pop("name", None)
    try:
        return import_extra("transformers", "text").AutoTokenizer.from_pretrained(
            name, **options | {"trust_remote_code": False}
        )
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot load the tokenizer {name!r}. Give its name or folder.") from error
