"""Imports run one way."""

import ast

import pytest
from support import ROOT

MAY_IMPORT = {
    "specs": set(),
    "datasets": {"specs"},
    "diagnostics": {"specs"},
    "models": {"composer"},
    "callbacks": {"specs", "composer"},
    "trainer": {"callbacks", "specs", "composer"},
    "config": {"trainer", "datasets", "specs", "composer"},
    "cli": {"config", "diagnostics", "datasets", "specs"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_beneath_it(package):
    names = set()
    for path in (ROOT / "src/loaderspec" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                names |= {module.removeprefix("loaderspec.").split(".")[0] for module in modules}
    assert names & {*MAY_IMPORT, "composer"} <= MAY_IMPORT[package] | {package}
