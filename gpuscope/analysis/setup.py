"""The facts that fixes are chosen by: the deployment's, and what the trace shows of the engine's set-up."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from gpuscope.analysis.arrays import at, by_key, marked, named, sum_by
from gpuscope.analysis.searching import Names
from gpuscope.analysis.timeline import ROLES, CallKind, Phase, Timeline
from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.shape import LatentAttention
from gpuscope.rules import Role, Rules
from gpuscope.rules.choosing import Facts, Sign, Value
from gpuscope.trace import MISSING, Ints, Mask

_INDUCTOR_KERNEL = re.compile(r"triton_(?:poi|red|per|tem)_")
_COMPILED_CALL = "^(## Call CompiledFxGraph|Torch-Compiled Region)"
# Engines compile a few helpers even when eager. A compiled model is back in its code after every operator.
_LEAST_COMPILED = 0.05
# By the start of the GPU's name. AMD's is the gfx number, as ROCm reports it: 9.4 is gfx942.
_CAPABILITIES = {
    "7.0": ("V100",),
    "8.0": ("A100", "A800"),
    "8.6": ("A10G",),
    "8.9": ("L4", "RTX 40"),
    "9.0": ("H100", "H20", "H800", "GH200", "MI2"),
    "9.4": ("MI30", "MI32"),
    "9.5": ("MI35",),
    "10.0": ("B200", "GB200"),
    "10.3": ("B300", "GB300"),
    "12.0": ("RTX PRO", "RTX 50"),
}


def setup_facts(timeline: Timeline, deployment: Deployment, rules: Rules, rows: Ints | None = None) -> Facts:
    """Kernels are judged among `rows`, or among all that lie in a layer."""
    if rows is None:
        layered = timeline.ops.layer != MISSING
        rows = np.flatnonzero(layered if layered.any() else ~layered)
    spans, said = ([sign for sign in rules.signs if sign.source == each] for each in ("span", "setting"))
    engine = deployment.engine.known
    settings = engine.settings if engine else {}
    layers = (
        _in_text(spans, _on_host(timeline)),
        _in_structure(timeline, rows),
        kernel_facts(timeline, rules, rows),
        _in_text(said, [f"{name}={value}" for name, value in settings.items()]),
        {f"settings.{name}": value for name, value in settings.items()},
        deployment_facts(deployment),
        {"vendor": "cpu", "capability": None} if timeline.on_cpu else {},
    )
    return {name: value for facts in layers for name, value in facts.items() if value is not None}


def deployment_facts(deployment: Deployment) -> Facts:
    """A guess is left unknown, but for the layout's sizes that collectives show."""
    engine, gpu, model = deployment.engine.known, deployment.gpu.known, deployment.model.known
    facts: dict[str, Value | None] = {
        "engine": deployment.engine_name,
        "version": engine.version if engine else None,
    }
    for name in ("weights", "activations", "cache"):
        facts[name] = (precision := getattr(deployment, name).known) and precision.name
    if layout := deployment.parallel.value:
        # One all-reduce serves experts that are spread and experts that are split, so ep1 is never sure.
        shown = deployment.parallel.known or layout.gpus == 1 or layout.ep > 1
        facts |= vars(layout) | ({} if shown else {"ep": None})
    if gpu:
        facts["gpu"] = gpu.name
        if capability := next((c for c, names in _CAPABILITIES.items() if gpu.name.startswith(names)), None):
            facts |= {"capability": capability, "vendor": gpu.vendor}
    if model:
        latent = any(isinstance(mixer, LatentAttention) for mixer in model.shape.mixers)
        facts |= {"family": model.family, "moe": bool(model.shape.experts), "mla": latent}
    return facts


