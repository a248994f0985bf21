"""The manual: its tutorial runs, its reference is current, and its links lead somewhere."""

import importlib
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from tests.dlrm.runs import FLOWTT, job
from tests.processes import ROOT, job_environment

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def test_the_tutorial_runs_and_its_models_learn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall((ROOT / "docs/tutorial.md").read_text())
    program = "\n".join(text for kind, text in blocks if kind == "python")
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=job_environment(), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    # Always guessing "no click" gives 0.53, and seeds give 0.69 to 0.72.
    assert float(re.search(r"has not seen: (\S+)", result.stdout)[1]) > 0.65

    # The commands need only the file that the program has written.
    script = "".join(text for kind, text in blocks if kind != "python")
    printed = ""
    for line in script.replace("\\\n", "").splitlines():
        name, *arguments = shlex.split(line, comments=True)
        assert name == "flowtt"
        result = job(1, FLOWTT, *arguments)
        assert result.returncode == 0, result.stderr
        printed += result.stdout
    assert "The large tables are worth" in printed and "model = compress(model, ratio=100" in printed
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 10_001


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/api_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "run scripts/api_reference.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_the_benchmarks_that_pages_name_exist_and_import():
    named = {name for page in PAGES for name in re.findall(r"benchmarks[./](\w+)", page.read_text())}
    assert len(named) > 5
    for name in named:
        module = importlib.import_module(f"benchmarks.{name}")
        if hasattr(module, "__path__"):
            importlib.import_module(f"benchmarks.{name}.__main__")
