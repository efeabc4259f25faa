"""Rows' lengths on their way from any collate_fn, through workers and devices, to the Trainer's microbatches."""

import pytest
import torch
from composer.models import ComposerModel
from torch.nn.utils.rnn import pad_sequence
from training import trainer_for

from loaderspec import DataError, Loader
from loaderspec.datasets import bucketed, concat, mapped

LENGTHS = [6, 5, 4, 3]


def silence(**options):
    rows = [torch.zeros(length) for length in LENGTHS]
    return bucketed.spec(rows, lengths=LENGTHS, pad_values=0, shuffle=False, **options)


def pad_right(rows):
    return pad_sequence(rows, batch_first=True)


def pad_to_eight(rows):
    return pad_sequence([*rows, torch.zeros(8)], batch_first=True)[:-1]


class Widths(ComposerModel):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, batch):
        self.seen.append(batch.shape[1])
        return batch * self.weight

    def loss(self, outputs, batch):
        return outputs.mean()


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"device": "meta"}])
@pytest.mark.parametrize("collate_fn", [None, pad_right])
def test_lengths_reach_the_split_fn(collate_fn, options):
    spec = silence(collate_fn=collate_fn)
    with Loader(spec, 4, **options) as loader:
        batch = loader.peek()
    if batch.is_meta:
        assert spec.dataset.traits.count_padding(batch) == (6, 24)
    else:
        assert [piece.shape[1] for piece in spec.split_fn(batch, 4)] == LENGTHS


@pytest.mark.parametrize("bit_exact", [False, True])
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (silence(), [6, 4]),
        (concat.spec([silence(collate_fn=pad_right)]), [6, 4]),
        (silence(collate_fn=pad_to_eight), [8, 8]),
    ],
)
def test_a_microbatch_is_as_wide_as_its_longest_row(spec, expected, bit_exact):
    model, sizes = Widths(), {"global_train_batch_size": 4, "device_train_microbatch_size": 2}
    trainer_for(model, train_dataloader=spec, max_duration="1ba", bit_exact=bit_exact, **sizes).fit()
    assert model.seen[-2:] == expected


class Labelled(list):
    pad_values = {"labels": -100}

    def count_loss_tokens(self, batch):
        return int((batch["labels"] != -100).sum())


def test_only_training_needs_the_count_of_loss_tokens():
    source = bucketed.spec(Labelled({"labels": torch.ones(size)} for size in LENGTHS), lengths=LENGTHS, shuffle=False)
    spec, model = mapped.spec(source, function=lambda row: row["labels"], collate_fn=pad_right), Widths()
    trainer = trainer_for(model, global_train_batch_size=4, global_eval_batch_size=4)
    assert len(trainer.predict(spec)[0]) == 4
    with pytest.raises(DataError, match="count_loss_tokens"):
        trainer.fit(train_dataloader=spec, duration="1ba")


class WidthsOfX(Widths):
    def forward(self, batch):
        return super().forward(batch["x"])


def test_the_trainer_keeps_values_that_a_function_has_moved_into_the_padding():
    rows = [{"x": torch.arange(1.0, 1 + length)} for length in LENGTHS]
    spec = bucketed.spec(rows, lengths=LENGTHS, pad_values={"x": 0}, return_lengths=True, shuffle=False)
    flipped = spec._replace(prefetch_fn=lambda batch: {**batch, "x": batch["x"].flip(1)})
    for each, expected in (spec, [6, 4]), (flipped, [6, 6]):
        model, sizes = WidthsOfX(), {"global_train_batch_size": 4, "device_train_microbatch_size": 2}
        trainer_for(model, train_dataloader=each, max_duration="1ba", **sizes).fit()
        assert model.seen[-2:] == expected
