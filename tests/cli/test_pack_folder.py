"""`pack` as tasks: into a folder, however it is run, again and again, and past bad records."""

import gzip
import json
import os
import random
import re
import subprocess
import sys

import h5py
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml
from chatting import tiny_tokenizer, write_jsonl
from clusters import contents, contents_of_bucket, dask_cluster
from hypothesis import given, settings
from hypothesis import strategies as st
from relay import free_port
from support import ROOT, invoke, run_command, whole

from loaderspec import DataError
from loaderspec._corpus import documents, packing
from loaderspec.datasets import tokens


def texts(name, count):
    draw = random.Random(name)
    return [f"{name}{at} " + " ".join(draw.choices(["user", "é", "東京", "ant\n"], k=at % 23)) for at in range(count)]


def rows(name, count):
    return [{"id": at, "text": text} for at, text in enumerate(texts(name, count))]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(packing, "_LEAST_PART_BYTES", 1)


@pytest.fixture
def inputs(tmp_path):
    """A folder of several formats, and its documents in order."""
    (folder := tmp_path / "in" / "web").mkdir(parents=True)
    write_jsonl(folder / "a.jsonl", rows("a", 900))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows("b", 900)), folder / "b.parquet", row_group_size=100)
    (folder / "c.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows("c", 200))).encode()))
    (folder.parent / "x.txt").write_text(" ".join(texts("x", 600)))
    return folder.parent, [*texts("a", 900), *texts("b", 900), *texts("c", 200), " ".join(texts("x", 600))]


def pack(*arguments, fails=False):
    result = invoke("pack", *arguments)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def stored(folder):
    ids = []
    for shard in json.loads((folder / "manifest.json").read_text())["shards"]:
        with h5py.File(folder / shard["name"]) as file:
            ids += file["data"][:].tolist()
    return ids


def as_bytes(documents):
    return list("".join(f"{text}\0" for text in documents).encode())


def written_at(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.*") if path.is_file()}


def test_a_folder_and_a_file_hold_the_tokenizers_ids_and_read_alike(tmp_path, inputs):
    tiny_tokenizer(starts=True).save_pretrained(tmp_path / "tokenizer")
    for output in "out/", "out.h5":
        pack(inputs[0], "-o", f"{tmp_path}/{output}", "--tokenizer", tmp_path / "tokenizer", "-n", 2)
    expected = [token for ids in tiny_tokenizer(starts=True)(inputs[1])["input_ids"] for token in (*ids, 1)]
    assert stored(tmp_path / "out") == expected
    assert len(list((tmp_path / "out").glob("shard-*"))) > 20
    folder, file = (tokens.spec(tmp_path / name, max_seq_len=50, document_mask=True) for name in ("out", "out.h5"))
    assert whole(folder)["input_ids"].ravel().tolist() == expected[: (len(expected) - 1) // 50 * 50]
    assert whole(folder)["position_ids"].equal(whole(file)["position_ids"])
    assert folder.dataset.traits.meanings() == file.dataset.traits.meanings()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "out.h5", "tokenizer"]


@pytest.mark.parametrize("output", ["out/", "out.h5"])
def test_every_row_leads_to_its_records(tmp_path, inputs, output):
    pack(inputs[0], "-o", f"{tmp_path}/{output}")
    places = [("web/a.jsonl", "line", at + 1) for at in range(900)] + [
        ("web/b.parquet", "row", at) for at in range(900)
    ]
    places += [("web/c.jsonl.gz", "line", at + 1) for at in range(200)] + [("x.txt", "", 0)]
    of_token = np.repeat(range(len(places)), [len(text.encode()) + 1 for text in inputs[1]])
    dataset = tokens.spec(tmp_path / output, max_seq_len=400).dataset
    for row in range(len(dataset)):
        named = set()
        for said in dataset.locate(row).partition(", from ")[2].split("; "):
            name, unit, first, last = re.fullmatch(r"([^,]+)(?:, (line|row)s? (\d+)(?: to (\d+))?)?", said).groups()
            named |= {(name, unit or "", at) for at in range(int(first or 0), int(last or first or 0) + 1)}
        assert named == {places[at] for at in of_token[400 * row : 400 * row + 400]}


def test_inspect_shows_them(tmp_path, inputs):
    pack(inputs[0], "-o", tmp_path / "out")
    data = {"name": "tokens", "dataset": {"path": str(tmp_path / "out"), "max_seq_len": 8, "shuffle": False}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump({"train_loader": data, "global_train_batch_size": 2}))
    assert "from web/a.jsonl, lines 1 to 2" in invoke("inspect", tmp_path / "a.yaml", "--step", 0).output


@settings(max_examples=12)
@given(
    st.lists(st.text(st.sampled_from("ab é東\r\u2028\ufeff"), max_size=300) | st.none(), min_size=1, max_size=40),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.booleans(),
)
def test_any_lines_are_cut_into_parts_without_loss(tmp_path_factory, cells, ending, encoding, ends_last):
    folder, cells = tmp_path_factory.mktemp("cut"), [*cells, "last"]
    lines = [json.dumps({"text": cell}, ensure_ascii=False) for cell in cells]
    (folder / "a.jsonl").write_bytes((ending.join(lines) + ending * ends_last).encode(encoding))
    (folder / "b.txt").write_bytes(ending.join(["first", *filter(None, cells)]).encode(encoding))
    pack(folder / "a.jsonl", folder / "b.txt", "-o", folder / "out")
    plain = ending.join(["first", *filter(None, cells)]).replace("\r\n", "\n")
    assert stored(folder / "out") == as_bytes([*filter(None, cells), plain])


@pytest.mark.parametrize("kind", ["as Llama 2", "openai-community/gpt2", "google-t5/t5-small"])
@pytest.mark.slow_except("as Llama 2")
def test_a_long_document_has_the_ids_that_it_has_whole(tmp_path, monkeypatch, kind):
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    if kind == "as Llama 2":
        tokenizer, kind = tiny_tokenizer(), tmp_path / "tokenizer"
        tokenizer.backend_tokenizer.normalizer = normalizers.Prepend(" ")
        tokenizer.save_pretrained(kind)
    monkeypatch.setattr(documents, "STRETCH_CHARACTERS", 20)
    monkeypatch.setattr("loaderspec._storage.text._PIECE", 50)
    (tmp_path / "a.txt").write_text(text := "It's  a naïve_film, 3 . 14 was\tgood!\n\nso it goes " * 150)
    pack(tmp_path / "a.txt", "-o", tmp_path / "out", "--tokenizer", kind, "--no-bos")
    assert (
        stored(tmp_path / "out")[:-1] == AutoTokenizer.from_pretrained(kind)(text, add_special_tokens=False).input_ids
    )


def test_processes_and_a_job_array_in_any_order_give_the_same_bytes(tmp_path, inputs):
    pack(inputs[0], "-o", tmp_path / "one", "-n", 1)
    pack(inputs[0], "-o", tmp_path / "three", "-n", 3)
    for order in "201", "120":
        for element in order:
            if (tmp_path / order).exists():
                lacks = [at for at in range(6) if str(at % 3) in order[order.index(element) :]]
                with pytest.raises(DataError, match=f"unfinished.* tasks are missing: {str(lacks)[1:-1]}"):
                    tokens.spec(tmp_path / order, max_seq_len=8)
            pack(inputs[0], "-o", tmp_path / order, "--task", f"{element}/3")
        assert contents(tmp_path / order) == contents(tmp_path / "one") == contents(tmp_path / "three")
    assert stored(tmp_path / "one") == as_bytes(inputs[1])


def test_no_way_of_naming_an_unfinished_corpus_reads_it(tmp_path, inputs):
    pack(inputs[0], "-o", tmp_path / "none" / "out", "--task", "999/1000")
    pack(inputs[0], "-o", tmp_path / "some" / "out", "--task", "0/2")
    for path in "none/out", "some/out", "some", "some/out/*.h5", "some/out/shard-000000.tokens.h5":
        with pytest.raises(DataError, match="unfinished corpus"):
            tokens.spec(tmp_path / path, max_seq_len=8)


def test_a_rerun_does_only_what_is_missing(tmp_path, inputs):
    pack(inputs[0], "-o", out := tmp_path / "out")
    before, dates = contents(out), written_at(out)
    (out / "shard-000003.tokens.h5").unlink()
    with pytest.raises(DataError, match="lacks shard-000003"):
        tokens.spec(out, max_seq_len=8)
    os.truncate(out / "shard-000005.tokens.h5", 100)
    (out / "shard-000007.tokens.h5").write_bytes(before["shard-000007.tokens.h5"].replace(b"user", b"USER"))
    assert "tasks were already done" in pack(inputs[0], "-o", out)
    assert contents(out) == before
    assert {name[6:12] for name, date in written_at(out).items() if date != dates[name]} == {
        "000003",
        "000005",
        "000007",
    }
    dates = written_at(out)
    (inputs[0] / "web/a.jsonl").touch()
    pack(inputs[0], "-o", out)
    assert written_at(out) == dates


def test_a_finished_corpus_is_replaced_only_when_asked(tmp_path, inputs):
    pack(inputs[0], "-o", out := tmp_path / "out")
    before, path = contents(out, hidden=False), inputs[0] / "web/a.jsonl"
    status = path.stat()
    path.write_text(path.read_text().replace("a77 ", "A77 "))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "other options" in pack(inputs[0], "-o", out, "--eos-id", 3, fails=True)
    assert "other inputs" in pack(path, "-o", out, fails=True)
    assert "before a change to" in pack(inputs[0], "-o", out, fails=True)
    assert contents(out, hidden=False) == before
    pack(inputs[0], "-o", out, "--overwrite")
    assert stored(out) == as_bytes(text.replace("a77 ", "A77 ") for text in inputs[1])
    pack(inputs[0] / "web/c.jsonl.gz", "-o", out, "--overwrite")
    pack(inputs[0] / "web/c.jsonl.gz", "-o", tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


def test_an_output_that_would_mix_with_other_files_is_refused(tmp_path, inputs):
    assert "lies within the input" in pack(inputs[0], "-o", inputs[0] / "out", fails=True)
    assert "and no corpus" in pack(inputs[0] / "web", "-o", inputs[0], "--overwrite", fails=True)
    assert "Name a folder" in pack(inputs[0], "-o", tmp_path / "a.h5", "--task", "0/2", fails=True)
    assert "from 0 to N - 1" in pack(inputs[0], "-o", tmp_path / "out", "--task", "2/2", fails=True)


BAD_LINES = {
    1: b'ut off"}',
    300: b'{"text": "cut of',
    301: b'{"text": 7}',
    555: b'{"other": "key"}',
    556: b"[1]",
    700: b'{"text": "caf\xe9"}',
    900: b'{"text": "half \\ud83d"}',
}


def test_bad_records_are_named_by_their_line_and_skipped_only_when_asked(tmp_path):
    path, good = tmp_path / "a.jsonl", [json.dumps(row).encode() for row in rows("a", 900)]
    for line, bad in BAD_LINES.items():
        path.write_bytes(b"\n".join([*good[: line - 1], bad, *good[line:]]))
        assert re.search(
            rf"a.jsonl, line {line}\b.*--max-bad-records", pack(path, "-o", tmp_path / f"{line}", fails=True)
        )
    path.write_bytes(b"\n".join(BAD_LINES.get(line, sound) for line, sound in enumerate(good, 1)))
    assert "line 900" in pack(path, "-o", tmp_path / "out", "--max-bad-records", 6, fails=True)
    said = pack(path, "-o", tmp_path / "out", "--max-bad-records", 7)
    listed = "\n".join(json.loads((tmp_path / "out/manifest.json").read_text())["bad_records"])
    for text in said, listed:
        assert re.findall(r"a.jsonl, line (\d+)", text) == list(map(str, BAD_LINES))
    assert stored(tmp_path / "out") == as_bytes(
        text for at, text in enumerate(texts("a", 900), 1) if at not in BAD_LINES
    )


def test_so_are_ragged_rows_and_short_files_in_another_encoding(tmp_path, monkeypatch):
    monkeypatch.undo()
    (tmp_path / "a.csv").write_text("id,text\n1,one\n2,two,more\n3,three\n")
    (tmp_path / "b.txt").write_bytes(b"ok\ncaf\xe9")
    said = pack(tmp_path / "a.csv", tmp_path / "b.txt", "-o", tmp_path / "out", "--max-bad-records", 2)
    assert re.findall(r"Skipped \S+/(\S+, line \d)", said) == ["a.csv, line 3", "b.txt, line 2"]
    assert stored(tmp_path / "out") == as_bytes(["one", "three"])


def test_a_table_gives_every_row_as_written_and_its_card_is_no_document(tmp_path):
    (tmp_path / "in").mkdir()
    rows = ["id,text,k,n", "1,  one,a,1", '2,  two,"b, c",2', '3, "three",c,3', "4,d,d,4", "10,last,e,10"]
    (tmp_path / "in/a.csv").write_text("\n".join(rows))
    (tmp_path / "in/README.md").write_text("About")
    pack(tmp_path / "in/*", "-o", tmp_path / "v1.2")
    assert stored(tmp_path / "v1.2") == as_bytes(["  one", "  two", "three", "d", "last"])


def test_after_a_bad_line_is_mended_other_files_are_not_packed_again(tmp_path, inputs):
    path = inputs[0] / "web/c.jsonl.gz"
    sound = path.read_bytes()
    path.write_bytes(gzip.compress(gzip.decompress(sound) + b'\n{"text'))
    assert "c.jsonl.gz, line 201" in pack(inputs[0], "-o", out := tmp_path / "out", fails=True)
    dates = written_at(out)
    path.write_bytes(sound)
    pack(inputs[0], "-o", out)
    assert len(dates) > 10
    assert dates.items() <= written_at(out).items()
    assert stored(out) == as_bytes(inputs[1])


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_gives_the_same_bytes_from_a_bucket_into_a_bucket(tmp_path, inputs, bucket):
    options = "--tokenizer", "openai-community/gpt2"
    pack(inputs[0], "-o", tmp_path / "local", *options)
    with dask_cluster(2, tmp_path / "their cache", kills_one=tmp_path / "killed") as cluster:
        pack(bucket.upload(inputs[0]), "-o", f"{bucket.url}/out/", "--cluster", cluster.scheduler_address, *options)
    assert (tmp_path / "killed").exists()
    shown = {name: data for name, data in contents_of_bucket(bucket, "out").items() if not name.startswith(".")}
    assert shown == contents(tmp_path / "local", hidden=False)
    there, here = (tokens.spec(path, max_seq_len=64) for path in (f"{bucket.url}/out", tmp_path / "local"))
    assert whole(there)["input_ids"].equal(whole(here)["input_ids"])
    assert there.dataset.locate(40).partition(", from ")[2] == here.dataset.locate(40).partition(", from ")[2] != ""


@pytest.mark.slow
def test_so_does_a_job_array_there(tmp_path, inputs, bucket, new_cache):
    pack(inputs[0], "-o", tmp_path / "local")
    url = bucket.upload(inputs[0])
    for element in "102":
        new_cache()
        pack(url, "-o", f"{bucket.url}/out/", "--task", f"{element}/3")
    shown = {name: data for name, data in contents_of_bucket(bucket, "out").items() if not name.startswith(".")}
    assert shown == contents(tmp_path / "local", hidden=False)


def test_the_command_needs_no_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "a.txt").write_text("Hello world")
    done = run_command("pack", "a.txt", "-o", "out/", "--tokenizer", "openai-community/gpt2", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert stored(tmp_path / "out") == [15496, 995, 50256]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", range(3))
def test_the_docs_recipes_for_slurm_run(tmp_path, inputs, monkeypatch, recipe):
    script = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs/preparing.md").read_text(), re.S | re.M)[recipe]
    (tmp_path / "srun").write_text('#!/bin/sh\nexec "$@"')
    (tmp_path / "hostname").write_text("#!/bin/sh\necho 127.0.0.1")
    for name in "srun", "hostname":
        (tmp_path / name).chmod(0o755)
    inputs[0].rename(tmp_path / "crawl")
    variables = {"PATH": f"{tmp_path}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    variables |= {"SLURM_CPUS_ON_NODE": "2", "SLURM_ARRAY_TASK_COUNT": "2"}
    for element in "10" if "--array" in script else "0":
        environment = os.environ | variables | {"SLURM_ARRAY_TASK_ID": element}
        subprocess.run(
            ["bash", "-c", script.replace("8786", str(free_port()))], cwd=tmp_path, env=environment, check=True
        )
    monkeypatch.undo()
    pack(tmp_path / "crawl", "-o", tmp_path / "here", "--tokenizer", "openai-community/gpt2")
    assert contents(tmp_path / "corpus") == contents(tmp_path / "here")
