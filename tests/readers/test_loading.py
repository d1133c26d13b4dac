"""Folders, ranks and stages."""

import gzip
import subprocess
import sys

import pytest
from readers.exports import export
from readers.samples import T0, call, codes, event, kernel, ranked, rows, text

from gpuscope.errors import InputError
from gpuscope.readers import Claim, assign_ranks, load


@pytest.fixture
def folder(tmp_path):
    def fill(files):
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(data)
        return tmp_path

    return fill


def ranks(run):
    return {trace.source.rpartition("/")[2]: trace.rank for trace in run.traces}


def test_ranks_come_in_order(folder):
    files = {f"{name}.json": ranked(rank) for name, rank in zip("abcd", (2, 0, 3, 1), strict=True)}
    run = load([folder(files)])
    assert list(ranks(run).items()) == [("b.json", 0), ("d.json", 1), ("a.json", 2), ("c.json", 3)]
    assert codes(run) == []


def test_files_that_are_no_traces_are_passed_over(folder):
    others = {
        "run.json": b'{"format_version": 1}',
        "routing.parquet": b'PAR1 {"traceEvents": [ PAR1',
        "README.md": b'# Traces\nEach has "traceEvents".',
        "profiler_out_0.txt": b"Name  Self CPU %",
        "requests.jsonl.gz": gzip.compress(b'{"tokens": 1}\n' * 9),
        "DONE": b"",
        "._rank0.json": bytes(9),
    }
    run = load([folder(others | {"rank0.json": text()})])
    assert (ranks(run), codes(run)) == ({"rank0.json": 0}, [])


@pytest.mark.parametrize(
    "data",
    [b"", b'{"schemaVersion": 1, "devi', b'{"traceEvents": ' + b"[" * 999, b"\x1f\x8b junk", b"\x07junk"],
    ids=["empty", "cut in the header", "too deep", "bad gzip", "junk"],
)
def test_one_bad_file_costs_no_other_rank(folder, data):
    run = load([folder({"rank0.json": ranked(0), "rank1.json": data, "rank2.json": ranked(2)})])
    assert (ranks(run), codes(run)) == ({"rank0.json": 0, "rank2.json": 2}, ["skipped_file"])
    assert "rank1.json" in run.findings[0].message


def test_a_dangling_link_is_reported(folder):
    path = folder({"rank0.json": text()})
    (path / "rank1.json").symlink_to(path / "unmounted")
    assert codes(load([path])) == ["skipped_file"]


def test_two_processes_that_claim_one_rank_are_both_kept(folder):
    other = ranked(0, events=[event("cuda_runtime", "cudaLaunchKernel", 1, 1, 7, 7), kernel("k", 5, 5)])
    run = load([folder({"a.json": ranked(0), "b.json": other, "c.json": ranked(1)})])
    assert (ranks(run), codes(run)) == ({"a.json": 0, "c.json": 1, "b.json": 4}, ["duplicate_rank"])
    assert run.traces[2].environment["claimed_rank"] == "0"


def test_a_file_given_twice_is_read_once(folder):
    path = folder({"a.json": text()})
    assert ranks(load([path, path / "a.json"])) == {"a.json": 0}


def test_a_front_end_does_not_take_a_workers_rank(folder):
    run = load([folder({"async_llm.json": text([event("cpu_op", "x", 1, 1)]), "worker.json": text()})])
    assert (ranks(run), codes(run)) == ({"worker.json": 0, "async_llm.json": 1}, ["host_only_process"])


@pytest.mark.parametrize(
    "expected",
    [
        {"rank10.json": 10, "host_rank-2.pt.trace.json": 2},
        {"dp0_pp0_tp1_pcp0_dcp0_ep1_rank5.17.pt.trace.json": 5},
        {"9-TP-1-DP-0.trace.json": 1, "9-TP-0-DP-0.trace.json": 0},
        {f"9-TP-{tp}-PP-{pp}.trace.json": 2 * pp + tp for tp in (0, 1) for pp in (0, 1)},
        {"node2.json": 0, "node10.json": 1},
    ],
)
def test_ranks_from_names(folder, expected):
    assert ranks(load([folder({name: text(host_name=name) for name in expected})])) == expected


def test_replicas_that_each_count_from_zero():
    claims = [Claim(f"dp{dp}_pp0_tp{tp}.json", tp, 2) for dp in (1, 0) for tp in (0, 1)]
    assigned, findings = assign_ranks(claims)
    assert (assigned, [finding.code for finding in findings]) == ([2, 3, 0, 1], ["ranks_from_names"])


def test_a_merged_copy_is_not_read_beside_its_parts(folder):
    files = dict.fromkeys(["9-TP-0.trace.json", "merged-9.trace.json"], text())
    assert ranks(load([folder(files)])) == {"9-TP-0.trace.json": 0}


def test_the_stages_of_one_process_are_joined(folder):
    def stage(name, at):
        return text([call("cudaLaunchKernel", at, 1, 1), kernel(name, at + 2, 1, 1)])

    files = {"9-TP-0-DECODE.trace.json": stage("late", 900), "9-TP-0-EXTEND.trace.json": stage("early", 0)}
    (trace,) = load([folder(files)]).traces
    assert rows(trace, "ops", "name", "correlation") == [("early", 1), ("late", 2)]
    assert rows(trace, "calls", "correlation") == [1, 2]
    assert trace.environment["stretches"] == f"{T0},{T0 + 900_000}"


def test_a_folder_of_node_folders(folder):
    run = load([folder({"notes.txt": b"x", "node0/t.json": ranked(0), "node1/t.json": ranked(1)})])
    assert [trace.rank for trace in run.traces] == [0, 1]


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ({}, "absent", "no such file"),
        ({}, "", "holds no files"),
        ({"run.json": b"{}"}, "", "no file in the folder is a trace"),
        ({"run.json": b"{}", "rank0.json": b""}, "", "rank0.json: it is empty"),
    ],
)
def test_nothing_to_read(folder, files, given, cause):
    with pytest.raises(InputError, match=cause):
        load([folder(files) / given])


def test_reading_imports_neither_pandas_nor_torch(folder):
    path = folder({"a.json": text()})
    export(path / "b.sqlite")
    script = (
        "import sys; from gpuscope.readers import load\n"
        "for _ in 'cold', 'cached': assert all(load([each]).traces for each in sys.argv[1:])\n"
        "print({'pandas', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *path.iterdir()], text=True) == "set()\n"
