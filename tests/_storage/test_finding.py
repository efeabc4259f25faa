"""Which files a path gives, whatever lies around them."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cases import write_lines
from support import no_warnings, whole, write_h5

from loaderspec.datasets import hdf5, huggingface, tabular, tokens, translation

READERS = {
    ".bin": (np.arange(9, dtype="u2").tofile, lambda path: tokens.spec(path, max_seq_len=2)),
    ".h5": (lambda path: write_h5(path, x=[1]), lambda path: hdf5.spec(path, keys="x")),
    ".parquet": (lambda path: pq.write_table(pa.table({"x": [1]}), path), tabular.spec),
    ".csv": (lambda path: write_lines(path, ["x,y", "1,2"]), tabular.spec),
    ".tsv": (lambda path: write_lines(path, ["src\ttgt", "a\tb"]), translation.spec),
    ".jsonl": (lambda path: write_lines(path, ['{"x": 1}']), huggingface.spec),
}


def write(folder, suffix, *names):
    paths = [folder / f"{name}{suffix}" for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        READERS[suffix][0](path)
    return paths


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("names", [("wmt_train", "wmt_val"), ("part0", "devSet"), ("train/0", "valid/0")])
def test_held_out_files_beside_others_warn_unless_they_are_listed(tmp_path, suffix, names):
    paths, make = write(tmp_path, suffix, *names), READERS[suffix][1]
    with pytest.warns(UserWarning, match=f"several splits: {names[1]}"):
        make(str(tmp_path / f"**/*{suffix}"))
    with no_warnings():
        make(list(map(str, paths)))


@pytest.mark.parametrize("names", [("val_0", "val_1"), ("latest", "interval"), ("test_a", "test_b")])
def test_files_of_one_split_do_not_warn(tmp_path, names):
    write(tmp_path, ".bin", *names)
    with no_warnings():
        READERS[".bin"][1](tmp_path)


@pytest.mark.parametrize("suffix", [".bin", ".h5", ".tsv"])
def test_data_that_a_folder_does_not_give_is_named(tmp_path, suffix):
    write(tmp_path, suffix, "a", "more/b")
    write_lines(tmp_path / "README.txt", ["notes"])
    with pytest.warns(UserWarning, match=f"passed over more/b{suffix}. To"):
        READERS[suffix][1](tmp_path)


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("above", ["seed=17", "run[1]", "_work", ".hidden", "test", "a*"])
def test_nothing_above_the_path_matters(tmp_path, monkeypatch, suffix, above):
    write(tmp_path / "plain/data", suffix, "0", "1")
    shutil.copytree(tmp_path / "plain", tmp_path / above)
    make = READERS[suffix][1]
    expected = repr(whole(make(str(tmp_path / "plain/data"))))
    monkeypatch.chdir(tmp_path / above)
    with no_warnings():
        for path in (
            "data",
            f"data/*{suffix}",
            [f"data/0{suffix}", f"data/1{suffix}"],
            f"{tmp_path / above}/data/*{suffix}",
        ):
            assert repr(whole(make(path))) == expected


def test_a_partition_above_the_path_is_read_only_by_name(tmp_path):
    write(tmp_path, ".parquet", "year=2020/day=1/0", "year=2020/day=2/0")
    pattern = str(tmp_path / "year=2020/*/*.parquet")
    assert list(whole(tabular.spec(pattern))[0]) == ["x", "day"]
    assert whole(tabular.spec(pattern, labels="year"))[1].tolist() == [2020, 2020]


def test_a_schema_above_the_path_must_fit_and_is_named(tmp_path):
    write(tmp_path, ".parquet", "test/0")
    (tmp_path / ".merlin").mkdir()

    def describe(feature):
        listed = [{"name": feature}, {"name": "y", "annotation": {"tag": ["target"]}}]
        (tmp_path / ".merlin/schema.json").write_text(json.dumps({"feature": listed}))

    describe("another table's")
    with no_warnings():
        assert list(whole(tabular.spec(tmp_path / "test"))[0]) == ["x"]
    describe("x")
    with (
        pytest.warns(UserWarning, match="above the given path"),
        pytest.warns(UserWarning, match="lacks the schema's labels"),
    ):
        assert whole(tabular.spec(tmp_path / "test"))[1] is None


def test_token_files_can_be_sorted_by_parts_as_pathlib_does(tmp_path):
    paths = [tmp_path / name / "0.bin" for name in ("web", "web-extra")]
    for token, path in enumerate(paths):
        path.parent.mkdir()
        np.full(3, token, "u2").tofile(path)

    def first_token(**options):
        return int(whole(tokens.spec(paths, max_seq_len=2, **options))["input_ids"][0, 0])

    assert paths[first_token(sort_files="parts")] == min(paths) != paths[first_token()]
