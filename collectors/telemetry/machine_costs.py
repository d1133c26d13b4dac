"""Keeps what `gpuscope doctor` measured, so that each later run can carry it."""

import hashlib
import os
import platform
from dataclasses import asdict, fields
from pathlib import Path

from gpuscope.collectors.side_tables import write_table
from gpuscope.errors import InputError
from gpuscope.side_format import MachineCosts, table_name

_KIND = "calibration"
given_home: Path | None = None  # by `gpuscope record`, as the recorded Python may lack platformdirs


def keep(calibration: MachineCosts) -> None:
    folder = _folder(calibration.gpu)
    folder.mkdir(parents=True, exist_ok=True)
    _write(calibration, folder)


def check_run(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(folder, "there is no such folder", "Name the folder that holds the traces.")
    if found := next(folder.glob(f"rank*.{_KIND}.parquet"), None):
        raise InputError(found, "the run has a calibration already", "Delete it to measure again.")


def add_to_run(calibration: MachineCosts, folder: Path) -> None:
    try:
        _write(calibration, folder)
    except OSError as error:
        raise InputError(folder, f"cannot be written ({error.strerror})", "Check its permissions.") from None


def carry(gpu: str, folder: Path, rank: int) -> None:
    """Copies this machine's figures for that GPU into a run, if there are any."""
    kept = _folder(gpu) / table_name(0, _KIND)
    if kept.is_file():
        (folder / table_name(rank, _KIND)).write_bytes(kept.read_bytes())


def _write(calibration: MachineCosts, folder: Path) -> None:
    columns = {each.name: "double" for each in fields(MachineCosts)} | {"gpu": "string"}
    write_table(folder, 0, _KIND, columns, [asdict(calibration)])


def home() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("gpuscope") / _KIND


def _folder(gpu: str) -> Path:
    import torch

    # Launch costs follow the host and torch as much as the GPU, and a cluster may share one home folder.
    machine = (gpu, str(torch.__version__), platform.release(), platform.machine(), os.cpu_count())
    key = hashlib.sha256(repr(machine).encode()).hexdigest()[:16]
    return (given_home or home()) / key
