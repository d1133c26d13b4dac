"""Nsight Systems exports and reports."""

import gzip
import os
import shlex
import sqlite3
from contextlib import closing

import pytest
from readers import samples
from readers.exports import EPOCH, KERNEL, NONE, RUNTIME, STRINGS, export, kernel, launch, on_device, on_host
from readers.samples import codes

from gpuscope.errors import InputError
from gpuscope.readers import load, read_file
from gpuscope.trace import Device, OpKind, SpanKind, SyncKind

GEMM = STRINGS[1]


def rows(trace, table, *columns):
    return samples.rows(trace, table, *columns, origin=EPOCH)


@pytest.fixture
def exported(tmp_path):
    def read(**tables):
        (trace,) = read_file(export(tmp_path / "a #1?.db", **tables), cache=False)
        return trace

    return read


def test_every_kind_of_op(exported):
    shape = {"gridX": 4, "gridY": 2, "gridZ": 1, "blockX": 128, "blockY": 1, "blockZ": 1}
    usage = {"registersPerThread": 64, "staticSharedMemory": 24, "dynamicSharedMemory": 1000}
    trace = exported(
        CUPTI_ACTIVITY_KIND_KERNEL=[kernel(100, 200, 1, **shape, **usage), kernel(150, 160, 9, streamId=8)],
        CUPTI_ACTIVITY_KIND_MEMCPY=[on_device(300, 310, 2, bytes=64, copyKind=1, srcKind=0, dstKind=2)],
        CUPTI_ACTIVITY_KIND_MEMSET=[on_device(400, 401, 3, bytes=8, memKind=2)],
        CUPTI_ACTIVITY_KIND_GRAPH_TRACE=[on_device(500, 900, 4, graphId=6)],
    )
    unshaped = (None,) * 4
    assert rows(trace, "ops") == [
        (100, 200, GEMM, OpKind.KERNEL, 0, 7, 1, 8, 128, 64, 1024, None),
        (150, 160, GEMM, OpKind.KERNEL, 0, 8, 9, *unshaped, None),
        (300, 310, "Memcpy HtoD (Pageable -> Device)", OpKind.COPY, 0, 7, 2, *unshaped, 64),
        (400, 401, "Memset (Device)", OpKind.MEMSET, 0, 7, 3, *unshaped, 8),
        (500, 900, "CUDA graph 6", OpKind.GRAPH, 0, 7, 4, *unshaped, None),
    ]
    assert rows(trace, "calls") == [(10, 20, "cudaLaunchKernel", 51, 1, None)]
    assert (trace.environment["format"], codes(trace)) == ("nsight", [])


def test_processes_keep_their_own_ids_and_gpus(tmp_path):
    path = export(
        tmp_path / "job.sqlite",
        CUPTI_ACTIVITY_KIND_KERNEL=[kernel(100, 200, 1, 50, deviceId=1), kernel(300, 400, 1, 60)],
        CUPTI_ACTIVITY_KIND_RUNTIME=[launch(10, 20, 1, 50), launch(30, 40, 1, 60)],
        TARGET_INFO_GPU=[{"id": n, "name": f"G{n}", "smCount": 100 + n, "maxWarpsPerSm": 64} for n in (0, 1)],
        TARGET_INFO_CUDA_DEVICE=[{"pid": 50, "cudaId": 1, "gpuId": 0}, {"pid": 60, "cudaId": 0, "gpuId": 1}],
    )
    first, second = load([path], cache=False).traces
    assert (first.rank, rows(first, "ops", "start"), rows(first, "calls", "start")) == (0, [300], [30])
    assert (second.rank, rows(second, "ops", "start"), rows(second, "calls", "start")) == (1, [100], [10])
    assert first.devices == {0: Device("G1", 101, threads_per_sm=2048)}
    assert second.devices == {1: Device("G0", 100, threads_per_sm=2048)}


