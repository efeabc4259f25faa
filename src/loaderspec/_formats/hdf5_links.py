"""The other files that an HDF5 array may lie in. HDF5 reads zeros in place of a virtual dataset's missing source."""

import os

import h5py

from loaderspec._errors import DataError, MissingFileError, warn
from loaderspec._storage import File, Folder

_DEEPEST_NESTING = 16


def _lies_elsewhere(file: File, key: str) -> DataError:
    return DataError(f"{file}: {key!r} lies in other files, which HDF5 finds only on a disk. Name those, or copy all.")


def check_link(opened: h5py.File, file: File, key: str) -> None:
    link = opened.get(key, getlink=True)
    if file.is_remote and isinstance(link, h5py.ExternalLink):
        raise _lies_elsewhere(file, key)
    if isinstance(link, h5py.ExternalLink) and opened.get(key) is None:
        raise MissingFileError(
            f"{file}: {key!r} is a link to {link.path} in {link.filename}, which is gone. Restore it."
        )


def linked_files(dataset: h5py.Dataset, file: File, depth: int = 0) -> list[File]:
    """Returns the pinned source files of a virtual dataset, and refuses one that is missing."""
    if file.is_remote and (dataset.is_virtual or dataset.external):
        raise _lies_elsewhere(file, dataset.name)
    if not dataset.is_virtual:
        return []
    if depth > _DEEPEST_NESTING:
        raise DataError(f"{file}: virtual datasets are nested more than {_DEEPEST_NESTING} deep, or in a circle.")
    properties, found = dataset.id.get_create_plist(), []
    places = range(properties.get_virtual_count())
    sources = [(properties.get_virtual_filename(at), properties.get_virtual_dsetname(at)) for at in places]
    for name, key in dict.fromkeys(sources):
        # Such a name stands for however many numbered sources there are.
        if "%b" in name + key:
            continue
        source = file if name == "." else _source_file(name.replace("%%", "%"), file)
        try:
            with source.reading(), h5py.File(source.local_path(), "r") as opened:
                found += [source, *linked_files(opened[key.replace("%%", "%")], source, depth + 1)]
        except DataError:
            raise
        except (KeyError, OSError) as error:
            raise DataError(
                f"{file}: {dataset.name} takes rows from {key!r} in {source}, which cannot be read ({error}). "
                "Restore it."
            ) from error
    return list(dict.fromkeys(found))


def _source_file(name: str, virtual: File) -> File:
    """Looks for a source where HDF5 does. Its last resort is the working folder, which may hold an unrelated file."""
    is_absolute = name.startswith("/")
    relative = File(name).name if is_absolute else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(virtual.parent)).split(os.pathsep)
    places = [File(name)] if is_absolute else []
    places += [*(Folder(prefix).file(relative) for prefix in prefixes if prefix), virtual.sibling(relative)]
    source = next((place for place in places if place.exists()), None)
    if source is None and File(relative).exists():
        source = File(relative).absolute()
        warn(
            f"{virtual} takes rows from {name}, which HDF5 finds only by the working folder, as {source}. So that this "
            f"does not depend on where the run starts, put it at {places[-1]}."
        )
    if source is None:
        raise MissingFileError(
            f"{virtual} is a virtual dataset that takes rows from {name}, which is not at {places[-1]}. Put it there."
        )
    return source.pinned()
