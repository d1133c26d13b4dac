"""The Parquet cache."""

import os
import subprocess
import sys
from dataclasses import fields

import pytest
from readers.samples import content, event, kernel, ranked, rows, step, text

from gpuscope.readers import cache, parsing
from gpuscope.trace import Table


@pytest.fixture
def path(tmp_path):
    (tmp_path / "t.json").write_bytes(text())
    return tmp_path / "t.json"


class Reader:
    parses = 0

    def parse(self, path):
        self.parses += 1
        return parsing.parse(path)

    def __call__(self, path):
        return cache.cached(path, self.parse)


@pytest.fixture
def reader():
    return Reader()


def entries():
    return sorted(cache.folder().iterdir())


def everything(trace):
    def plain(value):
        if isinstance(value, Table):
            return {name: (c.dtype, c.flags.writeable, c.tolist()) for name, c in value.columns().items()}
        return value

    return {field.name: plain(getattr(trace, field.name)) for field in fields(trace)}


def test_a_second_look_gives_the_same_without_parsing(path, reader):
    events = [
        *step(),
        kernel("nccl", 50, 1, 4, **{"Collective name": "send"}),
        event("cuda_sync", "Context Sync", 1, 1, correlation=5),
        kernel("impossible", 1, -1),
    ]
    path.write_bytes(ranked(1, events=events) + text([], synthetic=True))
    first, second = reader(path), reader(path)
    assert list(map(everything, second)) == list(map(everything, first))
    assert all(content(first[0]).values()) and first[0].findings and first[1].synthetic
    assert reader.parses == 1
    assert len(entries()) == 1


def test_an_edit_that_keeps_size_and_time_is_seen(path, reader):
    reader(path)
    before = path.stat()
    path.write_bytes(text().replace(b"softmax", b"sigmoid"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows(reader(path)[0], "ops", "name")[-1] == "sigmoid"


def test_a_file_that_changes_while_it_is_read_is_not_kept(path):
    def parse(path):
        traces = parsing.parse(path)
        path.write_bytes(text([]))
        return traces

    cache.cached(path, parse)
    assert not cache.folder().exists()


def test_a_large_file_is_kept_only_once_its_time_can_show_a_change(path, reader, monkeypatch):
    monkeypatch.setattr(cache, "_SAMPLE_BYTES", 100)
    now = path.stat().st_mtime_ns
    monkeypatch.setattr(cache.time, "time_ns", lambda: now + 10**9)
    reader(path)
    assert not cache.folder().exists()
    monkeypatch.setattr(cache.time, "time_ns", lambda: now + 3 * 10**9)
    reader(path)
    assert len(entries()) == 1


@pytest.mark.parametrize("changed", ["readers/kineto/record.py", "trace/model.py"])
def test_new_code_makes_a_new_entry(path, reader, tmp_path, monkeypatch, changed):
    (source := tmp_path / changed).parent.mkdir(parents=True)
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "readers" / "cache" / "__init__.py"))
    monkeypatch.setattr(cache, "code_version", cache.code_version.__wrapped__)
    for version in ("old", "old", "new"):
        source.write_text(version)
        reader(path)
    assert reader.parses == 2


def test_an_entry_cannot_depend_on_the_rules():
    script = """
import pkgutil, sys
from gpuscope.readers.formats import FORMATS
assert all(callable(pkgutil.resolve_name(each.reader)) for each in FORMATS)
print(*{m.split(".")[1] for m in sys.modules if "gpuscope." in m})
"""
    used = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(used) == {"errors", "jit", "readers", "threads", "trace"}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-99], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
    ids=["emptied", "cut", "one bit"],
)
def test_a_damaged_entry_is_rebuilt_in_silence(path, reader, capfd, damage):
    expected = everything(reader(path)[0])
    (entry,) = entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert everything(reader(path)[0]) == everything(reader(path)[0]) == expected
    assert (reader.parses, entries(), capfd.readouterr()) == (2, [entry], ("", ""))


def test_the_least_recently_used_entry_goes_first(path, reader, monkeypatch):
    paths = [path.with_name(f"{name}.json") for name in "abc"]
    for each in paths:
        each.write_bytes(text())
    for age, each in enumerate(paths[:2]):
        older = set(cache.folder().glob("*"))
        reader(each)
        (entry,) = set(entries()) - older
        os.utime(entry, (age, age))
    monkeypatch.setattr(cache, "MOST_BYTES", entry.stat().st_size * 5 // 2)
    for each in (paths[0], paths[2], paths[0]):
        reader(each)
    assert (reader.parses, len(entries()), entry.exists()) == (3, 2, False)


def test_many_ranks_do_not_each_look_through_the_cache(path, reader, monkeypatch):
    trimmed = []
    monkeypatch.setattr(cache, "_trim", trimmed.append)
    for rank in range(5):
        (each := path.with_name(f"{rank}.json")).write_bytes(ranked(rank))
        reader(each)
    assert (len(entries()), trimmed) == (5, [cache.folder()])


def test_what_a_killed_writer_left_is_removed(path, reader):
    cache.folder().mkdir(parents=True)
    for name in ("old.part", "live.part"):
        (cache.folder() / name).touch()
    os.utime(cache.folder() / "old.part", (0, 0))
    reader(path)
    assert [entry.name for entry in cache.folder().glob("*.part")] == ["live.part"]


def test_an_unusable_cache_folder_costs_nothing(path, reader, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: path / "under a file")
    assert len(reader(path)[0].ops) == 3


def test_two_processes_fill_and_trim_one_cache(path):
    script = """if True:
        import sys
        from gpuscope.readers import cache, read_file
        print(flush=True)
        sys.stdin.read()
        for turn in range(40):
            cache.MOST_BYTES = 1 << 20 if turn % 3 else 0
            assert read_file(sys.argv[1])[0].ops.correlation.tolist() == [1, 2, 3]
            cache._trim(cache.folder())
        """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        for child in (first, second):
            child.stdout.readline()
        for child in (first, second):
            child.stdin.close()
    assert (first.returncode, second.returncode, entries()) == (0, 0, [])