def test_a_wait_finds_the_latest_earlier_record_of_its_event(exported):
    def row(correlation, stream, event):
        return on_device(0, 0, correlation, streamId=stream, eventId=event)

    trace = exported(
        CUPTI_ACTIVITY_KIND_CUDA_EVENT=[row(2, 8, 1), row(3, 9, 1), row(5, 10, 1)],
        CUPTI_ACTIVITY_KIND_SYNCHRONIZATION=[
            *(row(4, 7, 1), row(6, NONE, 1), row(7, NONE, 2), row(8, 7, NONE), row(9, NONE, NONE))
        ],
    )
    assert rows(trace, "syncs") == [
        (4, SyncKind.STREAM_WAIT, 0, 7, 9, 3),
        (6, SyncKind.EVENT, 0, None, 10, 5),
        (7, SyncKind.EVENT, 0, None, None, None),
        (8, SyncKind.STREAM, 0, 7, None, None),
        (9, SyncKind.DEVICE, 0, None, None, None),
    ]


def test_newer_schemas_name_the_awaited_record(exported):
    def row(correlation, serial):
        return on_device(0, 0, correlation, eventId=1, eventSyncId=serial)

    trace = exported(
        CUPTI_ACTIVITY_KIND_CUDA_EVENT=[row(2, 11), row(3, 12)],
        CUPTI_ACTIVITY_KIND_SYNCHRONIZATION=[row(4, 11), row(5, 13)],
    )
    assert rows(trace, "syncs", "event_correlation") == [2, None]


def test_nvtx_ranges_that_differ_only_in_their_counters_are_alike(exported):
    suffixes = [
        "seq = 3, op_id = 9, sizes = [[2]], input_op_ids = [(7,0)]",
        "seq = 41, op_id = 10, sizes = [[2]], input_op_ids = [(9,0), (0,-1)]",
        "seq = 42, op_id = 11, sizes = [[5]], input_op_ids = []",
    ]
    ranges = [on_host(at, at + 1, eventType=59, text=f"Mul2, {each}") for at, each in enumerate(suffixes, 1)]
    trace = exported(NVTX_EVENTS=ranges, **{KERNEL: [kernel(100, 200, 1, demangledName=5)]})
    assert rows(trace, "spans", "name", "kind", "shapes") == [
        ("Mul2", SpanKind.OP, shapes) for shapes in ("[[2]]", "[[2]]", "[[5]]")
    ]


def test_nvtx(exported):
    ranges = [
        on_host(-5, 90, eventType=59, textId=4),
        on_host(1, 30, eventType=59, text="aten::mm, seq = 3, op_id = 9, sizes = [[2, 3], []]"),
        on_host(2, 25, eventType=60, text="nccl:all_reduce, op_id = 10"),
        on_host(3, None, eventType=34, text="a mark"),
        on_host(4, None, eventType=59, text="left open"),
    ]
    trace = exported(NVTX_EVENTS=ranges, **{KERNEL: [kernel(100, 200, 1, demangledName=5)]})
    assert rows(trace, "spans", "start", "end", "name", "kind", "shapes") == [
        (-5, 90, "decode", SpanKind.ANNOTATION, None),
        (1, 30, "aten::mm", SpanKind.OP, "[[2, 3], []]"),
        (2, 25, "nccl:all_reduce", SpanKind.ANNOTATION, None),
    ]
    assert rows(trace, "messages", "op", "collective") == [(0, "all_reduce")]
    assert codes(trace) == ["unpaired_events"]


def test_impossible_rows_are_set_aside(exported):
    bad = [
        kernel(0, 0, 2),
        kernel(50, 40, 3),
        kernel(50, None, 4),
        kernel("x", 1, 5),
        kernel(1, 2**63 - 1, 6),
    ]
    trace = exported(**{KERNEL: [kernel(100, 200, 1), *bad]})
    assert (rows(trace, "ops", "correlation"), codes(trace)) == ([1], ["impossible_ops"])


def test_columns_that_pandas_turned_into_floats(exported):
    trace = exported(**{KERNEL: [{key: float(value) for key, value in kernel(100, 200, 1).items()}]})
    assert rows(trace, "ops", "start", "end", "name", "correlation") == [(100, 200, GEMM, 1)]


def test_an_export_without_cuda_tables(exported):
    trace = exported(**{KERNEL: [], RUNTIME: []})
    assert (len(trace.ops), len(trace.calls), codes(trace)) == (0, 0, [])


def test_a_gzipped_export_under_any_name(tmp_path, read):
    trace = read(gzip.compress(export(tmp_path / "a").read_bytes()), "trace.json")
    assert rows(trace, "ops", "start", "end") == [(100, 200)]


