"""Compilation happens once, says so, and survives a read-only install, a damaged cache or another numba."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gpuscope.jit import compiler, loop, native

LOOP = """
import logging, os, pathlib, sys
import numpy as np
import settings
from gpuscope.jit import loop

logging.basicConfig(level=logging.INFO, format="%(message)s")
FACTOR = settings.FACTOR

def scale(values):
    for at in range(len(values)):
        values[at] *= FACTOR

compiled = loop(scale, uses=[settings])
if "UPGRADE" in os.environ:
    pathlib.Path(settings.__file__).write_text(os.environ["UPGRADE"])
compiled(values := np.arange(3))
print(values, "numba" in sys.modules)
"""
ANNOUNCEMENT = "Compiling gpuscope's inner loops. Each is compiled only once.\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "loop.py").write_text(LOOP)
    (tmp_path / "__pycache__").touch()  # unlike permissions, this stops root from writing there too

    def run(factor, **environment):
        (tmp_path / "settings.py").write_text(f"FACTOR = {factor}")
        environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | environment
        command = [sys.executable, tmp_path / "loop.py"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        return done.stdout, done.stderr

    return run


def test_a_read_only_install_compiles_once_for_each_version_and_then_needs_no_numba(run, tmp_path):
    home = {"XDG_CACHE_HOME": str(tmp_path / "home"), "HOME": str(tmp_path / "home")}
    # Its old code must not be kept as that of the version that replaces it meanwhile.
    assert run(2, UPGRADE="FACTOR = 3", **home) == ("[0 2 4] True\n", ANNOUNCEMENT)
    assert run(3, **home) == ("[0 3 6] True\n", ANNOUNCEMENT)
    (kept,) = (tmp_path / "home").rglob("*.loop")
    kept.write_bytes(kept.read_bytes()[:-1])
    assert run(3, **home) == ("[0 3 6] True\n", ANNOUNCEMENT)
    assert run(3, **home) == ("[0 3 6] False\n", "")


def test_with_no_folder_to_write_to_it_still_runs(run, tmp_path):
    nowhere = str(tmp_path / "loop.py" / "home")
    assert run(2, XDG_CACHE_HOME=nowhere, HOME=nowhere) == ("[0 2 4] True\n", ANNOUNCEMENT)


def weigh(table, scale, negate, divisor):
    total = 0.0
    for row in range(table.shape[0]):
        for column in range(table.shape[1]):
            total += table[row, column] * (10 * row + column) * scale
    return int(-total if negate else total) // divisor


TABLE = np.arange(24).reshape(4, 6)


def test_each_layout_and_type_of_argument_gets_its_own_code():
    compiled = loop(weigh)
    for table in (TABLE, TABLE.T, TABLE[::-2, 1::3], TABLE.astype(np.int8), TABLE[:0]):
        for scalars in ((0.5, True, 2), (np.float64(1.5), np.False_, np.int32(-3))):
            assert compiled(table, *scalars) == weigh(table.astype(int), *scalars)


def test_an_exception_in_compiled_code_is_not_lost():
    with pytest.raises(RuntimeError, match="weigh raised an exception"):
        loop(weigh)(TABLE, 0.5, True, 0)


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(native, "parameters", lambda arguments: []), (compiler, "_LEAN", {"an_option_that_is_gone": True})],
    ids=["another way of calling", "no private options"],
)
def test_code_that_cannot_run_alone_runs_through_numba(module, name, value, monkeypatch, tmp_path):
    monkeypatch.setattr(module, name, value)
    monkeypatch.setattr("gpuscope.jit.cache.Entry._folders", lambda self: [tmp_path])
    assert loop(weigh)(TABLE, 0.5, True, 2) == weigh(TABLE, 0.5, True, 2)
    assert not list(tmp_path.iterdir())
