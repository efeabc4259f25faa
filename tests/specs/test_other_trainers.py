"""The Loader without Composer."""

import lightning
import torch
from support import global_batches, largest_difference, on_ranks, spec_of
from training import Images, classifier, weights_of

from loaderspec import Loader


def test_a_plain_ddp_loop_matches_one_process():
    def main():
        torch.distributed.init_process_group("gloo")
        module = classifier(dropout=0).module
        model, optimizer = torch.nn.parallel.DistributedDataParallel(module), torch.optim.SGD(module.parameters(), 0.1)
        loader = Loader(spec_of(Images(15)), 7, seed=1, filler=True)
        for x, y in loader.epochs(2):
            weight = loader.real_rows * loader.world_size / loader.global_rows
            (torch.nn.functional.cross_entropy(model(x), y) * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights_of(module)

    assert largest_difference(on_ranks(1, main)[0], on_ranks(3, main)[1]) < 1e-5


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.scale, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return (batch * self.scale).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_lightning_fits_on_two_ranks_and_resumes_mid_epoch(tmp_path):
    spec = spec_of(range(16))

    def fit(checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False, "enable_progress_bar": False}
        model = Recorder()
        lightning.Trainer(max_epochs=3, callbacks=[saver], **options).fit(
            model, Loader(spec, 4, seed=5), ckpt_path=checkpoint
        )
        return model.seen

    expected = global_batches(spec, 4, epochs=3)
    assert [a + b for a, b in zip(*on_ranks(2, fit))] == expected
    assert [a + b for a, b in zip(*on_ranks(2, fit, tmp_path / "step=6.ckpt"))] == expected[6:]
