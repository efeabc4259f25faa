"""Evaluation and prediction see each row once."""

import pytest
import torch
from composer.models import ComposerModel
from scipy.stats import mannwhitneyu
from support import on_ranks, spec_of
from torchmetrics import CatMetric, SumMetric
from torchmetrics.classification import BinaryAUROC
from training import Hook, Images, classifier, trainer_for


class Scorer(ComposerModel):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        assert len(batch), "real models crash on zero rows"
        return batch * self.scale

    def loss(self, outputs, batch):
        return outputs.mean()

    def eval_forward(self, batch, outputs=None):
        return self(batch)

    def get_metrics(self, is_train=False):
        return {} if is_train else {"sum": SumMetric(), "rows": CatMetric(), "auroc": BinaryAUROC()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs.sin().abs(), batch % 2) if isinstance(metric, BinaryAUROC) else metric.update(outputs)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_every_size_from_1_to_13_is_exact(world):
    def main():
        trainer, found = trainer_for(Scorer(), global_eval_batch_size=5, device_eval_microbatch_size=2), {}
        for size in range(1, 14):
            spec = spec_of(range(1, size + 1), drop_last=True)
            trainer.eval({f"size {size}": spec})
            values = {name: metric.compute() for name, metric in trainer.state.eval_metrics[f"size {size}"].items()}
            found[size] = values, int(trainer.state.eval_timestamp.sample), trainer.predict(spec)
        return found

    results = on_ranks(world, main)
    for size, (values, counted, _) in results[0].items():
        rows = torch.arange(1, size + 1)
        assert sorted(values["rows"].reshape(-1).tolist()) == rows.tolist()
        assert (values["sum"], counted) == (rows.sum(), size)
        if size > 1:
            odd, even = rows[::2].sin().abs(), rows[1::2].sin().abs()
            assert values["auroc"] == pytest.approx(mannwhitneyu(odd, even).statistic / len(odd) / len(even))
        steps = zip(*(result[size][2] for result in results), strict=True)
        assert torch.cat([part for step in steps for part in step]).tolist() == rows.tolist()


def test_every_evaluation_sees_the_same_batches():
    seen = []
    hook = Hook(
        eval_start=lambda state: seen.append([]),
        eval_batch_start=lambda state: seen[-1].append(state.batch[0].tolist()),
    )
    options = {
        "global_train_batch_size": 4,
        "max_duration": "3ba",
        "eval_interval": "1ba",
        "eval_subset_num_batches": 2,
    }
    trainer_for(
        classifier(),
        train_dataloader=spec_of(Images(8)),
        eval_dataloader=spec_of(Images(30)),
        callbacks=[hook],
        **options,
    ).fit()
    assert len(seen[0]) == 2
    assert seen == [seen[0]] * 3
