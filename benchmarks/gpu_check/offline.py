"""Makes gpuscope importable beside a machine's own packages, with no network and no new environment."""

import os
import shutil
import tomllib
import zipfile
from pathlib import Path

from benchmarks.gpu_check import ROOT

WHEELS = ROOT / "gpu-check-wheels"


def install(site: Path) -> dict[str, str]:
    """The variables under which Python finds it. The source is copied afresh, so an edit needs no packing."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(
            ROOT / folder,
            site.joinpath(*package.split(".")),
            ignore=shutil.ignore_patterns("__pycache__"),
            dirs_exist_ok=True,
        )
    version = project["project"]["version"]
    (about := site / f"gpuscope-{version}.dist-info").mkdir(exist_ok=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: gpuscope\nVersion: {version}\n")
    # None has files outside its package, so unpacking is all that installing would do.
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as packed:
            packed.extractall(site)
    # The checkout is there for `benchmarks`. Its own gpuscope/ lacks the mapped packages, so it comes second.
    path = os.pathsep.join(filter(None, (str(site), str(ROOT), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "HF_HUB_OFFLINE": "1"}
