"""verify and inspect on whatever a Loader takes."""

import datetime
import itertools
import json
import threading

import numpy as np
import pytest
import scipy.sparse
import torch
from support import invoke, spec_of

from loaderspec import DataWarning, verify


def ragged(cells, layout):
    return torch.nested.nested_tensor([row[: 1 + int(row[0]) % 3] for row in cells], layout=layout)


class Box:
    def __init__(self, cells):
        self.cells, self.lock = cells, threading.Lock()


def objects(items):
    array = np.empty(len(items), object)
    array[:] = items
    return array


# Each makes a batch of a matrix with one row for each row.
FORMS = {
    "coo": torch.Tensor.to_sparse,
    "hybrid": lambda cells: cells.to_sparse(1),
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda cells: cells.to_sparse_bsr((2 - len(cells) % 2, 2)),
    "bsc": lambda cells: cells.to_sparse_bsc((2 - len(cells) % 2, 2)),
    "listed_sparse": lambda cells: {"rows": [row.to_sparse() for row in cells]},
    "nested": lambda cells: ragged(cells, torch.strided),
    "jagged": lambda cells: ragged(cells, torch.jagged),
    "bfloat16": lambda cells: cells.bfloat16().reshape(-1, 1, 2, 2),
    "float8": lambda cells: cells.to(torch.float8_e4m3fn),
    "nan": lambda cells: cells * torch.tensor([1, torch.nan, 1, 1]),
    "complex": lambda cells: (cells * torch.tensor([1j, torch.nan, 1, 1])).conj(),
    "quantized": lambda cells: torch.quantize_per_tensor(cells, 1, 0, torch.qint32),
    "gradient": lambda cells: cells.requires_grad_() * 1,
    "objects": lambda cells: objects([{"x": row, "y": float("nan")} for row in cells]),
    "dates": lambda cells: {"x": cells * 0, "day": [datetime.date.fromordinal(1 + int(row[0])) for row in cells]},
    "boxes": lambda cells: list(map(Box, cells)),
}
WHOLES = {"box": Box, "scipy": lambda cells: scipy.sparse.csr_matrix(cells.numpy())}


def spec_in(form: str, drift: int = 0):
    make, calls = (FORMS | WHOLES)[form], itertools.count()
    rows = [torch.tensor([row, 0, 1.0, row % 2]) for row in range(12)]
    return spec_of(rows, collate_fn=lambda samples: make(torch.stack(samples) + drift * next(calls)))


@pytest.mark.parametrize("form", FORMS)
def test_batches_that_agree_pass(form):
    assert verify(spec_in(form), 6, worker_counts=[])[-3:] == ["2 ranks", "3 ranks", "microbatch splits"]


@pytest.mark.parametrize("form", WHOLES)
def test_batches_without_rows_are_checked_as_far_as_they_can_be(form):
    with pytest.warns(DataWarning, match="were not checked"):
        assert verify(spec_in(form), 6, worker_counts=[]) == ["a second run", "a resume"]


@pytest.mark.parametrize("form", FORMS | WHOLES)
def test_batches_that_differ_fail(form):
    with pytest.raises(AssertionError, match="differs on a second run.*collate_fn is stateful"):
        verify(spec_in(form, drift=1), 6, worker_counts=[])


@pytest.mark.parametrize("form", FORMS | WHOLES)
def test_inspect_describes_them(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loader = {"name": f"{__name__}:spec_in", "dataset": {"form": form}}
    (tmp_path / "a.yaml").write_text(json.dumps({"global_train_batch_size": 6, "train_loader": loader}))
    assert json.loads(invoke("inspect", "a.yaml", "--json").stdout)["steps_per_epoch"] == 2
    assert len(json.loads(invoke("inspect", "a.yaml", "--json", "--step", 1).stdout)["rows"]) == 6
    assert invoke("inspect", "a.yaml", "--step", 1).stdout.count("\nrow ") == (6 if form in FORMS else 0)


@pytest.mark.parametrize("rows", [torch.eye(12).to_sparse(), [row.to_sparse() for row in torch.eye(12)]])
def test_a_dataset_may_itself_be_sparse(rows):
    assert "a resume" in verify(spec_of(rows, collate_fn=torch.stack), 6, worker_counts=[])
