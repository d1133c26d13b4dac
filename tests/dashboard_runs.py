"""Runs for the dashboard's tests, and ways to read its pages."""

import json
import shutil
from dataclasses import replace

import numpy as np
from model_configs import DENSE
from simulator import SAMPLE, simulate
from sketch import (
    ACTIVATION,
    ALL_REDUCE,
    ATTENTION,
    DECODE,
    EXPERTS,
    GEMM,
    NORM,
    PREFILL,
    Sketch,
    load,
    queued,
)

import gpuscope
from gpuscope.collectors.side_tables import write_table
from gpuscope.dashboards.blocks import Detail, Element
from gpuscope.dashboards.library import Library, Run
from gpuscope.dashboards.views.context import Context
from gpuscope.interference.summary import summarise, write_interference
from gpuscope.readers.inputs.interference import Measurements, ModeStatus, TenantFacts, Trial
from gpuscope.side_format import METRICS

EAGER = replace(SAMPLE, layers=4, steps=4, stacks=True, clock_skew_ns=0)
MARKUP = "<img src=x onerror=window.ran=1></script><b>%{x}"
FORMULA = "=HYPERLINK(1);+2"
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def chromium():
    """The shell draws no window around its pages, and so opens them sooner."""
    names = ("chromium-headless-shell", "chromium", "chromium-browser")
    return next(filter(None, map(shutil.which, names)), None)


def write_eager(folder):
    """A simulated job, with made-up NVML readings and routing in which expert 3 is hot."""
    simulate(EAGER).write(folder)
    ops = gpuscope.load(folder, cache=False).ops
    for rank, mine in ops.groupby("rank"):
        times = np.linspace(0, np.ptp(mine["start_ns"]), 40).astype(int) + mine["start_ns"].min()
        rows = [
            {
                "time_ns": int(time),
                "device": int(mine["device"].iloc[0]),
                "utilisation": 0.4,
                "power_w": 300 + 5 * place,
            }
            for place, time in enumerate(times)
        ]
        columns = {"time_ns": "int64", "device": "int32"} | dict.fromkeys(METRICS, "double")
        write_table(
            folder,
            rank,
            "nvml",
            columns,
            rows,
            gpus=[{"device": rows[0]["device"], "key": f"gpu{rank}"}],
        )
        routers = mine[mine["role"] == "router"].drop_duplicates(["step", "layer"])
        tokens = [9 if expert == 3 else 1 for expert in range(16)]
        calls = [
            {"time_ns": op.launch_ns, "layer": op.layer, "tokens": tokens} for op in routers.itertuples()
        ]
        columns = {"time_ns": "int64", "layer": "int32", "tokens": "int32[]"}
        write_table(folder, rank, "routing", columns, calls, placement={})
    return folder


def write_experiment(folder, names=("prefill", "decode")):
    def trial(seat, slowdown, split=None):
        ns, mode = round(1e7 * slowdown), split and "mps"
        rounds, beside = (ns - 1000, ns, ns + 1000), split and names[1 - seat]
        return Trial(
            0,
            mode,
            split,
            names[seat],
            beside,
            seat * bool(split),
            None,
            split and "CAP=1",
            500,
            ns,
            ns,
            ns,
            rounds,
            rounds,
            None,
        )

    trials = [trial(0, 1), trial(1, 1)]
    for split, first, second in ((0.25, 3.0, 1.1), (0.5, 1.7, 1.3), (0.75, 1.2, 2.5)):
        trials += [trial(0, first, split), trial(1, second, split)]
    tenants = tuple(TenantFacts(name, "command", False, ("serve",)) for name in names)
    folder.mkdir(exist_ok=True)
    write_interference(
        summarise(
            Measurements(False, "H100", {}, tenants, (ModeStatus("mps", "confirmed", ""),), tuple(trials))
        ),
        folder,
    )
    return folder


def both_phases():
    sketch, now = Sketch(), 0
    for mark, ns in [(PREFILL, 900), (DECODE, 100), (DECODE, 100)] * 3:
        sketch.clock = now
        queued([NORM, GEMM, ATTENTION, EXPERTS] * 2, ns=ns, mark=mark, sketch=sketch)
        now += 8 * (ns + 1) + 30
    return sketch


