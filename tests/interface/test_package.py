import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import gpuscope
from gpuscope.samples import samples

ROOT = Path(__file__).parents[2]
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def modules():
    for package, folder in SETUP["package-dir"].items():
        for file in (ROOT / folder).rglob("*.py"):
            yield [*package.split("."), *file.relative_to(ROOT / folder).with_suffix("").parts], file


def imported_by(*arguments):
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gpuscope", *arguments], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


def test_every_package_is_installed():
    assert {".".join(name[:-1]) for name, _ in modules()} == set(SETUP["packages"])


@pytest.mark.parametrize("name", gpuscope.__all__)
def test_every_public_name_is_documented(name):
    assert getattr(gpuscope, name).__doc__
    assert f"`{name}" in (ROOT / "docs/reference/api.md").read_text()


def test_every_public_name_imports_without_torch():
    code = "import sys; sys.modules['torch'] = None; from gpuscope import *; print(record_routing.__name__)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.stdout == "record_routing\n", run.stderr


def test_help_imports_nothing_heavy():
    assert not imported_by("--help") & {"numpy", "pandas", "numba", "torch", "dash"}


def test_an_analysis_as_json_imports_only_what_it_uses():
    gpuscope.analyze(samples()["synthetic-moe-decode"])  # compiles the loops, if nothing has yet
    found = imported_by("analyze", samples()["synthetic-moe-decode"], "--json", "--no-cache")
    unused = {"rich", "rapidfuzz", "prometheus_client", "scipy.optimize", "scipy.stats", "http.server"}
    unused |= {f"gpuscope.{name}" for name in ("serving.planner", "serving.simulator", "collectors")}
    unused |= {"gpuscope.readers.inputs.configs"}
    unused |= {"numba", "pyarrow.lib"}  # importtime lists a refused import too, so pyarrow is named by a part
    assert "pandas" in found and not found & unused


def test_the_request_simulator_runs_without_numba():
    sample = samples()["cpu-moe-serving"]
    gpuscope.plan(sample, gpus=2)
    found = imported_by("plan", sample, "--gpus", "2", "--json")
    assert "gpuscope.serving.events" in found and "numba" not in found


def test_a_scan_can_start_before_pandas_is_imported():
    code = "import sys, gpuscope.results.loading, gpuscope.readers.kineto; print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_analysing_imports_neither_torch_nor_dash():
    found = imported_by("analyze", samples()["synthetic-moe-decode"])
    assert "pandas" in found and not found & {"torch", "triton", "dash", "plotly", "distributed"}
