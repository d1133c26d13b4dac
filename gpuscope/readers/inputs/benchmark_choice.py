"""Picks one deployment's runs out of benchmark results, and lays the options over what they say of it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from gpuscope.deployment.deployment import Deployment, differ
from gpuscope.deployment.engine import SERVING_ENGINES, Engine
from gpuscope.deployment.facts import Source, stated
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import PRECISIONS
from gpuscope.errors import InputError
from gpuscope.readers.inputs.benchmarked import Served, in_label
from gpuscope.readers.inputs.benchmarks import read_benchmarks
from gpuscope.readers.inputs.tables import plain_name
from gpuscope.rules import Rules
from gpuscope.units import count

File = str | PathLike[str]
UNSIZED = (
    "A benchmarked worker counts as one GPU, so goodput may be several times too high. "
    "Give --parallel or --measured-gpus."
)
_MOST_LISTED = 40
_FLAGS = {
    "gpu": "--gpu",
    "engine": "--engine",
    "weights": "--precision",
    "cache": "--kv-precision",
    "parallel": "--parallel",
}


@dataclass(frozen=True, eq=False)
class Benchmarks:
    """The runs of one colocated deployment. Its clients were spread over `workers`."""

    rows: pd.DataFrame
    served: Served  # as the files have it
    deployment: Deployment  # with the options
    workers: int
    worker_gpus: int | None
    notes: tuple[str, ...]

    @property
    def parallel(self) -> Parallel:
        return self.deployment.parallel.value or Parallel(tp=self.worker_gpus or 1)


def chosen_benchmarks(
    files: Sequence[File],
    given: Deployment,
    rules: Rules,
    config: File | None = None,
    gpus: int | None = None,
    traced: bool = False,
) -> Benchmarks:
    """`config` names the model by its folder, and `gpus` is --measured-gpus. `given` may be `traced`."""
    if (layout := given.parallel.said) and gpus not in (None, layout.gpus):
        cause = f"--parallel {layout} has {count(layout.gpus, 'GPU')}"
        raise InputError(f"--measured-gpus {gpus}", cause, "Give only one of them.")
    rows = read_benchmarks(files)
    notes = [f"{origin} sums up other rows, and is left out." for origin in rows.attrs["summaries"]]
    every = _completed(rows)
    kinds = list(dict.fromkeys(every))
    wanted = _values(given, Source.OPTION) | {"gpus": gpus, "model": _model_named(config, kinds)}
    served = _only(", ".join(map(str, files)), kinds, wanted, rules)
    own = [each for each in every if each == served]
    served = replace(served, kv_tokens=min((each.kv_tokens for each in own if each.kv_tokens), default=None))
    if len(kinds) > 1:
        notes.append(f"Of {len(rows)} runs, only the {len(own)} of {_shown(served)} are used.")
        if config and not wanted["model"] and len({each.model for each in kinds}) > 1:
            notes.append(
                "No model in the table has the name of --config's folder. Check that it is this one."
            )
    told = _deployment(served, rules)
    notes += _contradictions(given, told)
    notes += [
        f"The benchmarks' {what} {name[:40]!r} is not known, and is ignored."
        for what, name, fact in (
            ("GPU", served.gpu, told.gpu),
            ("engine", served.engine, told.engine),
            ("precision", served.precision, told.weights),
        )
        if name and not fact.value
    ]
    deployment = given.over(told)
    if deployment.weights.source is Source.CONFIG and differ(told.weights.value, deployment.weights.value):
        deployment = replace(deployment, weights=told.weights)  # one config serves for each quantised copy
    workers, size, deployment, said = _sized(served, deployment, gpus)
    if not (size or traced):
        said.append(UNSIZED)
    rows = rows[[each == served for each in every]].reset_index(drop=True)
    return Benchmarks(rows, served, deployment, workers, size, (*notes, *said))


def _completed(rows: pd.DataFrame) -> list[Served]:
    """A result that is silent agrees with the others, where those agree among themselves."""
    every: list[Served] = rows.served.tolist()
    for name in ("label", "model", "gpu"):  # as first spelled
        first: dict[str, str] = {}
        texts: list[Any] = [
            (text := getattr(each, name)) and first.setdefault(text.casefold(), text) for each in every
        ]
        every = [replace(each, **{name: text}) for each, text in zip(every, texts, strict=True)]
    loads = rows.duplicated(["concurrency", "input_tokens", "output_tokens"])
    if len({each.label for each in every}) == len(every) > 1 and not loads.any():
        every = [replace(each, label=None) for each in every]  # names of runs, and not of deployments
    shared = {}
    for name in (each.name for each in fields(Served) if each.name not in ("prefill_workers", "speculative")):
        if len(values := {getattr(each, name) for each in every} - {None}) == 1:
            shared[name] = values.pop()
    return [replace(each, **shared) for each in every]


def _deployment(served: Served, rules: Rules) -> Deployment:
    """What columns and settings state, over what the words of its name suggest."""

    def facts(each: Served, source: Source) -> Deployment:
        engine = Engine(each.engine, each.version) if each.engine in SERVING_ENGINES else None
        return Deployment(
            weights=stated(PRECISIONS.get(each.precision or ""), source),
            cache=stated(PRECISIONS.get(each.kv_precision or ""), source),
            parallel=stated(each.parallel, source),
            gpu=stated(rules.gpu((each.gpu or "").replace("_", " ")), source),
            engine=stated(engine, source),
        )

    return facts(served, Source.BENCHMARKS).over(facts(in_label(served.label or ""), Source.GUESS))


def _values(deployment: Deployment, *sources: Source) -> dict[str, Any]:
    """As the options spell them."""
    facts = {name: getattr(deployment, name) for name in _FLAGS}
    return {
        name: getattr(fact.value, "name", str(fact.value))
        for name, fact in facts.items()
        if fact.source in sources
    }


def _model_of(served: Served) -> str | None:
    name = served.model or (served.label and served.label.split()[0])
    return plain_name(name.rstrip("/").rpartition("/")[2]) if name else None


def _model_named(config: File | None, kinds: list[Served]) -> str | None:
    """The table's model that the config's file or folder is named after."""
    if config is None:
        return None
    path, models = Path(config).absolute(), {_model_of(each) for each in kinds}
    return next(
        (name for name in map(plain_name, (path.name, path.stem, path.parent.name)) if name in models), None
    )


def _only(source: str, kinds: list[Served], wanted: dict[str, Any], rules: Rules) -> Served:
    """An option selects by what differs in the table. Where all rows agree, it overrules them instead."""
    keys = [
        _values(_deployment(each, rules), Source.BENCHMARKS, Source.GUESS)
        | {"gpus": each.gpus or (each.parallel and each.parallel.gpus * (each.workers or 1))}
        | {"model": _model_of(each)}
        for each in kinds
    ]
    telling = [name for name, value in wanted.items() if value and len({key.get(name) for key in keys}) > 1]
    matches = [
        each for each, key in zip(kinds, keys, strict=True) if all(key.get(n) == wanted[n] for n in telling)
    ]
    colocated = [each for each in matches if not each.prefill_workers]
    if len(colocated) == 1:
        return colocated[0]
    if matches and not colocated:
        cause = "these runs are of disaggregated deployments, and step times are fitted to colocated ones"
        remedy = "Give runs of a colocated worker, and predict these with --prefill-workers and --workers."
        raise InputError(source, cause, remedy)
    listed = colocated or [each for each in kinds if not each.prefill_workers] or kinds
    lines = [f"\n  {_shown(each)}" for each in listed[:_MOST_LISTED]]
    lines += [f"\n  and {len(listed) - _MOST_LISTED} more"] * (len(listed) > _MOST_LISTED)
    left = "none" if not matches else len(colocated)
    cause = f"holds runs of {len(kinds)} deployments" + (
        f", and the options match {left}" if telling else ", which cannot be fitted as one"
    )
    remedy = (
        "Pick one with --config, --gpu, --engine, --precision, --parallel or --measured-gpus, "
        f"or save its rows in a file of their own. There are:{''.join(lines)}"
    )
    raise InputError(source, cause, remedy)


def _shown(served: Served) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(served)[:120]) or "no name"


def _contradictions(given: Deployment, told: Deployment) -> list[str]:
    options, files = _values(given, Source.OPTION), _values(told, Source.BENCHMARKS)
    return [
        f"The benchmarks say {files[name]}, but {_FLAGS[name]} {value} is taken as what they ran on."
        for name, value in options.items()
        if files.get(name, value) != value
    ]


def _sized(
    served: Served, deployment: Deployment, gpus: int | None
) -> tuple[int, int | None, Deployment, list[str]]:
    """The workers, each one's GPUs, the deployment without a layout that is overruled, and notes."""
    layout, workers, notes = deployment.parallel.value, served.workers, []
    stated_gpus = served.gpus or (served.parallel and workers and served.parallel.gpus * workers)
    if gpus and stated_gpus and gpus != stated_gpus:
        said = count(stated_gpus, "GPU")
        notes.append(f"The benchmarks say {said}, but --measured-gpus {gpus} is taken as what they ran on.")
        workers = None
    total = gpus or served.gpus
    if layout and total and (total % layout.gpus or (workers and workers * layout.gpus != total)):
        if gpus or deployment.parallel.source is Source.GUESS:
            notes.append(
                f"The benchmarks' layout {layout} does not fit {count(total, 'GPU')}, and is ignored."
            )
            layout, deployment = None, replace(deployment, parallel=Deployment().parallel)
        else:
            pool = f"{workers or 1}x{layout}"
            notes.append(
                f"The benchmarks say {count(total, 'GPU')}, but {pool} is taken as what they ran on."
            )
            total = None
    if layout:
        workers, size = workers or (total or layout.gpus) // layout.gpus, layout.gpus
    else:
        workers = workers or 1
        if total and total % workers:
            cause = f"{count(workers, 'worker')} cannot share {count(total, 'GPU')}"
            raise InputError("--benchmarks", cause, "Give one worker's layout with --parallel.")
        size = total // workers if total else 0
    if size and (workers > 1 or (served.gpus and not gpus)):
        notes.append(
            f"By the benchmarks, their clients had {count(workers, 'worker')} of {count(size, 'GPU')}."
        )
    return workers, size or None, deployment, notes
