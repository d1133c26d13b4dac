from browser_pages import query
from dashboard_runs import rescalable, run_of
from playwright.sync_api import expect
from sketch import DECODE, GEMM, Sketch

import gpuscope
from gpuscope.dashboards.library import Run
from gpuscope.render.prediction import headline


def test_a_switch_a_field_and_the_curve_give_what_whatif_does(tab, library, tmp_path):
    trace, options = rescalable(tmp_path)
    recording = gpuscope.load(trace, cache=False, **options)
    name = library.add(Run.of(gpuscope.analyze(recording)))
    page = tab(f"?run={name}&view=whatif&on=")
    page.get_by_label("Fuse").last.check()
    expect(page.locator(".tile .value").nth(2)).to_have_text(
        f"{gpuscope.whatif(recording, fuse=True).speedup:.2f}x"
    )
    batch = page.get_by_role("group", name="New batch").locator("input")
    for typed, said in (
        ("many", "“New batch” many: it is not a whole number"),
        ("48", headline(gpuscope.whatif(recording, fuse=True, to_batch=48))),
    ):
        batch.fill(typed)
        batch.press("Enter")
        expect(page.locator("#detail")).to_contain_text(said)
    expect(page.locator("#detail .legendtext", has_text="chosen")).to_have_count(2)
    expect(page.locator("code.command")).to_contain_text("--fuse --to-batch 48")
    assert query(page)["to_batch"] == "48"


def stacked(frames):
    """Host-bound steps, with this many traced Python frames before each launch."""
    sketch, now = Sketch(), 0
    sketch.header["synthetic"] = True
    for _ in range(6):
        began = now
        for _ in range(10):
            sketch.span("cpu_op", "aten::slice", now + 1, now + 2)
            sketch.span("cpu_op", "aten::as_strided", now + 1.5, now + 1.5)
            for depth in range(frames):
                start = now + 4 + depth / 2
                sketch.span("python_function", f"model.py({depth}): f", start, start + frames - depth)
            now += 20 + frames
            sketch.kernel(GEMM, now + 8, now + 11, by=sketch.call("cudaLaunchKernel", now, now + 6))
            now += 6
        sketch.mark(DECODE, began + 0.5, now)
        now += 3
    return sketch


def test_compare_says_under_its_headline_that_stacks_inflate_one_side(tab, library):
    before, after = (library.add(run_of(stacked(frames), name=f"frames{frames}")) for frames in (12, 0))
    page = tab(f"?run={before}&view=compare&after={after}")
    expect(page.locator(".finding", has_text="Python stacks inflate the first recording")).to_be_in_viewport()
