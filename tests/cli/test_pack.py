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
from support import invoke, no_warnings, whole

from loaderspec.datasets import tokens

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


def test_a_document_starts_as_the_tokenizer_starts_a_text(tmp_path, starting):
    path, [a] = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}] * 2), tiny_tokenizer()("a")["input_ids"]
    tiny_tokenizer().save_pretrained(tmp_path / "plain")
    plain = "--tokenizer", tmp_path / "plain"
    with no_warnings():
        assert packed(path, *starting) == packed(path, *plain, "--bos") == [0, a, 1] * 2
        assert packed(path, *starting, "--no-bos") == packed(path, *plain) == [a, 1] * 2
    assert packed(path, "--tokenizer", "google-bert/bert-base-cased") == [101, 170, 102] * 2


def test_a_start_token_that_is_the_end_token_stays_with_its_document(tmp_path, starting):
    packed(write_jsonl(tmp_path / "a.jsonl", [{"text": "ab"}] * 3), *starting, "--eos-id", 0)
    batch = whole(tokens.spec(tmp_path / "out.h5", max_seq_len=8, document_mask=True))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 0, 1, 2, 3]]


def test_separator_and_quoting_overrule_what_is_found(tmp_path):
    (path := tmp_path / "a.csv").write_text('id|text\n1|"a, b"\n2|c\n')
    assert bytes(packed(path, "--separator", "|")) == b"a, b\0c\0"
    assert bytes(packed(path, "--separator", "|", "--no-quoting")) == b'"a, b"\0c\0'
    refused = invoke("pack", write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), tmp_path / "b.h5", "--separator", "|")
    assert "separator does nothing" in refused.output


def test_a_null_is_no_document_but_a_file_of_nulls_is_refused(tmp_path):
    with no_warnings():
        assert bytes(packed(write_jsonl(tmp_path / "a.jsonl", [{"text": None}, {"text": "a"}]))) == b"a\0"
    write_jsonl(tmp_path / "b.jsonl", [{"text": None, "content": "b"}])
    assert "b.jsonl: 'text' is null in all 1 rows" in invoke("pack", tmp_path / "*.jsonl", tmp_path / "b.h5").output


def test_text_that_is_full_of_special_tokens_must_say_what_they_are(tmp_path, starting):
    (path := tmp_path / "a.txt").write_text("a story</s>" * 20)
    assert "--parse-specials; if as text" in invoke("pack", path, tmp_path / "out.h5", *starting).output
    with no_warnings():
        assert packed(path, *starting, "--parse-specials").count(1) == 21
        assert packed(path, *starting, "--no-parse-specials").count(1) == 1


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-cased"])
@pytest.mark.slow_except("*gpt2")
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


def test_a_tables_text_is_found_in_any_letter_case(tmp_path):
    (tmp_path / "a.csv").write_text("ID,TEXT\n1,ab\n2,c\n")
    assert "5 tokens, 2 documents" in invoke("pack", tmp_path / "a.csv", tmp_path / "a.h5").output
