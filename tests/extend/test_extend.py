"""What an outsider's dataset, operation and format get, and what `check_contract` catches."""

import re
import threading
import time

import h5py
import numpy as np
import pytest
import torch
import yaml
from extending import Pages, pages, write_pages
from support import ROOT, commanded, global_batches

from loaderspec import DataError, Loader, extend
from loaderspec.config._signatures import live_signature
from loaderspec.datasets import bucketed, hdf5, mapped


class Squares(extend.Dataset):
    def __init__(self, values=range(40)):
        self.values = np.array(values)

    def __len__(self):
        return len(self.values)

    def read(self, rows):
        return torch.from_numpy(self.values[rows.indices] ** 2)


def spec_of(dataset):
    return dataset.as_spec(shuffle=True, drop_last=False)


class DrawsGlobally(Squares):
    def read(self, rows):
        return super().read(rows) + torch.from_numpy(np.random.rand(len(rows)))


class Sorts(Squares):
    def read(self, rows):
        return super().read(rows).sort().values


class Centres(Squares):
    def read(self, rows):
        return super().read(rows) - super().read(rows).min()


class DropsRepeats(Squares):
    def read(self, rows):
        return torch.from_numpy(self.values[list(dict.fromkeys(rows.indices.tolist()))])


class DropsTheLast(Squares):
    def read(self, rows):
        return super().read(rows)[:-1]


class Counts(Squares):
    reads = 0

    def read(self, rows):
        self.reads += 1
        return super().read(rows) + self.reads


class ReusesItsBuffer(Squares):
    buffer = torch.zeros(5, dtype=torch.int64)

    def read(self, rows):
        return self.buffer[: len(rows)].copy_(super().read(rows))


class SharesAPosition(Squares):
    def read(self, rows):
        self.position = rows.indices
        time.sleep(1e-4)
        return torch.from_numpy(self.values[self.position])


class DeniesItsKeys(Squares):
    is_random = False

    def read(self, rows):
        return torch.from_numpy(extend.uniform(rows.keys, 0))


class IsKnownByTheClock(Squares):
    def fingerprint(self):
        return {"made": time.time_ns()}


class ForgetsInAPickle(Squares):
    def __getstate__(self):
        return {**self.__dict__, "values": self.values + 1}


@pytest.mark.parametrize(
    ("kind", "says"),
    [
        (DrawsGlobally, "read again"),
        (Sorts, "alone and in a batch"),
        (Centres, "alone and in a batch"),
        (DropsRepeats, "gives 4 rows for the 5"),
        (Counts, "read again"),
        (ReusesItsBuffer, "after a later read"),
        (SharesAPosition, "threads"),
        (DeniesItsKeys, "is_random is False"),
        (IsKnownByTheClock, "fingerprints"),
        (ForgetsInAPickle, "pickled"),
        (extend.Dataset, "NotImplementedError"),
    ],
)
def test_the_contract_catches_each_slip(kind, says):
    with pytest.raises(AssertionError, match=says):
        extend.check_contract(lambda: spec_of(kind()))


def test_a_sound_dataset_passes_although_it_cannot_be_pickled_or_shared_by_threads():
    class Local(SharesAPosition):
        allows_threads = False

    assert extend.check_contract(lambda: spec_of(Local())) is None


@pytest.mark.parametrize(("kind", "says"), [(DrawsGlobally, "global generator"), (DropsTheLast, "gave 3 rows for 4")])
@pytest.mark.parametrize("wrap", [lambda spec: spec, lambda spec: bucketed.spec(spec, lengths=[1] * 40)])
def test_a_loader_refuses_the_slips_that_would_go_unseen(kind, says, wrap):
    with pytest.raises(DataError, match=says):
        list(Loader(wrap(spec_of(kind())), 4))


def test_it_is_read_on_threads_and_no_row_twice():
    reads = []

    class Watched(Squares):
        def read(self, rows):
            reads.extend((index, threading.current_thread().name) for index in rows.indices.tolist())
            return super().read(rows)

    list(Loader(spec_of(Watched()), 4))
    assert sorted(index for index, _ in reads) == list(range(40))
    assert all(name.startswith("loaderspec") for _, name in reads[4:])


