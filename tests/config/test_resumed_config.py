"""`loaderspec train` on a run that has begun, and on a machine that cannot hold it."""

import os
import re
import resource
import warnings

import pytest
import torch
import yaml
from support import invoke, on_ranks

from loaderspec import DataError, DataloaderSpec, DataWarning
from loaderspec.config import load_config
from loaderspec.config.building import build_trainer
from loaderspec.datasets import translation

SHORT = ["max_duration=1ba", "model.d_model=8", "eval_loader=null", "progress_bar=false"]


def train(*overrides):
    """The warnings about settings, the recorded config, and the optimizer's settings in the checkpoint."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = build_trainer(load_config("quickstart", [*SHORT, *overrides]))
        trainer.fit()
    [used] = trainer.state.optimizers[0].param_groups
    with open("runs/quickstart/config.yaml") as file:
        return (
            " ".join(str(item.message) for item in caught if "in effect" in str(item.message)),
            yaml.safe_load(file),
            used,
        )


def test_a_resume_names_each_changed_key_and_records_what_is_in_effect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train("optimizer.eps=1e-6")[0] == ""
    said, recorded, used = train("max_duration=2ba", "optimizer.lr=0.5", "seed=5", "model.dropout=0.2")
    assert "seed is given as 5, but the checkpoint's 17 is in effect" in said
    for change in "optimizer.lr was 0.006, and 0.5", "max_duration was '1ba', and '2ba'", "dropout was 0.05, and 0.2":
        assert f"{change} is now in effect" in said
    assert recorded["optimizer"] == {"name": "decoupled_adamw", "lr": 0.5}
    assert (recorded["seed"], recorded["model"]["dropout"], used["initial_lr"], used["eps"]) == (17, 0.2, 0.5, 1e-8)


def test_a_moved_runs_config_goes_with_the_checkpoints_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train()
    os.rename("runs/quickstart", "moved")
    train("max_duration=3ba")
    assert build_trainer(load_config("moved/config.yaml")).state.timestamp.batch == 1


def unchanged(spec: DataloaderSpec):
    return spec


def test_keys_that_do_nothing_are_refused_except_in_a_config_saved_beside_its_checkpoints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorded = train()[1]
    inner = recorded["train_loader"] | {"num_workers": 2, "label": "books"}
    recorded["train_loader"] = {"name": f"{__name__}:unchanged", "dataset": {"spec": inner}}
    recorded["parallelism_config"] = {"fsdp": {"limit_gathers": True}}
    for path in "runs/quickstart/config.yaml", "config.yaml":
        with open(path, "w") as file:
            yaml.safe_dump(recorded, file)
    with pytest.raises(DataError, match="(?s)3 faults.*limit_gathers: unknown key.*spec.num_workers: unknown key"):
        load_config("config.yaml")
    with pytest.warns(DataWarning, match="never did anything") as caught:
        config = load_config("runs/quickstart/config.yaml")
    assert len(caught) == 3 and config.pop("parallelism_config") == {"fsdp": {}}
    assert build_trainer(config).state.timestamp.batch == 1


def test_the_console_numbers_steps_from_zero_and_prints_a_baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    brief = ["model.d_model=8", "max_duration=3ba", "eval_subset_num_batches=1", "skip_steps=[0]"]
    said = on_ranks(1, lambda: invoke("train", "quickstart", *brief, "eval_first=true").output)[0]
    assert re.search(r"Before training:\n.*LanguageCrossEntropy.*\nStep 1 .*\nAfter 3 steps", said, re.DOTALL)
    options = ["run_name=logged", "progress_bar=false", "log_to_console=true", "console_log_interval=1ba"]
    said = on_ranks(1, lambda: invoke("train", "quickstart", *brief, *options).output)[0]
    assert re.findall(r"\[step=(\d)]:\n(?:\t.*\n)*?\t Train time/batch: (\d)", said) == [("1", "1"), ("2", "2")]


def test_more_ranks_than_gpus_are_refused_unless_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("composer.utils.collect_env.get_gpu_model", lambda: "a stand-in")

    def main():
        with pytest.raises(DataError, match="2 ranks need a GPU each, and this machine has 1.*device=cpu"):
            build_trainer(load_config("quickstart", [*SHORT, "device=null"]))
        return build_trainer(load_config("quickstart", SHORT)).state.device.name

    assert on_ranks(2, main) == ["cpu", "cpu"]


def test_every_file_that_a_full_disk_refuses_is_named_and_removed(tmp_path):
    for name in "text.txt", "other.txt":
        (tmp_path / name).write_text("".join(f"word{number} and {name}\n" for number in range(5000)))

    def main():
        os.chdir(tmp_path)
        os.environ["LOADERSPEC_CACHE"] = "cache"
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        with pytest.raises(OSError, match=rf"Cannot write {tmp_path}/cache/\S+ \(in the cache.*File too large"):
            translation.spec("text.txt", tgt_path="other.txt")
        return invoke("pack", "text.txt", "corpus.h5").output

    assert "Cannot write corpus.h5: File too large" in on_ranks(1, main)[0]
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".lock", ".txt"}
