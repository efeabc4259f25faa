"""The docs' examples run."""

import os
import re

import pytest
import yaml
from support import ROOT, on_ranks

from loaderspec.config._load import load_config

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
