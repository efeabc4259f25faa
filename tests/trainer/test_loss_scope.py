"""A loss over the whole global batch, against plain PyTorch."""

import random
import weakref

import composer
import numpy as np
import pytest
import torch
from composer import algorithms
from composer.core import Precision
from composer.metrics import LossMetric
from composer.utils import dist
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from losses import Contrastive, Dice, Model, Weighted, plainly_trained, rows_of_three, trained, trainer_of
from support import largest_difference, on_ranks, spec_of
from torch import nn
from torch.nn import functional
from torchmetrics import CatMetric, MeanMetric
from training import Hook, bits, trainer_for

from loaderspec import DataError, Loader, to_dataspec
from loaderspec.callbacks import SpecCallback
from loaderspec.datasets import bucketed

WHOLE = {"loss_scope": "batch"}


def batches_of(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def drawn_cases(count):
    """A model, the rows, the global batch and the microbatch. They are drawn first, since all ranks need the same."""
    cases = []

    @seed(24)
    @settings(max_examples=count, database=None, deadline=None)
    @given(st.sampled_from([Contrastive, Weighted, Dice]), st.integers(2, 20), st.integers(1, 12), st.integers(1, 12))
    def draw(model, rows, size, microbatch):
        cases.append((model, rows, min(rows, size), microbatch))

    draw()
    return cases


@pytest.fixture(scope="module")
def cases():
    return [*drawn_cases(14), (Contrastive, 17, 8, 1), (Contrastive, 17, 8, 8), (Weighted, 13, 12, 5), (Dice, 7, 7, 2)]


@pytest.mark.parametrize(("world", "fsdp"), [(1, None), (2, None), (3, None), (3, 1), (2, 2)])
@pytest.mark.slow_except("1-*", "2-2")
def test_weights_and_losses_are_those_of_plain_pytorch_on_whole_batches(cases, world, fsdp):
    def main():
        errors = {}
        for case in cases[-8:] if fsdp else cases:
            (model, rows, size, microbatch), losses = case, []
            data, hook = rows_of_three(rows), Hook(batch_end=lambda state, to=losses: to.append(state.total_loss_dict))
            expected, expected_losses = plainly_trained(model(), batches_of(data, size))
            found = trained(model(), data, size, microbatch, fsdp, callbacks=[hook], **WHOLE)
            assert [each["loss/train/total"] for each in losses] == pytest.approx(expected_losses, abs=1e-5)
            errors[case] = largest_difference(expected, found)
        return {case: error for case, error in errors.items() if not error < 1e-5}

    assert on_ranks(world, main) == [{}] * world


@pytest.mark.slow
def test_with_bit_exact_every_world_has_the_same_bits_sharded_or_not(cases):
    def main(fsdp=None):
        def run(model, rows, size, microbatch, *middle):
            return trained(model(*middle), rows_of_three(rows), size, microbatch, fsdp, bit_exact=True, **WHOLE)

        noisy = run(Contrastive, 16, 10, 2, nn.BatchNorm1d(8), nn.Dropout(0.3))
        return [noisy, *(run(*case) for case in cases[-9:])]

    [expected] = on_ranks(1, main)
    for (model, rows, size, _), found in zip(cases[-9:], expected[1:]):
        assert largest_difference(plainly_trained(model(), batches_of(rows_of_three(rows), size))[0], found) < 1e-5
    for world, fsdp in (2, None), (3, None), (3, 1), (2, 2):
        assert [bits(found) == bits(expected) for found in on_ranks(world, main, fsdp)] == [True] * world


class Noisy(Contrastive):
    """It draws from every kind of generator, and its loss keeps a running centre."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.register_buffer("centre", torch.zeros(3))
        self.calls = 0

    def forward(self, batch):
        self.calls += 1
        noise = random.random() + torch.from_numpy(np.random.rand(len(batch[0]), 6)).float()
        return super().forward([batch[0].add_(noise), batch[1]])

    def loss(self, outputs, batch):
        loss = super().loss({**outputs, "first": outputs["first"] - self.centre}, batch)
        self.centre = 0.5 * (self.centre + outputs["first"].detach().mean(0))
        return loss


def test_with_noise_and_batchnorm_it_is_one_device_that_runs_the_microbatches_and_takes_one_loss():
    data, model, drawn = rows_of_three(28), Noisy(), []
    note = Hook(
        before_forward=lambda state: drawn.append((random.getstate(), np.random.get_state(), torch.get_rng_state()))
    )
    found = trained(model, data, 12, 2, callbacks=[note], **WHOLE)
    assert (model.calls, len(drawn), found["first.1.num_batches_tracked"]) == (14, 14, 14)

    class InPieces(Noisy):
        def forward(self, batch):
            pieces = []
            for piece in zip(*(map(torch.clone, field.split(2)) for field in batch)):
                for restore, saved in zip((random.setstate, np.random.set_state, torch.set_rng_state), drawn.pop(0)):
                    restore(saved)
                pieces.append(super().forward(piece))
            return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}

    assert largest_difference(plainly_trained(InPieces(), batches_of(data, 12))[0], found) < 1e-5
    for fsdp in None, 1:
        for theirs in on_ranks(2, lambda fsdp=fsdp: trained(Noisy(), rows_of_three(28), 12, 2, fsdp, **WHOLE)):
            assert largest_difference(found, theirs) < 1e-5


class OwnGenerator(Weighted):
    def __init__(self, generator):
        super().__init__()
        self.draw = lambda: torch.rand(8, 6, generator=generator)
        self.generator = generator

    def forward(self, batch):
        return super().forward([batch[0] * 3 * self.draw()[: len(batch[0])], batch[1]])


def test_a_models_own_generator_is_replayed_and_one_out_of_reach_is_noticed():
    class InPieces(OwnGenerator):
        def forward(self, batch):
            return torch.cat([OwnGenerator.forward(self, piece) for piece in zip(*(item.split(4) for item in batch))])

    data, model = rows_of_three(8), OwnGenerator(torch.Generator().manual_seed(0))
    expected, _ = plainly_trained(InPieces(torch.Generator().manual_seed(0)), batches_of(data, 8))
    assert largest_difference(expected, trained(model, data, 8, 4, **WHOLE)) < 1e-5
    del model.generator
    with pytest.raises(DataError, match="second run gave other outputs"):
        trained(model, data, 8, 4, **WHOLE)


def test_autocast_and_loss_scaling():
    class Half(Contrastive):
        def forward(self, batch):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                return {name: value.float() for name, value in super().forward(batch).items()}

    def main(**options):
        trainer = trainer_of(model := Half(), rows_of_three(12), 12, 4, **WHOLE, **options)
        # Composer allows fp16 only on a GPU; its scaling is the same code here.
        trainer.state.precision, trainer.state.scaler = Precision.AMP_FP16, torch.amp.GradScaler("cpu", 2.0**10)
        trainer.fit()
        return model.state_dict()

    expected, _ = plainly_trained(Half(), batches_of(rows_of_three(12), 12))
    assert largest_difference(expected, Half().state_dict()) > 2e-2
    for found in main(), on_ranks(2, main)[1], on_ranks(2, main, bit_exact=True)[1]:
        assert largest_difference(expected, found) < 1e-3


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return 2 * tensor

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


class Unusual(Model):
    """Every shape of output, read in every way. With four rows a microbatch, several sizes only happen to be four."""

    def __init__(self):
        super().__init__()
        self.prototypes, self.scale = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.tensor(0.1))

    def forward(self, batch):
        rows = self.first(batch["x"])
        by_time = torch.stack([rows * step for step in range(4)])
        each = [{"cut": row[: 1 + int(label)]} for row, label in zip(self.second(batch["x"]), batch["y"])]
        return rows, by_time, self.prototypes * 2, self.scale.exp(), each, rows @ rows.T, None

    def loss(self, outputs, batch):
        rows, by_time, prototypes, scale, each, _, _ = outputs
        assert batch["name"] == [f"row {at}" for at in range(len(batch["x"]))]
        assert batch["tags__offsets"].diff().tolist() == batch["y"].tolist() == batch["numbers"].tolist()
        rows /= 2
        scores = scale * Twice.apply(by_time)[-1] @ prototypes.T + rows.std(0).sum() * torch.arange(4)
        rest = torch.cat([item["cut"] for item in each]).logsumexp(0) * batch["tags__values"].float().mean()
        return functional.cross_entropy(scores, batch["y"]), rest


def unusual(samples):
    x, _, y = torch.utils.data.default_collate([sample for _, sample in samples])
    tags = {"tags__values": y.repeat_interleave(y), "tags__offsets": functional.pad(y.cumsum(0), (1, 0))}
    return {"x": x, "y": y, "name": [f"row {at}" for at, _ in samples], "numbers": y.numpy(), **tags}


@pytest.mark.parametrize(("world", "microbatch"), [(1, 4), (1, 1), (3, 4), (2, 2)])
def test_outputs_of_every_shape_are_joined_along_their_rows(world, microbatch):
    class Summed(Unusual):
        def loss(self, outputs, batch):
            return sum(super().loss(outputs, batch))

    rows = list(enumerate(rows_of_three(12)))
    expected, _ = plainly_trained(Summed(), [unusual(rows)])
    data = spec_of(rows, shuffle=False, collate_fn=unusual)
    for found in on_ranks(world, lambda: trained(Unusual(), data, 12, microbatch, **WHOLE)):
        assert largest_difference(expected, found) < 1e-5


class Tagger(Model):
    def forward(self, batch):
        return self.first(batch["x"])

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs.transpose(1, 2), batch["y"], weight=torch.tensor([0.2, 1.0, 5.0]))


@pytest.mark.parametrize("world", [1, 2])
def test_microbatches_of_different_widths_are_padded_as_the_dataset_pads(world):
    x, _, y = rows_of_three(45).tensors
    rows = [{"x": xs, "y": ys} for xs, ys in zip(x.split(list(range(1, 10))), y.split(list(range(1, 10))))]
    data = bucketed.spec(
        spec_of(rows), lengths=range(1, 10), pad_values={"x": 0, "y": -100}, shuffle=False, drop_last=False
    )
    expected, _ = plainly_trained(Tagger(), list(Loader(data, 9)))
    assert largest_difference(expected, on_ranks(world, lambda: trained(Tagger(), data, 9, 2, **WHOLE))[0]) < 1e-5
    own = spec_of(rows, shuffle=False, collate_fn=lambda samples: data.collate_fn(samples))
    with pytest.raises(AssertionError, match="how it is padded is not known"):
        on_ranks(2, lambda: trained(Tagger(), own, 9, 2, **WHOLE))


def test_algorithms_change_each_microbatch_and_the_loss_sees_their_targets():
    class Soft(Model):
        def forward(self, batch):
            return self.first(batch[0])

    def run(**options):
        used = [algorithms.MixUp(1.0, target_key=2), algorithms.LabelSmoothing(0.1, target_key=2)]
        return trained(Soft(), rows_of_three(24), 12, 3, algorithms=used, **options)

    assert largest_difference(run(**WHOLE), run(loss_scope="microbatch")) < 1e-6


def test_only_what_the_loss_reads_travels_and_one_microbatch_is_held_at_a_time():
    class Pictures(Weighted):
        def forward(self, batch):
            assert not [held for held in hidden if held() is not None]
            wide = self.first(batch[0].mean((1, 2))).repeat(1, 5000)
            hidden.append(weakref.ref(wide.untyped_storage()))
            return {"scores": wide[:, :3], "pictures": batch[0]}

        def loss(self, outputs, batch):
            assert batch[0].shape == (12, 50, 50, 6)
            return super().loss(outputs["scores"], batch)

    def main():
        sent = []
        for name in "all_gather", "all_gather_into_tensor", "all_to_all_single", "broadcast":
            original = getattr(torch.distributed, name)

            def counting(*arguments, original=original, **options):
                sent.extend(item.nbytes for item in arguments if torch.is_tensor(item))
                return original(*arguments, **options)

            for module in torch.distributed, torch.distributed.distributed_c10d:
                setattr(module, name, counting)
        data = [(torch.randn(50, 50, 6), np.zeros(9000), at % 3) for at in range(12)]
        trainer = trainer_of(Pictures(), data, 12, 2, **WHOLE)
        sent.clear()
        trainer.fit()
        return sum(sent)

    hidden = []
    assert max(on_ranks(2, main)) < 10_000


class InForward(Contrastive):
    def forward(self, batch):
        return super().loss(super().forward(batch), batch)

    def loss(self, outputs, batch):
        return outputs


class Similarities(Contrastive):
    def forward(self, batch):
        return self.first(batch[0]) @ self.second(batch[1]).T

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, torch.arange(len(outputs)))


class StackedViews(Model):
    def forward(self, batch):
        return torch.cat([self.first(batch[0]), self.second(batch[1])])

    def loss(self, outputs, batch):
        return functional.mse_loss(*outputs.chunk(2))


class Remembering(Model):
    def forward(self, batch):
        self.penalty = self.first(batch[0]).square().mean()
        return super().forward(batch)

    def loss(self, outputs, batch):
        return super().loss(outputs, batch) + self.penalty


class Writing(Model):
    def forward(self, batch):
        batch[0] = super().forward(batch)

    def loss(self, outputs, batch):
        return super().loss(batch[0], batch)


class Distribution(Model):
    def forward(self, batch):
        return torch.distributions.Categorical(logits=super().forward(batch))

    def loss(self, outputs, batch):
        return -outputs.log_prob(batch[2]).mean()


@pytest.mark.parametrize(
    ("model", "microbatch", "named"),
    [
        (InForward, 4, "outputs is read.*one entry for each row"),
        (InForward, 1, "outputs is read.*one entry for each row"),
        (Similarities, 4, "outputs is read.*no one axis of rows"),
        (Similarities, 1, "outputs is read.*no one axis of rows"),
        (StackedViews, 4, "outputs is read.*no one axis of rows"),
        (Remembering, 4, "attribute penalty"),
        (Writing, 4, "forward put into the batch"),
        (Distribution, 4, "Make it a tensor"),
    ],
)
def test_what_cannot_be_joined_is_refused_when_the_loss_reads_it(model, microbatch, named):
    with pytest.raises(DataError, match=named):
        trained(model(), rows_of_three(8), 8, microbatch, **WHOLE)


class Scored(Contrastive):
    loss_scope = "batch"

    def eval_forward(self, batch, outputs=None):
        outputs = self(batch) if outputs is None else outputs
        return self.loss(outputs, batch)

    def get_metrics(self, is_train=False):
        return {"loss": MeanMetric(), "by batch": LossMetric(lambda loss, _: loss), "classes": CatMetric()}

    def update_metric(self, batch, outputs, metric):
        if isinstance(metric, CatMetric):
            metric.update(batch[2] + 1.0)
        else:
            metric.update(outputs, len(batch[2]))


@pytest.mark.parametrize(
    ("world", "options"), [(1, {}), (3, {}), (2, {"fsdp": 1}), (3, {"fsdp": 1, "bit_exact": True})]
)
def test_metrics_see_each_global_batch_whole_and_once(world, options):
    data, held_out = rows_of_three(8), rows_of_three(17, seed=1)
    _, [first_loss] = plainly_trained(model := Scored(), batches_of(data, 8))
    losses = [model.loss(model(batch), batch).item() for batch in batches_of(held_out, 8)]

    def main():
        trainer = trainer_of(Scored(), data, 8, 2, eval_dataloader=spec_of(held_out, shuffle=False), **options)
        trainer.fit()
        return trainer.state.train_metric_values, trainer.state.eval_metric_values

    for training, evaluation in on_ranks(world, main):
        assert float(training["loss"]) == pytest.approx(first_loss, abs=1e-5)
        assert float(evaluation["loss"]) == pytest.approx(np.average(losses, weights=[8, 8, 1]), abs=1e-5)
        assert float(evaluation["by batch"]) == pytest.approx(np.mean(losses), abs=1e-5)
        assert evaluation["classes"].tolist() == (held_out.tensors[2] + 1).tolist()


def test_tensor_parallel_ranks_share_their_rows():
    def main():
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        plan = {"first.0": ColwiseParallel(), "first.2": RowwiseParallel()}
        parallelism = {"fsdp": {}, "tp": {"tensor_parallel_degree": 2, "layer_plan": plan}}
        found = trained(Contrastive(), rows_of_three(9), 9, 2, 1, parallelism_config=parallelism, **WHOLE)
        return found if dist.get_global_rank() == 3 else None

    expected, _ = plainly_trained(Contrastive(), batches_of(rows_of_three(9), 9))
    assert largest_difference(expected, on_ranks(4, main)[3]) < 1e-5


def test_what_it_cannot_go_with_is_refused_before_the_first_step():
    data = rows_of_three(8)
    for options, named in [
        ({"loss_scope": "global"}, "loss_scope is 'global'"),
        ({"algorithms": [algorithms.MixUp(interpolate_loss=True)]}, "interpolate_loss"),
        ({"train_dataloader": torch.utils.data.DataLoader(data, 4)}, "a DataLoader"),
    ]:
        with pytest.raises(DataError, match=named):
            trained(Scored(), data, 8, 2, **options)
    stock = {"trainer": composer.Trainer, "callbacks": [SpecCallback()], "max_duration": "1ba"}
    with pytest.raises(DataError, match="only loaderspec.Trainer"):
        trainer_for(Scored(), train_dataloader=to_dataspec(Loader(spec_of(data), 8)), **stock).fit()
