"""`prepare`, and the first run that prepares for itself: the same rows however the work is shared out."""

import gzip
import json
import os
import re

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest
import yaml
from chatting import save_tiny_model, tiny_tokenizer, turns, write_jsonl
from clusters import contents, contents_of_bucket, dask_cluster
from support import invoke, on_ranks, rows_of, whole
from writers import write_mds, write_tars

from loaderspec import DataError, DataWarning
from loaderspec._storage import Preparation, cache, fingerprint, inputs, preparing
from loaderspec._tasks import Workers
from loaderspec.config import load_config
from loaderspec.config.data import train_loader
from loaderspec.datasets import _filling, chat
from loaderspec.datasets._chat import Labeller, sources

BERT, T5 = "google-bert/bert-base-cased", "google-t5/t5-small"
CHATS = [{"messages": turns(f"question {at}", "ant " * (1 + at % 7) + str(at))} for at in range(120)]
TABLE = [
    {"text": f"A sentence of {at} words" + " more" * (at % 5), "other": f"Its twin {at}", "label": "zyx"[at // 40]}
    for at in range(120)
]


def share_out_all(monkeypatch):
    for module in _filling, sources:
        monkeypatch.setattr(module, "LEAST_PART_BYTES", 500)
    monkeypatch.setattr(_filling, "_LEAST_ROWS", 25)


def refuse_to_prepare(monkeypatch):
    def make(path, build, shared, make=cache._make):
        is_data = not path.name.startswith(("copy", "hash"))
        return make(path, (lambda _: pytest.fail(f"{path.name} was prepared")) if is_data else build, shared)

    monkeypatch.setattr(cache, "_make", make)


@pytest.fixture
def tokenizer(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    return str(tmp_path / "tokenizer")


def saved(folder, name, rows):
    path = folder / name
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=16)
    elif name.endswith(".csv"):
        pyarrow.csv.write_csv(pyarrow.Table.from_pylist(rows), path)
    elif name.endswith(".gz"):
        path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode(), compresslevel=0))
    elif name.endswith(".json"):
        path.write_text(json.dumps(rows, indent=1))
    elif name.endswith(".txt"):
        path.write_text("\n".join(row["text"] for row in rows))
    elif name.endswith(".mds"):
        write_mds(path, {key: "str" if isinstance(value, str) else "json" for key, value in rows[0].items()}, rows)
    else:
        write_jsonl(path, rows)
    return str(path)


def block(name, **options):
    return {"name": name, "dataset": options}


def chats(name, **options):
    return lambda folder, tok: block("chat", path=saved(folder, name, CHATS), tokenizer=tok, max_seq_len=64, **options)


def table(kind, name, **options):
    return lambda folder, _: block(kind, path=saved(folder, name, TABLE), **options)


def tars(folder, tokenizer):
    write_tars(folder / "tars", [{"__key__": f"{at:03}", "cls": at} for at in range(40)], 10)
    return block("webdataset", path=str(folder / "tars"))


ANSWERS = [{"prompt": f"q{at}", "chosen": "yes", "rejected": f"no {at}"} for at in range(120)]
SOURCES = {
    "packed chats": chats("a.jsonl", pack=True),
    **{f"chats in {name}": chats(name) for name in ("a.jsonl", "a.json", "a.jsonl.gz", "a.parquet", "a.mds")},
    "preferences": lambda folder, tok: block(
        "preference", path=saved(folder, "a.csv", ANSWERS), tokenizer=tok, max_seq_len=64
    ),
    "finetuning": lambda folder, tok: block(
        "finetuning", path=saved(folder, "a.jsonl", CHATS), tokenizer=tok, max_seq_len=64
    ),
    "classification": table("classification", "a.jsonl", tokenizer=BERT, text_cols="text", label_col="label"),
    "pairs": table("pairs", "a.parquet", tokenizer=BERT, text_cols=["text", "other"]),
    "bert": table("bert", "a.txt", tokenizer=BERT, max_seq_len=16, disable_nsp=True),
    "t5": table("t5", "a.txt", tokenizer=T5, max_seq_len=16),
    "text in MDS": lambda folder, tok: block(
        "tokens", path=saved(folder, "a.mds", TABLE), tokenizer=tok, max_seq_len=16
    ),
    "hugging face": lambda folder, _: block(
        "huggingface", dataset=saved(folder, "a.jsonl", TABLE), tokenizer=BERT, text_cols="text", columns=[]
    ),
    "table": table("tabular", "a.csv", transforms=[{"name": "categorify", "columns": "label"}], columns=["label"]),
    "tars": tars,
}


