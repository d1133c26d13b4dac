"""Results as plain data for JSON. A value that the trace cannot give is null."""

import math
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis

SCHEMA = 1


def analysis_data(analysis: "Analysis") -> dict[str, Any]:
    recording, phases = analysis.recording, plain(analysis.phases)
    for record in phases if analysis.by_phase else ():
        part = analysis.by_phase[record["phase"]]
        record |= plain(
            {
                "critical_path": part.critical_path,
                "unprofiled_path": part.unprofiled_path,
                "typical_steps": part.typical_steps,
                "launches": part.launches,
                "overlap": part.overlap,
            }
        )
    data: dict[str, Any] = plain(
        {
            "schema": SCHEMA,
            "synthetic": recording.synthetic,
            "on_cpu": recording.on_cpu,
            "window": analysis.window,
            "health": analysis.health,
            "environment": recording.environment,
            "devices": analysis.devices,
            "steps": analysis.steps,
            "idle": analysis.idle,
            "pipeline": analysis.pipeline,
            "batches": analysis.batches,
            "outliers": analysis.outliers,
            "critical_path": analysis.critical_path or {"length_ns": None, "cause_ns": None},
            "launches": analysis.launches,
            "overlap": analysis.overlap,
            "collectives": analysis.collectives or {"matched": 0, "wait_ns": dict.fromkeys(recording.ranks)},
            "imbalance": analysis.imbalance,
            "sharing": analysis.sharing,
            "serving": analysis.serving,
            "telemetry": analysis.telemetry,
            "routing": analysis.routing,
            "recommendations": analysis.recommendations,
            "plan": analysis.plan,
            "within_noise": analysis.within_noise,
        }
    )
    return data | {"phases": phases}


def result_data(result: object) -> dict[str, Any]:
    return {"schema": SCHEMA, **plain(result)}


def plain(value: Any) -> Any:
    if isinstance(value, pd.DataFrame):
        return plain(value.to_dict("records"))
    if is_dataclass(value):
        return {
            field.name: plain(getattr(value, field.name)) for field in fields(value) if field.name[0] != "_"
        }
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)) else value
