"""An engine's settings and its model's config, saved under `record -- COMMAND` as `record --server` does."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpuscope.collectors.engines.identity import Engine, Model, sglang_engine, vllm_engine
from gpuscope.collectors.recording.faults import raise_if_programs, warn
from gpuscope.collectors.recording.folder import MANIFEST, write_manifest

# Where the model is. Reading its config takes more than the recorded Python may have.
_MODEL = ".model.json"


def of_sglang(scheduler: Any) -> Engine:
    arguments = scheduler.server_args
    info = arguments.resolved_dict() if hasattr(arguments, "resolved_dict") else vars(arguments)
    return sglang_engine(info | scheduler.get_init_info(), {})


def of_vllm(worker: Any) -> Engine:
    config = worker.vllm_config
    # As its /server_info does.
    adapter = sys.modules["pydantic"].TypeAdapter(type(config))
    told = adapter.dump_python(config, mode="json", fallback=str, warnings=False)
    return vllm_engine(None, told, {"root": config.model_config.model})


def describe(folder: Path, ask: Callable[[Any], Engine], subject: Any) -> None:
    """Adds `ask(subject)` to the run that a worker has saved. The trace is worth keeping without it."""
    try:
        engine = ask(subject)
        run = json.loads((folder / MANIFEST).read_text())
        run["settings"] |= engine.settings
        run["environment"]["engine"] = engine.name
        write_manifest(folder, run)
        model = asdict(engine.model)
        if Path(engine.model.path).is_dir():
            model["path"] = str(Path(engine.model.path).absolute())
        (folder / _MODEL).write_text(json.dumps([engine.name, model, engine.settings]))
    except Exception as error:  # noqa: BLE001 - the engine's internals change from release to release
        raise_if_programs(error)
        warn(f"the engine's settings were not recorded ({type(error).__name__}: {error})")


def add_config(folder: Path, wanted: bool) -> None:
    """In `record`'s own Python, before the files of `folder` join the run."""
    if (note := folder / _MODEL).exists():
        name, model, settings = json.loads(note.read_text())
        note.unlink()
        if wanted:
            from gpuscope.collectors.engines.model_config import find_config

            find_config(Engine(name, None, Model(**model), settings, None, {}), None).save(folder)
