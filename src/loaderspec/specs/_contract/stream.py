"""Any iterable of samples, with one way to start it, to save its place and to go back there."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch.utils.data import IterableDataset

from loaderspec._errors import DataError
from loaderspec.specs._batch import Sample
from loaderspec.specs._contract.dataset import BuiltIn
from loaderspec.specs._contract.fingerprint import OPTIONS, digest, stated_facts
from loaderspec.specs._contract.traits import Traits, traits_of

SHUFFLE_BUFFER = 1024


class Stream(BuiltIn, IterableDataset[Sample]):
    """An iterable, or a function that returns one, and how to share and shuffle it."""

    def __init__(self, source: Any, sharded: bool = False, shuffle_buffer: int = SHUFFLE_BUFFER) -> None:
        self.source, self.sharded, self.shuffle_buffer = source, sharded, shuffle_buffer
        self._is_claimed = False

    @staticmethod
    def of(dataset: IterableDataset[Sample]) -> "Stream":
        return dataset if isinstance(dataset, Stream) else Stream(dataset)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self.source if isinstance(self.source, Iterable) else self.source())

    @property
    def traits(self) -> Traits:
        return traits_of(self.source)

    def fingerprint(self) -> dict[str, Any]:
        facts = stated_facts(self.source)
        if seeds := [step.generator.bit_generator.state for step in _shuffles(self._last_step)]:
            facts[OPTIONS] = {**facts.get(OPTIONS, {}), "the hash of the seed in its own shuffle()": digest(seeds)}
        return facts

    @property
    def size(self) -> int | None:
        try:
            return len(self.source) if isinstance(self.source, Sized) and not self.sharded else None
        except (TypeError, NotImplementedError):
            return None

    @property
    def owners(self) -> tuple[Any, Any]:
        """The object whose generators are seeded for each row, and the one whose are seeded once a pass.

        In a Hugging Face stream, only the functions that it maps over its rows can hold any.
        """
        return (None, self.source) if self._last_step is None else (self.source, None)

    def claim(self) -> None:
        """Refuses a second pass over an iterator, which would go on where it was left."""
        if isinstance(self.source, Iterator) and not self.has_state and not isinstance(self.source, IterableDataset):
            if self._is_claimed:
                raise DataError("A generator runs only once, and this one has begun. Pass the function that makes it.")
            self._is_claimed = True

    def announce_epoch(self, epoch: int) -> None:
        if hasattr(self.source, "set_epoch") and not any(map(_cuts_a_shuffle, _steps(self._last_step))):
            self.source.set_epoch(epoch)

    @property
    def has_state(self) -> bool:
        try:
            inspect.signature(self.source.state_dict).bind()
        except (AttributeError, TypeError):
            return False
        # The buffer of Hugging Face's shuffle() is not in its state.
        return hasattr(self.source, "load_state_dict") and not _shuffles(self._last_step)

    @property
    def _last_step(self) -> Any:
        """The last step of a Hugging Face stream, or None for any other."""
        return getattr(self.source, "_ex_iterable", None)

    @property
    def way_to_a_state(self) -> str:
        if _shuffles(self._last_step):
            return "leave out the stream's own shuffle(), whose buffer is not in its state, and set shuffle=True"
        return "give the stream state_dict() and load_state_dict()"

    def state(self) -> Any:
        return copy.deepcopy(self.source.state_dict())

    def starting_state(self) -> Any:
        """Returns the state with which `restore` rewinds the stream. Call it before reading."""
        # A Hugging Face stream reports where its last reader stopped, but starts over unless it is given a state.
        return self.state() if self.has_state and not hasattr(self.source, "cast_column") else None

    def restore(self, state: Any) -> None:
        if self.has_state:
            self.source.load_state_dict(copy.deepcopy(state))


def _steps(last: Any) -> Iterator[Any]:
    """Yields a step of a Hugging Face stream, and all the steps before it."""
    if last is not None:
        yield last
        for earlier in getattr(last, "ex_iterable", None), *getattr(last, "ex_iterables", ()):
            yield from _steps(earlier)


def _shuffles(last: Any) -> list[Any]:
    return [step for step in _steps(last) if type(step).__name__ == "BufferShuffledExamplesIterable"]


def _cuts_a_shuffle(step: Any) -> bool:
    """Whether a step cuts shuffled rows, so that another epoch would move rows from validation to training."""
    is_cut = type(step).__name__ in ("SkipExamplesIterable", "TakeExamplesIterable")
    return is_cut and any(hasattr(earlier, "shift_rngs") for earlier in _steps(step))
