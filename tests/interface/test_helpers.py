"""Many small ranks are shared with helper processes, which changes no result."""

import sys
import tempfile
from dataclasses import replace

import psutil
import pytest
from simulator import SAMPLE, simulate

import gpuscope
from gpuscope import workers
from gpuscope.readers.cache import answers
from gpuscope.replay import local


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    simulate(replace(SAMPLE, ranks=4, layers=2, steps=3)).write(folder)
    (folder / "rank0.json").rename(folder / "z.json")  # so that ranks and files come in different orders
    (folder / "rank2b.json").write_text("")  # falls to a helper
    return folder, gpuscope.analyze(gpuscope.load(folder, cache=False)).to_dict()


@pytest.fixture
def helpers(monkeypatch):
    started, spawn = [], workers.spawn

    def noted(*arguments):
        started.append(spawn(*arguments))
        return started[-1]

    monkeypatch.setattr(workers, "spawn", noted)
    monkeypatch.setattr(local, "cores", lambda: 3)
    monkeypatch.setattr(local, "_TRACES_A_PROCESS", 1)
    return started


def test_helpers_do_their_share_and_end(job, helpers, monkeypatch, tmp_path):
    # As in a notebook that has moved to a folder with a script named like a library.
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", tmp_path, *sys.path])
    read, read_groups = [], local.readers.read_groups

    def noted(groups, *rest):
        read.extend(file.name for group in groups for file in group)
        return read_groups(groups, *rest)

    monkeypatch.setattr(local.readers, "read_groups", noted)
    answers.incomplete.clear()
    seen = []
    recording = gpuscope.load(job[0], cache=False, progress=lambda *counts: seen.append(counts))
    assert gpuscope.analyze(recording).to_dict() == job[1]
    assert (read, seen[0], seen[-1]) == (["rank1.json", "rank2.json", "z.json"], (0, 5), (5, 5))
    assert answers.incomplete.is_set()
    assert [process.poll() is not None for process, _ in helpers] == [True, True]


def test_a_killed_helper_changes_nothing(job, helpers):
    recording = gpuscope.load(job[0], cache=False, progress=lambda *_: helpers[0][0].kill())
    assert gpuscope.analyze(recording).to_dict() == job[1]


def test_a_killed_helper_leaves_no_temporary_file(job, helpers, monkeypatch, tmp_path):
    def interrupt(*_):
        tempfile.mkdtemp(dir=psutil.Process(helpers[0][0].pid).environ()["TMPDIR"])
        raise KeyboardInterrupt

    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with pytest.raises(KeyboardInterrupt):
        gpuscope.load(job[0], cache=False, progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_progress_counts_each_file(job):
    seen = []
    gpuscope.load(job[0], cache=False, progress=lambda *counts: seen.append(counts))
    assert seen == [(done, 5) for done in range(6)]
