"""A resume notices another of a user's datasets of the same length, and is not put off by what is harmless."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from support import spec_of
from torch.utils.data import ConcatDataset, Subset

from loaderspec import DataError, Loader
from loaderspec.datasets import mapped


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        settings = [getattr(self, name, "") for name in ("fold", "split", "span", "config", "epoch")]
        return index + sum(repr(settings).encode())


def write_files(folder, fold):
    folder.mkdir(exist_ok=True)
    for row in range(40):
        (folder / f"{row}.txt").write_text(f"row {row} of fold {fold}")
    return folder


def rows(fold):
    return np.random.default_rng(fold).random((40, 2))


HELD = {
    "tensor": lambda fold, _: {"x": torch.from_numpy(rows(fold))},
    "array": lambda fold, _: {"x": rows(fold)},
    "list": lambda fold, _: {"x": [(f"text {fold}", row) for row in range(40)]},
    "dict": lambda fold, _: {"columns": {"x": rows(fold).tolist()}},
    "frame": lambda fold, _: {"frame": pandas.DataFrame({"x": rows(fold)[:, 0], "name": "a"})},
    "file": lambda fold, place: {"path": write_files(place, fold) / "0.txt"},
    "folder": lambda fold, place: {"root": str(write_files(place, fold))},
    "names": lambda fold, place: {"root": write_files(place, fold), "names": [f"{row}.txt" for row in range(40)]},
    "number": lambda fold, _: {"fold": fold},
    "span": lambda fold, _: {"span": (0.5 * fold, 0.5 * fold + 0.5)},
    "config": lambda fold, _: {"config": {"fold": fold, "name": "Mine"}},
    "namespace": lambda fold, _: {"config": SimpleNamespace(fold=fold)},
    "word": lambda fold, _: {"split": ["train", "val"][fold]},
}
WRAPPERS = {
    "bare": spec_of,
    "torch": lambda dataset: spec_of(ConcatDataset([Subset(dataset, range(30))])),
    "mapped": lambda dataset: mapped.spec(spec_of(dataset), function=abs),
}


def resume(first, second, wrap=spec_of, **options):
    loader = Loader(wrap(first), 4)
    next(iter(loader))
    Loader(wrap(second), 4).load_state_dict(json.loads(json.dumps(loader.state_dict())), **options)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("kind", HELD)
def test_another_fold_is_refused_and_the_same_one_elsewhere_is_not(tmp_path, kind, wrap):
    first, copy, other = (Holder(**HELD[kind](fold, tmp_path / name)) for fold, name in zip((0, 0, 1), "abc"))
    resume(first, copy, wrap)
    with pytest.raises(DataError, match="dataset"):
        resume(first, other, wrap)


def test_caches_counters_logs_and_settings_that_shape_no_row_may_differ(tmp_path):
    log = tmp_path / "reads.log"
    log.write_text("one")
    first = Holder(x=rows(0), cache=[None] * 40, seen=np.zeros(40), reads=0, verbose=False, log=log)
    shutil.copy(__file__, log)
    resume(first, Holder(x=rows(0), cache=[1] * 40, seen=np.ones(40), reads=9, verbose=True, log=log, new=rows(1)))


def test_so_may_the_epoch_and_a_folders_stray_files(tmp_path):
    loader = Loader(spec_of(Holder(root=write_files(tmp_path, 0), epoch=0)), 4)
    (tmp_path / "0 README.md").write_text("Mine")
    Loader(spec_of(Holder(root=tmp_path, epoch=1)), 4).load_state_dict(loader.state_dict())


def test_a_fingerprint_of_its_own_has_the_last_word():
    class Known(Holder):
        def fingerprint(self):
            return "the same"

    resume(Known(x=rows(0)), Known(x=rows(1)))


def test_no_secret_is_stored():
    state = Loader(
        spec_of(Holder(token="hunter", password=123456, login="Xk2mPq9z", config={"pwd": "a"}, fold=1)), 4
    ).state_dict()
    assert state["own_data"]["settings"] == {"dataset.fold": 1}
