"""Several specs, end to end."""

from collections.abc import Sequence

from loaderspec.datasets._operations import sources_of, spec_over
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import Reader, View

__all__ = ["spec"]


def spec(
    specs: Sequence[DataloaderSpec], *, shuffle: bool | None = None, drop_last: bool | None = None
) -> DataloaderSpec:
    """An epoch of each of `specs` as one epoch, shuffled together. Their batches must have the same fields.

    Args:
        shuffle: By default, if any source does.
        drop_last: By default, if all sources do.
    """
    return spec_over(_Concat(sources_of(specs)), specs, shuffle, drop_last)


class _Concat(View):
    def __init__(self, sources: Sequence[Reader]) -> None:
        super().__init__(sources)
        if self.collate_fn is None:
            # torch's collate would drop a field or widen a dtype that sources disagree on. Joining batches refuses.
            self._collates_samples, self.reads_batches = False, True
        # Sources that cannot be batched together are refused now, not by the Loader.
        self.plan()
