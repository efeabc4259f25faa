"""Running a command on several ranks through torchrun, and passing on the error of the first that fails."""

import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from loaderspec._errors import DataError
from loaderspec._slurm import adopt_slurm_ranks
from loaderspec.cli._console import show_warnings_plainly

_ERROR_FOLDER = "LOADERSPEC_ERROR_FOLDER"
_LAUNCHER = "LOADERSPEC_LAUNCHER_PID"

processes_option = click.option(
    "-n", "--processes", type=click.IntRange(min=1), default=1, help="Ranks to start on this machine."
)


def _launch(processes: int, arguments: Sequence[str]) -> int:
    """Runs `loaderspec *arguments` on each rank, and returns the exit status."""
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
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
        # torchrun passes SIGTERM on to the ranks, but not the SIGUSR1 by which Slurm warns of a job's end.
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
        try:
            run.main([*options, f"--log-dir={folder}/logs", "--module", "--", "loaderspec", *arguments])
        except SignalException as error:
            return 128 + error.sigval
        except ChildFailedError as error:
            return _explain({rank: failure.exitcode for rank, failure in error.failures.items()}, folder)
    return 0


def _explain(statuses: dict[int, int], folder: Path) -> int:
    """Prints why the ranks failed, given each one's exit status, and returns the launcher's own."""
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
    """Leaves a rank's error for our launcher, which shows only the first. Returns False if there is none."""
    folder, rank = os.environ.get(_ERROR_FOLDER), os.environ.get("RANK")
    if folder is None or rank is None or not os.path.isdir(folder):
        return False
    Path(folder, f"{time.time_ns()}-{rank}.error").write_text(f"[rank {rank}] {message}")
    return True


def _die_with_launcher() -> None:
    """Ends this rank if its launcher is killed. It would otherwise write checkpoints beside a restarted run's."""

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.05)
        os._exit(1)

    if _LAUNCHER in os.environ and "RANK" in os.environ:
        threading.Thread(target=watch, args=(int(os.environ.pop(_LAUNCHER)),), daemon=True).start()


def _show_unless_exit(unraisable: "sys.UnraisableHookArgs") -> None:
    """Hides the exit that Composer raises on a launcher's SIGTERM, if that comes while the rank is already ending."""
    if unraisable.exc_type is not SystemExit:
        sys.__unraisablehook__(unraisable)


@contextmanager
def on_each_rank(processes: int, file: str, overrides: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yields this rank's config. With several `processes`, it instead reruns the command on each, and exits."""
    from loaderspec.config import load_config, read_config

    _prepare(processes)
    if processes > 1:
        # A mistake in the file is reported once, before any rank starts.
        with warnings.catch_warnings(action="ignore"):
            read_config(file, overrides, processes)
    config = load_config(file, overrides) if processes == 1 else {}
    with _as_a_rank(processes, [file, *overrides]):
        yield config


@contextmanager
def joined_ranks(processes: int, arguments: Sequence[str]) -> Iterator[None]:
    """Does what `on_each_rank` does, for a command with these arguments that has no YAML."""
    _prepare(processes)
    with _as_a_rank(processes, arguments):
        yield


def _prepare(processes: int) -> None:
    _die_with_launcher()
    adopt_slurm_ranks()
    if "RANK" in os.environ:
        sys.unraisablehook = _show_unless_exit
    show_warnings_plainly()
    if processes > 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise DataError("A launcher has already started the ranks. Leave out -n.")


@contextmanager
def _as_a_rank(processes: int, arguments: Sequence[str]) -> Iterator[None]:
    if processes > 1:
        context = click.get_current_context()
        options = [each for each in context.command.params if isinstance(each, click.Option)]
        given = {each.opts[-1]: context.params[str(each.name)] for each in options if each.name != "processes"}
        given = {flag: value for flag, value in given.items() if value is not None and value is not False}
        flags = [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
        sys.exit(_launch(processes, [str(context.command.name), *arguments, *flags]))

    import torch

    from loaderspec.specs._runtime import usable_cores

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    # Composer warns of these things, which `SpecCallback` takes care of.
    for message in r"\s*The current world size", "No batches were trained", "Cannot split":
        warnings.filterwarnings("ignore", message)
    yield
    if torch.distributed.is_initialized():
        # torch holds the GIL while it waits for gloo's threads, which need it to let go of the last collective.
        time.sleep(0.25)
        torch.distributed.destroy_process_group()
