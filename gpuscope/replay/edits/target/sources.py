"""Says what a move rests on."""

from collections.abc import Iterator

from gpuscope.deployment.touched import touched_with_skew
from gpuscope.replay.assumptions import UNSEEN_SKEW
from gpuscope.replay.edits.target.edit import Move
from gpuscope.replay.edits.target.rescaling import Rescaling
from gpuscope.rules import Role
from gpuscope.units import count, duration, step_name

ACCURACY = "Check accuracy on your own tasks before you serve it."


def sources(move: Move) -> Iterator[str]:
    tabled = sorted({str(each.part.role) for each in move.changed if each.by_table})
    roofline = "by the roofline, with its fixed cost kept"
    if any(each.changes_vendor for each in move.phases.values()):
        yield (
            "Another vendor's libraries run the step, so each kernel takes the cost model's usual time, "
            "and the range reaches to its recorded time scaled by the roofline."
        )
    elif tabled:
        yield (
            "Each kernel's recorded time is scaled: by a ratio of two entries of the kernel tables in "
            f"{', '.join(tabled)} where they have both, and elsewhere {roofline}."
        )
    else:
        yield f"Each kernel's recorded time is scaled {roofline}. No kernel table is used."
    for phase, found in move.phases.items():
        if found.moves and (facts := list(_facts(move, found))):
            yield f"In a {step_name(phase)}, {'; '.join(facts)}."


def _facts(move: Move, found: Rescaling) -> Iterator[str]:
    before, after = found.before, found.after
    if after.padded != before.padded and after.padded > after.batch.decode.count:
        yield f"padding runs {count(after.batch.decode.count, 'request')} as {after.padded:.0f}"
    if after.prompts > after.batch.prefill.count:
        own = count(after.prompts / after.parallel.dp, "prompt")
        yield f"the fullest data-parallel rank has {own}, and the others wait for it"
    if (layers := after.model.shape.experts) and before.batch.tokens != after.batch.tokens:
        most, likely, fewest = (
            touched_with_skew(layers[0], after.batch.tokens, each) for each in found.skews
        )
        unseen = found.skews is UNSEEN_SKEW
        why = "from skewed to even routing, as the trace shows no skew" if unseen else "at the trace's skew"
        yield f"{likely:.0f} ({fewest:.0f}-{most:.0f}) of {layers[0].count} experts are touched, {why}"
    if layers and 1 < after.parallel.ep != before.parallel.ep:
        yield "the busiest GPU's experts set the pace"
    if kernels := sum(each.quantising for each in found.parts):
        ns = sum(each.quantising_ns for each in found.parts)
        yield f"{count(kernels, 'kernel')} that quantise inputs add {duration(ns)}"
    gone = [each.part for each in found.parts if each.gone]
    if kernels := sum(part.kernels for part in gone if part.role is Role.QUANTISE):
        yield f"{count(kernels, 'kernel')} that quantise inputs go away, with their launches"
    if names := [part.name for part in gone if part.role is Role.COMMUNICATION]:
        yield f"no {' or '.join(names)} is left"
    if added := move.collectives.get(found.phase):
        source = "the tables" if added.by_table else "the link's usual rate"
        yield f"new collectives add {duration(added.step_ns)}, by {source}"
