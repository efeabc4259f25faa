"""Whole examples, several to a row, so that next to nothing of a batch is padding."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError, check_count
from loaderspec._operations import source_of, spec_over
from loaderspec.datasets._store import Store
from loaderspec.specs import DataloaderSpec, split_batch
from loaderspec.specs._batch import (
    IGNORED,
    TOKEN_FIELD_ROLES,
    Documents,
    PackedRows,
    PaddedFields,
    Sample,
    count_packed_tokens,
    count_shifted_labels,
    document_of,
    documents_of,
    is_tokenizers_extra,
    ragged_places,
)
from loaderspec.specs._contract import (
    Dataset,
    Deferred,
    Reader,
    Traits,
    View,
    borrowed_generators,
    compared_on_resume,
    digest,
    name_row,
    plan_of,
)
from loaderspec.specs._order import (
    PACKING_VERSION,
    Mixed,
    Plan,
    Rows,
    RowWeights,
    draw,
    part_of,
    plan_packs,
    with_weights,
)

__all__ = ["spec"]

_MOST_WEIGHTS = 256
_WIDEST = 1 << 24
_TOKENS_READ_TOGETHER = 1 << 20
_EXAMPLES_JUDGED = 4
_PLAIN_FIELDS = {"input_ids", "labels", "attention_mask", "position_ids"}


@compared_on_resume()
def spec(
    spec: DataloaderSpec, *, max_seq_len: int, shuffle: bool | None = None, drop_last: bool | None = None
) -> DataloaderSpec:
    """Batches of `input_ids`, `labels` and `position_ids`, whose rows each hold as many whole examples as fit.

    Positions restart at each example, whose first label is -100. Which examples share a row is planned once, from
    their lengths, so a batch size counts packed rows.

    Args:
        spec: Examples with `input_ids` and known lengths: from `chat`, `huggingface`, or `bucketed` around your own.
            Their `labels`, `attention_mask` and loss masks, such as `loss_mask` or `completion_mask`, are honoured.
        max_seq_len: The length of every row. A longer example is refused.
    """
    source, width = source_of(spec), check_count("max_seq_len", max_seq_len)
    if width > _WIDEST:
        raise DataError(f"max_seq_len is {width}, and rows of over {_WIDEST} tokens are not packed. Lower it.")
    if source.dataset.traits.is_packed:
        raise DataError("The source's rows are already packed. Pack only once, around all the other operations.")
    view = _Packed(source, width)
    with borrowed_generators():
        samples = _checked_examples(source)
    names = {name for sample in samples if isinstance(sample, Mapping) for name in sample}
    view.roles = {name: role for name, role in TOKEN_FIELD_ROLES.items() if name in names - _PLAIN_FIELDS}
    return spec_over(view, [spec], shuffle, drop_last)._replace(split_fn=split_batch)


def _checked_examples(source: Reader) -> list[Sample]:
    """Checks that the first example, and a few from all along, can be packed. Returns those that could be read."""
    first, *others = np.unique(np.linspace(0, len(source.dataset) - 1, _EXAMPLES_JUDGED).astype(np.int64))[:, None]
    samples = list(source.dataset.samples(row := Rows.keyed_by_index(first)))
    for index in others:
        with suppress(Exception):
            samples += source.dataset.samples(Rows.keyed_by_index(index))
    documents = list(map(document_of, samples))
    if any(((labels != ids) & (labels != IGNORED)).any() for ids, labels in documents):
        raise DataError(
            "Packing is for causal models, whose labels are the input_ids themselves or -100, and an example has "
            "others. If they are already shifted, leave that to the model."
        )
    _refuse_unknown_token_fields([sample for sample in samples if isinstance(sample, Mapping)])
    labels = documents[0][1]
    if not source.batched and not np.array_equal(_collated_labels(source, row, labels)[1:-1], labels[1:-1]):
        raise DataError("The source's collate_fn sets the labels, but packing replaces it. Set them in mapped.spec.")
    return samples


def _refuse_unknown_token_fields(samples: list[Mapping[str, Any]]) -> None:
    """Fields of a whole example, such as its id or its text, have no place in a packed row, and are left out."""
    for name in {name for sample in samples for name in sample} - {"input_ids", *TOKEN_FIELD_ROLES}:
        try:
            found = [(np.asarray(sample[name]), len(sample["input_ids"])) for sample in samples if name in sample]
        except (ValueError, TypeError):
            continue
        is_per_token = all(values.shape == (count,) and values.dtype.kind in "biuf" for values, count in found)
        if is_per_token and not all(is_tokenizers_extra(name, values) for values, _ in found):
            raise DataError(
                f"The examples' {name!r} holds a number for each token, which packed rows would lose. If it says which "
                "tokens carry loss, rename it to loss_mask; or else remove it. mapped.spec can do either."
            )


def _collated_labels(source: Reader, row: Rows, default: np.ndarray) -> np.ndarray:
    """A row's labels once collated, along whichever axis: torch makes a list of ids one tensor for each position."""
    with suppress(Exception):
        return documents_of(source.read(row)).labels.values[: len(default)]
    return default


