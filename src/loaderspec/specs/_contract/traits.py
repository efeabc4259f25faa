"""What a dataset declares beyond its rows. It is declared once, so that a wrapper cannot lose any of it."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from loaderspec._errors import DataError
from loaderspec.specs._batch import Batch, Field, Group, PaddedFields, Sample, is_dense, named_fields
from loaderspec.specs._order import Lengths, Plan

Counter = Callable[[Batch], int]

# The traits that a user's dataset gives as methods of the same name.
_USERS_TRAITS = ("count_rows", "count_tokens", "count_loss_tokens", "model_options")
# The traits that look into a batch or a sample, and so fail if its fields are changed.
FIELD_READERS = ("count_rows", "count_tokens", "count_loss_tokens", "batch_schema", "decode")
# By this name, `values_of` gives the answers that rows of prompts were stored with.
REFERENCE = "reference answer"
# The name under which `values_of` may tell apart maps of different places, so that no window joins them.
REGION = "region of the map"


class UncountedError(DataError):
    """Raised by `count_loss_tokens` where rows differ in what the loss averages over, and nothing says by how much."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a dataset declares beyond its rows. What takes time to find is a function, so that asking costs nothing.

    Attributes:
        count_rows: Gives a batch's number of rows, if those are not along its first axis.
        count_tokens: Gives a batch's number of tokens, without padding.
        count_loss_tokens: Gives the number of things in a batch that the loss averages over. By default it is the rows.
        padding: The fields that are padded to a batch's longest row. See `padded`.
        masks_loss: `attention_mask` marks the loss, not the padding.
        is_packed: Rows hold several documents, which `position_ids` tell apart.
        tokenizer: Gives the Hugging Face tokenizer that made the ids.
        learned: Vocabularies, classes and categories, by the name of the option that passes them to another spec.
        meanings: Gives all else that fixes the meaning of an id. Specs that disagree on a key are not mixed. A tuple is
            a table by id, which agrees with a longer one.
        model_options: Gives the sizes that a YAML's model takes from the data, such as `num_classes`.
        decode: Makes text of a sample.
        stored_schema, batch_schema: Describe the fields that a batch's shapes do not.
        label_columns: The names of the labels in a batch of `(features, labels)`.
        plan: Gives the lengths, blocks and weights that decide the order. Without one it is a plain shuffle.
        values_of: Gives a field's value in every row without reading the rows, or None if it cannot.
        stored_values_of: The same before any transform, and with times as times, where that differs.
        time: Gives the name of the value that says when each row was, or None.
        identifiers: The names of the values that say which row one is, such as its time. `predict` writes them.
        is_endless: It is a stream that never ends.
    """

    count_rows: Counter | None = None
    count_tokens: Counter | None = None
    count_loss_tokens: Counter | None = None
    padding: PaddedFields = PaddedFields()
    masks_loss: bool = False
    is_packed: bool = False
    tokenizer: Callable[[], Any] | None = None
    learned: Mapping[str, Any] = field(default_factory=dict)
    meanings: Callable[[], Mapping[str, Any]] | None = None
    model_options: Callable[[], Mapping[str, Any]] | None = None
    decode: Callable[[Sample], str | None] | None = None
    stored_schema: Callable[[], dict[str, Field]] | None = None
    batch_schema: Callable[[Batch], dict[str, Field]] | None = None
    label_columns: Sequence[str] | None = None
    plan: Callable[[], Plan] | None = None
    values_of: Callable[[str], np.ndarray | None] | None = None
    stored_values_of: Callable[[str], np.ndarray | None] | None = None
    time: Callable[[], str | None] | None = None
    identifiers: tuple[str, ...] = ()
    is_endless: bool = False

    def count_padding(self, batch: Batch) -> tuple[int, int]:
        """A batch's cells of padding, and all its cells. Both are 0 if the dataset is not known to pad."""
        parts = named_fields(batch)
        if is_dense(mask := parts.get("attention_mask")) and not self.masks_loss:
            return int((mask == 0).sum()), mask.numel()
        if self.is_packed and self.count_tokens is not None and "input_ids" in parts:
            return parts["input_ids"].numel() - self.count_tokens(batch), parts["input_ids"].numel()
        return self.padding.count_padding(batch)


def padded(pad_values: Mapping[str, float]) -> PaddedFields:
    """Declares the fields that are padded at their ends, for `Traits.padding`.

    Args:
        pad_values: The value that pads each field, by its key, or by its place in a tuple as "0".
    """
    return PaddedFields(tuple(Group((item,)) for item in pad_values.items()))


