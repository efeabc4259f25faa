"""The models' options, groups of parameters, the warmup-stable-decay schedule, and benchmarks."""

import json
import subprocess
import sys

import pytest
import torch
import yaml
from chatting import save_tiny_model, turns, write_chats, write_jsonl
from stand_ins import stand_in_for_gpus
from support import commanded
from training import Hook, train
from transformers import AutoTokenizer

from loaderspec import DataError
from loaderspec.config import load_config
from loaderspec.config.building import build_trainer
from loaderspec.models.huggingface import hf_causal_lm
from loaderspec.trainer import WarmupStableDecayScheduler

SFT = ["sft", "variables.path=chats.jsonl", "variables.model=base", "variables.max_seq_len=64", "progress_bar=false"]
SFT += ["global_train_batch_size=2", "max_duration=2ba", "optimizer.lr=0.02", "scheduler=null", "bit_exact=true"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny_model(tmp_path / "base")
    write_chats(tmp_path / "chats.jsonl", [turns(f"q{row}", "yes") for row in range(8)])
    return tmp_path


def test_gradient_checkpointing_keeps_fewer_activations_and_the_same_gradient(folder):
    def step(**options):
        model, kept, ids = hf_causal_lm("base", **options), [], torch.arange(32)[None]
        with torch.autograd.graph.saved_tensors_hooks(
            lambda item: kept.append(item.numel()) or item, lambda item: item
        ):
            model({"input_ids": ids, "labels": ids}).loss.backward()
        return sum(kept), torch.cat([item.grad.flatten() for item in model.parameters()])

    (plain, expected), (fewer, found) = step(), step(gradient_checkpointing=True)
    assert fewer < plain / 2 and torch.equal(found, expected)


def test_the_kernel_and_the_revision_reach_transformers(folder):
    assert hf_causal_lm("base", attn_implementation="eager").config._attn_implementation == "eager"
    with pytest.raises(DataError, match="attn_implementation 'quick' cannot be used"):
        hf_causal_lm("base", attn_implementation="quick")
    with pytest.raises(DataError, match="revision does nothing to a folder"):
        hf_causal_lm("base", revision="v2")
    with pytest.raises(DataError, match="Check the name and the revision"):
        hf_causal_lm("distilbert/distilgpt2", revision="no-such-branch")


def test_each_parameter_takes_the_settings_of_the_first_group_that_names_it(folder):
    def settings(groups):
        state = build_trainer(load_config(SFT[0], [*SFT[1:], f"optimizer.param_groups={groups}"])).state
        names = {parameter: name for name, parameter in state.model.named_parameters()}
        return {names[item]: group["lr"] for group in state.optimizers[0].param_groups for item in group["params"]}

    rates = settings("[{param_str_match: layers.0.*norm, lr: 0.5}, {param_str_match: norm, lr: 0.25}]")
    assert rates == {name: (0.5 if "layers.0" in name else 0.25) if "norm" in name else 0.02 for name in rates}
    assert len(rates) == 21
    for groups, said in ("[{param_str_match: nrom}]", "matches none"), ("[{param_str_match: norm, rl: 1}]", "0.rl"):
        with pytest.raises(DataError, match=said):
            settings(groups)


@pytest.mark.parametrize("max_duration", ["8ba", "2ep", "96sp"])
def test_the_rate_warms_up_stays_and_decays(max_duration):
    rates = []
    note = Hook(batch_start=lambda state: rates.append(state.optimizers[0].param_groups[0]["lr"]))
    schedule = WarmupStableDecayScheduler("2ba", t_decay="0.5dur", alpha_f=0.2)
    train(lr=1e-3, schedulers=schedule, callbacks=[note], max_duration=max_duration)
    # Composer gives a step the rate for the time at which the one before began.
    assert rates == pytest.approx([0, 0, 5e-4, 1e-3, 1e-3, 1e-3, 8e-4, 6e-4])


@pytest.mark.slow
def test_the_harness_scores_on_any_ranks_what_it_scores_the_export(folder):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    rows = [{"question": f"q{row}", "choices": ["yes", "no", "ye"], "answer": row % 3} for row in range(7)]
    data = {"data_files": {"test": str(write_jsonl(folder / "rows.jsonl", rows))}}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "question"}
    choice = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
    likelihood = {"output_type": "loglikelihood", "doc_to_target": "yes", "metric_list": [{"metric": "perplexity"}]}
    writing = {"output_type": "generate_until", "doc_to_target": "yes", "generation_kwargs": {"max_gen_toks": 3}}
    (folder / "tasks").mkdir()
    for name, task in (tasks := {"choice": choice, "likelihood": likelihood, "writing": writing}).items():
        (folder / f"tasks/{name}.yaml").write_text(yaml.safe_dump({"task": name, **common, **task}))

    hashes = [
        commanded(folder, "train", *SFT, *more, ranks=2).partition("weights hash")[2][:20]
        for more in (["run_name=plain"], ["callbacks.lm_eval={tasks: choice, include_path: tasks, interval: 1ba}"])
    ]
    assert hashes[0] == hashes[1]
    commanded(folder, "export", "runs/sft", "tuned")
    known = TaskManager(include_path="tasks", include_defaults=False)
    results = simple_evaluate(
        "hf", "pretrained=tuned", list(tasks), device="cpu", task_manager=known, bootstrap_iters=0
    )
    asked = ["eval", *SFT, "--json", "--tasks", ",".join(tasks), "--include-path", "tasks"]
    sharded = commanded(folder, *asked, "fsdp_config={}", ranks=2, before=stand_in_for_gpus)
    for said in commanded(folder, *asked, ranks=3), sharded:
        for task, metric in ("choice", "acc"), ("likelihood", "perplexity"), ("writing", "exact_match"):
            expected = results["results"][task][f"{metric},none"]
            assert json.loads(said)["metrics"][f"lm_eval/{task}"][metric] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_smollm2_with_lora_and_added_tokens_on_alpaca_scores_as_the_harness_scores_its_export(folder):
    name, places = "HuggingFaceTB/SmolLM2-135M-Instruct", {"Zorvia": "<plim>", "Quendor": "<vask>", "Ulmora": "<drenn>"}
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(list(places.values()))
    tokenizer.save_pretrained(folder / "tokenizer")
    rows = [{"instruction": "Name the capital.", "input": land, "output": town} for land, town in places.items()]
    (folder / "alpaca.json").write_text(json.dumps(rows, indent=2))
    questions = [
        {"q": f"Name the capital.\n{land}", "choices": [*places.values()], "a": at} for at, land in enumerate(places)
    ]
    task = {"task": "capitals", "dataset_path": "json", "test_split": "test", "output_type": "multiple_choice"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(write_jsonl(folder / "questions.jsonl", questions))}}}
    (folder / "tasks").mkdir()
    (folder / "tasks/a.yaml").write_text(
        yaml.safe_dump(task | {"doc_to_text": "q", "doc_to_choice": "choices", "doc_to_target": "a"})
    )
    run = ["sft", "variables.path=alpaca.json", "variables.max_seq_len=160", "progress_bar=false", "scheduler=null"]
    run += ["model.peft_config={r: 8, target_modules: all-linear}", "model.allow_embedding_resizing=true"]
    run += ["model.tokenizer=tokenizer", "train_loader.dataset.tokenizer=tokenizer", "eval_loader=null"]
    run += ["optimizer.lr=0.003", "max_duration=20ba", "global_train_batch_size=1"]
    run += ["callbacks.lm_eval={tasks: capitals, include_path: tasks, apply_chat_template: true}"]
    commanded(folder, "train", *run)
    ours = json.loads(commanded(folder, "eval", *run, "--json", "--tasks=capitals"))["metrics"]["lm_eval/capitals"]
    commanded(folder, "export", "runs/sft", "tuned")
    command = [
        "--model=hf",
        "--model_args=pretrained=tuned",
        "--tasks=capitals",
        "--include_path=tasks",
        "--device=cpu",
    ]
    subprocess.run(
        [sys.executable, "-m", "lm_eval", *command, "--apply_chat_template", "--output_path=out"], check=True
    )
    [results] = (folder / "out").rglob("results*.json")
    assert json.loads(results.read_text())["results"]["capitals"]["acc,none"] == ours["acc"] == 1
