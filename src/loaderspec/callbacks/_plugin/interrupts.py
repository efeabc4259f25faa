"""Holding back Ctrl-C while the weights and the clock disagree."""

import signal
import threading
from typing import Any


class InterruptHold:
    """Between the optimizer's update and the clock's, an interrupt would have the batch trained on twice."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_pending = False

    def begin(self) -> None:
        is_ours_to_set = threading.current_thread() is threading.main_thread() and self._handler is None
        if is_ours_to_set and callable(signal.getsignal(signal.SIGINT)):
            self._handler = signal.signal(signal.SIGINT, self._note)

    def end(self) -> None:
        """Lets through an interrupt that was held."""
        if self._handler is None or threading.current_thread() is not threading.main_thread():
            return
        signal.signal(signal.SIGINT, self._handler)
        is_pending, self._handler, self._is_pending = self._is_pending, None, False
        if is_pending:
            signal.raise_signal(signal.SIGINT)

    def _note(self, *_: object) -> None:
        if self._is_pending:
            # Pressed twice: the step may never end.
            self.end()
        else:
            self._is_pending = True
