"""`eval`, `predict` and `export` for the other kinds of model, on data without labels."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest
import torch
import yaml
from cases import SENTENCES, write_lines
from PIL import Image
from support import commanded, whole, write_h5
from writers import write_mds, write_tars

from loaderspec.datasets import hdf5_images, imagefolder, mds, webdataset
from loaderspec.models.classifiers import mnist_classifier

SHORT = ["max_duration=2ba", "progress_bar=false", "device=cpu", "global_train_batch_size=4"]


def predictions(folder, *run, ranks=2):
    commanded(folder, "predict", *run, "--output=out.parquet", ranks=ranks)
    return pyarrow.parquet.read_table(folder / "out.parquet").to_pydict()


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """A trained run, and its pictures."""
    folder = tmp_path_factory.mktemp("digits")
    images = np.random.default_rng(0).integers(256, size=(11, 12, 12), dtype=np.uint8)
    write_h5(folder / "train.h5", images=images, labels=np.arange(11) % 3)
    write_h5(folder / "new.h5", images=images)
    loader = {"name": "hdf5_images", "dataset": {"path": "train.h5"}}
    config = {
        "model": {"name": "mnist_classifier"},
        "train_loader": loader,
        "eval_loader": dict(loader, dataset={"path": "train.h5"}),
    }
    config |= {"optimizer": {"name": "sgd", "lr": 0.5}, "run_name": "a", "save_folder": "runs/{run_name}"}
    (folder / "a.yaml").write_text(yaml.safe_dump(config))
    commanded(folder, "train", "a.yaml", *SHORT)
    return folder, torch.from_numpy(images)


def test_a_classifiers_outputs_and_score_are_its_exported_weights_own(digits):
    folder, images = digits
    commanded(folder, "export", "runs/a", "plain")
    model = mnist_classifier(num_classes=3).eval()
    model.load_state_dict(torch.load(folder / "plain/model.pt"))
    expected = model.module(images[:, None] / 255).softmax(dim=1)
    found = predictions(folder, "a.yaml", *SHORT, "eval_loader.dataset={path: new.h5, shuffle: true}", ranks=3)
    assert found["row"] == list(range(11))
    assert torch.allclose(torch.tensor(found["probabilities"]), expected, atol=1e-5)
    assert found["prediction"] == expected.argmax(dim=1).tolist()
    scores = json.loads(commanded(folder, "eval", "a.yaml", *SHORT, "--json", ranks=3))["metrics"]["eval"]
    assert scores["CrossEntropy"] == pytest.approx(
        -expected[range(11), np.arange(11) % 3].log().mean().item(), rel=1e-4
    )
    assert (folder / "plain/config.yaml").exists()


@pytest.mark.parametrize("name", ["weights.tar.gz", "weights.pt.gz"])
def test_a_compressed_checkpoint_is_read(digits, name):
    folder, run = digits[0], ["a.yaml", *SHORT, "--json"]
    commanded(folder, "train", *run[:-1], f"run_name={name}", f"save_filename={name}")
    plain, packed = (json.loads(commanded(folder, "eval", *run, *more)) for more in ([], [f"run_name={name}"]))
    assert packed["checkpoint"].endswith(name)
    assert packed["metrics"] == plain["metrics"]


def test_a_run_in_a_bucket_is_scored(digits, bucket):
    folder, run = digits[0], ["a.yaml", *SHORT, "--json"]
    remote = f"save_folder={bucket.url}/runs"
    commanded(folder, "train", *run[:-1], remote)
    plain, fetched = (json.loads(commanded(folder, "eval", *run, *more, ranks=2)) for more in ([], [remote]))
    assert fetched["checkpoint"].startswith("s3://")
    assert fetched["metrics"] == plain["metrics"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "run_name=b"], "no checkpoint at runs/b"),
        (["eval", "save_folder=null"], "Give --checkpoint PATH"),
        (["eval", "--checkpoint=train.h5"], "is not a checkpoint"),
        (["eval", "model.num_classes=7"], "does not fit the config's model"),
        (["eval", "eval_loader=null"], "has no held-out data"),
        (["predict", "--output=a.csv"], "End it in .parquet or .jsonl"),
        (["predict", "--output=a.jsonl", "--loader=tran"], "Did you mean 'train'"),
    ],
)
def test_mistakes_are_named(digits, arguments, message):
    assert message in commanded(digits[0], arguments[0], "a.yaml", *SHORT, *arguments[1:], fails=True)
    assert not list(digits[0].glob("*a.jsonl*"))


def test_pictures_without_labels_are_the_labelled_ones(tmp_path):
    pictures = [Image.fromarray(np.full((8, 8, 3), 40 * index, np.uint8)) for index in range(5)]
    for index, picture in enumerate(pictures):
        for place in "classes/a", "loose" + "/more" * (index > 2):
            (tmp_path / place).mkdir(parents=True, exist_ok=True)
            picture.save(tmp_path / place / f"{index}.png")
    options = {"crop_size": 8, "train": False}
    expected, _ = whole(imagefolder.spec(tmp_path / "classes", **options))
    write_mds(tmp_path / "mds", {"image": "png"}, [{"image": picture} for picture in pictures])
    write_tars(
        tmp_path / "tars", [{"__key__": str(index), "png": picture} for index, picture in enumerate(pictures)], 3
    )
    write_h5(tmp_path / "a.h5", images=np.stack(pictures))
    options["labelled"] = False
    for spec in (
        imagefolder.spec(tmp_path / "loose", **options),
        mds.spec(tmp_path / "mds", label_col="class", columns=["image", "class"], **options),
        webdataset.spec(tmp_path / "tars", label_col="cls", **options),
        hdf5_images.spec(tmp_path / "a.h5", mean=imagefolder.IMAGENET_MEAN, std=imagefolder.IMAGENET_STD, **options),
    ):
        images, labels = whole(spec)
        assert torch.allclose(images, expected)
        assert labels.tolist() == [-1] * 5


@pytest.mark.parametrize("recipe", ["classification", "huggingface"])
@pytest.mark.slow
def test_a_text_classifier_keeps_its_label_names(tmp_path, recipe):
    from transformers import pipeline

    rows = [f"{text}\t{['low', 'high'][index % 2]}" for index, text in enumerate(SENTENCES)]
    write_lines(tmp_path / "train.tsv", ["text\tlabel", *rows])
    write_lines(tmp_path / "new.tsv", ["text", *SENTENCES[:5]])
    run = [recipe, *SHORT, "variables.path=train.tsv"]
    commanded(tmp_path, "train", *run)
    commanded(tmp_path, "export", f"runs/{recipe}", "model")
    expected = pipeline("text-classification", str(tmp_path / "model"), device="cpu")(SENTENCES[:5])
    found = predictions(tmp_path, *run, "variables.val_path=new.tsv")
    assert found["predicted_label"] == [row["label"] for row in expected]
    assert recipe == "huggingface" or found["source"][4].endswith("new.tsv, line 6")
    assert set(found["predicted_label"]) <= {"low", "high"}
    assert list(map(max, found["probabilities"])) == pytest.approx([row["score"] for row in expected], abs=1e-5)


def test_a_translator_translates_every_line(tmp_path):
    words = [f"w{index} w{index + 1}" for index in range(4)] * 8
    write_lines(tmp_path / "a.en", words)
    write_lines(tmp_path / "a.de", [text.replace("w", "v") for text in words])
    write_lines(tmp_path / "new.en", [words[2], "", words[0]])
    run = [
        "translation",
        *SHORT,
        "variables.path=a.en",
        "variables.tgt_path=a.de",
        "max_duration=60ba",
        "eval_interval=0",
    ]
    commanded(tmp_path, "train", *run)
    found = predictions(tmp_path, *run, "eval_loader.dataset.path=new.en")["prediction"]
    assert (len(found), found[0], found[2]) == (3, "v2 v3", "v0 v1")
    write_lines(tmp_path / "a.de", [text.replace("w", "u") for text in words])
    assert "ids and classes may mean other things" in commanded(tmp_path, "eval", *run, fails=True)


def test_a_table_gives_the_same_outputs_without_its_label_column(tmp_path):
    rows = [{"user": f"u{index % 5}", "age": index, "spent": index / 2} for index in range(23)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "train.parquet")
    with open(tmp_path / "new.csv", "w", newline="") as file:
        csv.writer(file).writerows([["user", "age"], *((row["user"], row["age"]) for row in rows)])
    transforms = [{"name": "categorify"}, {"name": "normalize", "columns": ["age", "spent"]}]
    loader = {"name": "tabular", "dataset": {"path": "train.parquet", "labels": "spent", "transforms": transforms}}
    config = {"model": {"name": "tabular_mlp"}, "train_loader": loader, "eval_loader": json.loads(json.dumps(loader))}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({**config, "save_folder": "run"}))
    commanded(tmp_path, "train", "a.yaml", *SHORT)
    labelled = predictions(tmp_path, "a.yaml", *SHORT, ranks=1)["prediction"]
    assert predictions(tmp_path, "a.yaml", *SHORT, "eval_loader.dataset.path=new.csv")["prediction"] == pytest.approx(
        labelled
    )
    assert len(set(labelled)) == 23
    said = commanded(tmp_path, "predict", "a.yaml", *SHORT, "--output=./train.parquet", fails=True)
    assert "would replace train.parquet" in said


@pytest.mark.parametrize("recipe", ["quickstart", "bert", "t5"])
@pytest.mark.slow
def test_token_models_give_the_same_rows_on_any_ranks(tmp_path, recipe):
    write_lines(tmp_path / "a.txt", SENTENCES * 20)
    run = [recipe, *SHORT, "--checkpoint=none", "--max-new-tokens=3"]
    run += ["eval_loader.dataset.data_subset=0.99-1"] if recipe == "quickstart" else ["variables.path=a.txt"]
    one, two = (predictions(tmp_path, *run, ranks=ranks) for ranks in (1, 2))
    assert one == two
    assert one["row"] == list(range(len(one["prediction"]))) != []
