"""Results in Jupyter. They use no script, so they also show where a notebook is not trusted."""

from gpuscope.dashboards.blocks import Content, el
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.markup import as_html, asset
from gpuscope.dashboards.parts import stack
from gpuscope.dashboards.views import VIEWS, compare, draw, overview, whatif
from gpuscope.dashboards.views.context import Context
from gpuscope.results.analysis import Analysis
from gpuscope.results.comparison import Comparison
from gpuscope.results.prediction import Prediction


def analysis_html(analysis: Analysis) -> str:
    context = Context(Run.of(analysis))
    if analysis.total is None:
        return _cell(draw(VIEWS["overview"], context))
    return _cell(overview.summary(context))


def prediction_html(prediction: Prediction) -> str:
    notes = whatif.assumptions(prediction) if prediction.assumptions or prediction.caveats else None
    return _cell(whatif.outcome(prediction, prediction.phase), notes, overview.health(prediction.health, 1))


def comparison_html(comparison: Comparison) -> str:
    return _cell(compare.summary(comparison))


def _cell(*content: Content) -> str:
    return f"<style>{asset('style.css')}</style>{as_html(el('.gpuscope.notebook', stack(content)))}"
