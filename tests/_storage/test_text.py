"""Text files, against the standard library's own writers."""

import bz2
import gzip

import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings, strategies

from loaderspec import DataError
from loaderspec._storage import File, find_files, read_lines, with_compression
from loaderspec.datasets import tabular

CODECS = {"gz": gzip.compress, "bz2": bz2.compress, "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True)}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lines=strategies.lists(strategies.text("aé\U0001f600\t\u2028\x85", min_size=1), min_size=1),
    ending=strategies.sampled_from(["\n", "\r\n"]),
    encoding=strategies.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    compress=strategies.sampled_from([bytes, *CODECS.values()]),
    piece=strategies.integers(1, 40),
)
def test_any_text_reads_back(tmp_path, monkeypatch, lines, ending, encoding, compress, piece):
    monkeypatch.setattr("loaderspec._storage.text._PIECE", piece)
    data = "".join(line + ending for line in lines).encode(encoding)
    # In two members, as parallel compressors write it.
    (tmp_path / "a.txt").write_bytes(compress(data[:5]) + compress(data[5:]))
    assert list(read_lines(File(tmp_path / "a.txt"))) == lines


@pytest.mark.parametrize(("text", "lines"), [("a\rb\r", ["a", "b"]), ("a\rb\nc\r\r\n", ["a\rb", "c\r"])])
def test_a_lone_cr_ends_a_line_only_where_nothing_else_does(tmp_path, text, lines):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert list(read_lines(File(tmp_path / "a.txt"))) == lines


@pytest.mark.parametrize(
    ("data", "encoding", "message"),
    [
        ("é\n".encode() * 700_000 + b"caf\xe9\n", "utf-8", "line 700001: this is not utf-8"),
        ("a\n\ufffd\né".encode()[:-1], "utf-8", "line 3: this is not utf-8"),
        ("a\nb\nc".encode("utf-16")[:-1], "utf-8", "line 3: this is not utf-16"),
        ("abc\n".encode("utf-16-le"), "utf-8", "UTF-16 with no byte-order mark"),
        ("abc\n".encode("utf-16-le"), "utf-16", "this is not utf-16"),
        (b"abc", "hex", "not an encoding"),
        *((compress(bytes(range(32, 127)) * 999)[:-9], "utf-8", "cannot be read") for compress in CODECS.values()),
    ],
    ids=range(9),
)
def test_unreadable_text_is_named(tmp_path, data, encoding, message):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(DataError, match=message):
        list(read_lines(File(tmp_path / "a.txt"), encoding))


@pytest.mark.parametrize("suffix", CODECS)
def test_a_folder_of_compressed_tables_is_read(tmp_path, suffix):
    (tmp_path / f"a.CSV.{suffix}").write_bytes(CODECS[suffix](b"x,y\n1,2\n"))
    assert tabular.spec(tmp_path).dataset[0][0] == {"x": 1, "y": 2}


def test_compressed_files_are_read_beside_plain_ones_but_not_as_copies(tmp_path):
    names = ["a.csv", "b.csv.bz2", "c.csv.gz"]
    for name in names:
        (tmp_path / name).touch()
    assert [file.name for file in find_files(tmp_path, with_compression(".csv"))] == names
    (tmp_path / "a.csv.bz2").touch()
    with pytest.raises(DataError, match="both a.csv and a.csv.bz2"):
        find_files(tmp_path, with_compression(".csv"))
