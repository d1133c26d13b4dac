"""python -m benchmarks.live_sglang [-o DIR]: changes to a live SGLang on a CPU, predicted and then measured.

It needs `make engines`, and idle cores.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

import gpuscope
from benchmarks.accuracy.table import Row, markdown, paired, score, turns
from benchmarks.engine_check import ROOT
from benchmarks.engine_check.commands import recording
from benchmarks.engine_check.model import CONFIG, write_model
from benchmarks.engine_check.server import Sglang, sglang

CLIENTS, PROMPT, OUTPUT = 4, 64, 12
_WIDER = 4


@dataclass(frozen=True)
class Change:
    title: str
    whatif: dict[str, Any] = field(default_factory=dict)
    plan: dict[str, Any] = field(default_factory=dict)
    server: dict[str, Any] = field(default_factory=dict)  # how it is started, if otherwise
    clients: int = CLIENTS


CHANGES = (
    Change(
        "Grouped experts",
        whatif={"group_experts": True},
        server={"launcher": [ROOT / "benchmarks/engine_check/grouped_experts.py"]},
    ),
    Change(
        f"Experts {_WIDER} times as wide",
        whatif={"scale": {"role:expert_gemm": _WIDER}},
        server={
            "flags": [
                "--json-model-override-args",
                json.dumps({"moe_intermediate_size": _WIDER * CONFIG["moe_intermediate_size"]}),
            ]
        },
    ),
    Change(
        "At most 2 requests running", plan={"max_batch": 2}, server={"flags": ["--max-running-requests=2"]}
    ),
    Change("12 clients for 4", clients=12),
)
Times = dict[str, float]


def steps_ms(server: Sglang, clients: int) -> Times:
    """By the server's own clock, for requests that run together."""
    answers = server.generate([PROMPT] * clients, OUTPUT)
    first = max(each["prefill_finished_time"] for each in answers)
    began = min(each["forward_entry_time"] for each in answers)
    ended = max(each["request_finished_ts"] for each in answers)
    return {"prefill": 1e3 * (first - began), "decode": 1e3 * (ended - first) / (OUTPUT - 1)}


def request_ms(server: Sglang, clients: int) -> Times:
    """A closed loop, less each client's first and last request."""

    def client(_: int) -> float:
        return mean([server.generate([PROMPT], OUTPUT)[0]["e2e_latency"] for _ in range(4)][1:-1])

    with ThreadPoolExecutor(clients) as pool:
        return {"whole request": 1e3 * mean(pool.map(client, range(clients)))}


def predict(run: gpuscope.Recording, change: Change) -> dict[str, Row]:
    """Rows that lack only their measurement."""

    def row(name: str, speedup: float, low: float | None = None, high: float | None = None) -> Row:
        return Row(f"{change.title}, {name}", "CPU", speedup, low, high, np.nan, None, seen=False)

    if change.whatif:
        phases = gpuscope.whatif(run, **change.whatif).to_dict()["phases"]
        ends = "unprofiled_ns", "unprofiled_high_ns", "unprofiled_low_ns"
        return {
            each["phase"]: row(each["phase"], *(each["baseline_unprofiled_ns"] / each[end] for end in ends))
            for each in phases
        }
    speedup = _planned_ms(run, CLIENTS) / _planned_ms(run, change.clients, **change.plan)
    return {"whole request": row("whole request", speedup)}


def _planned_ms(run: gpuscope.Recording, clients: int, **options: Any) -> float:
    lengths = {"input_tokens": PROMPT, "output_tokens": OUTPUT, "length_spread": 0}
    [point] = gpuscope.plan(
        run, workers="1xtp1", concurrency=[clients], **lengths, **options
    ).points.itertuples()
    return float(point.ttft_ms + (OUTPUT - 1) * point.tpot_ms)


def _in_turn(sides: list[Callable[[], Times]], rounds: int) -> list[list[Times]]:
    times: list[list[Times]] = [[] for _ in sides]
    for turn, side in turns(range(len(sides)), rounds):
        timed = sides[side]()
        times[side] += [timed] if turn >= 0 else []
    return times


def _measured(base: Sglang, after: Sglang, change: Change, rows: dict[str, Row], rounds: int) -> list[Row]:
    time, rounds = (steps_ms, 4 * rounds) if change.whatif else (request_ms, rounds)
    sides = _in_turn([lambda: time(base, CLIENTS), lambda: time(after, change.clients)], rounds)
    ratios = {name: paired(*([each[name] for each in side] for side in sides)) for name in rows}
    return [replace(rows[name], measured=ratio, noise=noise) for name, (ratio, noise) in ratios.items()]


def _unprofiled(base: Sglang, run: gpuscope.Recording, rounds: int) -> list[Row]:
    [times] = _in_turn([lambda: steps_ms(base, CLIENTS)], 4 * rounds)
    rows = []
    for phase in gpuscope.analyze(run).phases.itertuples():
        measured, noise = paired([each[phase.phase] for each in times], [1] * len(times))
        estimate = (
            ns / 1e6 for ns in (phase.unprofiled_ns, phase.unprofiled_low_ns, phase.unprofiled_high_ns)
        )
        title = f"A {phase.phase} step, recorded as {phase.step_ns / 1e6:.1f} ms"
        rows.append(Row(title, "CPU", *estimate, measured, noise, seen=False, unit=" ms"))
    return rows


def _run(folder: Path, rounds: int) -> None:
    model = write_model(folder / "model")
    with sglang(model, folder / "base.log") as base:
        _in_turn([lambda: steps_ms(base, CLIENTS)], 2)
        with recording(base, folder / "run"):
            _in_turn([lambda: steps_ms(base, CLIENTS)], 4)
        run = gpuscope.load(folder / "run")
        predictions = [predict(run, change) for change in CHANGES]
        kept = [asdict(row) | {"measured": None} for rows in predictions for row in rows.values()]
        (folder / "predictions.json").write_text(json.dumps(kept, indent=1))
        steps, changes = _unprofiled(base, run, rounds), []
        for change, rows in zip(CHANGES, predictions, strict=True):
            log = folder / "changed.log"
            with sglang(model, log, **change.server) if change.server else nullcontext(base) as after:
                changes += _measured(base, after, change, rows, rounds)
    print(*markdown(changes + steps), "", *score({"Changes": changes}), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.live_sglang", description="See docs/accuracy.md.")
    parser.add_argument(
        "--rounds", type=int, default=3, help="closed loops on each side; steps get 4 times that"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="a new folder for the run and logs")
    options = parser.parse_args()
    if options.rounds < 3:
        parser.error("the noise needs --rounds of 3 or more")
    with tempfile.TemporaryDirectory() as scratch:
        _run((options.output or Path(scratch)).absolute(), options.rounds)


if __name__ == "__main__":
    main()
