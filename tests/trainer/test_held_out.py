"""The Trainer scores held-out rows, unaugmented, and reads them as it reads the training rows; or it refuses."""

import shutil
from functools import partial

import composer
import h5py
import numpy as np
import pyarrow as pa
import pytest
import torch
from cases import pixels, wordpiece_file, write_lines, write_pictures
from composer.models import ComposerModel
from support import no_warnings, spec_of, whole, write_h5
from torch.utils.data import ConcatDataset, Subset, TensorDataset, random_split
from torchmetrics import MeanMetric
from torchvision import transforms
from torchvision.datasets import ImageFolder
from training import trainer_for

from loaderspec import DataError, DataWarning, Loader, to_dataspec
from loaderspec.callbacks import SpecCallback
from loaderspec.datasets import (
    bucketed,
    classification,
    concat,
    filtered,
    hdf5,
    hdf5_images,
    imagefolder,
    mapped,
    mixture,
    packed,
    split,
    tabular,
    tokens,
    translation,
    weighted,
)


class Recorder(ComposerModel):
    """Takes batches of any kind, and keeps those that it is evaluated on."""

    def __init__(self):
        super().__init__()
        self.weight, self.scored = torch.nn.Parameter(torch.ones(())), []

    def forward(self, batch):
        self.scored += [] if self.training else [batch]
        return self.weight * 1

    def loss(self, outputs, batch):
        return outputs

    def eval_forward(self, batch, outputs=None):
        return self(batch)

    def get_metrics(self, is_train=False):
        return {} if is_train else {"mean": MeanMetric()}

    def update_metric(self, batch, outputs, metric):
        metric.update(outputs)


def trainer_on(training, **options):
    sizes = {"global_train_batch_size": 2, "global_eval_batch_size": 1000, "device_train_microbatch_size": 1000}
    return trainer_for(Recorder(), train_dataloader=training, max_duration="1ba", **sizes, **options)


def scored(training, evaluation, label="eval"):
    trainer = trainer_on(training)
    trainer.eval({label: evaluation})
    [batch] = trainer.state.model.scored
    return batch


def part(source, number, **options):
    return split.spec(source, part=number, **{"fractions": [0.8, 0.2], "shuffle": False, "drop_last": False, **options})


def numbered(size=100):
    return spec_of(TensorDataset(torch.arange(size)))


class OwnWrapper:
    def __init__(self, dataset):
        self.inner = dataset

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


WRAPPERS = {
    "bare": lambda spec: spec,
    "filtered": lambda spec: filtered.spec(spec, keep=range(1, len(spec.dataset))),
    "mapped": lambda spec: mapped.spec(spec, function=lambda row: row),
    "weighted": lambda spec: weighted.spec(spec, num_samples=7),
    "concat": lambda spec: concat.spec([spec_of(TensorDataset(-torch.arange(1, 9) * len(spec.dataset))), spec]),
    "mixture": lambda spec: mixture.spec([spec], weights=[1]),
    "bucketed": lambda spec: bucketed.spec(spec, lengths=[1] * len(spec.dataset)),
    "Subset": lambda spec: spec._replace(dataset=Subset(spec.dataset, range(-1, -len(spec.dataset), -1))),
    "ConcatDataset": lambda spec: spec._replace(dataset=ConcatDataset([spec.dataset])),
    "a user's": lambda spec: spec._replace(dataset=OwnWrapper(spec.dataset)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_parts_of_two_splits_are_refused_under_any_wrapper(wrap):
    with pytest.raises(DataError, match="rows of the eval data are trained on"):
        scored(wrap(part(numbered(), 0)), wrap(part(numbered(), 1, seed=1)))
    with no_warnings():
        scored(wrap(part(numbered(), 0)), wrap(part(numbered(), 1)))


def test_packed_rows_are_followed_to_their_examples():
    rows = [{"input_ids": [row + 1] * 3} for row in range(100)]
    examples = bucketed.spec(rows, lengths=[3] * 100)
    held_out = part(packed.spec(examples, max_seq_len=6), 1)
    with pytest.raises(DataError, match="of the 20 rows of the eval data"):
        trainer_on(packed.spec(part(examples, 0), max_seq_len=6), eval_dataloader=held_out).fit()


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        (lambda source: source, lambda source: part(source, 1)),
        (lambda source: part(source, [0, 1]), lambda source: part(source, 1)),
        (lambda source: part(source, 0), lambda source: part(part(source, 0), 1)),
        (lambda source: part(filtered.spec(source, keep=range(1, 100)), 0), lambda source: part(source, 1)),
    ],
)
def test_a_held_out_part_that_is_trained_on_is_refused_before_the_first_step(training, evaluation):
    trainer = trainer_on(training(numbered()), eval_dataloader=evaluation(numbered()))
    with pytest.raises(DataError, match="are trained on"):
        trainer.fit()
    assert trainer.state.timestamp.batch == 0


