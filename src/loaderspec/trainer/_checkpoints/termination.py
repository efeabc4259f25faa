"""Hearing that the job is to end, and acting on it where a run can be saved."""

import signal
import threading
from typing import Any

# Schedulers send the first. Slurm's scripts often ask for the second as a warning before the time is up.
_SIGNALS = signal.SIGTERM, signal.SIGUSR1


class Termination:
    def __init__(self) -> None:
        # By this rank; and by any, as of the ranks' last exchange.
        self.is_heard = self.is_agreed = False
        self._earlier_handlers: dict[int, Any] = {}

    def listen(self) -> None:
        """A handler that the program has for SIGUSR1 stays."""
        if threading.current_thread() is threading.main_thread() and not self._earlier_handlers:
            for number in _SIGNALS:
                if number == signal.SIGTERM or signal.getsignal(number) == signal.SIG_DFL:
                    self._earlier_handlers[number] = signal.signal(number, self._note) or signal.SIG_DFL

    def stop_listening(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._earlier_handlers.items():
                signal.signal(number, handler)
        self._earlier_handlers, self.is_heard, self.is_agreed = {}, False, False

    def _note(self, *_: object) -> None:
        self.is_heard = True