def kernel_facts(timeline: Timeline, rules: Rules, rows: Ints) -> Facts:
    ops, signs = timeline.ops, [sign for sign in rules.signs if sign.source == "kernel"]
    kinds, kind = np.unique(
        ops.name[rows].astype(np.int64) * len(ROLES) + ops.role[rows], return_inverse=True
    )
    names = Names([timeline.strings[name] for name in (kinds // len(ROLES)).tolist()])
    of_role = {str(ROLES[role]): mine for role, mine in by_key(kinds % len(ROLES)).items()}
    shown: dict[str, dict[int, Value]] = defaultdict(dict)
    undecided: dict[str, Mask] = defaultdict(lambda: np.ones(len(kinds), bool))
    for sign in signs:
        mine = np.arange(len(kinds)) if sign.role is None else of_role.get(sign.role)
        if mine is not None:
            found = names.found_by(sign.pattern, mine[undecided[sign.fact][mine]])
            undecided[sign.fact][found] = False
            shown[sign.fact] |= {place: _value(sign, names.lower[place]) for place in found.tolist()}
    times = sum_by(kind, ops.duration[rows], len(kinds)).tolist()
    ns: dict[str, Counter[Value]] = defaultdict(Counter)
    for fact, values in shown.items():
        for place in sorted(values):
            ns[fact][values[place]] += times[place]
    return {fact: values.most_common(1)[0][0] for fact, values in ns.items()}


def _on_host(timeline: Timeline) -> list[str]:
    """An operator may share its kernel's name, and on a CPU every kernel is one."""
    kept = marked(timeline.spans.name, len(timeline.strings)) | timeline.on_cpu
    return [text for name, text in enumerate(timeline.strings) if name not in timeline.kernels or kept[name]]


def _in_text(signs: Sequence[Sign], lines: Sequence[str]) -> dict[str, Value]:
    text = "\n".join(lines).lower()
    found: dict[str, Value] = {}
    for sign in signs:
        if sign.fact not in found and sign.pattern.search(text):
            found[sign.fact] = _value(sign, text)
    return found


def _value(sign: Sign, text: str) -> Value:
    if isinstance(sign.value, str) and "\\" in sign.value and (match := sign.pattern.search(text)):
        return match.expand(sign.value)
    return sign.value


def _in_structure(timeline: Timeline, rows: Ints) -> Facts:
    if not len(rows):
        return {}
    capability = timeline.device(int(rows[0])).compute_capability
    experts = bool(timeline.ops.plays(Role.EXPERT_GEMM, Role.ROUTER)[rows].any())
    return {
        "capability": "{}.{}".format(*capability) if capability else None,
        "moe": experts or (False if timeline.ops.plays(Role.ATTENTION)[rows].any() else None),
        "compiled": _compiled(timeline, rows),
        "graphs": bool(timeline.calls.of_kind(CallKind.GRAPH_LAUNCH).any()),
        "decode_graphs": _graphs(timeline, Phase.DECODE, Phase.VERIFY),
        "prefill_graphs": _graphs(timeline, Phase.PREFILL, Phase.MIXED),
    }


def _graphs(timeline: Timeline, *phases: Phase) -> str | None:
    steps, calls = timeline.steps, timeline.calls
    if not (mine := steps.of_phase(*phases)).any():
        return None
    replays = calls.step[calls.of_kind(CallKind.GRAPH_LAUNCH)]
    counts = np.bincount(replays + 1, minlength=len(steps) + 1)[1:][mine]
    if not counts.any():
        return "none"
    return "piecewise" if np.median(counts[counts > 0]) > max(steps.layers[mine].max() / 2, 2) else "full"


def _compiled(timeline: Timeline, rows: Ints) -> bool | None:
    ops, calls, text = timeline.ops, timeline.calls, timeline.strings
    generated = np.array([name for name in timeline.kernels if _INDUCTOR_KERNEL.match(text[name])], np.int64)
    if 20 * marked(generated, len(text))[ops.name[rows]].sum() > len(rows):
        return True
    entered = timeline.operators.name
    if named(text, entered, _COMPILED_CALL).sum() > _LEAST_COMPILED * len(entered):
        return True
    # Inside a graph, a compiled model that calls only custom kernels looks like an eager one.
    eager = timeline.launched_by(CallKind.LAUNCH, CallKind.INLINE)[rows]
    return False if np.mean(eager & (at(calls.operator, ops.launch[rows]) != MISSING)) > 0.5 else None
