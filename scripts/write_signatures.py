"""Rewrite docs/datasets.md from each dataset module's `spec`."""

import ast
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
PAGE = ROOT / "docs/datasets.md"
OPENING = """# Every dataset's options

Look here for what a dataset takes. Each is `loaderspec.datasets.<name>.spec` in Python, and `name: <name>` in a YAML,
with the arguments under `dataset`. `scripts/write_signatures.py` writes this page from the code.
"""


def section(path):
    [spec] = [node for node in ast.parse(path.read_text()).body if getattr(node, "name", None) == "spec"]
    given = spec.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    lines = list(map(parameter, given.args, defaults)) + ["*"] * bool(given.kwonlyargs)
    lines += map(parameter, given.kwonlyargs, given.kw_defaults)
    summary, _, arguments = ast.get_docstring(spec).partition("\n\nArgs:\n")
    signature = "".join(f"    {line},\n" for line in lines)
    return f"## {path.stem}\n\n{summary}\n\n```text\nspec(\n{signature})\n```\n{as_list(arguments)}"


def parameter(argument, default):
    return ast.unparse(argument) + ("" if default is None else f" = {ast.unparse(default)}")


def as_list(arguments):
    entries = arguments.replace("\n        ", " ").splitlines()
    named = (entry.strip().partition(": ") for entry in entries)
    return "".join(f"\n- `{names}`: {meaning}" for names, _, meaning in named) + "\n" * bool(entries)


def page():
    return "\n".join([OPENING, *map(section, sorted((ROOT / "src/loaderspec/datasets").glob("[a-z]*.py")))])


if __name__ == "__main__":
    PAGE.write_text(page())
