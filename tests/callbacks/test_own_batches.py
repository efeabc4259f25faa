"""Batches that a user's collate_fn makes: lists of rows, and first axes that are not rows."""

import os

import pytest
import torch
import yaml
from composer.models import ComposerModel
from detection import Detector, scenes
from support import invoke, largest_difference, no_warnings, on_ranks, spec_of
from torch import nn
from training import Hook, train, trainer_for, weights_of

from loaderspec import DataError, Loader, split_batch, verify
from loaderspec.config._load import load_config
from loaderspec.config.building import build_trainer
from loaderspec.datasets import synthetic

SIZES = range(1, 6)


@pytest.fixture
def recipe(tmp_path):
    data = {"name": "detection:scenes"}
    config = {"model": {"name": "detection:Detector"}, "train_loader": data, "eval_loader": dict(data), "seed": 3}
    config |= {"optimizer": {"name": "sgd", "lr": 0.1}, "max_duration": "2ep", "global_train_batch_size": 3}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config | {"progress_bar": False, "device": "cpu"}))
    return str(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    "overrides", [[], ["device_train_microbatch_size=2"], ["bit_exact=true", "device_train_microbatch_size=3"]]
)
@pytest.mark.slow
def test_detection_trains_from_yaml_as_a_plain_loop_does_on_1_and_2_ranks(recipe, overrides):
    def trained(size):
        trainer = build_trainer(load_config(recipe, [f"global_train_batch_size={size}", *overrides]))
        start = weights_of(trainer._original_model)
        trainer.fit()
        assert trainer.state.timestamp.sample == 22
        # Each row's own bit.
        assert trainer.state.eval_metric_values["ids"] == 2**11 - 1
        return start, weights_of(trainer._original_model)

    one, two = (on_ranks(world, lambda: list(map(trained, SIZES)))[0] for world in (1, 2))
    for size, (start, first), (_, second) in zip(SIZES, one, two):
        model = Detector()
        model.load_state_dict(start)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in Loader(scenes(), size, seed=3).epochs(2):
            optimizer.zero_grad()
            model.loss(model(batch), batch).backward()
            optimizer.step()
        assert largest_difference(weights_of(model), first) < 1e-6, size
        assert largest_difference(first, second) <= (0 if "bit_exact=true" in overrides else 1e-6), size


def test_detection_predicts_each_row_once():
    def main():
        outputs = trainer_for(Detector(), global_eval_batch_size=3).predict(scenes(10))
        return list(map(len, outputs))

    assert on_ranks(2, main) == [[2, 2, 2, 1], [1, 1, 1, 0]]


