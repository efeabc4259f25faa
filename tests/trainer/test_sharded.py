"""FSDP1, FSDP2, HSDP and tensor parallelism, on gloo in place of GPUs."""

import os
import re
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import composer
import pytest
import torch
from composer import algorithms
from composer.models import ComposerClassifier
from composer.utils import dist
from stand_ins import stand_in_for_gpus
from support import invoke, largest_difference, on_ranks, spec_of
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torchmetrics import CatMetric, SumMetric
from training import (
    Hook,
    Images,
    Sequences,
    TokenModel,
    classifier,
    trainer_for,
    whole_weights_of,
)

from loaderspec import DataError, Loader, to_dataspec
from loaderspec.callbacks import SpecCallback
from loaderspec.datasets import synthetic
from loaderspec.models.classifiers import mnist_classifier
from loaderspec.models.huggingface import hf_causal_lm
from loaderspec.models.tabular_mlp import tabular_mlp
from loaderspec.models.tiny_gpt import tiny_gpt
from loaderspec.models.tiny_translator import tiny_translator

SHARDED = {"state_dict_type": "sharded"}
# The FSDP version, the ranks, and Composer's parallelism_config.
KINDS = {
    "FSDP1": (1, 2, {"fsdp": SHARDED}),
    "FSDP2": (2, 2, {"fsdp": SHARDED}),
    "HSDP": (1, 4, {"fsdp": {**SHARDED, "sharding_strategy": "HYBRID_SHARD", "data_parallel_replicate_degree": 2}}),
    "tensor parallelism": (1, 4, {"fsdp": SHARDED, "tp": {"tensor_parallel_degree": 2}}),
}


def sharded_trainer(kind, model=None, data=None, **options):
    """With no `kind`, the same run unsharded."""
    parallelism = None
    if kind is not None:
        version, _, parallelism = KINDS[kind]
        stand_in_for_gpus(version)
        if "tp" in parallelism:
            plan = {"module.0": ColwiseParallel(), "module.4": RowwiseParallel()}
            parallelism = {**parallelism, "tp": {**parallelism["tp"], "layer_plan": plan}}
    defaults = {"global_train_batch_size": 12, "device_train_microbatch_size": 3, "max_duration": "6ba"}
    model, data = model or classifier(dropout=0), data or spec_of(Images(37))
    return trainer_for(model, train_dataloader=data, parallelism_config=parallelism, **{**defaults, **options})


def run(kind, *arguments, **options):
    """The step that it started at, and the weights at its end."""
    trainer = sharded_trainer(kind, *arguments, **options)
    first = int(trainer.state.timestamp.batch)
    trainer.fit()
    weights = whole_weights_of(trainer.state.model)
    trainer.close()
    return first, weights


def resumable(folder, **options):
    return {"save_folder": str(folder), "save_interval": "1ba", "autoresume": True, **options}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_except("FSDP?")
def test_it_trains_as_one_rank_does_and_resumes_on_the_same_world_and_on_another(tmp_path, kind):
    kept = resumable(tmp_path / "run", save_num_checkpoints_to_keep=2)

    def main():
        _, unbroken = run(kind)
        run(kind, **kept, max_duration="3ba")
        if dist.get_global_rank() == 0:
            shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=True)
        return unbroken, run(kind, **kept)

    unbroken, (first, resumed) = on_ranks(KINDS[kind][1], main)[0]
    assert largest_difference(run(None)[1], unbroken) < 1e-5
    assert (first, largest_difference(unbroken, resumed)) == (3, 0)
    assert sorted(os.listdir(tmp_path / "run")) == ["ep1-ba5", "ep1-ba6", "journal", "latest-rank0.pt"]

    first, moved = on_ranks(3, run, "FSDP2" if kind == "FSDP2" else "FSDP1", **resumable(tmp_path / "copy"))[0]
    assert first == 3
    assert largest_difference(unbroken, moved) < 1e-5


class FusedLoss(TokenModel):
    """Its forward returns only the loss, so no finite output leads back to the weights."""

    def forward(self, batch):
        return super().loss(super().forward(batch), batch)

    def loss(self, outputs, batch):
        return outputs


