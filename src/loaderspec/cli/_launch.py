"""Starting ranks on this machine through torchrun, and passing on the error of the first that fails."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

_ERROR_FOLDER = "LOADERSPEC_ERROR_FOLDER"
_LAUNCHER = "LOADERSPEC_LAUNCHER_PID"


def launch(processes: int, arguments: Sequence[str]) -> int:
    """Run `loaderspec *arguments` on each rank, and return the exit status."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from loaderspec._storage import temporary_folder
    from loaderspec.specs._runtime import usable_cores

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // processes)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for name in [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.elastic")]:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with temporary_folder() as folder:
        os.environ.update({_ERROR_FOLDER: str(folder), _LAUNCHER: str(os.getpid())})
        options = [
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={processes}",
            f"--log-dir={folder}/logs",
        ]
        # torchrun passes SIGTERM on to the ranks, and knows nothing of Slurm's warning.
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
        try:
            run.main([*options, "--module", "--", "loaderspec", *arguments])
        except SignalException as error:
            return 128 + error.sigval
        except ChildFailedError as error:
            return _explain({rank: failure.exitcode for rank, failure in error.failures.items()}, folder)
    return 0


def _explain(statuses: dict[int, int], folder: Path) -> int:
    # Later errors only say that a peer has gone, so the cause is the first one, or a death without a report.
    killed = {rank: -status for rank, status in statuses.items() if status < 0 and -status != signal.SIGTERM}
    reports = sorted(folder.glob("*.error"))
    if reports and (not killed or "Error: " in reports[0].read_text()[:32]):
        print(reports[0].read_text(), file=sys.stderr)
    elif killed:
        rank, number = next(iter(killed.items()))
        hint = " It may have run out of memory." if number == signal.SIGKILL else ""
        print(f"Error: rank {rank} was killed by {signal.Signals(number).name}.{hint}", file=sys.stderr)
    elif 128 + signal.SIGTERM in statuses.values():
        return 128 + signal.SIGTERM
    else:
        print(f"Error: ranks exited with these statuses: {statuses}.", file=sys.stderr)
    return 1


def report_to_launcher(message: str) -> bool:
    """Whether there is a launcher of ours, which will show the first rank's message once."""
    folder, rank = os.environ.get(_ERROR_FOLDER), os.environ.get("RANK")
    if folder is None or rank is None or not os.path.isdir(folder):
        return False
    Path(folder, f"{time.time_ns()}-{rank}.error").write_text(f"[rank {rank}] {message}")
    return True


def die_with_launcher() -> None:
    """A launcher that is killed outright would leave its ranks writing checkpoints beside the restarted run's."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.05)
        os._exit(1)

    if _LAUNCHER in os.environ and "RANK" in os.environ:
        threading.Thread(target=watch, args=(int(os.environ.pop(_LAUNCHER)),), daemon=True).start()
