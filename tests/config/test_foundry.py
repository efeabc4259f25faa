"""YAMLs in LLM Foundry's dialect: what they become, and that they train."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from chatting import conversations, pairs, save_tiny_model, write_jsonl
from stand_ins import stand_in_for_gpus
from support import commanded, invoke, largest_difference, on_ranks, whole
from training import whole_weights_of
from transformers import AutoModelForCausalLM, T5Config
from writers import write_mds, write_mds_tokens

from loaderspec import DataError
from loaderspec.config import load_config, read_config
from loaderspec.config.building import build_trainer
from loaderspec.config.data import train_loader
from loaderspec.config.dialects.foundry.lion import DecoupledLionW
from loaderspec.models.huggingface import hf_causal_lm
from loaderspec.models.mpt import mpt_causal_lm

LENGTH = "${variables.max_seq_len}"
MPT_SIZES = {"d_model": 16, "n_heads": 2, "n_layers": 2, "vocab_size": 272}
MODELS = {
    "mpt": {"name": "mpt_causal_lm", "init_device": "meta", "max_seq_len": LENGTH, **MPT_SIZES}
    | {"attn_config": {"attn_impl": "flash"}},
    "hf": {"name": "hf_causal_lm", "pretrained_model_name_or_path": "base", "pretrained": True, "init_device": "mixed"},
    "t5": {"name": "hf_t5", "pretrained_model_name_or_path": "tiny-t5", "pretrained": False},
}
TUNING = {
    "hf_name": "json",
    "hf_kwargs": {"data_dir": "pairs"},
    "split": "train",
    "preprocessing_fn": {"prompt": "prompt", "response": "chosen"},
    "decoder_only_format": True,
}
DATASETS = {
    "text": ("text", {"local": "ids", "remote": None, "split": "train"}),
    "pairs": ("finetuning", TUNING),
    "packed": ("finetuning", {"streams": {"a": {"local": "chats"}}, "packing_ratio": 3, "decoder_only_format": True}),
    "targets": ("finetuning", {**TUNING, "decoder_only_format": False}),
}
FSDP = "fsdp_config={sharding_strategy: FULL_SHARD, activation_checkpointing: true}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("foundry")
    save_tiny_model(folder / "base")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "vocab_size": 272}
    T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0).save_pretrained(folder / "tiny-t5")
    ids = np.random.default_rng(0).integers(4, 260, (16, 64), dtype=np.int32)
    write_mds_tokens(folder / "ids/train", ids)
    write_mds_tokens(folder / "threes/other", np.full((4, 64), 3, np.int32))
    write_mds(folder / "chats", {"messages": "json"}, [{"messages": chat[:2]} for chat in conversations(24)])
    (folder / "pairs").mkdir()
    write_jsonl(folder / "pairs/train.jsonl", pairs(12))
    for model in MODELS:
        for data, (name, dataset) in DATASETS.items():
            config = yaml.safe_load(Path(__file__).with_name("foundry.yaml").read_text()) | {"model": MODELS[model]}
            dataset = {**dataset, "max_seq_len": LENGTH, "shuffle": True}
            config["train_loader"] = {"name": name, "dataset": dataset, "drop_last": True, "num_workers": 8}
            (folder / f"{model}-{data}.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture
def folder(files, monkeypatch):
    monkeypatch.chdir(files)
    return files


def trained(name, *overrides, fsdp=None):
    """The weights before and after."""
    if fsdp:
        stand_in_for_gpus(fsdp)
    trainer = build_trainer(load_config(name, overrides))
    before = whole_weights_of(trainer.state.model)
    trainer.fit()
    assert trainer.state.timestamp.batch == 2
    return before, whole_weights_of(trainer.state.model)


@pytest.mark.parametrize("name", ["mpt-text", "mpt-packed", "hf-text", "hf-pairs", "t5-targets"])
@pytest.mark.slow_except("mpt-packed", "hf-pairs")
def test_each_model_and_loader_trains_alike_on_1_and_2_ranks(folder, name):
    (before, one), (_, two) = (on_ranks(ranks, trained, f"{name}.yaml")[0] for ranks in (1, 2))
    assert largest_difference(one, two) < 1e-5 < 1e-2 < largest_difference(before, one)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "run",
    [["mpt-text.yaml"], ["hf-text.yaml"], ["hf-text.yaml", "model={init_device: meta, pretrained: false}"]],
    ids=["mpt", "mixed", "meta"],
)
@pytest.mark.slow
def test_a_model_that_fsdp_fills_is_the_one_of_a_single_rank(folder, version, run):
    _, alone = on_ranks(1, trained, *run, FSDP)[0]
    _, sharded = on_ranks(2, trained, *run, "fsdp_config={activation_checkpointing: true}", fsdp=version)[0]
    assert largest_difference(alone, sharded) < 1e-5


def test_a_70b_model_takes_no_memory_until_it_is_sharded():
    llama = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    for model in (
        mpt_causal_lm(d_model=8192, n_heads=64, n_layers=80, init_device="meta"),
        hf_causal_lm("llama", pretrained=False, config_overrides=llama, init_device="meta"),
    ):
        assert sum(item.numel() for item in model.parameters() if item.is_meta) > 6e10
        assert all(item.is_meta for item in model.parameters())


def test_mpt_starts_from_kaimings_distribution_narrowed_on_the_residual_path():
    gpt = mpt_causal_lm(d_model=128, n_heads=2, n_layers=2, vocab_size=512, max_seq_len=64).model
    block, wide = gpt.transformer.h[1], (2 / 128) ** 0.5
    layers = gpt.transformer.wte, block.attn.c_attn, block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj
    assert [layer.weight.std().item() / wide for layer in layers] == pytest.approx([1, 1, 0.5, 1, 0.25], rel=0.03)
    assert gpt.lm_head.weight is gpt.transformer.wte.weight


def test_what_transformers_own_mpt_would_ignore_is_refused():
    sizes = {"d_model": 8, "n_heads": 2, "n_layers": 1}
    hf_causal_lm("mpt", pretrained=False, config_overrides=sizes)
    for changed in {"expansion_ratio": 2}, {"attn_config": {"alibi": False}}:
        with pytest.raises(DataError, match="would ignore .* use mpt_causal_lm"):
            hf_causal_lm("mpt", pretrained=False, config_overrides=sizes | changed)


def test_lion_steps_by_the_sign_of_its_momentum():
    weights = torch.nn.Parameter(torch.tensor([1.0, 1.0]))
    optimizer = DecoupledLionW([weights], lr=0.1, weight_decay=0.5)
    for gradient, rate in ([100.0, -1.0], 0.1), ([-1.0, 1.0], 0.05):
        weights.grad, optimizer.param_groups[0]["lr"] = torch.tensor(gradient), rate
        optimizer.step()
    assert weights.tolist() == pytest.approx([(0.5 - 0.1) * 0.75 - 0.05, (0.5 + 0.1) * 0.75 - 0.05])


def test_a_migrated_file_is_the_same_config_and_needs_no_data(folder, tmp_path):
    overrides = [FSDP, "variables.tokenizer_name=absent", "train_loader.dataset.local=nowhere", "icl_tasks=tasks.yaml"]
    printed = invoke("migrate", "-n2", "mpt-text.yaml", *overrides).stdout
    (tmp_path / "ours.yaml").write_text(printed)
    assert read_config(str(tmp_path / "ours.yaml"), [], 2) == (read_config("mpt-text.yaml", overrides, 2)[0], None)
    assert "# icl_tasks: in-context learning is not evaluated" in printed
    assert "# model.attn_config.attn_impl: only chooses a kernel" in printed
    assert "FULL_SHARD" in invoke("migrate", "mpt-text.yaml", FSDP).stdout
    assert "# fsdp_config: is dropped" in invoke("migrate", "-n1", "mpt-text.yaml", FSDP).stdout


def test_foundrys_defaults_and_the_ranks_evaluation_size(folder, monkeypatch):
    monkeypatch.setenv("RUN_NAME", "named")
    blank = ["precision=null", "device_train_microbatch_size=null", "seed=null", "train_loader.dataset.shuffle=null"]
    config, _ = read_config("mpt-text.yaml", blank, 4)
    expected = {"run_name": "named", "seed": 17, "precision": "amp_bf16", "global_eval_batch_size": 8}
    assert config.items() >= expected.items()
    assert config["train_loader"]["dataset"]["shuffle"] is False
    with pytest.raises(DataError, match="pass device_train_microbatch_size=1 precision=fp32 after the file"):
        build_trainer(config)


def test_an_evaluation_loader_takes_what_it_lacks_from_trainings(folder):
    config, notes = read_config("t5-targets.yaml", ["eval_loader={name: finetuning, dataset: {local: chats}}"], 1)
    assert config["eval_loader"]["dataset"].items() >= {"max_seq_len": 48, "encoder_decoder": True}.items()
    assert "eval_loader.dataset.max_seq_len is missing, so it is train_loader's." in notes


@pytest.mark.parametrize(
    ("name", "override", "said"),
    [
        ("mpt-targets", "seed=1", "decoder_only_format: does not suit the model"),
        ("mpt-packed", "train_loader.dataset.shuffle=maybe", "yaml: train_loader.dataset.shuffle: expected bool"),
        ("mpt-packed", "train_loader.dataset.packing_ratio=many", "packing_ratio: expected"),
        ("mpt-text", "model.attn_config.attn_uses_sequence_id=true", "eos_token_id: attn_uses_sequence_id needs it"),
    ],
)
def test_a_fault_is_told_in_foundrys_keys(folder, name, override, said):
    with pytest.raises(DataError, match=said):
        load_config(f"{name}.yaml", [override])


def test_all_faults_are_reported_at_once(folder):
    faults = {
        "model.ffn_config.ffn_type=mb_dmoe": "mixture of experts",
        "model.attn_config.alibi=true": "model.attn_config.alibi: True changes the result",
        "model.max_seq_len=8": "8 positions are too few",
        "train_loader.dataset.shufle=true": "Did you mean 'shuffle'",
        "optimizer.name=adamww": "adamww",
        "max_duration=soon": "is not a time",
        "device_eval_batch_size=few": "device_eval_batch_size: expected int",
        "sed=3": "Did you mean 'seed'",
    }
    with pytest.raises(DataError, match="8 faults") as caught:
        load_config("mpt-text.yaml", list(faults))
    assert [said for said in faults.values() if said not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("streams", "rows", "threes"),
    [
        ("{a: {}, b: {}}", 20, 4),
        ("{a: {choose: 6}, b: {repeat: 2}}", 14, 8),
        ("{a: {proportion: 1}, b: {proportion: 3}}, epoch_size: 40", 40, 30),
    ],
)
def test_streams_give_their_shares_of_an_epoch(folder, streams, rows, threes):
    places = "train_loader.dataset.streams={a: {local: ids}, b: {local: cache, remote: threes, split: other}}"
    config = load_config("mpt-text.yaml", [places, f"train_loader.dataset={{streams: {streams}}}"])
    ids = whole(train_loader(config).spec)["input_ids"]
    assert (ids.shape, int((ids[:, 0] == 3).sum())) == ((rows, 48), threes)


def test_the_commands_take_the_dialect_and_hf_checkpointer_writes_the_model(folder):
    saving = ["save_folder=run", "callbacks.hf_checkpointer={save_folder: run, save_interval: 1ba}"]
    run = ["hf-pairs.yaml", "eval_loader=${train_loader}", "eval_first=true", "eval_interval=0", *saving]
    commanded(folder, "train", *run, "loggers.file={filename: log.txt}", ranks=2)
    commanded(folder, "export", "run", "exported")
    first, last, exported = (
        AutoModelForCausalLM.from_pretrained(name).state_dict()
        for name in ("run/huggingface/ba1", "run/huggingface/ba2", "exported")
    )
    assert largest_difference(last, exported) == 0 < largest_difference(first, last)
    assert "[batch=0]: metrics/eval/LanguageCrossEntropy" in (folder / "log.txt").read_text()
    assert json.loads(commanded(folder, "eval", *run, "--json"))["step"] == 2
    assert "loss[' yes" in commanded(folder, "inspect", *run, "--step=0")
    commanded(folder, "verify", "hf-pairs.yaml")
    assert "does not fit" in commanded(folder, "train", "mpt-pairs.yaml", "load_path=run/latest-rank0.pt", fails=True)
