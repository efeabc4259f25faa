"""Work on files that only some ranks do, and whose failure must stop them all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from composer.utils import dist

from loaderspec._errors import DataError


@contextmanager
def together() -> Iterator[None]:
    """No rank leaves the block before all have finished it, and an error on one is raised on all."""
    try:
        yield
    except Exception as error:
        dist.all_gather_object(error if isinstance(error, DataError) else DataError(f"{type(error).__name__}: {error}"))
        raise
    for theirs in dist.all_gather_object(None):
        if theirs is not None:
            raise theirs


@contextmanager
def patiently_together() -> Iterator[None]:
    """For work by each machine's first rank that may take longer than a collective waits."""
    leader = dist.get_global_rank() - dist.get_local_rank()
    # Composer's name is the same on all machines, which may share the folder.
    done = Path(tempfile.gettempdir(), f"{dist.get_node_signal_file_name()}-{leader}")
    try:
        with together():
            try:
                yield
            finally:
                if dist.get_local_rank() == 0:
                    done.touch()
                with dist.local_rank_zero_download_and_wait(str(done)):
                    pass
    finally:
        done.unlink(missing_ok=True)
