"""Accelerate, Hugging Face's Trainer and Lightning on two real ranks: training, resuming, and each row scored once."""

import os

import accelerate
import lightning
import pytest
import pytorch_lightning
import torch
import torchmetrics
import transformers
from support import Counter, global_batches, largest_difference, on_ranks, spec_of
from training import Images, classifier, weights_of

import loaderspec
from loaderspec.datasets import stream
from loaderspec.integrations.accelerate import Loader
from loaderspec.integrations.lightning import EachRowOnce
from loaderspec.integrations.transformers import Trainer

# In batches of 4, the last leaves one of two ranks without a row.
ROWS = 17


def test_accelerate_trains_resumes_and_gathers_each_row_once(tmp_path):
    def run(resumes=False):
        accelerator, module = accelerate.Accelerator(cpu=True), classifier(dropout=0).module
        model, optimizer = accelerator.prepare(module, torch.optim.SGD(module.parameters(), 0.1, momentum=0.9))
        loader = accelerator.prepare(Loader(accelerator, spec_of(Images(ROWS)), 4, seed=1))
        if resumes:
            accelerator.load_state(tmp_path)
        for step, (x, y) in enumerate(loader.epochs(2 - loader.epoch)):
            accelerator.backward(torch.nn.functional.cross_entropy(model(x), y) * loader.loss_weight)
            optimizer.step()
            optimizer.zero_grad()
            if step == 2 and not resumes:
                accelerator.save_state(tmp_path)
        evaluation = Loader(accelerator, spec_of(torch.arange(ROWS), drop_last=True), 4, evaluates=True)
        seen = [accelerator.gather_for_metrics((rows, rows * 2))[0] for rows in evaluation]
        assert torch.cat(seen).tolist() == list(range(ROWS))
        with pytest.raises(loaderspec.DataError, match="integrations.accelerate.Loader"):
            accelerator.prepare(loaderspec.Loader(spec_of(range(4)), 2))
        return weights_of(module)

    one, two, resumed = on_ranks(1, run)[0], on_ranks(2, run)[0], on_ranks(2, run, True)[0]
    assert largest_difference(one, two) < 1e-6
    assert largest_difference(two, resumed) == 0


def test_accelerate_that_has_not_joined_the_ranks_is_refused():
    def make():
        with pytest.raises(loaderspec.DataError, match="2 ranks were launched, but Accelerate counts 1.*cpu=True"):
            Loader(accelerate.Accelerator(), spec_of(range(ROWS)), 4)

    on_ranks(2, make)


def test_a_loader_in_place_of_a_dataset_is_told_what_to_use(tmp_path):
    def train():
        model, ids, labels = model_and_rows("tokens")
        loader = loaderspec.Loader(spec_of(torch.utils.data.StackDataset(input_ids=ids, labels=labels)), 4)
        with pytest.raises(TypeError, match="integrations.transformers.Trainer"):
            transformers.Trainer(model, transformers.TrainingArguments(tmp_path), train_dataset=loader).train()

    on_ranks(1, train)


def model_and_rows(kind):
    torch.manual_seed(0)
    ids = torch.randint(1, 9, (ROWS, 6))
    if kind == "tokens":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        labels = ids.masked_fill(torch.arange(6) > 1 + torch.arange(ROWS)[:, None] % 4, -100)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)), ids, labels
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2, "vocab_size": 9, "num_labels": ROWS}
    config = transformers.DistilBertConfig(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0, **sizes)
    return transformers.DistilBertForSequenceClassification(config), ids, torch.arange(ROWS)


