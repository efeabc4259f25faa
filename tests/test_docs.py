"""The docs' examples run."""

import json
import os
import re
import shlex

import pytest
import report
import yaml
from chatting import save_tiny_model
from support import ROOT, commanded, on_ranks

from loaderspec.config._load import load_config

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path):
    def main():
        os.chdir(tmp_path)
        exec("\n".join(blocks(page, "python")), {"__name__": "example"})

    on_ranks(1, main)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "yaml")], ids=lambda text: text[:12])
def test_yaml_examples_pass_the_checks(text, tmp_path):
    base = {"max_duration": 1, "global_train_batch_size": 1, "model": {"name": "tiny_gpt"}}
    base["train_loader"] = {"name": "tokens", "dataset": {"path": "x"}}
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(base | yaml.safe_load(text)))
    assert load_config(str(tmp_path / "a.yaml")).keys() >= yaml.safe_load(text).keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_fine_tuning_walk_through_runs_on_a_tiny_model(tmp_path):
    """A model that starts from nothing needs a higher learning rate, and more steps."""
    page = ROOT / "docs/fine-tuning.md"
    (write_data, ask), [script] = blocks(page, "py"), blocks(page, "bash")
    setting, *commands = script.splitlines()
    run = re.sub(r"variables.model=\S+", f"variables.model={save_tiny_model(tmp_path / 'tiny')}", setting)
    longer = ["optimizer.lr=0.01", "max_duration=25ep", "save_interval=25ep", "eval_interval=0", "progress_bar=false"]

    def execute(code):
        os.chdir(tmp_path)
        exec(code, {})

    on_ranks(1, execute, write_data)
    for command in commands:
        _, name, *arguments = shlex.split(command.replace("$RUN", shlex.split(run)[0].removeprefix("RUN=")))
        if name == "train":
            commanded(tmp_path, name, *arguments[2:], *longer, ranks=int(arguments[1]))
        else:
            commanded(tmp_path, name, *arguments)
    on_ranks(1, execute, ask)


def test_the_contents_list_every_page_and_the_reference_every_dataset_and_model():
    listed = re.findall(r"\]\((.*)\)", (ROOT / "docs/README.md").read_text())
    assert {(ROOT / "docs" / name).resolve() for name in listed} == {page for page in PAGES if page.stem != "README"}
    for package in "datasets", "models":
        named = re.findall(rf"^::: .*{package}\.(\w+)", (ROOT / f"docs/reference/{package}.md").read_text(), re.M)
        assert sorted(named) == sorted(path.stem for path in (ROOT / "src/loaderspec" / package).glob("[a-z]*.py"))


def test_the_readmes_speeds_are_the_recorded_ones():
    results = json.loads((ROOT / "benchmarks/results.json").read_text())
    assert report.headline_table(results) in (ROOT / "README.md").read_text()


def test_the_tutorials_yaml_and_commands_run(tmp_path):
    page = ROOT / "docs/tutorial.md"
    (tmp_path / "rings.py").write_text("\n".join(blocks(page, "python")[:2]))
    (tmp_path / "rings.yaml").write_text(*blocks(page, "yml"))
    for command in blocks(page, "bash")[0].splitlines():
        commanded(tmp_path, *command.replace("-n 2 ", "").split()[1:], ranks=1 + ("-n 2" in command))
    rows = map(json.loads, (tmp_path / "logits.jsonl").read_text().splitlines())
    assert sum((row["prediction"] > 0) == row["row"] % 2 for row in rows) > 95
