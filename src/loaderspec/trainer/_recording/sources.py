"""Each source's rows, tokens, passes and loss in one step, as the loggers get them."""

from typing import Any

import numpy as np

from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs._batch import Batch, named_fields, rows_if_clear
from loaderspec.specs._order import group_by
from loaderspec.specs._runtime import cursor_of
from loaderspec.trainer._recording.losses import rows_of


def rows_and_tokens(data: LoaderData, batch: Batch, sources: np.ndarray, count: int) -> list[float]:
    """Counts this rank's rows of each of `count` sources, and then its tokens, given the source of each row."""
    rows = np.bincount(sources, minlength=count) * (not data.is_echo)
    each_row = data.clocked_tokens and _tokens_in_each_row(data, batch)
    tokens = _tokens_by_source(data, batch, sources, count) if each_row is None else rows * each_row
    return [*rows.tolist(), *tokens.tolist()]


def _tokens_in_each_row(data: LoaderData, batch: Batch) -> int | None:
    """Returns the rows' width if the clock has counted every cell, so that no row need be looked at."""
    parts = (part for part, own in data.as_read(batch) if own.count)
    widths = {tuple(getattr(named_fields(part).get("input_ids"), "shape", ())[1:]) for part in parts}
    width, rest = divmod(data.clocked_tokens, data.step.count)
    return width if widths == {(width,)} and not rest else None


def _tokens_by_source(data: LoaderData, batch: Batch, sources: np.ndarray, count: int) -> np.ndarray:
    """Counts tokens as the clock does. All are NaN if the batch's rows cannot be told apart."""
    tokens = np.zeros(count)
    for part, rows in data.parts_of(batch):
        own, sources = sources[:rows], sources[rows:]
        if data.step.is_reshaped or data.row_counter is not None or rows_if_clear(part, rows) != rows:
            return tokens + np.nan
        for source, slots in group_by(own):
            tokens[source] += data.all_tokens_in(part if len(slots) == rows else rows_of(part, slots, rows))
    return tokens


def figures_by_source(data: LoaderData, counts: list[float], losses: list[float | None] | None) -> dict[str, Any]:
    """Returns the metrics to log, given all ranks' `rows_and_tokens`. What is not known is left out."""
    cursor = cursor_of(data.loader)
    names, passes, metrics = cursor.source.names or (), cursor.source.passes_by(cursor.position), {}
    rows, tokens = counts[: len(names)], counts[len(names) :]
    has_tokens = sum(tokens) > 0
    for place, name in enumerate(names):
        figures = {"loss": losses and losses[place], "rows": round(rows[place]), "passes": passes.get(place)}
        figures["tokens"] = round(tokens[place]) if has_tokens else None
        metrics.update({f"sources/{name}/{key}": value for key, value in figures.items() if value is not None})
    return metrics