@pytest.mark.parametrize("kind", ["classes", "tokens"])
@pytest.mark.slow_except("tokens")
def test_hugging_faces_trainer_trains_resumes_and_scores_each_row_once(tmp_path, kind):
    def run(checkpoint=None, rows=ROWS):
        model, ids, labels = model_and_rows(kind)
        spec = spec_of(torch.utils.data.StackDataset(input_ids=ids[:rows], labels=labels[:rows]))
        size = 4 // int(os.environ["WORLD_SIZE"])
        options = {"per_device_train_batch_size": size, "per_device_eval_batch_size": size, "save_steps": 2}
        options |= {"gradient_accumulation_steps": 2, "num_train_epochs": 2, "optim": "sgd", "learning_rate": 0.5}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
        trainer = Trainer(model, arguments, train_dataset=spec, eval_dataset=spec)
        # This must not keep the model from being wrapped for training on several ranks.
        trainer.evaluate()
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        predicted = trainer.predict(spec)
        assert predicted.label_ids.tolist() == labels.tolist()
        torch.testing.assert_close(torch.tensor(predicted.predictions), model(ids).logits)
        batches = zip(ids.split(4), labels.split(4))
        loss = sum(len(x) * model(x, labels=y).loss.item() for x, y in batches) / ROWS
        assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-5)
        return weights_of(model)

    one, two = on_ranks(1, run)[0], on_ranks(2, run)[0]
    assert largest_difference(one, two) < 1e-5 < 1e-2 < largest_difference(one, weights_of(model_and_rows(kind)[0]))
    assert largest_difference(two, on_ranks(2, run, "checkpoint-4")[0]) == 0
    with pytest.raises(AssertionError, match="DataError"):
        on_ranks(1, run, "checkpoint-2", rows=ROWS - 1)


def test_hugging_faces_own_trainer_is_refused_and_so_is_an_option_that_a_spec_overrules(tmp_path):
    def run():
        model, ids, labels = model_and_rows("classes")
        spec = spec_of(torch.utils.data.StackDataset(input_ids=ids, labels=labels))
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
        trainer = transformers.Trainer(model, arguments, train_dataset=spec)
        for loader in loaderspec.Loader(spec, 4), Loader(trainer.accelerator, spec, 4):
            with pytest.raises(loaderspec.DataError, match="integrations.transformers.Trainer"):
                trainer.evaluation_loop(loader, "Evaluation")
        with pytest.raises(loaderspec.DataError, match="integrations.transformers.Trainer"):
            trainer.train()
        with pytest.raises(loaderspec.DataError, match="data_collator does nothing with a spec"):
            Trainer(model, arguments, train_dataset=spec, data_collator=transformers.default_data_collator)

    on_ranks(1, run)