def test_without_a_fingerprint_a_resume_notices_other_data():
    state = Loader(spec_of(Squares()), 4).state_dict()
    Loader(spec_of(Squares()), 4).load_state_dict(state)
    with pytest.raises(DataError, match="dataset.values"):
        Loader(spec_of(Squares(range(1, 41))), 4).load_state_dict(state)


class Sentences(Squares):
    traits = extend.Traits(padding=extend.padded({"tokens": 0}))

    def read(self, rows):
        # Rows end in the pad value, which must not be trimmed.
        return self.collate_fn([{"tokens": torch.arange(at % 7, -1, -1)} for at in rows.indices.tolist()])


def test_padded_rows_keep_their_own_lengths():
    spec = spec_of(Sentences())
    extend.check_contract(lambda: spec)
    assert spec.dataset[2]["tokens"].tolist() == [2, 1, 0]
    batch = Loader(spec._replace(shuffle=False), 4).peek()
    assert [piece["tokens"].shape for piece in spec.split_fn(batch, 2)] == [(2, 2), (2, 4)]


class Negated(extend.View):
    def read(self, rows):
        return -super().read(rows)


def test_an_operations_read_is_never_passed_by():
    source = spec_of(Squares())
    spec = extend.spec_over(Negated([extend.source_of(source)], kept=np.arange(1, 40, 2)), [source])
    extend.check_contract(lambda: spec)
    for each in spec, mapped.spec(spec, function=lambda sample: sample):
        assert sorted(-torch.cat(list(Loader(each, 3)))) == [at**2 for at in range(1, 40, 2)]
    assert spec.dataset[1] == -9


def test_a_formats_files_are_joined_by_their_numbers(tmp_path):
    for number in 10, 2:
        write_pages(tmp_path / f"part-{number}.pages", range(number * 10, number * 10 + 9))
    batch = Loader(pages(tmp_path)._replace(shuffle=False), 99).peek()
    assert batch["id"].tolist() == [*range(20, 29), *range(100, 109)]
    assert batch["word"] == [f"w{at}" for at in batch["id"].tolist()]
    assert pages(tmp_path).dataset.locate(14).endswith("part-10.pages, block 1, row 1")


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda columns, block: {"id": columns["id"][1:]}, "listed with 4 rows"),
        (lambda columns, block: {"id": np.ma.masked_less(columns["id"], 99)}, "lose its mask"),
        (lambda columns, block: 1 / 0, "block .* cannot be decoded: ZeroDivisionError"),
        (lambda columns, block: {"id": columns["id"].astype("i4" if block.start else "i8")}, "another block has"),
    ],
)
def test_a_block_that_decodes_wrongly_is_named(tmp_path, change, says):
    class Wrong(Pages):
        def decode(self, data, block):
            return change(super().decode(data, block), block)

    with pytest.raises(DataError, match=f"a.pages.*{says}"):
        list(Loader(spec_of(extend.BlockDataset(write_pages(tmp_path / "a.pages", range(16)), Wrong())), 4))


def test_a_block_past_the_end_of_its_file_is_refused(tmp_path):
    class Long(Pages):
        def blocks(self, file):
            return [extend.Block(1, 0, file.size + 1)]

    with pytest.raises(DataError, match="a.pages.*truncated"):
        extend.BlockDataset(write_pages(tmp_path / "a.pages", range(4)), Long())


def test_a_resume_notices_another_file(tmp_path):
    state = Loader(pages(write_pages(tmp_path / "a.pages", range(10, 26))), 4).state_dict()
    with pytest.raises(DataError, match="content was"):
        Loader(pages(write_pages(tmp_path / "b.pages", range(11, 27))), 4).load_state_dict(state)


MODEL = """
import torch
from composer.models import ComposerModel

class Model(ComposerModel):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
    def forward(self, batch):
        return self.layer(batch["x"])
    def loss(self, outputs, batch):
        return torch.nn.functional.cross_entropy(outputs, batch["y"])
"""


