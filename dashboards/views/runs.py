"""The list of runs, and what stands in for one while it is read."""

from urllib.parse import urlencode

from gpuscope.dashboards.blocks import Element, el
from gpuscope.dashboards.forms import in_fields
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.parts import stack, tags, waiting
from gpuscope.dashboards.views.context import Context
from gpuscope.render.analysis import subject
from gpuscope.units import count


def page(context: Context) -> Element:
    runs = list(context.library.runs.values()) if context.library else []
    groups = {
        "Your runs": [run for run in runs if not run.sample],
        "Samples": [run for run in runs if run.sample],
    }
    asked = context.query.get("run")
    blank = "?" + urlencode({"run": context.library and context.library.blank.name, "view": "deployment"})
    drop = el(
        ".absent.drop",
        el("strong", "Drop a trace here, all the ranks of a job, or a before and an after"),
        el(
            "p",
            "PyTorch profiler, Nsight Systems or rocprofv3. The copy is deleted when the server stops.",
        ),
        el("p", "For a folder that gpuscope record wrote, choose all its files, or a zip or tar of it."),
        el("button.button", "Choose files"),
        el("p", role="status"),
        el("p", "Or, with no copy: ", el("code", "gpuscope dashboard PATH")),
    )
    return stack(
        el(
            ".heading",
            el(
                "div",
                el("h1", "Open a trace"),
                el("p.note", "See where a step's time goes, what to change, and what that will gain."),
            ),
        ),
        el(".finding", f"This dashboard has no run named {asked}.") if asked and not context.run else None,
        drop,
        el(
            "p.note",
            "No trace yet? ",
            el("a", "Plan layouts from a model's config and a GPU", href=blank),
            ".",
        ),
        (
            (el("h3", title), el(".runs", (_entry(run) for run in group)))
            for title, group in groups.items()
            if group
        ),
    )


def _entry(run: Run) -> Element:
    recording = run.analysis.recording if run.analysis else None
    about = run.error or (subject(run.analysis) if run.analysis and run.inspector else "Click to open.")
    link = el(
        "a.card",
        el("h3", run.name),
        el("p.note", tags(recording.synthetic, recording.on_cpu) if recording else None, about),
        href="?" + urlencode({"run": run.name}),
    )
    return el(".entry", link, _removal(run))


def _removal(run: Run) -> Element | None:
    hint = "Delete the dashboard's copy"
    return el("button.quiet", "Remove", data_remove=run.name, title=hint) if run.dropped_in else None


def unless_read(context: Context, run: Run) -> Element | None:
    """Progress or an error. Asking starts the reading."""
    if run.original and run.error:
        what, way_out = "The deployment cannot be used", context.button("Correct it", "deployment")
        return el(".absent", el("strong", what), el("p", in_fields(run.error)), way_out)
    if run.error:
        return el(".absent", el("strong", "That could not be opened"), el("p", run.error), _removal(run))
    if run.original and not run.ready:
        return waiting(f"Analysing {run.name} again", "With the deployment that you gave.", "page")
    if run.ready or context.library is None:
        return None
    context.library.open(run)
    done, total = run.files or (0, 0)
    words = (
        "Finding the critical path"
        if done == total > 0
        else f"Read {done} of {count(total, 'file')}"
        if total
        else "Reading"
    )
    return waiting(f"Opening {run.name}", words, "page", done, total)
