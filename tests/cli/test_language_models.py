"""Fine-tuning from the recipes, and what `eval`, `predict`, `export` and `inspect` make of the runs."""

import json
import math
import os
import signal

import pyarrow.parquet
import pytest
import torch
from chatting import CHATML, conversations, pairs, save_tiny_model, tiny_tokenizer, turns, write_chats, write_jsonl
from composer.loggers import InMemoryLogger
from stand_ins import stand_in_for_gpus
from support import commanded, largest_difference, on_ranks
from training import Hook
from transformers import AutoModelForCausalLM, AutoTokenizer

from loaderspec import DataError
from loaderspec.config import load_config
from loaderspec.config.building import build_trainer
from loaderspec.config.data import eval_loaders, train_loader
from loaderspec.config.restoring import chosen_checkpoint, restore

CAPITALS = {"Peru": "Lima", "Norway": "Oslo", "Italy": "Rome", "Cuba": "Havana", "Kenya": "Nairobi", "Mali": "Bamako"}
QUIET = ["progress_bar=false", "device=cpu", "variables.max_seq_len=64", "global_train_batch_size=2"]
LORA = "model.peft_config={r: 4, target_modules: all-linear}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fine-tuning")
    save_tiny_model(folder / "base", dtype=torch.bfloat16)
    write_chats(folder / "chats.jsonl", [turns(*said) for said in CAPITALS.items()] * 2)
    write_jsonl(folder / "pairs.jsonl", pairs(8))
    return folder


def sft(run_name, *more):
    data = ["variables.path=chats.jsonl", "variables.val_path=chats.jsonl", "variables.model=base", "eval_interval=0"]
    return ["sft", *data, *QUIET, "optimizer.lr=0.02", f"run_name={run_name}", *more]


TAUGHT = sft("taught", "max_duration=90ba", "save_interval=30ba", "bit_exact=true")


@pytest.fixture(scope="module")
def taught(folder):
    """Killed between two checkpoints on 2 ranks, and resumed. Gives what the second start printed."""

    def killed():
        os.chdir(folder)
        trainer = build_trainer(load_config(TAUGHT[0], TAUGHT[1:]))
        kill = Hook(batch_end=lambda state: state.timestamp.batch == 40 and os.kill(os.getpid(), signal.SIGKILL))
        trainer.state.callbacks.append(kill)
        trainer.fit()

    with pytest.raises(EOFError):
        on_ranks(2, killed)
    return commanded(folder, "train", *TAUGHT, ranks=2)


