"""Fits the cost model's constants to measured deployments, and checks them on models and GPUs left out.

python -m benchmarks.step_costs deployments.csv MODELS [--rounds N]

MODELS has a folder with a config.json for each model in the table. The constants are printed, not stored.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.engine import SERVING_ENGINES
from gpuscope.deployment.kernel_times import Rates
from gpuscope.readers.inputs.options import Options, read_options
from gpuscope.rules import load_rules
from gpuscope.serving.constants import FITTED, Constants, EngineCosts
from gpuscope.serving.expected import System, expected_steps, uncalibrated
from gpuscope.serving.load import Load
from gpuscope.serving.memory import kv_bytes
from gpuscope.serving.planner.layouts import MAX_BATCH, Setup
from gpuscope.serving.planner.pinned import default_budget, default_chunk, pinned_layout
from gpuscope.serving.simulator import Fleet, simulate
from gpuscope.serving.steptime import StepModel
from gpuscope.trace import Floats

# What was believed before any fit, from the kernel tables and from traces. Each may be off by a factor.
_ENGINE = EngineCosts(kernel_us=3, step_ms=0.2, request_us=5, layer_launch_ms=1, front_ms=20, front_steps=2)
_BELIEVED = Constants(
    Rates(3, 0.7, 0.6, 0.75, 0.4, 0.7, 0.4, 0.75, 0.7, 3, 20, 0.6), 2, 0.7, 2, *[_ENGINE] * 3
)
_SHARE_DOUBT, _COST_DOUBT, _MOST_SHARE = 0.15, 0.5, 0.92
# How far a deployment's runs usually lie from the model, in TPOT and in TTFT.
_NOISE = np.array([0.1, 0.3])
_NUDGE = 0.05
_DEPLOYMENT = ["model", "gpu", "engine", "precision", "prefill_workers", "workers"]


def named(constants: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    for each in fields(constants):
        value = getattr(constants, each.name)
        yield from named(value, f"{each.name}.") if is_dataclass(value) else [(prefix + each.name, value)]


def filled(constants: Any, values: Iterator[float]) -> Any:
    own = {each.name: getattr(constants, each.name) for each in fields(constants)}
    return replace(
        constants, **{name: filled(v, values) if is_dataclass(v) else next(values) for name, v in own.items()}
    )


@cache
def deployment(config: Path, gpu: str, engine: str, precision: str) -> Deployment:
    return read_options(Options(config, gpu, engine, precision=precision), load_rules())


def errors(
    runs: pd.DataFrame, models: Path, logs: Floats, changed: Callable[[StepModel], StepModel] = replace
) -> Floats:
    """For each run, the logarithm of predicted over measured: TPOT, then TTFT."""
    constants, found = filled(FITTED, iter(np.exp(logs).tolist())), []
    for key, group in runs.groupby([*_DEPLOYMENT, "input_tokens", "output_tokens"], sort=False):
        model, gpu, engine, precision, prefill, workers, prompt, output = key
        known, load = deployment(models / model, gpu, engine, precision), _load(prompt, output)
        system = System(known.served, known.gpu.value, engine, prompt, load.context)
        fleet = _planned(system, prefill, workers, load, int(group.concurrency.max()))
        system = replace(system, constants=constants)
        pools = (
            replace(pool, model=changed(expected_steps(system, pool.model.parallel))) for pool in fleet.pools
        )
        fleet = replace(fleet, pools=tuple(pools))
        for row, clients in group.concurrency.items():
            outcome = simulate(fleet, _traffic(load, clients))
            found.append((row, outcome.mean_tpot_ms, outcome.ttft_ms.mean()))
    return np.log(np.array(sorted(found))[:, 1:] / runs[["tpot_ms", "ttft_ms"]].to_numpy())


_load = cache(Load)
_traffic = cache(Load.closed)


@cache
def _planned(system: System, prefill: str, workers: str, load: Load, clients: int) -> Fleet:
    """As `gpuscope plan` lays it out. Only its step times depend on the constants."""
    layout, model = pinned_layout(workers, prefill or None), system.checkpoint
    known = uncalibrated(system, layout.parallel)
    setup = Setup(
        known,
        known.model,
        model,
        system.gpu,
        kv_bytes=kv_bytes(model, load.longest),
        max_batch=max(clients, MAX_BATCH),
        prefill_tokens=default_budget(system.engine, system.gpu),
        engine=system.engine,
        load=load,
    )
    return (layout if prefill else replace(layout, chunk=default_chunk(setup))).fleet(setup)


def weights_of(runs: pd.DataFrame) -> Floats:
    """The runs of one deployment err together, so they count as fewer."""
    return runs.groupby(_DEPLOYMENT).tpot_ms.transform("size").to_numpy() ** -0.5


def slopes_of(runs: pd.DataFrame, models: Path, logs: Floats, missed: Floats) -> Floats:
    """Of the errors, which are `missed` here, against each constant's logarithm."""
    slopes = np.zeros((*missed.shape, len(logs)))
    for index, (name, _) in enumerate(named(FITTED)):
        engine = name.partition(".")[0]
        rows = (runs.engine == engine).to_numpy() | (engine not in SERVING_ENGINES)
        # Each engine has its own cost of a kernel, and the general one is set to their mean.
        if rows.any() and name != "rates.kernel_us":
            nudged = errors(runs[rows], models, logs + _NUDGE * np.eye(len(logs))[index])
            slopes[rows, :, index] = (nudged - missed[rows]) / _NUDGE
    return slopes


