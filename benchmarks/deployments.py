"""The planner against published deployments. See docs/accuracy.md.

python -m benchmarks.deployments DEPLOYMENTS.csv MODELS [--peer ANSWERS.csv] [-o DIR]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gpuscope
from benchmarks.deployment_scores import FIGURES, SYSTEM, TIMES, misses, savings, scores

_LAYOUT = ["prefill_workers", "workers"]
_LENGTHS = ["input_tokens", "output_tokens"]
_BENCHMARK = ["concurrency", *_LENGTHS, *TIMES]
# The trivial answer is a median over this many other runs, and any that tie with the last.
_NEIGHBOURS = 5


def read(table: Path) -> pd.DataFrame:
    return pd.read_csv(table).fillna({"prefill_workers": ""})


def _points(runs: pd.DataFrame, known: pd.DataFrame | None = None, **options: Any) -> pd.DataFrame:
    """The plan's figures for runs that differ only in their clients."""
    lengths = {name: int(runs[name].iloc[0]) for name in _LENGTHS}
    with tempfile.TemporaryDirectory() as folder:
        if known is not None:
            known[_BENCHMARK].to_csv(file := Path(folder, "known.csv"), index=False)
            options["benchmarks"] = file
        plan = gpuscope.plan(concurrency=runs.concurrency.tolist(), **lengths, **options)
    return plan.points[FIGURES].set_axis(runs.index)


def _planned(runs: pd.DataFrame, models: Path, **options: Any) -> Iterator[pd.DataFrame]:
    keys = [*SYSTEM, *_LAYOUT]
    for _, group in runs.groupby(keys + _LENGTHS, sort=False):
        named = {key: value for key, value in group[keys].iloc[0].items() if value}
        yield _points(group, config=models / named.pop("model"), **named, **options)


def unmeasured(runs: pd.DataFrame, models: Path) -> pd.DataFrame:
    return pd.concat(_planned(runs, models))


def like_the_others(runs: pd.DataFrame) -> pd.DataFrame:
    """The median of other deployments' runs of the same kind and lengths, with the nearest concurrency."""
    found = {}
    for _, alike in runs.groupby([runs.prefill_workers == "", *_LENGTHS]):
        for index, run in alike.iterrows():
            others = alike[(alike[SYSTEM + _LAYOUT] != run[SYSTEM + _LAYOUT]).any(axis=1)]
            distance = np.log(others.concurrency / run.concurrency).abs()
            found[index] = others.loc[distance.nsmallest(_NEIGHBOURS, keep="all").index, TIMES].median()
    return pd.DataFrame(found).T


