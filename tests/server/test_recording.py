import gzip
import inspect
import json
import re
import socket
from collections import Counter
from dataclasses import asdict
from itertools import pairwise

import pandas as pd
import pytest
import torch
import typer
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli.workload import workload
from gpuscope.collectors.marks.ranges import mark, step_mark
from gpuscope.collectors.recording.folder import new_run
from gpuscope.collectors.recording.recorder import Recorder
from gpuscope.errors import InputError
from gpuscope.reference_kernels.server.run import record
from gpuscope.reference_kernels.server.settings import Settings

OPTIONS = "--model tiny --device cpu --max-batch 2 --requests 6 --input-tokens 8 --output-tokens 6"


def invoke(*arguments):
    app = typer.Typer()
    app.command()(workload)
    return CliRunner().invoke(app, [*OPTIONS.split(), *map(str, arguments)], catch_exceptions=False)


def read(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def spans(trace, prefix):
    found = [event for event in trace["traceEvents"] if event["name"].startswith(prefix)]
    return sorted(found, key=lambda event: event["ts"])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded")
    (root / "placement.json").write_text("[0, 1, 1, 0, 0, 1, 1, 0]")
    return root / "run", invoke("-o", root / "run", "--placement", root / "placement.json", "--steps", 3)


def test_a_run_is_a_trace_a_rank_a_manifest_and_the_requests(recorded):
    folder, _ = recorded
    names = [f"rank{rank}.{kind}" for rank in (0, 1) for kind in ("pt.trace.json.gz", "routing.parquet")]
    assert sorted(file.name for file in folder.iterdir()) == [*names, "requests.parquet", "run.json"]
    manifest = json.loads((folder / "run.json").read_text())
    assert (manifest["format"], manifest["device"], manifest["profiled"]) == (1, "cpu", True)
    assert manifest["command"].startswith(
        "gpuscope workload -o run --model tiny --device cpu --placement place"
    )
    assert manifest["core_wait"] is None or 0 <= manifest["core_wait"] <= 1
    assert manifest["environment"]["torch"] == torch.__version__
    requests = pd.read_parquet(folder / "requests.parquet")
    assert requests.output_tokens.tolist() == requests.tokens.map(len).tolist()
    assert manifest["summary"]["ttft_ms"]["p50"] == pytest.approx(requests.ttft_ms.median())


def test_the_report_says_cpu_and_fits_80_columns(recorded):
    _, result = recorded
    *report, next_step = result.stdout.splitlines()
    assert report[0].startswith("CPU run")
    assert max(map(len, report)) <= 80
    assert next_step.startswith("Next: gpuscope analyze")
    assert "Starting" in result.stderr
    assert "Starting" not in result.stdout


def test_a_run_names_no_host_and_no_path(recorded):
    folder, _ = recorded
    trace = read(folder / "rank1.pt.trace.json.gz")
    del trace["traceEvents"]
    for text in (json.dumps(trace), (folder / "run.json").read_text()):
        assert not re.search(rf'host_name|"{re.escape(socket.gethostname())}"|[" ]/\w', text)


@pytest.mark.parametrize("rank", [0, 1])
def test_each_trace_has_the_asked_steps_with_roles_and_waits(rank, recorded):
    trace = read(recorded[0] / f"rank{rank}.pt.trace.json.gz")
    assert (trace["distributedInfo"]["rank"], trace["record_shapes"]) == (rank, 1)
    steps = [event["name"] for event in spans(trace, "gpuscope::step")]
    assert re.fullmatch(r"gpuscope::step phase=prefill tokens=\d+ requests=2", steps[0])
    assert steps[1:] == ["gpuscope::step phase=decode tokens=2 requests=2"] * 2
    marks = [event for event in spans(trace, "gpuscope::") if event["name"] not in steps]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 0.002 for a, b in pairwise(marks)), "marks are nested"
    counts = Counter(event["name"].removeprefix("gpuscope::") for event in marks)
    assert counts["attention"] == counts["router"] == 3 * 2
    assert counts["expert_gemm"] == 2 * counts["activation"] > 0
    assert counts["wait"] == len(spans(trace, "gloo:")) == len(spans(trace, "c10d::"))
    assert {"permute", "unpermute", "dense_gemm", "norm", "rope", "kv_write", "sampling"} < set(counts)