def test_the_database_is_left_untouched(tmp_path):
    path = export(tmp_path / "a.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute("pragma journal_mode = wal")
    before = path.read_bytes(), tmp_path.stat().st_mtime_ns
    assert len(read_file(path, cache=False)[0].ops) == 1
    assert (path.read_bytes(), tmp_path.stat().st_mtime_ns) == before


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda data, at: data[:at], "truncated"),
        (lambda data, at: gzip.compress(data[:at])[:-8], "truncated"),
        (lambda data, at: data[:at] + b"\xff" * 4096 + data[at + 4096 :], "damaged_database"),
    ],
)
def test_the_rows_before_damage_are_kept(tmp_path, read, damage, code):
    data = export(tmp_path / "a", **{KERNEL: [kernel(n, n + 1, n) for n in range(1, 2001)]}).read_bytes()
    trace = read(damage(data, len(data) // 8192 * 4096))
    assert 500 < len(trace.ops) < 2000
    assert rows(trace, "ops", "start", "name") == [(n + 1, GEMM) for n in range(len(trace.ops))]
    assert codes(trace) == [code]
    assert KERNEL in trace.findings[0].message


@pytest.mark.parametrize("size", [50, 4096])
def test_a_database_with_no_event_left_is_refused(tmp_path, read, size):
    with pytest.raises(InputError, match="cut off"):
        read(export(tmp_path / "a").read_bytes()[:size])


@pytest.mark.parametrize(
    ("table", "cause"),
    [("users", "no Nsight"), ("rocpd_op", "RPD"), ("rocpd_event_1", "rocprofv3"), ("CANN_API", "Ascend")],
)
def test_other_databases_are_refused(exported, table, cause):
    with pytest.raises(InputError, match=cause):
        exported(**{"StringIds": [], KERNEL: [], RUNTIME: [], table: [{"id": 1}]})


def test_an_endless_view_is_not_read(tmp_path):
    path = export(tmp_path / "a", **{KERNEL: []})
    endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select max(i) as start from n"
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"create view {KERNEL} as {endless}")
    (trace,) = read_file(path, cache=False)
    assert (len(trace.ops), len(trace.calls)) == (0, 1)


@pytest.fixture
def report(tmp_path, monkeypatch):
    """A report in a folder of its own, with only `tmp_path` on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "my runs").mkdir()
    path = tmp_path / "my runs" / "decode.nsys-rep"
    path.write_bytes(b"NVIDIA Tegra Profiler Report\n")
    return path


def install_nsys(folder, script):
    (folder / "nsys").write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
    (folder / "nsys").chmod(0o755)


@pytest.mark.parametrize("name", ["decode.nsys-rep", "renamed.bin"])
def test_a_report_is_exported_through_nsys(report, tmp_path, name):
    made = shlex.quote(str(export(tmp_path / "made")))
    expected = 'test "$1 $2 $3 $6 ${8##*.}" = "export --type sqlite -o nsys-rep" -a -f "$8"'
    install_nsys(tmp_path, f'{expected} && cp {made} "$7"')
    report = report.rename(report.with_name(name))
    (trace,) = read_file(report, cache=False)
    assert (trace.source, rows(trace, "ops", "start", "end")) == (str(report), [(100, 200)])
    assert list(report.parent.iterdir()) == [report]


def test_without_nsys_the_command_is_given(report):
    with pytest.raises(InputError) as refusal:
        read_file(report)
    target = str(report.with_suffix(".sqlite"))
    command = ["nsys", "export", "--type", "sqlite", "--force-overwrite", "true", "-o", target, str(report)]
    assert shlex.split(refusal.value.remedy.split("`")[1]) == command


def test_a_failing_nsys_is_quoted(report, tmp_path):
    install_nsys(tmp_path, "echo 'made by a newer version' >&2; exit 3")
    with pytest.raises(InputError, match="made by a newer version"):
        read_file(report)


def test_a_report_beside_its_export_is_read_once(report):
    export(report.with_suffix(".sqlite"))
    run = load([report.parent])
    assert (len(run.traces), [finding.code for finding in run.findings]) == (1, ["second_copy"])
