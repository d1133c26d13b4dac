"""Who is answered, what is opened, and the two commands."""

import io
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from sketch import GEMM, Sketch, queued
from werkzeug.test import Client

import gpuscope
from gpuscope.dashboards.app import create_app
from gpuscope.dashboards.guard import Guard
from gpuscope.dashboards.library import Library
from gpuscope.dashboards.report import write_report
from gpuscope.dashboards.server import checked_prefix, guard_for, listen
from gpuscope.errors import InputError

TOKEN = "a-token-for-the-tests"
OURS = {"X-Requested-With": "gpuscope"}


def client(library, folder, guard=None, prefix="/"):
    """It calls the app directly, and opens no socket."""
    return Client(create_app(library, folder, guard or Guard(), prefix))


def test_only_loopback_names_are_answered_on_any_port(library, tmp_path):
    browser = client(library, tmp_path)
    for host in ("localhost:9999", "127.0.0.1:8050", "[::1]:1", "LOCALHOST"):
        assert browser.get("/", headers={"Host": host}).status_code == 200
    for host in ("other.test", "localhost.other.test", "other.test@localhost", "192.0.2.1", "[bad"):
        for path in ("/", "/scene", "/_dash-layout", "/assets/style.css"):
            assert browser.get(path, environ_overrides={"HTTP_HOST": host}).status_code in (400, 403)


def test_another_site_may_link_here_and_no_more(library, tmp_path):
    browser = client(library, tmp_path)
    for destination, status in (("document", 200), ("iframe", 403), ("empty", 403)):
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        assert browser.get("/", headers=headers).status_code == status


def test_listening_wider_needs_a_token(monkeypatch):
    monkeypatch.delenv("GPUSCOPE_DASHBOARD_TOKEN", raising=False)
    assert guard_for("127.0.0.1", ()).token is guard_for("::1", ()).token is None
    wider = [guard_for("0.0.0.0", ()), guard_for("", ()), guard_for("127.0.0.1", ["proxy.test"])]
    assert len({guard.token for guard in wider if len(guard.token) >= 32}) == 3
    monkeypatch.setenv("GPUSCOPE_DASHBOARD_TOKEN", TOKEN)
    assert guard_for("127.0.0.1", ()).token == TOKEN
    monkeypatch.setenv("GPUSCOPE_DASHBOARD_TOKEN", "")
    with pytest.raises(InputError, match="16 or more"):
        guard_for("0.0.0.0", ())


def test_the_token_is_traded_for_a_cookie_and_leaves_the_url(library, tmp_path):
    browser, base = client(library, tmp_path, Guard(TOKEN, ["node.test"])), "http://node.test"
    for path in ("/", "/scene", "/?token=wrong", "/?token=%C3%A9"):
        assert browser.get(path, base_url=base).status_code == 403
    answer = browser.get(f"/?view=moe&token={TOKEN}", base_url=base)
    assert answer.location == "./?view=moe" and "HttpOnly" in answer.headers["Set-Cookie"]
    assert browser.get("/scene", base_url=base).json["tracks"]
    assert browser.get(f"/?token={TOKEN}", base_url="http://other.test").status_code == 403


def test_a_prefix_works_whether_or_not_the_proxy_strips_it(library, tmp_path):
    browser = client(library, tmp_path, prefix=checked_prefix("proxy/8050"))
    for path in ("/", "/proxy/8050/", "/proxy/8050"):
        assert 'src="/proxy/8050/assets/scene.js' in browser.get(path, follow_redirects=True).text
    assert browser.get("/proxy/8050/scene").json == browser.get("/scene").json
    with pytest.raises(InputError, match="not a URL path"):
        checked_prefix('/a"b/../')


def test_a_browser_cannot_name_a_path(library, tmp_path):
    trace = queued([GEMM]).write(tmp_path / "private.json")
    browser = client(library, tmp_path)
    assert browser.get("/scene", query_string={"run": str(trace)}).status_code == 404
    assert "def create_app" not in browser.get("/assets/..%2fapp.py").text


def test_dropped_files_stay_in_their_folder_and_bad_ones_are_explained(tmp_path):
    library, folder = Library(), tmp_path / "a" / "b"
    folder.mkdir(parents=True)
    browser = client(library, folder)
    assert browser.post("/upload", data={"file": (io.BytesIO(b"{}"), "x.json")}).status_code == 403
    answer = browser.post("/upload", data={"file": (io.BytesIO(b"words"), "../../x.json")}, headers=OURS)
    [stored] = tmp_path.rglob("*.json")
    assert stored.parents[2] == folder
    library.open(run := library.runs[answer.json["run"]])
    while not (run.error or run.ready):
        time.sleep(0.01)
    assert run.error.startswith("x.json: ") and str(folder) not in run.error


def test_files_are_one_job_unless_they_claim_the_same_rank(tmp_path):
    def names(*ranks):
        library = Library()
        sketches = [
            queued([GEMM], ns=100 + place, sketch=Sketch(rank, 2)) for place, rank in enumerate(ranks)
        ]
        library.add_paths(
            [each.write(tmp_path / name) for each, name in zip(sketches, "ab", strict=True)], gpuscope.load
        )
        return list(library.runs)

    assert (names(0, 1), names(0, 0)) == (["a and 1 more"], ["a", "b"])


def test_a_before_and_an_after_dropped_together_are_two_runs(tmp_path):
    library, files = Library(), []
    for side, ns in (("old", 100), ("new", 120)):
        for rank in (1, 0):
            sketch = queued([GEMM], steps=3, ns=ns, sketch=Sketch(rank, 2, clock=10**6 * ns))
            data = sketch.write(tmp_path / "spare").read_bytes()
            files.append((io.BytesIO(data), f"{side}-TP-{rank}.trace.json"))
    name = client(library, tmp_path).post("/upload", data={"file": files}, headers=OURS).json["run"]
    library.open(whole := library.runs[name])
    while name in library.runs and not (whole.error or whole.ready):
        time.sleep(0.01)
    found = {name: run.analysis.phases["step_ns"].tolist() for name, run in library.runs.items()}
    assert found == {"old-TP": [101_000], "new-TP": [121_000]}
    assert library.successors[name] is library.runs["old-TP"]


def test_a_port_in_use_is_explained():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(InputError, match="already in use"),
        listen(Library(), port=taken.getsockname()[1]),
    ):
        pass


def test_a_report_overwrites_no_trace_and_explains_a_bad_path(tmp_path):
    trace = queued([GEMM]).write(tmp_path / "trace.json")
    analysis, before = gpuscope.analyze(trace), trace.read_bytes()
    for path, cause in (
        (trace, "one of the traces"),
        (tmp_path / "no" / "r.html", "cannot be written"),
        (tmp_path, "cannot be written"),
    ):
        with pytest.raises(InputError, match=cause):
            write_report(analysis, path)
    assert trace.read_bytes() == before


def test_the_command_prints_its_address_and_leaves_nothing_behind(tmp_path, monkeypatch):
    trace = queued([GEMM]).write(tmp_path / "trace.json")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = [sys.executable, "-m", "gpuscope", "dashboard", trace, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}scene") as answer:
                assert b"Critical path" in answer.read()
        finally:
            server.terminate()
    assert server.returncode == 0 and not list(scratch.iterdir())