def first_layouts(runs: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """The runs of each system's first colocated layout, and those of its other layouts."""
    for _, system in runs.groupby(SYSTEM, sort=False):
        colocated = system[system.prefill_workers == ""]
        if len(colocated):
            known = colocated[colocated.workers == colocated.workers.iloc[0]]
            yield known, system.drop(known.index)


def from_known(splits: Iterable[tuple[pd.DataFrame, pd.DataFrame]], models: Path) -> pd.DataFrame:
    """Each split is the runs of one worker to fit to, with the config, and the runs to predict."""
    return pd.concat(
        points
        for known, rest in splits
        for points in _planned(rest, models, known=known, parallel=known.workers.iloc[0].partition("x")[2])
    )


def like_the_measured(runs: pd.DataFrame) -> pd.DataFrame:
    """The measured layout at as many clients a decoding worker. `paired` where it ran with the same load."""
    found = {}
    for known, rest in first_layouts(runs):
        for index, run in rest.iterrows():
            alike = known[(known[_LENGTHS] == run[_LENGTHS]).all(axis=1)].sort_values("concurrency")
            clients = run.concurrency / int(run.workers.partition("x")[0])
            found[index] = _interpolated(alike, clients) | {"paired": clients in set(alike.concurrency)}
    return pd.DataFrame.from_dict(found, orient="index")


def _interpolated(known: pd.DataFrame, clients: float) -> dict[str, float]:
    """On logarithmic axes, and level beyond the ends."""
    return {
        time: float(np.exp(np.interp(np.log(clients), np.log(known.concurrency), np.log(known[time]))))
        for time in TIMES
    }


def _colocated(runs: pd.DataFrame) -> list[pd.DataFrame]:
    return [own for _, own in runs[runs.prefill_workers == ""].groupby(SYSTEM + _LAYOUT, sort=False)]


def _short_and_one_long(runs: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """Each colocated deployment's short prompts with its first run of long ones, and its other runs."""
    for own in _colocated(runs):
        rest = own[own.input_tokens == own.input_tokens.max()][1:]
        yield own.drop(rest.index), rest


def from_own_benchmarks(runs: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(_points(rest, known, layout="colocated") for known, rest in _short_and_one_long(runs))


def from_one_run_alone(runs: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(
        _points(rest, own[:1], layout="colocated")
        for own in _colocated(runs)
        for _, rest in own[1:].groupby(_LENGTHS)
    )


def like_the_short_prompts(runs: pd.DataFrame) -> pd.DataFrame:
    """The short prompts' curve, scaled to pass through the one run of long prompts."""
    found = {}
    for known, rest in _short_and_one_long(runs):
        long = known.loc[known.input_tokens.idxmax()]
        short = known.drop(long.name).sort_values("concurrency")
        scale = long[TIMES].astype(float) / pd.Series(_interpolated(short, long.concurrency))
        for index, clients in rest.concurrency.items():
            found[index] = scale * pd.Series(_interpolated(short, clients))
    return pd.DataFrame(found).T


def _report(
    runs: pd.DataFrame, peer: pd.DataFrame | None, answers: dict[str, pd.DataFrame]
) -> Iterator[str | Iterator[str]]:
    blind, carried, own, one, alone, every = answers.values()
    colocated = runs.prefill_workers == ""
    kinds = {"Colocated": runs[colocated], "Disaggregated": runs[~colocated]}
    rivals = {"gpuscope": blind, "Like the others": like_the_others(runs)}
    yield "With nothing measured"
    yield scores(kinds, rivals)
    yield misses(runs, blind)
    if peer is not None:
        yield f"Beside aiconfigurator, which answers {len(peer)} of {len(runs)} runs"
        shared = {name: some[some.index.isin(peer.index)] for name, some in kinds.items()}
        yield scores(shared, {"gpuscope": blind, "aiconfigurator": peer} | rivals)
    yield "From one measured layout"
    same = like_the_measured(runs)
    others = {name: some[some.index.isin(carried.index)] for name, some in kinds.items()}
    yield scores(others, {"gpuscope": carried, "With nothing measured": blind, "Like the measured": same})
    yield savings(others, carried, same[same.paired])
    yield misses(runs, carried)
    yield "From the deployment's own benchmarks"
    rivals = {"gpuscope": own, "Like the short prompts": like_the_short_prompts(runs)}
    yield scores({"Long prompts": runs.loc[own.index]}, rivals)
    yield misses(runs, own)
    yield "From one run, and from all"
    first = runs[colocated].groupby(SYSTEM + _LAYOUT)[TIMES].transform("first")
    rivals = {
        "gpuscope": one,
        "With no config": alone,
        "With nothing measured": blind,
        "Like that run": first,
    }
    yield scores({"The others": runs.loc[one.index]}, rivals)
    yield scores({"Those fitted to": runs[colocated]}, {"gpuscope": every})


def _kept(file: Path, predict: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    if not file.exists():
        predict().to_csv(file)
    return pd.read_csv(file, index_col=0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.deployments", description=__doc__)
    add = parser.add_argument
    add("table", type=Path, help="the measured deployments")
    add("models", type=Path, help="a folder with MODEL/config.json for each of the table's models")
    add("--peer", type=Path, metavar="ANSWERS", help="what benchmarks.aiconfigurator_runs wrote")
    add("-o", "--output", type=Path, metavar="DIR", help="keep predictions here, and reuse those it holds")
    options = parser.parse_args()
    runs, peer = read(options.table), None
    if options.peer:
        answered = read(options.peer)
        if not answered.reindex(columns=runs.columns).equals(runs):
            parser.error(f"{options.peer} does not hold the runs of {options.table}")
        peer = answered[[f"peer_{time}" for time in TIMES]].set_axis(TIMES, axis=1).dropna()
    predictors = {
        "unmeasured": lambda: unmeasured(runs, options.models),
        "from_one_layout": lambda: from_known(first_layouts(runs), options.models),
        "from_own_benchmarks": lambda: from_own_benchmarks(runs),
        "from_one_run": lambda: from_known(((own[:1], own[1:]) for own in _colocated(runs)), options.models),
        "from_one_run_alone": lambda: from_one_run_alone(runs),
        "from_all_runs": lambda: from_known(((own, own) for own in _colocated(runs)), options.models),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        answers = {name: _kept(folder / f"{name}.csv", predict) for name, predict in predictors.items()}
    for part in _report(runs, peer, answers):
        print(part if isinstance(part, str) else "\n".join(part), end="\n\n")


if __name__ == "__main__":
    main()
