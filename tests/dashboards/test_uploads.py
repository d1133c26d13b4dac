"""Files that a browser sends: for a field, or as a run."""

import io
import json
import os
import shlex
import shutil
import time
from pathlib import Path

import pytest
from dashboard_runs import words
from readers.exports import export, kernel
from sketch import GEMM, queued
from werkzeug.test import Client

import gpuscope
from gpuscope.dashboards.app import create_app
from gpuscope.dashboards.guard import Guard
from gpuscope.dashboards.library import Library
from gpuscope.dashboards.views import VIEWS, draw
from gpuscope.dashboards.views.context import Context
from gpuscope.samples import samples

OURS = {"X-Requested-With": "gpuscope"}


@pytest.fixture
def own():
    return Library(cache=False)


@pytest.fixture
def browser(own, tmp_path_factory):
    return Client(create_app(own, tmp_path_factory.mktemp("uploads"), Guard()))


def send(browser, files, **query):
    data = [(io.BytesIO(content), name) for name, content in files]
    return browser.post("/upload", query_string=query, data={"file": data}, headers=OURS)


def test_a_field_gets_names_and_never_paths(own, browser):
    both = [("hf_quant_config.json", b"1"), ("config.json", b"2")]
    assert [send(browser, both, field="config").json["value"] for _ in "ab"] == [
        "config.json",
        "config.json (2)",
    ]
    config = own.files["config.json"]
    assert (config.read_text(), config.with_name("hf_quant_config.json").read_text()) == ("2", "1")
    assert own.without_folder(f"{config}: no") == "config.json: no"
    assert (
        send(browser, [("../a.csv", b""), ("b.csv", b"")], field="benchmarks").json["value"] == "a.csv/b.csv"
    )
    for field, files in (("arrivals", both), ("config", both[:1]), ("gpu", both[:1])):
        assert send(browser, files, field=field).status_code == 400
    assert not own.runs


def opened(own, browser, files):
    name = send(browser, files).json["run"]
    own.open(own.find(name))
    while not ((run := own.find(name)).ready or run.error):
        time.sleep(0.01)
    return run


@pytest.mark.parametrize("name", ["デコード 1.json", "трасса.json"])
def test_a_name_in_any_script_stays_whole(own, browser, tmp_path, name):
    run = opened(own, browser, [(name, queued([GEMM]).write(tmp_path / "a.json").read_bytes())])
    assert (run.name, run.paths[0].name, run.error) == (name, name, None)


def test_a_run_folders_files_give_what_the_folder_gives(own, browser):
    folder = samples()["cpu-moe-serving"]
    files = [(each.name, each.read_bytes()) for each in folder.iterdir()] + [("notes.txt", b"words")]
    run, expected = opened(own, browser, files), gpuscope.analyze(folder)
    source = run.analysis.recording.source
    found = json.dumps(run.analysis.to_dict()).replace(source, str(folder))
    assert found == json.dumps(expected.to_dict()) and "run.json" in expected.deployment["sources"].values()
    assert str(own.folder) not in words(draw(VIEWS["overview"], Context(run, {}, own)))
    assert "one run folder at a time" in send(browser, files * 2).text


def test_a_report_of_nsight_goes_through_nsys(own, browser, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    report = [("decode.nsys-rep", b"NVIDIA Tegra Profiler Report\n")]
    assert "-o decode.sqlite decode.nsys-rep`" in opened(own, browser, report).error
    made = export(tmp_path / "made", CUPTI_ACTIVITY_KIND_KERNEL=[kernel(100, 350, 1)])
    (nsys := tmp_path / "nsys").write_text(
        f'#!/bin/sh\nPATH={os.defpath}\ncp {shlex.quote(str(made))} "$7"\n'
    )
    nsys.chmod(0o755)
    assert opened(own, browser, report).analysis.recording.ops["duration_ns"].tolist() == [250]


def test_only_uploads_are_removed_and_their_files_go_with_the_last(own, browser, tmp_path):
    files = [(f"{ns}.json", queued([GEMM], ns=ns).write(tmp_path / "a").read_bytes()) for ns in (100, 120)]
    opened(own, browser, files)
    first, second = own.runs
    own.add_samples()

    def remove(name, headers=OURS):
        status = browser.post("/remove", query_string={"run": name}, headers=headers).status_code
        return status, bool(list(own.folder.iterdir()))

    assert own.find(None) is None
    assert remove(first, {}) == remove("cpu-moe-serving") == (403, True)
    assert [remove(first), remove(second)] == [(200, True), (200, False)]
    assert list(own.runs) == list(samples())


def test_an_archive_gives_what_its_folder_gives(own, browser, tmp_path):
    folder = samples()["cpu-moe-serving"]
    archive = Path(shutil.make_archive(tmp_path / "served", "gztar", folder.parent, folder.name))
    run = opened(own, browser, [(archive.name, archive.read_bytes())])
    assert (run.name, run.error) == ("served.tar.gz", None)
    assert run.analysis.recording.environment == gpuscope.load(folder).environment
