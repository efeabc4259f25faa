"""A number for each row that takes reading the data, such as a clip's length, and so is worked out only once."""

from collections.abc import Callable

import numpy as np

from loaderspec._storage import File, FileInputs, Folder, Progress, Tasks, cached_from_tasks, for_each_file
from loaderspec.specs._contract import Dataset, as_saved, fingerprint_of, without_options

_ROWS_A_TASK, _ROWS_AT_ONCE = 8192, 64


def computed_once(dataset: Dataset, name: object, compute: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Returns a float for each row of a dataset, from the cache or the prepared folder, or else made in tasks.

    Args:
        name: Plain values that tell this number from any other of the same rows.
        compute: Gives the numbers of the rows with some indices, which come in order.
    """
    starts = range(0, len(dataset), _ROWS_A_TASK)

    def work(number: int, output: File, progress: Progress | None) -> None:
        rows = np.arange(starts[number], min(len(dataset), starts[number] + _ROWS_A_TASK))
        with output.create() as stream:
            for some in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
                stream.write(np.asarray(compute(some), "<f8").tobytes())

    def join(outputs: list[File], folder: Folder) -> None:
        with folder.file("values").create() as stream:
            stream.writelines(for_each_file(lambda output: output.read(), outputs))

    identity = getattr(dataset.stored_in, "identity", None)
    inputs = identity() if identity else FileInputs(dataset.stored_files(), by_version=True)
    key = [name, inputs, without_options(as_saved(fingerprint_of(dataset)))]
    tasks = Tasks("Measuring", [_ROWS_A_TASK] * len(starts), work)
    return cached_from_tasks("numbers", key, lambda _: tasks, join).file("values").mapped().view("<f8")
