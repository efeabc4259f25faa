"""The shipped recipes train on real data, to the same weights on 1 and 2 ranks."""

import os
import re

import pytest
import torch
from cases import SENTENCES, write_cifar, write_lines
from support import invoke, largest_difference, on_ranks
from training import weights_of

from loaderspec import DataError
from loaderspec.config._load import load_config
from loaderspec.config.building import build_trainer

pytestmark = pytest.mark.slow


def data_overrides(recipe, real_data, folder):
    labelled = write_lines(folder / "a.tsv", ["text\tlabel", *(f"{text}\t{len(text) % 2}" for text in SENTENCES * 4)])
    ntrex, shakespeare = real_data / "ntrex/newstest2019", real_data / "tinyshakespeare/input.txt"
    small = ["train_loader.dataset.max_seq_len=16"]
    return {
        "translation": [f"variables.path={ntrex}-src.eng.txt", f"variables.tgt_path={ntrex}-ref.deu.txt", *small],
        "tabular": [f"variables.path={real_data}/goodbooks/books.csv"],
        "bert": [f"variables.path={shakespeare}", *small],
        "t5": [f"variables.path={shakespeare}", *small],
    }.get(recipe, [f"variables.path={labelled}", "train_loader.dataset.shuffle=true"])


@pytest.mark.parametrize("recipe", ["translation", "bert", "t5", "classification", "huggingface", "tabular"])
def test_weights_agree_after_20_steps_of_sgd(recipe, real_data, tmp_path):
    overrides = [
        "max_duration=20ba",
        "optimizer.name=sgd",
        "optimizer.lr=0.02",
        "eval_subset_num_batches=2",
        "variables.val_fraction=0.1",
        "progress_bar=false",
    ]
    overrides += data_overrides(recipe, real_data, tmp_path)

    def main():
        os.chdir(tmp_path)
        trainer = build_trainer(load_config(recipe, [*overrides, f"run_name=on{os.environ['WORLD_SIZE']}"]))
        before = weights_of(trainer._original_model)
        trainer.fit()
        assert largest_difference(before, weights_of(trainer._original_model)) > 1e-3
        return weights_of(trainer._original_model), [
            float(value.log() if "Perplexity" in name else value)
            for name, value in trainer.state.eval_metric_values.items()
        ]

    (first, metrics), (second, theirs) = on_ranks(1, main)[0], on_ranks(2, main)[0]
    assert largest_difference(first, second) < 1e-5
    assert metrics
    assert metrics == pytest.approx(theirs, abs=1e-4)
    assert recipe != "translation" or (tmp_path / "runs/on1/src_vocab.json").exists()


@pytest.mark.parametrize("recipe", ["cifar10", "translation", "bert", "tabular"])
def test_with_bit_exact_the_printed_hash_agrees(recipe, real_data, tmp_path):
    overrides = ["max_duration=3ba", "bit_exact=true", "eval_subset_num_batches=1", "progress_bar=false"]
    if recipe == "cifar10":
        overrides += [
            f"variables.path={write_cifar(tmp_path)}",
            "global_train_batch_size=5",
            "device_train_microbatch_size=2",
        ]
    else:
        overrides += data_overrides(recipe, real_data, tmp_path)

    def main(*more):
        os.chdir(tmp_path)
        return invoke("train", recipe, *overrides, "save_folder=null", "autoresume=false", *more).output

    outputs = [on_ranks(1, main, "seed=1")[0], on_ranks(1, main)[0], on_ranks(3, main)[0]]
    other_seed, one, three = (re.search(r"weights hash: (\w+)", output)[1] for output in outputs)
    assert other_seed != one == three


def test_a_cnn_passes_95_percent_on_held_out_digits(real_data, tmp_path):
    overrides = [f"variables.path={real_data}/mnist", "train_loader.dataset.train=false", "progress_bar=false"]
    overrides += ["train_loader.dataset.data_subset=0-0.8", "eval_loader.dataset.data_subset=0.8-1"]

    def main(*more):
        os.chdir(tmp_path)
        trainer = build_trainer(load_config("mnist", [*overrides, *more, "save_folder=null", "autoresume=false"]))
        trainer.fit()
        state = trainer.state
        return (
            weights_of(trainer._original_model),
            state.eval_metric_values["MulticlassAccuracy"],
            state.eval_timestamp.sample,
        )

    _, accuracy, rows = on_ranks(2, main)[0]
    assert accuracy > 0.95
    assert rows == 2000
    short = ["max_duration=20ba", "optimizer.name=sgd", "eval_subset_num_batches=1"]
    assert largest_difference(on_ranks(1, main, *short)[0][0], on_ranks(2, main, *short)[0][0]) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="It is about a machine without a GPU.")
def test_fsdp_without_a_gpu_and_its_unknown_keys_are_named(tmp_path):
    def main():
        overrides = ["bit_exact=false", f"save_folder={tmp_path}", "fsdp_config={sharding_stratgy: FULL_SHARD}"]
        with pytest.raises(DataError, match="sharding_stratgy: unknown key.*Did you mean 'sharding_strategy'"):
            build_trainer(load_config("quickstart", overrides))
        with pytest.raises(DataError, match="FSDP needs GPUs"):
            build_trainer(load_config("quickstart", [*overrides[:2], "fsdp_config={}"]))

    on_ranks(2, main)
