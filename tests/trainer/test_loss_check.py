"""With no loss_scope, a loss that is not a mean is refused, and one that is trains as if nothing had been tried."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
import transformers
from composer.algorithms import SeqLengthWarmup
from composer.models import HuggingFaceModel
from losses import Contrastive, Dice, Model, Weighted, plainly_trained, rows_of_three, trained, trainer_of
from support import largest_difference, no_warnings, on_ranks, spec_of
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from training import Hook, Sequences, TokenModel, bits

from loaderspec import DataError, DataWarning, Loader, split_batch
from loaderspec.datasets import mapped, mixture
from loaderspec.models.tiny_gpt import tiny_gpt

NAMES_THE_CHOICES = 'not a mean.*loss_scope="batch".*loss_scope="microbatch".*count_loss_tokens'


def with_loss(loss, *middle):
    model = Model(*middle)
    model.loss = loss
    return model


class Noise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.generator, self.seen = draw, np.random.default_rng(0), []

    def forward(self, x):
        self.seen.append(len(x))
        return x + self.draw(self, x)


class InForward(Contrastive):
    def forward(self, batch):
        return super().loss(super().forward(batch), batch)

    def loss(self, outputs, batch):
        return outputs


def balanced(outputs, batch):
    """With the term that keeps a mixture's experts equally busy."""
    shares = functional.one_hot(outputs.argmax(1), 3).float().mean(0)
    return functional.cross_entropy(outputs, batch[2]) + 0.01 * 3 * (shares * outputs.softmax(1).mean(0)).sum()


def gaussian():
    return Noise(lambda _, x: torch.randn_like(x))


