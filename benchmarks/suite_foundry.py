"""LLM Foundry itself, given the same loader and model blocks: whether the results agree, and the loaders' rates."""

import json

from harness import contender, passes, table, workers

TOKENIZER, BATCH, WIDTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 2048
TEXT, TUNING = "Foundry's text loader, 2048 × 16", "Foundry's finetuning loader, chats × 16"
AGREEMENT = "LLM Foundry: the same results from the same YAML"
MPT = {"d_model": 64, "n_heads": 4, "n_layers": 3, "max_seq_len": 32, "vocab_size": 49152, "expansion_ratio": 3}
MPT |= {"attn_config": {"attn_impl": "torch"}, "loss_fn": "torch_crossentropy"}


def files(name, **options):
    source = {"hf_name": "json", "hf_kwargs": {"data_files": f"{name}.jsonl"}, "split": "train"}
    return "finetuning", {**source, "decoder_only_format": True, "max_seq_len": 256, **options}


# Each is a loader's name and its dataset, and may name another tokenizer.
COMPARED = {
    "text: MDS tokens": ("text", {"local": "tokens", "max_seq_len": 512}),
    "text: MDS text": ("text", {"local": "text", "max_seq_len": 128}),
    "finetuning: chats": files("chats"),
    "finetuning: chats, all responses and long prompts": files(
        "chats", target_responses="all", target_prompts="length>=40"
    ),
    "finetuning: chats, no template": (*files("chats"), "openai-community/gpt2"),
    "finetuning: prompts and responses": files("pairs"),
    "finetuning: the same, from MDS": (
        "finetuning",
        {"remote": "pairs", "local": "copy", "decoder_only_format": True, "max_seq_len": 256},
    ),
    "finetuning: Dolly's preprocessing": files("dolly", preprocessing_fn="HuggingFaceH4/databricks_dolly_15k"),
    "finetuning: encoder-decoder": (*files("pairs", decoder_only_format=False, max_seq_len=64), "google-t5/t5-small"),
}
RACED = {TEXT: ("text", {"local": "tokens", "max_seq_len": WIDTH}), TUNING: files("many", max_seq_len=WIDTH)}


def prepare(folder):
    import numpy as np
    from streaming import MDSWriter
    from suite_chat import write_conversations

    def write_mds(name, columns, rows):
        with MDSWriter(out=str(folder / name), columns=columns) as writer:
            for row in rows:
                writer.write(row)

    write_conversations(folder / "chats.jsonl", 256)
    write_conversations(folder / "many.jsonl", 5000)
    chats = [json.loads(line)["messages"] for line in (folder / "chats.jsonl").read_text().splitlines()]
    pairs = [{"prompt": chat[0]["content"], "response": chat[1]["content"]} for chat in chats]
    dolly = [
        {"instruction": pair["prompt"], "input": "é" * (at % 2), "output": pair["response"]}
        for at, pair in enumerate(pairs)
    ]
    for name, rows in ("pairs", pairs), ("dolly", dolly):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_mds("pairs", {"prompt": "str", "response": "str"}, pairs)
    write_mds("text", {"text": "str"}, ({"text": pair["response"]} for pair in pairs))
    ids = np.random.default_rng(0).integers(0, 49152, (16384, WIDTH), dtype=np.int32)
    write_mds("tokens", {"tokens": "ndarray:int32"}, ({"tokens": row} for row in ids))


def block(name, dataset, shuffle, workers=0):
    options = {"drop_last": False, "num_workers": workers, "pin_memory": False}
    options |= {"persistent_workers": workers > 0, "prefetch_factor": 2 if workers else None}
    return {"name": name, "dataset": {**dataset, "shuffle": shuffle}, **options}


def our_config(folder, loader, tokenizer=TOKENIZER):
    from loaderspec.config import load_config

    config = {"tokenizer": {"name": tokenizer}, "train_loader": loader, "global_train_batch_size": BATCH}
    kind = "hf_causal_lm" if loader["dataset"].get("decoder_only_format", True) else "hf_t5"
    model = {"name": kind, "pretrained_model_name_or_path": tokenizer}
    (folder / "run.yaml").write_text(json.dumps({**config, "model": model}))
    return load_config(str(folder / "run.yaml"), with_model=False)


def our_loader(folder, name, dataset, tokenizer=TOKENIZER, *, shuffle):
    from loaderspec.config.data import train_loader

    return train_loader(our_config(folder, block(name, dataset, shuffle), tokenizer))


def their_loader(name, dataset, tokenizer=TOKENIZER, *, shuffle, workers=0):
    from llmfoundry.data.dataloader import build_dataloader
    from llmfoundry.utils.builders import build_tokenizer

    return build_dataloader(block(name, dataset, shuffle, workers), build_tokenizer(tokenizer, {}), BATCH).dataloader


