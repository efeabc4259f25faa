"""The data layer for MosaicML Composer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loaderspec._errors import DataError, DataWarning

if TYPE_CHECKING:
    from loaderspec._tensorflow import to_tf_dataset
    from loaderspec.diagnostics import verify
    from loaderspec.specs import DataloaderSpec, Loader, split_batch
    from loaderspec.trainer import Trainer, to_dataspec

__all__ = [
    "DataError",
    "DataWarning",
    "DataloaderSpec",
    "Loader",
    "Trainer",
    "split_batch",
    "to_dataspec",
    "to_tf_dataset",
    "verify",
]

# Loaded on first use: torch takes seconds to import, and Composer several more.
_HOMES = {
    "DataloaderSpec": "specs",
    "Loader": "specs",
    "split_batch": "specs",
    "Trainer": "trainer",
    "to_dataspec": "trainer",
    "to_tf_dataset": "_tensorflow",
    "verify": "diagnostics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'loaderspec' has no attribute {name!r}")
    return getattr(import_module(f"loaderspec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
