"""Prepared data that is made as tasks, whose outputs are then joined into an entry of the cache."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from loaderspec._errors import DataError, NotTheRowsFaultError, WriteError
from loaderspec._storage.cache import cached, is_cached, place_of, shared_entry
from loaderspec._storage.cache_folder import make_private
from loaderspec._storage.file import File, Folder
from loaderspec._storage.prepared import UnfinishedError, current_preparation
from loaderspec._storage.text import Progress
from loaderspec._tasks import Workers, run_tasks


class Tasks(NamedTuple):
    """The tasks that make one entry.

    Attributes:
        what: The label of the progress bar.
        sizes: The bytes that each task reads. Two lists of an entry's tasks are the same if these are.
        work: Given a task's number, writes its output into a local file.
        most_at_once: A limit on the processes of one machine.
    """

    what: str
    sizes: Sequence[int]
    work: Callable[[int, File, Progress | None], None]
    most_at_once: int | None = None


def cached_from_tasks(
    kind: str, key: object, plan: Callable[[Workers], Tasks], join: Callable[[list[File], Folder], None]
) -> Folder:
    """Like `cached`, but runs the tasks that `plan` gives, and has `join` fill the folder from their outputs.

    Outputs are kept until then, so a second attempt runs only the tasks that are missing. An element of a job array
    runs its share, and raises `UnfinishedError` unless it is the last to do so.
    """
    preparation, shared = current_preparation(), shared_entry(kind, key)
    workers = preparation.workers
    is_shared = shared is not None and preparation.is_for_others
    folder = shared.tasks_folder if shared and is_shared else Folder(f"{place_of(kind, key)}.tasks")
    planned = cache(lambda: _Outputs(plan(workers), folder))

    # Outside the entry's lock, for which elements on one machine would queue.
    if shared and workers.share[1] > 1 and not is_cached(kind, key) and not shared.is_there():
        planned().make(workers)
        if planned().missing() and not shared.is_there():
            raise UnfinishedError

    def build(entry: Folder) -> None:
        if not is_shared:
            make_private(str(folder))
        try:
            planned().make(workers._replace(share=(0, 1)))
            join(planned().files, entry)
        except DataError as error:
            # Mended inputs have another key, so nothing would ever use or remove these.
            if isinstance(error, WriteError) or not isinstance(error, NotTheRowsFaultError):
                folder.remove()
            raise
        was_built.append(True)

    was_built: list[bool] = []
    try:
        entry = cached(kind, key, build)
    except DataError:
        # Another machine may have joined the same outputs, and removed them.
        if not (shared and is_shared and shared.is_there()):
            raise
        entry = cached(kind, key, build)
    if was_built:
        with suppress(OSError):
            folder.remove()
    return entry


class _Outputs:
    def __init__(self, tasks: Tasks, folder: Folder) -> None:
        self._tasks, self._folder = tasks, folder
        self.files = [folder.file(f"{number}-of-{len(tasks.sizes)}") for number in range(len(tasks.sizes))]

    def missing(self) -> set[int]:
        present = self._folder.names_now()
        return {number for number, file in enumerate(self.files) if file.name not in present}

    def make(self, workers: Workers) -> None:
        """Runs those of this element's tasks that have no output."""
        tasks, files, own = self._tasks, self.files, workers.own(len(self.files))

        def work(number: int, progress: Progress | None) -> None:
            with files[number].written_atomically(by_many_machines=True) as temporary:
                tasks.work(number, temporary, progress)

        workers = workers._replace(processes=min(workers.cores, tasks.most_at_once or workers.cores))
        sizes = {number: tasks.sizes[number] for number in own}
        for _ in run_tasks(tasks.what, work, sizes, sorted(self.missing().intersection(own)), workers):
            pass
        if workers.cluster is not None and self.missing().intersection(own):
            raise not_shared(self._folder)


def not_shared(folder: Folder) -> DataError:
    return NotTheRowsFaultError(
        f"What the cluster's workers wrote to {folder} is not there on this machine. Use a shared disk or a bucket."
    )
