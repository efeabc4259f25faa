"""Going on from a Loader's state that release 0.1 saved. No other module knows that there was an earlier release.

A run that began in an order which new runs no longer get goes on in that order, and its later states name it.

A fingerprint has a fact for each treatment that its data needs, such as decoding. An earlier state lacks those facts,
and that shows which corrections its run meets. Where only values change, the run goes on with the right ones. Where
rows change, or the ids that a model has learned, it is refused with the options that restore them.
"""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from loaderspec._errors import DataError
from loaderspec.specs._contract import (
    OPTIONS,
    BuiltIn,
    Change,
    DataloaderSpec,
    Dataset,
    Mixture,
    OwnDataset,
    Reader,
    Selection,
    Stream,
    Traits,
    View,
    changes,
    datasets_within,
    fingerprint_of,
    origins_of,
    owns_generators,
    plan_of,
    reader_of,
    seed_host,
    with_each_source,
)
from loaderspec.specs._order import (
    BlockOrder,
    Blocks,
    InTurns,
    OrderName,
    OrderRequest,
    Plan,
    Rows,
    Span,
    draw,
    permuted_range,
    spread_turns,
)
from loaderspec.specs._runtime.source import Source
from loaderspec.specs._steering import mixture_facts

# The name of the change that a state's order has undergone.
ORDER = "the order"
# A key of SpecCallback's state.
PREDATES_LOSS_CHECK = "predates_loss_check"
# A key of the place that a dataset has in a mixture with a stream. Release 0.1 did not write it.
KEEPS_BLOCKS = "keeps_blocks"
# A lane with this many whole blocks is staggered.
_STAGGERED_FROM = 6


class Correction(NamedTuple):
    """Something that release 0.1 read otherwise.

    Attributes:
        news: What is done now.
        remedy: The options that read the data as before, if the run needs that.
        changes: The facts of a fingerprint that may change with it, without stopping the run.
    """

    news: str
    remedy: str | None = None
    changes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.news}{f' (to read it as before, {self.remedy})' if self.remedy else ''}"


_LOOSELY = "with strict_resume=False"
_BY_FACT = {
    "decoded": Correction("arrays are decoded by their scale, fill values and units"),
    "fields": Correction("the labels and masks that are stored beside tokens are honoured"),
    "fill_ids": Correction("the ids that a corpus calls padding carry no loss"),
    "fourth_band": Correction("a picture's fourth band is not taken for alpha"),
    "loss mask": Correction("a stored loss mask is honoured"),
    "masks": Correction("masks keep their values, and get the crop of their photograph"),
    "mean_units": Correction("a mean and std for pixels up to 255 are applied as such"),
    "pad token": Correction("a pad token that also ends a text carries loss there"),
    "start": Correction("inputs begin with the tokenizer's start token"),
    "start token": Correction("a start token belongs to the document that follows it"),
    "times counted in": Correction("times are counted in one unit, however they are stored", changes=("statistics",)),
    "unicode": Correction("a word is the same in either Unicode form"),
    "classes from 0": Correction(
        "labels that are text are numbered from 0", f"name their column in a Categorify, {_LOOSELY}"
    ),
    "classes numbered by name": Correction("label_names matches classes by name", f"leave it out, {_LOOSELY}"),
    "other_suffixes": Correction("pictures of every format are read", "list the new ones in exclude"),
    "rows without a label": Correction("rows without a label are left out", "set labelled=False"),
    "subset_by_class": Correction(
        "data_subset takes its share of each class", f"use filtered.spec with a range in its place, {_LOOSELY}"
    ),
    "windows": Correction("a long row of MDS gives several windows", "set truncate=True"),
}
_ALL_PARTS = "give the split learn_from, with all of its parts"
_NUMBERED = {"categories", "vocabularies"}


