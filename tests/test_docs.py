"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "traces" / "README.md"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def commands():
    lines = (
        line for page in PAGES for b in blocks(page, "sh") for line in b.replace("\\\n", "").splitlines()
    )
    found = (re.match(r"(?:\.venv/bin/)?gpuscope (.*)", line) for line in lines)
    return sorted({shlex.join(shlex.split(each[1], comments=True)) for each in found if each})


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "traces").symlink_to(ROOT / "traces")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, clone):
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    run = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("line", [c for c in commands() if re.search(r"(?<!-o) traces/", c)])
def test_commands_on_the_samples_run(line, clone):
    outcome = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output


def test_every_command_and_flag_exists():
    known = get_command(app).commands
    for name, *words in (shlex.split(line.split(" -- ")[0]) for line in commands()):
        options = {flag for each in known[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= {*options, "--help"}, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_shows_real_output(clone):
    sample = "traces/synthetic-moe-decode"
    assert f"analyze {sample} --config {sample}/config.json --context 4096" in commands()
    report = repr(gpuscope.analyze(gpuscope.load(sample, config=f"{sample}/config.json", context=4096)))
    (shown,) = blocks(ROOT / "README.md", "text")
    assert shown.strip() == report.strip()
