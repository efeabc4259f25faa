"""The rules of .importlinter catch what they are meant to. `make lint` runs them on the source itself."""

import os
import shutil
import subprocess

import pytest
from support import ROOT

LINTER = ROOT / ".venv/linter/bin/lint-imports"


@pytest.mark.skipif(not LINTER.exists(), reason="`make lint` installs import-linter")
@pytest.mark.parametrize(
    ("module", "line", "rule"),
    [
        ("specs/_runtime/loader.py", "from loaderspec import datasets", "Imports run one way"),
        ("_formats/arrays.py", "from loaderspec.datasets import tokens", "Imports run one way"),
        ("datasets/tokens.py", "from ..trainer import Trainer", "Imports run one way"),
        ("datasets/_text/pairs.py", "import loaderspec.callbacks", "Only the Trainer and the config use the callbacks"),
        (
            "callbacks/_monitor.py",
            "import loaderspec._storage",
            "Only the datasets, the config and the Trainer read files",
        ),
        ("specs/_order/base.py", "import loaderspec.specs._contract", "Within specs too, imports run one way"),
        ("datasets/split.py", "import composer.core", "Only the plugin, the models and the config import Composer"),
        ("_storage/file.py", "import loaderspec.specs._batch", "Storage imports no torch"),
        ("_storage/file.py", "import loaderspec._storage.remote", "No imports run in a circle"),
        ("datasets/_text/dataset.py", "import loaderspec.datasets._text.pairs", "No imports run in a circle"),
        (
            "datasets/_text/dataset.py",
            "from loaderspec.datasets._text import Pairs",
            "No package reaches past another's __init__",
        ),
        ("datasets/hdf5.py", "from pathlib import Path", "Data is reached through File and Folder"),
        ("datasets/bert.py", "import loaderspec.datasets._text.masking", "No package reaches past another's __init__"),
        ("cli/_ranks.py", "from loaderspec.config._yaml import RECIPES", "No package reaches past another's __init__"),
    ],
)
@pytest.mark.slow_except("specs/*")
def test_a_planted_import_breaks_its_rule(tmp_path, module, line, rule):
    shutil.copytree(ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "src/loaderspec" / module).open("a") as file:
        file.write(f"\n\ndef planted():\n    {line}\n")
    variables = {**os.environ, "PYTHONPATH": str(tmp_path / "src"), "COLUMNS": "200"}
    result = subprocess.run([LINTER, "--no-cache"], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"{rule} BROKEN" in result.stdout
