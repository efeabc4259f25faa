"""Telling a trainer's user that a bare Loader would be resumed or scored wrongly there. `caller` is a module's name."""

from collections.abc import Iterator

from loaderspec._errors import DataError, warn
from loaderspec.specs._batch import Batch
from loaderspec.specs._runtime.cursor import Cursor


def check_is_not_rebuilt_by(caller: str) -> None:
    if caller == "accelerate.data_loader":
        raise DataError(
            "Accelerate would rebuild this Loader as a plain DataLoader, and lose its order and its position. Use "
            "loaderspec.integrations.accelerate.Loader, or for Hugging Face's Trainer "
            "loaderspec.integrations.transformers.Trainer."
        )


def batches_for(caller: str, cursor: Cursor) -> Iterator[Batch]:
    if caller == "composer.trainer.trainer" and cursor.driver is None:
        raise DataError(
            "Composer's own Trainer would replay this Loader on resume and miscount uneven batches. Pass "
            "to_dataspec(loader) with callbacks=[SpecCallback()], or use loaderspec.Trainer."
        )
    if caller == "transformers.trainer":
        warn(
            "Hugging Face's own Trainer cannot resume a Loader, and miscounts a short batch. Give the specs to "
            "loaderspec.integrations.transformers.Trainer."
        )
    is_lightning = caller.startswith(("lightning.", "pytorch_lightning."))
    return _warning_of_uneven_steps(cursor) if is_lightning else cursor.batches()


def _warning_of_uneven_steps(cursor: Cursor) -> Iterator[Batch]:
    for batch in cursor.batches():
        assert cursor.step is not None
        if (cursor.step.stop - cursor.step.start) % cursor.ranks[1] and not cursor.is_weighed:
            warn(
                "The ranks have different numbers of rows in this step, which Lightning would weigh wrongly or score "
                "as NaN. Add loaderspec.integrations.lightning.EachRowOnce() to the Trainer's callbacks."
            )
        yield batch
