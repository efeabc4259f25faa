"""Rewrites everything that is stored in this folder. Run it only on the source of a release:

    PYTHONPATH=<the release's checkout>/src python tests/release/record.py

On any other source it would record the very changes that these tests are there to catch.
"""

import contextlib
import io
import json
import os
import pickle
import shutil
import socket
import tempfile
import warnings
from itertools import islice
from pathlib import Path

import released_digests as digests
import released_inputs as inputs
import released_interface as interface
import released_training as training
import sentencepiece
import torch
from released_cases import CASES, SEED, own
from released_inputs import DATA, HERE

from loaderspec import Loader
from loaderspec.cli import main as command_line
from loaderspec.datasets import bucketed, mixture, translation


def write_json(name, entries, depth=1):
    """With a line for each entry at `depth`, so that a diff names what changed."""

    def text(value, level):
        if level == depth:
            return json.dumps(value)
        lines = [f"{'  ' * (level + 1)}{json.dumps(key)}: {text(item, level + 1)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{'  ' * level}}}"

    (HERE / f"{name}.json").write_text(text(entries, 0) + "\n", encoding="utf-8")


def record_inputs():
    inputs.write_parquet(DATA / "table.parquet", [15] * 40)
    inputs.write_hdf5(DATA / "arrays.h5", images=inputs.pixels("arrays", 90, 8, 8, 3), labels=range(90))
    inputs.write_hollow_hdf5(DATA / "hollow.h5", (2100, 2**17), 10)
    samples = inputs.numbers("samples", 70 * 3 * 8, 500).astype("<i4").reshape(70, 3, 8)
    samples[:, 1] = samples[:, 1] % 4 > 0
    inputs.write_hdf5(DATA / "samples.h5", data=samples)
    text = inputs.text_file(Path(), 60)
    command_line(["pack", str(text), str(DATA / "corpus.h5"), "--overwrite"], standalone_mode=False)


def record_vocabularies():
    lines = inputs.sentences("vocabulary", 40)
    words = translation.SimpleVocab(min_freq=2, unk_idx=0, pad_idx=1)
    words.build_vocab([*lines, "né né"])
    words.save(DATA / "words.json")
    (DATA / "words.pickle").write_bytes(pickle.dumps(words, protocol=4))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        vocab_size=40,
        # The default rule's table alone is 240 KB.
        normalization_rule_name="identity",
        minloglevel=2,
        **{"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3},
    )
    pieces = translation.SentencePieceVocab(model.getvalue())
    pieces.save(DATA / "pieces.json")
    text, found = f"{lines[0]} né unheard", {}
    for name, vocabulary in {"words.json": words, "words.pickle": words, "pieces.json": pieces}.items():
        ids = vocabulary.encode(text)
        found[name] = {"size": len(vocabulary), "text": text, "ids": ids, "decoded": vocabulary.decode(ids)}
    write_json("vocabularies", found)


def record_cases():
    batches, states = {}, {}
    for name, case in CASES.items():
        folder = Path(name).absolute()
        folder.mkdir()
        spec = case.make(folder)
        batches[name] = digests.golden(case, spec)
        if case.has_state:
            states[name] = digests.state_at_middle(case, spec)
    write_json("batches", batches, depth=2)
    write_json("states", states)


def record_corrected_states():
    """States of two specs whose released order ignores the inner mixture's weights, and so is not pinned."""
    first, second, third = (own(range(start, start + 1000)) for start in (0, 1000, 2000))
    inner = mixture.spec([first, second], weights=[9, 1])
    specs = {
        "nested mixture": mixture.spec([inner, third], weights=[1, 1]),
        "bucketed mixture": bucketed.spec(inner, lengths=[1 + index % 7 for index in range(2000)]),
    }
    states = {}
    for name, spec in specs.items():
        with Loader(spec, 100, seed=SEED) as loader:
            states[name] = [loader.state_dict() for _ in islice(loader, 7)][-1]
    write_json("corrected_states", states)


def record_checkpoint():
    # The folder is relative and the names of the hardware are left out, as a checkpoint would keep both.
    training.train(
        save_folder="run",
        save_filename="{batch}.pt",
        save_interval=f"{training.SAVED_STEP}ba",
        save_ignore_keys=["state/metadata/composer_env_info/[cg]pu*"],
    )
    shutil.copyfile(f"run/{training.SAVED_STEP}.pt", DATA / "checkpoint.pt")


def save_shards(rank, port):
    def without_hardware(checkpoint):
        facts = checkpoint["state"]["metadata"]["composer_env_info"]
        facts.update(dict.fromkeys(facts, ""))

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", NODE_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    training.train_sharded(2, save_folder="sharded", save_ignore_keys=without_hardware)


def record_sharded_checkpoint():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torch.multiprocessing.spawn(save_shards, (port,), nprocs=2)
    shutil.copytree("sharded/ep0-ba2", DATA / "sharded", dirs_exist_ok=True)


def main():
    warnings.simplefilter("ignore")
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["LOADERSPEC_CACHE"] = os.path.abspath("cache")
        record_inputs()
        record_vocabularies()
        record_cases()
        record_corrected_states()
        record_checkpoint()
        record_sharded_checkpoint()
    write_json("signatures", {name: interface.signatures_of(name) for name in interface.MODULES}, depth=2)
    write_json("commands", interface.commands(), depth=2)


if __name__ == "__main__":
    main()
