"""Print the share of a step that a GPT and a ResNet wait for data on a GPU, with default options."""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from composer.loggers import InMemoryLogger
from PIL import Image

from loaderspec import Trainer
from loaderspec.callbacks import DataMonitor
from loaderspec.datasets import imagefolder, tokens
from loaderspec.models.classifiers import resnet50
from loaderspec.models.tiny_gpt import tiny_gpt

STEPS, WINDOW = 40, 20


def gpt(folder):
    """GPT-2's smallest size, on 16 rows of 1,024 tokens."""
    np.random.default_rng(0).integers(0, 50257, 1 << 24, dtype=np.uint16).tofile(folder / "tokens.bin")
    model = tiny_gpt(vocab_size=50257, max_seq_len=1024, d_model=768, n_heads=12, n_layers=12)
    return model, tokens.spec(folder / "tokens.bin", max_seq_len=1024, dtype="uint16"), 16


def resnet(folder):
    """ResNet-50, on 128 crops of JPEGs of ImageNet's usual size."""
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (1024, 47, 62, 3), dtype=np.uint8)):
        (place := folder / f"class{index % 8}").mkdir(exist_ok=True)
        Image.fromarray(pixels).resize((500, 375)).save(place / f"{index}.jpg", quality=90)
    return resnet50(num_classes=8), imagefolder.spec(folder), 128


def wait_share(make):
    """Of the later steps, and their rows a second."""
    with tempfile.TemporaryDirectory() as folder:
        (model, spec, size), log = make(Path(folder)), InMemoryLogger()
        Trainer(
            model=model,
            optimizers=torch.optim.SGD(model.parameters(), lr=1e-4),
            train_dataloader=spec,
            global_train_batch_size=size,
            max_duration=f"{STEPS}ba",
            callbacks=[DataMonitor(WINDOW)],
            loggers=log,
            progress_bar=False,
        ).fit()
    later = (log.data[f"data/{name}"][WINDOW:] for name in ("wait_share", "rows_per_second"))
    return [statistics.median(value for _, value in logged) for logged in later]


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("Skipped: measuring the wait for data needs a GPU.")
        sys.exit()
    for make in gpt, resnet:
        share, rate = wait_share(make)
        print(f"{make.__name__} on {torch.cuda.get_device_name()}: waits {share:.1%} of a step, at {rate:.0f} rows/s")
