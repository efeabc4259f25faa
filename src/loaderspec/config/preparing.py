"""Making all that a config's datasets would make, into its prepared folder."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from loaderspec._errors import DataError
from loaderspec._storage import Folder, Preparation, UnfinishedError, hash_of, preparing
from loaderspec._tasks import Workers
from loaderspec.config._calls import dataset_call, nested_blocks
from loaderspec.config._holding_out import part_of_training
from loaderspec.config.data import eval_loaders, prepared_folder_of, seeded_spec, train_loader


def prepare(config: dict[str, Any], workers: Workers) -> dict[str, bool] | None:
    """Returns each entry that the run needs, and whether it had to be made.

    An element of a job array does its share of the training data's tasks, and returns None. The last to do so also
    does all the rest, such as evaluation data, and packing plans for data of several sources.
    """
    if (folder := prepared_folder_of(config)) is None:
        raise DataError("There is nowhere to prepare into. Set prepared_folder to a shared folder or a bucket's URL.")
    preparation = Preparation(folder, workers, is_for_others=True)
    element, elements = workers.share
    ended = Folder(folder).folder(f"array-{hash_of([config['train_loader'], elements])}")
    if elements > 1 and not _does_share(config, preparation):
        ended.file(str(element)).replace_text("")
        if not ended.names_now().issuperset(map(str, range(elements))):
            return None
    with preparing(Preparation(folder, workers._replace(share=(0, 1)), True, preparation.entries)):
        eval_loaders(config, train_loader(config).spec)
    ended.remove()
    return preparation.entries


def _does_share(config: dict[str, Any], preparation: Preparation) -> bool:
    """Does this element's tasks for each source, and returns whether all sources were then complete."""
    sources = list(_sources(part_of_training(config, is_held_out=False), "train_loader"))
    # Some things are not made in tasks. Elements begin at different sources, so that few make the same one.
    first, complete = preparation.workers.share[0] % len(sources), 0
    for block, place in sources[first:] + sources[:first]:
        with preparing(preparation), suppress(UnfinishedError):
            seeded_spec(config, block, place)
            complete += 1
    return complete == len(sources)


def _sources(block: Any, place: str) -> Iterator[tuple[Any, str]]:
    """Yields the blocks within a loader's that wrap no other, with their dotted paths."""
    inner = [found[1:] for found in nested_blocks(dataset_call(block, place)) if found[0] == "dataset"]
    yield from (source for each in inner for source in _sources(*each)) if inner else [(block, place)]
