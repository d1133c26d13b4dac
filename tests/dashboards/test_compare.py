"""The Compare view has the terminal's verdict and caveats."""

from dashboard_runs import found, run_of, words
from sketch import GEMM, queued

import gpuscope
from gpuscope.dashboards.blocks import Control
from gpuscope.dashboards.corrections import corrected
from gpuscope.dashboards.library import Library
from gpuscope.dashboards.views import compare
from gpuscope.dashboards.views.context import Context
from gpuscope.render.comparison import caveats


def test_stacks_inflate_the_eager_side_of_a_real_pair(corpus):
    folder = corpus / "pairs/mlp-eager-vs-cudagraph-rtx5080"
    eager, graphed = (
        gpuscope.load(folder / f"{name}.json.gz", cache=False) for name in ("eager", "full_graph")
    )
    for pair, side in (((eager, graphed), "first"), ((graphed, eager), "second")):
        comparison = gpuscope.diff(*pair)
        page = " ".join(words(block) for block in compare.summary(comparison) if block)
        for said in (page, " ".join(repr(comparison).split())):
            assert f"Python stacks inflate the {side} recording more than the other" in said
            assert all(message in said for message in caveats(comparison.health)["message"])


def test_the_run_sent_with_this_one_is_its_after_and_corrections_stay_out(tmp_path):
    library = Library(cache=False)
    for name, upload in (("earlier", "a"), ("before", "b"), ("after", "b")):
        library.add(run := run_of(queued([GEMM], steps=3), name=name))
        run.dropped_in = tmp_path / upload
    before = library.runs["before"]
    page = compare.page(Context(before, {}, library))
    assert [each.value for each in found(page, Control)] == ["before", "after"]
    query = {"gpu": "B200"}
    assert words(compare.page(Context(corrected(before, query, library), query, library))) == words(page)
