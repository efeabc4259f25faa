"""Runs the tasks of `pack` that are missing, and finishes the corpus once none is."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from loaderspec._corpus.documents import too_many_bad_records
from loaderspec._corpus.folder import (
    MANIFEST,
    PLAN,
    TASKS,
    VOCABULARY_FILE,
    Listed,
    Manifest,
    is_shard,
    marker_name,
    missing_tasks,
    parsed_manifest,
    shard_name,
)
from loaderspec._corpus.hdf5 import SHARD_VERSION
from loaderspec._corpus.shards import Packing, Shard, refuse_many_spellings, write_shard
from loaderspec._errors import ChangedFileError, DataError, MissingFileError, listing, warn
from loaderspec._records import Part, deal
from loaderspec._storage import (
    File,
    Folder,
    Progress,
    checksum_of,
    for_each_file,
    hash_of,
    is_hidden,
    not_shared,
    read_json,
)
from loaderspec._tasks import Workers, run_tasks
from loaderspec._tokenizers import TOO_MANY_UNKNOWN, describe_unknown

_LEAST_PART_BYTES = 1 << 20
# Less is packed sooner than processes start.
_SHARED_OUT_FROM_BYTES = 4 << 20
_FEWEST_JUDGED = 100


class Packed(NamedTuple):
    """What a run of `pack` came to.

    Attributes:
        tasks, done_before: How many tasks the corpus has, and how many of this run's were already done.
        missing: The tasks that other elements of a job array have yet to do. If there are any, the rest is empty.
        bad_records: The error of each record that was skipped.
    """

    tasks: int
    done_before: int
    missing: Sequence[int] = ()
    tokens: int = 0
    documents: int = 0
    bad_records: Sequence[str] = ()


def pack_folder(packing: Packing, folder: Folder, workers: Workers, overwrite: bool) -> Packed:
    """Packs into a folder of shards. Without `overwrite`, it replaces nothing of a corpus that is finished."""
    job = _Job(packing, folder.absolute())
    promised = job.begin(overwrite, workers)
    done_before = job.run(workers, promised)
    if missing := missing_tasks(job.folder, job.stamps):
        if workers.cluster is not None and set(missing).intersection(workers.own(len(job.tasks))):
            raise not_shared(folder)
        return Packed(len(job.tasks), done_before, missing)
    return job.finish(done_before)


class _SameShardError(Exception):
    """A task has made the very shard that is there, which a run may be reading."""


class _Job:
    """The tasks that pack some inputs into a folder."""

    def __init__(self, packing: Packing, folder: Folder) -> None:
        self.packing, self.folder, self._markers = packing, folder, folder.folder(TASKS)
        self.tasks = deal(packing.files, packing.reading, _LEAST_PART_BYTES, plain_text="words")
        self._settings = hash_of([packing.tokenizer.key, packing.text_key, packing.reading])
        self._inputs = hash_of([(name, file.size) for name, file in zip(packing.names, packing.files)])
        versions = [[name, file.stamp] for name, file in zip(packing.names, packing.files)]
        self.stamps = [
            hash_of([self._settings, [(part.number, versions[part.number], part.start, part.stop) for part in parts]])
            for parts in self.tasks
        ]
        self._shards: dict[int, Shard] = {}

    def begin(self, overwrite: bool, workers: Workers) -> Mapping[str, Listed]:
        """Checks what the folder holds, and writes the plan. Returns the shards that must stay as they are."""
        plan, manifest = self._markers.file(PLAN), self.folder.file(MANIFEST)
        planned = read_json(plan) if plan.exists() else None
        names = [name for name in sorted(self.folder.names_now()) if not is_hidden(name)]
        # Looked for again, since another element of a job array may just have begun.
        if names and not self._markers.file(PLAN).exists() and not (manifest.exists() and any(map(is_shard, names))):
            raise DataError(f"{self.folder} holds {listing(names, 3)}, and no corpus. Name a new or empty folder.")
        finished = parsed_manifest(manifest) if manifest.exists() else Manifest({}, {})
        earlier = finished.attributes or planned or {}
        is_other = earlier.get("settings", self._settings) != self._settings
        has_other_inputs = earlier.get("inputs", self._inputs) != self._inputs
        if (is_other or has_other_inputs) and not overwrite:
            raise self._holds_another("with another tokenizer or other options" if is_other else "from other inputs")
        self._read_markers(workers.own(len(self.tasks)))
        if planned != (own_plan := {"settings": self._settings, "stamps": self.stamps}):
            plan.replace_text(json.dumps(own_plan))
        if overwrite and (is_other or has_other_inputs or len(self._shards) < len(workers.own(len(self.tasks)))):
            _remove([manifest] * bool(finished.attributes))
        return {} if overwrite else finished.shards

    def _holds_another(self, how: str) -> DataError:
        return DataError(f"{self.folder} holds a corpus that was packed {how}. Pass --overwrite to replace it.")

    def _marker(self, number: int) -> File:
        return self._markers.file(marker_name(number, self.stamps[number]))

    def _read_markers(self, numbers: Iterable[int]) -> None:
        """Notes what these tasks found, if they are done and their shards are whole."""
        done = sorted(set(numbers).difference(missing_tasks(self.folder, self.stamps), self._shards))
        sizes = (
            {file.name: file.size for file in Folder(str(self.folder)).files() if is_shard(file.name)} if done else {}
        )
        for number, text in zip(done, for_each_file(lambda marker: marker.read(), list(map(self._marker, done)))):
            with suppress(ValueError, TypeError):
                shard, file = Shard(**json.loads(text)), self.folder.file(shard_name(number))
                was_touched = not file.is_remote and file.date > self._marker(number).date
                if shard.size == sizes.get(file.name) and (not was_touched or _holds(file, shard.checksum)):
                    self._shards[number] = shard

    def run(self, workers: Workers, promised: Mapping[str, Listed]) -> int:
        """Runs this element's missing tasks, and returns how many were not."""
        own = workers.own(len(self.tasks))
        missing = [number for number in own if number not in self._shards]
        # A marker must not outlive its shard, or it would vouch for the next one.
        to_redo = {f"{number:06}" for number in missing}
        _remove(self._markers.file(name) for name in self._markers.names_now() if name.partition("-")[0] in to_redo)

        def work(number: int, progress: Progress | None) -> Shard:
            output, listed = self.folder.file(shard_name(number)), promised.get(shard_name(number))
            with suppress(_SameShardError), output.written_atomically(by_many_machines=True) as temporary:
                shard = write_shard(self.packing, self.tasks[number], temporary, progress)
                if listed and listed.checksum != shard.checksum:
                    raise self._holds_another(f"before a change to {_either(self.tasks[number])}")
                if listed and _holds(output, listed.checksum):
                    raise _SameShardError
            self._marker(number).replace_text(json.dumps(shard._asdict()))
            return shard

        sizes = {number: sum(part.size for part in self.tasks[number]) for number in own}
        if sum(sizes[number] for number in missing) < _SHARED_OUT_FROM_BYTES:
            workers = workers._replace(processes=workers.processes or 1)
        bad_records = 0
        for number, shard in run_tasks("Packing", work, sizes, missing, workers):
            self._shards[number] = shard
            if (bad_records := bad_records + len(shard.bad_records)) > self.packing.max_bad_records:
                raise too_many_bad_records(self.packing.max_bad_records, self._bad_record(number))
        return len(own) - len(missing)

    def _bad_record(self, number: int) -> str:
        """Returns the error of a task's last bad record, while the tasks before it may not yet be done."""
        file, unit, at, cause = self._shards[number].bad_records[-1]
        return f"{self.packing.files[file]}, {unit} {at + self.tasks[number][0].lines_above()}{cause}"

    def finish(self, done_before: int) -> Packed:
        """Checks what only all the tasks together show, and writes the manifest."""
        self._read_markers(range(len(self.tasks)))
        if missing := [number for number in range(len(self.tasks)) if number not in self._shards]:
            return Packed(len(self.tasks), done_before, missing)
        shards = [self._shards[number] for number in range(len(self.tasks))]
        listed = list(_listed(self.tasks, shards))
        bad = [
            (file, unit, at + entry.lines_before, cause)
            for shard, entry in zip(shards, listed)
            for file, unit, at, cause in shard.bad_records
        ]
        errors = [f"{self.packing.files[file]}, {unit} {at}{cause}" for file, unit, at, cause in bad]
        if len(errors) > self.packing.max_bad_records:
            raise too_many_bad_records(self.packing.max_bad_records, errors[self.packing.max_bad_records])
        _check_totals(self.packing, shards)
        tokens, documents = sum(shard.tokens for shard in shards), sum(shard.documents for shard in shards)
        manifest = {
            "loaderspec_corpus_version": SHARD_VERSION,
            **self.packing.tokenizer.attributes,
            "dtype": self.packing.tokenizer.dtype.name,
            "tokens": tokens,
            "documents": documents,
            "settings": self._settings,
            "inputs": self._inputs,
            "bad_records": [f"{self.packing.names[file]}, {unit} {at}{cause}" for file, unit, at, cause in bad],
            "shards": [entry._asdict() for entry in listed],
        }
        self._remove_leftovers()
        _keep_or_write(self.folder.file(VOCABULARY_FILE), self.packing.tokenizer.vocabulary.decode() or "null")
        _keep_or_write(self.folder.file(MANIFEST), json.dumps(manifest, indent=1) + "\n")
        return Packed(len(shards), done_before, (), tokens, documents, errors)

    def _remove_leftovers(self) -> None:
        """Removes what an earlier plan with more tasks, or a killed worker, has left."""
        markers = {marker_name(number, stamp) for number, stamp in enumerate(self.stamps)}
        shards = set(map(shard_name, range(len(self.tasks))))
        _remove(
            self._markers.file(name) for name in self._markers.names_now() - markers if name.lstrip(".")[:6].isdecimal()
        )
        others = self.folder.names_now() - shards
        _remove(self.folder.file(name) for name in others if is_shard(name) or name.startswith(".shard-"))


