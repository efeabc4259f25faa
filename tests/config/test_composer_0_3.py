"""Composer 0.3's dialect."""

import math
import os

import pytest
import yaml
from cases import write_cifar, write_mnist, write_pictures
from datasets import Dataset, DatasetDict
from support import invoke, on_ranks
from training import Hook

from loaderspec import DataError
from loaderspec.config._load import load_config
from loaderspec.config.building import build_trainer, trainer_arguments
from loaderspec.config.dialects.composer_0_3._extras import _ALGORITHMS


def old(model, data, optimizer, schedulers, **keys):
    train, val = ({data[0]: {**data[1], **extra}} for extra in data[2:])
    config = {
        "train_dataset": train,
        "val_dataset": val,
        "model": model,
        "optimizer": optimizer,
        "schedulers": schedulers,
    }
    config |= {"max_epochs": 90, "total_batch_size": 2048, "eval_batch_size": 1000, "grad_accum": 1, "seed": 17}
    loading = {"num_workers": 8, "prefetch_factor": 2, "persistent_workers": True, "pin_memory": True, "timeout": 0}
    return config | {"device": {"gpu": {}}, "precision": "amp", "loggers": [{"tqdm": {}}], "dataloader": loading} | keys


def ramp(warmup, decay):
    start = {"warmup_iters": warmup, "warmup_method": "linear", "warmup_factor": 0, "interval": "step"}
    return [{"warmup": start}, {"cosine_decay": {"T_max": decay, "interval": "step"}}]


def synthetic(*shape):
    return (
        "synthetic",
        {"total_dataset_size": 8, "data_shape": list(shape), "memory_format": "CONTIGUOUS_FORMAT"},
        {},
        {},
    )


