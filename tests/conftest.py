import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from gpuscope.cli.startup import keep_freed_memory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # importing torch and numba makes many objects and no garbage
# The tests' matrices are tiny, and idle threads would spin on the other worker's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
keep_freed_memory()

# These hold no GPU test, and import Dash, Playwright or Dask, which a GPU machine may lack.
NO_GPU_TESTS = [Path(__file__).parent / name for name in ("dashboards", "interface/test_cluster.py")]


def pytest_ignore_collect(collection_path, config):
    return True if config.option.markexpr == "gpu" and collection_path in NO_GPU_TESTS else None


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Recording searches the heap for models, which would take seconds among all that earlier files left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    # `mktemp` would list every earlier test's folder.
    monkeypatch.setenv(
        "XDG_CACHE_HOME", tempfile.mkdtemp(prefix="cache-", dir=tmp_path_factory.getbasetemp())
    )


@pytest.fixture(scope="session")
def corpus():
    """Real traces that other people published. They are not part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip("no corpus of real traces beside the checkout")
    return folder


@pytest.fixture
def cuda():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
