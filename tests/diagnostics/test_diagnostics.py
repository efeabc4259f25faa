"""verify, inspect, bench, skipped steps and the monitor."""

import json
import time

import numpy as np
import pytest
import research
import torch
from cases import SENTENCES, pairs_file, write_cifar, write_lines, write_mnist, write_pictures
from chatting import conversations, pairs, write_chats, write_jsonl
from composer.loggers import InMemoryLogger
from PIL import Image
from support import Noisy, global_batches, invoke, largest_difference, spec_of, write_h5
from torch.utils.data import default_collate
from training import Hook, Images, train

from loaderspec import split_batch, verify
from loaderspec.callbacks import DataMonitor
from loaderspec.config._load import load_config
from loaderspec.config._yaml import RECIPES
from loaderspec.config.building import build_trainer
from loaderspec.datasets import stream


class MakesGenerator(Noisy):
    def __getitem__(self, index):
        return {"index": index, "noise": np.random.default_rng().random()}


class CountingCollate:
    calls = 0

    def __call__(self, samples):
        self.calls += 1
        return default_collate(samples) + self.calls


def unseeded_generator():
    return spec_of(MakesGenerator(20))


def stateful_collate():
    return spec_of(range(20), collate_fn=CountingCollate())


def lossy_split():
    return spec_of(range(20), split_fn=lambda batch, n: split_batch(batch[:-1] if n > 1 else batch, n))


def repeating_split():
    return spec_of(range(20), split_fn=lambda batch, n: split_batch(batch[[0, 0, *range(2, len(batch))]], n))


def random_collate():
    return spec_of(range(20), collate_fn=lambda samples: default_collate(samples) + torch.rand(()))


def centring_collate():
    return spec_of(range(20), collate_fn=lambda samples: default_collate(samples) - np.mean(samples))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unseeded_generator", ["step 0, row 0", "field 'noise'", "the dataset is stateful"]),
        ("stateful_collate", ["collate_fn is stateful"]),
        ("lossy_split", ["step 0, row 5", "split_fn turns 6 rows into pieces of [3, 2]"]),
        ("repeating_split", ["step 0, row 1", "split_fn"]),
        ("random_collate", ["on 2 ranks", "collate_fn is random"]),
        ("centring_collate", ["on 2 ranks", "depends on the others in its batch"]),
    ],
)
def test_verify_names_a_planted_fault(tmp_path, name, expected):
    path = write_lines(
        tmp_path / "a.yaml", ["global_train_batch_size: 6", f"train_loader: {{name: '{__name__}:{name}'}}"]
    )
    result = invoke("verify", path)
    assert result.exit_code == 1
    assert [part for part in expected if part not in result.output] == []


