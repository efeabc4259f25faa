"""A config's optimizer, with other settings for the parameters that `param_groups` names."""

import re
from typing import Any

from torch import nn

from loaderspec._errors import DataError, listing, suggest
from loaderspec.config._calls import PARAM_GROUPS, Call
from loaderspec.config.data import build

# LLM Foundry's name for it.
_PATTERN = "param_str_match"


def build_optimizer(call: Call, model: nn.Module) -> Any:
    options = dict(call.options)
    blocks, place = options.pop(PARAM_GROUPS, None) or [], f"{call.place}.{PARAM_GROUPS}"
    if not isinstance(blocks, list):
        raise DataError(f"{place}: expected a list of blocks, each with {_PATTERN} and its settings.")
    left, groups = dict(model.named_parameters()), []
    for number, block in enumerate(blocks):
        names = _matching(block, list(left), f"{place}.{number}")
        settings = {key: value for key, value in block.items() if key != _PATTERN}
        groups.append({**settings, "params": [left.pop(name) for name in names]})
    rest = [{"params": list(left.values())}] if left else []
    optimizer = build(call._replace(options=options), rest + groups if groups else model.parameters())
    for number, block in enumerate(blocks):
        # torch would keep any key, and ignore it.
        for key in block.keys() - optimizer.defaults.keys() - {_PATTERN}:
            raise DataError(f"{place}.{number}.{key}: unknown key. {suggest(key, optimizer.defaults)}")
    return optimizer


def _matching(block: Any, names: list[str], place: str) -> list[str]:
    pattern = block.get(_PATTERN) if isinstance(block, dict) else None
    if not isinstance(pattern, str):
        raise DataError(f"{place} needs {_PATTERN}: a regular expression that is searched for in parameters' names.")
    try:
        found = list(filter(re.compile(pattern).search, names))
    except re.error as error:
        raise DataError(f"{place}.{_PATTERN}: {pattern!r} is no regular expression ({error}). Correct it.") from None
    if not found:
        raise DataError(f"{place}: {pattern!r} matches none of the parameters that are left: {listing(names)}.")
    return found
