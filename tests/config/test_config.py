import subprocess
import sys

import pytest
import torch
from support import invoke, no_warnings, spec_of

from loaderspec import DataError
from loaderspec.config._load import load_config
from loaderspec.config._names import built_ins
from loaderspec.config._signatures import live_signature
from loaderspec.config._yaml import RECIPES, read_yaml, resolved, to_yaml
from loaderspec.config.data import eval_loaders, train_loader

QUICKSTART = (RECIPES / "quickstart.yaml").read_text()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_duraton=3ba", "max_duraton: unknown key. Did you mean 'max_duration'"),
        ("train_loader.dataset.max_seq_length=3", "train_loader.dataset.max_seq_length: .*'max_seq_len'"),
        ("train_loader.name=token", "no dataset 'token'. Did you mean 'tokens'"),
        ("optimizer.lr=fast", "optimizer.lr: expected float"),
        ("algorithms.mixupp={}", "Did you mean 'mix_up'"),
        ("callbacks.speed_monitor.window=3", "'window_size'"),
        ("train_loader.dataset.features=hf", "expected Literal"),
        ("model={name: hf_causal_lm, dtype: half}", r"model.dtype: expected Literal\['float32'"),
        ("train_loader.dataset.path=[1]", "path: expected str"),
        ("load_object_store=s3", "load_object_store: expected"),
        ("fsdp_config.limit_gathers=true", "Did you mean 'limit_all_gathers'"),
        ("seed=true", "seed: expected"),
        ("seed=017", "base 8"),
        ("max_duration=3 epochs", "not a time"),
        ("run_name=${oc.decode:1}", "nothing is run"),
        ("run_name=${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ("run_name=${variables.gone}", "run_name"),
        ("run_name=${run_name}", "cycle"),
        ("model.name=nowhere:model", "Cannot load nowhere:model"),
        ("seed", "key.path=value"),
    ],
)
def test_a_mistake_is_named_with_its_path(override, message):
    with pytest.raises(DataError, match=message):
        load_config("quickstart", [override])


def test_overrides_reach_references():
    assert load_config("quickstart", ["variables.max_seq_len=9"])["eval_loader"]["dataset"]["max_seq_len"] == 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_yaml_from_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes(QUICKSTART.replace("\n", "\r\n").encode(encoding))
    assert load_config(str(tmp_path / "a.yaml")) == load_config("quickstart")


def bomb(item):
    lines = [f"  a{n}: &a{n} [{', '.join([item.format(n - 1)] * 9)}]" for n in range(1, 12)]
    return "variables:\n  a0: &a0 [x]\n" + "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (bomb("*a{}"), "expan"),
        (bomb("'${{variables.a{}}}'"), "expands past"),
        ("a: " + "[" * 5000, "nested more than"),
        ("a: !!python/object/apply:os.getcwd []", "never run"),
        ("seed: 1\nseed: 2", "duplicate key"),
        ("a:\n\tb: 1", "line 2.*spaces"),
        ("- a", "key: value"),
        ("# nothing", "is empty"),
    ],
    ids=range(8),
)
def test_unsound_files_are_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    result = invoke("train", tmp_path / "a.yaml")
    assert result.exit_code == 1
    with pytest.raises(DataError, match=message):
        load_config(str(tmp_path / "a.yaml"))


def test_text_stays_text_in_a_saved_config(tmp_path):
    config = {"run_name": "${not.a.reference}", "other": "1e3", "code": "017"}
    (tmp_path / "a.yaml").write_text(to_yaml(config))
    assert resolved(read_yaml(tmp_path / "a.yaml")) == config


@pytest.mark.parametrize("kind", ["dataset", "model", "optimizer", "scheduler", "algorithm", "callback", "logger"])
def test_signatures_read_from_source_match_the_real_ones(kind):
    assert built_ins(kind)
    for name, target in built_ins(kind).items():
        static, live = target.signature().parameters, live_signature(target.load()).parameters
        assert {key: item.required for key, item in static.items()} == {
            key: item.required for key, item in live.items()
        }, name


@pytest.mark.parametrize(
    "arguments", [["--help"], ["train", "--help"], ["train", "-n", "2", "quickstart", "model.oops=1"]]
)
def test_help_and_config_errors_import_neither_composer_nor_torch(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "loaderspec", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"composer", "torch"}
    assert result.returncode == ("quickstart" in arguments)


def split(train=True):
    return spec_of(torch.utils.data.random_split(range(40), [20, 20])[not train])


def test_nested_evaluation_specs_get_the_other_side_of_a_users_split():
    block = {"name": "mixture", "dataset": {"specs": [{"name": f"{__name__}:split"}], "weights": [1]}}
    config = {"seed": 1, "global_train_batch_size": 20, "train_loader": block, "eval_loader": block}
    training = train_loader(config)
    assert sorted([*training.peek(), *eval_loaders(config, training.spec)["eval"].peek()]) == list(range(40))


def test_an_override_of_a_variable_that_nothing_uses_is_refused():
    with pytest.raises(DataError, match="variables.valpath does nothing.*Did you mean 'variables.val_path'"):
        load_config("sft", ["variables.path=a", "variables.valpath=b"])
    with no_warnings():
        load_config("sft", ["variables.path=a", "variables.name=b", "run_name=${variables.name}"])


def test_all_faults_are_reported_at_once():
    with pytest.raises(DataError, match="(?s)4 faults.*sed.*not a time.*optimizer.lr.*dataset.pth"):
        load_config("quickstart", ["sed=1", "max_duration=long", "optimizer.lr=x", "train_loader.dataset.pth=a"])
    with pytest.raises(DataError, match="(?s)2 faults.*variables.path has no value.*load_path has no value"):
        load_config("causal_lm", ["load_path=???"])