def earlier_plan_of(state: Mapping[str, Any], source: Source) -> str | None:
    """The name of the plan that gives this state's order and draws, if today's does not."""
    spec = source.spec
    if not is_earlier(state) or isinstance(spec.dataset, IterableDataset):
        return state.get("earlier_plan")
    reader, request = reader_of(spec.dataset, spec.collate_fn), source.settings.order_request(spec)
    if _is_of_kind(state, source.name) and _with_earlier_draws(reader) is reader:
        return None
    for name, plan in _EARLIER_PLANS.items():
        with suppress(DataError):
            if _is_of_kind(state, plan(reader.dataset).order(request).name):
                return name
    # The sources have changed, and those that the run had must go on in their blocks' order.
    return "0.1" if re.search(r"blocks in \d+ (spread )?lanes|a window of \d+,", state["order"]) else None


def with_course(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds what steering needs to a state that lacks it, from its fingerprint and the name of its order."""
    if "batch_size" in state:
        return state
    order, path = state["order"], mixture_facts(state["fingerprint"])
    found: dict[str, Any] = {}
    if batch_size := re.search(r"a batch size of (\d+)$|and (\d+) rows a batch", order):
        found["batch_size"] = int(batch_size[1] or batch_size[2])
    if "stream with a buffer" not in order:
        epoch_rows, facts = re.search(r"(\d+) rows an epoch", order), state["fingerprint"]
        resized = facts.get(OPTIONS, {}).get("num_samples") or facts.get("num_samples")
        found["epoch_rows"] = int(epoch_rows[1]) if epoch_rows else resized or facts.get("rows", 0)
    if path and ("mixture of" in order or "epoch_rows" not in found):
        stages, orders = path[-1]["weights"], _orders_of_sources(order)
        tracks = [{"name": str(place), "place": place} for place in range(len(stages[0][1]))]
        for track, own in zip(tracks, orders if len(orders) == len(tracks) else ()):
            track["order"] = own
        # Had drop_last been off, no epoch would have been cut otherwise for it.
        cutting = {"first_end": found.get("epoch_rows"), "drop_last": True}
        found["course"] = {"tracks": tracks, "stages": stages, "start": [0, 0, 0], "history": [], **cutting}
    return {**state, **found}


def _orders_of_sources(order: str) -> list[str]:
    """Splits the list in the name of a mixture's order. That of a mixture within is left unknown."""
    listed = re.fullmatch(r"[^(]*\(([^()]*)\)[^()]*", order)
    return re.split(r", (?!\d+ rows an epoch)", listed[1]) if listed else []


def _is_of_kind(state: Mapping[str, Any], order: OrderName) -> bool:
    return state["order"] == str(order) or state["order"].startswith(f"{order.kind} at ")


def is_earlier(state: Mapping[str, Any]) -> bool:
    """Whether release 0.1 saved this state."""
    return "reading_version" not in state


def predates_loss_check(callbacks_state: Mapping[str, Any]) -> bool:
    """Whether the run began under release 0.1. It goes on even if its loss is no mean, and its checkpoints say so."""
    saved = callbacks_state.get("train")
    return PREDATES_LOSS_CHECK in callbacks_state or (saved is not None and is_earlier(saved))


def order_kind_of(state: Mapping[str, Any], current: OrderName) -> str:
    """The kind of a state's order. The first states had none, but an order's name starts with it."""
    return str(state.get("order_kind", current.kind if state["order"].startswith(current.kind) else state["order"]))


def corrections_for(state: Mapping[str, Any], source: Source, found: list[Change]) -> list[Correction]:
    """The corrections that apply to a state of release 0.1, given the changes `found` since it was saved."""
    datasets, changed = datasets_within(source.spec.dataset), {change.name for change in found}
    corrections = [*_of_order(state, source, datasets, changed)]
    for dataset in datasets:
        if isinstance(dataset, BuiltIn):
            corrections += _of_dataset(dataset, changed)
    if owns_generators(source.spec):
        corrections.append(Correction("the generators that a dataset or a function owns are seeded by row"))
    return list(dict.fromkeys(corrections))


def _of_order(state: Mapping[str, Any], source: Source, datasets: list[Any], changed: set[str]) -> Iterator[Correction]:
    if "order_kind" not in state and any(map(_was_reordered, datasets)):
        news = "a nested spec's weights, num_samples and set_epoch apply, so this epoch may lose or repeat rows"
        yield Correction(news, changes=(ORDER,))
    if source.settings.earlier_plan is not None:
        then, now = (reading_by(plan, source.spec)[1] for plan in (source.settings.earlier_plan, None))
        if (then.max_tokens, then.bucket, then.sees_each_once) != (now.max_tokens, now.bucket, now.sees_each_once):
            kept = "torch's wrappers keep their sources' weights and bucketing, and mixtures their max_tokens"
            yield Correction(f"{kept}, though not in a run that began without")
    if ORDER in changed and "mixture" in state["order"] and not source.spec.drop_last:
        yield Correction("bucketed and the one-epoch recipes keep a short last batch", "set drop_last=True")
    if ORDER in changed and source.name.detail.endswith("stage by stage"):
        yield Correction("batches by tokens keep to a mixture's stages")


def _of_dataset(dataset: BuiltIn, changed: set[str]) -> Iterator[Correction]:
    facts = fingerprint_of(dataset)
    options = facts.get(OPTIONS, {})
    for name in filter(_BY_FACT.get, facts):
        correction = _BY_FACT[name]
        yield correction if correction.remedy else correction._replace(changes=(name, *correction.changes))
    if getattr(dataset, "lesson", None) is not None:
        if changed & _NUMBERED & facts.keys():
            yield Correction("categories and vocabularies are learned from the training part alone", _ALL_PARTS)
        if "statistics" in changed & facts.keys():
            yield Correction("statistics are learned from the training part alone", changes=("statistics",))
    if "template_options" in options:
        yield Correction(
            "chats keep all of a row, and teach each answer after the model's own prompt, which may change labels"
        )
    are_all_jpeg = set(options.get("formats", ["any"])) <= {"jpg", "jpeg", "jfif"}
    if "alpha" in options and options.get("crop_size") and not are_all_jpeg:
        yield Correction("any transparent picture is laid on white, and any of 16 bits keeps its upper 8")
    if "content" in changed and _files_as_text(dataset):
        yield Correction("HDF5 files are in the order of their numbers", "list them in path, sorted as text")
    yield from _suspected(facts, options, changed)


def _suspected(facts: Mapping[str, Any], options: Mapping[str, Any], changed: set[str]) -> Iterator[Correction]:
    """The corrections that leave no fact of their own, but would explain what has changed."""
    if "content" in changed:
        if "content" in facts and "other_suffixes" not in facts:
            yield Correction("a folder or a glob gives all of its data files, and no notes", "list the files in path")
        return
    if "rows" in changed and "separator" in options and not facts.keys() & {"rows without a label", "windows"}:
        yield Correction("rows of totals are no data", "set totals='keep' in tabular.spec")
        yield Correction("nor is a header above numbered columns", "set header=False")
    if "rows" in changed and "separator" in options:
        yield Correction("a header's quoted cell may span lines, and a NUL leaves a file quoted")
    if changed & _NUMBERED & facts.keys():
        yield Correction("a category or a word is one in any spelling", "give the spec those that the run learned")
    if "labels" in changed & facts.keys():
        yield Correction("held-out pictures get the training folder's class numbers", "list theirs in label_names")
    if "augment" in changed and "crop_padding" in options:
        yield Correction("stored pictures are resized before a centre crop", "set resize_size=0")


# The orders of release 0.1.


class _SpreadLanes(BlockOrder):
    """The order of all blocks but those that are decoded together. A batch is arranged lane by lane."""

    may_pair = False

    @property
    def name(self) -> OrderName:
        return OrderName(f"{len(self.bounds) - 1} blocks in {self.lanes} spread lanes")

    @property
    def window_name(self) -> str:
        return f"a window of {self.window}"

    def take_turns(self, is_paired: bool) -> tuple[np.ndarray, InTurns]:
        turns = self._turns()
        return turns, InTurns((turns + 0.5) / self.lanes, np.ones_like(turns))

    def _turns(self) -> np.ndarray:
        return spread_turns(self.lanes)

    def visits(self, epoch: int, lane: int, blocks: list[Span]) -> list[Span]:
        return [blocks[at] for at in permuted_range(len(blocks), self.key("blocks", epoch, lane)).tolist()]


class _StaggeredLanes(_SpreadLanes):
    """The order of row groups and chunks. Each lane leaves a different part of its first block for last."""

    def __init__(self, blocks: Blocks, request: OrderRequest) -> None:
        super().__init__(blocks, request)
        # A mixture did not arrange its batches by these lanes.
        self.seating = None

    @property
    def name(self) -> OrderName:
        return OrderName(f"{len(self.bounds) - 1} blocks in {self.lanes} lanes")

    def _turns(self) -> np.ndarray:
        return np.arange(self.lanes)

    def visits(self, epoch: int, lane: int, blocks: list[Span]) -> list[Span]:
        if len(blocks) < _STAGGERED_FROM:
            return super().visits(epoch, lane, blocks)
        (start, stop), *others = super().visits(epoch, lane, blocks)
        middle = start + (stop - start) * lane // self.lanes
        return [(a, b) for a, b in [(start, middle), *others, (middle, stop)] if a < b]


class _Planned(Dataset):
    """Stands in for a view's source, with another plan."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def traits(self) -> Traits:
        return Traits(plan=lambda: self._plan)


def _earlier_plan(dataset: Any, buckets_row_groups: bool) -> Plan:
    if not isinstance(dataset, View):
        plan = plan_of(dataset)
        if (blocks := plan.blocks or plan.unused_blocks) is None:
            return plan
        window = blocks.window // 2 if blocks.unit == "shard" and blocks.is_default else blocks.window
        order = _StaggeredLanes if blocks.unit == "group" else _SpreadLanes
        return replace(plan, blocks=blocks._replace(window=window, order=order))
    if hasattr(dataset, "wrapper"):
        # torch's Subset and ConcatDataset were shuffled plainly.
        return Plan(len(dataset))
    plans = [_earlier_plan(source.dataset, buckets_row_groups) for source in dataset.sources]
    view = copy.copy(dataset)
    view.sources = [Reader(_Planned(plan), None) for plan in plans]
    plan = view.plan()
    if plan.blocks and any(part.blocks and part.blocks.order is _SpreadLanes for part in plans):
        plan = replace(plan, blocks=plan.blocks._replace(order=_SpreadLanes, unit="run"))
    elif _is_bucketed(dataset) and not buckets_row_groups:
        plan = replace(plan, blocks=None)
    return replace(plan, max_tokens=None) if _is_mixture(dataset) else plan


def _is_bucketed(dataset: Any) -> bool:
    return isinstance(dataset, View) and "pad_values" in dataset.options


def _is_mixture(dataset: Any) -> bool:
    return isinstance(dataset, Mixture)


# By the name that a run's later states give it. `bucketed` kept to row groups only under order="blocks".
_EARLIER_PLANS = {
    "0.1": partial(_earlier_plan, buckets_row_groups=False),
    "0.1, bucketed by row groups": partial(_earlier_plan, buckets_row_groups=True),
}


def reading_by(earlier_plan: str | None, spec: DataloaderSpec) -> tuple[Reader, Plan]:
    """A spec's reader and plan: today's, or those that a state's `earlier_plan` names."""
    reader = reader_of(spec.dataset, spec.collate_fn)
    if earlier_plan is None:
        return reader, plan_of(reader.dataset)
    return _with_earlier_draws(reader), _EARLIER_PLANS[earlier_plan](reader.dataset)


class _Rekeyed(Selection):
    """Gives its source the keys that `dataset[index]` draws for itself, once torch is seeded by each row's key."""

    def _by_source(self, rows: Rows) -> list[tuple[Reader, np.ndarray | slice, Rows]]:
        generator = torch.Generator()
        drawn = [int(torch.randint(2**62, (), generator=generator.manual_seed(key))) for key in rows.keys.tolist()]
        return super()._by_source(Rows(rows.indices, draw(np.array(drawn, np.uint64), 0), rows.in_order))


class _CollatedWithin(Selection):
    """Runs its source's `collate_fn` within a read, with the generators as the rows have left them."""

    reads_batches = True

    def read(self, rows: Rows) -> Any:
        seed_host(int(rows.keys[0]), self.collate_fn)
        return self.sources[0].collator(list(self.samples(rows)), len(rows))


def _with_earlier_draws(reader: Reader) -> Reader:
    """A reader that seeds rows beneath `bucketed` and torch's wrappers, and a mixture's `collate_fn`, as 0.1 did."""
    if not isinstance(view := reader.dataset, View):
        return reader
    sources = list(map(_with_earlier_draws, view.sources))
    for at, source in enumerate(sources if _indexed_its_sources(view) else ()):
        inner = view.sources[at].dataset
        if inner.is_random and not (isinstance(inner, OwnDataset) or _indexed_its_sources(inner)):
            sources[at] = Reader(_Rekeyed([source]), source.collate_fn)
    if sources != view.sources:
        view = copy.copy(view)
        view.sources = sources
    if _is_mixture(view) and not view.reads_batches and view.collate_fn is not None:
        view = _CollatedWithin([Reader(view, None)])
    return reader if view is reader.dataset else Reader(view, reader.collate_fn)


def _indexed_its_sources(dataset: Dataset) -> bool:
    return hasattr(dataset, "wrapper") or _is_bucketed(dataset)


def plan_beside_a_stream(dataset: Dataset, place: dict[str, Any]) -> Plan:
    """The plan of a dataset in a mixture with a stream. Release 0.1 shuffled a bare one fully there."""
    if KEEPS_BLOCKS in place:
        return plan_of(dataset)
    return _EARLIER_PLANS["0.1"](dataset) if isinstance(dataset, View) else Plan(len(dataset))


def _was_reordered(dataset: Any) -> bool:
    """Whether the very first states ignored the weights or the epochs of one of this dataset's sources."""
    if isinstance(dataset, Stream):
        sources = getattr(dataset, "datasets", ())
        return any(hasattr(getattr(item, "source", item), "set_epoch") or _is_drawn(item) for item in sources)
    if _is_bucketed(dataset):
        return not plan_of(dataset).sees_each_once
    return _is_mixture(dataset) and any(_is_drawn(source.dataset) for source in dataset.sources)


def _is_drawn(dataset: Any) -> bool:
    return isinstance(dataset, Dataset) and plan_of(dataset).draws is not None


def with_files_as_saved(spec: DataloaderSpec, saved: Mapping[str, Any]) -> DataloaderSpec:
    """`spec`, with its HDF5 files sorted as text if only that gives the `saved` fingerprint. Release 0.1 did so.

    It leaves alone a spec of only some of their rows, which would then overlap a held-out spec of the others.
    """

    def sorted_as_text(dataset: Dataset) -> Dataset:
        files = _files_as_text(dataset)
        return dataset.remake(path=list(map(str, files))).dataset if files and dataset.remake else dataset

    if not any(map(_files_as_text, datasets_within(spec.dataset))):
        return spec
    origins = [origin for origin in origins_of(spec.dataset) if _files_as_text(origin.dataset)]
    if any(origin.indices is not None or origin.dataset.source_records() is None for origin in origins):
        return spec
    earlier = with_each_source(spec.dataset, sorted_as_text)
    return spec if any(changes(saved, fingerprint_of(earlier), 0)) else spec._replace(dataset=earlier)


def _files_as_text(dataset: Any) -> Any:
    return isinstance(dataset, Dataset) and getattr(dataset.stored_in, "files_as_text", None)
