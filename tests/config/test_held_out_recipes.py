"""A recipe scores held-out data or nothing, and a run keeps what it has learned."""

import json
import os

import numpy as np
import yaml
from cases import SENTENCES, write_lines, write_pictures
from chatting import conversations, save_tiny_model, write_chats
from datasets import Dataset, DatasetDict
from support import commanded, no_warnings

from loaderspec.config._load import load_config
from loaderspec.config._yaml import RECIPES
from loaderspec.config.data import eval_loaders, train_loader
from loaderspec.specs._contract import origins_of

COLUMNS = "authors,language_code,original_publication_year,books_count,ratings_count,average_rating"


def loaders(recipe, *overrides):
    config = load_config(recipe, [*map(str, overrides), "global_train_batch_size=4"])
    training = train_loader(config)
    return training, eval_loaders(config, training.spec)


def stored_rows(loader):
    [origin] = origins_of(loader.dataset)
    return set(origin.rows().tolist())


def books(folder):
    return write_lines(folder / "a.csv", [COLUMNS, *(f"a{at},en,2000,{at},3,4.5" for at in range(40))])


def test_no_recipe_names_its_training_file_for_evaluation():
    assert not [path.name for path in RECIPES.glob("*.yaml") if "val_path: ${" in path.read_text()]


def test_without_held_out_data_there_is_no_score(tmp_path):
    assert loaders("tabular", f"variables.path={books(tmp_path)}")[1] == {}
    run = ["tabular", "variables.path=a.csv", "max_duration=1ba", "global_train_batch_size=4", "progress_bar=false"]
    assert "no score, as no data is held out" in commanded(tmp_path, "train", *run)
    assert "nothing to score. Give variables.val_path" in commanded(tmp_path, "eval", *run, fails=True)
    commanded(tmp_path, "predict", *run, "--output=rows.jsonl")
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 40


def test_one_variable_holds_out_a_share(tmp_path):
    with no_warnings():
        training, scored = loaders("tabular", f"variables.path={books(tmp_path)}", "variables.val_fraction=0.25")
    assert stored_rows(scored["eval"]) == set(range(40)) - stored_rows(training)
    assert len(stored_rows(training)) == len(training.dataset.categories["authors"]) == 30
    both = ["variables.path=a.csv", "variables.val_path=a.csv", "variables.val_fraction=0.25"]
    assert "either val_fraction or a path" in commanded(tmp_path, "train", "tabular", *both, fails=True)


def test_packed_chats_are_held_out_one_by_one_and_the_last_batch_is_trained_on(tmp_path):
    data = [f"variables.path={write_chats(tmp_path / 'a.jsonl', conversations(50))}", "variables.max_seq_len=256"]
    model = f"variables.model={save_tiny_model(tmp_path / 'model')}"
    training, scored = loaders("sft", *data, model, "variables.val_fraction=0.2")
    assert len(stored_rows(scored["eval"])) == 10
    assert stored_rows(training) == set(range(50)) - stored_rows(scored["eval"])
    assert len(training.dataset) % 4
    assert sum(len(batch["input_ids"]) for batch in training) == len(training.dataset)


def test_a_datasets_own_validation_split_is_scored(tmp_path):
    def part(rows):
        return Dataset.from_dict({"text": SENTENCES[:rows], "label": [row % 2 for row in range(rows)]})

    model = f"variables.tokenizer={save_tiny_model(tmp_path / 'model')}"
    DatasetDict(train=part(12), validation=part(5)).save_to_disk(tmp_path / "both")
    DatasetDict(train=part(12)).save_to_disk(tmp_path / "alone")
    assert len(loaders("huggingface", f"variables.path={tmp_path}/both", model)[1]["eval"].dataset) == 5
    assert loaders("huggingface", f"variables.path={tmp_path}/alone", model)[1] == {}


def test_a_folder_of_pictures_is_scored_only_on_its_val(tmp_path):
    write_pictures(tmp_path)
    assert "/val/" in loaders("imagenet", f"variables.path={tmp_path}")[1]["eval"].dataset.locate(0)
    assert loaders("imagenet", f"variables.path={tmp_path}/train")[1] == {}
    os.rename(tmp_path / "val", tmp_path / ".val")
    assert loaders("imagenet", f"variables.path={tmp_path}")[1] == {}


def test_a_run_keeps_the_categories_beside_its_checkpoints(tmp_path):
    """As one of release 0.1 does, which learned them from its held-out rows too."""
    books(tmp_path)
    run = ["tabular", "variables.path=a.csv", "variables.val_fraction=0.25", "global_train_batch_size=4"]
    run += ["progress_bar=false", "save_interval=1ba"]
    every = [f"a{at}" for at in range(40)]
    given = f"train_loader.dataset.categories={json.dumps({'authors': every, 'language_code': ['en']})}"
    commanded(tmp_path, "train", *run, given, "max_duration=1ba")
    config = tmp_path / "runs/tabular/config.yaml"
    recorded = yaml.safe_load(config.read_text())
    del recorded["train_loader"]["dataset"]["categories"]
    config.write_text(yaml.safe_dump(recorded))
    assert "Resuming from step 1" in commanded(tmp_path, "train", *run, "max_duration=2ba")
    assert json.loads((tmp_path / "runs/tabular/categories.json").read_text())["authors"] == every


def test_a_share_that_the_run_did_not_hold_out_is_not_scored(tmp_path):
    np.arange(999, dtype="u1").tofile(tmp_path / "a.bin")
    config = {"model": {"name": "tiny_gpt", "d_model": 8}, "max_duration": "1ba", "global_train_batch_size": 2}
    config["train_loader"] = {"name": "tokens", "dataset": {"path": "a.bin", "dtype": "uint8", "max_seq_len": 8}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config | {"save_folder": "run", "progress_bar": False}))
    commanded(tmp_path, "train", "a.yaml")
    said = commanded(tmp_path, "eval", "a.yaml", "val_fraction=0.1", fails=True)
    assert "val_fraction" in said and "the dataset was 'read as it is'" in said and "source 0" not in said
