"""The bits of an unsharded run, under FSDP on any number of ranks."""

import random

import composer
import pytest
import torch
from composer import algorithms
from stand_ins import stand_in_for_gpus
from support import Counter, on_ranks, spec_of
from torch import nn
from torchmetrics import SumMetric
from training import Hook, Images, bits, classifier, trainer_for, whole_weights_of

from loaderspec import DataError
from loaderspec.datasets import stream
from loaderspec.models.huggingface import hf_causal_lm, hf_t5
from loaderspec.models.tiny_gpt import tiny_gpt
from loaderspec.trainer._exact import weights_hash

HYBRID = {"sharding_strategy": "HYBRID_SHARD", "data_parallel_replicate_degree": 2}
# FSDP's version, the ranks, and its config.
WORLDS = [(1, 1, {}), (1, 2, {}), (1, 3, {}), (1, 4, HYBRID), (2, 3, {})]


def text(rows=23):
    ids = torch.randint(1, 19, (rows, 8), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(8) > torch.arange(rows)[:, None] % 9, -100)
    return spec_of([{"input_ids": row, "labels": own} for row, own in zip(ids, labels)])


def gpt2(**options):
    sizes = {"n_layer": 2, "n_embd": 12, "n_head": 2, "vocab_size": 19, "n_positions": 8}
    return hf_causal_lm("gpt2", pretrained=False, config_overrides=sizes, **options)


def t5():
    sizes = {"num_layers": 1, "num_decoder_layers": 2, "d_model": 12, "d_kv": 4, "d_ff": 9, "num_heads": 2}
    model = hf_t5("t5", pretrained=False, config_overrides={**sizes, "vocab_size": 19})
    model.config.decoder_start_token_id = 0
    return model


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.rare, self.never = nn.Linear(6, 7), nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x):
        return self.rare(self.always(x)) if random.random() < 0.15 else self.always(x)


class Scaled(composer.models.ComposerModel):
    """FSDP leaves `scale` alone, and `shared` runs twice."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.scale = Sometimes(), nn.Linear(7, 7), nn.Parameter(torch.ones(7))

    def forward(self, batch):
        return self.shared(self.shared(self.first(batch[0])).tanh()) * self.scale

    def loss(self, outputs, batch):
        return (outputs - 1).square().mean()


def as_image(index):
    return torch.arange(6.0) * index / 50, index % 3


CHECKPOINTED = {"activation_checkpointing": True}
CASES = {
    "tiny_gpt": lambda: {"model": tiny_gpt(vocab_size=19, max_seq_len=8, d_model=20), "data": text()},
    "tied weights, checkpointed": lambda: {"model": gpt2(), "data": text(), "more": CHECKPOINTED},
    "LoRA, checkpointed": lambda: {"model": gpt2(peft_config={"r": 3}), "data": text(), "more": CHECKPOINTED},
    "an encoder that every block reads": lambda: {"model": t5(), "data": text()},
    "batch norm": lambda: {"model": classifier(norm=True), "optimizer": composer.optim.DecoupledAdamW},
    "unused, unsharded and shared": lambda: {"model": Scaled()},
    "clipping by value": lambda: {"algorithms": [algorithms.GradientClipping("value", 0.01), algorithms.MixUp(1.0)]},
    "a stream": lambda: {"data": stream.spec(Counter(23, as_image), drop_last=False)},
}


def run(sharding=None, model=None, data=None, optimizer=torch.optim.AdamW, more=(), **options):
    """`sharding` is FSDP's version and its config."""
    model, losses = model or classifier(), []
    if sharding is not None:
        stand_in_for_gpus(sharding[0])
    options = {
        "global_train_batch_size": 13,
        "device_train_microbatch_size": 2,
        "max_duration": "4ba",
        "bit_exact": True,
        "algorithms": [algorithms.GradientClipping("norm", 0.05)],
        "callbacks": [Hook(batch_end=lambda state: losses.append(state.total_loss_dict))],
        "parallelism_config": sharding and {"fsdp": {**sharding[1], **dict(more)}},
        **options,
    }
    optimizers = optimizer(model.parameters(), lr=0.01)
    trainer = trainer_for(model, optimizers=optimizers, train_dataloader=data or spec_of(Images(23)), **options)
    first = int(trainer.state.timestamp.batch)
    trainer.fit()
    state, clock = trainer.state, trainer.state.timestamp
    found = {"weights": whole_weights_of(state.model), "hash": weights_hash(state), "losses": losses, "first": first}
    trainer.close()
    return bits({**found, "clock": [int(clock.sample), int(clock.token)]})


