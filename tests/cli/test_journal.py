"""The journal, and the commands that read it: `diff`, `replay` and `inspect`."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml
from stand_ins import stand_in_for_gpus
from support import ROOT, commanded, invoke, write_h5
from test_docs import blocks

from loaderspec._journal import Journal
from loaderspec.config import load_config
from loaderspec.config.data import eval_loaders, train_loader

OWN_CODE = """
import json, os, signal, torch
from composer import Callback
from composer.utils import dist
from loaderspec.specs._runtime import cursor_of

class Meddler(Callback):
    '''Does what the environment says, so that no setting explains it.'''

    def batch_start(self, state, logger):
        self.step = int(state.timestamp.batch)
        if os.environ.get("KILL_AT") == str(self.step):
            os.kill(os.getpid(), signal.SIGKILL)
        if "ROWS_TO" in os.environ:
            with open(os.environ["ROWS_TO"], "a") as file:
                print(json.dumps([self.step, cursor_of(state.dataloader).step.indices.tolist()]), file=file)

    def after_train_batch(self, state, logger):
        if os.environ.get("FLIP_AT") == f"{self.step} on {dist.get_global_rank()}":
            gradients = [item.grad for name, item in state.model.named_parameters() if name.endswith("mix.1.weight")]
            getattr(gradients[0], "_local_tensor", gradients[0]).view(-1).view(torch.int32)[0] ^= 1