def answer(model, tokenizer, question, **options):
    asked = tokenizer.apply_chat_template(turns(question), add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**asked, do_sample=False, max_new_tokens=12, **options)[0, asked["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def loss_by_transformers(model, tokenizer, chats):
    total = count = 0
    for messages in chats:
        ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"][:-1]])
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
        total, count = (
            total + model(ids, labels=labels).loss.item() * (ids.shape[1] - start),
            count + ids.shape[1] - start,
        )
    return total / count


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(folder, taught):
    assert "Resuming from step 30" in taught
    straight = commanded(folder, "train", *TAUGHT, "run_name=straight")
    assert taught.split("weights hash:")[1].split()[0] in straight


def test_the_exported_model_gives_the_taught_answers(folder, taught):
    commanded(folder, "export", "runs/taught", "taught")
    model, tokenizer = (kind.from_pretrained(folder / "taught") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert {country: answer(model, tokenizer, country) for country in CAPITALS} == CAPITALS
    assert model.dtype == torch.float32
    assert "is not empty" in commanded(folder, "export", "runs/taught", "taught", fails=True)
    assert "has no adapter" in commanded(folder, "export", "runs/taught", "other", "--adapter", fails=True)


def test_eval_scores_any_checkpoint_as_transformers_does(folder, taught):
    latest = json.loads(commanded(folder, "eval", *TAUGHT, "--json", ranks=2))
    assert (latest["step"], latest["metrics"]["eval"]["TokenAccuracy"]) == (90, 1)
    start = json.loads(commanded(folder, "eval", *TAUGHT, "--json", "--checkpoint=none"))["metrics"]["eval"]
    model = AutoModelForCausalLM.from_pretrained(folder / "base", dtype=torch.float32)
    expected = loss_by_transformers(model, tiny_tokenizer(), [turns(*said) for said in CAPITALS.items()])
    assert start["LanguageCrossEntropy"] == pytest.approx(expected, rel=1e-5)
    assert start["LanguagePerplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


@pytest.mark.parametrize(("ranks", "name"), [(1, "answers.jsonl"), (3, "answers.parquet")])
def test_predict_answers_chats_in_their_order_beside_any_answer_that_they_have(folder, taught, ranks, name):
    asked = [*CAPITALS, "Peru"]
    write_chats(folder / "asked.jsonl", [*map(turns, asked[:-1]), turns("Peru", "Cusco, é")])
    options = ["variables.val_path=asked.jsonl", "device_eval_microbatch_size=2", "--output", name]
    commanded(folder, "predict", *TAUGHT, *options, ranks=ranks)
    if ranks == 1:
        rows = list(map(json.loads, (folder / name).read_text().splitlines()))
    else:
        rows = pyarrow.parquet.read_table(folder / name).to_pylist()
    assert [(row["row"], row["prediction"]) for row in rows] == list(enumerate(map(CAPITALS.get, asked)))
    assert rows[6]["source"].endswith("asked.jsonl, line 7")
    assert [row["reference"] for row in rows] == [None] * 6 + ["Cusco, é"]


def test_predict_gives_the_references_of_a_held_out_share_too(folder, taught):
    options = ["variables.val_path=null", "variables.val_fraction=0.3", "strict_resume=false", "--output=share.parquet"]
    commanded(folder, "predict", *TAUGHT, *options)
    rows = pyarrow.parquet.read_table(folder / "share.parquet").to_pylist()
    answers = [*CAPITALS.values()] * 2
    assert rows and [row["reference"] for row in rows] == [answers[int(row["source"].split()[-1]) - 1] for row in rows]


@pytest.mark.slow
def test_lora_is_exported_merged_or_apart(folder):
    from peft import AutoPeftModelForCausalLM

    run = sft("lora", LORA, f"variables.model={folder}/base")
    commanded(folder, "train", *run, "max_duration=2ba", "scheduler=null")
    assert "Resuming from step 2" in commanded(folder, "train", *run, "max_duration=4ba", "scheduler=null", ranks=2)
    commanded(folder, "export", "runs/lora", "merged")
    commanded(folder, "export", "runs/lora", "apart", "--adapter")
    score = json.loads(commanded(folder, "eval", *run, "--json"))["metrics"]["eval"]["LanguageCrossEntropy"]
    chats = [turns(*said) for said in CAPITALS.items()]
    for kind, name in (AutoModelForCausalLM, "merged"), (AutoPeftModelForCausalLM, "apart"):
        model = kind.from_pretrained(folder / name, dtype=torch.float32)
        assert loss_by_transformers(model, AutoTokenizer.from_pretrained(folder / name), chats) == pytest.approx(score)
    assert not (folder / "apart/model.safetensors").exists()
    for change, said in [
        ("model.peft_config.lora_alpha=99", "lora_alpha at 8, and it is now 99"),
        ("model.peft_config=null", "was trained with LoRA"),
        ("model.pretrained_model_name_or_path=apart", "holds an adapter alone"),
    ]:
        assert said in commanded(folder, "eval", *run, change, fails=True)


def test_a_score_with_other_model_settings_is_refused_unless_it_is_meant(folder, taught, monkeypatch):
    monkeypatch.chdir(folder)
    config = load_config("sft", [*TAUGHT[1:], "model.config_overrides={rms_norm_eps: 0.5}"])
    with pytest.raises(DataError, match="rms_norm_eps at 1e-06, and it is now 0.5.*strict_resume=false"):
        restore(config, chosen_checkpoint(config, None))
    assert restore({**config, "strict_resume": False}, chosen_checkpoint(config, None)).step


def test_evaluation_inherits_the_training_template(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "a.jinja").write_text("{{ word }}" + CHATML)
    more = "train_loader.dataset={chat_template: a.jinja, template_options: {word: Hark}}"
    config = load_config("sft", sft("templated", more)[1:])
    batch = eval_loaders(config, train_loader(config).spec)["eval"].peek()
    assert tiny_tokenizer().decode(batch["input_ids"][0]).startswith("Hark<|im_start|>")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow
def test_a_sharded_checkpoint_is_scored_used_and_exported_like_a_full_one(folder, version):
    short = ["max_duration=3ba", "optimizer={name: sgd, lr: 0.5}", "algorithms=null", "scheduler=null"]
    fsdp = "fsdp_config={state_dict_type: sharded}"
    sharded, full = sft(f"fsdp{version}", *short, fsdp), sft(f"ddp{version}", *short)
    options = {"ranks": 2, "before": lambda: stand_in_for_gpus(version)}
    commanded(folder, "train", *sharded, **options)
    commanded(folder, "train", *full)
    weights = []
    for name in f"fsdp{version}", f"ddp{version}":
        commanded(folder, "export", f"runs/{name}", name)
        weights.append(AutoModelForCausalLM.from_pretrained(folder / name).state_dict())
    assert largest_difference(*weights) < 1e-5
    model, tokenizer = (
        kind.from_pretrained(folder / f"fsdp{version}") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    expected = loss_by_transformers(model, tokenizer, [turns(*said) for said in CAPITALS.items()])
    for found in (
        commanded(folder, "eval", *sharded, "--json", **options),
        commanded(folder, "eval", *sharded, "fsdp_config=null", "--json"),
    ):
        assert json.loads(found)["metrics"]["eval"]["LanguageCrossEntropy"] == pytest.approx(expected, rel=1e-4)
    commanded(folder, "predict", *sharded, "--output=sharded.parquet", "--max-new-tokens=12", **options)
    answers = pyarrow.parquet.read_table(folder / "sharded.parquet")["prediction"].to_pylist()
    assert answers == [answer(model, tokenizer, country) for country in CAPITALS] * 2


@pytest.mark.parametrize("more", [[], [LORA]], ids=["whole", "lora"])
@pytest.mark.slow_except("whole")
def test_dpo_starts_at_log_2_and_comes_to_prefer_the_chosen(folder, more):
    name = f"dpo{len(more)}"
    run = [
        "dpo",
        "variables.path=pairs.jsonl",
        "variables.val_path=pairs.jsonl",
        "variables.model=base",
        *QUIET,
        "optimizer.lr=0.01",
        f"run_name={name}",
        *more,
    ]
    start = json.loads(commanded(folder, "eval", *run, "--json", "--checkpoint=none"))["metrics"]["eval"]
    assert start["PreferenceLoss"] == pytest.approx(math.log(2))
    commanded(folder, "train", *run, "scheduler=null", ranks=2)
    assert "RewardAccuracy: 1.0000" in commanded(folder, "train", *run, "scheduler=null", "max_duration=3ep")
    commanded(folder, "export", f"runs/{name}", name)
    commanded(folder, "predict", *run, f"--output={name}.parquet")
    tokenizer, row = tiny_tokenizer(), pairs(8)[5]
    ids = torch.tensor([[*tokenizer.encode(row["prompt"] + row["chosen"]), 1]])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < 2, -100)
    models = (AutoModelForCausalLM.from_pretrained(folder / each, dtype=torch.float32) for each in ("base", name))
    before, after = (model(ids, labels=labels).loss.item() * (ids.shape[1] - 2) for model in models)
    rewards = pyarrow.parquet.read_table(folder / f"{name}.parquet")["chosen_reward"].to_pylist()
    assert rewards[5] == pytest.approx(0.1 * (before - after), abs=1e-4)


def test_a_corpus_trains_only_with_the_models_tokenizer(folder):
    write_jsonl(folder / "texts.jsonl", [{"text": chat[1]["content"]} for chat in conversations(99)])
    tiny_tokenizer(backwards=True).save_pretrained(folder / "backwards")
    run = ["causal_lm", "variables.model=base", *QUIET, "max_duration=2ba", "save_folder=null", "autoresume=false"]
    run += ["variables.val_fraction=0.1"]
    for tokenizer in "base", "backwards", "bytes":
        commanded(
            folder,
            "pack",
            "texts.jsonl",
            f"{tokenizer}.h5",
            "--tokenizer",
            folder / tokenizer if tokenizer != "bytes" else tokenizer,
        )
        said = commanded(folder, "train", *run, f"variables.path={tokenizer}.h5", fails=tokenizer != "base")
        assert ("LanguagePerplexity" if tokenizer == "base" else "made with another tokenizer") in said


def test_loggers_get_the_config_metrics_and_generations(folder):
    def main():
        os.chdir(folder)
        generate = "callbacks.generate={prompts: [Peru], interval: 1ba, max_new_tokens: 3}"
        more = ["max_duration=2ba", "loggers.in_memory_logger={}", generate]
        more += ["variables.api_key=sesame", "train_loader.dataset.template_options={api_key: '${variables.api_key}'}"]
        trainer = build_trainer(load_config("sft", sft("logged", *more)[1:]))
        trainer.fit()
        logger = next(item for item in trainer.logger.destinations if isinstance(item, InMemoryLogger))
        return logger.hyperparameters, list(logger.data), logger.tables

    config, metrics, tables = on_ranks(1, main)[0]
    assert config["train_loader"]["dataset"]["path"] == "chats.jsonl"
    assert "sesame" not in repr(config)
    assert {"metrics/train/LanguagePerplexity", "metrics/train/TokenAccuracy"} <= set(metrics)
    assert "Peru" in tables["generations"]


def test_inspect_marks_the_loss_and_the_documents(folder):
    run = sft("inspected", "train_loader.dataset.shuffle=false", "--step=0")
    lines = commanded(folder, "inspect", *run).splitlines()
    assert lines[2].startswith("  document at 0: '<|im_start|>user\\nPeru<|im_end|>")
    assert lines[2].endswith("assistant\\n' loss['Lima<|im_end|>'] '\\n'")
    length = len(tiny_tokenizer().apply_chat_template(turns("Peru", "Lima"))["input_ids"])
    spans = json.loads(commanded(folder, "inspect", *run, "--json"))["spans"][0]
    assert (spans["documents"][0], spans["documents"][1][0], spans["loss"][0]) == (
        [0, length],
        length,
        [length - 6, length - 1],
    )
