"""A user's function that returns a spec, named in a YAML as `module:function`."""

import json
import sys

import pytest
import yaml
from support import commanded

from loaderspec import DataError
from loaderspec.config import load_config

MODULE = """
import enum
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Optional

import torch
from composer.models import ComposerClassifier

from loaderspec import DataloaderSpec

Kind = Literal["near", "far", -1]
Tree = list["Tree"] | int
ROWS = [1, 2]


class Colour(enum.Enum):
    RED = "red"


class Points(torch.utils.data.Dataset):
    def __init__(self, first, size):
        self.first, self.size = first, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([(self.first + index) / 100, index % 2]), index % 2


def spec(
    path: Path,
    *,
    size: Annotated[int, "rows"] = 16,
    kind: Kind = "near",
    weights: Optional[list[float]] = None,
    tree: Tree = 0,
    colour: Colour = Colour.RED,
    change: Callable[[int], int] = int,
    shuffle: bool = True,
    unchecked=None,
) -> DataloaderSpec:
    return DataloaderSpec(Points(change(int(path.read_text())), size), drop_last=False, shuffle=shuffle)


def around(inner: DataloaderSpec) -> DataloaderSpec:
    return inner


def model():
    return ComposerClassifier(torch.nn.Linear(2, 2), num_classes=2)
"""


def block(name, **dataset):
    return {"name": name, "dataset": dataset}


def own(path="first.txt", **options):
    return block("own_points:spec", path=path, **options)


@pytest.fixture(params=["", "from __future__ import annotations\n"], ids=["objects", "text"])
def write(request, tmp_path, monkeypatch):
    """Writes a YAML beside the user's module, whose annotations are objects or text, and returns its path."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_points.py").write_text(request.param + MODULE)

    def write(**keys):
        base = {"global_train_batch_size": 4, "max_duration": "2ba", "model": {"name": "own_points:model"}}
        (tmp_path / "a.yaml").write_text(yaml.safe_dump(base | keys))
        return str(tmp_path / "a.yaml")

    yield write
    sys.modules.pop("own_points", None)


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (own(sise=3), "dataset.sise: unknown key. Did you mean 'size'"),
        (block("own_points:spec"), "dataset.path is required"),
        (own(path=3), "path: expected Path, not 3"),
        (own(size="many"), "size: expected .*int.*, not 'many'"),
        (own(kind="neer"), r"kind: expected Literal\['near', 'far', -1\], not 'neer'"),
        (own(weights=["a"]), r"weights: expected .*list\[float\]"),
        (own(tree="oak"), "tree: expected list"),
        (own(colour="red"), "colour: expected Colour, not 'red'"),
        (own(change="abs"), "change: expected Callable"),
        (block("own_points:around", inner="tokens"), "inner: expected a loader block with `name` and `dataset`"),
        (block("own_points:spek"), "Cannot load own_points:spek.*Did you mean 'spec'"),
        (block("own_points:ROWS"), "it is a list. Name a function"),
    ],
)
def test_its_options_are_checked_by_its_signature_at_any_depth(write, inner, message):
    mixed = block("mixture", specs=[inner], weights=[1])
    for outer in inner, mixed, block("split", spec=mixed, fractions=[1], part=0):
        for keys in {"train_loader": outer}, {"train_loader": own(), "eval_loader": outer}:
            with pytest.raises(DataError, match=message):
                load_config(write(**keys))


def test_what_its_signature_allows_is_accepted(write):
    options = {"size": 3, "kind": -1, "weights": [1, 0.5], "tree": [[1]], "change": "operator:neg", "unchecked": [{}]}
    assert load_config(write(train_loader=own(**options)))["train_loader"] == own(**options)


@pytest.mark.parametrize("write", [""], indirect=True)
@pytest.mark.parametrize("nesting", ["none", "mixture", "split"])
@pytest.mark.slow_except("mixture-")
def test_every_command_runs_on_it(write, tmp_path, nesting):
    for name, first in {"first": 0, "second": 100, "held": 200}.items():
        (tmp_path / f"{name}.txt").write_text(str(first))
    training, held_out = {
        "none": (own(), own("held.txt", size=8)),
        "mixture": (
            block("mixture", specs=[own(), own("second.txt")], weights=[1, 1]),
            block("mixture", specs=[own("held.txt", size=8)], weights=[1]),
        ),
        "split": [block("split", spec=own(), fractions=[0.5, 0.5], part=part) for part in (0, 1)],
    }[nesting]
    keys = {"optimizer": {"name": "sgd", "lr": 0.1}, "save_folder": "run", "run_name": "a", "device": "cpu"}
    file = write(train_loader=training, eval_loader=held_out, progress_bar=False, **keys)
    assert "OK" in commanded(tmp_path, "verify", file)
    assert len(json.loads(commanded(tmp_path, "inspect", file, "--step=1", "--json"))["rows"]) == 4
    assert "Recommended" in commanded(tmp_path, "bench", file, "--seconds=0")
    assert "Trained 2 steps" in commanded(tmp_path, "train", file, ranks=2)
    assert "MulticlassAccuracy" in commanded(tmp_path, "eval", file)
    commanded(tmp_path, "predict", file, "--output=out.jsonl", ranks=2)
    assert [json.loads(line)["row"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == list(range(8))
