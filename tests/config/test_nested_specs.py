"""Operations in a YAML."""

import numpy as np
import pytest
import torch
import yaml
from cases import pixels, write_lines, write_mnist, write_pictures
from support import invoke, largest_difference, no_warnings, numbers, on_ranks, spec_of, write_h5
from training import Hook, weights_of

from loaderspec import DataError, DataloaderSpec, Trainer
from loaderspec.config import load_config
from loaderspec.config.building import trainer_arguments
from loaderspec.config.data import eval_loaders, train_loader


def block(name, **dataset):
    return {"name": name, "dataset": dataset}


def load(folder, **keys):
    base = {"global_train_batch_size": 4, "max_duration": "1ep", "model": {"name": "tabular_mlp", "task": "binary"}}
    (folder / "a.yaml").write_text(yaml.safe_dump(base | keys))
    return load_config(str(folder / "a.yaml"))


def test_one_csv_trains_with_a_stratified_split_and_balanced_classes(tmp_path):
    rows = [f"{index},{'rare' if index % 10 == 0 else 'usual'},{int(index % 10 == 0)}" for index in range(1000)]
    table = block(
        "tabular",
        path=str(write_lines(tmp_path / "a.csv", ["id,kind,y", *rows])),
        labels="y",
        transforms=[{"name": "categorify"}],
    )
    parts = [block("split", spec=table, fractions=[0.9, 0.1], part=part, stratify="y") for part in (0, 1)]
    config = load(
        tmp_path,
        train_loader=block("weighted", spec=parts[0], balance_by="y"),
        eval_loader=parts[1],
        optimizer={"name": "sgd", "lr": 0.5},
        max_duration="4ep",
        global_train_batch_size=60,
        device_train_microbatch_size=10,
        eval_interval="4ep",
        progress_bar=False,
    )

    def main():
        seen = {"train": [], "eval": []}
        note = Hook(
            batch_start=lambda state: seen["train"].append(state.batch[0]["id"]),
            eval_batch_start=lambda state: seen["eval"].append(state.batch[0]["id"]),
        )
        arguments = trainer_arguments(config)
        trainer = Trainer(**{**arguments, "callbacks": [note]})
        trainer.fit()
        auroc = float(trainer.state.eval_metrics["eval"]["BinaryAUROC"].compute())
        return *(np.array(numbers(ids)) for ids in seen.values()), auroc, weights_of(arguments["model"])

    [(trained, evaluated, auroc, weights)] = on_ranks(1, main)
    assert (len(trained), (trained % 10 == 0).sum()) == (3600, 1800)
    assert (len(evaluated), (evaluated % 10 == 0).sum()) == (100, 10)
    assert sorted([*set(trained), *evaluated]) == list(range(1000))
    assert auroc > 0.99
    assert largest_difference(weights, on_ranks(2, main)[0][3]) < 1e-4
    for command in ["verify"], ["inspect"], ["inspect", "--step", "3"]:
        assert invoke(*command, tmp_path / "a.yaml").exit_code == 0


def is_even(row):
    return row % 2 == 0


def counting(size: int = 10):
    return spec_of(range(size))


def unchanged(spec: DataloaderSpec):
    return spec


COUNTING = block(f"{__name__}:counting")


def test_every_operation_nests(tmp_path):
    even = block("filtered", spec=COUNTING, keep=f"{__name__}:is_even")
    negative = block("mapped", spec=block("filtered", spec=COUNTING, keep=[1, 3]), function="operator:neg")
    twice = block("weighted", spec=block("concat", specs=[even, negative]), num_samples=14)
    assert sorted(numbers(train_loader(load(tmp_path, train_loader=twice)))) == sorted([-3, -1, 0, 2, 4, 6, 8] * 2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: block("split", spec=inner, fractions=[1], part=0),
        lambda inner: block("concat", specs=[block("weighted", spec=inner)]),
        lambda inner: block("bucketed", dataset=inner),
        lambda inner: block(f"{__name__}:unchanged", spec=inner),
    ],
)
@pytest.mark.parametrize(
    ("inner", "message"),
    [
        (block("tokens", path="gone", max_seq_length=4), "dataset.max_seq_length: unknown key"),
        (block("tabular", path="gone", transforms=[{"name": "fill_null"}]), "transforms.0.value is required"),
        (block(f"{__name__}:counting", size="ten"), "dataset.size: expected int"),
        ({"name": "synthetic", "size": 3}, "size: unknown key"),
    ],
)
def test_nested_specs_are_checked_before_any_data_is_read(tmp_path, wrap, inner, message):
    with pytest.raises(DataError, match=f"train_loader.dataset.*{message}"):
        load(tmp_path, train_loader=wrap(inner))


