"""Several specs, end to end."""

from collections.abc import Sequence

from loaderspec._operations import sources_of, spec_over
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Selection

__all__ = ["spec"]


def spec(
    specs: Sequence[DataloaderSpec], *, shuffle: bool | None = None, drop_last: bool | None = None
) -> DataloaderSpec:
    """An epoch of each of `specs` as one epoch, shuffled together. Their batches must have the same fields.

    Args:
        shuffle: By default it shuffles if any source does.
        drop_last: By default it drops a short last batch if all sources do.
    """
    view = _Concat(sources_of(specs))
    # Sources that cannot be batched together are refused now, not by the Loader.
    view.plan()
    return spec_over(view, specs, shuffle, drop_last)


class _Concat(Selection):
    @property
    def reads_batches(self) -> bool:  # type: ignore[override]
        """torch's collate would drop a field or widen a dtype that sources disagree on. Joining batches refuses."""
        return self.collate_fn is None or super().reads_batches
