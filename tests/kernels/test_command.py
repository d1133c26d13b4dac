import json
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from typer.testing import CliRunner

from gpuscope.cli import app
from gpuscope.errors import InputError

# Defined on first import under TRITON_INTERPRET, the kernels would stay interpreted for later tests.
import_module("gpuscope.reference_kernels.ops.fused")


def invoke(*arguments):
    return CliRunner().invoke(app, ["kernels", *arguments], catch_exceptions=False, env={"COLUMNS": "80"})


def test_json_lists_each_kernel_and_keeps_progress_apart():
    result = invoke("--arch", "sm80", "--tokens", "32", "--no-time", "--json")
    document = json.loads(result.stdout)
    assert (document["schema"], document["layer"]["dtype"], document["timings"]) == (1, "bfloat16", None)
    gemms = [k for k in document["kernels"] if k["kernel"] == "grouped_gemm_kernel"]
    assert [(k["variant"], k["tensor_core"]) for k in gemms] == [
        ("up 16x64", "mma.sync"),
        ("down 16x64", "mma.sync"),
    ]
    assert all(k["registers"] > 0 and 0 < k["occupancy"] <= 1 for k in document["kernels"])
    assert "Compiling for sm80, 9 of 9" in result.stderr


def test_the_table_says_what_it_leaves_out():
    text = invoke("--arch", "80", "--tokens", "32", "--no-time").stdout
    for expected in (
        "grouped_gemm up 16x64",
        "The GEMMs use mma.sync",
        "No kernel spills",
        "Nothing was timed",
    ):
        assert expected in text
    assert "The FP8 kernels need sm89" in text
    assert "Warning" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--arch", "hopper"], "--arch: 'hopper' is not a list of whole numbers"),
        (["--arch", "75"], "sm75 is not supported. Choose from 80, "),
        (["--tokens", ""], "--tokens: '' is not a list"),
        (["--tokens", "0,8"], "from 1 to 65536"),
        (["--experts", "4"], "--top-k: 8 is more than --experts, 4"),
        (["--time"], "PyTorch sees no NVIDIA GPU"),
    ],
)
def test_bad_options_are_explained(monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match=message):
        invoke(*arguments)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(InputError, match=r"triton is not installed.*pip install .* 'triton>="):
        invoke()


def test_the_interpreter_switch_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(InputError, match="TRITON_INTERPRET"):
        invoke()


def test_importing_the_command_loads_nothing_heavy():
    code = "import sys, gpuscope.cli.kernels; print(*{'torch', 'triton', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.strip() == b""