def test_composers_own_trainer_is_checked_too():
    training, held_out = (to_dataspec(Loader(part(numbered(), at, seed=at), 4)) for at in (0, 1))
    options = {"train_dataloader": training, "eval_dataloader": held_out, "max_duration": "1ba"}
    with pytest.raises(DataError, match="are trained on"):
        trainer_for(Recorder(), trainer=composer.Trainer, callbacks=[SpecCallback()], **options).fit()


def test_windows_of_another_length_are_other_rows_of_the_same_tokens(tmp_path):
    np.arange(2001, dtype="u2").tofile(tmp_path / "a.bin")

    def corpus(length, **options):
        return tokens.spec(tmp_path / "a.bin", max_seq_len=length, **options)

    with pytest.raises(DataError, match="other rows of the same files"):
        scored(part(corpus(10), 0), part(corpus(20), 1))
    assert len(scored(corpus(10, data_subset="0-0.5"), part(corpus(10, data_subset="0.5-1"), 1))["input_ids"]) == 20


def test_two_random_splits_are_refused_and_a_sample_of_the_training_set_is_not():
    dataset = numbered().dataset
    (training, held_out), (_, other) = (
        random_split(dataset, [80, 20], torch.Generator().manual_seed(seed)) for seed in (0, 1)
    )
    with pytest.raises(DataError, match="the two subsets overlap"):
        scored(spec_of(training), spec_of(other))
    for evaluation in held_out, Subset(training, range(20)):
        assert len(scored(spec_of(training), spec_of(evaluation))[0]) == 20


def test_training_rows_may_be_scored_on_purpose():
    training = part(numbered(), 0)
    with pytest.warns(DataWarning, match="both name the same part"):
        scored(training, training)
    with no_warnings():
        assert len(scored(training, part(training, 1), label="train_sample")[0]) == 16
        assert len(scored(numbered(), numbered())[0]) == 100


def test_the_folder_that_is_trained_on_is_not_scored(tmp_path):
    def folder(path, **options):
        return imagefolder.spec(path, crop_size=8, **options)

    plain = write_pictures(tmp_path) / "train"
    with pytest.raises(DataError, match="12 of the 12 rows .* Lay the pictures out"):
        scored(folder(plain), folder(plain, train=False))
    for training, evaluation, rows in [
        (folder(tmp_path), folder(tmp_path, train=False), 12),
        (folder(plain), folder(tmp_path / "val", train=False), 12),
        (folder(plain, data_subset="0-0.5"), folder(plain, data_subset="0.5-1", train=False), 6),
    ]:
        assert len(scored(training, evaluation)[1]) == rows


@pytest.mark.parametrize("wrap", ["bare", "mapped", "mixture", "bucketed", "ConcatDataset"])
def test_evaluation_is_not_augmented(tmp_path, wrap):
    path = write_h5(tmp_path / "a.h5", images=pixels(40, 5, 6), labels=np.arange(40))
    augmented = hdf5_images.spec(path, flip=True, crop_padding=2)
    images, labels = scored(part(augmented, 0), WRAPPERS[wrap](part(augmented, 1)))
    plain = whole(hdf5_images.spec(path, train=False))[0]
    assert len(labels) == 8 and torch.equal(images, plain[labels])
    assert not torch.equal(whole(part(augmented, 1))[0], plain[labels.sort().values])


