"""The same bits on any number of ranks."""

import random
from functools import partial, reduce

import pytest
import torch
from composer import Algorithm, Event, algorithms
from composer.core import Precision
from composer.models import ComposerClassifier, ComposerModel
from composer.utils import dist
from hypothesis import given
from hypothesis import strategies as st
from support import Counter, largest_difference, on_ranks, spec_of
from torch import nn
from torchmetrics import SumMetric
from training import Hook, Images, Sequences, TokenModel, bits, classifier, train, trainer_for

from loaderspec import DataError, Loader
from loaderspec.callbacks import DataMonitor
from loaderspec.datasets import mapped, stream, synthetic
from loaderspec.trainer._exact import exchange
from loaderspec.trainer._exact.tree import PartialSums, spans_by_rank

WORLDS = 2, 3, 5


class Net(ComposerModel):
    """A mean squared error of what `compute` makes of its layers and a batch's inputs."""

    def __init__(self, compute, **layers):
        super().__init__()
        self.compute, self.layers = compute, nn.ModuleDict(layers)

    def forward(self, batch):
        return self.compute(self.layers, batch[0])

    def loss(self, outputs, batch):
        return {"total": (outputs.float() - 1).square().mean(), "size": outputs.abs().mean()}


class Memory(nn.Module):
    """Buffers that are changed in place, replaced, and constant."""

    def __init__(self):
        super().__init__()
        self.register_buffer("recent", torch.zeros(6))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]), persistent=False)

    def forward(self, x):
        shifted = x - self.recent.clone() + self.calls / 100
        self.recent.lerp_(x.mean(0), 0.5)
        self.calls = self.calls + 1
        return shifted


