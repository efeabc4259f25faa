"""Taking a run back to an earlier checkpoint, when it is given a new `load_path` although it could autoresume."""

from pathlib import Path
from typing import Any, NamedTuple

from loaderspec._errors import DataError
from loaderspec.trainer._checkpoints.files import checkpoints_in, point_link
from loaderspec.trainer._checkpoints.names import NamePattern


class Start(NamedTuple):
    """The `load_path` that a run was given, and the steps that it was to skip from there. Checkpoints record it."""

    load_path: str | None
    skipped: list[Any]

    def is_news(self, recorded: list[Any] | None, is_own: bool) -> bool:
        """Whether this is a new instruction, not a repeated one. `is_own` says that it names this run's checkpoint."""
        if recorded is None:
            return is_own
        return self.load_path != recorded[0] or (is_own and self.skipped != recorded[1])


def cannot_start_from(load_path: str, latest: object, is_own: bool) -> DataError:
    cause = "only a whole run on a disk can be rolled back" if is_own else "this run did not begin from it"
    return DataError(
        f"load_path is {load_path}, but {cause}, and autoresume would go on from {latest}. To start from it, choose "
        "another run_name or save_folder. To go on, leave load_path out."
    )


def roll_back(target: Path, patterns: list[NamePattern], link: Path) -> Path | None:
    """Makes `target` the latest checkpoint. Returns the folder that later ones were moved into, if there were any."""
    found = [path.resolve() for path in checkpoints_in(patterns)]
    later = found[: found.index(target.resolve())]
    names = (target.parent / f"rolled-back-{number}" for number in range(1, len(list(target.parent.iterdir())) + 2))
    aside = next(name for name in names if not name.exists())
    # Newest first, and the link last, so that after a kill the same command finishes the job.
    for path in later:
        aside.mkdir(exist_ok=True)
        path.rename(aside / path.name)
    point_link(link, target)
    return aside if later else None