def test_verify_accepts_a_users_padding_and_strided_split():
    rows = [torch.arange(1, 2 + index % 7) for index in range(20)]
    spec = spec_of(rows, collate_fn=lambda samples: torch.nn.utils.rnn.pad_sequence(samples, True))
    assert "3 ranks" in verify(spec._replace(split_fn=lambda batch, n: [batch[at::n] for at in range(n)]), 6)


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*.yaml")))
@pytest.mark.slow_except("causal_lm", "forecast", "imagenet", "quickstart", "tabular", "translation", "bert")
def test_every_recipe_verifies_and_inspects(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    books = "authors,language_code,original_publication_year,books_count,ratings_count,average_rating"
    makers = {
        "translation": lambda: pairs_file(tmp_path),
        "causal_lm": lambda: write_h5(tmp_path / "a.h5", data=np.arange(999, dtype=np.uint16)),
        "sft": lambda: write_chats(tmp_path / "a.jsonl", conversations(40)),
        "dpo": lambda: write_jsonl(tmp_path / "a.jsonl", pairs(20)),
        "embedding": lambda: write_lines(
            tmp_path / "b.tsv", ["query\tanswer", *(f"{text}\tso" for text in SENTENCES * 3)]
        ),
        "mnist": lambda: write_mnist(tmp_path),
        "cifar10": lambda: write_cifar(tmp_path),
        "imagenet": lambda: write_pictures(tmp_path),
        "tabular": lambda: write_lines(tmp_path / "a.csv", [books, *(f"a{at},en,,{at},3,4.5" for at in range(20))]),
    }
    labelled = write_lines(tmp_path / "a.tsv", ["text\tlabel", *(f"{text}\t1" for text in SENTENCES * 3)])
    arguments = [recipe, "global_train_batch_size=5"]
    if recipe in ("forecast", "image_labels", "speech"):
        variables, overrides = getattr(research, recipe)(tmp_path)
        arguments += [*(f"variables.{name}={value}" for name, value in variables.items()), *overrides]
    elif recipe != "quickstart":
        arguments.append(f"variables.path={makers.get(recipe, lambda: labelled)()}")
    arguments += [f"{name}_loader.dataset.eos_id=500" for name in ("train", "eval") if recipe == "causal_lm"]
    arguments += ["train_loader.dataset.crop_size=32"] * (recipe == "imagenet")
    arguments += ["variables.max_seq_len=64"] * (recipe in ("causal_lm", "sft"))
    for command, expected in (["verify"], "OK"), (["inspect"], "steps per epoch"), (["inspect", "--step", 7], "row "):
        result = invoke(*command, *arguments)
        assert result.exit_code == 0, result.output
        assert expected in result.stdout
    assert recipe != "cifar10" or Image.open("step-7.png").size == (5 * 34 + 2, 36)


@pytest.mark.parametrize("more", [[], ["train_subset_num_batches=3", "skip_steps=[2, 3, '5-6']"]])
def test_inspect_names_the_rows_that_a_real_run_trains_on(more):
    overrides = ["max_duration=9ba", "train_loader.dataset.data_subset=0-0.005", "global_train_batch_size=6", *more]
    overrides += ["save_folder=null", "autoresume=false", "eval_loader=null", "eval_interval=1", "progress_bar=false"]
    trainer, seen = build_trainer(load_config("quickstart", overrides)), {}
    trainer.state.callbacks.append(
        Hook(batch_start=lambda state: seen.update({int(state.timestamp.batch): state.batch}))
    )
    trainer.fit()
    assert list(seen) == ([0, 1, 4, 7, 8] if more else list(range(9)))
    for step, batch in seen.items():
        rows = json.loads(invoke("inspect", "quickstart", *overrides, "--step", step, "--json").stdout)["rows"]
        assert torch.equal(
            torch.stack([trainer.state.train_dataloader.dataset[row]["input_ids"] for row in rows]), batch["input_ids"]
        )


def test_inspect_gives_padding_and_mixture_shares(tmp_path):
    source = {
        "name": "translation",
        "dataset": {"path": str(write_lines(tmp_path / "a.tsv", ["src\ttgt", "a\tb", "a a a a a\tb"]))},
    }
    loader = {"name": "mixture", "dataset": {"specs": [source, source], "weights": [3, 1], "num_samples": 8}}
    (tmp_path / "a.yaml").write_text(json.dumps({"global_train_batch_size": 8, "train_loader": loader}))
    facts = json.loads(invoke("inspect", tmp_path / "a.yaml", "--json").stdout)
    assert (facts["mixture_shares"], facts["padding_share"]) == ([0.75, 0.25], 4 * 4 / 80)


def test_bench_recommends_a_setting():
    assert "Recommended: train_loader.num_workers=" in invoke("bench", "quickstart", "--seconds", 0.01).stdout


@pytest.mark.parametrize("spec", [spec_of(Noisy(14)), stream.spec(list(range(14)), drop_last=False)])
def test_skipping_leaves_the_other_batches_as_they_were(spec):
    expected = global_batches(spec, 4, epochs=3)
    assert global_batches(spec, 4, 2, epochs=3, skip_steps=[0, "3-4", 9]) == [
        expected[at] for at in (1, 2, 5, 6, 7, 8, 10, 11)
    ]


def test_skipping_after_a_resume_is_the_same_as_from_the_start(tmp_path):
    train(save_folder=str(tmp_path), save_interval="2ba", max_duration="2ba")
    skipping = train(skip_steps=["2-4"])
    assert largest_difference(skipping, train(load_path=str(tmp_path / "latest-rank0.pt"), skip_steps=["2-4"])) == 0
    assert largest_difference(train(max_duration="4ba"), train(max_duration="6ba", skip_steps=["4-9"])) == 0


class Slow(Images):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


def test_the_monitor_warns_once_when_starved():
    logger = InMemoryLogger()
    with pytest.warns(UserWarning, match="starved") as caught:
        train(data=spec_of(Slow(48)), callbacks=[DataMonitor(window=2, starved_share=0.05)], loggers=logger)
    assert sum("Raise num_workers (now 0)" in str(warning.message) for warning in caught) == 1
    assert min(value for _, value in logger.data["data/wait_seconds"]) >= 0.12
    assert 0 < logger.most_recent_values["data/rows_per_second"] <= 100


def test_the_monitor_counts_real_tokens_and_padding(tmp_path):
    path = write_lines(tmp_path / "a.tsv", ["src\ttgt", "a\tb", "a a a a a\tb"])
    overrides = [f"variables.path={path}", "global_train_batch_size=2", "save_folder=null", "autoresume=false"]
    trainer = build_trainer(
        load_config(
            "translation", [*overrides, "progress_bar=false", "callbacks.data_monitor={}", "loggers.in_memory={}"]
        )
    )
    trainer.fit()
    values = trainer.logger.destinations[0].most_recent_values
    assert values["data/padding_share"] == pytest.approx(4 / 20)
    assert values["data/tokens_per_second"] / values["data/rows_per_second"] == pytest.approx(8)
