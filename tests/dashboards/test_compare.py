"""The Compare view has the terminal's verdict and caveats."""

from dashboard_runs import words

import gpuscope
from gpuscope.dashboards.views import compare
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