def rescalable(folder):
    """A prefill step and then decode steps of four requests, with the options that load them."""
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 3, "hidden_size": 4096, "vocab_size": 32_000}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config |= {"intermediate_size": 8192, "moe_intermediate_size": 1024}
    (folder / "config.json").write_text(json.dumps(config | {"num_experts": 64, "num_experts_per_tok": 4}))
    layer = [(NORM, 2), (GEMM, 20), (ATTENTION, 12), (GEMM, 14), (NORM, 2), (GEMM, 4)]
    layer += [("topkGatingSoftmax", 2), (EXPERTS, 90), (ACTIVATION, 2), (EXPERTS, 45)]
    sketch, now, host = Sketch(), 100, 0
    for mark in ["step[EXTEND bs=1 toks=4]", *["step[DECODE bs=4]"] * 3] * 2:
        graph = sketch.call("cudaGraphLaunch", host + 1, host + 4)
        for name, us in [*layer * 3, (NORM, 2), (GEMM, 100)]:
            sketch.kernel(name, now, now := now + us, by=graph)
        sketch.mark(mark, host, (host := host + 10) - 1)
    options = {"config": folder / "config.json", "context": 1000, "engine": "sglang"}
    return sketch.write(folder / "served.json"), options


def hostile():
    """Every name that a trace can give is markup or a formula."""
    sketch = queued([MARKUP, FORMULA, GEMM], steps=3)
    sketch.mark(MARKUP, 1, 5)
    sketch.header["deviceProperties"] = [sketch.header["deviceProperties"][0] | {"name": MARKUP}]
    return sketch


def run_of(*sketches, name="sketch", window="steps"):
    run = Run.of(gpuscope.analyze(load(*sketches), window=window))
    run.name = name
    return run


def context_of(run, **query):
    library = Library()
    library.add(run)
    return Context(run, {key: str(value) for key, value in query.items()}, library)


def walk(block):
    yield block
    inside = (
        block.children if isinstance(block, Element) else [block.content] if isinstance(block, Detail) else []
    )
    for child in inside:
        yield from walk(child)


def words(block):
    return " ".join(" ".join(each for each in walk(block) if isinstance(each, str)).split())


def found(block, kind):
    return [each for each in walk(block) if isinstance(each, kind)]


def attributes(block, name):
    return [each.attributes[name] for each in found(block, Element) if name in each.attributes]


def graph_replays(folder, **options):
    """Four replays of a dense model's decode step of 8 tokens on an H100. Its GEMMs take 610 us in each."""
    layer = [
        (NORM, 5),
        (GEMM, 30),
        (ATTENTION, 20),
        (GEMM, 20),
        (NORM, 5),
        (GEMM, 80),
        (ACTIVATION, 4),
        (GEMM, 40),
    ]
    sketch, now = Sketch(), 100
    for step in range(4):
        sketch.mark(DECODE, 10 * step, 10 * step + 5)
        graph = sketch.call("cudaGraphLaunch", 10 * step + 1, 10 * step + 4)
        for name, us in [*layer * 3, (NORM, 5), (GEMM, 100)]:
            sketch.kernel(name, now, now := now + us, by=graph)
    (folder / "config.json").write_text(json.dumps(DENSE))
    recording = gpuscope.load(
        sketch.write(folder / "trace.json"), config=folder / "config.json", cache=False, **options
    )
    run = Run.of(gpuscope.analyze(recording))
    run.name = "replays"
    return run


def barely_compared():
    """GEMMs beside an all-reduce for 1.04 ms, and attention, which never runs alone, for 8 ms."""
    sketch, now = Sketch(), 1000
    for place, (name, us) in enumerate([(GEMM, 100)] * 8 + [(GEMM, 130)] * 8 + [(ATTENTION, 1000)] * 8):
        sketch.kernel(name, now, now + us, launch=4 * place)
        if place >= 8:
            sketch.kernel(ALL_REDUCE, now, now + us, launch=4 * place + 2, stream=20, grid=[20, 1, 1])
        now += us + 1
    return run_of(sketch, name="barely", window="all")
