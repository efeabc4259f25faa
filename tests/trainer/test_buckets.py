"""The quickstart's recipe, with its corpus and its checkpoints in a bucket."""

import os
import re
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from support import invoke, on_ranks, write_h5

SHORT = ["train", "quickstart", "max_duration=8ba", "save_interval=2ba", "eval_subset_num_batches=1"]
SHORT += ["model.d_model=16", "progress_bar=false", "train_loader.dataset.order=blocks"]
SHORT += ["eval_loader.dataset.order=blocks"]


def train(disk, *overrides):
    """What it printed."""
    disk.mkdir(exist_ok=True)
    os.chdir(disk)
    result = invoke(*SHORT, *overrides)
    assert result.exit_code == 0, (result.output, result.exception)
    return result.output


def hash_in(outputs):
    return re.search(r"weights hash: (\w+)", outputs[0])[1]


@pytest.fixture
def corpora(tmp_path, bucket):
    """The overrides for the local and the remote copy, and the hash of a run on the local one."""
    path = write_h5(tmp_path / "corpus.h5", data=np.random.default_rng(0).integers(0, 256, 1 << 20, dtype=np.uint8))
    local, remote = (f"variables.corpus={place}" for place in (path, bucket.put("corpus.h5", path.read_bytes())))
    return local, remote, hash_in(on_ranks(1, train, tmp_path / "whole", local))


def test_two_ranks_train_through_faults_and_a_checkpoint_moves_between_copies(tmp_path, bucket, corpora):
    local, remote, expected = corpora
    bucket.relay.set(faults=[503, None, None, "reset", None, "cut", None], repeats=True)
    assert hash_in(on_ranks(2, train, tmp_path / "remote", remote)) == expected
    assert {503, "reset", "cut"} <= {request["fault"] for request in bucket.relay.requests()}
    assert "dummy" not in (tmp_path / "remote/runs/quickstart/config.yaml").read_text()
    for made, corpus in ("whole", remote), ("remote", local):
        [checkpoint] = (tmp_path / made).rglob("*-ba6-rank0.pt")
        outputs = on_ranks(1, train, tmp_path / f"from-{made}", corpus, f"load_path={checkpoint}")
        assert hash_in(outputs) == expected


@pytest.mark.slow
def test_a_run_that_saves_to_a_bucket_survives_a_kill_and_the_loss_of_its_disk(tmp_path, bucket, corpora):
    _, remote, expected = corpora
    overrides = remote, f"save_folder={bucket.url}/run"

    def kill_once_a_checkpoint_has_arrived():
        while not any("-ba4-" in request["path"] for request in bucket.relay.requests() if request["method"] == "PUT"):
            time.sleep(0.01)
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os.kill(os.getpid(), signal.SIGKILL)

    def train_until_killed():
        threading.Thread(target=kill_once_a_checkpoint_has_arrived, daemon=True).start()
        from composer.core import Engine

        # Or a quick run might end before its uploads begin.
        run_event = Engine.run_event

        def waiting_at_step_six(engine, event):
            time.sleep(60 * (int(engine.state.timestamp.batch) == 5))
            return run_event(engine, event)

        Engine.run_event = waiting_at_step_six
        train(tmp_path / "lost", *overrides)

    with pytest.raises(EOFError):
        on_ranks(1, train_until_killed)
    outputs = on_ranks(2, train, tmp_path / "new", *overrides)
    assert re.search(rf"Resuming from step [24] \({bucket.url}/run/", outputs[0])
    assert f"checkpoint: {bucket.url}/run/ep0-ba8-rank0.pt" in outputs[0]
    assert hash_in(outputs) == expected
    assert b"corpus.h5" in bucket.get("run/config.yaml")
