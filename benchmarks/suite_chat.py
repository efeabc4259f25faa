"""Chat data: conversations with log-normal lengths (median 300 tokens), packed into rows of 2048, batches of 16."""

import json
import time

from harness import contender, memory, passes, reset_peak, table, torch_loader, use_empty_cache

MODEL, WIDTH, BATCH, CONVERSATIONS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 16, 20_000
PACKED = "packed chats, 2048 × 16"


def chat_lengths(count):
    import numpy as np

    return np.random.default_rng(0).lognormal(5.7, 0.9, count).astype(np.int64).clip(8, WIDTH)


def write_conversations(path, count):
    """Of words from Python's reference: a question is a quarter of its answer, and a turn about 200 words."""
    from pydoc_data.topics import topics

    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    with open(path, "w") as file:
        for index, length in enumerate(chat_lengths(count).clip(40, WIDTH - 200).tolist()):
            said, messages = words[index * 7 % (len(words) - WIDTH) :][: int(0.9 * (length - 30))], []
            for start in range(0, len(said), 200):
                turn = said[start : start + 200]
                for role, part in ("user", turn[: len(turn) // 5]), ("assistant", turn[len(turn) // 5 :]):
                    messages.append({"role": role, "content": " ".join(part)})
            print(json.dumps({"messages": messages}), file=file)


def chats(folder, count=CONVERSATIONS, **options):
    from loaderspec.datasets import chat

    return chat.spec(folder / f"{count}.jsonl", tokenizer=MODEL, max_seq_len=WIDTH, **options)


def prepare(folder):
    """The peers start from the same ids and labels."""
    import os

    import datasets

    os.environ["LOADERSPEC_CACHE"] = str(folder / "cache")
    for count in 96, CONVERSATIONS // 10, CONVERSATIONS:
        write_conversations(folder / f"{count}.jsonl", count)
    rows = chats(folder).dataset
    columns = {name: [rows[at][name].numpy() for at in range(len(rows))] for name in ("input_ids", "labels")}
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "tokenised")


@contender(PACKED, "loaderspec")
def ours(folder):
    from loaderspec import Loader

    return passes(Loader(chats(folder, pack=True), BATCH), BATCH)


def packed_by_trl(folder):
    import datasets
    import trl

    return trl.pack_dataset(datasets.load_from_disk(folder / "tokenised"), WIDTH, "bfd")


@contender(PACKED, "TRL", "trl", [{"workers": n, "form": form} for n in (0, 2) for form in (None, "numpy")])
def trl_rows(folder, workers, form):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    collate = DataCollatorForLanguageModeling(pad_token_id=0, padding_free=True)
    return passes(torch_loader(packed_by_trl(folder).with_format(form), BATCH, workers, collate_fn=collate), BATCH)


def plan_row(name, lengths, rows, seconds):
    fill = f"{lengths.sum() / (rows * WIDTH):.2%}"
    return {"Planner": name, "Examples": f"{len(lengths):,}", "Seconds": round(seconds, 2), "Real tokens": fill}


@table("Chat: planning the rows", settings=[{"count": 100_000}, {"count": 1_000_000}], is_repeated=True)
def planning(folder, count):
    from loaderspec.specs._order import plan_packs

    lengths, began = chat_lengths(count), time.perf_counter()
    return plan_row("loaderspec", lengths, len(plan_packs(lengths, WIDTH, 0 * lengths)), time.perf_counter() - began)


@table("Chat: planning the rows", "trl", [{"count": 100_000}], is_repeated=True)
def trl_planning(folder, count):
    import datasets
    import numpy as np
    import pyarrow
    import trl

    lengths = chat_lengths(count)
    ids = pyarrow.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.zeros(lengths.sum(), np.int8))
    rows, began = datasets.Dataset(pyarrow.table({"input_ids": ids})), time.perf_counter()
    packed = trl.pack_dataset(rows, WIDTH, "bfd")
    return plan_row("TRL, which also moves the tokens", lengths, len(packed), time.perf_counter() - began)


@table(
    "Chat: preparing ten times the data",
    settings=[{"count": CONVERSATIONS // 10}, {"count": CONVERSATIONS}],
    is_repeated=True,
)
def preparing(folder, count):
    use_empty_cache(folder)
    chats(folder, 96, pack=True)
    before, began = reset_peak(), time.perf_counter()
    chats(folder, count, pack=True)
    return {
        "Conversations": f"{count:,}",
        "Seconds": round(time.perf_counter() - began, 1),
        "Peak memory added, MiB": round(memory("VmHWM") - before),
    }


@table(
    "Chat: training on 96 conversations, with 2 layers of Llama, 512 wide, and 2,048 ids",
    settings=[{"rows": "padded"}, {"rows": "bucketed"}, {"rows": "packed"}],
    is_repeated=True,
)
def training(folder, rows):
    import torch

    from loaderspec import Loader
    from loaderspec.models.huggingface import hf_causal_lm

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 2, "vocab_size": 2048, "head_dim": 64}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 8}
    model = hf_causal_lm("llama", pretrained=False, config_overrides=sizes | heads)
    optimizer, taught, cells = torch.optim.AdamW(model.parameters()), 0, 0
    spec = chats(folder, 96, pack=rows == "packed", bucket=rows == "bucketed", drop_last=False)
    began = time.perf_counter()
    for batch in Loader(spec, 2 if rows == "packed" else 8):
        batch = {name: ids if name == "position_ids" else ids.fmod(2048) for name, ids in batch.items()}
        model.loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        taught, cells = taught + int((batch["labels"] != -100).sum()), cells + batch["labels"].numel()
    rate = round(taught / (time.perf_counter() - began))
    return {"Rows": rows, "Positions computed": f"{cells:,}", "Loss tokens a second": rate}
