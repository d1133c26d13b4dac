"""Fits how far each cost's error repeats between layouts, and checks it on systems, models and GPUs left out.

python -m benchmarks.layout_spreads deployments.csv MODELS

A run's error is a sum over its costs: each one's share of the time, times an error that its system keeps
under any layout and one that is its layout's own. The spreads are printed, not stored.
"""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from benchmarks import deployments, step_costs
from benchmarks.deployment_scores import SYSTEM, scores
from gpuscope.serving import carrying, expected
from gpuscope.serving.constants import FITTED
from gpuscope.serving.costs import SPREADS, Spread, scaled
from gpuscope.serving.planner import benchmarked
from gpuscope.trace import Floats

_NUDGE = 0.1
# With more clients than this for a worker that prefills, TTFT is mostly a queue.
_FEW_CLIENTS = 16
# A run that is off by more, as a logarithm, warmed up or filled its cache.
_WILD = 1
# Before the fit: a deviation is within a factor of e of this, and a repeated share is seldom near 0 or 1.
_BELIEVED_DEVIATION = 0.2
_LEFT_OUT = {"system": SYSTEM, "GPU": ["gpu"], "model": ["model"]}


def shares(runs: pd.DataFrame, models: Path, logs: Floats, missed: Floats) -> Floats:
    """Of each run's TPOT and TTFT, for each of `SPREADS`."""
    found = {}
    for name in SPREADS.keys() - {"level"}:
        nudged = step_costs.errors(runs, models, logs, partial(scaled, factors={name: 1 + _NUDGE}))
        found[name] = np.expm1(nudged - missed) / _NUDGE
    found["level"] = sum(own for name, own in found.items() if name != "front")
    return np.stack([found[name] for name in SPREADS], -1)


def fitted(runs: pd.DataFrame, missed: Floats, shares: Floats) -> tuple[dict[str, Spread], float]:
    """The likeliest spreads, and the deviation of one run's TPOT. `runs` is indexed by the arrays' rows."""
    from scipy.optimize import minimize
    from scipy.special import expit

    systems, count = [], len(SPREADS)
    for _, own in runs.groupby(SYSTEM):
        apart = own.prefill_workers != ""
        layout = (own.workers.str.partition("x")[2] + apart.astype(str)).to_numpy()
        entries = own.prefill_workers.where(apart, own.workers).str.partition("x")[0].astype(int)
        told = np.column_stack((np.ones(len(own), bool), own.concurrency / entries <= _FEW_CLIENTS))
        run, time = np.nonzero(told & (np.abs(missed[own.index]) < _WILD))
        rows = own.index[run]
        systems.append((missed[rows, time], shares[rows, time], layout[run, None] == layout[run], time))

    def unpacked(unknowns: Floats) -> tuple[Floats, Floats, Floats]:
        deviations, repeated, noise = np.split(unknowns, (count, 2 * count))
        return np.exp(deviations), expit(repeated), np.exp(noise)

    def surprise(unknowns: Floats) -> float:
        deviations, repeated, noise = unpacked(unknowns)
        total = (np.log(deviations / _BELIEVED_DEVIATION) ** 2).sum() - 2 * np.log(
            repeated - repeated**2
        ).sum()
        for off, parts, alike, time in systems:
            kept, own = ((parts * deviations**2 * share) @ parts.T for share in (repeated, 1 - repeated))
            covariance = kept + alike * own + np.diag(noise[time] ** 2)
            total += np.linalg.slogdet(covariance)[1] + off @ np.linalg.solve(covariance, off)
        return total / 2

    start = np.r_[np.full(count, np.log(_BELIEVED_DEVIATION)), np.zeros(count), np.log((0.05, 0.2))]
    deviations, repeated, noise = unpacked(minimize(surprise, start, method="L-BFGS-B").x)
    return dict(zip(SPREADS, map(Spread, deviations, repeated), strict=True)), noise[0]


@contextmanager
def planning_with(logs: Floats, spreads: dict[str, Spread], noise: float) -> Iterator[None]:
    constants, shipped = step_costs.filled(FITTED, iter(np.exp(logs).tolist())), expected.expected_steps

    def steps(system, parallel):
        return shipped(replace(system, constants=constants), parallel)

    with ExitStack() as patches:
        for module in (expected, carrying, benchmarked):
            patches.enter_context(mock.patch.object(module, "expected_steps", steps))
        patches.enter_context(mock.patch.dict(SPREADS, spreads))
        patches.enter_context(mock.patch.object(carrying, "RUN_DEVIATION", noise))
        yield


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.layout_spreads", description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("models", type=Path)
    args = parser.parse_args()
    runs, models = deployments.read(args.table), args.models
    logs, weights = np.log([value for _, value in step_costs.named(FITTED)]), step_costs.weights_of(runs)
    missed = step_costs.errors(runs, models, logs)
    slopes, parts = step_costs.slopes_of(runs, models, logs, missed), shares(runs, models, logs, missed)

    def constants_without(own: pd.DataFrame) -> Floats:
        others = runs.index.difference(own.index)
        return step_costs.solved(missed[others], slopes[others], logs, weights[others])

    # Constants that were fitted to a system hide what its layouts share.
    unseen = np.empty_like(missed)
    for _, own in runs.groupby(SYSTEM):
        unseen[own.index] = step_costs.errors(own, models, constants_without(own))
    spreads, noise = fitted(runs, unseen, parts)
    for name, spread in spreads.items():
        print(f"{name}: deviation {spread.deviation:.2f}, repeated {spread.repeated:.2f}")
    print(f"a run's TPOT: deviation {noise:.2f}", flush=True)

    for title, columns in _LEFT_OUT.items():
        carried, blind = [], []
        for _, own in runs.groupby(columns):
            if splits := [(known, rest) for known, rest in deployments.first_layouts(own) if len(rest)]:
                with planning_with(constants_without(own), *fitted(runs.drop(own.index), unseen, parts)):
                    carried.append(deployments.from_known(splits, models))
                    blind.append(deployments.unmeasured(runs.loc[carried[-1].index], models))
        answers = {"One layout measured": pd.concat(carried), "Nothing measured": pd.concat(blind)}
        rest = runs.loc[answers["Nothing measured"].index]
        apart = rest.prefill_workers != ""
        print(f"\nWithout the run's {title}")
        groups = {"All": rest, "Colocated": rest[~apart], "Disaggregated": rest[apart]}
        print(*scores(groups, answers), sep="\n", flush=True)


if __name__ == "__main__":
    main()
