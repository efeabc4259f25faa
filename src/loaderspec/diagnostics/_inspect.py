"""Facts about a Loader's data, and about any one of its batches."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.specs import Loader
from loaderspec.specs._batch import Batch, count_rows, leaves, row_of, slice_rows
from loaderspec.specs._contract import plan_of
from loaderspec.specs._order import Mixed, part_of
from loaderspec.specs._runtime import IndexedSource, Position, cursor_of

_STEPS_SAMPLED = 32
_ROWS_SAMPLED = 1 << 16
_LONGEST_PREVIEW = 160


def _steps_in_epoch(loader: Loader, subset: int) -> int | None:
    limits = [cursor_of(loader).source.steps, None if subset < 0 else subset]
    return min((limit for limit in limits if limit is not None), default=None)


def summary(loader: Loader, subset: int) -> dict[str, Any]:
    source = cursor_of(loader).source
    facts: dict[str, Any] = {
        "size": source.size,
        "global_batch_size": loader.global_batch_size,
        "steps_per_epoch": _steps_in_epoch(loader, subset),
        "seed": loader.seed,
        "order": str(source.name),
        "schema": {
            name: {"dtype": getattr(field.dtype, "__name__", str(field.dtype)), "shape": list(field.shape)}
            for name, field in loader.output_schema.items()
        },
    }
    with closing(source.batches(Position(0, 0))) as batches:
        each = (source.traits.count_padding(batch) for _, batch in batches)
        counts = [next(each)]
        counts += islice(each, _STEPS_SAMPLED - 1 if counts[0][1] else 0)
    padding, cells = np.sum(counts, axis=0).tolist()
    facts["padding_share"] = round(padding / cells, 4) if cells else None
    if isinstance(source, IndexedSource) and isinstance(mix := plan_of(source.reader.dataset).draws, Mixed):
        drawn = part_of(mix.bounds, source.order.rows_at(0, np.arange(min(source.order.size, _ROWS_SAMPLED))))
        facts["mixture_shares"] = (np.bincount(drawn, minlength=len(mix.parts)) / len(drawn)).round(4).tolist()
    return facts


def batch_at(loader: Loader, number: int, subset: int) -> tuple[dict[str, Any], Any]:
    """Facts about a step, and its batch before `prefetch_fn`."""
    steps = _steps_in_epoch(loader, subset)
    epoch, within = divmod(number, steps) if steps else (0, number)
    cursor = cursor_of(loader)
    skipped = cursor.skips._replace(epoch_steps=steps).has(epoch, within, steps)
    cursor.skips = cursor.skips._replace(ranges=())
    source = cursor.source
    start = source.start_of(epoch, within)
    with closing(source.batches(Position(epoch, start))) as batches:
        step, batch = next(batches, (None, None))
    if step is None:
        raise DataError(f"The stream ends before step {number}, and without a length its later epochs have no numbers.")
    rows = None if step.rows is None else step.rows.indices.tolist()
    facts = {"step": number, "epoch": epoch, "step_in_epoch": within, "skipped": skipped, "rows": rows}
    files = None if rows is None or cursor.reader is None else list(map(cursor.reader.dataset.locate, rows))
    return facts | {"files": files}, batch


def previews(loader: Loader, batch: Batch, most: int) -> Iterator[str]:
    """Each row as decoded text, or else as the start of each field."""
    rows, traits = count_rows(batch), cursor_of(loader).source.traits
    for slot in range(min(rows, most)):
        row = slice_rows(batch, slot, slot + 1, rows)
        row = traits.padding.trim_padding(row)
        text = traits.decode and traits.decode(row_of(row, 0))
        # Quoted, so that control characters in the data never reach the terminal.
        yield repr(text) if text else ", ".join(_brief(name, value) for name, value in leaves(row) if value is not None)


def _brief(name: str, value: Any) -> str:
    if getattr(value, "ndim", 0) > 2:
        return f"{name}: {list(value.shape[1:])} of {value.dtype}"
    cells = value.tolist() if hasattr(value, "tolist") else value
    text = repr(cells[0] if isinstance(cells, (list, tuple)) and "__" not in name and len(cells) == 1 else cells)
    return f"{name}: {text[:_LONGEST_PREVIEW]}{'…' * (len(text) > _LONGEST_PREVIEW)}"


def image_grid(batch: Any, most: int) -> Any:
    """A Pillow image of the batch's first pictures, if it has any."""
    for _, value in leaves(batch):
        if torch.is_tensor(value) and value.ndim == 4 and value.shape[1] in (1, 3):
            from torchvision.transforms.functional import to_pil_image
            from torchvision.utils import make_grid

            return to_pil_image(make_grid(value[:most], normalize=value.is_floating_point()))
    return None