SPLITS = {"is_train": True}, {"is_train": "false"}
MNIST, CIFAR = ((name, {"datadir": ".", "download": False}, *SPLITS) for name in ("mnist", "cifar10"))
IMAGENET = (
    "imagenet",
    {"datadir": ".", "crop_size": 32},
    {"is_train": True, "resize_size": -1},
    {"is_train": False, "resize_size": 36},
)
LM = "lm", {"datadir": "lm", "tokenizer_name": "gpt2"}, {"split": "train", "num_tokens": 64}, {"split": "validation"}
SGDW = {"decoupled_sgdw": {"lr": 2.048, "momentum": 0.875, "weight_decay": "5e-4"}}
STAIRS = [ramp("5ep", "")[0], {"multistep": {"milestones": ["80ep", "120ep"]}}]
DIGITS = old(
    {"mnist_classifier": {"num_classes": 10}}, MNIST, {"sgd": {"lr": 0.1}}, [{"cosine_decay": {"T_max": "10ep"}}]
)
FILES = {
    "classify_mnist": DIGITS,
    "classify_mnist_cpu": DIGITS | {"device": {"cpu": {}}, "precision": "fp32"},
    **{
        f"resnet{depth}{suffix}": old(
            {f"resnet{depth}": {"initializers": ["KAIMING_NORMAL", "bn_uniform"], "num_classes": 1000}},
            data,
            SGDW,
            ramp("8ep", "82ep"),
            grad_accum=1 + (depth == 101),
        )
        for depth in (18, 50, 101)
        for suffix, data in (("", IMAGENET), ("_synthetic", synthetic(3, 32, 32)))
    },
    "resnet56_cifar10": old({"resnet56_cifar10": {}}, CIFAR, SGDW, STAIRS, loggers=[{"file": {"log_level": "epoch"}}]),
    "resnet56_cifar10_synthetic": old({"resnet56_cifar10": {}}, synthetic(3, 32, 32), SGDW, STAIRS),
    "efficientnetb0": old(
        {"efficientnetb0": {}}, IMAGENET, {"rmsprop": {"lr": 0.08, "eps": 0.01}}, ramp("16ep", "384ep")
    ),
    **{
        f"gpt2_{size}": old(
            {
                "gpt2": {
                    "tokenizer_name": "gpt2",
                    "model_config": {
                        "n_embd": 2 * heads,
                        "n_layer": heads,
                        "n_head": heads,
                        "vocab_size": 50,
                        "n_ctx": 8,
                    },
                }
            },
            LM,
            {"adamw": {"lr": 1e-3}},
            ramp("90ba", "8910ba"),
            grad_accum=pieces,
            grad_clip_norm=1.0,
            validate_every_n_batches=1000,
        )
        for size, heads, pieces in (("52m", 8, 11), ("83m", 10, 16), ("125m", 12, 22))
    },
}
SMALL = ["device=cpu", "total_batch_size=4", "eval_batch_size=12", "dataloader.num_workers=0"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_pictures(write_cifar(write_mnist(tmp_path_factory.mktemp("old"), 20)))
    rows = Dataset.from_dict({name: [list(range(at, at + 8)) for at in range(10)] for name in ("input_ids", "labels")})
    DatasetDict(train=rows, validation=rows).save_to_disk(folder / "lm")
    return folder


@pytest.fixture
def write(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda config, name="old.yaml": (folder / name).write_text(yaml.safe_dump(config)) and name


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow
def test_each_shipped_shape_migrates_and_takes_two_steps(write, folder, name):
    assert "amp_fp16" in invoke("migrate", write(FILES[name])).stdout or name.endswith("cpu")
    (folder / "new.yaml").write_text(invoke("migrate", "old.yaml", *SMALL).stdout)
    assert load_config("new.yaml") == load_config("old.yaml", SMALL)
    trainer = build_trainer(load_config("new.yaml", ["max_duration=2ba", "progress_bar=false"]))
    trainer.fit()
    assert trainer.state.timestamp.batch == 2
    assert math.isfinite(trainer.state.total_loss_dict["loss/train/total"])


def test_train_runs_an_old_file_with_its_own_keys(write):
    name = write(
        DIGITS
        | {"loggers": [], "callbacks": [{"benchmarker": {}}, {"grad_monitor": {}}, {"torch_profiler": {"active": 1}}]}
    )
    [output] = on_ranks(
        1, lambda: invoke("train", name, *SMALL, "max_epochs=1", f"train_dataset.mnist.datadir={os.getcwd()}").output
    )
    assert "Trained 5 steps" in output
    assert "benchmarker has no equivalent" in output


def cosine(tick, length, floor=0):
    return floor + (1 - floor) * (1 + math.cos(math.pi * tick / length)) / 2


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"schedulers": ramp("1ep", "3ep")[::-1]}, lambda k: k / 5 if k < 5 else cosine(k - 5, 15)),
        (
            {"schedulers": [ramp("1ep", "")[0], {"cosine_decay": {"T_max": "3ep", "eta_min": 0.01}}]},
            lambda k: k / 5 if k < 5 else cosine(k // 5 - 1, 3, 0.1),
        ),
        (
            {"schedulers": [ramp("1ep2ba", "")[0], {"multistep": {"milestones": ["1ep", "3ep"]}}]},
            lambda k: min(1, k / 7) * 0.1 ** ((k >= 5) + (k >= 15)),
        ),
        (
            {
                "schedulers": [
                    {"warmup": {"warmup_iters": "2ep", "warmup_method": "constant"}},
                    {"exponential": {"gamma": 0.5}},
                ]
            },
            lambda k: 1 / 3 if k < 10 else 0.5 ** (k // 5 - 2),
        ),
        ({"schedulers": [{"step": {"step_size": "3ba", "interval": "batch"}}]}, lambda k: 0.1 ** (k // 3)),
        (
            {"schedulers": [{"cosine_warmrestart": {"T_0": "4ba", "T_mult": 4, "interval": "steps"}}]},
            lambda k: cosine(k, 4) if k < 4 else cosine(k - 4, 16),
        ),
        ({"schedulers": []}, lambda k: cosine(k // 5, 4)),
        (
            {"schedulers": ramp("1ep", "7ep"), "max_epochs": 8, "algorithms": ["scale_schedule/0.50"]},
            lambda k: k / 5 if k < 5 else cosine(k - 5, 15),
        ),
    ],
)
def test_learning_rates_follow_the_old_rules_step_by_step(write, keys, rule):
    trainer, rates = build_trainer(load_config(write(DIGITS | {"max_epochs": 4, "loggers": []} | keys), SMALL)), []
    trainer.state.callbacks.append(
        Hook(batch_start=lambda state: rates.append(state.optimizers[0].param_groups[0]["lr"]))
    )
    trainer.fit()
    assert rates == pytest.approx([0.1 * rule(step) for step in range(20)])


def test_meaning_carries_over(write):
    keys = {
        "optimizer": {"decoupled_adamw": {}},
        "grad_accum": 22,
        "total_batch_size": 512,
        "algorithms": [{"cutout": {"n_holes": 2, "length": 15}}],
    }
    config = yaml.safe_load(invoke("migrate", "-n", 2, write(DIGITS | keys)).stdout)
    assert (config["optimizer"]["betas"], config["optimizer"]["weight_decay"]) == ([0.9, 0.999], 0.01)
    assert (config["device_train_microbatch_size"], int(config["algorithms"]["cutout"]["length"] * 28)) == (12, 15)


@pytest.mark.parametrize("name", sorted(_ALGORITHMS.keys() - {"dummy", "scale_schedule"}))
def test_every_algorithm_builds(write, name):
    assert len(trainer_arguments(load_config(write(DIGITS), [*SMALL, f"algorithms=[{name}]"]))["algorithms"]) == 1


def test_inherits_merges_leaf_by_leaf_and_refuses_cycles(write):
    write(DIGITS | {"grad_clip_norm": 1}, "base.yaml")
    write({"inherits": "base.yaml", "optimizer": {"sgd": {"momentum": 0.5}}}, "middle.yaml")
    own = {
        "inherits": ["base.yaml", "middle.yaml"],
        "grad_clip_norm": None,
        "device": {"cpu": {}},
        "optimizer": {"inherits": "middle.yaml", "sgd": {"lr": 2}},
    }
    config = load_config(write(own), ["schedulers.cosine_decay.T_max=3ep"])
    assert (config["optimizer"]["lr"], config["optimizer"]["momentum"], config["device"]) == (2, 0.5, "cpu")
    assert ("algorithms" in config, config["scheduler"]["parts"][0]["T_max"]) == (False, "3ep")
    write({"inherits": "old.yaml"}, "base.yaml")
    with pytest.raises(DataError, match="cycle: old.yaml -> base.yaml -> old.yaml"):
        load_config("old.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_epoch=1", "Did you mean 'max_epochs'"),
        ("grad_accum=1.5", "expected integer"),
        ("model=unet", "no equivalent"),
    ],
)
def test_mistakes_are_named_in_the_old_keys(write, override, message):
    with pytest.raises(DataError, match=message):
        load_config(write(DIGITS), [override])


def test_all_faults_are_reported_at_once(tmp_path):
    config = old({"resnet18": {"clases": 3}}, synthetic(3, 8, 8), {"sgd": {"lr": "x", "momentun": 1}}, [{"cosin": {}}])
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config | {"max_epochs": "many", "algorithms": ["mixupp", "cutot"]}))
    with pytest.raises(DataError, match="(?s)7 faults.*max_epochs.*clases.*momentun.*sgd.lr.*cosin.*mixupp.*cutot"):
        load_config(str(tmp_path / "a.yaml"))
