"""Facts about a Loader's data, and about any one of its batches."""

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import numpy as np
import torch

from loaderspec._errors import DataError
from loaderspec.specs import Loader
from loaderspec.specs._batch.padding import count_padding
from loaderspec.specs._batch.trees import count_rows, leaves, row_of, slice_rows
from loaderspec.specs._contract.reading import locate
from loaderspec.specs._runtime.indexed import Position

_STEPS_SAMPLED = 32
_ROWS_SAMPLED = 1 << 16
_LONGEST_PREVIEW = 160


def steps_in_epoch(loader: Loader, subset: int) -> int | None:
    with suppress(TypeError):
        return len(loader) if subset < 0 else min(subset, len(loader))
    return None if subset < 0 else subset


def summary(loader: Loader, subset: int) -> dict[str, Any]:
    dataset, source = loader.spec.dataset, loader._source
    facts: dict[str, Any] = {
        "size": source.stream.size if loader._is_stream else len(dataset),
        "global_batch_size": loader.global_batch_size,
        "steps_per_epoch": steps_in_epoch(loader, subset),
        "seed": loader.seed,
        "order": source.name,
        "schema": {
            name: {"dtype": getattr(field.dtype, "__name__", str(field.dtype)), "shape": list(field.shape)}
            for name, field in loader.output_schema.items()
        },
    }
    with closing(source.batches(Position(0, 0))) as batches:
        counts = [count_padding(dataset, batch) for _, batch in islice(batches, 1)]
        counts += [
            count_padding(dataset, batch) for _, batch in islice(batches, _STEPS_SAMPLED - 1 if counts[0][1] else 0)
        ]
    padding, cells = np.sum(counts, axis=0).tolist()
    facts["padding_share"] = round(padding / cells, 4) if cells else None
    if hasattr(dataset, "source_of"):
        drawn = dataset.source_of(source.order.rows_at(0, np.arange(min(source.order.size, _ROWS_SAMPLED))))
        facts["mixture_shares"] = (np.bincount(drawn, minlength=len(dataset.specs)) / len(drawn)).round(4).tolist()
    return facts


def batch_at(loader: Loader, number: int, subset: int) -> tuple[dict[str, Any], Any]:
    """Facts about a step, and its batch before `prefetch_fn`."""
    steps = steps_in_epoch(loader, subset)
    epoch, within = divmod(number, steps) if steps else (0, number)
    skipped = loader._skips._replace(epoch_steps=steps).has(epoch, within, steps)
    loader._skips = loader._skips._replace(ranges=())
    source = loader._source
    start = source.start_of(epoch, within)
    with closing(source.batches(Position(epoch, start))) as batches:
        step, batch = next(batches, (None, None))
    if step is None:
        raise DataError(f"The stream ends before step {number}, and without a length its later epochs have no numbers.")
    rows = None if step.rows is None else step.rows.indices.tolist()
    facts = {"step": number, "epoch": epoch, "step_in_epoch": within, "skipped": skipped, "rows": rows}
    return facts | {"files": rows and [locate(loader.dataset, row) for row in rows]}, batch


def previews(dataset: Any, batch: Any, most: int) -> Iterator[str]:
    """Each row as decoded text, or else as the start of each field."""
    rows = count_rows(batch)
    for slot in range(min(rows, most)):
        row = slice_rows(batch, slot, slot + 1, rows)
        row = dataset.padding.trim_padding(row) if hasattr(dataset, "padding") else row
        text = dataset.decode(row_of(row, 0)) if hasattr(dataset, "decode") and hasattr(dataset, "read") else None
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