@pytest.mark.parametrize("change", [{"seed": 1}, {"stratify": None}, {"fractions": [0.8, 0.2]}])
def test_two_different_splits_of_the_same_data_are_refused(tmp_path, change):
    for name, first in ("a", 0), ("b", 200):
        write_lines(tmp_path / f"{name}.csv", ["x,y", *(f"{first + row},{row % 2}" for row in range(200))])

    def part(number, name="a", **changes):
        table = block("tabular", path=str(tmp_path / f"{name}.csv"), labels="y", shuffle=not number)
        return block("split", spec=table, part=number, **{"fractions": [0.9, 0.1], "stratify": "y", **changes})

    def loaders(held_out):
        config = load(tmp_path, train_loader=block("weighted", spec=part(0), balance_by="y"), eval_loader=held_out)
        return eval_loaders(config, train_loader(config).spec)

    with pytest.raises(DataError, match="rows of the eval data are trained on"):
        loaders(part(1, **change))
    assert loaders(part(1)) and loaders(part(1, name="b", **change))


@pytest.mark.parametrize("name", ["mnist", "imagefolder", "hdf5_images"])
def test_a_held_out_part_comes_from_the_training_files_without_augmentation(tmp_path, name):
    sources = {
        "mnist": lambda: block(name, path=str(write_mnist(tmp_path))),
        "imagefolder": lambda: block(name, path=str(write_pictures(tmp_path)), crop_size=4),
        "hdf5_images": lambda: block(
            name, path=str(write_h5(tmp_path / "a.h5", images=pixels(12, 5, 6), labels=np.arange(12))), flip=True
        ),
    }
    parts = [block("split", spec=sources[name](), fractions=[0.5, 0.5], part=part) for part in (0, 1)]
    config = load(tmp_path, train_loader=parts[0], eval_loader=parts[1])
    for held_out in [*tmp_path.glob("MNIST/raw/t10k*"), *tmp_path.glob("val/*/*")]:
        held_out.unlink()
    loader = eval_loaders(config, train_loader(config).spec)["eval"]
    assert torch.equal(*(torch.cat([images for images, _ in loader]) for _ in range(2)))


def test_a_users_dataset_is_known_again_when_it_is_made_twice(tmp_path):
    def part(number, source):
        return block("split", spec=source, fractions=[0.5, 0.5], part=number)

    def loaders(**keys):
        config = load(tmp_path, **keys)
        return eval_loaders(config, train_loader(config).spec)

    with pytest.raises(DataError, match="are trained on"):
        loaders(
            train_loader=part(0, block("filtered", spec=COUNTING, keep=[*range(1, 10)])), eval_loader=part(1, COUNTING)
        )
    augmented = block("mapped", spec=COUNTING, function="operator:neg")
    with no_warnings():
        held_out = [{"label": "test", **part(1, COUNTING)}, {"label": "val", **part(1, part(0, COUNTING))}]
        assert len(loaders(train_loader=part(0, part(0, augmented)), eval_loaders=held_out)) == 2


def test_a_loaders_option_in_a_nested_block_is_refused(tmp_path):
    with pytest.raises(DataError, match="train_loader.dataset.dataset.num_workers: unknown key"):
        load(tmp_path, train_loader=block("bucketed", dataset={**COUNTING, "num_workers": 2}))
