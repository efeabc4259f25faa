"""Handing a Loader to Composer."""

from collections.abc import Callable
from typing import Any

from composer.core import DataSpec

from loaderspec.callbacks._plugin import LoaderData
from loaderspec.specs import Loader


def to_dataspec(
    loader: Loader,
    *,
    count_rows: Callable[[Any], int] | None = None,
    count_loss_tokens: Callable[[Any], int] | None = None,
) -> DataSpec:
    """Wrap a Loader for a Trainer that has a `SpecCallback`.

    Args:
        count_rows: The rows in a batch. Defaults to the dataset's method of that name, else the first axis.
        count_loss_tokens: What the model's loss averages over. Defaults to the dataset's method of that name.
            Composer's own Trainer weighs by it only with `accumulate_train_batch_on_tokens=True`.
    """
    if not isinstance(loader, Loader):
        raise TypeError(f"to_dataspec takes a Loader, not {type(loader).__name__}. Use Loader(spec, batch_size).")
    data = LoaderData.of(loader) or LoaderData(loader)
    data.row_counter, data.token_counter = count_rows or data.row_counter, count_loss_tokens or data.token_counter
    data.was_given_a_counter |= count_loss_tokens is not None
    return data
