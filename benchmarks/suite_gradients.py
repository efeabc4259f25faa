"""What a loss over the whole batch costs, and what `bit_exact` costs under FSDP."""

import csv
import ctypes
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

from harness import memory, ratio_in_turns, table
from suite_exact import MODELS, loopback_bytes, steps_a_second, trainer_with
from suite_training import on_ranks

sys.path.append(str(Path(__file__).absolute().parent.parent / "scripts"))

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
HELD_OUT = 400


def prepare(folder):
    """NTREX's English sentences with their German translations. The last ones, of other articles, are held out."""
    ntrex = Path(os.environ["LOADERSPEC_TEST_DATA"], "ntrex")
    names = "newstest2019-src.eng.txt", "newstest2019-ref.deu.txt"
    rows = list(zip(*((ntrex / name).read_text(encoding="utf-8").splitlines() for name in names)))
    for name, part in ("train", rows[:-HELD_OUT]), ("held-out", rows[-HELD_OUT:]):
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("anchor", "positive"), *part])


def pairs_in(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(zip(*list(csv.reader(file))[1:]))


def encoder_trainer(folder, scope, size, microbatch, lr=0.0, **model_options):
    import torch

    from loaderspec import Trainer
    from loaderspec.datasets import pairs
    from loaderspec.models.huggingface import hf_embedding

    torch.set_num_threads(1)
    model = hf_embedding(ENCODER, **model_options)
    return Trainer(
        model=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=lr),
        train_dataloader=pairs.spec(folder / "train.csv", tokenizer=ENCODER, max_seq_len=32, shuffle=False),
        global_train_batch_size=size,
        device_train_microbatch_size=microbatch,
        loss_scope=scope,
        device="cpu",
        progress_bar=False,
    )


def cpu_seconds(step):
    began = time.process_time()
    step()
    return time.process_time() - began


def in_turns(steps, turns):
    """Each step's CPU times, after one to warm up. They alternate, so that the machine's slow spells fall on all."""
    return list(zip(*[list(map(cpu_seconds, steps)) for _ in range(turns + 1)][1:]))


@table(
    "A loss over the whole batch: CPU time of a step of MiniLM on 32 pairs",
    settings=[{"ranks": ranks, "microbatch": size} for ranks, size in [(1, 8), (2, 4), (1, 32), (2, 16)]],
)
def cpu_time(folder, ranks, microbatch):
    def run():
        trainers = [encoder_trainer(folder, scope, 32, microbatch) for scope in ("batch", "microbatch")]
        return in_turns([partial(trainer.fit, duration="1ba") for trainer in trainers], 9)

    whole, plain = on_ranks(ranks, run)
    return {
        "Ranks": ranks,
        "Microbatches a rank": 32 // ranks // microbatch,
        "Seconds": round(statistics.median(whole), 2),
        "Plain accumulation": round(statistics.median(plain), 2),
        "Ratio in alternating turns": ratio_in_turns(whole, plain),
    }


@table("A loss over the whole batch: peak memory, in microbatches of 8 pairs", settings=[{"size": 32}, {"size": 320}])
def peak_memory(folder, size):
    def run(scope):
        # Has glibc return freed tensors at once, so that the peak is of memory in use.
        ctypes.CDLL(None).mallopt(-3, 1 << 16)
        trainer = encoder_trainer(folder, scope, size, 8)
        trainer.fit(duration="1ba")
        Path("/proc/self/clear_refs").write_text("5")
        trainer.fit(duration="1ba")
        return memory("VmHWM")

    whole, plain = (on_ranks(1, partial(run, scope)) for scope in ("batch", "microbatch"))
    return {
        "Pairs": size,
        "MiB": round(whole),
        "Plain accumulation": round(plain),
        "Embeddings and their gradients, MiB": round(size * 2 * 2 * 384 * 4 / 2**20, 1),
    }


