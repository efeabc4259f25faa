"""Going on from a state of release 0.1, which read some data wrongly.

A fingerprint has a fact for each treatment that its data needs, such as decoding. An earlier state lacks those facts,
and that shows which corrections its run meets. Where only values change, the run goes on with the right ones. Where
rows change, or the ids that a model has learned, it is refused with the options that restore them.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from loaderspec.specs._contract import OPTIONS, BuiltIn, Change, fingerprint_of, origins_of, owns_generators
from loaderspec.specs._order import Mixed, OrderName, Plan
from loaderspec.specs._runtime.source import Source

# The name of the change that a state's order has undergone.
ORDER = "the order"
# A key of SpecCallback's state.
PREDATES_LOSS_CHECK = "predates_loss_check"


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


# A run goes on in the order that it began in. Its later states name the entry that gives that order.
_EARLIER_PLANS: dict[str, Callable[[Plan], Plan]] = {
    "mixture without max_tokens": lambda plan: replace(plan, max_tokens=None) if isinstance(plan.draws, Mixed) else plan
}


def as_planned(plan: Plan, earlier_plan: str | None) -> Plan:
    return plan if earlier_plan is None else _EARLIER_PLANS[earlier_plan](plan)


def earlier_plan_of(state: Mapping[str, Any], current: OrderName) -> str | None:
    """The name of the plan that gives this state's order, if today's does not."""
    if is_earlier(state) and state["order"].startswith("mixture") and "by tokens of mixture" in current.kind:
        return "mixture without max_tokens"
    return state.get("earlier_plan")


def is_earlier(state: Mapping[str, Any]) -> bool:
    """Whether release 0.1 saved this state."""
    return "reading_version" not in state


def predates_loss_check(callbacks_state: Mapping[str, Any]) -> bool:
    """Whether the run began under release 0.1. It goes on even if its loss is no mean, and its checkpoints say so."""
    saved = callbacks_state.get("train")
    return PREDATES_LOSS_CHECK in callbacks_state or (saved is not None and is_earlier(saved))


def order_kind_of(state: Mapping[str, Any], current: OrderName) -> str:
    """The first states had no kind, but an order's name starts with it."""
    return str(state.get("order_kind", current.kind if state["order"].startswith(current.kind) else state["order"]))


def corrections_for(state: Mapping[str, Any], source: Source, found: list[Change]) -> list[Correction]:
    """The corrections that apply to a state of release 0.1, given the changes `found` since it was saved."""
    origins = origins_of(source.spec.dataset)
    datasets = {id(each): each for origin in origins for each in (*origin.wrappers, origin.dataset)}
    changed = {change.name for change in found}
    corrections = [*_of_order(state, source, changed)]
    for dataset in datasets.values():
        if isinstance(dataset, BuiltIn):
            corrections += _of_dataset(dataset, changed)
    if owns_generators(source.spec):
        corrections.append(Correction("the generators that a dataset or a function owns are seeded by row"))
    return list(dict.fromkeys(corrections))


def _of_order(state: Mapping[str, Any], source: Source, changed: set[str]) -> Iterator[Correction]:
    if "order_kind" not in state and source.traits.was_reordered:
        news = "a nested spec's weights, num_samples and set_epoch apply, so this epoch may lose or repeat rows"
        yield Correction(news, changes=(ORDER,))
    if source.settings.earlier_plan is not None:
        yield Correction("a mixture keeps to its sources' max_tokens, though not in a run that began without")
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
    if changed & _NUMBERED & facts.keys():
        yield Correction("a category or a word is one in any spelling", "give the spec those that the run learned")
    if "labels" in changed & facts.keys():
        yield Correction("held-out pictures get the training folder's class numbers", "list theirs in label_names")
    if "augment" in changed and "crop_padding" in options:
        yield Correction("stored pictures are resized before a centre crop", "set resize_size=0")
