"""Preparing text: JSON Lines of the installed packages' own source and docs, in records of 4,000 characters."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import suite_chat
from harness import table

TOKENIZERS = {"GPT-2": "openai-community/gpt2", "SmolLM2": suite_chat.MODEL}
# In MB. The peers get the least, and so are timed from after their imports.
FOR_PEERS, SMALL, LARGE = 20, 200, 2000
CONVERSATIONS = 40_000
RATES = "Packing JSON Lines, on one core"


def records():
    files = sorted(
        path for path in Path(sysconfig.get_path("purelib")).rglob("*") if path.suffix in (".py", ".md", ".h")
    )
    while True:
        for path in filter(Path.is_file, files):
            text = path.read_text(errors="ignore")
            yield from (text[start : start + 4000] for start in range(0, len(text), 4000))


def prepare(folder):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    for megabytes, every in (FOR_PEERS, LARGE // FOR_PEERS // 4), (SMALL, 2), (LARGE, 1):
        with open(folder / f"{megabytes} MB.jsonl", "w") as file:
            for number, text in enumerate(records()):
                if number % every == 0:
                    print(json.dumps({"id": str(number), "text": text}), file=file)
                    if file.tell() > megabytes * 10**6:
                        break
    for name, model in TOKENIZERS.items():
        AutoTokenizer.from_pretrained(model).backend_tokenizer.save(str(folder / f"{name}.json"))
    # It splits digits, which transformers leaves out when it loads this tokenizer by name.
    shutil.copy(hf_hub_download(suite_chat.MODEL, "tokenizer.json"), folder / "SmolLM2's tokenizer.json.json")
    for count in 96, CONVERSATIONS:
        suite_chat.write_conversations(folder / f"{count}.jsonl", count)


def on_cores(count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def packed(folder, name, megabytes, cores):
    """Returns the command's tokens, its seconds, its CPU seconds with its workers', and its largest process's MiB."""
    on_cores(cores)
    tokenizer = [TOKENIZERS[name]] if name in TOKENIZERS else [f"{name}.json", "--eos-id", "0"]
    with tempfile.TemporaryDirectory(dir=folder) as output, tempfile.TemporaryFile("w+") as said:
        command = ["pack", f"{megabytes} MB.jsonl", "-o", output, "--no-parse-specials", "--tokenizer", *tokenizer]
        began, process = (
            time.perf_counter(),
            subprocess.Popen([sys.executable, "-m", "loaderspec", *command], stdout=said),
        )
        usage, seconds = os.wait4(process.pid, 0)[2], time.perf_counter() - began
        said.seek(0)
        return (
            int(re.search(r"(\d+) tokens", said.read())[1]),
            seconds,
            usage.ru_utime + usage.ru_stime,
            usage.ru_maxrss >> 10,
        )


def rate_row(name, way, tokens, cpu_seconds):
    return {"Tokenizer": name, "Way": way, "Million tokens a CPU second": round(tokens / cpu_seconds / 1e6, 2)}


WITH_THE_FILE = [{"name": name} for name in (*TOKENIZERS, "SmolLM2's tokenizer.json")]
BY_NAME = [{"name": name} for name in TOKENIZERS]


@table(RATES, settings=WITH_THE_FILE, is_repeated=True)
def ours(folder, name):
    tokens, _, cpu_seconds, _ = packed(folder, name, SMALL, 1)
    return rate_row(name, f"`loaderspec pack` on {SMALL} MB, from start to exit", tokens, cpu_seconds)


@table(RATES, settings=WITH_THE_FILE, is_repeated=True)
def reference(folder, name):
    from tokenizers import Tokenizer

    on_cores(1)
    texts = [json.loads(line)["text"] for line in (folder / f"{FOR_PEERS} MB.jsonl").read_text().splitlines()]
    tokenizer, began = Tokenizer.from_file(str(folder / f"{name}.json")), time.process_time()
    tokens = sum(
        len(row) for at in range(0, len(texts), 256) for row in tokenizer.encode_batch_fast(texts[at : at + 256])
    )
    return rate_row(name, "`tokenizers` alone, on texts in memory", tokens, time.process_time() - began)


@table(RATES, "datatrove", BY_NAME, is_repeated=True)
def datatrove(folder, name):
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    on_cores(1)
    with tempfile.TemporaryDirectory(dir=folder) as output:
        options = {"eos_token": "<|endoftext|>", "shuffle_documents": False, "batch_size": 256}
        steps = [
            JsonlReader(str(folder), glob_pattern=f"{FOR_PEERS} MB.jsonl"),
            DocumentTokenizer(output, f"{name}.json", **options),
        ]
        began = time.process_time()
        LocalPipelineExecutor(steps, logging_dir=f"{output}/logs").run()
        tokens = sum(path.stat().st_size for path in Path(output).glob("*.ds")) // 2
        return rate_row(name, "datatrove", tokens, time.process_time() - began)


@table(RATES, settings=BY_NAME, is_repeated=True)
def datasets_map(folder, name):
    import datasets
    import pyarrow.compute
    from tokenizers import Tokenizer

    on_cores(1)
    tokenizer = Tokenizer.from_file(str(folder / f"{name}.json"))

    def encoded(batch):
        return {"ids": [row.ids for row in tokenizer.encode_batch_fast(batch["text"])]}

    with tempfile.TemporaryDirectory(dir=folder) as cache:
        began = time.process_time()
        rows = datasets.Dataset.from_json(f"{FOR_PEERS} MB.jsonl", cache_dir=cache)
        rows = rows.map(encoded, batched=True, remove_columns=rows.column_names, new_fingerprint="tokenised")
        cpu_seconds = time.process_time() - began
        return rate_row(
            name,
            "`datasets.map`",
            pyarrow.compute.sum(pyarrow.compute.list_value_length(rows.data["ids"])).as_py(),
            cpu_seconds,
        )


@table(
    "Packing with GPT-2: ten times the text, and twice the cores",
    settings=[{"megabytes": megabytes, "cores": cores} for megabytes in (SMALL, LARGE) for cores in (1, 2)],
    is_repeated=True,
)
def growth(folder, megabytes, cores):
    tokens, seconds, cpu_seconds, peak = packed(folder, "GPT-2", megabytes, cores)
    rate = round(tokens / cpu_seconds / 1e6, 1)
    return {
        "MB": megabytes,
        "Cores": cores,
        "Seconds": round(seconds, 1),
        "Million tokens a CPU second": rate,
        "Largest process, MiB": peak,
    }


@table(f"Preparing {CONVERSATIONS:,} chats at a first run", settings=[{"cores": 1}, {"cores": 2}], is_repeated=True)
def chats(folder, cores):
    on_cores(cores)
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        os.environ["LOADERSPEC_CACHE"] = cache
        suite_chat.chats(folder, 96)
        began = time.perf_counter()
        suite_chat.chats(folder, CONVERSATIONS)
        seconds = time.perf_counter() - began
    return {
        "Cores": cores,
        "Seconds": round(seconds, 1),
        "MB a second": round((folder / f"{CONVERSATIONS}.jsonl").stat().st_size / seconds / 1e6, 1),
    }
