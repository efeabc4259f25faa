"""Translation pairs, masked language modelling and a tokenised Hugging Face dataset, on generated text."""

import time

from harness import contender, memory, passes, reset_peak, table, torch_loader, use_empty_cache, workers

PAIRS, MLM, HUB = "translation pairs, batch 64", "masked LM, 128 × 256", "tokenised Hugging Face dataset, batch 32"
TOKENIZER = "google-bert/bert-base-cased"


def prepare(folder):
    import datasets
    import numpy as np
    from transformers import AutoTokenizer

    random, tokenizer = np.random.default_rng(0), AutoTokenizer.from_pretrained(TOKENIZER)
    words = np.array([word for word in tokenizer.convert_ids_to_tokens(range(1100, 28_000)) if word.isalpha()], object)

    def sentences(lengths):
        text, ends = words[random.zipf(1.2, lengths.sum()) % len(words)].tolist(), np.cumsum(lengths).tolist()
        return [" ".join(text[start:end]) for start, end in zip([0, *ends], ends)]

    lengths = random.lognormal(2.9, 0.55, 200_000).clip(2, 120)
    source, target = (
        sentences(lengths.astype(int)),
        sentences((lengths * random.normal(1.05, 0.15, len(lengths))).clip(1).astype(int)),
    )
    lines = "".join(f"{a}\t{b}\n" for a, b in zip(source, target))
    for name, times in ("pairs", 1), ("pairs10", 10):
        (folder / f"{name}.tsv").write_text("src\ttgt\n" + lines * times)
    (folder / "text.txt").write_text("\n".join(source[:100_000]))
    encoded = tokenizer(source[:100_000])
    datasets.Dataset.from_dict({**encoded, "label": random.integers(2, size=100_000)}).save_to_disk(
        folder / "sentences"
    )
    ids = np.concatenate([row[1:-1] for row in encoded["input_ids"]])
    rows = np.pad(ids[: len(ids) // 126 * 126].reshape(-1, 126), ((0, 0), (1, 1)), constant_values=((0, 0), (101, 102)))
    special = np.isin(rows, (101, 102)).astype(np.int8)
    datasets.Dataset.from_dict({"input_ids": rows, "special_tokens_mask": special}).save_to_disk(folder / "packed")


def our_pairs(path):
    from loaderspec import Loader
    from loaderspec.datasets import translation

    return Loader(translation.spec(path, drop_last=False), 64)


def their_pairs(path, workers=0):
    from torchlingo.data_processing.batching import create_dataloaders

    return create_dataloaders(path, batch_size=64, num_workers=workers, use_bucketing=True)[0]


@contender(PAIRS, "loaderspec")
def ours(folder):
    return passes(our_pairs(folder / "pairs.tsv"), lambda batch: len(batch[0]))


@contender(PAIRS, "TorchLingo, bucketed", "torchlingo", workers(0, 2))
def torchlingo(folder, workers):
    return passes(their_pairs(folder / "pairs.tsv", workers), 64)


@contender(MLM, "loaderspec")
def our_masking(folder):
    from loaderspec import Loader
    from loaderspec.datasets import bert

    return passes(Loader(bert.spec(folder / "text.txt", tokenizer=TOKENIZER, max_seq_len=128), 256), 256)


def hub_loader(folder, collator, batch_size, workers, form):
    import datasets
    import transformers

    collate = getattr(transformers, collator)(transformers.AutoTokenizer.from_pretrained(TOKENIZER))
    data = datasets.load_from_disk(folder).with_format(form)
    return passes(torch_loader(data, batch_size, workers, collate_fn=collate), batch_size)


HUB_SETTINGS = [{"workers": 0, "form": None}, {"workers": 2, "form": None}, {"workers": 2, "form": "torch"}]


@contender(MLM, "datasets with the Transformers collator", settings=HUB_SETTINGS)
def their_masking(folder, workers, form):
    return hub_loader(folder / "packed", "DataCollatorForLanguageModeling", 256, workers, form)


@contender(HUB, "loaderspec")
def our_hub(folder):
    from loaderspec import Loader
    from loaderspec.datasets import huggingface

    return passes(Loader(huggingface.spec(folder / "sentences"), 32), 32)


@contender(HUB, "DataLoader with DataCollatorWithPadding", settings=HUB_SETTINGS)
def their_hub(folder, workers, form):
    return hub_loader(folder / "sentences", "DataCollatorWithPadding", 32, workers, form)


def cold_start(label, make, path, rows):
    before, began = reset_peak(), time.perf_counter()
    batches = iter(make(path))
    sides = list(next(batches))
    row = {"Loader": label, "Pairs": f"{rows:,}", "First batch, s": round(time.perf_counter() - began, 2)}
    row["Peak memory added, MiB"] = round(memory("VmHWM") - before)
    padding = cells = seen = 0
    for source, target in [sides, *batches] if rows < 10**6 else ():
        padding += int((source == 0).sum() + (target == 0).sum())
        cells, seen = cells + source.numel() + target.numel(), seen + len(source)
    return row | {"Padding": f"{padding / cells:.1%}" if cells else "", "Rows dropped": rows - seen if cells else ""}


COLD = "Translation on a cold cache"


@table(COLD, settings=[{"name": "pairs", "rows": 200_000}, {"name": "pairs10", "rows": 2_000_000}], is_repeated=True)
def our_start(folder, name, rows):
    import loaderspec.datasets.translation  # noqa: F401

    use_empty_cache(folder)
    return cold_start("loaderspec", our_pairs, folder / f"{name}.tsv", rows)


@table(COLD, "torchlingo", is_repeated=True)
def their_start(folder):
    import torchlingo.data_processing.batching  # noqa: F401

    return cold_start("TorchLingo", their_pairs, folder / "pairs.tsv", 200_000)