@pytest.mark.parametrize("size", SIZES)
def test_detection_is_verified_and_inspected(recipe, tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    assert {"3 ranks", "microbatch splits"} <= set(verify(scenes(), size, worker_counts=[1]))
    shown = invoke("inspect", recipe, f"global_train_batch_size={size}", "--step", 0).output
    assert shown.count("0: [3, ") == shown.count("1.boxes") == size
    assert os.path.exists("step-0.png")


def squares(count):
    """Every axis is as long as the batch."""
    return [(torch.full((count, count), row), {"id": torch.full((count,), row)}) for row in range(count)]


COLLATORS = {
    "zipped": (lambda rows: tuple(zip(*rows)), lambda batch: batch[0]),
    "as it comes": (list, lambda batch: [image for image, _ in batch]),
    "images alone": (lambda rows: [image for image, _ in rows], lambda batch: batch),
    "in a dict": (
        lambda rows: {"x": [row[0] for row in rows], "y": [row[1] for row in rows]},
        lambda batch: batch["x"],
    ),
    "stacked beside a list": (
        lambda rows: [torch.stack([row[1]["id"] for row in rows]), [row[0] for row in rows]],
        lambda batch: batch[1],
    ),
    "two stacked views": (lambda rows: [torch.stack([row[0] for row in rows])] * 2, lambda batch: batch[1]),
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", COLLATORS)
def test_rows_are_never_told_from_shapes(name, workers):
    collate, images_in = COLLATORS[name]
    for count in 1, 2, 3, 4:
        spec = spec_of(squares(count), shuffle=False, collate_fn=collate)
        with Loader(spec, count, num_workers=workers) as loader:
            pieces = split_batch(loader.peek(), count)
        found = [[image.tolist() for image in images_in(piece)] for piece in pieces]
        assert found == [[image.tolist()] for image, _ in squares(count)]


class Fresh:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"image": torch.full((3, 2), 255.0), "boxes": torch.full((3, 4), index)}


def test_a_collator_that_changes_its_samples_changes_each_once():
    def collate(rows):
        return [row["image"].div_(255) for row in rows], [row.pop("boxes").add_(1) for row in rows]

    with no_warnings():
        images, boxes = split_batch(Loader(spec_of(Fresh(), shuffle=False, collate_fn=collate), 3).peek(), 3)[1]
    assert ([item.tolist() for item in images], [item.tolist() for item in boxes]) == ([[[1, 1]] * 3], [[[2] * 4] * 3])


@pytest.mark.parametrize("is_kept", [lambda row: row is not None, lambda row: row is not None and row.any()])
def test_the_rows_that_a_collator_keeps_are_not_taken_for_fields(is_kept):
    images = [torch.full((3, 2), 1), None if is_kept(torch.zeros(1)) else torch.zeros(3, 2), torch.full((3, 2), 2)]
    spec = spec_of(images, shuffle=False, collate_fn=lambda rows: {"x": list(filter(is_kept, rows))})
    assert [len(piece["x"][0]) for piece in split_batch(Loader(spec, 3).peek(), 3)] == [3, 3]


def test_a_collator_may_drop_repeats():
    spec = spec_of(squares(3), collate_fn=lambda rows: list({int(image.max()): image for image, _ in rows}.values()))
    assert [[image.shape for image in piece] for piece in split_batch(Loader(spec, 3).peek(), 3)] == [[(3, 3)]] * 3


def test_getitems_may_finish_a_batch_of_lists():
    class Finished(Fresh):
        def __getitems__(self, indices):
            return [self[index]["image"] for index in indices], [self[index]["boxes"] for index in indices]

    batch = Loader(spec_of(Finished(), shuffle=False, collate_fn=lambda batch: batch), 3).peek()
    images, boxes = split_batch(batch, 3)[2]
    assert ([image.shape for image in images], [item.tolist() for item in boxes]) == ([(3, 2)], [[[2] * 4] * 3])


def test_sparse_and_nested_tensors_are_cut_by_rows():
    dense, rows = torch.eye(3), [torch.ones(length) for length in (1, 3, 2)]
    first, second = split_batch((dense.to_sparse(), dense.to_sparse_csr(), torch.nested.nested_tensor(rows)), 2)
    assert torch.equal(first[0].to_dense(), dense[:2]) and torch.equal(second[1].to_dense(), dense[2:])
    assert list(map(len, first[2].unbind())) == [1, 3]


def test_verify_names_a_field_that_is_as_long_as_the_batch_by_chance():
    spec = spec_of(list(torch.arange(32).view(8, 4)), collate_fn=lambda rows: {"steps": torch.stack(rows, dim=1)})
    with pytest.raises(AssertionError, match="field 'steps' is as long as the batch only by chance"):
        verify(spec, 4, worker_counts=[])


def test_a_prefetch_fn_may_make_lists_of_rows():
    spec = synthetic.spec(3, (3, 2), shuffle=False)
    images = Loader(spec, 3).peek()[0]
    pieces = split_batch(Loader(spec._replace(prefetch_fn=lambda batch: list(batch[0])), 3).peek(), 3)
    assert [[item.tolist() for item in piece] for piece in pieces] == images[:, None].tolist()


class Mean(ComposerModel):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(1, 1)

    def forward(self, batch):
        return self.layer(batch[:, None])

    def loss(self, outputs, batch):
        return outputs.square().mean()


class Runs(list):
    def count_rows(self, batch):
        return len(batch)


def counted(rows, collate, microbatch):
    seen = []
    hook = Hook(fit_end=lambda state: seen.append(int(state.timestamp.sample)))
    sizes = {"global_train_batch_size": 4, "device_train_microbatch_size": microbatch, "max_duration": "1ep"}
    weights = train(Mean(), spec_of(rows, shuffle=False, collate_fn=collate), callbacks=[hook], **sizes)
    return weights, seen[0]


def test_a_collator_that_flattens_rows_is_counted_rightly_or_asks_for_count_rows():
    rows = [torch.arange(1.0 + row % 3) for row in range(8)]
    expected, samples = counted(rows, torch.cat, 4)
    assert samples == 8
    with pytest.raises(DataError, match="first axis has 7 entries out of 4 rows.*count_rows"):
        counted(rows, torch.cat, 2)
    assert largest_difference(expected, counted(Runs(rows), torch.cat, 2)[0]) < 1e-6


def test_a_collator_that_drops_rows_is_weighed_by_those_that_it_keeps():
    def without_gaps(rows):
        return torch.tensor([row for row in rows if row is not None])

    rows = [None if row % 4 == 1 else float(row) for row in range(8)]
    (whole, _), (cut, samples) = (counted(rows, without_gaps, size) for size in (4, 2))
    assert largest_difference(whole, cut) < 1e-5
    assert samples == 6


def test_a_collator_that_leaves_no_rows_is_told_of_max_bad_rows():
    with pytest.raises(DataError, match="left none of a rank's rows.*max_bad_rows"):
        counted(list(range(8)), lambda rows: None, 2)


def test_a_list_of_rows_is_known_even_if_the_collate_fn_refuses_repeated_rows():
    def listed(rows):
        assert len({int(row[0]) for row in rows}) == len(rows)
        return {"rows": rows}

    rows = [torch.full((3,), row) for row in range(3)]
    with no_warnings():
        pieces = split_batch(Loader(spec_of(rows, shuffle=False, collate_fn=listed), 3).peek(), 3)
    assert [[row.tolist() for row in piece["rows"]] for piece in pieces] == [[[row] * 3] for row in range(3)]
