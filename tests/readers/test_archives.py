"""Archives, zstd and standard input give what the files in them give."""

import gzip
import io
import json
import shlex
import sys
import tarfile
import tempfile
import zipfile

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import gpuscope
from gpuscope import InputError, readers
from gpuscope.cli import app
from gpuscope.readers import cache, limits
from gpuscope.readers.job.captures import SeveralCapturesError
from gpuscope.samples import samples


@pytest.fixture(autouse=True)
def nothing_left(tmp_path, monkeypatch):
    (spare := tmp_path / "spare").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(spare))
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(spare.iterdir())


def trace(rank, start=0):
    kernel = {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": start, "dur": 5 + rank}
    events = [kernel | {"args": {"device": 0, "stream": 7, "correlation": 1}}]
    return json.dumps({"distributedInfo": {"rank": rank}, "traceEvents": events}).encode()


RANKS = {"run/rank0.json": trace(0), "run/rank1.json": trace(1)}


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, compression=""):
    """A pair in the place of content is a link's type and target."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (member.type, member.linkname), content = content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def saved(data, name="run.bin"):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(data)
    return name


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def durations(recording):
    return dict(zip(recording.ops["rank"], recording.ops.duration_ns, strict=True))


def refusal(*paths, **options):
    with pytest.raises(InputError) as caught:
        gpuscope.load(paths, **options)
    assert "spare" not in str(caught.value)
    return caught.value


PACKERS = {
    "zip": zipped,
    "tar": tarred,
    "tar.gz": lambda files: tarred(files, "gz"),
    "tar.bz2": lambda files: tarred(files, "bz2"),
    "tar.xz": lambda files: tarred(files, "xz"),
    "tar.zst": lambda files: zstd(tarred(files)),
    "tar.gz in zip": lambda files: zipped({"run.tgz": tarred(files, "gz")}),
    "zst in zip": lambda files: zipped({f"{name}.zst": zstd(data) for name, data in files.items()}),
    "Windows zip": lambda files: zipped({name.replace("/", "\\"): data for name, data in files.items()}),
}


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize("piped", [False, True])
def test_each_kind_gives_its_ranks_and_no_cache_entry(kind, piped, monkeypatch):
    pipe(monkeypatch, data := PACKERS[kind](RANKS))
    before = set(cache.folder().glob("*"))
    recording = gpuscope.load("-" if piped else saved(data))
    assert durations(recording) == {0: 5000, 1: 6000}
    assert recording.source == ("standard input" if piped else "run.bin")
    assert set(cache.folder().glob("*")) == before


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstd, lambda data: zstd(data[:9]) + zstd(data[9:])])
def test_one_trace_by_name_or_piped(pack, monkeypatch):
    pipe(monkeypatch, data := pack(trace(1)))
    assert durations(gpuscope.load("-")) == durations(gpuscope.load(saved(data))) == {1: 6000}


def test_a_run_folder_zipped_on_macos_gives_what_the_folder_gives():
    folder = samples()["cpu-moe-serving"]
    files = {f"run/{file.name}": file.read_bytes() for file in folder.iterdir() if file.is_file()}
    extra = [f"{above}run/._{name[4:]}" for name in files for above in ("", "__MACOSX/")]
    name = saved(zipped(files | dict.fromkeys([*extra, ".DS_Store"], b"\0\5\26\7")), "run.zip")
    packed, plain = (json.dumps(gpuscope.analyze(each).to_dict()) for each in (name, folder))
    assert packed == plain.replace(json.dumps(str(folder)), '"run.zip"')


def test_an_archive_for_each_node(tmp_path):
    for node in (0, 1):
        (tmp_path / f"node{node}").mkdir()
        saved(zipped({"trace.json": trace(node)}), f"node{node}/traces.zip")
    sources = [each.source for each in readers.load(["node*/traces.zip"]).traces]
    assert sources == ["node0/traces.zip/trace.json", "node1/traces.zip/trace.json"]
    assert "traces.zip" in refusal("node0").remedy


@pytest.mark.parametrize("name", ["both.zip", "-"])
def test_recordings_in_one_archive_can_each_be_named(name, monkeypatch):
    data = zipped({"before/rank0.json": trace(0), "after/rank0.json": trace(0, 10**9)})
    pipe(monkeypatch, data)
    saved(data, "both.zip")
    error = refusal(name)
    assert isinstance(error, SeveralCapturesError)
    picks = shlex.split(" ".join(error.captures))
    assert picks == [f"{name}/before", f"{name}/after"]
    for each in (*picks, *error.captures.values(), f"{name}/aft*"):
        assert durations(gpuscope.load(each)) == {0: 5000}
    assert ("put -- before" in error.remedy) == (name == "-")
    assert refusal(f"{name}/other").source == f"{name}/other"


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_no_member_leaves_the_folder(pack, tmp_path):
    name = saved(pack({"../" * 30 + f"{tmp_path}/rank0.json": trace(0), f"{tmp_path}/rank1.json": trace(1)}))
    assert durations(gpuscope.load(name)) == {0: 5000, 1: 6000}
    assert not list(tmp_path.glob("rank*"))


def test_links_are_named_and_never_followed(tmp_path):
    outside = str(tmp_path / saved(trace(2), "outside.json"))
    links = {"run/rank2.json": (tarfile.SYMTYPE, outside), "run/rank3.json": (tarfile.LNKTYPE, outside)}
    through = {"run/up": (tarfile.SYMTYPE, str(tmp_path)), "run/up/written": b"x"}
    recording = gpuscope.load(saved(tarred(RANKS | links | through)))
    assert recording.ranks == [0, 1]
    assert not (tmp_path / "written").exists()
    [message] = recording.health.query("code == 'skipped_file'").message
    assert "run.bin/run/rank2.json, run.bin/run/rank3.json" in message


def test_messages_name_the_archive_and_the_member():
    recording = gpuscope.load(saved(zipped(RANKS | {"run/run.json": b"{"})))
    [message] = recording.health.query("code == 'unreadable_run_file'").message
    assert message.startswith("run.bin/run/run.json could not be read")
    assert refusal(saved(zipped({"run/rank0.json": b""}))).source == "run.bin/run/rank0.json"


@pytest.mark.parametrize(
    "data",
    [
        zipped(RANKS)[:-30],
        zipped(RANKS)[:60] + bytes(9) + zipped(RANKS)[69:],
        tarred(RANKS)[:600],
        tarred(RANKS)[:1024],
        tarred(RANKS)[:1100],
        tarred(RANKS)[:1024] + b"x" + tarred(RANKS)[1025:],
        tarred(RANKS, "gz")[:-6],
        zstd(tarred(RANKS)[:1024]) + zstd(tarred(RANKS)[1024:])[:-9],
    ],
    ids=len,
)
def test_a_damaged_archive_never_passes_for_fewer_ranks(data):
    error = refusal(saved(data))
    assert error.source.startswith("run.bin")
    assert "damaged" in error.cause


def test_an_encrypted_archive():
    data = bytearray(zipped(RANKS))
    data[data.index(b"PK\1\2") + 8] |= 1
    assert refusal(saved(data)).cause == "the archive is encrypted"


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize(
    ("limit", "value", "cause"),
    [("MEMBERS", 1, "1 members"), ("EXPANDED_BYTES", len(trace(0)) + 9, "expands")],
)
def test_limits_count_all_members_together(pack, limit, value, cause, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    assert cause in refusal(saved(pack(RANKS))).cause


def test_an_interrupt_leaves_nothing():
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gpuscope.load(saved(zipped(RANKS)), progress=interrupt)


def test_standard_input_that_cannot_be_read(monkeypatch):
    pipe(monkeypatch, b"")
    assert str(refusal("-")).startswith("standard input: it is empty")
    assert "only once" in refusal("-", "-").cause
    assert "only once" in refusal("-", eager="-").cause
    assert "only once" in CliRunner().invoke(app, ["diff", "-", "-"]).exception.cause
    pipe(monkeypatch, b"{}")
    assert refusal("-").source == "standard input"
    monkeypatch.setattr(sys, "stdin", type("Terminal", (), {"isatty": lambda self: True})())
    assert "terminal" in refusal("-").cause
