"""Files that are not valid JSON, or hold records that cannot be true."""

import gzip
import json

import pytest
from readers.samples import codes, content, event, kernel, ranked, rows, step, text

from gpuscope.errors import InputError
from gpuscope.readers.files import source

ORIGINAL = text()
FRAME = "modèle.py(3): forward".encode()


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'{"device": "cpu"}(12): run', '{"device": "cpu"}(12): run'),
        (b'say "hi", then "bye"', 'say "hi", then "bye"'),
        (b'5" disk', '5" disk'),
        (b'"quoted"', '"quoted"'),
        (b'{"a": 1, "b": [2]}', '{"a": 1, "b": [2]}'),
        (b"two\nlines", "two lines"),
        (rb"torch\cuda\utils.py(7): wait", r"torch\cuda\utils.py(7): wait"),
        (rb"torch\nn\functional.py(7): relu", r"torch\nn\functional.py(7): relu"),
        (b"C:\\work\\", "C:\\work\\"),
        (b"config.py(0): \xff\x01", "config.py(0): \ufffd\ufffd"),
        (b"\x1b[31mred", "\ufffd[31mred"),
    ],
)
def test_a_name_that_was_not_escaped(read, written, name):
    trace = read(ORIGINAL.replace(FRAME, written))
    assert rows(trace, "spans", "name", "end")[1] == (name, 50_500)
    assert rows(trace, "ops") == rows(read(ORIGINAL), "ops")
    assert codes(trace) == ["repaired_json"]


@pytest.mark.parametrize(
    "argument",
    [b'"x": inf', b'"x": -nan(ind)', b'"x": NaN', b'"x": ', b'"x": \xfe\x01 junk', b"", b'"x": ["a "b" c"]'],
)
def test_a_bad_argument_costs_nothing(read, argument):
    trace = read(ORIGINAL.replace(b'"correlation"', argument + b', "correlation"'))
    assert content(trace) == content(read(ORIGINAL))
    assert set(codes(trace)) <= {"repaired_json"}


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"\n    },", b"\n    }"), (b"\n    },", b",\n    },,"), (b"\n  ],", b",\n  ],"), (b"\n    },", b"}],")],
)
def test_stray_and_missing_punctuation(read, old, new):
    header, events = ranked(2).split(b'"traceEvents"')
    trace = read(header + b'"traceEvents"' + events.replace(old, new))
    assert (content(trace), trace.rank) == (content(read(ORIGINAL)), 2)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"traceEvents"', b'"INFO": ["said "stop" at {12:00]"],\n"traceEvents"'),
        (b'"traceName": "sample"', b'"traceName": "C:\\users\\a "b""'),
        (b'"world_size": 4', b'"world_size": 4, "pg_config": [{"pg_desc": \x01\xff}]'),
        (b'{\n  "schemaVersion"', b'STAGE: warm-up done\n{\n  "schemaVersion"'),
        (b'"traceEvents"', b'// edited\n"traceEvents"'),
    ],
)
def test_broken_metadata_costs_no_event_and_no_rank(read, old, new):
    trace, expected = read(ranked(2).replace(old, new)), read(ranked(2))
    assert content(trace) == content(expected)
    assert (trace.rank, trace.world_size, trace.devices) == (2, 4, expected.devices)
    assert codes(trace) == ["repaired_json"]


@pytest.mark.parametrize(
    "change",
    [
        {"ts": 0, "dur": 0},
        {"ts": 0},
        {"dur": -5},
        {"dur": 7_400_000_000_000_000},
        {"dur": 2 * 3600 * 10**6},
        {"ts": 18446744073709551},
        {"ts": 10**15},
        {"ts": None},
        {"dur": float("nan")},
        {"dur": "long"},
    ],
    ids=str,
)
def test_an_impossible_kernel_is_set_aside(read, change):
    trace = read(text([*step(), kernel("bad", 50, 1) | change]))
    assert content(trace) == content(read(ORIGINAL))
    assert codes(trace) == ["impossible_ops"]
    assert "1 device op " in trace.findings[0].message


def test_an_impossible_host_event_is_set_aside(read):
    trace = read(text([*step(), event("cpu_op", "bad", 5, -1)]))
    assert (content(trace), codes(trace)) == (content(read(ORIGINAL)), ["impossible_host_events"])


def test_a_hang_that_the_host_saw_is_kept(read):
    hours = 2 * 3600 * 10**6
    trace = read(text([kernel("hung", 0, hours), event("cuda_runtime", "cudaDeviceSynchronize", 1, hours)]))
    assert (rows(trace, "ops", "end"), codes(trace)) == ([hours * 1000], [])