def _either(parts: Sequence[Part]) -> str:
    return str(parts[0].file) if len(parts) == 1 else f"one of {listing(part.file for part in parts)}"


def _holds(shard: File, checksum: str) -> bool:
    return shard.exists() and checksum_of(shard.pieces()) == checksum


def _remove(files: Iterable[File]) -> None:
    for file in files:
        # Another element of a job array may be doing the same.
        with suppress(FileNotFoundError):
            file.remove()


def _keep_or_write(file: File, text: str) -> None:
    with suppress(MissingFileError, ChangedFileError):
        if file.read() == text.encode():
            return
    file.replace_text(text)


def _listed(tasks: Sequence[Sequence[Part]], shards: Sequence[Shard]) -> Iterator[Listed]:
    lines_before = 0
    for number, (parts, shard) in enumerate(zip(tasks, shards)):
        lines_before = lines_before if parts[0].start else 0
        yield Listed(
            shard_name(number), shard.size, shard.checksum, shard.offset, shard.tokens, shard.documents, lines_before
        )
        lines_before += shard.lines


def _check_totals(packing: Packing, shards: Sequence[Shard]) -> None:
    nulls, rows = Counter[int](), Counter[int]()
    for file, null_count, row_count in (found for shard in shards for found in shard.nulls):
        nulls[file], rows[file] = nulls[file] + null_count, rows[file] + row_count
    # A null is skipped as an empty text is. But if all are null, the text must be in another column.
    for file in (file for file in rows if 0 < nulls[file] == rows[file]):
        raise DataError(
            f"{packing.files[file]}: {packing.text_key!r} is null in all {rows[file]} rows. Set --text-key, or leave "
            "the file out."
        )
    tokens, documents, spelled, unknown = np.sum(
        [[s.tokens, s.documents, s.spelled, s.unknown] for s in shards], axis=0
    )
    refuse_many_spellings(packing.marking, spelled, documents)
    for file, unit, at, cause in (bad for shard in shards for bad in shard.bad_records if not tokens):
        raise DataError(f"No record is sound, so there is nothing to pack. {packing.files[file]}, {unit} {at}{cause}")
    if not tokens:
        raise DataError("The input holds no text, so there is nothing to pack. Check the files.")
    if tokens >= _FEWEST_JUDGED and unknown / tokens > TOO_MANY_UNKNOWN:
        raise DataError(
            f"{describe_unknown('The corpus', unknown / tokens)} Use a --tokenizer for this text's language."
        )
    if spelled and packing.marking.parses_specials is None:
        warn(
            f"The text spells a special token {spelled} times, and those stay text. If they are meant as the "
            "tokens themselves, pass --parse-specials."
        )