class Halves(nn.Module):
    """Autograd gives both parameters views of one gradient."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return x * (self.first.view(1, 6) + self.second.view(1, 6))


class GradientNoise(Algorithm):
    def match(self, event, state):
        return event == Event.AFTER_TRAIN_BATCH

    def apply(self, event, state, logger):
        for parameter in state.model.parameters():
            parameter.grad += 0.01 * torch.randn_like(parameter)


def pad_and_jitter(samples):
    rows = [torch.ones(1 + index % 5, 6) * index / 20 for index, _ in samples]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return [padded + torch.rand(padded.shape) + random.random(), torch.tensor([label for _, label in samples])]


def centred(batch):
    return [batch[0] - batch[0].mean(0) + torch.rand(6), batch[1]]


def in_bf16(layers, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return layers.b(layers.a(x).relu())


def tied_and_unused():
    def compute(layers, x):
        x = layers.same(layers.a(layers.halves(x)).tanh())
        # Most microbatches leave it out, and some steps do.
        return layers.rare(x) if random.random() < 0.15 else x

    model = Net(compute, halves=Halves(), **{name: nn.Linear(6, 6) for name in ("a", "same", "rare", "never")})
    model.layers.same.weight = model.layers.a.weight
    return {"model": model, "algorithms": [clipping()]}


def buffers():
    def compute(layers, x):
        x = layers.spectral(layers.memory(x)).unflatten(1, (2, 3))
        return layers.instance(layers.twice(layers.twice(layers.cumulative(x)) ** 2)) + x

    norms = {"twice": nn.BatchNorm1d(2), "cumulative": nn.BatchNorm1d(2, momentum=None)}
    norms["instance"] = nn.InstanceNorm1d(2, track_running_stats=True)
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6))
    return {"model": Net(compute, memory=Memory(), spectral=spectral, **norms)}


def convolutions():
    layers = nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 2)
    used = [algorithms.ChannelsLast(), algorithms.CutMix(), algorithms.EMA(half_life="2ba", update_interval="1ba")]
    data = synthetic.spec(29, (3, 4, 4), drop_last=False)
    return {"model": ComposerClassifier(nn.Sequential(*layers), 2), "data": data, "algorithms": used}


def clipping():
    return algorithms.GradientClipping("norm", 0.05)


def linear(compute=lambda layers, x: layers.b(layers.drop(layers.a(x)))):
    return Net(compute, a=nn.Linear(6, 32), drop=nn.Dropout(0.3), b=nn.Linear(32, 3))


LENGTHS = [8, 1, 0, 0, 3, 7, 2, 5, 0, 0, 4, 6, 1] + [0] * 13 + [2, 3, 0]
CASES = {
    "dropout, mixup and clipping": lambda: {"algorithms": [algorithms.MixUp(1.0), clipping(), GradientNoise()]},
    "batch norm": lambda: {"model": classifier(norm=True)},
    "one row a microbatch": lambda: {"device_train_microbatch_size": 1},
    "one microbatch a step": lambda: {"device_train_microbatch_size": 64},
    "tokens": lambda: {"model": TokenModel(), "data": spec_of(Sequences(LENGTHS), shuffle=False)},
    "tied and unused": tied_and_unused,
    "buffers": buffers,
    "convolutions": convolutions,
    "bf16 autocast": lambda: {"model": linear(in_bf16)},
    "bf16 weights": lambda: {"model": linear(lambda layers, x: layers.b(layers.a(x.bfloat16()))).bfloat16()},
    "loss scaling": lambda: {"model": linear(lambda layers, x: layers.b(layers.a(x)).half()), "is_scaled": True},
    "a collate_fn that pads and draws": lambda: {
        "model": linear(),
        "data": spec_of([(index, 0) for index in range(29)], collate_fn=pad_and_jitter),
        "num_workers": int(dist.get_world_size() == 2),
    },
    "a prefetch_fn": lambda: {"data": spec_of(Images(29), prefetch_fn=centred)},
    "a batched map": lambda: {"data": mapped.spec(synthetic.spec(29, 6), function=double, batched=True)},
    "a stream": lambda: {
        "model": linear(),
        "data": stream.spec(Counter(29, lambda index: (index, 0)), collate_fn=pad_and_jitter, drop_last=False),
    },
    "a closure": lambda: {"model": linear(in_bf16), "optimizer": partial(torch.optim.LBFGS, lr=0.1, max_iter=2)},
    "skipped steps": lambda: {"skip_steps": [0, 4], "callbacks": [DataMonitor()]},
}


def double(batch):
    return 2 * batch[0], batch[1]


def run(model=None, data=None, optimizer=torch.optim.AdamW, is_scaled=False, callbacks=(), **options):
    """Everything in a checkpoint that the run decides, and each step's logged losses."""
    model, losses = model or classifier(), []
    options = {
        "global_train_batch_size": 13,
        "device_train_microbatch_size": 2,
        "max_duration": "7ba",
        "bit_exact": True,
        "callbacks": [*callbacks, Hook(batch_end=lambda state: losses.append(state.total_loss_dict))],
        **options,
    }
    data = data or spec_of(Images(29))
    trainer = trainer_for(model, optimizers=optimizer(model.parameters()), train_dataloader=data, **options)
    if is_scaled:
        # Composer allows fp16 only on a GPU; its scaling is the same code here. The first steps overflow.
        trainer.state.precision, trainer.state.scaler = Precision.AMP_FP16, torch.amp.GradScaler("cpu", 2.0**21)
    trainer.fit()
    state, clock = trainer.state, trainer.state.timestamp
    found = {"model": trainer._original_model.state_dict(), "optimizer": state.optimizers[0].state_dict()}
    found |= {"scaler": state.scaler.state_dict(), "losses": losses, "clock": [int(clock.sample), int(clock.token)]}
    trainer.close()
    return found


def run_case(name, **options):
    torch.manual_seed(0)
    return run(**{**CASES[name](), **options})


@pytest.fixture(scope="module")
def on_each_world():
    def main():
        # So small that tensors spread over buckets.
        exchange._BUCKET_BYTES, exchange._LEAST_SLICE_BYTES = (1000, 1) if dist.get_world_size() < 5 else (1 << 20, 1)
        return {name: bits(run_case(name)) for name in CASES}

    return on_ranks(1, main)[0], {world: on_ranks(world, main) for world in WORLDS}


@pytest.mark.slow
def test_the_whole_checkpoint_and_the_losses_agree_on_every_rank_of_every_world(on_each_world):
    expected, worlds = on_each_world
    for world, ranks in worlds.items():
        for found in ranks:
            differing = {
                name: [key for key in found[name] if found[name][key] != expected[name][key]] for name in CASES
            }
            assert not {name: keys for name, keys in differing.items() if keys}, f"on {world} ranks"
            assert found == expected


