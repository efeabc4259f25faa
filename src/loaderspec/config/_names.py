"""Finding what a `name` in a YAML stands for: a built-in, or `package.module:function`."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from loaderspec._errors import DataError, suggest
from loaderspec.config._signatures import Signature, exported_names, live_signature, static_signature

_PACKAGE = Path(__file__).parent.parent
_FOUNDRY = "loaderspec.config.dialects.foundry"
# LLM Foundry's names, where they are not the class's.
_ALIASES = {
    "cosine_with_warmup": "cosine_annealing_with_warmup",
    "linear_decay_with_warmup": "linear_with_warmup",
    "in_memory_logger": "in_memory",
}


class Target(NamedTuple):
    """Where a function or a class is found. A built-in one's signature is read without importing its module."""

    module: str
    attribute: str
    is_built_in: bool

    def load(self) -> Any:
        cannot_load = f"Cannot load {self.module}:{self.attribute}"
        try:
            found = import_module(self.module)
        except ImportError as error:
            raise DataError(
                f"{cannot_load}: {error}. Modules are looked for in the working folder, beside the YAML file and "
                "among the installed packages."
            ) from error
        for name in self.attribute.split("."):
            if not hasattr(found, name):
                public = [each for each in dir(found) if not each.startswith("_")]
                raise DataError(f"{cannot_load}: there is no {name!r} in it. {suggest(name, public)}")
            found = getattr(found, name)
        if not callable(found):
            raise DataError(f"{cannot_load}: it is a {type(found).__name__}. Name a function that returns it.")
        return found

    def signature(self) -> Signature:
        return static_signature(self.module, self.attribute) if self.is_built_in else live_signature(self.load())


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", name).lower()


def _classes(module: str, suffix: str = "", skip: str = "$^") -> dict[str, Target]:
    """Returns a module's exported classes whose names end in `suffix`, by their YAML names, which leave it out."""
    names = [name for name in exported_names(module) if name[0].isupper() and not re.search(skip, name)]
    return {_snake(name.removesuffix(suffix)): Target(module, name, True) for name in names if name.endswith(suffix)}


@cache
def built_ins(kind: str) -> dict[str, Target]:
    """Returns everything of a kind, such as "dataset" or "optimizer", that a YAML can name without a module."""
    modules = [f"loaderspec.{kind}s.{path.stem}" for path in sorted((_PACKAGE / f"{kind}s").glob("[a-z]*.py"))]
    if kind == "dataset":
        return {module.rpartition(".")[2]: Target(module, "spec", True) for module in modules}
    if kind == "model":
        return {name: Target(module, name, True) for module in modules for name in exported_names(module)}
    if kind == "transform":
        return _classes("loaderspec.datasets.tabular", skip="^Loader")
    if kind == "optimizer":
        lion = {"decoupled_lionw": Target(f"{_FOUNDRY}.lion", "DecoupledLionW", True)}
        return _classes("torch.optim", skip="^Optimizer") | _classes("composer.optim", skip="Scheduler") | lion
    if kind == "scheduler":
        old = Target("loaderspec.config.dialects.composer_0_3.schedule", "OldSchedule", True)
        ours = _classes("loaderspec.trainer", "Scheduler")
        return _classes("composer.optim", "Scheduler", skip="^Composer") | ours | {"composer_0_3": old}
    if kind == "algorithm":
        return _classes("composer.algorithms", skip="Transform$|2d$")
    if kind == "callback":
        exporter = {"hf_checkpointer": Target(f"{_FOUNDRY}.checkpointer", "HuggingFaceCheckpointer", True)}
        return _classes("composer.callbacks") | _classes("loaderspec.callbacks", skip="^SpecCallback") | exporter
    if kind == "logger":
        return _classes("composer.loggers", "Logger", skip="^Logger") | _classes("composer.loggers", skip="Logger")
    return {}


def find(kind: str, name: Any, place: str) -> Target:
    """Looks up a name, in any case and with or without underscores. `place` is the key that errors mention."""
    if not isinstance(name, str):
        raise DataError(f"{place}: expected a name, not {name!r}. {suggest('', built_ins(kind))}")
    if match := re.fullmatch(r"(\w[\w.]*):([\w.]+)", name):
        return Target(match[1], match[2], False)
    known = built_ins(kind)
    loosely = {key.replace("_", ""): target for key, target in known.items()}
    if (target := loosely.get(_ALIASES.get(name, name).lower().replace("_", ""))) is None:
        choices = [*known, *(alias for alias, real in _ALIASES.items() if real in known)]
        hint = f"{suggest(name, choices, most=40)} " if choices else ""
        raise DataError(f"{place}: there is no {kind} {name!r}. {hint}Name your own as package.module:function.")
    return target
