"""Reading a journal: its starts, and of each the steps that no later start has replaced."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from loaderspec._errors import DataError, MissingFileError
from loaderspec._journal.layout import FACTS, IN_A_START, IS_SKIPPED, IS_WRITTEN, JOURNAL, JOURNAL_VERSION, record_type
from loaderspec._storage import File, Folder, for_each_file, read_json

_WITHIN_A_RUN = re.compile(rf"(?:(?P<run>.*)/)?{JOURNAL}(?:/start-(?P<start>\d+))?")
_FACTS = {"first_step": int, "modules": list, "settings": dict, "versions": dict, "world_size": int}


class NoJournalError(MissingFileError):
    """A folder has no journal."""


def files_by_start(journal: Folder) -> dict[int, dict[str, File]]:
    found: dict[int, dict[str, File]] = defaultdict(dict)
    with suppress(MissingFileError):
        for file in journal.files(recursive=True) if journal.is_remote or journal.exists() else ():
            if named := IN_A_START.fullmatch("/".join(file.parts_below(journal) or ())):
                found[int(named[1])][named[2]] = file
    return found


@dataclass
class Start:
    """One start of a run. Its steps count up to `limit`, where the next start began. The last has none."""

    facts: dict[str, Any]
    files: dict[str, File]
    limit: int | None

    @property
    def first(self) -> int:
        return int(self.facts["first_step"])

    @property
    def stop(self) -> int:
        return self.first + len(self.steps)

    @cached_property
    def steps(self) -> np.ndarray:
        """Its steps that count, as records. A last one that a kill has cut short is left out."""
        kind, data = record_type(len(self.facts["modules"])), self._joined("steps-")
        records = np.frombuffer(data, kind, len(data) // kind.itemsize)
        unwritten = np.flatnonzero(records["flags"] & IS_WRITTEN == 0)
        records = records[: unwritten[0]] if len(unwritten) else records
        return records if self.limit is None else records[: self.limit - self.first]

    @cached_property
    def notes(self) -> list[dict[str, Any]]:
        notes = []
        for line in self._joined("notes-").split(b"\n")[:-1]:
            # A power cut may have left part of a line.
            with suppress(ValueError):
                notes.append(json.loads(line))
        return [note for note in notes if self.limit is None or note["step"] <= self.limit]

    def _joined(self, prefix: str) -> bytes:
        files = [self.files[name] for name in sorted(self.files) if name.startswith(prefix)]
        return b"".join(for_each_file(_bytes_of, files))


def _bytes_of(file: File) -> bytes:
    # A file that is still growing may have changed since it was listed.
    return b"".join(File(str(file)).pieces())


class Journal:
    """The run in a folder as it now stands, or, given the folder of one of its starts, as it stood after that.

    A start that a later one has wholly replaced is not among its `starts`.
    """

    def __init__(self, run: str) -> None:
        named = _WITHIN_A_RUN.fullmatch(str(run).rstrip("/") or "/")
        # A run's own folder may have that name too.
        named = None if named and not named["start"] and files_by_start(Folder(run).folder(JOURNAL)) else named
        self.run = Folder(named["run"] or ".") if named else Folder(str(run).rstrip("/") or "/")
        found = files_by_start(self.run.folder(JOURNAL))
        facts = {number: _facts_in(files[FACTS]) for number, files in sorted(found.items()) if FACTS in files}
        later = [number for number in facts if named and named["start"] and number > int(named["start"])]
        # A later start has saved its own checkpoints under the names of those beyond its first step.
        self._kept_up_to = min((facts.pop(number)["first_step"] for number in later), default=None)
        self.starts: list[Start] = []
        for number in reversed(facts):
            limit = self.starts[0].first if self.starts else None
            if limit is None or facts[number]["first_step"] < limit:
                self.starts.insert(0, Start(facts[number], found[number], limit))
        if not self.starts:
            raise NoJournalError(
                f"{run} has no journal. Name a run's save_folder, in which one is kept from the run's first step on."
            )

    @property
    def stop(self) -> int:
        """The number of the step after its last."""
        return self.starts[-1].stop

    def start_of(self, step: int) -> Start | None:
        """Returns the start that made a step, or None if the journal does not have that step."""
        start = next((start for start in reversed(self.starts) if start.first <= step), None)
        return start if start is not None and step < start.stop else None

    def start_with(self, step: int) -> Start:
        """Like `start_of`, but refuses a step that the run has not trained on."""
        if (start := self.start_of(step)) is None:
            raise DataError(
                f"{self.run} has no step {step}: its journal has steps {self.starts[0].first} to {self.stop - 1}."
            )
        if start.steps["flags"][step - start.first] & IS_SKIPPED:
            raise DataError(f"{self.run} skipped step {step}. `loaderspec inspect FILE --step {step}` shows its rows.")
        return start

    def checkpoints(self) -> Iterator[tuple[int, str]]:
        """Yields the step and the name of each checkpoint that the run has saved, whether or not it is still there."""
        for note in (note for start in self.starts for note in start.notes if "checkpoint" in note):
            if self._kept_up_to is None or note["step"] <= self._kept_up_to:
                yield note["step"], note["checkpoint"]


def _facts_in(file: File) -> dict[str, Any]:
    facts = read_json(file)
    if isinstance(facts, dict) and facts.get("version", JOURNAL_VERSION) != JOURNAL_VERSION:
        raise DataError(
            f"{file} is of journal version {facts['version']}, and this release reads {JOURNAL_VERSION}. "
            "Upgrade loaderspec."
        )
    if not isinstance(facts, dict) or not all(isinstance(facts.get(key), kind) for key, kind in _FACTS.items()):
        raise DataError(f"{file} is not as a run wrote it. Restore it, or remove its folder to do without its steps.")
    return facts
