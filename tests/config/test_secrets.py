"""Secrets reach nothing that is written or shown, and text from data reaches the terminal as text."""

import io
import os
import sys
import tarfile

import pytest
from support import invoke, on_ranks

from loaderspec import DataError
from loaderspec._secrets import without_secrets

SECRET = "dummy-secret"
OWN_CODE = """
import composer, torch, warnings
from composer.models import ComposerClassifier
from loaderspec import DataloaderSpec

class Rows:
    def __init__(self, **login):
        vars(self).update(login)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.ones(2), index % 2

def rows(password: str = "", dsn: str = "", login: str = "", headers: dict | None = None, fails: bool = False):
    warnings.warn(f"Connecting with {password} {dsn} {login} {headers}")
    if fails:
        raise RuntimeError(f"Cannot connect with {password} {dsn} {login} {headers}")
    return DataloaderSpec(Rows(password=password, dsn=dsn, login=login), drop_last=False, shuffle=True)

class Notifier(composer.Callback):
    def __init__(self, address: str):
        self.address = address

def model(hf_token: str = ""):
    return ComposerClassifier(torch.nn.Linear(2, 2), 2)
"""
YAML = """
run_name: run
max_duration: 1ba
global_train_batch_size: 4
model: {name: "secretive:model"}
optimizer: {name: sgd, lr: 0.1}
train_loader: {name: "secretive:rows"}
loggers: {file: {filename: out/log.txt, overwrite: true}}
save_folder: out
autoresume: true
"""


@pytest.fixture
def run(tmp_path):
    """Runs a command in a process of its own, and returns its exit status and all that it has printed."""
    (tmp_path / "secretive.py").write_text(OWN_CODE)
    (tmp_path / "run.yaml").write_text(YAML)

    def main(arguments, variables):
        import warnings

        os.chdir(tmp_path)
        os.environ.update(variables)
        warnings.showwarning = lambda *given, **_: print(warnings.formatwarning(*given[:4]), file=sys.stderr)
        result = invoke(*arguments)
        return result.exit_code, result.output

    return lambda *arguments, **variables: on_ranks(1, main, arguments, variables)[0]


@pytest.mark.parametrize(
    "given",
    [
        "train_loader.dataset.password=%s",
        "train_loader.dataset.dsn=postgres://me:%s@127.0.0.1/rows",
        "train_loader.dataset.dsn=http://127.0.0.1/rows?sig=%s",
        "train_loader.dataset.headers={Authorization: %s}",
        "train_loader.dataset.login=${oc.env:LOGIN}",
        "train_loader.dataset.login=me:${oc.env:LOGIN}",
        "model.hf_token=%s",
        "train_loader.dataset.dsn=host=127.0.0.1 password=%s",
        "callbacks={'secretive:Notifier': {address: '${oc.env:ADDRESS}'}}",
    ],
)
def test_a_secret_is_in_no_file_and_no_line(tmp_path, run, given):
    def train(number, *more):
        secret = f"{SECRET}-{number}"
        return run(
            "train",
            "run.yaml",
            f"max_duration={number}ba",
            given.replace("%s", secret),
            *more,
            LOGIN=secret,
            ADDRESS=f"http://127.0.0.1/{secret}",
        )

    results = [train(1), train(2), train(3, "train_loader.dataset.fails=true"), run("export", "out", "exported")]
    assert [status for status, _ in results] == [0, 0, 1, 0], results
    assert [line for _, said in results for line in said.splitlines() if SECRET in line] == []
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []
    assert "train_loader" not in (tmp_path / "exported/config.yaml").read_text()


def test_a_recorded_config_runs_with_its_variable_and_asks_for_a_secret_that_was_written_out(tmp_path, run):
    given = "train_loader.dataset.login=${oc.env:LOGIN}", f"train_loader.dataset.password={SECRET}"
    assert run("train", "run.yaml", *given, LOGIN="someone")[0] == 0
    assert "login: ${oc.env:LOGIN}" in (tmp_path / "out/config.yaml").read_text()
    assert "train_loader.dataset.password" in run("train", "out/config.yaml", LOGIN="someone")[1]
    assert "LOGIN" in run("train", "out/config.yaml", given[1])[1]
    assert run("train", "out/config.yaml", given[1], LOGIN="someone")[0] == 0


def test_settings_that_only_sound_like_secrets_are_kept():
    settings = {"eos_token": "</s>", "max_tokens": 9, "text_key": "a", "tokenizer": "b", "token": True}
    settings |= {"password_file": "c", "path": "s3://bucket/a@b"}
    assert without_secrets(settings) == settings


def test_names_from_data_reach_the_terminal_as_text(tmp_path, run):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for row in range(4):
            archive.addfile(tarfile.TarInfo(f"{row}.x\x1b]0;title\x07\x9b"), io.BytesIO())
    loader = "train_loader={name: webdataset, dataset: {path: a.tar}}"
    status, said = run("inspect", "run.yaml", loader, "--step", "0")
    assert (status, set(said) & set("\x1b\x07\x9b")) == (0, set())
    assert r"x\x1b]0;title\x07" in said
    assert str(DataError("row\x1b[2J\r")) == r"row\x1b[2J\r"
