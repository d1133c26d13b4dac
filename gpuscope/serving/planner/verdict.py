"""The planner's answer in words, and what it rests on."""

from collections.abc import Iterator, Sequence

from gpuscope.deployment.dividing import undivided
from gpuscope.serving.planner.comparison import Comparison
from gpuscope.serving.planner.layouts import TOGETHER, USUAL_KV_BYTES, Layout, Setup
from gpuscope.serving.planner.search import Score
from gpuscope.serving.planner.space import Space
from gpuscope.serving.planner.splitting import why_no_split
from gpuscope.serving.simulator import UNLIMITED
from gpuscope.units import count


def counted(scores: Sequence[Score], setup: Setup) -> list[Score]:
    """The layouts that may win. Those that rest on a guess, or that no engine runs, are only shown."""
    doubtful = {"attention-experts"} | (set() if setup.slowdowns.trusted else {"shared"})
    return [score for score in scores if score.layout.kind not in doubtful] or list(scores)


def verdict(scores: Sequence[Score], comparison: Comparison | None) -> tuple[str, str]:
    """Sets the best layout that mixes the phases against the best that does not."""
    best = scores[0]
    if not best.rate:
        link = " or a faster link" * all(score.layout.prefill_workers > 0 for score in scores)
        remedy = f"Loosen them, or use larger workers{link}."
        return "unreachable", f"No layout meets the limits, even when idle. {remedy}"
    if comparison is None:
        return "not_compared", f"The best of those tried: {best.layout.name}."
    ratio, low, high = comparison.ratio, comparison.low, comparison.high
    fewest, most = comparison.prefill_workers_low, comparison.prefill_workers_high
    name = "the best split" if most else comparison.best
    pools = f" The metrics do not settle its pools: {fewest} to {most} workers may prefill." * bool(most)
    if ratio is None:
        against = f"{name} meets the limits, and {comparison.rival} does not"
    else:
        doubt = f"{low:.2f} to {high:.2f}" if high else f"at least {low:.2f}"
        against = f"{name} gives {ratio:.2f}x ({doubt}) the goodput of {comparison.rival}"
    if not comparison.decided:
        return (
            "too_close",
            f"Too close to call: {against}{' by the middle estimates' * (ratio is None)}.{pools}",
        )
    if best.layout.kind in TOGETHER:
        return "stay_colocated", f"Stay colocated: {against}."
    if best.layout.kind == "shared":
        return "share_gpus", f"Run prefill beside decode on each GPU: {against}."
    return "disaggregate", f"Disaggregate: {against}.{pools}"


def assumptions(setup: Setup, space: Space, layouts: Sequence[Layout]) -> Iterator[str]:
    kinds, measured = {layout.kind for layout in layouts}, setup.model.gpus
    yield from setup.calibration.notes
    if space.baseline and space.baseline.chunk and setup.calibration.source == "trace":
        yield (
            f"Gains are over chunks of {space.baseline.chunk:,} tokens, the largest recorded. They err high "
            "if the engine allows larger ones, so record prompts that need several chunks."
        )
    if setup.room(setup.model.parallel) == UNLIMITED and (setup.gpu or not setup.checkpoint):
        yield "The KV cache is taken never to fill. Give --kv-tokens, or --config and --gpu."
    if not setup.checkpoint and "disaggregated" in kinds:
        yield f"A token's KV cache is taken to be {USUAL_KV_BYTES // 1000} kB. Give --config for its size."
    if not setup.checkpoint and list(space.workers) == [setup.model.parallel]:
        yield (
            f"Only workers of {count(measured, 'GPU')} were tried. Give --config and --gpu to find other "
            "sizes that the model fits."
        )
    if "disaggregated" in space.kinds and "disaggregated" not in kinds:
        yield f"Disaggregation needs two workers. Give --gpus {2 * space.workers[0].gpus} or more."
    for each in dict.fromkeys(each for layout in layouts if not layout.split for each in layout.parallels):
        if setup.checkpoint and (why := next(undivided(setup.checkpoint.shape, each, True), None)):
            yield f"An engine is likely to refuse {each}: {why}."
    if any(each.pp > 1 for layout in layouts for each in layout.parallels):
        yield "Pipelines are taken to have no bubbles. Unequal micro-batches make real ones slower."
    if "shared" in kinds:
        slow = setup.slowdowns
        factors = f"prefill runs {slow.prefill:.2f}x and decode {slow.decode:.2f}x slower"
        yield (
            f"Side by side on one GPU, {factors}, as measured under {slow.measured}."
            if slow.measured
            else f"Side by side on one GPU, {factors} by assumption. Measure it with gpuscope interference, "
            "and pass --interference."
        )
        if slow.measured and not slow.trusted:
            yield "A CPU and a GPU share differently. Run gpuscope interference on the device that serves."
    if "attention-experts" in space.kinds and "attention-experts" not in kinds:
        why = (
            why_no_split(setup)
            or "no split of this budget meets MegaScale-Infer's conditions inside the limits"
        )
        yield f"Attention was not split from the experts: {why}."
