"""Finding a published dataset's files on disk, and fetching them when asked."""

from collections.abc import Callable, Sequence
from pathlib import Path

from loaderspec._errors import DataError, MissingFileError
from loaderspec._storage.atomic import cleared, put_contents_in_place
from loaderspec._storage.file import File, Folder
from loaderspec._storage.locks import locked


def find_published(root: Folder, folders: Sequence[str], names: Sequence[str]) -> File | None:
    """Returns the first file that has one of these names in one of these folders of `root`."""
    places = (root.folder(folder).file(name) for folder in folders for name in names)
    return next((place for place in places if place.exists()), None)


def missing(root: Folder, name: str) -> MissingFileError:
    return MissingFileError(f"{root} has no {name}. Check the path, or set download=True.")


def fetch(urls: Sequence[str], target: Folder, download: Callable[[str, str], object]) -> None:
    """Downloads a file from the first of `urls` that works. `download(url, folder)` also checks and may unpack it.

    Ranks take turns, and a file that is already whole is not fetched again.
    """
    if target.is_remote:
        raise DataError(f"download=True needs a local folder, not {target}. Upload the files there yourself.")
    folder = Path(str(target))
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".download.lock"):
        for url in urls:
            archive = url.rpartition("/")[2]
            try:
                if not (folder / archive).exists():
                    with cleared(folder / ".unfinished") as unfinished:
                        download(url, str(unfinished))
                        put_contents_in_place(unfinished, folder, last=archive)
                return
            except (OSError, RuntimeError) as error:
                cause = error
    raise DataError(f"Cannot download {url}: {cause}. Fetch it yourself into {folder}.")