@pytest.mark.slow
def test_the_docs_format_is_short_and_trains_from_a_bucket_as_from_a_disk(tmp_path, bucket, new_cache):
    page = (ROOT / "docs/extending.md").read_text()
    listing, loader = (re.search(rf"^```{kind}\n(.*?)^```", page, re.S | re.M)[1] for kind in ("python", "yml"))
    assert len(listing.splitlines()) < 60
    (tmp_path / "points.py").write_text(listing)
    (tmp_path / "linear.py").write_text(MODEL)
    exec(listing, points := {})
    records = np.zeros(64_000, points["RECORD"])
    records["x"], records["y"] = np.random.default_rng(0).normal(size=(64_000, 2)), np.arange(64_000) % 2
    (tmp_path / "data").mkdir()
    points["write"](tmp_path / "data/a.pts", records, 1000)
    url = bucket.upload(tmp_path / "data")
    extend.check_contract(lambda: points["spec"](url, order="blocks"))

    new_cache()
    bucket.relay.set()
    assert len(list(Loader(points["spec"](url, order="blocks"), 256, rank=1, world_size=4))) == 250
    assert sum(request["bytes"] for request in bucket.relay.requests()) < 0.6 * (tmp_path / "data/a.pts").stat().st_size

    config = {"model": {"name": "linear:Model"}, "optimizer": {"name": "adamw"}, "global_train_batch_size": 64}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config | {"max_duration": "6ba"} | yaml.safe_load(loader)))
    hashes = [
        re.search(
            r"weights hash:? (\w+)",
            commanded(tmp_path, "train", "a.yaml", f"train_loader.dataset.path={path}", ranks=2),
        )[1]
        for path in (url, tmp_path / "data")
    ]
    assert hashes[0] == hashes[1]
    assert global_batches(points["spec"](url), 8000) == global_batches(points["spec"](tmp_path / "data"), 8000)


def test_an_attribute_that_hides_a_method_is_refused():
    dataset = Squares()
    dataset.samples = [1, 2]
    with pytest.raises(DataError, match="'samples' hides the method"):
        spec_of(dataset)


@pytest.mark.parametrize("kept", [np.arange(40) % 2 == 0, [3, 1], [1, 1], [-1, 2], [0, 40]])
def test_rows_to_keep_must_be_ascending_numbers(kept):
    with pytest.raises(DataError, match="ascending row numbers below 40"):
        Negated([extend.source_of(spec_of(Squares()))], kept)


def test_an_operation_draws_apart_from_its_source():
    class Drawing(Squares):
        def read(self, rows):
            return torch.from_numpy(extend.uniform(rows.keys, 0))

    class Less(extend.View):
        def read(self, rows):
            return super().read(rows) - torch.from_numpy(extend.uniform(rows.keys, 0))

    source = spec_of(Drawing())
    assert Loader(extend.spec_over(Less([extend.source_of(source)], [0, 5, 7]), [source]), 3).peek().all()


class Lists(Pages):
    def __init__(self, scale=1):
        self.scale = scale

    def decode(self, data, block):
        return {"v": [np.zeros(1 + row) for row in range(block.rows)]}


def compressed_lists(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("v", (4,), h5py.vlen_dtype("f8"), chunks=(4,), compression="gzip")
        for row in range(4):
            file["v"][row] = np.zeros(1 + row)
    return hdf5.spec(folder, keys="v")


@pytest.mark.parametrize(
    "make",
    [compressed_lists, lambda folder: spec_of(extend.BlockDataset(write_pages(folder / "a.pages", range(4)), Lists()))],
)
def test_editing_a_batchs_lists_changes_no_later_batch(tmp_path, make):
    for batch in Loader(make(tmp_path), 4, prefetch_factor=0).epochs(2):
        for row in batch["v"]:
            assert not row.any()
            row += 1


def test_a_resume_notices_another_setting_of_a_format(tmp_path):
    path = write_pages(tmp_path / "a.pages", range(4))
    state = Loader(spec_of(extend.BlockDataset(path, Lists(1))), 4).state_dict()
    with pytest.raises(DataError, match="scale was 1 and is now 2"):
        Loader(spec_of(extend.BlockDataset(path, Lists(2))), 4).load_state_dict(state)


def test_blocks_that_overlap_are_refused(tmp_path):
    class Stuck(Pages):
        def blocks(self, file):
            return [extend.Block(4, 0, 9)] * 2

    with pytest.raises(DataError, match="overlap"):
        extend.BlockDataset(write_pages(tmp_path / "a.pages", range(8)), Stuck())


def test_a_yaml_gives_an_operation_its_source_without_an_annotation():
    assert live_signature(lambda spec, factor: spec).parameters["spec"].annotation == "DataloaderSpec"
