"""A repeated command gives its earlier answer, but never a stale one."""

import builtins
import io
import os
import shutil
from pathlib import Path

import pytest
from readers.samples import ranked, text

import gpuscope
from gpuscope.readers import cache
from gpuscope.readers.cache import answers
from gpuscope.results import loading
from gpuscope.samples import samples


def put(file, data=b"{}"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    os.utime(file, (0, 0))
    return file


@pytest.fixture
def trace(tmp_path):
    return put(tmp_path / "a" / "b" / "run" / "node" / "rank0.pt.trace.json", text())


@pytest.fixture
def loads(monkeypatch):
    calls, load = [], loading.load
    monkeypatch.setattr(loading, "load", lambda *given, **options: calls.append(1) or load(*given, **options))
    return calls


def kept():
    return list(cache.folder().glob("*.answer"))


def test_only_the_same_question_is_answered_from_the_cache(command, trace, loads):
    questions = [("analyze", trace), ("analyze", trace, "--json"), ("whatif", trace, "--fuse")]
    first = [command(*each).out for each in questions]
    assert [command(*each).out for each in questions] == first
    assert len(loads) == len(set(first)) == 3


def test_no_cache_neither_reads_nor_writes(command, trace, loads):
    command("analyze", trace, "--no-cache")
    assert not cache.folder().exists()
    command("analyze", trace)
    command("analyze", trace, "--no-cache")
    assert len(loads) == 3


def test_a_damaged_answer_is_worked_out_again(command, trace):
    first = command("analyze", trace).out
    (entry,) = kept()
    entry.write_text("All is well.")
    assert command("analyze", trace).out == first


def test_neither_a_failure_nor_an_answer_without_a_rank_is_kept(command, trace):
    put(trace, ranked(0))
    broken = put(trace.with_name("rank1.pt.trace.json"), b"")
    assert [command("analyze", each).code for each in (broken, trace.parent)] == [2, 0]
    assert not kept()


def test_nor_is_one_without_a_graph_capture_that_may_yet_be_read(command, trace):
    put(trace, text().replace(b"cudaLaunchKernel", b"cudaGraphLaunch"))
    put(trace.parent / "capture_traces" / "graph_capture_rank_0.json", b"")
    assert "graph_capture_rank_0.json: it is empty" in command("analyze", trace.parent, "--json").out
    assert not kept()


def test_of_a_models_folder_only_the_configs_count(command, trace, tmp_path, monkeypatch):
    looked_at = []
    monkeypatch.setattr(answers, "answer_key", lambda question, paths: looked_at.extend(paths))
    config = put(tmp_path / "model" / "config.json")
    command("analyze", trace, "--config", config.parent)
    assert set(looked_at) == {trace, config}


def test_of_hidden_folders_only_a_killed_recordings_counts(trace):
    before = answers.answer_key("", [trace.parent])
    put(trace.parent / ".git" / "index").touch()
    assert answers.answer_key("", [trace.parent]) == before is not None
    keys = {before}
    for name in ("rank1.pt.trace.json.gz", ".saved.json"):
        put(trace.parent / ".recording" / "job" / name)
        keys.add(answers.answer_key("", [trace.parent]))
    assert len(keys - {None}) == 3


def test_answers_count_towards_the_bound(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 30)  # each has a checksum too
    for key in "abc":
        answers.remember(key, "0123456789")
    assert len(kept()) == 2


@pytest.mark.parametrize(
    "name",
    [
        *("rank0.pt.trace.json", "rank1.pt.trace.json", "rank0.nvml.parquet", "hf_quant_config.json"),
        *("../run.json", "../metrics.json", "../config.json", "../../other.trace.json"),
    ],
)
@pytest.mark.parametrize("whole_folder", [False, True])
def test_a_file_that_could_matter_changes_the_key(trace, name, whole_folder):
    paths = [trace.parent if whole_folder else trace]
    before = answers.answer_key("", paths)
    put(trace.parent / name)
    assert answers.answer_key("", paths) not in (before, None)


def test_a_saved_output_does_not(trace):
    before = answers.answer_key("", [trace])
    trace.with_name("out.json").write_text("{}")
    assert answers.answer_key("", [trace]) == before is not None


def test_code_and_tables_change_the_key(trace, tmp_path, monkeypatch):
    put(tmp_path / "site" / "tables" / "__init__.py", b"")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(answers, "_PACKAGES", ("tables",))
    keys = {answers.answer_key("", [trace])}
    for name in ("tables/data/gemm_perf.parquet", "tables/__init__.py", "pandas-9.dist-info/RECORD"):
        put(tmp_path / "site" / name)
        keys.add(answers.answer_key("", [trace]))
    assert len(keys - {None}) == 4


def test_what_could_change_unseen_has_no_key(trace, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    trace.touch()
    assert {answers.answer_key("", [each]) for each in (trace, tmp_path / "pipe", Path("-"))} == {None}


def test_the_key_covers_every_file_that_a_reader_looks_for(tmp_path, monkeypatch):
    run = shutil.copytree(samples()["synthetic-moe-decode"], tmp_path / "a" / "b" / "c" / "run")
    put(run / "run.json", b'{"format": 1, "environment": {"engine": "vllm"}, "settings": {}}')
    traces, seen = sorted(run.glob("*.gz")), set()

    def noting(function):
        return lambda path, *given, **options: seen.add(path) or function(path, *given, **options)

    with monkeypatch.context() as patch:
        for module, name in ((os, "stat"), (io, "open"), (builtins, "open")):
            patch.setattr(module, name, noting(getattr(module, name)))
        gpuscope.analyze(gpuscope.load(traces, cache=False))
    beside = {Path(each) for each in seen if str(each).startswith(str(tmp_path))} - set(traces)
    names = {each.name for each in beside if not each.is_dir() and each.parent not in traces}
    assert "run.json" in names and all(map(answers._BESIDE.fullmatch, names)), names