@pytest.mark.parametrize("name", ["batch norm", "tokens", "convolutions", "loss scaling"])
def test_it_trains_as_one_device_does_without_it(name):
    sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
    exact, plain = (run_case(name, optimizer=sgd, bit_exact=choice) for choice in (True, False))
    assert largest_difference(exact["model"], plain["model"]) < 1e-5
    assert largest_difference(exact["model"], run_case(name, optimizer=sgd, max_duration="6ba")["model"]) > 1e-4
    assert exact["losses"] == [pytest.approx(losses, abs=1e-5) for losses in plain["losses"]]
    assert (exact["clock"], exact["scaler"]) == (plain["clock"], plain["scaler"])
    assert name != "loss scaling" or 1 < exact["scaler"]["scale"] < 2.0**21


def test_statistics_are_those_of_microbatches_run_in_turn_and_other_buffers_the_first_ones():
    def final(bit_exact, **layers):
        torch.manual_seed(0)
        model = buffers()["model"]
        model.layers.update(layers)
        return run(model, bit_exact=bit_exact, optimizer=partial(torch.optim.SGD, lr=0.01))["model"]

    plain_layers = {"memory": nn.Identity(), "spectral": nn.Identity()}
    assert largest_difference(final(True, **plain_layers), final(False, **plain_layers)) < 1e-5
    assert final(True)["layers.memory.calls"] == 7


def test_an_unused_parameter_has_no_gradient_and_so_no_decay():
    torch.manual_seed(0)
    case = tied_and_unused()
    before = {name: value.clone() for name, value in case["model"].state_dict().items()}
    after = run(**case)["model"]
    assert [name for name in before if torch.equal(before[name], after[name])] == [
        "layers.never.weight",
        "layers.never.bias",
    ]


