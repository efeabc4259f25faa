"""Sending checkpoints to a bucket while training goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from composer.core import State
from composer.utils import dist

from loaderspec._errors import writing
from loaderspec._storage import File, temporary_folder
from loaderspec.trainer._checkpoints.bucket import point
from loaderspec.trainer._checkpoints.lease import Lease
from loaderspec.trainer._checkpoints.sharded import INDEX, shard_of
from loaderspec.trainer._checkpoints.together import patiently_together, together
from loaderspec.trainer._checkpoints.writing import save_to


class Uploads:
    """Uploads one checkpoint at a time, from a copy on the disk that is removed once it has arrived.

    A sharded checkpoint's index and the link to the latest are sent last, so that what they name is always whole.
    """

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self._sending: Future[None] | None = None
        # What rank 0 does once every rank's shard has arrived.
        self._conclude: Callable[[], None] | None = None
        self._url = ""

    @property
    def is_sending(self) -> bool:
        return self._sending is not None and not self._sending.done()

    def save(self, state: State, url: str, link: str | None, **options: Any) -> None:
        """All ranks write their part to the disk, and begin to send it."""
        self.finish()
        is_first, is_sharded = dist.get_global_rank() == 0, state.fsdp_sharded_state_dict_enabled
        with ExitStack() as copy:
            folder = copy.enter_context(temporary_folder())
            file = folder / (shard_of(dist.get_global_rank()) if is_sharded else File(url).name)
            has_written, fault = save_to(state, file, folder if is_sharded else file, options)
            with together(), writing(file):
                if fault is not None:
                    raise fault
                if is_first:
                    self.lease.check()
            index = (folder / INDEX).read_bytes() if is_first and is_sharded else None
            kept = copy.pop_all()

        def conclude() -> None:
            if index is not None:
                with File(f"{url}/{INDEX}").written_atomically() as target, target.create() as stream:
                    stream.write(index)
            if is_first and link is not None:
                point(link, url)

        def send() -> None:
            with kept:
                if has_written:
                    File(f"{url}/{file.name}" if is_sharded else url).upload(file)
            if not is_sharded:
                conclude()

        thread = ThreadPoolExecutor(1, "loaderspec-upload")
        self._url, self._conclude, self._sending = url, conclude if is_sharded else None, thread.submit(send)
        thread.shutdown(wait=False)

    def finish(self) -> None:
        """All ranks wait until the checkpoint has arrived. If any rank's upload failed, all raise."""
        (sending, self._sending), (conclude, self._conclude) = (self._sending, None), (self._conclude, None)
        if sending is None:
            return
        with patiently_together(f"upload {self._url}"):
            sending.result()
        if conclude is not None:
            with together():
                conclude()

    def wait(self) -> None:
        """Waits for this rank's upload alone and ignores its errors, for a run whose other ranks may have failed."""
        if self._sending is not None:
            self._sending.exception()
        self._sending = self._conclude = None
