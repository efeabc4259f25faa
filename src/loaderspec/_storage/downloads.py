"""Finding a published dataset's files on disk, and fetching them when asked."""

from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

from loaderspec._errors import DataError, MissingFileError
from loaderspec._storage.file import File, Folder


def find_published(root: Folder, folders: Sequence[str], names: Sequence[str]) -> File | None:
    places = (root.folder(folder).file(name) for folder in folders for name in names)
    return next((place for place in places if place.exists()), None)


def missing(root: Folder, name: str) -> MissingFileError:
    return MissingFileError(f"{root} has no {name}. Check the path, or set download=True.")


def fetch(urls: Sequence[str], target: Folder, download: Callable[[str, str], object]) -> None:
    """From the first mirror that works, by `download(url, folder)`, which checks and perhaps unpacks it.

    Ranks take turns, and a file that is already whole is not fetched again.
    """
    if target.is_remote:
        raise DataError(f"download=True needs a local folder, not {target}. Upload the files there yourself.")
    folder = Path(str(target))
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".download.lock"):
        for url in urls:
            archive = folder / url.rpartition("/")[2]
            staging = folder / ".unfinished"
            try:
                if not archive.exists():
                    download(url, str(staging))
                    for item in sorted(staging.iterdir(), key=lambda item: item.name == archive.name):
                        item.replace(folder / item.name)
                    staging.rmdir()
                return
            except (OSError, RuntimeError) as error:
                cause = error
    raise DataError(f"Cannot download {url}: {cause}. Fetch it yourself into {folder}.")