def test_the_run_is_analysed_across_ranks_with_its_routing(recorded):
    folder, _ = recorded
    analysis = gpuscope.analyze(folder)
    assert analysis.steps.phase.tolist() == ["prefill", "decode", "decode"] * 2
    assert analysis.collectives.matched == 3 * (2 * 3 + 1)
    assert set(analysis.path["rank"].dropna()) == {0, 1}
    assert not analysis.routing.assumed_contiguous
    # Each token chooses two experts in each of two layers.
    for rank, tokens in analysis.steps.groupby("rank").tokens.sum().items():
        routed = pd.read_parquet(folder / f"rank{rank}.routing.parquet")
        assert (routed.layer.tolist(), routed.tokens.map(sum).sum()) == ([0, 1] * 3, tokens * 2 * 2)


def test_both_pools_record_their_ends_of_the_kv_transfer(tiny, tmp_path):
    record(tmp_path, tiny(ranks=2, schedule="disaggregated", steps=1000))
    prefill, decode = (read(tmp_path / f"rank{rank}.pt.trace.json.gz") for rank in (0, 1))
    sent, received = spans(prefill, "gloo:send"), spans(decode, "gloo:recv")
    assert len(sent) == 7
    assert [e["args"]["Input Dims"] for e in sent] == [e["args"]["Input Dims"] for e in received]
    assert {event["name"].split()[1] for event in spans(prefill, "gpuscope::step")} == {"phase=prefill"}
    assert {event["name"].split()[1] for event in spans(decode, "gpuscope::step")} == {"phase=decode"}


def test_without_a_folder_it_prints_unprofiled_json():
    result = json.loads(invoke("--json", "--ranks", 1).stdout)
    assert (result["profiled"], result["device"], len(result["requests"])) == (False, "cpu", 6)
    assert result["summary"]["output_tokens"] == sum(len(row["tokens"]) for row in result["requests"])


def test_the_commands_defaults_are_the_settings_defaults():
    defaults = {name: parameter.default for name, parameter in inspect.signature(workload).parameters.items()}
    assert defaults == asdict(Settings()) | {"output": None, "as_json": False}


def test_an_earlier_run_is_never_overwritten(recorded):
    folder, _ = recorded
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(InputError, match="never overwritten"):
        record(folder, progress=pytest.fail)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    for folder in (tmp_path / "file", tmp_path / "file" / "run"):
        with pytest.raises(InputError, match="cannot be written"):
            record(folder, progress=pytest.fail)


def test_two_runs_cannot_claim_one_folder(tmp_path):
    with new_run(tmp_path), pytest.raises(InputError, match="never overwritten"), new_run(tmp_path):
        pytest.fail("the folder was claimed twice")


def test_bad_settings_leave_no_folder(tiny, tmp_path):
    with pytest.raises(InputError, match="needs a GPU"):
        record(tmp_path / "run", tiny(fused=True))
    assert not (tmp_path / "run").exists()


def test_the_recorder_keeps_only_its_window(tmp_path):
    recorder = Recorder(skip=3, steps=2, cuda=False)
    for step in range(8):
        recorder.reach(step)
        with step_mark("decode", step, 1), mark('a "quoted" name'):
            torch.ones(2)
    recorder.save(tmp_path / "trace.json.gz")
    trace = read(tmp_path / "trace.json.gz")
    assert [event["name"].split()[2] for event in spans(trace, "gpuscope::step")] == ["tokens=3", "tokens=4"]
    assert [event["cat"] for event in spans(trace, "gpuscope::a 'quoted'")] == ["user_annotation"] * 2
    assert mark("one") is mark("another"), "with no profiler, a mark should make nothing"


def test_an_export_that_silently_wrote_nothing_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", lambda self, path: None)
    with pytest.raises(InputError, match="missing or cut short"):
        Recorder(0, 1, cuda=False).save(tmp_path / "trace.json.gz")
    assert not list(tmp_path.iterdir())


def test_a_second_profiler_is_refused():
    with torch.profiler.profile(), pytest.raises(InputError, match="another profiler"):
        Recorder(0, 1, cuda=False)
