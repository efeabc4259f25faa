"""Whisper, which learns to transcribe the clips of `audio`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from composer.models import ComposerModel
from torch.nn import functional

from loaderspec._errors import DataError, import_extra
from loaderspec.models._loading import Dtype, ModelSource
from loaderspec.models._predicting import Predictions, generated_after
from loaderspec.models._wrapping import Wrapped, language_metrics
from loaderspec.specs._batch import IGNORED

__all__ = ["hf_whisper"]

_RATE = 16_000
# Whisper's encoder has so many positions for each second.
_POSITIONS_A_SECOND = 50


def hf_whisper(
    pretrained_model_name_or_path: str,
    *,
    pretrained: bool = True,
    config_overrides: dict[str, Any] | None = None,
    dtype: Dtype = "float32",
    tokenizer: Any = None,
    peft_config: dict[str, Any] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    gradient_checkpointing: bool = False,
    use_train_metrics: bool = True,
    vocab_size: int | None = None,
    sample_rate: int = _RATE,
) -> ComposerModel:
    """Returns Whisper, which makes its own spectrograms of the samples. Its other options are those of `hf_causal_lm`.

    Args:
        sample_rate: The data's, which is checked against the model. A YAML fills it in.
    """
    if sample_rate != _RATE:
        raise DataError(f"Whisper hears {_RATE} samples a second, and the data has {sample_rate}. Set its sample_rate.")
    source = ModelSource(pretrained_model_name_or_path, revision, pretrained, config_overrides, attn_implementation)
    model, tokenizer = source.load("SpeechSeq2Seq", dtype, tokenizer, peft_config, gradient_checkpointing, vocab_size)
    if model.config.model_type != "whisper":
        raise DataError(f"{source.name} is a {model.config.model_type}, and not Whisper. Use a model of your own.")
    return _Whisper(model, tokenizer, **language_metrics(use_train_metrics))


class _Whisper(Wrapped):
    def __init__(self, model: Any, tokenizer: Any, **metrics: Any) -> None:
        super().__init__(model, tokenizer, **metrics)
        seconds = self.config.max_source_positions // _POSITIONS_A_SECOND
        transformers = import_extra("transformers", "text")
        self._extractor = transformers.WhisperFeatureExtractor(self.config.num_mel_bins, chunk_length=seconds)
        self.processing = json.loads(self._extractor.to_json_string())
        # The tokens that every transcript starts with, such as its language.
        self._prefix = [self.config.decoder_start_token_id]

    def describe_data(self, tokenizer: Any, label_names: Sequence[str] | None) -> None:
        """Adopts the training data's tokenizer, and has generation start and end as its transcripts do."""
        if self._has_seen_data or tokenizer is None:
            return
        super().describe_data(tokenizer, None)
        self.tokenizer, self._saved_tokenizer, settings = tokenizer, None, self.bare.generation_config
        # A tokenizer that is not Whisper's has no such tokens.
        self._prefix = list(getattr(tokenizer, "prefix_tokens", [tokenizer.eos_token_id]))
        self.config.decoder_start_token_id = settings.decoder_start_token_id = self._prefix[0]
        settings.eos_token_id = tokenizer.eos_token_id
        settings.forced_decoder_ids = self.config.forced_decoder_ids = list(map(list, enumerate(self._prefix)))[1:]

    def _spectrograms(self, batch: Any) -> torch.Tensor:
        if not isinstance(batch, Mapping) or "audio" not in batch:
            raise DataError("Whisper takes batches with `audio`, as the dataset of that name gives.")
        audio = batch["audio"].float().cpu().numpy()
        if audio[:, self._extractor.n_samples :].any():
            raise DataError(
                f"A clip lasts {int(batch['lengths'].max()) / _RATE:.1f} s, and Whisper would hear only the first "
                f"{self._extractor.chunk_length}. Cut it with start_col and end_col, or leave it out with filtered."
            )
        device = batch["audio"].device
        with torch.autocast(device.type, enabled=False):
            made = self._extractor(audio, sampling_rate=_RATE, return_tensors="pt", device=str(device))
        return made["input_features"].to(device, self.bare.dtype)

    def forward(self, batch: Any) -> Any:
        features = self._spectrograms(batch)
        if (labels := batch.get("labels")) is None or labels.ndim != 2:
            raise DataError("Whisper learns from the tokens of transcripts. Give the dataset text_col and tokenizer.")
        if (excess := labels[:, self.config.max_target_positions :] != IGNORED).any():
            raise DataError(
                f"A transcript has {int(excess.sum(dim=1).max())} tokens more than the "
                f"{self.config.max_target_positions} that Whisper can write. Cut its clip in two."
            )
        self._check_ids(labels)
        given = functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=self._prefix[0])
        return self.model(input_features=features, decoder_input_ids=given, labels=labels, use_cache=False)

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        self.labels = batch.get("labels")
        return (self(batch) if outputs is None else outputs)["logits"].float()

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        features = self._spectrograms(batch)
        prefix = torch.tensor([self._prefix], device=features.device).expand(len(features), -1)
        most = min(max_new_tokens, self.config.max_target_positions - len(self._prefix))
        heard = torch.ones_like(features[:, 0], dtype=torch.long)
        rows = generated_after(self, prefix, most, input_features=features, attention_mask=heard)
        texts = [
            self.tokenizer.decode(ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in rows
        ]
        return {"prediction": texts, "token_ids": rows}
