"""Makes an operation's sources from the specs that it is given, and a spec from its dataset."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from loaderspec._errors import DataError
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Reader, View, reader_of


def check_specs(specs: Sequence[DataloaderSpec]) -> None:
    if isinstance(specs, DataloaderSpec) or not specs or not all(isinstance(item, DataloaderSpec) for item in specs):
        raise DataError("specs must be a list of one or more DataloaderSpecs.")


def source_of(spec: DataloaderSpec, name: str = "The source") -> Reader:
    """Makes a spec ready to be a source of a `View`.

    Args:
        spec: Any spec whose rows have numbers. A stream, or a dataset without rows, is refused.
        name: What errors call it.
    """
    if not isinstance(spec, DataloaderSpec):
        raise DataError(
            f"Expected a DataloaderSpec, not {type(spec).__name__}. Wrap a dataset as "
            "DataloaderSpec(dataset, drop_last=..., shuffle=...)."
        )
    if isinstance(spec.dataset, IterableDataset) or not hasattr(spec.dataset, "__len__"):
        raise DataError(
            f"{name} is a stream, whose rows have no numbers. Do this inside the stream, or use mixture.spec, which "
            "takes streams."
        )
    if not len(spec.dataset):
        raise DataError(f"{name} has no rows. Check it, or leave it out.")
    return reader_of(spec.dataset, spec.collate_fn)


def sources_of(specs: Sequence[DataloaderSpec]) -> list[Reader]:
    check_specs(specs)
    return [source_of(spec, f"Source {index}") for index, spec in enumerate(specs)]


def spec_over(
    view: View, specs: Sequence[DataloaderSpec], shuffle: bool | None = None, drop_last: bool | None = None
) -> DataloaderSpec:
    """Makes the spec of a view.

    Args:
        specs: Those of its sources, whose `prefetch_fn`, `split_fn` and set-up of workers it takes over.
        shuffle: By default it shuffles if any source does.
        drop_last: By default it drops a short last batch if all sources do.
    """
    # Without torchvision there is no image dataset, and importing it takes seconds.
    if "torchvision" in sys.modules:
        from loaderspec._pictures import editable

        view = editable(view)
    return view.as_spec(
        shuffle=any(spec.shuffle for spec in specs) if shuffle is None else shuffle,
        drop_last=all(spec.drop_last for spec in specs) if drop_last is None else drop_last,
        **inherited_fields(specs),
    )


def inherited_fields(specs: Sequence[DataloaderSpec]) -> dict[str, Any]:
    """Returns the fields that a spec takes from its sources, other than `collate_fn`."""
    fields = {name: common_field(specs, name) for name in ("prefetch_fn", "split_fn")}
    for name in "multiprocessing_context", "generator":
        fields[name] = next((found for spec in specs if (found := getattr(spec, name)) is not None), None)
    if with_set_up := [spec for spec in specs if spec.worker_init_fn]:
        fields["worker_init_fn"] = partial(_set_up_sources, with_set_up)
    return fields


def common_field(specs: Sequence[DataloaderSpec], name: str) -> Any:
    first = getattr(specs[0], name)
    if any(getattr(spec, name) != first for spec in specs):
        raise DataError(f"The sources have different {name}s, but a batch of them all can have one. Give all the same.")
    return first


def _set_up_sources(specs: Sequence[DataloaderSpec], worker_id: int) -> None:
    """Runs each source's `worker_init_fn`, which expects to find its own dataset in `get_worker_info()`."""
    info = get_worker_info()
    assert info is not None
    whole = info.dataset
    for spec in specs:
        assert spec.worker_init_fn is not None
        object.__setattr__(info, "dataset", spec.dataset)
        spec.worker_init_fn(worker_id)
    object.__setattr__(info, "dataset", whole)
