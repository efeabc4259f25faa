"""The public names, signatures and commands as plain values, and what counts as breaking them."""

import inspect
from importlib import import_module

import click

from loaderspec.cli import main

DATASETS = [
    *("bert", "bucketed", "cifar10", "classification", "hdf5", "hdf5_images", "huggingface", "imagefolder"),
    *("mixture", "mnist", "stream", "synthetic", "t5", "tabular", "tokens", "translation"),
]
MODELS = ["classifiers", "huggingface", "tabular_mlp", "tiny_gpt", "tiny_translator"]
MODULES = [
    *("loaderspec", "loaderspec.specs", "loaderspec.callbacks", "loaderspec.trainer"),
    *(f"loaderspec.datasets.{name}" for name in DATASETS),
    *(f"loaderspec.models.{name}" for name in MODELS),
]
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__")
REQUIRED = "required"


def parameters_of(function):
    """Each parameter's kind and default, by name, in order."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        text = REQUIRED if default is parameter.empty else default.__name__ if callable(default) else repr(default)
        found[name] = f"{parameter.kind.name.lower()} {text}"
    return found


def shape_of(item):
    """A function's or a class's parameters, or else a word for what it is."""
    if isinstance(item, property) and item.fset:
        return "settable"
    if inspect.isclass(item) and issubclass(item, Exception):
        return "exception"
    return parameters_of(item) if callable(item) else "attribute"


def members_of(cls):
    """The public names that this package's classes give `cls`, not those that it has from another library."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("loaderspec")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_") or name in PROTOCOLS})


def look_up(module, path):
    """The shape of "name" or "Class.member", or None if the module does not offer it."""
    name, _, member = path.partition(".")
    if name not in module.__all__:
        return None
    item = getattr(module, name)
    if not member:
        return shape_of(item)
    if not hasattr(item, member):
        return None
    # Python calls these itself, so their parameters' names are nobody's concern.
    return "attribute" if member in PROTOCOLS else shape_of(getattr(item, member))


def signatures_of(module_name):
    module, paths = import_module(module_name), []
    for name in module.__all__:
        item = getattr(module, name)
        paths += [name, *(f"{name}.{member}" for member in (members_of(item) if inspect.isclass(item) else ()))]
    return {path: look_up(module, path) for path in paths}


def breaks(released, current):
    """The ways in which code written for the `released` shape could fail, or mean something else, on `current`."""
    if current is None:
        return ["is gone"]
    if isinstance(released, str) or isinstance(current, str):
        return [] if released == current or (released, current) == ("attribute", "settable") else [f"is now {current}"]
    old, new = ({name: text.split(" ", 1) for name, text in shape.items()} for shape in (released, current))
    old_order, new_order = ([name for name in shape if shape[name][0].startswith("positional")] for shape in (old, new))
    found = [] if new_order[: len(old_order)] == old_order else [f"takes {new_order} by position, not {old_order}"]
    for name, (kind, default) in old.items():
        if kind.startswith("var_"):
            if kind not in [other for other, _ in new.values()]:
                found.append(f"lost its {kind} parameter")
        elif name not in new or new[name][0] not in (kind, "positional_or_keyword"):
            found.append(f"lost {name} as {kind}")
        elif default not in (REQUIRED, new[name][1]):
            found.append(f"changed the default of {name} from {default} to {new[name][1]}")
    for name, (kind, default) in new.items():
        if name not in old and default == REQUIRED and not kind.startswith("var_"):
            found.append(f"now requires {name}")
    return found


def commands():
    """For each command, its flags under every spelling and its arguments by place."""
    root, found = click.Context(main, **main.context_settings), {}
    subcommands = {f"loaderspec {name}": main.get_command(root, name) for name in main.list_commands(root)}
    for name, command in {"loaderspec": main, **subcommands}.items():
        found[name], place = {}, 0
        for parameter in command.get_params(click.Context(command, root)):
            facts = parameter.to_info_dict()
            kept = {key: facts[key] for key in ("required", "nargs", "multiple")}
            if isinstance(parameter, click.Argument):
                place += 1
                found[name][f"argument {place}"] = kept
            else:
                kept |= {"is_flag": facts["is_flag"], "default": None if facts["is_flag"] else facts["default"]}
                found[name] |= dict.fromkeys(parameter.opts + parameter.secondary_opts, kept)
    return found
