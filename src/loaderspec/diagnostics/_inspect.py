"""Describing a Loader's data, and any one of its batches."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.diagnostics._comparing import as_array
from loaderspec.diagnostics._stages import stages_of
from loaderspec.specs import Loader
from loaderspec.specs._batch import (
    IGNORED,
    ROW_LISTS,
    Batch,
    Sample,
    children,
    count_packed_tokens,
    is_dense,
    leaves,
    pad_alike,
    row_of,
    rows_if_clear,
    shape_of,
    slice_rows,
)
from loaderspec.specs._contract import Step, Traits, plan_of
from loaderspec.specs._order import Mixed, Span, part_of
from loaderspec.specs._runtime import IndexedSource, Position, Skips, cursor_of

_STEPS_SAMPLED = 32
_ROWS_SAMPLED = 1 << 16
_LONGEST_PREVIEW = 160


def summary(loader: Loader) -> dict[str, Any]:
    """Returns the facts that `loaderspec inspect` prints, from the epoch that the Loader is in."""
    cursor = cursor_of(loader)
    source, first = cursor.source, cursor.whole_epoch()
    facts: dict[str, Any] = {
        "size": source.size,
        "global_batch_size": loader.global_batch_size,
        "steps_per_epoch": source.numbering.length,
        "seed": loader.seed,
        "order": str(source.name),
        "schema": {
            name: {"dtype": getattr(field.dtype, "__name__", str(field.dtype)), "shape": list(field.shape)}
            for name, field in loader.output_schema.items()
        },
    }
    with closing(source.batches(first)) as batches:
        each = (source.traits.count_padding(batch) for _, batch in batches)
        counts = [next(each)]
        counts += islice(each, _STEPS_SAMPLED - 1 if counts[0][1] else 0)
    padding, cells = np.sum(counts, axis=0).tolist()
    facts["padding_share"] = round(padding / cells, 4) if cells else None
    if isinstance(source, IndexedSource) and isinstance(mix := plan_of(source.reader.dataset).draws, Mixed):
        drawn = part_of(mix.bounds, source.order.rows_at(first.epoch, np.arange(min(source.order.size, _ROWS_SAMPLED))))
        facts["mixture_shares"] = (np.bincount(drawn, minlength=len(mix.parts)) / len(drawn)).round(4).tolist()
    return facts | stages_of(loader)


def batch_at(loader: Loader, number: int) -> tuple[dict[str, Any], Any, int | None]:
    """Returns facts about a step, its batch before `prefetch_fn`, and its number of rows if they can be told apart."""
    cursor = cursor_of(loader)
    numbering = cursor.source.numbering
    epoch, within = numbering.place_of(number)
    skipped, cursor.skips = cursor.skips.has(numbering, epoch, within), Skips()
    source, start = cursor.source, numbering.start_of(epoch, within)
    with closing(source.batches(Position(epoch, start))) as batches:
        step, batch = next(batches, (None, None))
    if step is None:
        raise DataError(f"The stream ends before step {number}, and without a length its later epochs have no numbers.")
    rows = None if step.rows is None else step.rows.indices.tolist()
    facts = {"step": number, "epoch": epoch, "step_in_epoch": within, "skipped": skipped, "rows": rows}
    files = None if rows is None or cursor.reader is None else list(map(cursor.reader.dataset.locate, rows))
    if source.names is not None:
        facts["sources"] = [source.names[place] for place in source.sources_of(step)]
    if isinstance(source, IndexedSource) and source.names is not None:
        facts["source_rows"] = (np.array(rows) - source.bounds[source.sources_of(step)]).tolist()
    return facts | {"files": files}, batch, step.count if rows_if_clear(batch, step.count) == step.count else None


def previews(loader: Loader, batch: Batch, rows: int, most: int) -> Iterator[str]:
    """Yields a line for each of the first `most` rows: its decoded text, or else the start of each field."""
    traits = cursor_of(loader).source.traits
    for sample in islice(_samples(batch, rows, traits), most):
        text = traits.decode and traits.decode(sample)
        # The text is quoted, so that control characters in the data never reach the terminal.
        yield _marked_text(sample, traits) or (repr(text) if text else brief(sample))


def _samples(batch: Batch, rows: int, traits: Traits) -> Iterator[Sample]:
    batch = traits.padding.with_stated_sizes(batch)
    return (row_of(traits.padding.trim_padding(slice_rows(batch, slot, slot + 1, rows)), 0) for slot in range(rows))


def described_rows(loader: Loader, batch: Batch, step: Step) -> Iterator[dict[str, Any]]:
    """Yields each row of a step's batch: its source, its number in that, where it is stored, and its text."""
    source, count = cursor_of(loader).source, step.count
    places = source.sources_of(step).tolist() if source.names and count else [0] * count
    samples = _samples(batch, count, source.traits) if rows_if_clear(batch, count) == count else [None] * count
    for slot, (place, sample) in enumerate(zip(places, samples)):
        name, row, where = source.names and source.names[place], None, None
        if isinstance(source, IndexedSource) and step.rows is not None:
            index = int(step.rows.indices[slot])
            row, where = index - int(source.bounds[place]), source.reader.dataset.locate(index)
        text = "" if sample is None else (source.traits.decode and source.traits.decode(sample)) or brief(sample)
        yield {"row": row, "source": name, "where": where and where.removeprefix(f"source {name}: "), "text": text}


