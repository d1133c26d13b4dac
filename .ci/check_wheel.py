"""Builds the wheel from the tracked files, installs it with no extras, and uses it outside the checkout."""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def output(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(scratch):
    for name in output("git", "ls-files", cwd=ROOT).splitlines():
        (scratch / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, scratch / "source" / name)
    output(sys.executable, "-m", "venv", "env", cwd=scratch)
    pip = (scratch / "env/bin/pip", "--quiet", "--disable-pip-version-check")
    output(*pip, "wheel", "--no-deps", "./source", cwd=scratch)
    output(*pip, "install", "-c", ROOT / "constraints.txt", *scratch.glob("*.whl"), cwd=scratch)
    shutil.rmtree(scratch / "source")


def check_dashboard(gpuscope, sample, scratch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen([gpuscope, "dashboard", sample, "--port", str(port)], cwd=scratch) as server:
        try:
            for _ in range(120):
                try:
                    page = opener.open(f"http://127.0.0.1:{port}/").read().decode()
                except OSError:
                    time.sleep(0.5)
                else:
                    assert "assets/" in page, "the dashboard's styles are not in the wheel"
                    return
            sys.exit("The dashboard did not answer.")
        finally:
            server.terminate()


def check(scratch):
    gpuscope = scratch / "env/bin/gpuscope"
    names = {path.name for path in scratch.glob("env/lib/*/site-packages/*")}
    assert not names & {"torch", "collectors", "dashboards", "reference_kernels", "traces"}
    output(gpuscope, "samples", cwd=scratch)
    sample = "traces/synthetic-moe-decode"
    found = json.loads(output(gpuscope, "analyze", sample, "--json", "--no-cache", cwd=scratch))
    assert found["recommendations"][0]["kind"] == "cuda_graph"
    output(gpuscope, "report", sample, "-o", "report.html", cwd=scratch)
    assert "Capture CUDA graphs" in (scratch / "report.html").read_text(encoding="utf-8")
    check_dashboard(gpuscope, sample, scratch)
    demo = subprocess.run([gpuscope, "demo"], cwd=scratch, capture_output=True, text=True)
    assert demo.returncode == 2 and "pip install 'torch>=" in demo.stderr, demo.stderr


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        check(Path(folder))
    print("The wheel analyses, reports and serves the dashboard without torch.")
