"""Refusing a bare Loader where a trainer would resume or score it wrongly. `caller` is a module's name."""

from collections.abc import Iterator

from loaderspec._errors import DataError
from loaderspec.specs._batch import Batch
from loaderspec.specs._runtime.cursor import Cursor

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


def check_is_not_rebuilt_by(caller: str) -> None:
    if caller == "accelerate.data_loader":
        raise DataError(
            "Accelerate would rebuild this Loader as a plain DataLoader, and lose its order and its position. Use "
            "loaderspec.integrations.accelerate.Loader, or for Hugging Face's Trainer "
            "loaderspec.integrations.transformers.Trainer."
        )


def check_can_be_run_by(caller: str, cursor: Cursor) -> None:
    if caller == "composer.trainer.trainer" and cursor.driver is None:
        raise DataError(
            "Composer's own Trainer would replay this Loader on resume and miscount uneven batches. Pass "
            "to_dataspec(loader) with callbacks=[SpecCallback()], or use loaderspec.Trainer."
        )
    if caller == "transformers.trainer":
        raise DataError(
            "Hugging Face's own Trainer cannot resume a Loader, and miscounts a short batch. Give the specs to "
            "loaderspec.integrations.transformers.Trainer."
        )


def batches_for(caller: str, cursor: Cursor) -> Iterator[Batch]:
    check_can_be_run_by(caller, cursor)
    return _under_lightning(cursor) if caller.startswith(_LIGHTNING) else cursor.batches()


def _under_lightning(cursor: Cursor) -> Iterator[Batch]:
    """Refuses at the first batch. An error from `iter` itself would be hidden by another in Lightning's teardown."""
    if cursor.fetched is None:
        raise DataError(
            "By itself, Lightning would leave out a Loader's last rows in validation, and weigh uneven ranks wrongly. "
            "Add loaderspec.integrations.lightning.EachRowOnce() to the Trainer's callbacks."
        )
    yield from cursor.batches()
