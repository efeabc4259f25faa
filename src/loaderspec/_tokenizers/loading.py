"""Loading a Hugging Face tokenizer, and what all who use one need to know."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from loaderspec._errors import DataError, import_extra
from loaderspec._storage import File

_Item = TypeVar("_Item")
# A tokenizer needs about a hundred bytes of memory for each character, so longer texts are given to it in stretches.
STRETCH_CHARACTERS = 1 << 19
# A tokenizer gives one <unk> for a whole run of letters, so text in another script comes to less than half.
TOO_MANY_UNKNOWN = 0.4


def batched(items: Iterable[_Item], size_of: Callable[[_Item], int], most: int) -> Iterator[list[_Item]]:
    """Groups items into lists, each of which ends once its size reaches `most`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        # Even an empty item takes room.
        if (size := size + size_of(item) + 64) >= most:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def load_tokenizer(tokenizer: Any) -> Any:
    """Loads a tokenizer from a name, a path, or a mapping of `name` and settings. A tokenizer is returned as it is."""
    settings = dict(tokenizer) if isinstance(tokenizer, Mapping) else {"name": tokenizer}
    tokenizer = settings.pop("name", None)
    if not isinstance(tokenizer, (str, os.PathLike)):
        return tokenizer
    transformers = import_extra("transformers", "text")
    try:
        if File(tokenizer).exists():
            return transformers.PreTrainedTokenizerFast(tokenizer_file=File(tokenizer).local_path(), **settings)
        return transformers.AutoTokenizer.from_pretrained(str(tokenizer), **settings | {"trust_remote_code": False})
    except Exception as error:
        raise DataError(
            f"Cannot load the tokenizer {str(tokenizer)!r}: {str(error).strip().splitlines()[0]} "
            "Give a Hugging Face name, a saved tokenizer's folder or a tokenizer.json."
        ) from error


def special_tokens(tokenizer: Any) -> tuple[str, ...]:
    return tuple(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)


def spellings_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, tokens)) or "(?!)")


def special_spellings(tokenizer: Any) -> re.Pattern[str]:
    return spellings_of(special_tokens(tokenizer))


def tokens_in_order(ids: Mapping[str, int]) -> tuple[str | None, ...]:
    """Returns each id's token, which is the first if several share the id, or None for an id that has none."""
    tokens = {index: token for token, index in reversed(list(ids.items()))}
    return tuple(map(tokens.get, range(max(tokens, default=-1) + 1)))


def describe_unknown(place: str, share: float) -> str:
    return f"{place}: about {share:.0%} of the tokens are <unk>, from which a model learns nothing."