NOT_MEANS = {
    "contrastive": Contrastive,
    "in forward": InForward,
    "class weights": Weighted,
    "Dice": Dice,
    "with dropout and BatchNorm": lambda: Weighted(nn.BatchNorm1d(8), nn.Dropout(0.5)),
    "with noise": lambda: Contrastive(gaussian()),
    "a sum": lambda: with_loss(lambda out, batch: functional.cross_entropy(out, batch[2], reduction="sum"), gaussian()),
    "an ignored class": lambda: with_loss(lambda out, batch: functional.cross_entropy(out, batch[2], ignore_index=0)),
}
MEANS = {
    "plain": Model,
    "BatchNorm and dropout": lambda: Model(nn.BatchNorm1d(8), nn.Dropout(0.5)),
    "BatchNorm without statistics": lambda: Model(nn.BatchNorm1d(8, track_running_stats=False)),
    "torch's noise": lambda: Model(Noise(lambda _, x: torch.randn_like(x) * torch.randint(5, (len(x), 1)))),
    "other noise": lambda: Model(Noise(lambda _, x: torch.bernoulli(x.sigmoid()) * 3 + random.random())),
    "NumPy's noise": lambda: Model(Noise(lambda _, x: torch.from_numpy(np.random.randn(*x.shape)).float())),
    "its own generator": lambda: Model(
        Noise(lambda own, x: torch.from_numpy(own.generator.normal(size=x.shape)).float())
    ),
    "spectral norm": lambda: Model(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
    "a small auxiliary term": lambda: with_loss(balanced),
    "a lazy layer": lambda: Model(nn.LazyLinear(8)),
}


@pytest.mark.parametrize(
    ("world", "size", "microbatch", "options"),
    [(1, 32, 8, {}), (1, 32, 1, {}), (2, 32, None, {}), (3, 24, 2, {"fsdp": 1}), (2, 16, 1, {"bit_exact": True})],
)
@pytest.mark.slow_except("1-*", "2-32-*")
def test_a_loss_that_is_no_mean_is_refused_before_the_first_step(world, size, microbatch, options):
    def main():
        for name, model in NOT_MEANS.items():
            with pytest.raises(DataError, match=NAMES_THE_CHOICES):
                trained(
                    model(),
                    rows_of_three(32),
                    size,
                    microbatch,
                    callbacks=[Hook(batch_end=lambda _, name=name: pytest.fail(name))],
                    **options,
                )

    on_ranks(world, main)


def test_it_is_refused_with_one_row_a_rank_and_with_one_rare_row():
    with pytest.raises(AssertionError, match="not a mean"):
        on_ranks(2, lambda: trained(Contrastive(), rows_of_three(2), 2, None))
    data = rows_of_three(256)
    data.tensors[2].zero_()[77] = 2
    with pytest.raises(DataError, match="not a mean"):
        trained(Weighted(), data, 256, 2)


@pytest.mark.parametrize(("world", "options"), [(1, {}), (2, {"fsdp": 1})])
def test_class_weights_are_refused_at_the_first_step_that_they_would_spoil(world, options):
    def main():
        data, steps = rows_of_three(64), []
        data.tensors[2].zero_()[37] = 2
        with pytest.raises(DataError, match="not a mean"):
            trained(Weighted(), data, 16, 4, callbacks=[Hook(batch_end=steps.append)], **options)
        return len(steps)

    assert on_ranks(world, main) == [2] * world


def test_a_batch_that_only_its_split_fn_understands_is_tried_too():
    class ByColumn(torch.utils.data.TensorDataset):
        def count_rows(self, batch):
            return len(batch[2])

    def run(model):
        model.register_forward_pre_hook(lambda _, given: ([given[0][0].T, given[0][1].T, given[0][2]],))
        data = spec_of(
            ByColumn(*rows_of_three(16).tensors),
            collate_fn=lambda rows: [torch.stack(field, dim=-1) for field in zip(*rows)],
            split_fn=lambda batch, n: list(zip(*(field.tensor_split(n, dim=-1) for field in batch))),
        )
        return trained(model, data, 16, 4)

    with no_warnings():
        run(Model())
    with pytest.raises(DataError, match="not a mean"):
        run(Contrastive())


def test_a_batch_that_is_not_cut_needs_no_scope_and_microbatch_means_what_it_says():
    data = rows_of_three(8)
    assert (
        largest_difference(trained(Contrastive(), data, 8, None), plainly_trained(Contrastive(), [data[:]])[0]) < 1e-6
    )

    class InHalves(InForward):
        def forward(self, batch):
            return sum(InForward.forward(self, half) for half in zip(*(field.chunk(2) for field in batch))) / 2

    found = trained(Contrastive(), data, 8, 4, loss_scope="microbatch")
    assert largest_difference(found, plainly_trained(InHalves(), [data[:]])[0]) < 1e-6


@pytest.mark.parametrize(
    ("world", "microbatch", "options"),
    [(1, 2, {}), (2, 8, {}), (2, 3, {"fsdp": 1}), (2, 4, {"fsdp": 2, "bit_exact": True})],
)
@pytest.mark.slow
def test_a_mean_passes_and_the_check_leaves_no_trace(world, microbatch, options):
    def run(name, **scope):
        torch.manual_seed(0)
        model = MEANS[name]()
        weights = trained(model, rows_of_three(48), 24, microbatch, **options, **scope)
        return bits(weights), [module.seen for module in model.modules() if isinstance(module, Noise)]

    def main():
        names = [name for name in MEANS if world == 1 or name != "a lazy layer"]
        with warnings.catch_warnings(action="error", category=DataWarning):
            return [name for name in names if run(name) != run(name, loss_scope="microbatch")]

    assert on_ranks(world, main) == [[]] * world


@pytest.mark.parametrize("fsdp", [None, 1])
def test_a_model_that_cannot_be_tried_trains_with_a_warning(fsdp):
    def run(**scope):
        fixed = Model(nn.Unflatten(0, (2, 4)), nn.Flatten(0, 1))
        return bits(trained(fixed, rows_of_three(32), 16, 8, fsdp, **scope))

    def main():
        with pytest.warns(DataWarning, match="cannot be checked"):
            return run() == run(loss_scope="microbatch")

    assert on_ranks(1, main) == [True]


def test_a_run_of_the_release_goes_on_as_it_was_through_later_checkpoints_too(tmp_path):
    options = {"save_folder": str(tmp_path), "autoresume": True}
    trained(Contrastive(), rows_of_three(32), 8, 2, max_duration="1ba", loss_scope="microbatch", **options)
    with pytest.raises(DataError, match="not a mean"):
        trained(Contrastive(), rows_of_three(32), 8, 2, load_path=str(tmp_path / "latest-rank0.pt"))
    saved = torch.load(tmp_path / "ep0-ba1-rank0.pt", weights_only=False)
    del saved["state"]["callbacks"]["SpecCallback"]["train"]["reading_version"]
    torch.save(saved, tmp_path / "ep0-ba1-rank0.pt")
    for steps in "2ba", "4ba":
        with pytest.warns(DataWarning, match="goes on as it was"):
            found = trained(Contrastive(), rows_of_three(32), 8, 2, max_duration=steps, **options)
    assert bits(found) == bits(trained(Contrastive(), rows_of_three(32), 8, 2, loss_scope="microbatch"))


def test_a_mean_over_tokens_needs_them_counted():
    counted = Sequences([8, 1, 2, 7, 3, 8, 1, 1])
    trained(TokenModel(), counted, 8, 2)
    with pytest.raises(DataError, match=NAMES_THE_CHOICES):
        trained(TokenModel(), [counted[at] for at in range(8)], 8, 2)


def gpt2(kind=transformers.GPT2LMHeadModel):
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "n_embd": 8, "n_layer": 1, "n_head": 2, "num_labels": 9, "classifier_dropout": 0}
    return kind(transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, pad_token_id=0))