def rows_of(loader, is_decoder):
    """The ids and labels of the first 256 rows. Foundry pads all to `max_seq_len`, so padding is left out."""
    rows = []
    for batch in loader:
        is_real = batch.get("attention_mask", batch["input_ids"] >= 0) != 0
        for ids, labels, real in zip(batch["input_ids"], batch["labels"], is_real):
            rows.append([ids[real].tolist(), labels[real if is_decoder else labels != -100].tolist()])
        if len(rows) >= 256:
            break
    return rows[:256]


def compared_rows(make_loader):
    return {
        label: rows_of(make_loader(*case, shuffle=False), case[1].get("decoder_only_format", True))
        for label, case in COMPARED.items()
    }


def lion_steps(kind):
    import torch

    torch.manual_seed(0)
    weights = torch.nn.Parameter(torch.randn(1000))
    optimizer = kind([weights], lr=1e-2, weight_decay=1e-3)
    for step in range(10):
        weights.grad, optimizer.param_groups[0]["lr"] = torch.randn(1000), 1e-2 / (1 + step)
        optimizer.step()
    return weights.detach()


@table(AGREEMENT, "foundry")
def record_foundrys(folder):
    from importlib.metadata import version

    import torch
    from llmfoundry.models.mpt import ComposerMPTCausalLM
    from llmfoundry.optim import DecoupledLionW

    torch.manual_seed(0)
    model, ids = ComposerMPTCausalLM(tokenizer=None, **MPT).eval(), torch.randint(MPT["vocab_size"], (4, 32))
    spreads = sorted(item.std().item() for item in model.parameters())
    with torch.no_grad():
        # Biases and norms start at 0 and 1, where a mix-up would not show.
        for item in model.parameters():
            item += 0.02 * torch.randn_like(item)
        logits = model({"input_ids": ids}).logits
    record = {"weights": model.state_dict(), "ids": ids, "logits": logits, "spreads": spreads}
    torch.save(
        {**record, "rows": compared_rows(their_loader), "lion": lion_steps(DecoupledLionW)}, folder / "theirs.pt"
    )
    return {"Compared": "The version of Foundry", "Result": version("llm-foundry")}


@table(AGREEMENT, settings=[{"label": label} for label in COMPARED])
def same_rows(folder, label):
    import torch

    theirs, case = torch.load(folder / "theirs.pt")["rows"][label], COMPARED[label]
    ours = rows_of(our_loader(folder, *case, shuffle=False), case[1].get("decoder_only_format", True))
    same = sum(map(list.__eq__, ours, theirs))
    return {"Compared": label, "Result": f"{same} of {max(len(ours), len(theirs))} rows have the same ids and labels"}


@table(AGREEMENT, settings=[{"what": what} for what in ("logits", "spreads", "lion")])
def same_numbers(folder, what):
    import torch

    from loaderspec.config.dialects.foundry.lion import DecoupledLionW
    from loaderspec.models.mpt import mpt_causal_lm

    theirs = torch.load(folder / "theirs.pt")
    model = mpt_causal_lm(**{key: value for key, value in MPT.items() if isinstance(value, int)}).eval()
    spreads = torch.tensor(sorted(item.std().item() for item in model.parameters()))
    model.load_state_dict(theirs["weights"])
    label, ours = {
        "logits": ("MPT's logits from the same weights", model({"input_ids": theirs["ids"]}).logits),
        "spreads": ("The standard deviation of each of MPT's first weights", spreads),
        "lion": ("Weights after 10 steps of Lion", lion_steps(DecoupledLionW)),
    }[what]
    return {
        "Compared": label,
        "Result": f"They differ by at most {(ours - torch.as_tensor(theirs[what])).abs().max():.1e}",
    }


def rows_in(batch):
    return len(batch["input_ids"])


@contender(TEXT, "loaderspec")
def our_text(folder):
    return passes(our_loader(folder, *RACED[TEXT], shuffle=True), rows_in)


@contender(TEXT, "LLM Foundry", "foundry", workers(0, 2))
def their_text(folder, workers):
    return passes(their_loader(*RACED[TEXT], shuffle=True, workers=workers), rows_in)


@contender(TUNING, "loaderspec")
def our_tuning(folder):
    return passes(our_loader(folder, *RACED[TUNING], shuffle=True), rows_in)


@contender(TUNING, "LLM Foundry", "foundry", workers(0, 2))
def their_tuning(folder, workers):
    name, dataset = RACED[TUNING]
    return passes(their_loader(name, {**dataset, "pad_to_longest": True}, shuffle=True, workers=workers), rows_in)