def test_augmentation_that_cannot_be_turned_off_is_refused(tmp_path):
    def folder(**options):
        return imagefolder.spec(write_pictures(tmp_path), **options)

    with pytest.raises(DataError, match="Make its source with augment=False"):
        scored(numbered(), WRAPPERS["a user's"](folder(crop_size=8)))
    random, fixed = folder(transform=transforms.RandomCrop(8)), folder(transform=transforms.CenterCrop(8))
    with pytest.raises(DataError, match="the training data's transform, which is random"):
        scored(part(random, 0), part(random, 1))
    with no_warnings():
        scored(part(random, 0), part(fixed, 1))
        scored(part(fixed, 0), part(fixed, 1))


def test_classes_and_words_are_matched_by_name(tmp_path):
    def texts(name, *labels):
        path = write_lines(tmp_path / name, ["text,label", *(f"w1,{label}" for label in labels)])
        return classification.spec(path, tokenizer=wordpiece_file(tmp_path), shuffle=False)

    training = texts("a.csv", "neg", "neutral", "pos")
    assert scored(training, texts("b.csv", "pos", "neutral"))["labels"].tolist() == [2, 1]
    with pytest.raises(DataError, match="cannot be read as the training data is.*'mixed'"):
        scored(training, texts("c.csv", "pos", "mixed"))

    def pairs(name, *lines):
        return translation.spec(write_lines(tmp_path / name, ["src\ttgt", *lines]), min_freq=1)

    training = pairs("a.tsv", "a b\tx y", "c\tz")
    assert [side.tolist() for side in scored(training, pairs("b.tsv", "c d\ty"))] == [[[2, 6, 1, 3]], [[2, 5, 3]]]


def table(cities, prices, normalises=True):
    steps = [tabular.Categorify("city"), *[tabular.Normalize("price")] * normalises]
    return tabular.spec(pa.table({"city": cities, "price": prices}), transforms=steps, shuffle=False)


def test_categories_and_statistics_are_the_training_datas_also_in_predict():
    training, evaluation = table(["Lima", "Oslo"], [0.0, 2.0]), table(["Oslo", "Rome"], [3.0, 5.0])
    trainer = trainer_on(training)
    trainer.eval(evaluation)
    trainer.predict(evaluation)
    found = [{name: cells.tolist() for name, cells in features.items()} for features, _ in trainer.state.model.scored]
    assert found == [{"city": [4, 2], "price": [2, 4]}] * 2
    with pytest.raises(DataError, match="eval data"):
        scored(training, table(["Oslo"], [3.0], normalises=False))


def test_a_second_fit_on_other_data_is_checked_again():
    trainer = trainer_on(part(numbered(), 0), eval_dataloader=part(numbered(), 1))
    trainer.fit()
    with pytest.raises(DataError, match="are trained on"):
        trainer.fit(train_dataloader=numbered(), duration="1ba")


def test_statistics_that_came_from_the_scored_part_are_refused():
    source = table(["Lima"] * 50, np.arange(50.0))
    with pytest.raises(DataError, match="learned from rows of the eval data.*learn_from"):
        scored(part(source, 1), part(source, 0))
    for learn_from in 1, [0, 1]:
        assert len(scored(part(source, 1, learn_from=learn_from), part(source, 0))[0]["price"]) == 40


def test_pixels_in_other_units_are_refused(tmp_path):
    def folder(**options):
        return imagefolder.spec(write_pictures(tmp_path), crop_size=8, **options)

    training = folder(mean=[0.5], std=[0.25])
    with pytest.raises(DataError, match="differs from the training data in mean and std"):
        scored(training, folder(train=False))
    assert len(scored(training, folder(train=False, mean=[127.5] * 3, std=[63.75] * 3))[1]) == 12


def test_times_come_in_the_training_datas_units(tmp_path):
    def times(name, units):
        with h5py.File(tmp_path / name, "w") as file:
            file["t"] = [1, 2]
            file["t"].attrs["units"] = units
        return hdf5.spec(tmp_path / name, keys="t", shuffle=False)

    batch = scored(times("a.nc", "hours since 2000-01-01"), times("b.nc", "days since 2000-01-02"))
    assert batch["t"].tolist() == [48, 72]


