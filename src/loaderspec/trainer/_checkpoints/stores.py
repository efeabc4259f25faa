"""Checkpoints that a logger or an object store holds."""

import tempfile
from contextlib import suppress
from pathlib import Path

from composer.loggers import LoggerDestination, RemoteUploaderDownloader
from composer.utils import ObjectStore, dist, get_file

from loaderspec._errors import writing
from loaderspec._storage import cleared, put_contents_in_place, put_in_place
from loaderspec.trainer._checkpoints.files import aside, is_whole
from loaderspec.trainer._checkpoints.names import NamePattern
from loaderspec.trainer._checkpoints.sharded import INDEX, shard_sizes

# How a store says that it lacks a file, or that it keeps none.
_ABSENT = (FileNotFoundError, NotImplementedError)


class CheckpointStore:
    """Reads checkpoints from one of Composer's object stores or loggers."""

    def __init__(self, source: ObjectStore | LoggerDestination, is_sharded: bool, progress_bar: bool) -> None:
        self._source = source.remote_backend if isinstance(source, RemoteUploaderDownloader) else source
        self._is_sharded, self._progress_bar = is_sharded, progress_bar

    def pointed_at(self, latest: str) -> str | None:
        """Returns the name that the pointer `latest` holds, or None if there is no such pointer."""
        is_bucket = isinstance(self._source, ObjectStore)
        with tempfile.TemporaryDirectory() as folder, suppress(*_ABSENT):
            # Not `get_file`, which would go on to fetch what it points at.
            download = self._source.download_object if is_bucket else self._source.download_file
            download(f"{latest}.symlink", f"{folder}/pointer", overwrite=True)
            return Path(folder, "pointer").read_text()
        return None

    def point(self, latest: str, name: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pointer").write_text(name)
            self._source.upload_object(f"{latest}.symlink", Path(folder, "pointer"))

    def listed(self, pattern: NamePattern) -> list[str]:
        """Returns the names of its checkpoints, or none if it cannot list them."""
        if not isinstance(self._source, ObjectStore):
            return []
        with suppress(*_ABSENT):
            names = self._source.list_objects(pattern.prefix)
            if self._is_sharded:
                names = [name.removesuffix(f"/{INDEX}") for name in names]
            return list(filter(pattern.matches, names))
        return []

    def has_every_shard(self, name: str) -> bool:
        with tempfile.TemporaryDirectory() as folder, suppress(*_ABSENT):
            self._get(f"{name}/{INDEX}", Path(folder, INDEX))
            sizes = shard_sizes(Path(folder))
            return sizes is not None and all(self._source.get_object_size(f"{name}/{s}") == sizes[s] for s in sizes)
        return False

    def download(self, name: str, path: Path) -> bool:
        """Returns whether the store had the whole checkpoint. Only then does `path` appear."""
        # Machines that share the folder each download a copy.
        own = aside(path).parent / f"from rank {dist.get_global_rank()}"
        try:
            with writing(path), suppress(*_ABSENT), cleared(own):
                self._get_checkpoint(name, unfinished := own / path.name)
                if not is_whole(unfinished):
                    return False
                if unfinished.is_dir():
                    put_contents_in_place(unfinished, path, last=INDEX)
                else:
                    put_in_place(unfinished, path)
                return True
            return False
        finally:
            with suppress(OSError):
                aside(path).parent.rmdir()

    def _get_checkpoint(self, name: str, path: Path) -> None:
        if not self._is_sharded:
            self._get(name, path)
            return
        self._get(f"{name}/{INDEX}", path / INDEX)
        for shard in shard_sizes(path) or ():
            self._get(f"{name}/{shard}", path / shard)

    def _get(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        get_file(name, str(path), self._source, overwrite=True, progress_bar=self._progress_bar)
