"""Real traces against a plain reading by the standard library."""

import gzip
import json
import sqlite3
from contextlib import closing
from decimal import Decimal

from readers.samples import rows

from gpuscope.readers import read_file


def ops(path, *columns):
    traces = read_file(path, cache=False)
    assert [finding for trace in traces for finding in trace.findings] == [], path
    base = int(traces[0].environment.get("base_time_ns", 0))
    return sorted(row for trace in traces for row in rows(trace, "ops", *columns, origin=base))


def test_kineto_traces(corpus):
    paths = [p for p in corpus.rglob("*.json.gz") if p.stat().st_size < 400_000]
    documents = {path: json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal) for path in paths}
    traces = {path: each["traceEvents"] for path, each in documents.items() if "traceEvents" in each}
    assert traces
    for path, events in traces.items():
        expected = [
            (int(e["ts"] * 1000), int((e["ts"] + e["dur"]) * 1000), e["name"], e["args"]["correlation"])
            for e in events
            if e.get("cat", "").lower().removeprefix("gpu_") in ("kernel", "memcpy", "memset")
        ]
        assert ops(path, "start", "end", "name", "correlation") == sorted(expected), path


def test_nsight_exports(corpus):
    paths = list(corpus.rglob("*.sqlite.gz"))
    assert paths
    tables = {f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE")}
    for path in paths:
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(gzip.decompress(path.read_bytes()))
            present = tables & {name for (name,) in database.execute("select name from sqlite_master")}
            query = 'select start, "end", deviceId, streamId from '
            expected = [row for table in present for row in database.execute(query + table)]
        assert ops(path, "start", "end", "device", "stream") == sorted(expected), path
