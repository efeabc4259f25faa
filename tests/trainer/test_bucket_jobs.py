"""Jobs that save to a bucket: one at a time, through signals, and leaving nothing on the machine."""

import json
import os
import signal
import tempfile

import pytest
from support import largest_difference, on_ranks
from training import Hook, once_at, train

from loaderspec import DataError
from loaderspec.trainer._checkpoints import lock

ELSEWHERE = {"host": "other", "processes": "theirs", "pid": 7}


@pytest.fixture
def saving(bucket, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(lock, "_LAPSE_SECONDS", 2)
    return {"save_folder": f"{bucket.url}/run", "save_interval": "2ba", "autoresume": True}


def keys_in(bucket):
    """All but the journal's."""
    keys = (item["Key"] for item in bucket.client.list_objects_v2(Bucket=bucket.name).get("Contents", []))
    return sorted(key for key in keys if "/journal/" not in key)


def test_a_second_job_is_refused_while_the_first_lives(bucket, saving):
    def second():
        with pytest.raises(DataError, match=rf"{bucket.url}/run is in use by another job \(process {os.getppid()} on"):
            train(lr=0.9, **saving)

    first = train(callbacks=[once_at("batch_end", 3, lambda: on_ranks(2, second))], **saving)
    assert largest_difference(first, train()) == 0
    assert "run/.lease" not in keys_in(bucket)


def test_a_dead_jobs_lease_is_waited_out(bucket, saving, capsys):
    bucket.put("run/.lease", json.dumps(ELSEWHERE))
    train(**saving)
    assert "to lapse: process 7 on other has it" in capsys.readouterr().err
    assert "run/ep1-ba8-rank0.pt" in keys_in(bucket)


def test_a_job_that_has_lost_its_lease_saves_no_more(bucket, saving, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 60)
    hook = once_at("batch_end", 3, lambda: bucket.put("run/.lease", json.dumps(ELSEWHERE)))
    with pytest.raises(DataError, match="in use by another job"):
        train(callbacks=[hook], **saving)
    assert keys_in(bucket) == ["run/.lease", "run/ep0-ba2-rank0.pt", "run/latest-rank0.pt.symlink"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.slow
def test_a_signal_to_every_process_saves_through_faults_and_leaves_no_file(tmp_path, bucket, saving, number):
    def signal_all():
        import psutil

        for process in psutil.Process(), *psutil.Process().children(recursive=True):
            process.send_signal(number)

    def main():
        tempfile.tempdir = str(tmp_path)
        with pytest.raises(SystemExit):
            train(callbacks=[once_at("batch_start", 2, signal_all)], num_workers=1, **saving)
        steps = []
        weights = train(callbacks=[Hook(batch_start=lambda state: steps.append(int(state.timestamp.batch)))], **saving)
        return steps[0], largest_difference(weights, train())

    bucket.relay.set(faults=[None, 503, None, "reset", None], repeats=True, methods=["GET", "HEAD", "PUT"])
    assert on_ranks(2, main) == [(3, 0)] * 2
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_an_upload_that_fails_for_good_stops_every_rank(bucket, saving):
    def main():
        with pytest.raises(DataError, match="ep0-ba2-rank0.pt cannot be written: access was denied"):
            train(**saving)

    bucket.relay.set(faults=[403], repeats=True, methods=["PUT"], within="-ba")
    on_ranks(2, main)
    assert not any("latest" in key for key in keys_in(bucket))


def test_a_bucket_is_never_pruned_overwritten_or_rolled_back(bucket, saving):
    train(save_num_checkpoints_to_keep=1, **saving)
    assert len(kept := keys_in(bucket)) == 5
    with pytest.raises(DataError, match="holds checkpoints that this run would replace"):
        train(**saving | {"autoresume": False})
    with pytest.raises(DataError, match="only a whole run on a disk can be rolled back"):
        train(load_path=f"{bucket.url}/run/ep0-ba2-rank0.pt", **saving)
    assert keys_in(bucket) == kept


def test_a_run_saves_to_googles_store(bucket, saving, monkeypatch):
    """Its XML interface is S3's, so the same server stands in."""
    account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    account |= {"gcs_base_url": f"http://127.0.0.1:{bucket.relay.port}", "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "dummy")
    monkeypatch.setenv("LOADERSPEC_RETRY_SECONDS", "3")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    saving["save_folder"] = f"gs://{bucket.name}/run"
    train(max_duration="3ba", **saving)
    assert bucket.get("run/latest-rank0.pt.symlink") == b"run/ep0-ba3-rank0.pt"
    assert largest_difference(train(**saving), train()) == 0