def write_config(folder, loader, **keys):
    config = {"train_loader": loader, "global_train_batch_size": 4, "prepared_folder": str(folder / "prepared"), **keys}
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    return folder / "run.yaml"


def prepare(file, *options):
    result = invoke("prepare", file, *options)
    assert result.exit_code == 0, result.output
    return result.output


def loaded(file, *overrides):
    spec = train_loader(load_config(str(file), overrides, with_model=False)).spec
    return rows_of(whole(spec)), [spec.dataset.locate(row) for row in range(len(spec.dataset))]


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.slow_except("packed chats", "chats in a.json", "table", "tars")
def test_a_machine_prepares_nothing_and_reads_what_it_would_have_made(
    tmp_path, tokenizer, new_cache, monkeypatch, name
):
    file = write_config(tmp_path, SOURCES[name](tmp_path, tokenizer))
    new_cache()
    expected = loaded(file, "prepared_folder=null")
    share_out_all(monkeypatch)
    new_cache()
    assert re.search("Entries made: [1-9].* Already there: 0", prepare(file, "-n", 3))
    new_cache()
    refuse_to_prepare(monkeypatch)
    assert loaded(file) == expected
    assert "Entries made: 0" in prepare(file)


def test_a_first_run_shares_the_work_out_and_a_second_does_only_what_is_missing(
    tmp_path, tokenizer, new_cache, monkeypatch
):
    def label(self, written, ids, label=Labeller.label):
        if "question 100" in "".join(written.pieces) and not (tmp_path / "mended").exists():
            os._exit(1)
        with (tmp_path / "log").open("a") as log:
            log.write(f"{os.getpid()}\n")
        return label(self, written, ids)

    share_out_all(monkeypatch)
    monkeypatch.setattr(Labeller, "label", label)
    blocks, path = new_cache(), saved(tmp_path, "a.jsonl", CHATS)
    with preparing(Preparation(workers=Workers(2))):
        with pytest.raises(DataError, match="was killed"):
            chat.spec(path, tokenizer=tokenizer, max_seq_len=64)
        assert len(set((tmp_path / "log").read_text().split()) - {str(os.getpid())}) > 1
        (tmp_path / "log").rename(tmp_path / "mended")
        assert len(chat.spec(path, tokenizer=tokenizer, max_seq_len=64).dataset) == 120
    assert 0 < len((tmp_path / "log").read_text().split()) < 30
    assert [path.name[:5] for path in blocks.parent.iterdir()] == ["text-"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_bad_row_in_a_later_task_names_its_own_line(tmp_path, tokenizer, monkeypatch, name):
    share_out_all(monkeypatch)
    path = saved(tmp_path, name, [*CHATS[:90], {"messages": 5}, *CHATS[:9], {"messages": 6}])
    with preparing(Preparation(workers=Workers(3))), pytest.raises(DataError, match=f"{name}, line 91: "):
        chat.spec(path, tokenizer=tokenizer, max_seq_len=64)


def mixture(folder, tokenizer):
    parts = [block("chat", path=saved(folder, name, rows), tokenizer=tokenizer, max_seq_len=64) for name, rows in
             [("a.jsonl", CHATS[:70]), ("b.jsonl.gz", CHATS[70:110])]]  # fmt: skip
    held_out = block("chat", path=saved(folder, "c.jsonl", CHATS[110:]), tokenizer=tokenizer, max_seq_len=64)
    return block("packed", spec=block("mixture", specs=parts, weights=[1, 1]), max_seq_len=128), held_out


@pytest.mark.slow
def test_a_job_array_in_any_order_gives_the_same_bytes(tmp_path, tokenizer, new_cache, monkeypatch):
    share_out_all(monkeypatch)
    training, held_out = mixture(tmp_path, tokenizer)
    file = write_config(tmp_path, training, eval_loader=held_out)
    new_cache()
    assert "Entries made: 4" in prepare(file)
    for order in "201", "012":
        for element in order:
            new_cache()
            said = prepare(file, f"prepared_folder={tmp_path}/{order}/", "--task", f"{element}/3")
            assert ("is ready" in said) == (element == order[-1])
        assert contents(tmp_path / order) == contents(tmp_path / "prepared")


@pytest.mark.slow
def test_so_does_a_dask_cluster_for_every_kind_of_data(tmp_path, tokenizer, bucket, new_cache, monkeypatch):
    share_out_all(monkeypatch)
    with dask_cluster(2, tmp_path / "their cache") as cluster:
        for number, source in enumerate(SOURCES.values()):
            (folder := tmp_path / str(number)).mkdir()
            file = write_config(folder, source(folder, tokenizer))
            new_cache()
            prepare(file)
            new_cache()
            prepare(file, f"prepared_folder={bucket.url}/{number}", "--cluster", cluster.scheduler_address)
            made, expected = contents_of_bucket(bucket, number), contents(folder / "prepared")
            assert made.keys() - expected.keys() <= {name for name in made if name.startswith("known")}
            assert all(made[name] == data for name, data in expected.items() if not name.startswith("known"))


def test_an_entry_goes_by_all_of_its_inputs_content(tmp_path, tokenizer, new_cache, monkeypatch):
    for module in fingerprint, inputs:
        monkeypatch.setattr(module, "HASHED_WHOLE_BYTES", 1000)
    monkeypatch.setattr(fingerprint, "_PROBE_BYTES", 1)
    file, path = write_config(tmp_path, chats("a.jsonl")(tmp_path, tokenizer)), tmp_path / "a.jsonl"
    prepare(file)
    before, status = loaded(file)[0], path.stat()
    with monkeypatch.context() as patch:
        refuse_to_prepare(patch)
        (tmp_path / "copy.jsonl").write_bytes(path.read_bytes())
        new_cache()
        assert loaded(file, f"train_loader.dataset.path={tmp_path}/copy.jsonl")[0] == before
        new_cache()
        patch.setattr(inputs, "checksum_of", lambda _: pytest.fail("the input was read"))
        assert loaded(file)[0] == before
    path.write_text(path.read_text().replace("question 77", "Question 77"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for overrides in [], ["train_loader.dataset.train_on=all"]:
        new_cache()
        found = loaded(file, *overrides)[0]
        new_cache()
        assert before != found == loaded(file, "prepared_folder=null", *overrides)[0]
    assert "Entries made: 0" in prepare(file)


def test_a_damaged_entry_is_made_again(tmp_path, tokenizer, new_cache):
    prepare(file := write_config(tmp_path, chats("a.jsonl")(tmp_path, tokenizer)))
    expected, before = loaded(file), contents(tmp_path / "prepared")
    name = max(before, key=lambda name: len(before[name]))
    (tmp_path / "prepared" / name).write_bytes(before[name][::-1])
    new_cache()
    with pytest.warns(DataWarning, match="damaged"):
        assert loaded(file) == expected
    assert contents(tmp_path / "prepared") == before
    (tmp_path / "prepared" / name).write_bytes(before[name][::-1])
    prepare(file)
    assert contents(tmp_path / "prepared") == before


def test_a_folder_that_cannot_be_written_stops_prepare_and_no_run(tmp_path, tokenizer, new_cache):
    file = write_config(
        tmp_path, chats("a.jsonl")(tmp_path, tokenizer), prepared_folder=str(tmp_path / "a.jsonl" / "x")
    )
    assert "a.jsonl/x" in invoke("prepare", file).stderr
    assert "Set prepared_folder" in invoke("prepare", file, "prepared_folder=null").stderr
    new_cache()
    with pytest.warns(DataWarning, match="cannot add it to prepared_folder"):
        assert len(loaded(file)[0]) == 120


@pytest.mark.slow
def test_two_machines_train_on_prepared_chats_to_the_hash_of_an_unprepared_run(
    tmp_path, bucket, new_cache, monkeypatch
):
    model = save_tiny_model(tmp_path / "model")
    training, held_out = mixture(tmp_path, model)
    keys = {"model": {"name": "hf_causal_lm", "pretrained_model_name_or_path": model}, "max_duration": "3ba"}
    keys |= {"bit_exact": True, "device_train_microbatch_size": 1, "optimizer": {"name": "adamw", "lr": 0.01}}
    file = write_config(tmp_path, training, eval_loader=held_out, prepared_folder=f"{bucket.url}/prepared", **keys)

    def train(*overrides):
        rank = os.environ["RANK"]
        os.environ.update(
            LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NODE_RANK=rank, LOADERSPEC_CACHE=f"{tmp_path}/{rank}{len(overrides)}"
        )
        result = invoke("train", file, *overrides)
        assert result.exit_code == 0, result.output
        return re.findall(r"weights hash: \w+", result.output)

    monkeypatch.chdir(tmp_path)
    [unprepared] = on_ranks(1, train, "prepared_folder=null")
    prepare(file)
    refuse_to_prepare(monkeypatch)
    assert on_ranks(2, train)[0] == unprepared != []
