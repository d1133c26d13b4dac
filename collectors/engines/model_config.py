"""Finds the served model's config.json on this machine, and saves it without its paths."""

import json
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuscope.collectors.engines.identity import Engine, Model, section
from gpuscope.errors import InputError
from gpuscope.readers.files.listing import config_file
from gpuscope.readers.inputs.configs import from_config, read_config, read_object
from gpuscope.readers.inputs.tables import explained

_log = logging.getLogger("gpuscope")
_CONFIG, _QUANTISATION = "config.json", "hf_quant_config.json"
_PRIVATE_KEY = re.compile(
    r"(^|_)(path|dir|file|url|host|secret|password|key|auto_map)$|^(hf_|auth_|access_)?token$"
)
_PRIVATE_TEXT = re.compile(r"/|^[A-Za-z]:\\|^\\\\|@|\b\d{1,3}(\.\d{1,3}){3}\b")
_DTYPES = {"half": "float16", "float": "float32"} | {
    name: name for name in ("float16", "bfloat16", "float32")
}


@dataclass(frozen=True)
class ModelConfig:
    files: dict[str, dict[str, Any]]  # by name; none if the config was not found
    vocabulary: int | None = None
    top_k: int | None = None

    def save(self, folder: Path) -> None:
        for name, values in self.files.items():
            (folder / name).write_text(json.dumps(values, indent=1) + "\n")


def find_config(engine: Engine, given: Path | None) -> ModelConfig:
    """A config that was given must be usable. One that was only found may fail, with a warning."""
    if given is not None:
        return _read(config_file(given), engine)
    try:
        file = next((file for file in _places(engine.model) if file.is_file()), None)
        if file:
            return _read(file, engine)
        cause = "it is not on this machine"
    except InputError as error:
        cause = error.cause
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "its name is no path"
    _log.warning("gpuscope: the model's config.json is not saved: %s. Give it with --config.", cause)
    return ModelConfig({})


def _places(model: Model) -> list[Path]:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    # "." is the server's directory, and a config.json in ours would be another model's.
    places = [Path(model.path, _CONFIG)] if Path(model.path).name not in ("", "..") else []
    if re.fullmatch(r"[\w.-]+(/[\w.-]+)?", model.path):
        cached, revision = hub / f"models--{model.path.replace('/', '--')}", model.revision or "main"
        named = cached / "refs" / revision
        places.append(
            cached / "snapshots" / (named.read_text().strip() if named.is_file() else revision) / _CONFIG
        )
    return places


def _read(file: Path, engine: Engine) -> ModelConfig:
    read_config(file)
    with explained(file, "Give the model's config.json."):
        config = _overlaid(read_object(file), engine.model.overrides)
        if dtype := _DTYPES.get(str(engine.settings.get("dtype")).removeprefix("torch.")):
            for part in (config, section(config, "text_config")):
                part.pop("torch_dtype", None)
                part["dtype"] = dtype
        files = {_CONFIG: _public(config)}
        if (beside := file.with_name(_QUANTISATION)).exists():
            files[_QUANTISATION] = _public(read_object(beside))
        shape = from_config(files[_CONFIG]).shape
    return ModelConfig(files, shape.vocabulary, shape.experts[0].top_k if shape.experts else None)


def _overlaid(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    return config | {
        key: _overlaid(section(config, key), value) if isinstance(value, dict) else value
        for key, value in overrides.items()
    }


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        named = {
            key: each for key, each in value.items() if not (_PRIVATE_KEY.search(key) or _is_private(key))
        }
        return {key: _public(each) for key, each in named.items() if not _is_private(each)}
    return [_public(each) for each in value if not _is_private(each)] if isinstance(value, list) else value


def _is_private(value: object) -> bool:
    return isinstance(value, str) and bool(_PRIVATE_TEXT.search(value))
