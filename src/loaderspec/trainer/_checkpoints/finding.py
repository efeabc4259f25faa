"""Autoresume: choosing among the checkpoints on the disk, with the loggers, and in Composer's other stores."""

from pathlib import Path
from typing import Any, NamedTuple

from composer.callbacks import CheckpointSaver
from composer.core import State
from composer.loggers import Logger
from composer.utils import dist

from loaderspec._errors import DataError, warn
from loaderspec.trainer._checkpoints.bucket import none_whole
from loaderspec.trainer._checkpoints.files import is_whole, point_link, repair_latest
from loaderspec.trainer._checkpoints.names import Names
from loaderspec.trainer._checkpoints.stores import CheckpointStore
from loaderspec.trainer._checkpoints.together import on_first_rank, patiently_together, together


class _Candidate(NamedTuple):
    path: Path
    remote_name: str
    # Whether rank 0 has found it whole on its disk.
    is_local: bool = False


class Autoresume:
    def __init__(self, saver: CheckpointSaver, state: State, logger: Logger, progress_bar: bool) -> None:
        self._saver, self._state, self._names = saver, state, Names(saver, state)
        self._is_sharded = state.fsdp_sharded_state_dict_enabled
        self._latest = (saver.latest_remote_file_name or saver.latest_filename).format(state).lstrip("/")
        uploader = saver.remote_uploader
        self._buckets = [CheckpointStore(uploader.remote_backend, self._is_sharded, progress_bar)] if uploader else []
        self._stores = self._buckets + [
            CheckpointStore(item, self._is_sharded, progress_bar) for item in logger.destinations
        ]

    def find(self) -> Path | None:
        """Returns the newest checkpoint that every machine has or can fetch, and points the `latest` link at it."""
        if self._is_sharded and self._buckets:
            # Composer reads these straight from the bucket, each rank only its part.
            on_first_rank(lambda: self._repair_pointer(self._buckets[0]))
            return None
        with patiently_together("look for a checkpoint"):
            found: Any = self._search() if dist.get_global_rank() == 0 else None
        link, candidates, fault = dist.all_gather_object(found)[0]
        for candidate in candidates:
            if (lacking := self._rank_without(candidate, link)) is None:
                return candidate.path
            if candidate.is_local:
                fault = f"Rank {lacking} cannot see {candidate.path}. Use a save_folder that all machines share."
            if candidate.path != link and dist.get_global_rank() == 0:
                warn(f"Rank {lacking} cannot get all of {candidate.remote_name}.")
        if fault is not None:
            raise DataError(fault)
        return None

    def _search(self) -> tuple[Path, list[_Candidate], str | None]:
        """Returns the `latest` link, the candidates, and the error to raise if none can be had but there was a run."""
        link, names = Path(self._saver.latest_filename.format(self._state)).absolute(), self._names
        try:
            path, fault = repair_latest(names.of_both_kinds("local"), link), None
        except DataError as error:
            path, fault = None, str(error)
        # The disk may be behind the bucket, if the job has run elsewhere since. Loggers only hold copies.
        held = self._held_by(self._stores if path is None else self._buckets)
        candidates = [] if path is None else [_Candidate(path, names.remote_name_of(path), is_local=True)]
        candidates += [_Candidate(names.path_of(name), name) for name in held]
        candidates.sort(key=lambda candidate: names.remote.clock(candidate.remote_name), reverse=True)
        if path is None and not self._is_sharded:
            # A logger may know the latest one by that name, and no other.
            candidates.append(_Candidate(link, self._latest))
        return link, candidates, fault or (str(none_whole(held[0])) if held else None)

    def _held_by(self, stores: list[CheckpointStore]) -> list[str]:
        """Returns the names of the checkpoints that the stores hold, newest first."""
        names = []
        for store in stores:
            pointed = store.pointed_at(self._latest)
            listed = store.listed(self._names.remote)
            if pointed is not None and self._saver.overwrite:
                # Later ones may belong to a run that this one has been overwriting.
                listed = [name for name in listed if self._names.remote.clock(name) < self._names.remote.clock(pointed)]
            names += listed if pointed is None else [pointed, *listed]
        return sorted(dict.fromkeys(names), key=self._names.remote.clock, reverse=True)

    def _rank_without(self, candidate: _Candidate, link: Path) -> int | None:
        """Has each machine fetch the checkpoint if need be, and returns the first rank that still lacks it."""
        path = candidate.path
        with patiently_together(f"download {candidate.remote_name}"):
            is_here = dist.get_local_rank() > 0 or (path.exists() if candidate.is_local else is_whole(path))
            is_here = is_here or any(store.download(candidate.remote_name, path) for store in self._stores)
        found = dist.all_gather_object(is_here and path.exists())
        if not all(found):
            return found.index(False)
        with together():
            if dist.get_local_rank() == 0 and link.resolve() != path.resolve():
                point_link(link, path)
        return None

    def _repair_pointer(self, bucket: CheckpointStore) -> None:
        pointed, held = bucket.pointed_at(self._latest), self._held_by([bucket])
        newest = next(filter(bucket.has_every_shard, held), None)
        if newest is None and pointed is not None:
            raise none_whole(pointed)
        if newest is not None and newest != pointed:
            bucket.point(self._latest, newest)
