"""A Hugging Face model and its tokenizer, from a name and a YAML's options."""

import dataclasses
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from composer.utils import dist

from loaderspec._errors import DataError, check_choice, import_extra, suggest
from loaderspec.models._sharding import SeededFill

# "auto" is whatever the weights were stored as.
Dtype = Literal["float32", "bfloat16", "float16", "auto"]
# With "mixed", rank 0 alone loads the weights, and FSDP hands them to the others.
InitDevice = Literal["cpu", "meta", "mixed"]

_PEFT_TASKS = {"CausalLM": "CAUSAL_LM", "Seq2SeqLM": "SEQ_2_SEQ_LM", "SequenceClassification": "SEQ_CLS"}
_FIXED_IN_MPT: dict[str, Any] = {
    "expansion_ratio": 4,
    "no_bias": True,
    "logit_scale": None,
    "alibi": True,
    "alibi_bias_max": 8,
}
_FIXED_IN_MPT |= {"qk_ln": False, "attn_type": "multihead_attention", "resid_pdrop": 0, "emb_pdrop": 0}


@dataclasses.dataclass(frozen=True)
class Source:
    """`kind` ends the name of an `AutoModelFor…`, if it has a head. `vocab_size` and `features` are the data's."""

    kind: str
    name: str
    pretrained: bool
    overrides: dict[str, Any] | None
    vocab_size: int | None
    features: str = "huggingface"
    may_grow: bool = False
    init_device: InitDevice = "cpu"

    def load_model(self, dtype: Dtype, peft_config: dict[str, Any] | None) -> Any:
        if self.features != "huggingface":
            raise DataError(
                f"A Hugging Face model would misread {self.features} features. Set the dataset's to huggingface."
            )
        check_choice("dtype", dtype, get_args(Dtype))
        check_choice("init_device", self.init_device, get_args(InitDevice))
        if self.init_device == "meta" and (self.pretrained or peft_config):
            raise DataError("init_device meta leaves no weights to start from. Use mixed.")
        is_hollow = self.init_device == "meta" or (self.init_device == "mixed" and dist.get_global_rank() > 0)
        auto = getattr(import_extra("transformers", "text"), f"AutoModelFor{self.kind}" if self.kind else "AutoModel")
        try:
            config = self._config()
            dtype = config.dtype if dtype == "auto" and (is_hollow or not self.pretrained) else dtype
            if self.pretrained and not is_hollow:
                model = auto.from_pretrained(self.name, config=config, dtype=dtype, trust_remote_code=False)
            else:
                with torch.device("meta") if is_hollow else nullcontext():
                    model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
        except OSError as error:
            cause = str(error).splitlines()[0]
            raise DataError(f"Cannot load the model {self.name!r}: {cause} Check the name.") from error
        if (self.vocab_size or 0) > config.get_text_config().vocab_size:
            model.resize_token_embeddings(self.vocab_size)
            model.name_or_path = ""
        if not self.pretrained:
            # An adapter would name this as its base, which has other weights.
            model.name_or_path = ""
        if is_hollow:
            model.param_init_fn = SeededFill(model, model._init_weights)  # noqa: SLF001
        return (model if peft_config is None else self._with_adapters(model, peft_config)).train()

    def _config(self) -> Any:
        transformers = import_extra("transformers", "text")
        if Path(self.name, "adapter_config.json").exists() and not Path(self.name, "config.json").exists():
            raise DataError(f"{self.name} holds an adapter alone. Export the checkpoint without --adapter.")
        if not self.pretrained and self.name in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.for_model(self.name)
            if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
                # As in the published configs of T5.
                config.decoder_start_token_id = config.pad_token_id
        else:
            config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        self._override(config, self.overrides or {})
        _check_is_transformers_mpt(config)
        text = config.get_text_config()
        if (self.vocab_size or 0) > text.vocab_size and not (self.pretrained and self.may_grow):
            if self.pretrained or "vocab_size" in (self.overrides or {}):
                growing = ", or set allow_embedding_resizing if you added tokens to it" * (self.kind == "CausalLM")
                raise DataError(
                    f"The data has {self.vocab_size} ids, but {self.name} has {text.vocab_size}. "
                    f"Use its tokenizer{growing}."
                )
            text.vocab_size = self.vocab_size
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

    def _with_adapters(self, model: Any, given: dict[str, Any]) -> Any:
        peft = import_extra("peft", "peft")
        options = {"task_type": _PEFT_TASKS.get(self.kind), **given}
        if str(kind := options.pop("peft_type", "LORA")).upper() != "LORA":
            raise DataError(f"peft_config.peft_type is {kind!r}, and only LORA is trained. Leave it out.")
        known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
        for key in options.keys() - known:
            raise DataError(f"peft_config.{key}: unknown key. {suggest(key, known)}")
        options["task_type"] = options["task_type"] and options["task_type"].upper()
        return peft.get_peft_model(model, peft.LoraConfig(**options))

    def load_tokenizer(self, given: Any) -> Any:
        """The given one, or else that of the pretrained weights, if they come with one."""
        if given is not None:
            return load_named_tokenizer(given)
        auto = import_extra("transformers", "text").AutoTokenizer
        with suppress(OSError, ValueError, TypeError, ImportError):
            own = auto.from_pretrained(self.name, trust_remote_code=False) if self.pretrained else None
            # For a folder without a tokenizer's files, transformers makes one with next to no tokens.
            return own if own is not None and len(own) > 2 * len(own.all_special_ids) + 1 else None
        return None


def _check_is_transformers_mpt(config: Any) -> None:
    """It accepts LLM Foundry's settings, and ignores these."""
    for key, only in _FIXED_IN_MPT.items() if config.model_type == "mpt" else ():
        if (value := getattr(config.attn_config, key, getattr(config, key, only))) != only:
            raise DataError(
                f"transformers' Mpt would ignore {key}={value!r}, and so be another model. For Foundry's MPT with "
                "learned positions, use mpt_causal_lm."
            )


def load_named_tokenizer(given: Any) -> Any:
    """From a name, or from a mapping of `name` and the tokenizer's settings."""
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
