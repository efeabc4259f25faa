"""What `pack` reads, and which tokens it puts around a document."""

import gzip
import io
import json
import zipfile

import h5py
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
from chatting import tiny_tokenizer, write_jsonl
from support import invoke, no_warnings

TEXTS = [f"Text {index} é" + " w" * (index % 9) for index in range(3000)]


def packed(path, *options):
    result = invoke("pack", path, path.with_name("out.h5"), "--overwrite", *options)
    assert result.exit_code == 0, result.output
    with h5py.File(path.with_name("out.h5")) as file:
        return file["data"][:].tolist()


@pytest.fixture
def starting(tmp_path):
    tiny_tokenizer(starts=True).save_pretrained(tmp_path / "tokenizer")
    return "--tokenizer", tmp_path / "tokenizer"


def test_every_format_gives_the_tokenizers_own_ids_in_order(tmp_path, starting):
    rows = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=700)
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    with pyarrow.CompressedOutputStream(tmp_path / "a.jsonl.zst", "zstd") as stream:
        stream.write(write_jsonl(tmp_path / "a.jsonl", rows).read_bytes())
    expected = [token for ids in tiny_tokenizer(starts=True)(TEXTS)["input_ids"] for token in (*ids, 1)]
    pyarrow.csv.write_csv(pyarrow.Table.from_pylist(rows), tmp_path / "a.csv")
    for name in "a.csv", "a.parquet", "a.json", "a.jsonl.zst":
        assert packed(tmp_path / name, *starting, "--bos") == expected


def test_going_without_the_start_token_warns_unless_it_is_meant(tmp_path, starting):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    with pytest.warns(UserWarning, match="--bos"):
        silent = packed(path, *starting)
    with no_warnings():
        assert packed(path, *starting, "--no-bos") == silent == packed(path, *starting, "--bos")[1:]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-cased"])
def test_text_that_spells_a_special_token_stays_text(tmp_path, name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    end = tokenizer.eos_token or tokenizer.sep_token
    end_id, path = tokenizer.convert_tokens_to_ids(end), write_jsonl(tmp_path / "a.jsonl", [{"text": f"a {end} b"}])
    options = "--tokenizer", name, "--eos-id", end_id, "--no-bos"
    assert packed(path, *options).count(end_id) == 1
    assert packed(path, *options, "--parse-specials").count(end_id) == 2


def zipped():
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("a.txt", "plain words")
    return archive.getvalue()


@pytest.mark.parametrize(
    "content",
    [zipped(), gzip.compress(gzip.compress(b"twice")), bytes(range(128)) * 9, b"%PDF-1.4 words"],
    ids=["zip", "gzip", "controls", "pdf"],
)
def test_what_is_not_text_is_never_packed(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    result = invoke("pack", tmp_path / "a.txt", tmp_path / "out.h5")
    assert result.exit_code == 1
    assert "not text" in result.output
    assert not (tmp_path / "out.h5").exists()
