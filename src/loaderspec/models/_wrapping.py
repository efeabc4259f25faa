"""Composer's `HuggingFaceModel`, made to keep packed documents apart and to leave checkpoints that can be exported."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity, MaskedAccuracy
from composer.models.huggingface import maybe_get_underlying_model
from torch.nn import functional

from loaderspec._composer import UncheckedHuggingFaceModel
from loaderspec._errors import DataError, warn
from loaderspec.models._adapters import AT_START, name_of_original, with_rows_of_added_tokens
from loaderspec.models._predicting import Predictions, classes_of, continuations, end_tokens, references, tokens_of
from loaderspec.models._sharding import materialise, shard_by_block
from loaderspec.specs._batch import IGNORED, holds_several_documents

# Composer reads that deprecated attribute, and users can do nothing about the warning.
logging.getLogger("transformers.configuration_utils").addFilter(lambda record: "use_return_dict" not in str(record.msg))


class TokenAccuracy(MaskedAccuracy):
    """The share of the tokens that carry loss which the model ranks first."""


def language_metrics(use_train_metrics: bool) -> dict[str, Any]:
    return {
        "metrics": [LanguagePerplexity(), TokenAccuracy()] if use_train_metrics else None,
        "eval_metrics": [LanguageCrossEntropy(), LanguagePerplexity(), TokenAccuracy()],
    }


def _as_one_row(inputs: dict[str, Any]) -> dict[str, Any]:
    """Joins a batch's rows into one, since with flash attention transformers tells documents apart only then."""
    ids = inputs["input_ids"]
    if "labels" in inputs:
        # The end of one row must not be asked for the start of the next.
        inputs = inputs | {"labels": functional.pad(inputs["labels"][:, 1:], (1, 0), value=IGNORED)}
    by_token = {name for name, value in inputs.items() if torch.is_tensor(value) and value.shape == ids.shape}
    return inputs | {name: inputs[name].reshape(1, -1) for name in by_token}


def _without_copy_of_adapter(_: Any, weights: dict[str, Any], *__: Any) -> None:
    """A load hook that drops the reference adapter from the checkpoint of a model that DPO has trained."""
    for name in [name for name in weights if name_of_original(name) != name]:
        del weights[name]