def _lengths_within(width: int, source: Dataset, plan: Plan) -> np.ndarray:
    if plan.lengths is None:
        raise DataError(
            "Packing needs each example's length, which this source does not give. Give your dataset a `lengths` "
            "attribute, or wrap it in bucketed.spec(..., lengths=...). For a corpus, use tokens.spec's document_mask."
        )
    lengths = plan.lengths().lengths
    if len(too_long := np.flatnonzero(lengths > width)):
        raise DataError(
            f"{name_row(source, int(too_long[0]))} has {lengths[too_long[0]]} tokens, and packing cuts nothing. Raise "
            f"max_seq_len from {width} to {lengths.max()}, or truncate or filter the {len(too_long)} longer examples."
        )
    return lengths


def _groups(plan: Plan) -> np.ndarray:
    """Each example's group. Those that are drawn equally often and fetched together may share a row."""
    groups = np.zeros(plan.size, np.int64)
    if plan.draws is not None:
        if isinstance(plan.draws, Mixed) and plan.draws.has_stages:
            raise DataError("A mixture's stages count examples, not packed rows. Pack each source, and mix those.")
        chances, groups = np.unique(plan.chances().astype(np.float32), return_inverse=True)
        if len(chances) > _MOST_WEIGHTS:
            raise DataError(
                f"Only examples of one weight can share a row, and there are {len(chances)} weights. Round them to at "
                f"most {_MOST_WEIGHTS}."
            )
    if plan.blocks is not None:
        groups += _MOST_WEIGHTS * part_of(plan.blocks.bounds, np.arange(plan.size))
    return groups


class _Packed(View):
    # What the examples' fields are, for those beyond the plain ones.
    roles: Mapping[str, str] = {}
    # Every packed row has the same width.
    padding, collate_fn = PaddedFields(), None

    def __init__(self, source: Reader, width: int) -> None:
        super().__init__([source])
        self.width, self.pad_id = width, source.dataset.traits.padding.pad_values.get("input_ids", 0)
        self.most_threads = 1
        self.rows_read_together = None if self.is_fetched else _TOKENS_READ_TOGETHER // width
        plan = plan_of(source.dataset)
        self.lengths, groups = _lengths_within(width, source.dataset, plan), _groups(plan)
        self.key = digest([PACKING_VERSION, width, self.lengths.astype(np.int64), groups])
        self.store = Store([], ["packed", self.key], lambda *_: [{"examples": plan_packs(self.lengths, width, groups)}])

    def __len__(self) -> int:
        return len(self.store)

    @property
    def traits(self) -> Traits:
        traits = super().traits
        sizes = traits.model_options or dict
        return Traits(
            is_packed=True,
            count_tokens=count_packed_tokens,
            count_loss_tokens=count_shifted_labels,
            tokenizer=traits.tokenizer,
            learned=traits.learned,
            meanings=traits.meanings,
            model_options=lambda: {**sizes(), "max_seq_len": self.width},
            decode=traits.decode,
            plan=self.plan,
        )

    def plan(self) -> Plan:
        """A row is drawn as often as each of its examples would be."""
        examples, rows = super().plan(), self.store["examples"]
        firsts = rows.values[rows.offsets[:-1]]
        plan = Plan(len(self), blocks=examples.blocks and examples.blocks.among(firsts))
        if examples.sees_each_once:
            return plan
        chances = examples.chances()[firsts]
        plan = plan if examples.draws is None else with_weights(plan, RowWeights(chances))
        return replace(plan, epoch_rows=max(1, round(chances.sum() * examples.epoch_size)))

    def read(self, rows: Rows) -> dict[str, torch.Tensor]:
        return self.read_many([rows])[0]()

    def read_many(self, batches: Sequence[Rows]) -> list[Deferred]:
        examples = self.store["examples"].take(np.concatenate([rows.indices for rows in batches]))
        counts, row_keys = examples.lengths, np.concatenate([rows.keys for rows in batches])
        keys = draw(np.repeat(row_keys, counts), ragged_places(np.zeros_like(counts), counts)[0])
        source, chosen = self.sources[0].dataset, Rows(examples.values, keys)
        # A source's own batches may not know how to pad those fields.
        documents = Documents.of(map(document_of, source.samples(chosen))) if self.roles else source.documents(chosen)
        self._check_lengths(examples.values, documents.ids.lengths)
        packed = PackedRows(documents, counts, self.width, self.pad_id)
        return [Deferred(packed.batch, *bounds) for bounds in pairwise(accumulate(map(len, batches), initial=0))]

    def _check_lengths(self, examples: np.ndarray, found: np.ndarray) -> None:
        for at in np.flatnonzero(found > self.lengths[examples]).tolist():
            raise DataError(
                f"{name_row(self.sources[0].dataset, int(examples[at]))} of the source has {found[at]} tokens, but its "
                f"length was given as {self.lengths[examples[at]]}. Give the lengths that the examples have when they "
                "are packed"
            )

    def rows_beneath(self, indices: np.ndarray | None) -> np.ndarray | None:
        return None if indices is None else self.store["examples"].take(indices).values

    def source_records(self) -> None:
        if (records := self.sources[0].dataset.source_records()) is not None and records.max() + 1 < len(records):
            raise DataError(
                "Some conversations give several examples, which packing has put into different rows, so a split "
                "of those would train on what it holds out. Split first, and put packed.spec around each part."
            )

    def locate(self, index: int) -> str:
        source = self.sources[0].dataset
        places = (source.locate(example) or f"example {example}" for example in self.store["examples"][index].tolist())
        return "; ".join(dict.fromkeys(places))

    def fingerprint(self) -> dict[str, Any]:
        return {**super().fingerprint(), "packing": self.key, **({"fields": self.roles} if self.roles else {})}