def test_a_cut_at_any_byte_keeps_exactly_the_whole_events(read):
    records = [json.dumps(kernel(f"k{n}", n, 1, grid=[1, 2, 3])).encode() for n in range(3)]
    data = b'{"traceEvents": [' + b", ".join(records) + b"]}"
    ends = [data.index(record) + len(record) for record in records]
    for cut in range(ends[0], len(data) - 1):
        trace = read(data[:cut])
        assert rows(trace, "ops", "name") == [f"k{n}" for n, end in enumerate(ends) if end <= cut], cut
        assert codes(trace) == ["truncated"], cut


@pytest.mark.parametrize(
    "finish",
    [bytes, lambda cut: cut + bytes(5000), lambda cut: gzip.compress(cut)[:-8], gzip.compress],
    ids=["plain", "zeros after a crash", "half-written gzip", "whole gzip"],
)
def test_a_file_cut_inside_its_last_kernel(read, finish):
    trace = read(finish(ORIGINAL[: ORIGINAL.index(b"softmax")]))
    assert rows(trace, "ops") == rows(read(ORIGINAL), "ops")[:2]
    assert codes(trace) == ["truncated"]
    assert "after 10 whole events" in trace.findings[0].message


@pytest.mark.parametrize("ending", [b"\0\0\0\0\0\0\0\1", b"%sgarbage"])
def test_a_bad_gzip_ending_is_reported(read, ending):
    packed = gzip.compress(ORIGINAL)
    trace = read(packed[:-8] + ending.replace(b"%s", packed[-8:]))
    assert (content(trace), codes(trace)) == (content(read(ORIGINAL)), ["damaged_compression"])


@pytest.mark.parametrize(
    ("first", "last", "filler", "kept"),
    [
        (b'"k1"', b'"dur"', b"<<<<<<< merge", ["k0", "k2", "k3"]),
        (b'"k3"', b'"dur"', b"<<<<<<< merge", ["k0", "k1", "k2"]),
        (b'"k1"', b'"ph"', b'"k1", ', ["k0", "k3"]),
    ],
    ids=["inside a record", "inside the last", "between two"],
)
def test_a_hole_costs_only_the_records_it_touches(read, first, last, filler, kept):
    data = text([kernel(f"k{n}", n, 1) for n in range(4)])
    start = data.index(first)
    trace = read(data[:start] + filler + data[data.index(last, start) :])
    assert rows(trace, "ops", "name") == kept
    assert codes(trace) == ["unreadable_records"]


def test_a_zeroed_stretch_is_reported_even_where_the_rest_parses(read):
    data = text([kernel(f"k{n}", n, 1) for n in range(4)])
    start, end = (data.index(b'"stream"', data.index(name)) for name in (b"k0", b"k2"))
    trace = read(data[:start] + bytes(end - start) + data[end:])
    assert (rows(trace, "ops", "name"), codes(trace)) == (["k0", "k3"], ["zeroed_bytes"])


def test_a_zeroed_start_is_not_taken_for_utf32(read):
    trace = read(bytes(16) + ORIGINAL[16:])
    assert rows(trace, "ops", "name") == rows(read(ORIGINAL), "ops", "name")


def test_events_outside_the_list_are_reported(read):
    trace = read(ORIGINAL + json.dumps(kernel("stray", 1, 1)).encode())
    assert codes(trace) == ["unreadable_records"]


def test_damage_is_handled_alike_where_threads_divide_the_file(read, monkeypatch):
    # Each name holds what looks like the boundary between two events.
    events = [kernel("a }, {'b': 1} " + "x" * 300, n, 1, n, nested=[{"a": 1}, {"b": 2}]) for n in range(3000)]
    data = text(events).replace(b"'", b'"', 2000)
    expected = read(data)
    monkeypatch.setattr(source, "BLOCK_BYTES", 70_001)
    trace = read(data)
    assert (content(trace), trace.findings) == (content(expected), expected.findings)
    assert rows(trace, "ops", "correlation")[-2000:] == list(range(1000, 3000))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (bytes(4096), "empty"),
        (gzip.compress(b""), "empty"),
        (b'{"model_type": "qwen3_moe"}', 'no "traceEvents"'),
        (b'{"traceEvents": null}', 'no "traceEvents"'),
        (b"[1, 2, 3]", 'no "traceEvents"'),
        (bytes(range(256)), 'no "traceEvents"'),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04....", "zip archive"),
        (b"\x28\xb5\x2f\xfd....", "damaged from the start"),
        (b"\x1f\x8b\x08 not gzip at all", "damaged from the start"),
        (b'{"traceEvents": [{"ph": "X", "na', "before its first whole event"),
        (b'{"schemaVersion": 1, "devicePr', "before its first whole event"),
        (b'{"traceEvents": [{"ph" X}]}', "none of its records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_file_the_cause_and_a_remedy(read, data, cause):
    with pytest.raises(InputError) as refusal:
        read(data, "suspect.json")
    assert refusal.value.source.endswith("suspect.json")
    assert cause in refusal.value.cause
    assert refusal.value.remedy.endswith(".")