def traits_of(dataset: Any) -> Traits:
    """Returns the traits of any dataset. A user's own gives them as methods and attributes."""
    traits = getattr(dataset, "traits", None)
    if isinstance(traits, Traits) and hasattr(type(dataset), "traits"):
        return traits
    if type(dataset) in (Subset, ConcatDataset):
        inner = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
        traits = merged([traits_of(source) for source in inner])
    # A user's wrapper may pass on the attributes of a built-in dataset, and may have changed its fields.
    traits = replace(traits, values_of=None, stored_values_of=None) if isinstance(traits, Traits) else Traits()
    own: dict[str, Any] = {name: method for name in _USERS_TRAITS if callable(method := getattr(dataset, name, None))}
    if isinstance(learned := getattr(dataset, "learned", None), Mapping):
        own["learned"] = learned
    if getattr(dataset, "is_endless", None) is True:
        own["is_endless"] = True
    if not traits.padding.groups and isinstance(pad_values := getattr(dataset, "pad_values", None), Mapping):
        own["padding"] = padded(pad_values)
    # Looked for without running it: `lengths` may be a property that reads every row.
    if traits.plan is None and inspect.getattr_static(dataset, "lengths", None) is not None:
        own["plan"] = lambda: Plan(len(dataset), lengths=lambda: checked_lengths(dataset.lengths, len(dataset)))
    return replace(traits, **own)


def plan_of(dataset: Any) -> Plan:
    make = traits_of(dataset).plan
    return Plan(len(dataset)) if make is None else make()


def checked_lengths(given: Any, rows: int) -> Lengths:
    lengths = np.asarray(given)
    if lengths.shape != (rows,) or lengths.dtype.kind not in "iu" or lengths.min(initial=0) < 0:
        raise DataError(f"lengths must be {rows} whole numbers, one a row, not {lengths.dtype} {lengths.shape}.")
    return Lengths(lengths.astype(np.int64))


def merged(sources: Sequence[Traits]) -> Traits:
    """Takes each trait from the first source that has it, and leaves out those that go by row numbers."""
    first_found = {
        item.name: next((found for traits in sources if (found := getattr(traits, item.name))), None)
        for item in fields(Traits)
    }
    return replace(
        Traits(**{name: value for name, value in first_found.items() if value is not None}),
        padding=PaddedFields.of_all([traits.padding for traits in sources]),
        learned=_first_of_each([traits.learned for traits in sources]),
        meanings=lambda: _first_of_each([traits.meanings() for traits in sources if traits.meanings]),
        model_options=partial(_largest_options, sources),
        plan=None,
        values_of=None,
        stored_values_of=None,
        time=None,
    )


def _first_of_each(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in (item for mapping in mappings for item in mapping.items()):
        if found.get(name) is None or (isinstance(value, tuple) and len(value) > len(found[name])):
            found[name] = value
    return found


def _largest_options(sources: Sequence[Traits]) -> dict[str, Any]:
    def largest(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            names = dict.fromkeys(name for options in values for name in options)
            found = {name: [options[name] for options in values if options.get(name) is not None] for name in names}
            return {name: largest(each) for name, each in found.items() if each}
        return max(values) if isinstance(values[0], int) else values[0]

    return largest([{}, *(dict(traits.model_options()) for traits in sources if traits.model_options)])


def check_agree(sources: Sequence[Traits], name_of: Callable[[int], str] = str) -> None:
    """Refuses sources whose rows cannot share a batch, because an id or a pad value would mean two things."""
    seen: dict[str, tuple[int, Any]] = {}
    for source, traits in enumerate(sources if len(sources) > 1 else ()):
        for name, meaning in _statements(traits).items():
            # Each source's pictures may well be normalised by its own.
            if name == "mean and std":
                continue
            earlier, theirs = seen.setdefault(name, (source, meaning))
            if any(first != second for first, second in zip(theirs, meaning)):
                raise DataError(
                    f"Sources {name_of(earlier)} and {name_of(source)} differ in {name}, so one id would mean two "
                    f"things. Give all the same {name}."
                )
            if len(meaning) > len(theirs):
                seen[name] = source, meaning


def numbered_otherwise(first: Traits, second: Traits) -> list[str]:
    """Names what both have learned or declared, and disagree on. One list of classes may be the other's start."""

    def stated(traits: Traits) -> dict[str, tuple[Any, ...]]:
        found = _first_of_each([traits.meanings() if traits.meanings else {}, traits.learned])
        learned: dict[str, Any] = {
            name: tuple(item) if isinstance(item, list) else item for name, item in found.items()
        }
        for name in traits.learned:
            # What a table learns is compared column by column, since one may lack the labels.
            if isinstance(learned[name], Mapping):
                learned |= {f"{name} of {column!r}": item for column, item in learned.pop(name).items()}
        return _statements(Traits(learned=learned))

    ours, theirs = stated(first), stated(second)
    return [name for name in ours if any(one != other for one, other in zip(ours[name], theirs.get(name, ())))]


def _statements(traits: Traits) -> dict[str, tuple[Any, ...]]:
    stated = _first_of_each([traits.meanings() if traits.meanings else {}, traits.learned])
    for name, value in traits.padding.pad_values.items():
        stated[f"padding of {name!r}"] = repr(float(value)), traits.padding.is_left(name)
    return {
        name: value if isinstance(value, tuple) else (to_json(value),)
        for name, value in stated.items()
        if value is not None
    }


def to_json(learned: Any) -> str:
    """Returns something that was learned as the text of its saved file."""
    return json.dumps(learned, default=lambda item: item.to_json(), ensure_ascii=False)