def models_and_rows():
    torch.manual_seed(0)
    ids = torch.randint(1, 9, (24, 8))
    text = [{"input_ids": row, "labels": row} for row in ids]
    small = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 9}
    table = [({"a": at % 5, "x": float(at)}, at / 24) for at in range(24)]
    return {
        "tiny_gpt": (tiny_gpt(vocab_size=9, max_seq_len=8, d_model=8), text),
        "tiny_translator": (
            tiny_translator(src_vocab_size=9, tgt_vocab_size=9, max_seq_len=8, d_model=8),
            list(zip(ids, ids)),
        ),
        "tabular_mlp": (tabular_mlp(cardinalities={"a": 5}, continuous={"x": 1}), table),
        "tabular_mlp without categories": (tabular_mlp(cardinalities={}, continuous={"x": 1}), table),
        "mnist_classifier": (mnist_classifier(), [(torch.randn(1, 8, 8), at % 10) for at in range(24)]),
        "hf_causal_lm": (hf_causal_lm("gpt2", pretrained=False, config_overrides=small), text),
        "no loss tokens on one rank, then on all": (FusedLoss(), Sequences([8, 3, 0, 1, 2, 0] + [0] * 18)),
    }


@pytest.mark.parametrize("kind", ["FSDP1", "FSDP2"])
@pytest.mark.slow
def test_the_shipped_models_and_a_rank_without_loss_tokens_train_and_evaluate_as_on_one_rank(kind):
    def main(kind):
        found = {}
        for name, (model, rows) in models_and_rows().items():
            data, names = spec_of(rows, shuffle=False), [name for name, _ in model.named_parameters()]
            evaluation = data if model.get_metrics(is_train=False) else None
            _, weights = run(kind, model, data, max_duration="2ba", eval_dataloader=evaluation)
            found[name] = {name: weights[name] for name in names}
        return found

    expected, found = main(None), on_ranks(2, main, kind)[0]
    assert {name: largest_difference(expected[name], found[name]) < 1e-5 for name in found} == dict.fromkeys(
        found, True
    )


class Counting(ComposerClassifier):
    def get_metrics(self, is_train=False):
        return {"rows": SumMetric(), "labels": CatMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(batch[1] + 1.0 if isinstance(metric, CatMetric) else len(outputs))


def test_tensor_parallel_ranks_count_each_row_once():
    def main():
        model, rows = Counting(classifier().module, 3), []
        note = Hook(batch_end=lambda state: rows.append(int(state.train_metric_values["rows"])))
        options = {"max_duration": "37sp", "device_train_microbatch_size": None, "callbacks": [note]}
        trainer = sharded_trainer("tensor parallelism", model, **options)
        trainer.fit()
        trainer.eval(spec_of(Images(13)))
        predicted = sum(map(len, trainer.predict(spec_of(Images(13)))))
        state, scores = trainer.state, trainer.state.eval_metric_values
        clocks = [int(clock.sample) for clock in (state.timestamp, state.eval_timestamp, state.predict_timestamp)]
        return (rows, clocks, int(scores["rows"]), len(scores["labels"]), state.device_train_microbatch_size), predicted

    counts, predicted = zip(*on_ranks(4, main))
    assert list(counts) == [([12, 12, 12, 1], [37, 13, 13], 13, 13, 6)] * 4
    assert predicted == (7, 0, 6, 0)


def die_in(function_name, owner, call):
    """This rank is killed just before that call of a function."""
    function, calls = getattr(owner, function_name), []

    def dying(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **keywords)

    setattr(owner, function_name, dying)


@pytest.mark.parametrize(
    ("moment", "prefix", "resumed_at"),
    [("shards", "ba{batch}", 2), ("rotation", "ba{batch}", 3), ("shards", "only", 2), ("renames", "only", 3)],
)
@pytest.mark.slow
def test_a_kill_during_a_save_loses_only_that_save(tmp_path, monkeypatch, moment, prefix, resumed_at):
    monkeypatch.setitem(KINDS, "FSDP1", (1, 2, {"fsdp": {**SHARDED, "sharded_ckpt_prefix_dir": prefix}}))
    options = resumable(tmp_path, save_overwrite=True, save_num_checkpoints_to_keep=1)

    def doom(state):
        if state.timestamp.batch == 3 and dist.get_global_rank() == 0:
            calls = {"shards": ("save", torch, 3), "renames": ("replace", Path, 1), "rotation": ("rmdir", os, 2)}
            die_in(*calls[moment])

    with pytest.raises((EOFError, AssertionError)):
        on_ranks(2, run, "FSDP1", **options, callbacks=[Hook(batch_end=doom)])
    assert (tmp_path / ".unfinished").exists()
    first, weights = on_ranks(2, run, "FSDP1", **options)[0]
    assert first == resumed_at
    assert largest_difference(run(None)[1], weights) < 1e-5
    assert not (tmp_path / ".unfinished").exists()


def test_a_checkpoint_with_a_short_shard_is_passed_over(tmp_path):
    on_ranks(2, run, "FSDP1", **resumable(tmp_path, max_duration="2ba"))
    os.truncate(tmp_path / "ep0-ba2/__1_0.distcp", 100)
    assert on_ranks(2, run, "FSDP1", **resumable(tmp_path))[0][0] == 1
    assert (tmp_path / "ep0-ba2.damaged").is_dir()


def test_a_full_disk_on_one_rank_is_named_on_all_and_leaves_nothing(tmp_path):
    def main():
        if dist.get_global_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match="Cannot write .*/ep0-ba1/__1_0.distcp: File too large"):
            run("FSDP1", **resumable(tmp_path))

    on_ranks(2, main)
    assert os.listdir(tmp_path) == ["journal"]


