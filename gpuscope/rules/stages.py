"""The stages of each engine's loop, as its ranges and frames name them."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stage:
    engine: str
    name: str
    match: str
    in_pass: bool = False
    encloses: bool = False


STAGES = tuple(
    Stage(**each) for each in tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["stage"]
)
ENCLOSING = "|".join(stage.match for stage in STAGES if stage.encloses)
