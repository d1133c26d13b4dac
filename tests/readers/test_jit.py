"""Compilation happens once, says so, and survives a read-only install or a damaged cache."""

import os
import subprocess
import sys

import pytest

LOOP = """
import logging, sys
import numpy as np
import settings
from gpuscope.jit import jit

logging.basicConfig(level=logging.INFO, format="%(message)s")
FACTOR = settings.FACTOR

def scaled(values):
    return values * FACTOR

scaled.__module__ = __name__ = "gpuscope.loop"
sys.modules[__name__] = sys.modules["__main__"]
print(jit(scaled, uses=[settings])(np.arange(3)))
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


def test_a_read_only_install_compiles_once_for_each_version(run, tmp_path):
    home = {"XDG_CACHE_HOME": str(tmp_path / "home"), "HOME": str(tmp_path / "home")}
    assert run(2, **home) == ("[0 2 4]\n", ANNOUNCEMENT)
    (index,) = (tmp_path / "home").rglob("*.nbi")
    assert run(3, **home) == ("[0 3 6]\n", ANNOUNCEMENT)
    index.write_bytes(index.read_bytes()[:40])
    assert run(3, **home) == ("[0 3 6]\n", ANNOUNCEMENT)
    assert run(3, **home) == ("[0 3 6]\n", "")


def test_with_no_folder_to_write_to_it_still_runs(run, tmp_path):
    nowhere = str(tmp_path / "loop.py" / "home")
    assert run(2, XDG_CACHE_HOME=nowhere, HOME=nowhere) == ("[0 2 4]\n", ANNOUNCEMENT)


WITHOUT = """
import numba
from numba.core import caching, cpu, runtime
{removal}
from gpuscope.jit import jit

def double(value):
    return 2 * value

compiled = jit(double, allocates=False)
{repair}
print(compiled(21), sum(compiled.stats.cache_hits.values()))
"""


# numba uses most of these itself, so they are put back or renamed, as a release would do.
@pytest.mark.parametrize(
    ("removal", "repair"),
    [
        ("kind = caching.FunctionCache; del caching.FunctionCache", "caching.FunctionCache = kind"),
        ("del runtime.rtsys", ""),
        ("key = caching.Cache._index_key; del caching.Cache._index_key", "caching.Cache._index_key = key"),
        (
            "caching.Cache.load_overload = caching.Cache._load_overload; del caching.Cache._load_overload",
            "compiled.targetctx.refresh()",
        ),
        (
            "del cpu._options_mixin._nrt, cpu._options_mixin.no_cfunc_wrapper",
            "assert not {'_nrt', 'no_cfunc_wrapper'} & set(compiled.targetoptions)",
        ),
    ],
    ids=["FunctionCache", "rtsys", "_index_key", "_load_overload", "options"],
)
def test_a_private_name_that_numba_lacks_costs_not_even_the_cache(removal, repair, tmp_path):
    (tmp_path / "loop.py").write_text(WITHOUT.format(removal=removal, repair=repair))
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, tmp_path / "loop.py"]
    outputs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    assert outputs == ["42 0\n", "42 1\n"]
