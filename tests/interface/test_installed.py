"""What someone needs who installed gpuscope and has no clone."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli import app
from gpuscope.errors import EXTRAS, InputError
from gpuscope.samples import samples


def test_samples_are_copied_whole_and_replace_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = Path("traces/cpu-interference/interference.json")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert CliRunner().invoke(app, ["samples"], catch_exceptions=False).exit_code == 0
    assert mine.read_text() == "mine"
    assert {each.name for each in Path("traces").iterdir()} == set(samples())
    for file in samples()["synthetic-moe-decode"].iterdir():
        assert Path("traces/synthetic-moe-decode", file.name).read_bytes() == file.read_bytes()


def test_a_missing_sample_names_the_command(tmp_path):
    with pytest.raises(InputError, match="gpuscope samples"):
        gpuscope.load(tmp_path / "traces/synthetic-moe-decode")


def test_install_commands_name_what_the_extras_hold():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    plain = {
        name: [each.split(";")[0].replace("gpuscope[torch]", *extras["torch"]) for each in packages]
        for name, packages in extras.items()
        if name != "dev"
    }
    assert plain == EXTRAS


def test_a_command_that_loaded_triton_ends_quietly():
    pytest.importorskip("triton")
    code = "import triton.language; from gpuscope.cli import main; main()"
    run = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")


def test_a_gain_from_fewer_launches_names_them():
    sample = samples()["synthetic-moe-decode"]
    analysis = gpuscope.analyze(gpuscope.load(sample, config=sample / "config.json", context=4096))
    (int4,) = (each for each in analysis.recommendations if each.kind == "lower_weights")
    # Two in each of 12 layers.
    assert "24 kernels that quantise inputs go away" in " ".join(int4.assumptions)
