"""Release 0.1's runs can be steered, and what a steered run and its journal store stays readable."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from steered_cases import CASES, ROWS, rows_in, spec_of_case
from support import no_warnings, spec_of
from training import TokenModel, trainer_for

from loaderspec import DataWarning, Loader
from loaderspec._journal import Journal, compare

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "states_to_steer.json").read_text())


def steered(name, folder):
    loader = Loader(spec_of_case(name, folder, is_steered=True), 12)
    with pytest.warns(DataWarning, match="is added.*each source from its own place"):
        loader.load_state_dict(RELEASED[name]["state"], strict=False)
    return loader


@pytest.mark.parametrize("name", CASES)
def test_a_released_run_is_steered_and_loses_no_row(name, tmp_path):
    seen = RELEASED[name]["rows"] + rows_in(loader := steered(name, tmp_path), 5)
    with no_warnings():
        (later := Loader(loader.spec, 12)).load_state_dict(json.loads(json.dumps(loader.state_dict())))
    counts = Counter(seen + [row for batch in later.epochs(2) for row in batch["input_ids"][:, 0].tolist()])
    for first in (0, 4000) if "bare" in name else (0, 2000, 4000):
        own = [counts[first + row] for row in range(ROWS)]
        assert min(own) >= 1 and max(own) - min(own) <= 1


@pytest.mark.parametrize("name", CASES)
def test_a_state_of_version_2_goes_on_with_the_same_rows(name, tmp_path):
    saved = json.loads((HERE / "steered_states.json").read_text())[name]
    (loader := Loader(spec_of_case(name, tmp_path, is_steered=True), 12)).load_state_dict(saved["state"])
    assert saved["state"]["version"] == 2 and rows_in(loader, 2) == saved["next"]


class Counting(TokenModel):
    """Its numbers are whole and small, so that every machine gets the same bits."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Embedding.from_pretrained(torch.arange(18.0).view(9, 2), freeze=False)

    def loss(self, outputs, batch):
        return outputs.sum() / len(outputs)


def journalled(folder):
    rows = [{"input_ids": torch.tensor([row, row % 3]), "name": f"row {row}"} for row in range(8)]
    options = {"global_train_batch_size": 2, "device_train_microbatch_size": 1, "skip_steps": [1], "bit_exact": True}
    trainer_for(
        Counting(), 1, 0, train_dataloader=spec_of(rows), max_duration="3ba", save_folder=str(folder), **options
    ).fit()


def test_a_journal_of_version_1_has_the_checksums_that_a_run_gets_today(tmp_path):
    journalled(tmp_path)
    stored, made = Journal(HERE / "data/journalled"), Journal(tmp_path)
    assert compare(stored, made)[:3] == (None, (0, 2), True)
    assert stored.starts[0].steps.tobytes() == made.starts[0].steps.tobytes()
    assert list(stored.checkpoints()) == [(3, "ep0-ba3-rank0.pt")]
