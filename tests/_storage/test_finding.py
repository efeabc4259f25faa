"""Which files a path gives, whatever lies around them."""

import bz2
import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cases import write_lines
from support import no_warnings, whole, write_h5

from loaderspec import DataError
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
def test_held_out_files_beside_others_are_refused_unless_they_are_listed(tmp_path, suffix, names):
    paths, make = write(tmp_path, suffix, *names), READERS[suffix][1]
    with pytest.raises(DataError, match=f"several splits: {names[1]}"):
        make(str(tmp_path / f"**/*{suffix}"))
    if suffix != ".jsonl":  # Hugging Face's datasets take a folder's training split.
        with pytest.raises(DataError, match=f"several splits: {names[1]}"):
            make(tmp_path)
    with no_warnings():
        make(list(map(str, paths)))


@pytest.mark.parametrize(
    "names", [("val_0", "val_1"), ("latest", "interval"), ("test_a", "test_b"), ("emma", "a_test_of_nerve")]
)
def test_files_of_one_split_are_read(tmp_path, names):
    write(tmp_path, ".bin", *names)
    with no_warnings():
        READERS[".bin"][1](tmp_path)


def rows_at(path, suffix):
    with no_warnings():
        return len(READERS[suffix][1](path).dataset)


@pytest.mark.parametrize("suffix", READERS)
def test_a_folder_gives_its_subfolders_each_once(tmp_path, suffix):
    paths = write(tmp_path / "data", suffix, "a", "more/b", "more/still/c") + write(tmp_path / "far", suffix, "d")
    write(tmp_path / "data", suffix, "_temporary/e", ".trash/f")
    for name, target in ("linked", "far"), ("newest", "data/more"), ("more/up", "data"):
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    assert rows_at(tmp_path / "data", suffix) == rows_at(list(map(str, paths)), suffix)


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("pattern", ["", "/*"])
def test_markers_and_notes_are_no_data(tmp_path, suffix, pattern):
    paths = write(tmp_path, suffix, "0", "1")
    markers = "_SUCCESS", "_common_metadata", "README.txt", "LICENSE", f"0{suffix}.crc", "MD5SUMS", "dataset_info.json"
    for name in markers:
        write_lines(tmp_path / name, ["not data"])
    write(tmp_path, suffix, "_temporary/2")
    assert rows_at(f"{tmp_path}{pattern}", suffix) == rows_at(list(map(str, paths)), suffix)


def test_a_glob_gives_files_that_begin_with_an_underscore(tmp_path):
    write(tmp_path, ".csv", "a", "_b")
    assert rows_at(f"{tmp_path}/*.csv", ".csv") == 2


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_a_folder_gives_every_compression(tmp_path, suffix):
    text = write(tmp_path, suffix, "0")[0].read_bytes()
    packed = {"gz": gzip.compress(text), "bz2": bz2.compress(text), "zst": pa.compress(text, "zstd", asbytes=True)}
    for number, (codec, data) in enumerate(packed.items(), 1):
        (tmp_path / f"{number}{suffix}.{codec}").write_bytes(data)
    assert rows_at(tmp_path, suffix) == 4


@pytest.mark.parametrize(
    ("suffix", "other", "cause"),
    [
        (".csv", "b.csv.zip", "b.csv.zip beside a.csv"),
        (".bin", "b.bin.gz", "b.bin.gz beside a.bin"),
        (".parquet", "more/b.csv", "more/b.csv beside a.parquet"),
        (".bin", "b.h5", "a.bin beside b.h5"),
        (".tsv", "a.tsv.gz", "both a.tsv and a.tsv.gz"),
        (".jsonl", "a.jsonl.zst", "both a.jsonl and a.jsonl.zst"),
    ],
)
def test_data_that_would_be_lost_or_doubled_is_refused(tmp_path, suffix, other, cause):
    write(tmp_path, suffix, "a")
    (tmp_path / other).parent.mkdir(exist_ok=True)
    (tmp_path / other).write_bytes(b"data")
    with pytest.raises(DataError, match=cause):
        READERS[suffix][1](tmp_path)
    assert rows_at(f"{tmp_path}/*{suffix}", suffix)


def test_an_archive_that_was_unpacked_beside_itself_is_not_missed(tmp_path):
    write(tmp_path, ".csv", "a")
    (tmp_path / "a.csv.zip").write_bytes(b"data")
    assert rows_at(tmp_path, ".csv") == 1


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
