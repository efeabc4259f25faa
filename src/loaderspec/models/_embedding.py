"""A sentence encoder that learns from pairs, with the batch's other texts as negatives."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch.nn import functional
from torchmetrics import MeanMetric

from loaderspec._errors import DataError, import_extra
from loaderspec.models._predicting import Predictions
from loaderspec.models._wrapping import Wrapped

Pooling = Literal["mean", "cls", "last"]

_SIDES = ("anchor", "positive", "negative")
# sentence-transformers' names for these poolings, and the folder in which it keeps its choice.
_POOLING_KEYS = {"mean": "pooling_mode_mean_tokens", "cls": "pooling_mode_cls_token", "last": "pooling_mode_lasttoken"}
_POOLING_FOLDER = "1_Pooling"


class ContrastiveLoss(MeanMetric):
    """The cross-entropy of choosing each anchor's own positive among all the candidates."""

    @staticmethod
    def of(scores: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device), reduction="none")


class RetrievalAccuracy(MeanMetric):
    """The share of anchors to which no other text of their global batch is as close as their own positive."""

    @staticmethod
    def of(scores: torch.Tensor) -> torch.Tensor:
        return ((scores >= scores.diagonal()[:, None]).sum(dim=1) == 1).float()


class Embedder(Wrapped):
    loss_scope = "batch"

    def __init__(self, model: Any, tokenizer: Any, pooling: Pooling, scale: float) -> None:
        super().__init__(model, tokenizer, eval_metrics=[ContrastiveLoss(), RetrievalAccuracy()])
        self.pooling, self.scale = pooling, scale

    def forward(self, batch: Any) -> dict[str, torch.Tensor]:
        """Returns each side's embeddings, and for each candidate a hash by which copies of a text are recognised."""
        if not isinstance(batch, Mapping) or "anchor_input_ids" not in batch:
            raise DataError("hf_embedding trains on texts that belong together. Give it the pairs dataset.")
        sides = {side: _fields_of(batch, side) for side in _SIDES if f"{side}_input_ids" in batch}
        outputs = {side: self._embed(inputs) for side, inputs in sides.items()}
        return outputs | {f"{side}_text": _text_numbers(inputs) for side, inputs in sides.items() if side != "anchor"}

    def _embed(self, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        self._check_ids(inputs["input_ids"])
        taken = {name: value for name, value in inputs.items() if name in self.model_forward_args}
        hidden, mask = self.model(**taken).last_hidden_state.float(), inputs["attention_mask"]
        if self.pooling != "mean":
            place = mask.cumsum(dim=1)
            mask = mask * (place == (1 if self.pooling == "cls" else place[:, -1:]))
        return functional.normalize((hidden * mask[..., None]).sum(dim=1))

    def _scores(self, outputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Scores each anchor against each candidate. Another copy of an anchor's own positive is not a negative."""
        sides = [side for side in _SIDES[1:] if side in outputs]
        texts = torch.cat([outputs[f"{side}_text"] for side in sides])
        is_a_copy = (outputs["positive_text"][:, None] == texts).fill_diagonal_(False)
        with torch.autocast(texts.device.type, enabled=False):
            scores = self.scale * outputs["anchor"] @ torch.cat([outputs[side] for side in sides]).T
        return scores.masked_fill(is_a_copy, -torch.inf)

    def loss(self, outputs: Any, batch: Any) -> torch.Tensor:
        return self.row_losses(outputs, batch).mean()

    def row_losses(self, outputs: Any, batch: Any) -> torch.Tensor:
        return ContrastiveLoss.of(self._scores(outputs))

    def eval_forward(self, batch: Any, outputs: Any = None) -> torch.Tensor:
        return self._scores(self(batch) if outputs is None else outputs)

    def update_metric(self, batch: Any, outputs: Any, metric: Any) -> dict[str, Any]:
        metric.update(metric.of(outputs))
        return {}

    def predict_rows(self, batch: Any, max_new_tokens: int) -> Predictions:
        if "anchor_input_ids" not in batch:
            return {"embedding": self._embed({name: value for name, value in batch.items() if name != "labels"})}
        return {f"{side}_embedding": item for side, item in Embedder.forward(self, batch).items() if side in _SIDES}

    def get_metadata(self) -> dict[str, Any]:
        """Adds the files from which sentence-transformers builds the same encoder."""
        stages = {"": "Transformer", _POOLING_FOLDER: "Pooling", "2_Normalize": "Normalize"}
        modules = [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(stages.items())
        ]
        pooling = {key: name == self.pooling for name, key in _POOLING_KEYS.items()}
        metadata = super().get_metadata()
        metadata["model"]["json_files"] = {
            "modules.json": modules,
            f"{_POOLING_FOLDER}/config.json": {"word_embedding_dimension": self.config.hidden_size, **pooling},
        }
        return metadata


def _fields_of(batch: Mapping[str, torch.Tensor], side: str) -> dict[str, torch.Tensor]:
    return {name.removeprefix(f"{side}_"): value for name, value in batch.items() if name.startswith(f"{side}_")}


def _text_numbers(inputs: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Returns a 64-bit hash of each row's tokens, whatever its padding."""
    mask = inputs["attention_mask"]
    mixed = (inputs["input_ids"] + (mask.cumsum(dim=1) << 32)) * 0x2545F4914F6CDD1D
    return ((mixed ^ (mixed >> 29)) * 0x1B03738712FAD5C9 * mask).sum(dim=1)


def stored_pooling(name: str, revision: str | None) -> Pooling:
    """Returns the pooling that a model of sentence-transformers was trained with, and "mean" for any other model."""
    modules = _stored_json(name, revision, "modules.json") or []
    stages = {str(module.get("type")).rpartition(".")[2]: module.get("path") for module in modules}
    settings = _stored_json(name, revision, f"{stages['Pooling']}/config.json") if "Pooling" in stages else None
    if settings is None:
        return "mean"
    named = {key: kind for kind, key in _POOLING_KEYS.items()} | {"mean": "mean", "cls": "cls", "lasttoken": "last"}
    modes = [value if isinstance(value, str) else key for key, value in settings.items() if "mode" in key and value]
    if len(modes) != 1 or modes[0] not in named or stages.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise DataError(
            f"{name} makes its embeddings with {', '.join(stages)} ({', '.join(map(str, modes))}), which hf_embedding "
            "cannot rebuild. To train its transformer alone, set pooling."
        )
    return named[modes[0]]  # type: ignore[return-value]


def _stored_json(name: str, revision: str | None, file: str) -> Any:
    """Reads one of a model's JSON files. Returns None if it has no such file."""
    find = import_extra("transformers", "text").utils.cached_file
    path = find(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return path and json.loads(Path(path).read_text(encoding="utf-8"))
