"""Hearing SIGTERM, and acting on it where a run can be saved."""

import signal
import threading
from typing import Any


class Termination:
    def __init__(self) -> None:
        # By this rank; and by any, as of the ranks' last exchange.
        self.is_heard = self.is_agreed = False
        self._earlier_handler: Any = None

    @property
    def is_listening(self) -> bool:
        return self._earlier_handler is not None

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread() and not self.is_listening:
            self._earlier_handler = signal.signal(signal.SIGTERM, self._note) or signal.SIG_DFL

    def stop_listening(self) -> None:
        if self.is_listening and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._earlier_handler)
        self._earlier_handler, self.is_heard, self.is_agreed = None, False, False

    def _note(self, *_: object) -> None:
        self.is_heard = True
