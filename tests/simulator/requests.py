"""Workers that serve requests step by step, and count as the engines do. None of it is the planner's."""

import json
import random
from collections import Counter, deque
from dataclasses import dataclass

EDGES = (100, 300, 500, 700, 1000, 1500, 2000, 3000, 4000, 6000, 8000, 12000, float("inf"))


@dataclass(frozen=True)
class Service:
    """Times are seconds. `rate` is each worker's."""

    rate: float
    prompt: int
    output: int
    step: float = 0.010
    per_request: float = 0.0001
    per_token: float = 0.00004
    max_batch: int = 256
    budget: int = 8192


@dataclass
class Request:
    arrival: float
    prompt: int
    output: int
    ready: float = 0
    scheduled: float = 0
    filled: int = 0
    made: int = 0
    first: float = 0
    last: float = 0


def arrivals(service, rate, number, seed=0):
    draw, now, found = random.Random(seed), 0, []
    for _ in range(number):
        now += draw.expovariate(rate)
        lengths = (round(mean * draw.uniform(0.6, 1.4)) for mean in (service.prompt, service.output))
        found.append(Request(now, *lengths, ready=now))
    return found


def work(service, requests, duty, budget=None):
    """Serves them on one worker: "first" (prefill first), "mixed", "prefill" or "decode". Gives its steps."""
    coming, waiting, running, now, steps = deque(sorted(requests, key=lambda r: r.ready)), deque(), [], 0, []
    while coming or waiting or running:
        if not (waiting or running):
            now = max(now, coming[0].ready)
        while coming and coming[0].ready <= now:
            waiting.append(coming.popleft())
        room, filled = budget or service.budget, []
        while waiting and room and len(running) + len(filled) < service.max_batch:
            own = waiting[0]
            own.scheduled = own.scheduled or now
            taken = min(own.prompt - own.filled, room)
            own.filled, room = own.filled + taken, room - taken
            if own.filled == own.prompt:
                (running if duty == "decode" else filled).append(waiting.popleft())
        tokens = (budget or service.budget) - room
        batch = [] if tokens and duty != "mixed" else running
        took = service.step + service.per_request * len(batch) + service.per_token * tokens
        now += took
        steps.append((now, took, len(batch), tokens))
        for own in (*batch, *filled):
            own.made, own.last, own.first = own.made + 1, now, own.first or now
            own.ready = now
        running = [own for own in (*running, *filled) if own.made < own.output and duty != "prefill"]
    return steps


def goodput(service, workers, prefillers, ttft, tpot, duty="first", budget=None):
    """Requests a second for each worker at which nine in ten meet the limits, with requests dealt in turn."""

    def meets(rate):
        requests = arrivals(service, rate * workers, 1600)
        pools = (
            [("prefill", prefillers), ("decode", workers - prefillers)] if prefillers else [(duty, workers)]
        )
        for own, size in pools:
            for worker in range(size):
                work(service, requests[worker::size], own, budget)
        late = [r.first - r.arrival > ttft or (r.last - r.first) / (r.output - 1) > tpot for r in requests]
        return sum(late[400:]) <= 120

    low, high = service.rate / 2, service.rate * 2.5
    for _ in range(6):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if meets(middle) else (low, middle)
    return low


def recorded(folder, service, engine, number=1500, overlap=False, **settings):
    """Writes the run folder of one worker, and gives the true share of decoding time that was stalled."""
    requests = arrivals(service, service.rate, number)
    steps = work(service, requests, "first" if engine == "sglang" else "mixed")
    totals = Counter(seconds=steps[-1][0])
    for own in requests:
        counted = {"input": own.prompt, "output": own.output, "computed": own.prompt}
        counted |= {"ttft": own.first - own.arrival}
        counted |= {"prefill": own.first - own.scheduled} if engine == "vllm" else {}
        for name, value in counted.items():
            totals.update({f"{name}.count": 1, f"{name}.sum": value})
            if name in ("input", "output"):
                totals.update({f"{name}<={float(edge)}": int(value <= edge) for edge in EDGES})
        totals.update({"itl.count": own.output - 1, "itl.sum": own.last - own.first})
        totals["running_s"] += own.last - own.scheduled
    totals.update(_sglang_counts(steps, overlap) if engine == "sglang" else {"iterations": len(steps)})
    levels = {"replicas": 1, "kv_capacity": 2_000_000, "max_running": service.max_batch}
    stretch = {"totals": totals, "levels": levels}
    (folder / "metrics.json").write_text(json.dumps({"format": 1, "engine": engine, "unprofiled": stretch}))
    own = {"tp_size": 1, "chunked_prefill_size": service.budget, "disable_overlap_schedule": not overlap}
    own = own if engine == "sglang" else {"async_scheduling": False}
    run = {"format": 1, "settings": own | settings, "environment": {"engine": engine}}
    (folder / "run.json").write_text(json.dumps(run))
    decoding = sum(batch * (service.step + service.per_request * batch) for _, _, batch, _ in steps)
    return 1 - decoding / totals["itl.sum"]


def _sglang_counts(steps, overlap):
    """With overlap, a step is launched as the one before it starts, so the clock is read a step early."""
    totals, none = Counter(), (0, 0, 0, 0)
    for earlier, before, (end, took, batch, tokens) in zip(
        [none, none, *steps], [none, *steps], steps, strict=False
    ):
        follows = end - took - before[0] < 1e-9
        if tokens:
            spent = took + before[1] * (overlap and follows and not before[3])
            totals.update({"prefill.us": spent * 1e6, "prefill.tokens": tokens})
        elif follows and before[2]:
            us = 1e6 * (earlier[1] if overlap else before[1])
            sums = {"steps": 1, "b": batch, "us": us, "bb": batch**2, "b_us": batch * us, "tokens": batch}
            totals.update({f"decode.{name}": value for name, value in sums.items()})
    return totals
