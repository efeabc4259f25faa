"""Finding a published dataset's files on disk, and fetching them when asked."""

import os
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from loaderspec._errors import DataError, MissingFileError


def find_published(path: str | os.PathLike[str], folders: Sequence[str], names: Sequence[str]) -> Path | None:
    places = (Path(path).expanduser() / folder / name for folder in folders for name in names)
    return next((place for place in places if place.is_file()), None)


def missing(path: str | os.PathLike[str], name: str) -> MissingFileError:
    return MissingFileError(f"{path} has no {name}. Check the path, or set download=True.")


def fetch(urls: Sequence[str], checksum: str, folder: Path, unpack: bool = False) -> None:
    """From the first mirror that works. Ranks take turns, and a file that is already whole is not fetched again."""
    from torchvision.datasets.utils import download_url, extract_archive

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".download.lock"):
        for url in urls:
            archive = folder / url.rpartition("/")[2]
            staging = folder / ".unfinished"
            try:
                if not archive.exists():
                    download_url(url, staging, md5=checksum)
                    if unpack:
                        extract_archive(staging / archive.name)
                    for item in sorted(staging.iterdir(), key=lambda item: item.name == archive.name):
                        item.replace(folder / item.name)
                    staging.rmdir()
                return
            except (OSError, RuntimeError) as error:
                cause = error
    raise DataError(f"Cannot download {url}: {cause}. Fetch it yourself into {folder}.")