def run_case(name, sharding=None, **options):
    torch.manual_seed(0)
    return run(sharding, **{**CASES[name](), **options})


def run_all(sharding=None):
    return {name: run_case(name, sharding) for name in CASES}


@pytest.fixture(scope="module")
def unsharded():
    return on_ranks(1, run_all)[0]


@pytest.mark.parametrize(("version", "world", "config"), WORLDS)
@pytest.mark.slow
def test_weights_hash_losses_and_clock_are_the_unsharded_runs(unsharded, version, world, config):
    for found in on_ranks(world, run_all, (version, config)):
        differing = {
            name: [key for key in each if found[name].get(key) != each[key]] for name, each in unsharded.items()
        }
        assert not {name: keys[:4] for name, keys in differing.items() if keys}


@pytest.mark.parametrize("name", ["tied weights, checkpointed", "unused, unsharded and shared"])
@pytest.mark.slow
def test_a_run_moves_between_sharded_and_unsharded_in_mid_course(tmp_path, name):
    in_shards = {"state_dict_type": "sharded"}
    legs = [(1, None), (2, (1, in_shards)), (1, None), (3, (1, {})), (2, (2, {})), (3, (1, in_shards)), (2, (1, {}))]
    for steps, (world, sharding) in enumerate(legs, 1):
        options = {"save_folder": str(tmp_path), "autoresume": True, "max_duration": f"{steps}ba"}
        found = on_ranks(world, run_case, name, sharding, **options)[0]
        assert found["first"] == str(steps - 1)
    assert found["hash"] == run_case(name, max_duration="7ba")["hash"]


@pytest.mark.parametrize("reduce_dtype", ["fp32", "bf16"])
@pytest.mark.slow_except("bf16")
def test_with_mixed_precision_sharded_worlds_agree(reduce_dtype):
    def main():
        half = {"param_dtype": "bf16", "buffer_dtype": "bf16", "reduce_dtype": reduce_dtype}
        return run_case("tied weights, checkpointed", (1, {"mixed_precision": half}))["hash"]

    [found] = {on_ranks(world, main)[0] for world in (1, 2, 3)}
    assert found != run_case("tied weights, checkpointed")["hash"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow_except("1")
def test_a_rank_sends_each_gradient_once_and_keeps_only_shards(version):
    def main():
        sent, held, exchange = [], [], torch.distributed.all_to_all_single

        def counting(received, given, *sizes):
            sent.append(given.numel() * (not sizes))
            exchange(received, given, *sizes)

        def note(state):
            gradients = [item.grad for item in state.model.parameters() if item.grad is not None]
            held.append(sum(getattr(item, "_local_tensor", item).numel() for item in gradients))

        torch.distributed.all_to_all_single = counting
        model = tiny_gpt(vocab_size=21, max_seq_len=9, d_model=12)
        size = sum(item.numel() for item in model.parameters())
        hook = Hook(after_backward=note, after_train_batch=note)
        run((version, {}), model, text(), max_duration="1ba", callbacks=[hook])
        return sum(sent) / size, max(held) / size

    for sent, held in on_ranks(3, main):
        # Seven microbatches make three rounds.
        assert (sent, held) == (pytest.approx(3, abs=0.1), pytest.approx(1 / 3, abs=0.02))


def test_evaluation_sees_each_row_once_although_ranks_take_turns():
    def main():
        model, rows = classifier(), []
        model.get_metrics = lambda is_train=False: {} if is_train else {"rows": SumMetric()}
        model.update_metric = lambda batch, outputs, metric: metric.update(len(outputs))
        hook = Hook(eval_end=lambda state: rows.append(int(state.eval_metrics["eval"]["rows"].compute())))
        run((1, {}), model, callbacks=[hook], eval_dataloader=spec_of(Images(15)), max_duration="1ba")
        return rows

    assert on_ranks(3, main) == [[15]] * 3


def test_what_fsdp_cannot_make_exact_is_refused_by_name():
    def main():
        for config, named in [
            ({"use_orig_params": False}, "use_orig_params"),
            ({"activation_checkpointing_reentrant": True}, "reentrant"),
            ({"process_group": "self"}, "process_group"),
        ]:
            with pytest.raises(DataError, match=f"bit_exact cannot be kept.*{named}"):
                run((1, config))
        with pytest.raises(DataError, match="ChannelsLast under FSDP"):
            run((1, {}), algorithms=[algorithms.ChannelsLast()])

    on_ranks(2, main)
