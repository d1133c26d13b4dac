"""The options that say what requests are like, and what a plan then assumes."""

from collections.abc import Iterator
from dataclasses import replace

from gpuscope.errors import InputError
from gpuscope.serving.load import Load
from gpuscope.serving.planner.layouts import Setup
from gpuscope.serving.simulator import DRAFT_SHARE, Speculation

MOST_DRAFT_TOKENS = 64
# A log's share of reusable tokens is printed in whole percent.
_ROUNDING = 0.005


def speculation_of(accept_length: float | None, draft_tokens: int | None) -> Speculation:
    if accept_length is None and draft_tokens is None:
        return Speculation()
    if accept_length is None or draft_tokens is None:
        given, other = ("--draft-tokens", "--accept-length")[:: 1 if accept_length is None else -1]
        raise InputError(given, f"it needs {other}", "For instance: --draft-tokens 3 --accept-length 2.5")
    if accept_length > draft_tokens + 1:
        cause = f"with --draft-tokens {draft_tokens} a step yields at most {draft_tokens + 1} tokens"
        raise InputError(f"--accept-length {accept_length:g}", cause, "Count the step's own token once.")
    return Speculation(accept_length, int(draft_tokens))


def shaped(load: Load, length_spread: float | None, prefix_hit: float | None) -> Load:
    if length_spread is not None and load.log is not None:
        raise InputError("--length-spread", "a log has its own lengths", "Leave it out.")
    if prefix_hit and load.reusable is not None and prefix_hit > load.reusable + _ROUNDING:
        cause = f"only {load.reusable:.0%} of the log's prompt tokens repeat an earlier prefix"
        raise InputError(f"--prefix-hit {prefix_hit:g}", cause, f"Give {load.reusable:.2f} or less.")
    spread = load.spread if length_spread is None else length_spread
    return replace(load, spread=spread, prefix_hit=load.prefix_hit if prefix_hit is None else prefix_hit)


def request_notes(setup: Setup) -> Iterator[str]:
    load, speculation, source = setup.load, setup.speculation, setup.calibration.source
    measured = "The benchmarks are" if "benchmarks" in source else {"trace": "The trace is"}.get(source)
    if load.prefix_hit:
        yield (
            f"{load.prefix_hit:.0%} of prompt tokens hit the prefix cache, on whichever worker they reach. "
            "They still take room and are sent in full."
            + (f" {measured} taken to have had no hits." if "benchmarks" in source else "")
        )
    elif load.reusable and load.reusable > _ROUNDING:
        yield (
            f"No prefix is taken to be cached. A cache without limit would hold {load.reusable:.0%} of this "
            f"log's prompt tokens: give --prefix-hit, up to {load.reusable:.2f}."
        )
    if speculation.draft_tokens:
        yield (
            f"Each step verifies {speculation.draft_tokens} drafted for each request and yields "
            f"{speculation.accept_length:g} tokens. A draft pass is taken to cost {DRAFT_SHARE:.0%} of a "
            "decode step, as for an MTP or EAGLE head. Add your draft's flags to the commands."
            + (f" {measured} taken to be of a server that did not speculate." if measured else "")
        )