def test_threads_are_fixed_for_the_run_and_given_back():
    def main(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        model = Net(lambda layers, x: layers.b(layers.a(x)), a=nn.Linear(6, 40000), b=nn.Linear(40000, 3))
        return bits(run(model, algorithms=[clipping()], max_duration="2ba")), torch.get_num_threads()

    (one, _), (two, given_back) = (on_ranks(1, main, threads)[0] for threads in (1, 2))
    assert one == two
    assert given_back == 2


@pytest.mark.parametrize("name", ["convolutions", "tied and unused"])
@pytest.mark.slow_except("tied and unused")
def test_a_resume_onto_other_worlds_ends_on_the_same_bits(tmp_path, name):
    def main(steps):
        found = run_case(name, save_folder=str(tmp_path), autoresume=True, max_duration=f"{steps}ba")
        return bits(found["model"])

    *_, found = [on_ranks(world, main, steps)[0] for world, steps in [(3, 2), (1, 4), (2, 7)]]
    assert found == bits(run_case(name, save_folder=str(tmp_path / "unbroken"))["model"])


def test_ranks_that_build_other_weights_start_from_the_firsts():
    def main():
        torch.manual_seed(dist.get_global_rank())
        return bits(run(linear()))

    assert on_ranks(2, main) == on_ranks(1, main) * 2


@given(st.integers(1, 200), st.integers(1, 40))
def test_every_world_builds_the_same_tree(count, world):
    def tree_of(spans):
        sums = PartialSums(count, lambda *pair: pair)
        for span in spans:
            sums.push(span, tree_of(range(at, at + 1) for at in span) if len(span) > 1 else span.start)
        [whole] = sums.sums
        return whole

    by_rank = spans_by_rank(count, world)
    spans = reduce(list.__add__, by_rank)
    assert [index for span in spans for index in span] == list(range(count))
    assert tree_of(spans) == tree_of(range(at, at + 1) for at in range(count))
    shares = [sum(map(len, own)) for own in by_rank]
    assert max(shares) - min(shares) <= 1
    assert max(map(len, by_rank)) <= (1 if world.bit_count() == 1 else 2 * max(shares).bit_length())


def test_a_sum_over_ranks_keeps_the_sign_of_zero():
    def main():
        own = [{"zero": torch.tensor([-0.0, 0.0])} if dist.get_global_rank() else {}]
        dist.initialize_dist("cpu")
        return exchange.sum_over_ranks(own, 2, {"zero": torch.empty(2)})["zero"].signbit().tolist()

    assert on_ranks(2, main) == [[True, False]] * 2


def test_callbacks_see_a_ranks_whole_batch():
    def seen(**options):
        batches = []
        run(callbacks=[Hook(batch_start=lambda state: batches.append(state.batch))], **options)
        return bits(batches)

    assert seen() == seen(bit_exact=False)


def test_evaluation_pads_and_draws_alike_on_every_world():
    def main():
        model, sums = linear(), []
        model.get_metrics = lambda is_train=False: {} if is_train else {"sum": SumMetric()}
        model.eval_forward = lambda batch, outputs=None: model(batch)
        model.update_metric = lambda batch, outputs, metric: metric.update((outputs * 1000).round().sum())
        hook = Hook(eval_end=lambda state: sums.append(float(state.eval_metrics["eval"]["sum"].compute())))
        data = spec_of([(index, 0) for index in range(17)], collate_fn=pad_and_jitter, shuffle=False)
        run(model, callbacks=[hook], eval_dataloader=data, eval_interval="3ba")
        return sums

    torch.manual_seed(0)
    [expected] = on_ranks(1, main)
    assert len(expected) == 3
    assert on_ranks(3, main) == [expected] * 3


def with_layer(layer):
    return {"model": Net(lambda layers, x: layers.a(x), a=nn.Linear(6, 2), extra=layer)}


def shrink(state):
    with torch.no_grad():
        next(state.model.parameters()).mul_(0.9)


def shrink_unseen(state):
    next(state.model.parameters()).data.mul_(0.9)


@pytest.mark.parametrize(
    ("named", "options"),
    [
        ("size auto", lambda: {"device_train_microbatch_size": "auto"}),
        ("Give device_train_microbatch_size", lambda: {"device_train_microbatch_size": None}),
        ("tensor parallelism", lambda: {"parallelism_config": {"fsdp": {}, "tp": {"tensor_parallel_degree": 2}}}),
        ("torch.compile", lambda: {"compile_config": {}}),
        ("amp_fp8", lambda: {"precision": "amp_fp8"}),
        ("SAM", lambda: {"algorithms": [algorithms.SAM()]}),
        ("CutOut", lambda: {"algorithms": [algorithms.CutOut()]}),
        ("ColOut.*batch=False", lambda: {"algorithms": [algorithms.ColOut()]}),
        ("GyroDropout", lambda: {"algorithms": [algorithms.GyroDropout()]}),
        ("a sharded stream", lambda: {"data": stream.spec(Counter(30), sharded=True)}),
        ("a DataLoader", lambda: {"data": torch.utils.data.DataLoader(Images(8), 4)}),
        ("SyncBatchNorm layers.extra", lambda: with_layer(nn.SyncBatchNorm(2))),
        ("sparse gradients of layers.extra", lambda: with_layer(nn.Embedding(2, 2, sparse=True))),
        ("max_norm of layers.extra", lambda: with_layer(nn.Embedding(2, 2, max_norm=1))),
        ("lazy layer layers.extra", lambda: with_layer(nn.LazyLinear(2))),
        ("changed state.batch", lambda: {"callbacks": [Hook(batch_start=lambda state: state.batch[0].numpy().sort())]}),
        ("change to module.0.weight", lambda: {"callbacks": [Hook(before_forward=shrink_unseen)]}),
        ("changed state.batch", lambda: {"callbacks": [Hook(after_dataloader=lambda state: state.batch[0].neg_())]}),
        ("change to module.0.weight", lambda: {"callbacks": [Hook(before_forward=shrink)]}),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name_before_the_first_step(named, options):
    options = options()
    options["callbacks"] = [*options.get("callbacks", ()), Hook(batch_end=pytest.fail)]
    with pytest.raises(DataError, match=f"bit_exact cannot be kept.*{named}"):
        run(**options)


def test_ranks_with_other_microbatches_are_refused():
    def main():
        with pytest.raises(DataError, match="rank 1 has .* microbatches of 3"):
            run(device_train_microbatch_size=2 + dist.get_global_rank())

    on_ranks(2, main)


def test_a_loader_gives_plain_batches_again_afterwards():
    loader = Loader(spec_of(Images(48)), 12)
    train(data=loader, bit_exact=True)
    assert loader.peek()[0].shape == (12, 6)
    assert largest_difference(train(data=loader), train()) == 0