class Wrapped(UncheckedHuggingFaceModel):
    tokenizer: Any
    # The settings that turn pictures or sound into the model's inputs, for an export to hold.
    processing: dict[str, Any] | None = None

    def __init__(self, model: Any, tokenizer: Any, *, shift_labels: bool = False, **metrics: Any) -> None:
        super().__init__(model, tokenizer, shift_labels, **metrics)
        shard_by_block(model)
        if self.using_peft:
            self.register_load_state_dict_pre_hook(partial(with_rows_of_added_tokens, list(self.state_dict())))
        if self.using_peft and AT_START not in model.peft_config:
            self.register_load_state_dict_pre_hook(_without_copy_of_adapter)
        self._has_seen_data = False
        self._saved_tokenizer: dict[str, Any] | None = None

    @property
    def bare(self) -> Any:
        """The transformers model, beneath FSDP's and PEFT's wrappers."""
        return maybe_get_underlying_model(getattr(self.model, "_fsdp_wrapped_module", self.model))

    def materialise(self) -> None:
        """Gives first weights to a model that was built with `init_device="meta"`, when FSDP is not there to."""
        materialise(self.model)

    def describe_data(self, tokenizer: Any, label_names: Sequence[str] | None) -> None:
        """Adopts the tokenizer and the class names of the first data that it is told of, which is the training data."""
        if self._has_seen_data:
            return
        self._has_seen_data, own = True, self.tokenizer
        if self.using_peft and own is not None and tokenizer is not None and len(tokenizer) > len(own):
            raise DataError(
                f"The data's tokenizer has {len(tokenizer) - len(own)} tokens more than the model's, and beneath LoRA "
                "they would never be trained. Give the model that tokenizer."
            )
        if tokenizer is not None and (own is None or tokenizer.chat_template or len(tokenizer) > len(own)):
            self.tokenizer, self._saved_tokenizer = tokenizer, None
        if self.tokenizer is not None and self.shift_labels and self.bare.can_generate():
            self._stop_where_taught(is_own=own is not None)
        if label_names and len(label_names) == self.config.num_labels and not self.bare.can_generate():
            self.config.id2label = dict(enumerate(label_names))
            self.config.label2id = {name: index for index, name in enumerate(label_names)}

    def _stop_where_taught(self, is_own: bool) -> None:
        """Makes generation stop at the tokens that end an answer. `is_own` says that the model had a tokenizer."""
        settings = self.bare.generation_config
        known = settings.eos_token_id if is_own else None
        ends = [*(known if isinstance(known, list) else [known]), *end_tokens(self.tokenizer)]
        ends = [end for end in dict.fromkeys(ends) if end is not None]
        settings.eos_token_id = ends if len(ends) > 1 else next(iter(ends), None)
        if not is_own:
            settings.bos_token_id, settings.pad_token_id = self.tokenizer.bos_token_id, self.tokenizer.pad_token_id

    def forward(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            return super().forward(batch)
        self._check_ids(batch.get("input_ids"))
        # transformers tells documents apart only without a cache and a padding mask.
        inputs = {"use_cache": False, **batch}
        if getattr(batch.get("attention_mask"), "ndim", 0) == 2 and holds_several_documents(batch):
            del inputs["attention_mask"]
        if "flash" not in str(self.config._attn_implementation) or not holds_several_documents(batch):  # noqa: SLF001
            return super().forward(inputs)
        outputs = super().forward(_as_one_row(inputs))
        outputs["logits"] = outputs["logits"].reshape(*batch["input_ids"].shape, -1)
        return outputs

    def _check_ids(self, ids: torch.Tensor | None) -> None:
        """Refuses an id that has no embedding, which on a GPU would end the run with no word of the cause."""
        size = getattr(self.bare.get_input_embeddings(), "num_embeddings", None)
        if ids is not None and size is not None and ids.numel() and (most := int(ids.max())) >= size:
            raise DataError(
                f"The batch has the id {most}, but the model has embeddings for only {size} tokens. Tokenise the data "
                "with the model's tokenizer, or give the model a larger vocabulary."
            )

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        if not self.use_logits or "labels" not in batch or "mode" in batch:
            return super().eval_forward(batch, outputs)
        # Composer takes the labels out of the batch and shifts them in place, and they may be a view of the ids.
        return super().eval_forward({**batch, "labels": batch["labels"].clone()}, outputs).float()

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        if self.shift_labels or (self.config.is_encoder_decoder and self.bare.can_generate()):
            generated = continuations(self, batch, max_new_tokens)
            if self.tokenizer is None:
                return {"token_ids": generated}
            answers = {"prediction": generated} | ({"reference": references(self, batch)} if "labels" in batch else {})
            decode = partial(self.tokenizer.decode, skip_special_tokens=True)
            texts = {name: [decode(ids.tolist()) for ids in rows] for name, rows in answers.items()}
            return texts | {"token_ids": generated}
        outputs = Wrapped.forward(self, {name: value for name, value in batch.items() if name != "labels"})
        logits: torch.Tensor = outputs["logits" if "logits" in outputs else "prediction_logits"]
        return tokens_of(logits, batch.get("attention_mask")) if logits.ndim == 3 else classes_of(logits)

    def get_metadata(self) -> dict[str, Any]:
        """Returns Composer's metadata, with everything else that `from_pretrained` reads."""
        self._saved_tokenizer = self._tokenizer_files() if self._saved_tokenizer is None else self._saved_tokenizer
        metadata = {**self._metadata_with(None), "tokenizer": self._saved_tokenizer}
        metadata["model"]["config"]["content"]["architectures"] = [type(self.bare).__name__.removeprefix("FSDP")]
        if self.processing is not None:
            metadata["model"]["processing"] = json.loads(json.dumps(self.processing))
        if self.bare.can_generate():
            metadata["model"]["generation_config"] = json.loads(self.bare.generation_config.to_json_string())
        return metadata

    def _tokenizer_files(self) -> dict[str, Any]:
        if self.tokenizer is None:
            return {}
        # Several chat templates would otherwise go into a folder, which Composer refuses.
        saving = SimpleNamespace(save_pretrained=partial(self.tokenizer.save_pretrained, save_jinja_files=False))
        with suppress(ValueError):
            return self._metadata_with(saving)["tokenizer"]
        warn("Checkpoints cannot hold this tokenizer's kind of files. Copy it after an export.")
        return {}

    def _metadata_with(self, tokenizer: Any) -> dict[str, Any]:
        with patch.object(self, "tokenizer", tokenizer):
            return super().get_metadata()
