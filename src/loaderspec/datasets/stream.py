"""Any iterable of samples: a generator, an IterableDataset, a remote stream."""

from collections.abc import Callable, Iterable
from typing import Any

from loaderspec._errors import DataError, check_count
from loaderspec.specs import DataloaderSpec
from loaderspec.specs._contract import SHUFFLE_BUFFER, Stream, compared_on_resume, fingerprint_of

__all__ = ["spec"]


@compared_on_resume(but=("iterable", "sharded", "shuffle_buffer"))
def spec(
    iterable: Iterable[Any] | Callable[[], Iterable[Any]],
    *,
    sharded: bool = False,
    shuffle_buffer: int = SHUFFLE_BUFFER,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    shuffle: bool = True,
    drop_last: bool = True,
) -> DataloaderSpec:
    """Batches of a stream's samples. By default every rank reads the whole stream and keeps its slice.

    Args:
        iterable: The samples, or a function that returns them anew for each epoch. Its `set_epoch`, `state_dict`,
            `load_state_dict` and `__len__` are used if it has them.
        sharded: The stream gives each rank only that rank's rows. Batches then depend on the world size.
        shuffle_buffer: The rows that are shuffled together.
    """
    if isinstance(iterable, (str, bytes)) or not (isinstance(iterable, Iterable) or callable(iterable)):
        raise DataError(f"A stream is an iterable of samples or a function that returns one, not {iterable!r:.60}.")
    stream = Stream(iterable, sharded, check_count("shuffle_buffer", shuffle_buffer))
    if stream.size is not None:
        stream.options = {"iterable": fingerprint_of(iterable)}
    return DataloaderSpec(stream, drop_last=drop_last, shuffle=shuffle, collate_fn=collate_fn)
