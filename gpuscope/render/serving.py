"""Fuse or disaggregate: the answer in a few lines."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from gpuscope.render.terminal import heading, paragraph
from gpuscope.serving.disaggregation import OUTPUT_DOUBT
from gpuscope.units import count, duration, percent, speedup

if TYPE_CHECKING:
    from gpuscope.results.analysis import Analysis
    from gpuscope.results.serving import Serving

# A fusion is also recommended where it helps only a rare phase.
_WORTH_FUSING = 1.02
# As for the recommendation: the estimate is cruder than a replay.
_WORTH_SPLITTING = 1.05


def serving(analysis: "Analysis") -> Iterator[RenderableType]:
    if found := analysis.serving:
        yield heading("Fuse or disaggregate?")
        yield paragraph(answer(analysis, found))
        if facts := " ".join(grounds(found)):
            yield paragraph(facts, style="dim")


def answer(analysis: "Analysis", found: "Serving") -> str:
    fusion = next((each for each in analysis.recommendations if each.kind == "fusion"), None)
    fusing = f"fusing gains {fusion.speedup:.2f}x" if fusion else "fusing gains nothing above the noise"
    if fusion and fusion.speedup < _WORTH_FUSING:
        fusion, fusing = None, f"fusing gains under {_WORTH_FUSING - 1:.0%} overall"
    elif fusion and fusion.needs_code:
        fusing, fusion = f"fusing needs new code for its {fusion.speedup:.2f}x", None
    if found.replicas is None:
        return f"{fusing.capitalize()}; for disaggregating there is no figure. {found.missing}"
    if load := found.assumed_load:
        gain, bar = found.replicas, max(fusion.high if fusion else 0, _WORTH_SPLITTING)
        if gain.low > bar:
            opening = "Probably disaggregate"
        elif gain.high < (fusion.low if fusion else bar):
            opening = "Fuse first" if fusion else "Probably neither"
        else:
            opening = "It turns on your load"
        split = f"disaggregating {'' if fusion else 'gives '}{speedup(gain.speedup, gain.low, gain.high)}"
        return (
            f"{opening}: {fusing}, and {split}, assuming "
            f"{count(load.requests, 'request')} of {load.input_tokens:,} tokens in and "
            f"{load.output_tokens:,} out. To narrow it, record a few hundred steps while requests arrive."
        )
    if not (apart := found.recommendation):
        return f"{'Fuse' if fusion else 'Neither'}: {fusing}, and disaggregating brings no sure gain."
    both = f"disaggregating gains {apart.speedup:.2f}x, and {fusing}"
    if not fusion or apart.low > fusion.high:
        return f"Disaggregate: {both}."
    return f"Fuse first: {both}." if fusion.low > apart.high else f"Too close to call: {both}."


def grounds(found: "Serving") -> Iterator[str]:
    if found.stall_share is not None and found.longest_stall_ns is not None:
        longest = f", up to {duration(found.longest_stall_ns)} at once" * bool(found.longest_stall_ns)
        yield f"Prefill stalls decode for {percent(found.stall_share)} of the time{longest}."
    if found.expert_traffic_share:
        yield f"Expert-parallel traffic is {percent(found.expert_traffic_share)} of the critical path."
    if gain := found.single_gpus:
        yield (
            "If one GPU holds the model, that traffic vanishes, and these GPUs split by phase give "
            f"{speedup(gain.speedup, gain.low, gain.high)}."
        )
    if load := found.assumed_load:
        fewest, most = load.output_tokens // OUTPUT_DOUBT, load.output_tokens * OUTPUT_DOUBT
        yield (
            "The steps do not show how the phases mix, so the figure is the cost model's at this trace's "
            f"speed, for many such workers. Its range spans outputs of {fewest:,} to {most:,} tokens."
        )
    elif gain := found.replicas:
        yield f"Many such workers split by phase give {speedup(gain.speedup, gain.low, gain.high)}."
    if found.replicas and not found.recommendation:
        yield "Under latency limits the answer may differ: see gpuscope plan."