"""


def tokens_in(name):
    return {"name": "tokens", "dataset": {"path": f"{name}.h5", "max_seq_len": 8}}


def mixture_of(stages=None, **weights):
    specs = {name: tokens_in(name) for name in weights}
    return {"name": "mixture", "dataset": {"specs": specs, "weights": weights, "stages": stages}}


@pytest.fixture
def folder(tmp_path):
    for seed, (name, rows) in enumerate({"a": 50, "b": 21, "c": 33, "held": 4}.items()):
        write_h5(
            tmp_path / f"{name}.h5", data=np.random.default_rng(seed).integers(1, 30, 8 * rows + 1, dtype=np.uint8)
        )
    (tmp_path / "meddling.py").write_text(OWN_CODE)
    write_config(tmp_path)
    return tmp_path


def write_config(folder, **changes):
    config = {
        "run_name": "one",
        "max_duration": "8ba",
        "global_train_batch_size": 6,
        "device_train_microbatch_size": 2,
        "bit_exact": True,
        "model": {"name": "tiny_gpt", "vocab_size": 32, "d_model": 8, "n_heads": 1, "n_layers": 1, "dropout": 0.3},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.1}},
        "callbacks": {"meddling:Meddler": {}},
        "train_loader": mixture_of(a=2, b=1),
        "eval_loader": tokens_in("held"),
        "eval_interval": "3ba",
        "save_folder": "runs/{run_name}",
        "save_interval": "4ba",
        "autoresume": True,
        "progress_bar": False,
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(config | changes, sort_keys=False))


def train(folder, *overrides, ranks=1, fsdp=None, **variables):
    def before():
        os.environ.update(variables)
        if fsdp:
            stand_in_for_gpus(fsdp)

    sharding = ["fsdp_config.state_dict_type=sharded"] if fsdp else []
    return commanded(folder, "train", "run.yaml", *overrides, *sharding, ranks=ranks, before=before)


def diff(first, second):
    result = invoke("diff", first, second, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == (found["step"] is not None)
    return found


def diff_with_one(folder, name):
    return diff(folder / "runs/one", folder / "runs" / name)


def replay(folder, step, run="runs/one", ranks=1):
    return json.loads(commanded(folder, "replay", run, "--step", step, "--json", ranks=ranks))


def inspect(folder, *arguments):
    return json.loads(commanded(folder, "inspect", "run.yaml", *arguments, "--json"))


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("fsdp", [None, 1, 2])
@pytest.mark.slow_except("None")
def test_the_walk_through(tmp_path, fsdp):
    page = ROOT / "docs/journal.md"
    subprocess.run([sys.executable, "-c", *blocks(page, "py")], cwd=tmp_path, check=True)
    (tmp_path / "run.yaml").write_text(*blocks(page, "yml"))
    pack, first, again, second, compare = (shlex.split(line)[1:] for line in blocks(page, "bash")[0].splitlines())
    commanded(tmp_path, *pack)
    train(tmp_path, *first[4:], ranks=int(first[2]), fsdp=fsdp)
    spiked, run = Journal(tmp_path / "runs/spike").starts[0].steps["loss"], contents(tmp_path / "runs")
    assert spiked[35] > 1.5 * max(spiked[30:35])

    (tmp_path / again[-1]).write_text(listed := commanded(tmp_path, *again[:-2]))
    assert "data, gradients and weights came back" in listed and contents(tmp_path / "runs") == run
    assert sorted(re.findall(r"^(\w+ \d+)  # loss .*crawl.h5.*[#$%&]", listed, re.M)) == [
        f"crawl {n}" for n in range(280, 286)
    ]

    overrides = [item.replace("-rank0.pt", "") if fsdp else item for item in second[4:]]
    train(tmp_path, *overrides, ranks=int(second[2]), fsdp=fsdp)
    mended = Journal(tmp_path / "runs/spike").starts[-1].steps["loss"]
    assert len(mended) == 14 and max(mended) < 1.1 * max(spiked[30:35])
    found = diff(*(tmp_path / run for run in compare[1:]))
    assert (found["step"], found["cause"], list(found["settings"])) == (35, "data", ["exclude_rows"])
    assert "part at step 35" in invoke("diff", *(tmp_path / run for run in compare[1:])).stdout
    assert replay(tmp_path, 41, "runs/spike/rolled-back-1")["matches"]


@pytest.mark.parametrize(("ranks", "fsdp", "rank"), [(1, None, 0), (2, None, 0), (2, None, 1), (2, 1, 0), (2, 2, 1)])
@pytest.mark.slow_except("1-None-0", "2-None-1")
def test_diff_finds_one_flipped_bit_with_its_step_and_module(folder, ranks, fsdp, rank):
    train(folder)
    train(folder, "run_name=two", ranks=ranks, fsdp=fsdp, FLIP_AT=f"5 on {rank}")
    found = diff_with_one(folder, "two")
    assert (found["step"], found["cause"], found["modules"]) == (5, "arithmetic", ["blocks.0.mix.1"])


@pytest.mark.parametrize(
    ("override", "step", "cause", "named"),
    [
        ("save_interval=3ba", None, None, None),
        ("max_duration=5ba", None, None, None),
        ("optimizer.lr=0.02", 0, "setting", "optimizer.lr"),
        ("skip_steps=[3]", 3, "skipped", "skip_steps"),
        ("skip_steps=[7]", 7, "skipped", "skip_steps"),
        ("train_loader.dataset.stages=[{start: 6ba, weights: {a: 0, b: 1}}]", 6, "data", "train_loader.dataset.stages"),
    ],
)
@pytest.mark.slow_except("save_interval*", "optimizer.lr*")
def test_a_setting_explains_a_parting_and_never_is_one(folder, override, step, cause, named):
    train(folder)
    train(folder, "run_name=two", override)
    found = diff_with_one(folder, "two")
    assert (found["step"], found["cause"]) == (step, cause)
    assert named is None or named in found["settings"]


def test_the_same_rows_with_other_values_are_other_data(folder):
    train(folder, "train_loader.dataset.shuffle=false")
    data = np.random.default_rng(1).integers(1, 30, 8 * 21 + 1, dtype=np.uint8)
    data[8 * 7 + 1] = 31
    write_h5(folder / "b.h5", data=data)
    assert "no longer what steps 0 to 7" in commanded(folder, "replay", "runs/one", "--step", 5, fails=True)
    train(folder, "run_name=two", "train_loader.dataset.shuffle=false")
    found = diff_with_one(folder, "two")
    assert (found["step"], found["cause"], found["differs"][0]) == (3, "data", "values")
    assert list(found["data"]) == ["source 1: content"]


@pytest.mark.slow
def test_without_bit_exact_ranks_do_not_part_and_a_replay_gives_their_losses(folder):
    write_config(folder, bit_exact=False, device_train_microbatch_size=None, global_train_batch_size=7)
    train(folder, ranks=3)
    train(folder, "run_name=two")
    assert diff_with_one(folder, "two")["step"] is None
    found = replay(folder, 6), replay(folder, 6, ranks=2)
    for each in found:
        assert each["matches"] and each["loss"] == pytest.approx(each["recorded_loss"], rel=1e-5)
        assert np.mean([row["loss"] for row in each["rows"]]) == pytest.approx(each["loss"], rel=1e-5)
    assert [row["row"] for row in found[0]["rows"]] == [row["row"] for row in found[1]["rows"]]
    train(folder, "run_name=three", "optimizer.lr=0.5")
    assert diff(folder / "runs/two", folder / "runs/three")["cause"] == "setting"


def test_it_survives_a_kill_and_a_torn_step(folder):
    train(folder)
    with pytest.raises(EOFError):
        train(folder, "run_name=two", KILL_AT="7")
    assert diff_with_one(folder, "two")["compared"] == [0, 6]
    [steps] = (folder / "runs/two/journal").rglob("steps-*")
    steps.write_bytes(steps.read_bytes()[:-3])
    assert diff_with_one(folder, "two")["compared"] == [0, 5]
    train(folder, "run_name=two", ranks=2)
    assert [diff_with_one(folder, "two")[key] for key in ("step", "compared", "is_exact")] == [None, [0, 7], True]
    first, second = (start.facts for start in Journal(folder / "runs/two").starts)
    assert (first["world_size"], second["world_size"], second["first_step"], second["changed"]) == (1, 2, 4, {})
    assert second["versions"]["torch"] and second["devices"] and second["loader"]["fingerprint"]["rows"] == 71


def test_the_steps_that_a_resume_has_replaced_can_still_be_compared_and_replayed(folder):
    write_config(folder, max_duration="12ba", save_interval="2ba")
    with pytest.raises(EOFError):
        train(folder, KILL_AT="8")
    for name in "ep0-ba8-rank0.pt", "ep0-ba6-rank0.pt", "latest-rank0.pt":
        (folder / "runs/one" / name).unlink()
    train(folder, "optimizer.lr=0.1")
    found = diff(first := folder / "runs/one/journal/start-0001", folder / "runs/one")
    assert (found["step"], found["differs"], found["settings"]) == (4, ["weights"], {"optimizer.lr": [0.01, 0.1]})
    assert replay(folder, 7, first)["matches"]


@pytest.mark.slow
def test_it_is_kept_in_a_bucket(folder, bucket):
    train(folder)
    train(folder, f"save_folder={bucket.url}/run", "max_duration=5ba")
    train(folder, f"save_folder={bucket.url}/run", ranks=2)
    found = json.loads(commanded(folder, "diff", "runs/one", f"{bucket.url}/run", "--json"))
    assert (found["step"], found["compared"]) == (None, [0, 7])
    again = replay(folder, 6, f"{bucket.url}/run")
    assert again["matches"] and "ba5" in again["checkpoint"]


@pytest.mark.slow
def test_inspect_skip_steps_and_replay_stay_right_across_every_change(folder):
    shared = {"bit_exact": False, "skip_steps": [2, 9, 17], "save_num_checkpoints_to_keep": 1}
    stages = [{"start": "560tok", "weights": {"c": 1, "b": 4}}]
    (folder / "bad.txt").write_text("a 3\n")
    for changes in [
        {"max_duration": "4ba", "train_loader": tokens_in("a")},
        {
            "max_duration": "7ba",
            "train_loader": mixture_of(a=1, b=1),
            "strict_resume": False,
            "exclude_rows": "bad.txt",
        },
        {
            "max_duration": "11ba",
            "train_loader": mixture_of(a=1, b=1),
            "global_train_batch_size": 5,
            "exclude_rows": "bad.txt",
        },
        {
            "max_duration": "20ba",
            "train_loader": mixture_of(stages, c=3, b=1),
            "strict_resume": False,
            "exclude_rows": "bad.txt",
        },
    ]:
        write_config(folder, **shared, **changes)
        foreseen = inspect(folder, "--step", 19)["rows"]
        train(folder, ROWS_TO=str(folder / "rows.jsonl"))
        with (folder / "bad.txt").open("a") as file:
            file.write(f"b {changes['max_duration'][:-2]}\n")
    trained = dict(map(json.loads, (folder / "rows.jsonl").read_text().splitlines()))
    assert sorted(set(range(20)) - set(trained)) == [2, 9, 17] and trained[19] == foreseen
    write_config(folder, **shared, **changes | {"strict_resume": True})
    for step in 1, 5, 8, 11, 19:
        assert inspect(folder, "--step", step)["rows"] == trained[step]
    assert inspect(folder, "--step", 9)["skipped"]
    assert [change["step"] for change in inspect(folder)["steered"]] == [4, 7, 11, 15]
    found, shown = replay(folder, 18), inspect(folder, "--step", 18)
    assert found["matches"] and found["checkpoint"] is None and found["loss"] == found["recorded_loss"]
    assert sorted((row["source"], row["row"]) for row in found["rows"]) == sorted(
        zip(shown["sources"], shown["source_rows"])
    )
    assert "skipped step 9" in commanded(folder, "replay", "runs/one", "--step", 9, fails=True)


def test_inspect_shows_the_stages_and_how_often_each_source_repeats(folder):
    stages = [{"start": "0.5dur", "weights": {"a": 0, "b": 1}}, {"start": "3840tok", "weights": {"a": 1, "b": 0}}]
    write_config(folder, max_duration="100ba", train_loader=mixture_of(stages, a=2, b=1))
    facts = inspect(folder)
    assert [(stage["step"], stage["shares"]["b"]) for stage in facts["stages"]] == [(0, 0.333333), (50, 1), (80, 0)]
    assert facts["sources"]["a"] == {"rows": 50, "drawn": 320, "passes": 6.4}
    assert "source b: 21 rows, 280 drawn by the end, 13.33 passes" in commanded(folder, "inspect", "run.yaml")


def test_inspect_foresees_a_stage_in_tokens_after_skipped_steps(folder):
    loader = mixture_of([{"start": "200tok", "weights": [0, 1]}], a=1, b=0)
    write_config(folder, train_loader=loader, skip_steps=["1-2", 2, 8], max_duration="10ba")
    foreseen = [inspect(folder, "--step", step)["rows"] for step in (6, 7, 9)]
    train(folder, ROWS_TO=str(folder / "rows.jsonl"))
    trained = dict(map(json.loads, (folder / "rows.jsonl").read_text().splitlines()))
    assert foreseen == [trained[step] for step in (6, 7, 9)] and max(trained[6]) < 50 <= min(trained[7])


def test_inspect_refuses_rows_that_training_would(folder):
    for text, said in ("aa 3", "Did you mean 'a'"), ("a 3 4", "line 1: 'a 3 4' is no row"):
        (folder / "bad.txt").write_text(text)
        assert said in commanded(folder, "inspect", "run.yaml", "exclude_rows=bad.txt", fails=True)


def test_the_commands_without_a_model_take_stages_with_times(folder):
    write_config(folder, train_loader=mixture_of([{"start": "0.5dur", "weights": [0, 1]}], a=2, b=1))
    assert "OK" in commanded(folder, "verify", "run.yaml")
    assert "Recommended" in commanded(folder, "bench", "run.yaml", "--seconds", 0)


def test_val_fraction_holds_out_the_same_rows_as_sources_come_and_go(folder):
    def held_out_after_training(loader, steps):
        write_config(
            folder, train_loader=loader, val_fraction=0.2, eval_loader=None, max_duration=steps, strict_resume=False
        )
        train(folder)
        config = load_config(str(folder / "run.yaml"))
        dataset = eval_loaders(config, train_loader(config).spec)["eval"].dataset
        return {tuple(dataset[index]["input_ids"].tolist()) for index in range(len(dataset))}

    with contextlib.chdir(folder):
        first, second = (
            held_out_after_training(tokens_in("a"), "3ba"),
            held_out_after_training(mixture_of(b=1, a=1), "6ba"),
        )
    assert first < second and len(first) == 10
    assert "the only dataset is now source a" in inspect(folder)["steered"][0]["change"]


def test_the_step_that_spoils_the_weights_can_be_replayed(folder):
    write_config(folder, optimizer={"name": "sgd", "lr": 1e30}, algorithms={})
    step = int(re.search(r"Step (\d+) has left", commanded(folder, "train", "run.yaml", fails=True))[1])
    found = replay(folder, step)
    assert found["matches"] and len(found["rows"]) == 6


@pytest.mark.slow
def test_replay_starts_its_own_ranks_and_finds_code_beside_the_yaml(folder):
    (folder / "exp").mkdir()
    for name in "run.yaml", "meddling.py":
        shutil.move(folder / name, folder / "exp")
    commanded(folder, "train", "exp/run.yaml")
    command = [sys.executable, "-m", "loaderspec", "replay", "runs/one", "--step", "0", "-n", "2", "--json"]
    assert json.loads(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)["matches"]


def test_what_is_no_journal_is_named(folder):
    train(folder)
    result = invoke("diff", folder / "runs/one", folder)
    assert result.exit_code == 2 and "has no journal" in result.stderr
    assert "has steps 0 to 7" in commanded(folder, "replay", "runs/one", "--step", 8, fails=True)
    assert diff(folder / "runs/one/journal", folder / "runs/one")["step"] is None
    assert f"relative to {folder}" in commanded(folder / "runs", "replay", "one", "--step", 0, fails=True)
    [facts] = (folder / "runs/one/journal").rglob("start.json")
    for text, said in ('{"version": 2}', "Upgrade loaderspec"), ("[]", "not as a run wrote it"):
        facts.write_text(text)
        assert said in invoke("diff", folder / "runs/one", folder / "runs/one").stderr


def test_diff_imports_no_torch(folder):
    train(folder)
    code = "import sys; from loaderspec.cli import main; main(sys.argv[1:], standalone_mode=False)"
    check = f"import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); {code}"
    said = subprocess.run(
        [sys.executable, "-c", check, "diff", "runs/one", "runs/one"], cwd=folder, capture_output=True
    )
    assert said.stdout.decode().splitlines() == ["The runs agree in steps 0 to 7, to the bit.", "False"]