class Mean(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.guess, self.total, self.seen = torch.nn.Parameter(torch.zeros(())), torchmetrics.SumMetric(), []

    def training_step(self, rows):
        self.seen.append(rows.tolist()[: self.trainer.train_dataloader.real_rows])
        return (rows - self.guess).square().mean()

    def validation_step(self, rows):
        self.total.update(rows + 1)
        self.log_dict({"mean": rows.mean(), "total": self.total})
        self.log("rows", float(len(rows)), reduce_fx="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def lightning_trainer(*callbacks, **options):
    options |= {"accelerator": "cpu", "strategy": "ddp", "logger": False, "enable_progress_bar": False}
    options |= {"devices": int(os.environ["WORLD_SIZE"]), "enable_checkpointing": len(callbacks) > 1}
    return lightning.Trainer(max_epochs=3, callbacks=list(callbacks), **options)


def test_lightning_trains_resumes_mid_epoch_and_scores_each_row_once(tmp_path):
    spec = spec_of(torch.arange(float(ROWS)))

    def fit(folder, checkpoint=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer, model = lightning_trainer(EachRowOnce(), saver), Mean()
        trainer.fit(model, loaderspec.Loader(spec, 4, seed=5), loaderspec.Loader(spec, 4), ckpt_path=checkpoint)
        scores = {name: float(value) for name, value in trainer.callback_metrics.items()}
        assert scores == {"mean": 8, "total": ROWS * 9, "rows": ROWS}
        return model.seen, model.guess.item()

    [(_, alone)], two = on_ranks(1, fit, tmp_path / "one"), on_ranks(2, fit, tmp_path)
    resumed, expected = on_ranks(2, fit, tmp_path / "more", tmp_path / "step=7.ckpt"), global_batches(spec, 4, epochs=3)
    assert [a + b for a, b in zip(two[0][0], two[1][0])] == expected
    assert [a + b for a, b in zip(resumed[0][0], resumed[1][0])] == expected[7:]
    assert resumed[0][1] == two[0][1] == pytest.approx(alone)


@pytest.mark.parametrize(("stop", "limit"), [(2, None), (5, None), (6, 3), (7, 3)])
@pytest.mark.parametrize("saved", ["at the epoch's end", "after fit"])
@pytest.mark.slow_except("*-2-None", "*-7-3")
def test_lightning_resumes_an_epoch_that_max_steps_cut_short(tmp_path, saved, stop, limit):
    def fit(checkpoint=None, **options):
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
        trainer, model = lightning_trainer(EachRowOnce(), saver, limit_train_batches=limit, **options), Mean()
        trainer.fit(model, loaderspec.Loader(spec_of(torch.arange(float(ROWS))), 4), ckpt_path=checkpoint)
        if saved == "after fit":
            trainer.save_checkpoint(tmp_path / f"step={trainer.global_step}.ckpt")
        return model.seen

    [first], [rest] = on_ranks(1, fit, max_steps=stop), on_ranks(1, fit, tmp_path / f"step={stop}.ckpt")
    assert [first + rest] == on_ranks(1, fit)


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_lightning_takes_its_seed_and_validates_the_rows_that_training_drops(package):
    spec = spec_of(torch.arange(float(ROWS)), drop_last=True)

    class Recorder(package.LightningModule):
        configure_optimizers, training_step = Mean.configure_optimizers, Mean.training_step

        def validation_step(self, rows):
            self.scored += rows.tolist()

    def fit():
        package.seed_everything(3)
        model, loader = Recorder(), loaderspec.Loader(spec, 4)
        model.guess, model.seen, model.scored = torch.nn.Parameter(torch.zeros(())), [], []
        options = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
        package.Trainer(max_epochs=2, callbacks=[EachRowOnce()], **options).fit(model, loader, loader)
        for run in package.Trainer(max_epochs=1, **options).fit, package.Trainer(**options).validate:
            with pytest.raises(loaderspec.DataError, match="EachRowOnce"):
                run(model, loader)
        return model.seen, model.scored

    [(seen, scored)] = on_ranks(1, fit)
    assert seen == global_batches(spec, 4, epochs=2, seed=3)
    assert sorted(scored) == sorted([*range(ROWS)] * 2)


def test_lightnings_fetching_ahead_in_a_stream_loses_and_miscounts_no_row(tmp_path):
    def fit(folder, checkpoint=None):
        spec = stream.spec(Counter(ROWS, float), shuffle=False, drop_last=False)
        saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer, model = lightning_trainer(EachRowOnce(), saver), Mean()
        validation = loaderspec.Loader(stream.spec(lambda: map(float, range(ROWS))), 4)
        trainer.fit(model, loaderspec.Loader(spec, 4), validation, ckpt_path=checkpoint)
        assert float(trainer.callback_metrics["mean"]) == 8
        return sum(model.seen, [])

    assert on_ranks(1, fit, tmp_path) == [[*range(ROWS)] * 3]
    assert on_ranks(1, fit, tmp_path / "more", tmp_path / "step=2.ckpt") == [([*range(ROWS)] * 3)[8:]]


def test_lightning_refuses_uneven_ranks_under_a_loss_over_two_loaders():
    class Both(Mean):
        def training_step(self, pair):
            return (torch.cat(pair) - self.guess).square().mean()

    def fit():
        loaders = [loaderspec.Loader(spec_of(torch.arange(6.0)), size) for size in (2, 3)]
        with pytest.raises(loaderspec.DataError, match="several dataloaders"):
            lightning_trainer(EachRowOnce()).fit(Both(), loaders)

    on_ranks(2, fit)
