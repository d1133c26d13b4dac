"""Sets the estimated decode step beside the one that the engine timed without the profiler."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from gpuscope.readers.inputs.metrics import ServerMetrics
from gpuscope.trace import Finding
from gpuscope.units import count

# The engine gives a mean, and at other moments; the estimate is of a typical step.
_ALLOWED = 0.1


@dataclass(frozen=True)
class ServerCheck:
    requests: int  # in the trace's typical decode step; the engine's times are for as many
    estimated_ns: int
    before_ns: int | None
    after_ns: int | None
    agrees: bool | None  # None where the two times, or the ends of their ranges, give different answers


def check_against(server: ServerMetrics | None, phases: pd.DataFrame) -> ServerCheck | None:
    """None unless the engine timed steps of the trace's batch. Totals since start-up hold other loads."""
    row = next((row for row in phases.to_dict("records") if row["phase"] == "decode"), None)
    if server is None or server.seconds is None or row is None or pd.isna(row["unprofiled_ns"]):
        return None
    fits = (server.decode, server.decode_after)
    speculates = any(fit and fit.tokens_per_request > 1.01 for fit in fits)
    requests = row["requests"] if pd.notna(row["requests"]) or speculates else row["tokens"]
    if pd.isna(requests):
        return None
    before, after = (round(ns) if fit and (ns := fit.at(requests)) else None for fit in fits)
    if not (times := [(ns, fit) for ns, fit in zip((before, after), fits, strict=True) if ns and fit]):
        return None
    estimate = row["unprofiled_ns"]
    low = min(row["unprofiled_low_ns"], estimate / (1 + _ALLOWED))
    high = max(row["unprofiled_high_ns"], estimate * (1 + _ALLOWED))
    sides = {(ns > high) - (ns < low) for ns, _ in times}
    if sides != {0}:  # an inferred time disagrees only if all of its range does
        ends = [(ns, fit.step_ns, end) for ns, fit in times for end in (fit.step_low_ns, fit.step_high_ns)]
        scaled = [ns * end / mean for ns, mean, end in ends if end is not None]
        sides |= {(ns > high) - (ns < low) for ns in scaled}
    return ServerCheck(int(requests), int(estimate), before, after, sides == {0} if len(sides) == 1 else None)


def server_findings(check: ServerCheck | None) -> Iterator[Finding]:
    if check and check.agrees is False:
        yield Finding(
            "server_disagrees",
            f"The engine's mean decode step of {count(check.requests, 'request')} is outside the range "
            "estimated without the profiler, so the host's share and the gains are in doubt.",
            "Trust the engine's time. Other context lengths or a busy host also explain it: record again "
            "under a steady load.",
        )