@table("A loss over the whole batch: against sentence-transformers' cached loss, on 64 pairs", environment="embedding")
def against_cached_loss(folder):
    """Without dropout, which the two draw differently. Both are given batches that are already tokenised."""
    import composer
    import sentence_transformers
    import torch
    from sentence_transformers.losses import CachedMultipleNegativesRankingLoss

    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    trainer = encoder_trainer(folder, "batch", 64, 16, config_overrides=no_dropout)
    theirs = sentence_transformers.SentenceTransformer(ENCODER, device="cpu", config_kwargs=no_dropout).train()
    theirs.max_seq_length = 32
    features = [theirs.preprocess(list(texts[:64])) for texts in pairs_in(folder / "train.csv")]
    loss, optimizer = (
        CachedMultipleNegativesRankingLoss(theirs, mini_batch_size=16),
        torch.optim.SGD(theirs.parameters(), 0),
    )

    def gradient_of(model):
        return torch.cat([item.grad.flatten() for item in model.parameters() if item.grad is not None])

    def their_step():
        optimizer.zero_grad()
        loss(list(map(dict, features)), None).backward()
        optimizer.step()

    ours, peers = in_turns([partial(trainer.fit, duration="1ba", reset_time=True), their_step], 5)
    gradients = [gradient_of(theirs)]

    class Keep(composer.Callback):
        def after_train_batch(self, state, logger):
            gradients.append(gradient_of(state.model))

    trainer.state.callbacks.append(Keep())
    trainer.fit(duration="1ba", reset_time=True)
    second, first = gradients
    return {
        "CPU seconds": round(statistics.median(ours), 2),
        f"sentence-transformers {sentence_transformers.__version__}": round(statistics.median(peers), 2),
        "Ours ÷ theirs in alternating turns": ratio_in_turns(ours, peers),
        "Relative difference of the gradients": f"{(first - second).norm() / second.norm():.0e}",
    }


@table("The embedding recipe: MiniLM learns to find an English sentence's German translation", environment="embedding")
def retrieval(folder):
    """The export is scored by sentence-transformers, on all held-out pairs at once."""
    import subprocess

    import torch
    from sentence_transformers import SentenceTransformer

    for arguments in ["train", "embedding", "variables.path=train.csv"], ["export", "runs/embedding", "encoder"]:
        subprocess.run([sys.executable, "-m", "loaderspec", *arguments], check=True, cwd=folder)

    def found_first(name):
        model = SentenceTransformer(name, device="cpu")
        english, german = (
            model.encode(list(texts), convert_to_tensor=True) for texts in pairs_in(folder / "held-out.csv")
        )
        return f"{((english @ german.T).argmax(1) == torch.arange(HELD_OUT)).float().mean():.1%}"

    return {
        "Pairs trained on": len(pairs_in(folder / "train.csv")[0]),
        "Held out": HELD_OUT,
        "Found first, before": found_first(ENCODER),
        "After one epoch": found_first(str(folder / "encoder")),
    }


@table(
    "bit_exact under FSDP: 2 ranks of CPU stand-ins",
    settings=[{"model": model, "version": version} for model in MODELS for version in (1, 2)],
)
def under_fsdp(folder, model, version):
    from stand_ins import stand_in_for_gpus

    def run():
        stand_in_for_gpus(version)
        trainers = [trainer_with(model, bit_exact, "fsdp_config={}") for bit_exact in (True, False)]
        rates, sent = steps_a_second(trainers, model), []
        for trainer in trainers:
            before = loopback_bytes()
            trainer.fit(duration="2ba")
            sent.append(loopback_bytes() - before)
        return *rates, sent

    exact, plain, sent = on_ranks(2, run)
    return {
        "Model": model,
        "FSDP": version,
        "Steps a second": round(statistics.median(exact), 2),
        "Without": round(statistics.median(plain), 2),
        "Ratio in alternating turns": ratio_in_turns(exact, plain),
        "Bytes sent ÷ without": f"{sent[0] / sent[1]:.2f}",
    }


@table(
    "bit_exact under FSDP on paper: Llama 70B on 1,024 ranks, in GB a rank",
    settings=[{"count": count} for count in (1024, 8192, 3000)],
)
def llama_on_paper(folder, count):
    """With float32 gradients, and a unit for each of 80 blocks and one for the two tables of tokens."""
    from loaderspec.trainer._exact.tree import PartialSums

    ranks, block, tables = 1024, 855_654_400, 2 * 128_256 * 8192
    gradient = 4 * (80 * block + tables) / 1e9
    sums, held = PartialSums(count, lambda *_: None), 1
    for index in range(count):
        sums.push(range(index, index + 1), None)
        held = max(held, len(sums.sums)) if (index + 1) % ranks == 0 else held
    rounds = -(-count // ranks)
    return {
        "Microbatches": f"{count:,}",
        "FSDP's gradient shard": f"{gradient / ranks:.2f}",
        "Partial sums, at most": f"{held * gradient / ranks:.2f}",
        "Received at once: a block's, the tables'": f"{4 * block / 1e9:.1f}, {4 * tables / 1e9:.1f}",
        "Sent in a step, as by FSDP": f"{rounds * gradient * (ranks - 1) / ranks:,.0f}",
        "For the norm: sent, most received": f"{gradient / ranks:.2f}, {4 * tables / 2 / 1e9:.1f}",
    }