def test_composers_own_trainer_resumes_and_a_trainer_without_data_loads(tmp_path):
    def main():
        stand_in_for_gpus()
        shared = {"parallelism_config": {"fsdp": SHARDED}, "device_train_microbatch_size": 3}
        for duration in "2ba", "6ba":
            model, data = classifier(dropout=0), to_dataspec(Loader(spec_of(Images(37)), 12))
            options = resumable(tmp_path, max_duration=duration, callbacks=[SpecCallback()], train_dataloader=data)
            stock = trainer_for(model, trainer=composer.Trainer, **options, **shared)
            first = int(stock.state.timestamp.batch)
            stock.fit()
        loaded = trainer_for(classifier(), load_path=str(tmp_path / "ep1-ba6"), **shared)
        return first, whole_weights_of(loaded.state.model)

    first, weights = on_ranks(2, main)[0]
    assert first == 2
    assert largest_difference(run(None)[1], weights) < 1e-5


def test_an_empty_fsdp_config_shards_and_the_summary_names_the_folder(tmp_path):
    def main(*overrides):
        os.chdir(tmp_path)
        stand_in_for_gpus()
        short = ["max_duration=1ba", "model.d_model=8", "eval_loader=null", "progress_bar=false"]
        return invoke("train", "quickstart", *short, *overrides).output

    def hash_of(output):
        return re.search(r"weights hash: (\w+)", output)[1]

    output = on_ranks(2, main, "fsdp_config={state_dict_type: sharded}")[0]
    assert "checkpoint: runs/quickstart/ep0-ba1\n" in output
    others = on_ranks(1, main, "run_name=plain")[0], on_ranks(3, main, "fsdp_config={}", "run_name=full")[0]
    assert list(map(hash_of, others)) == [hash_of(output)] * 2