def spans(loader: Loader, batch: Batch, rows: int) -> list[dict[str, Any]] | None:
    """Returns each row's `[start, stop]` of documents and of tokens with loss, if it is a causal model's batch."""
    traits = cursor_of(loader).source.traits
    found = [_spans_of(row_of(slice_rows(batch, slot, slot + 1, rows), 0), traits) for slot in range(rows)]
    return found if any(found) else None


def brief(sample: Any) -> str:
    return ", ".join(_brief_field(name, value) for name, value in leaves(sample) if value is not None)


def _brief_field(name: str, value: Any) -> str:
    if torch.is_tensor(value) and not is_dense(value):
        kind = "nested" if value.is_nested else "sparse"
        return f"{name}: {kind} {list(shape_of(value))} of {value.dtype}"
    if len(shape_of(value)) > 1:
        return f"{name}: {list(value.shape)} of {value.dtype}"
    value = value.dequantize() if torch.is_tensor(value) and value.is_quantized else value
    text = repr(value.tolist() if hasattr(value, "tolist") else value)
    return f"{name}: {text[:_LONGEST_PREVIEW]}{'…' * (len(text) > _LONGEST_PREVIEW)}"


def image_grid(batch: Any, most: int) -> Any:
    """Returns a Pillow image of the batch's first pictures, or None if it has no pictures."""
    if (pictures := next(_pictures_in(batch, most), None)) is None:
        return None
    from torchvision.transforms.functional import to_pil_image
    from torchvision.utils import make_grid

    are_bytes = pictures.dtype == torch.uint8
    cells = pictures if are_bytes else pictures.detach().float().nan_to_num(0, 0, 0)
    return to_pil_image(make_grid(cells, normalize=not are_bytes))


def _pictures_in(node: Any, most: int) -> Iterator[torch.Tensor]:
    if isinstance(node, ROW_LISTS):
        by_row = [dict(leaves(row)) for row in node[:most]]
        for name in by_row[0] if by_row else ():
            each: list[Any] = [fields.get(name) for fields in by_row]
            if all(_is_picture(value, axes=3) for value in each):
                yield torch.stack(pad_alike(each, 0, left=False, from_axis=0))
    elif _is_picture(node, axes=4):
        yield node[:most]
    else:
        for part in (children(node) or {}).values():
            yield from _pictures_in(part, most)


def _is_picture(value: Any, axes: int) -> bool:
    return is_dense(value) and value.ndim == axes and value.shape[-3] in (1, 3) and not value.is_complex()


class _Sequence(NamedTuple):
    """One sequence of tokens in a sample. `side` is the prefix of its fields' names, such as "chosen_" or ""."""

    side: str
    ids: torch.Tensor
    has_loss: np.ndarray
    documents: list[Span]

    def runs(self, start: int, stop: int) -> Iterator[Span]:
        """Yields the stretches between `start` and `stop` whose tokens all carry loss, or all carry none."""
        changes = start + 1 + np.flatnonzero(np.diff(self.has_loss[start:stop]))
        return pairwise([start, *changes.tolist(), stop])


def _sequences(sample: Sample, traits: Traits) -> Iterator[_Sequence]:
    fields = sample if isinstance(sample, Mapping) and not traits.masks_loss else {}
    for side in (str(name).removesuffix("input_ids") for name in fields if str(name).endswith("input_ids")):
        ids, labels = fields[f"{side}input_ids"], fields.get(f"{side}labels")
        if not (is_dense(ids) and is_dense(labels) and ids.ndim == 1 and labels.shape == ids.shape):
            continue
        # Only a causal model's labels repeat its ids.
        if ((labels != ids) & (labels != IGNORED)).any():
            continue
        if (positions := fields.get("position_ids")) is not None and traits.is_packed:
            stop = count_packed_tokens({"position_ids": positions[None]})
            bounds = [*np.flatnonzero(positions[:stop] == 0).tolist(), stop]
        else:
            real = np.flatnonzero(as_array(fields.get(f"{side}attention_mask", torch.ones_like(ids))))
            bounds = [int(real[0]), int(real[-1]) + 1] if len(real) else []
        yield _Sequence(side, ids, (labels != IGNORED).numpy(), list(pairwise(bounds)))


def _spans_of(sample: Sample, traits: Traits) -> dict[str, Any]:
    found = {}
    for sequence in _sequences(sample, traits):
        runs = (run for document in sequence.documents for run in sequence.runs(*document))
        found[f"{sequence.side}documents"] = sequence.documents
        found[f"{sequence.side}loss"] = [run for run in runs if sequence.has_loss[run[0]]]
    return found


def _marked_text(sample: Sample, traits: Traits) -> str | None:
    """Returns a line for each document, with `loss[...]` outside the quotes, where no text can imitate it."""
    sequences = list(_sequences(sample, traits))
    if not traits.is_packed and all(item.has_loss[slice(*span)].all() for item in sequences for span in item.documents):
        return None
    lines = []
    for sequence in sequences:
        for start, stop in sequence.documents:
            pieces = (_piece(sequence, run, traits) for run in sequence.runs(start, stop))
            lines.append(f"\n  {sequence.side.rstrip('_') or 'document'} at {start}: {' '.join(pieces)}")
    return "".join(lines)


def _piece(sequence: _Sequence, run: Span, traits: Traits) -> str:
    ids = sequence.ids[slice(*run)]
    text = repr((traits.decode and traits.decode({"input_ids": ids})) or ids.tolist())
    return f"loss[{text}]" if sequence.has_loss[run[0]] else text
