"""Only `loaderspec._composer` uses what is private to Composer, and its docstring lists all that it uses."""

import ast
import importlib
import inspect
import re
from functools import cache
from pathlib import Path

import composer
import pytest

import loaderspec
from loaderspec import _composer

SOURCE = Path(loaderspec.__file__).parent
# The packages that .importlinter lets import Composer.
PACKAGES = "callbacks", "config", "models", "trainer"
# torch has these names too, and its own are meant.
TORCHS = {"_handle", "_use_orig_params", "_version"}


def defined_in(text):
    found = re.findall(r"(?:def|class) (_[a-zA-Z]\w*)|(?:^ *|self\.)(_[a-zA-Z]\w*)(?::.*)? = ", text, re.MULTILINE)
    return {function or attribute for function, attribute in found}


@cache
def composers_text():
    return "\n".join(path.read_text() for path in Path(composer.__file__).parent.rglob("*.py"))


@cache
def composers_names():
    return defined_in(composers_text()) - TORCHS


def inherited_names(cls):
    bases = [base for base in getattr(cls, "__mro__", ()) if base.__module__.startswith("composer.")]
    return {name for base in bases for name in defined_in(inspect.getsource(base))}


def uses_in(text, namespace):
    """The private names of Composer's that a module uses, and the names that it patches in Composer."""
    tree, found = ast.parse(text), set()
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "composer":
            imported |= {alias.asname or alias.name for alias in node.names}
            found |= {alias.name for alias in node.names if alias.name.startswith("_")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            found |= {node.attr} & composers_names()
            is_assigned = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) in imported
            found |= {node.attr} if is_assigned else set()
        elif isinstance(node, ast.ClassDef):
            own = {getattr(part, "attr", getattr(part, "name", None)) for part in ast.walk(node)}
            found |= own & inherited_names(namespace.get(node.name))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("patch", "patch.object", "getattr", "setattr"):
            words = [item.value for item in node.args[:2] if isinstance(getattr(item, "value", None), str)]
            is_composers = ast.unparse(node.args[0]).strip("'").partition(".")[0] in {"composer", *imported}
            names = {word.rpartition(".")[2] for word in words}
            found |= names if is_composers and ast.unparse(node.func) != "getattr" else names & composers_names()
    return found


def uses_by_file(*packages):
    uses = {}
    for path in (path.relative_to(SOURCE) for package in packages for path in (SOURCE / package).rglob("*.py")):
        text = (SOURCE / path).read_text()
        module = importlib.import_module(
            ".".join(["loaderspec", *path.with_suffix("").parts]).removesuffix(".__init__")
        )
        uses[path.as_posix()] = uses_in(text, vars(module))
    return {path: names for path, names in uses.items() if names}


def test_no_other_package_uses_what_is_private_to_composer():
    assert uses_by_file(*PACKAGES) == {}


def test_the_package_lists_what_it_uses_and_composer_still_has_it():
    heads = re.findall(r"^    (\w+(?:, \w+)*):", _composer.__doc__, re.MULTILINE)
    listed = {name for head in heads for name in head.split(", ")}
    assert set().union(*uses_by_file("_composer").values()) <= listed
    assert listed <= set(re.findall(r"\w+", composers_text()))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("state.device._device", "_device"),
        ("from composer.optim.scheduler import _convert_time", "_convert_time"),
        ("class Trainer(Base):\n    def _train_loop(self): ...", "_train_loop"),
        ("class Trainer(Base):\n    def fit(self): self._original_model", "_original_model"),
        ("patch.object(sam, '_grad_norm', norm)", "_grad_norm"),
        ("patch('composer.core.state.StateDictOptions', options)", "StateDictOptions"),
        ("from composer.utils import checkpoint\npatch.object(checkpoint, 'load_checkpoint', load)", "load_checkpoint"),
        ("from composer.utils import checkpoint\ncheckpoint.load_checkpoint = load", "load_checkpoint"),
    ],
)
def test_a_planted_use_is_found(text, name):
    assert uses_in(text, {"Trainer": loaderspec.Trainer}) == {name}