class Towers(composer.models.ComposerModel):
    """Two children for FSDP to wrap, and a parameter that it leaves alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.Flatten())
        self.head = nn.Sequential(nn.Linear(72, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 2))
        self.scale = nn.Parameter(torch.ones(2))

    def forward(self, batch):
        return self.head(self.body(batch[0])) * self.scale

    def loss(self, outputs, batch):
        return composer.loss.soft_cross_entropy(outputs, batch[1])

    def eval_forward(self, batch, outputs=None):
        """It runs the model again, which leaves FSDP with whole weights that the step then outdates."""
        return self(batch)

    def get_metrics(self, is_train=False):
        return {"sum": SumMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs.sum())


def with_an_unused_parameter():
    model = Towers()
    model.head[1].unused = nn.Parameter(torch.ones(3))
    return {"model": model, "optimizer": partial(torch.optim.SGD, weight_decay=0.5)}


AS_ON_ONE_DEVICE = {
    **{kind: lambda kind=kind: {"algorithms": [algorithms.GradientClipping(kind, 0.01)]} for kind in ("norm", "value")},
    "SAM": lambda: {"algorithms": [algorithms.SAM()]},
    "new layers": lambda: {"algorithms": [algorithms.SqueezeExcite(4, 4), algorithms.Factorize(min_features=8)]},
    "frozen layers": lambda: {"algorithms": [algorithms.LayerFreezing(0.1, 0.9)]},
    "Adagrad": lambda: {"optimizer": partial(torch.optim.Adagrad, initial_accumulator_value=0.1)},
    "an unused parameter": with_an_unused_parameter,
}


def run_towers(kind, model=None, optimizer=torch.optim.SGD, **options):
    """Its last step leaves a rank without rows."""
    model, data = model or Towers(), synthetic.spec(17, (3, 8, 8), drop_last=False)
    sizes = {"global_train_batch_size": 8, "device_train_microbatch_size": 2}
    return run(kind, model, data, optimizers=optimizer(model.parameters(), lr=0.05), **sizes, **options)[1]


@pytest.mark.parametrize("kind", [None, "FSDP1", "FSDP2", "HSDP"])
@pytest.mark.slow
def test_algorithms_and_optimizers_give_what_they_give_on_one_device(kind):
    # DDP itself refuses an unused parameter.
    names = {None: ["SAM"], "HSDP": ["norm"]}.get(kind, AS_ON_ONE_DEVICE)

    def main(kind):
        return {name: run_towers(kind, **AS_ON_ONE_DEVICE[name]()) for name in names}

    expected = main(None)
    for found in on_ranks(KINDS[kind][1] if kind else 2, main, kind):
        assert [name for name in names if not largest_difference(expected[name], found[name]) < 1e-5] == []


def test_clipping_counts_each_value_once_under_tensor_parallelism():
    def main(kind):
        return run(kind, algorithms=[algorithms.GradientClipping("norm", 0.1)])[1]

    assert largest_difference(main(None), on_ranks(4, main, "tensor parallelism")[0]) < 1e-5


@pytest.mark.parametrize("kind", ["FSDP1", "FSDP2"])
@pytest.mark.parametrize("name", ["Adagrad", "an unused parameter"])
@pytest.mark.slow_except("Adagrad-FSDP2")
def test_their_state_survives_a_resume(tmp_path, kind, name):
    def main(kind, folder, *durations):
        options = resumable(tmp_path / folder)
        return [run_towers(kind, **AS_ON_ONE_DEVICE[name](), **options, max_duration=each) for each in durations][-1]

    assert largest_difference(main(None, "a", "5ba"), on_ranks(2, main, kind, "b", "2ba", "5ba")[0]) < 1e-5


class Lars(torch.optim.SGD):
    """Scales each parameter's gradient by its norm."""

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.norm()
        super().step()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [Lars, torch.optim.Adadelta])
def test_a_sound_optimizer_is_taken_on_more_ranks_than_its_trial_has_rows(optimizer):
    expected = run_towers(None, optimizer=optimizer)
    assert largest_difference(expected, on_ranks(4, run_towers, "FSDP2", optimizer=optimizer)[0]) < 1e-4


@pytest.mark.parametrize("kind", ["FSDP1", "FSDP2"])
def test_what_would_differ_is_refused_by_name(kind):
    def main():
        refused = {
            "adaptive clipping": {"algorithms": [algorithms.GradientClipping("adaptive", 0.01)]},
            "EMA": {"algorithms": [algorithms.EMA()]},
            "SWA": {"algorithms": [algorithms.SWA(update_interval="1ba")]},
            "Adafactor": {"optimizer": torch.optim.Adafactor},
            "LBFGS": {"optimizer": torch.optim.LBFGS},
            "Lars": {"optimizer": Lars, "bit_exact": kind == "FSDP2"},
        }
        for named, options in refused.items():
            with pytest.raises(DataError, match=named):
                run_towers(kind, **options)

    on_ranks(2, main)