class MeanOfRows(HuggingFaceModel):
    def loss(self, outputs, batch):
        labels = batch["labels"][:, 1:]
        losses = functional.cross_entropy(outputs.logits[:, :-1].transpose(1, 2), labels, reduction="none")
        return (losses.sum(1) / (labels != -100).sum(1)).mean()


@pytest.mark.parametrize(
    "make",
    [
        lambda: HuggingFaceModel(gpt2()),
        lambda: HuggingFaceModel(gpt2(transformers.GPT2ForTokenClassification)),
        lambda: MeanOfRows(gpt2()),
        lambda: tiny_gpt(vocab_size=9, max_seq_len=8, d_model=8, dropout=0),
    ],
)
def test_labels_are_counted_as_the_model_counts_them_whatever_the_dataset(make):
    counted, model = Sequences([8, 2, 2, 7, 3, 8, 2, 4]), make()
    expected, _ = plainly_trained(copy.deepcopy(model), [{"input_ids": counted.ids, "labels": counted.labels}])
    # The dataset's own count takes in the first label, which a causal model skips.
    for data in [counted[at] for at in range(8)], *([counted] if type(model) is HuggingFaceModel else []):
        assert largest_difference(expected, trained(copy.deepcopy(model), data, 8, 1)) < 1e-6
        assert largest_difference(expected, on_ranks(2, trained, copy.deepcopy(model), data, 8, 3)[0]) < 1e-6


@pytest.mark.parametrize("world", [1, 2])
def test_the_clock_counts_the_tokens_that_are_left_after_an_algorithm(world):
    def main():
        rows, seen = [{"input_ids": ids, "labels": ids} for ids in torch.randint(9, (24, 32))], []
        count = Hook(before_forward=lambda state: seen.append(state.batch["input_ids"].numel()))
        warmup = SeqLengthWarmup(duration=1.0, min_seq_length=8, max_seq_length=32)
        trainer = trainer_of(HuggingFaceModel(gpt2()), rows, 4, 2, algorithms=[warmup], callbacks=[count])
        trainer.fit()
        return sum(seen), int(trainer.state.timestamp.token)

    seen, clocks = zip(*on_ranks(world, main))
    assert sum(seen) < 24 * 32
    assert clocks == (sum(seen),) * world


SERIES = list(torch.randn(4, 4, 6))


class Counted(list):
    def count_rows(self, batch):
        return batch.shape[1]


@pytest.mark.parametrize(
    "data",
    [
        lambda: spec_of(SERIES, collate_fn=pad_sequence),
        lambda: spec_of(SERIES, collate_fn=lambda rows: np.stack(rows, axis=1)),
        lambda: spec_of(SERIES, collate_fn=lambda rows: [torch.stack(rows)[:, 0], torch.ones(4)]),
        lambda: spec_of(SERIES, prefetch_fn=lambda batch: batch.transpose(0, 1)),
        lambda: spec_of(SERIES, collate_fn=pad_sequence, prefetch_fn=torch.tanh),
        lambda: mapped.spec(spec_of(SERIES), function=lambda batch: batch.transpose(0, 1), batched=True),
        lambda: spec_of(Counted(SERIES), collate_fn=pad_sequence),
        lambda: spec_of(Counted(torch.randn(4, 5, 6)), collate_fn=pad_sequence),
        lambda: mixture.spec([spec_of(SERIES, collate_fn=pad_sequence)] * 2, weights=[1, 1]),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_an_axis_that_only_happens_to_be_as_long_as_the_batch_is_never_cut(data, workers):
    with pytest.raises(DataError, match="first axis|made 4 rows of 1"):
        trained(Model(), data(), 4, 2, num_workers=workers, callbacks=[Hook(before_forward=pytest.fail)])


def test_rows_that_are_first_are_cut_although_another_axis_is_as_long():
    [batch] = Loader(spec_of(SERIES, shuffle=False, collate_fn=torch.stack), 4)
    assert torch.equal(split_batch(batch, 2)[1], torch.stack(SERIES[2:]))
