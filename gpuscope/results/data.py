"""The keys of `Analysis.to_dict`."""

from typing import TYPE_CHECKING, Any

from gpuscope.plain import SCHEMA, plain

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis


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
            "deployment": analysis.deployment,
            "devices": analysis.devices,
            "steps": analysis.steps,
            "idle": analysis.idle,
            "pipeline": analysis.pipeline,
            "batches": analysis.batches,
            "stages": analysis.stages,
            "outliers": analysis.outliers,
            "critical_path": analysis.critical_path or {"length_ns": None, "cause_ns": None},
            "launches": analysis.launches,
            "overlap": analysis.overlap,
            "collectives": analysis.collectives or {"matched": 0, "wait_ns": dict.fromkeys(recording.ranks)},
            "imbalance": analysis.imbalance,
            "sharing": analysis.sharing,
            "serving": analysis.serving,
            "server": analysis.server and plain(analysis.server) | {"check": analysis.server_check},
            "telemetry": analysis.telemetry,
            "routing": analysis.routing,
            "efficiency": analysis.efficiency,
            "parts": analysis.parts,
            "experts_touched": analysis.experts_touched,
            "efficiency_assumptions": analysis.efficiency_assumptions,
            "recommendations": analysis.recommendations,
            "plan": analysis.plan,
            "within_noise": analysis.within_noise,
        }
    )
    return data | {"phases": phases}