def solved(missed: Floats, slopes: Floats, logs: Floats, weights: Floats) -> Floats:
    """The constants that do best where errors are linear in their logarithms. Wild runs count for little."""
    from scipy.optimize import least_squares

    names, believed = zip(*named(_BELIEVED), strict=True)
    shares = np.array(["of_" in name for name in names])
    doubt, scale = np.where(shares, _SHARE_DOUBT, _COST_DOUBT), np.sqrt(weights)[:, None]

    def residuals(new: Floats) -> Floats:
        off = (missed + slopes @ (new - logs)) / _NOISE
        robust = scale * np.sign(off) * np.sqrt(2 * np.log1p(off**2))
        return np.append(robust, (new - np.log(believed)) / doubt)

    most = np.where(shares, np.log(_MOST_SHARE), np.inf)
    return least_squares(residuals, np.minimum(logs, most - 1e-6), bounds=(-np.inf, most)).x


def summary(runs: pd.DataFrame, missed: Floats) -> str:
    off, apart = np.abs(np.expm1(missed)), runs.prefill_workers.to_numpy() != ""
    (tpot, ttft), (apart_tpot, apart_ttft) = (np.median(off[rows], 0) for rows in (~apart, apart))
    return f"TPOT {tpot:.1%}, TTFT {ttft:.1%}; disaggregated {apart_tpot:.1%} and {apart_ttft:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    runs = pd.read_csv(args.table, keep_default_na=False)
    weights = weights_of(runs)
    names, values = zip(*named(FITTED), strict=True)
    logs = np.log(values)
    believed = np.log([value for _, value in named(_BELIEVED)])
    print("Before any fit:", summary(runs, errors(runs, args.models, believed)))
    print("As shipped:", summary(runs, missed := errors(runs, args.models, logs)), flush=True)
    for _ in range(args.rounds):
        start, at_start = logs, missed
        slopes = slopes_of(runs, args.models, logs, missed)
        logs = solved(missed, slopes, logs, weights)
        print("Fitted:", summary(runs, missed := errors(runs, args.models, logs)), flush=True)
    print(*(f"{name} = {value:.3g}" for name, value in zip(names, np.exp(logs), strict=True)), sep="\n")
    for column in ("model", "gpu") if args.rounds else ():
        unseen = np.empty_like(missed)
        for left_out in runs[column].unique():
            own = (runs[column] == left_out).to_numpy()
            without = solved(at_start[~own], slopes[~own], start, weights[~own])
            unseen[own] = errors(runs[own], args.models, without)
            print(f"  without {left_out}: its TPOT {np.median(np.abs(np.expm1(unseen[own, 0]))):.1%}")
        print(f"Each {column} left out:", summary(runs, unseen))


if __name__ == "__main__":
    main()