def test_names_are_not_guessed_for_the_training_datas_numbers(tmp_path):
    def texts(name, *labels, **options):
        path = write_lines(tmp_path / name, ["text,label", *(f"w1,{label}" for label in labels)])
        return classification.spec(path, tokenizer=wordpiece_file(tmp_path), shuffle=False, **options)

    with pytest.raises(DataError, match="labels are names, but the training data's are numbers"):
        scored(texts("a.csv", 0, 1), texts("b.csv", "pos", "neg"))
    named = texts("b.csv", "pos", "neg", label_names=["pos", "neg"])
    assert scored(texts("a.csv", 0, 1), named)["labels"].tolist() == [0, 1]


def test_torchvisions_folders_must_number_their_classes_alike(tmp_path):
    def folder(name):
        return spec_of(ImageFolder(tmp_path / name, transforms.ToTensor()))

    write_pictures(tmp_path)
    assert len(scored(folder("train"), folder("val"))[1]) == 12
    shutil.rmtree(tmp_path / "val/class0")
    with pytest.raises(DataError, match="'class1' is number 0 in the eval data and 1 in the training data"):
        scored(folder("train"), folder("val"))


def test_overlapping_ranges_are_refused_however_they_are_cut(tmp_path):
    np.arange(2001, dtype="u2").tofile(tmp_path / "a.bin")

    def corpus(subset=None, length=10):
        return tokens.spec(tmp_path / "a.bin", max_seq_len=length, data_subset=subset)

    assert len(scored(corpus("0-0.95"), corpus("0.95-1", length=20))["input_ids"]) == 5

    for training, evaluation in [
        (corpus("0-0.95"), corpus("0.9-1")),
        (filtered.spec(numbered(), keep=range(80)), filtered.spec(numbered(), keep=range(70, 100))),
    ]:
        with pytest.raises(DataError, match="rows of the eval data are trained on"):
            scored(training, evaluation)
    with pytest.warns(DataWarning, match="80 of the 100 rows of the eval data are trained on"):
        scored(part(numbered(), 0), numbered())
    with pytest.warns(DataWarning, match="its data_subset overlaps the training data's"):
        scored(corpus(), corpus("0.95-1"))


def test_a_held_out_file_within_the_training_folder_is_refused(tmp_path):
    for name in "a", "b":
        write_lines(tmp_path / f"{name}.csv", ["text,label,x", f"w1,{name},1", "w2,a,2", "w3,b,3"])
    for make in partial(tabular.spec, columns=["x"]), partial(classification.spec, tokenizer=wordpiece_file(tmp_path)):
        with pytest.raises(DataError, match="b.csv is the eval data, and also one of the training data's files"):
            scored(make(tmp_path / "*.csv"), make(tmp_path / "b.csv"))
        scored(make(tmp_path / "a.csv"), make(tmp_path / "b.csv"))


def test_a_held_out_folder_does_not_take_the_training_datas_random_transform(tmp_path):
    crop = transforms.RandomCrop(8)
    training, held_out = (
        imagefolder.spec(write_pictures(tmp_path), train=each, transform=crop) for each in (True, False)
    )
    with pytest.raises(DataError, match="the training data's transform, which is random"):
        scored(training, held_out)


def test_a_trainer_that_only_evaluates_holds_the_data_against_its_checkpoint(tmp_path):
    def table(cities, **options):
        return tabular.spec(pa.table({"city": cities}), transforms=[tabular.Categorify()], **options)

    training = table(["a", "b", "c", "d"])
    trainer_on(training, save_folder=str(tmp_path), save_filename="a.pt").fit()
    trainer = trainer_for(Recorder(), load_path=str(tmp_path / "a.pt"), global_eval_batch_size=4)
    with pytest.raises(DataError, match="learned its own categories, which are not the checkpoint's"):
        trainer.eval(table(["b", "d"]))
    trainer.eval(table(["b", "d"], shuffle=False, **training.dataset.learned))
    assert trainer.state.model.scored[-1][0]["city"].tolist() == [4, 6]


def test_statistics_that_were_learned_from_held_out_rows_of_a_subset_are_told():
    table = tabular.spec(pa.table({"x": np.arange(10.0)}), transforms=[tabular.Normalize("x")])
    with pytest.warns(DataWarning, match="statistics were learned from all rows"):
        scored(*(table._replace(dataset=each) for each in random_split(table.dataset, [8, 2])))
