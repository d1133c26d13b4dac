"""`gpuscope record` copies this to sitecustomize.py on the command's path, so each Python process runs it.

It does nothing until the process imports torch. It may meet any Python 3, and one without gpuscope.
"""

from __future__ import annotations

import json
import os
import sys
from importlib import import_module, machinery, util
from typing import Any


class _AfterImport:
    """Acts once torch is imported, and then once each module of an engine is."""

    def __init__(self, order: dict[str, Any]) -> None:
        self._order, self._searching = order, False
        self._attendant: Any = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if self._searching or (name != "torch" and name not in self._order["modules"]):
            return None
        # A library may look torch up without importing it, so this stays until the import happens.
        self._searching = True
        try:
            spec: Any = util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or not isinstance(spec.loader, machinery.SourceFileLoader):
            return spec
        execute = spec.loader.exec_module

        def execute_then_record(module: Any) -> None:
            execute(module)
            del spec.loader.exec_module
            self._record(module)

        spec.loader.exec_module = execute_then_record  # type: ignore[method-assign]
        return spec

    def _record(self, module: Any) -> None:
        try:
            if module.__name__ != "torch":
                if self._attendant:
                    self._attendant.hook(module)
                return
            if util.find_spec("gpuscope") is None:
                for name, folder in self._order["packages"].items():
                    _load(name, util.spec_from_file_location(name, f"{folder}/__init__.py"))
            self._attendant = import_module("gpuscope.collectors.recording.attendant").attend(self._order)
        except Exception as error:  # noqa: BLE001 - a fault of ours must not end the program
            print(f"gpuscope: process {os.getpid()} is not recorded: {error!r}.", file=sys.stderr)


def _load(name: str, spec: Any) -> None:
    sys.modules[name] = module = util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _main() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if order := os.environ.get("GPUSCOPE_RECORD"):
        sys.meta_path.insert(0, _AfterImport(json.loads(order)))
    # The one that this file hides.
    if hidden := machinery.PathFinder.find_spec("sitecustomize"):
        _load("sitecustomize", hidden)


if __name__ == "sitecustomize":
    _main()
