"""Fields stand for the command line's options, in values and in words."""

import inspect
import re
import shlex
from pathlib import Path
from urllib.parse import parse_qsl

import pandas as pd
import pytest

import gpuscope
from gpuscope.dashboards import grids
from gpuscope.dashboards.blocks import Control, Detail, Element
from gpuscope.dashboards.fields import DEPLOYMENT, FIELDS, PLAN, TARGET
from gpuscope.dashboards.forms import command, in_fields, keywords
from gpuscope.dashboards.views import VIEWS, draw
from gpuscope.dashboards.views.context import Context
from gpuscope.errors import InputError

FLAGS = {field.flag for field in FIELDS.values()}


def test_every_keyword_has_a_field():
    def names(fields):
        return {field.name for field in fields}

    plan, whatif, load = (
        set(inspect.signature(each).parameters) for each in (gpuscope.plan, gpuscope.whatif, gpuscope.load)
    )
    assert names(DEPLOYMENT + PLAN) == plan - {"source", "rules"}
    assert names(TARGET) == {name for name in whatif if name.startswith("to_")}
    assert names(DEPLOYMENT) == load - {"paths", "eager", "rules", "cache", "scheduler", "progress"}


def test_texts_become_keywords_and_a_command_line():
    query = {"gpus": " 8 ", "rate": "1.5,2", "price": "", "fewest_gpus": "1", "benchmarks": "a b.csv/$c"}
    files = {"a b.csv": Path("/x/1"), "$c": Path("/x/2")}
    assert keywords(PLAN, query, files) == {
        "gpus": 8,
        "rate": (1.5, 2),
        "fewest_gpus": True,
        "benchmarks": tuple(files.values()),
    }
    line = command("plan", PLAN, query, "my run")
    assert line == (
        "gpuscope plan 'my run' --gpus 8 --rate 1.5,2 --fewest-gpus --benchmarks 'a b.csv' --benchmarks '$c'"
    )
    assert shlex.split(line)[-1] == "$c"


@pytest.mark.parametrize(
    ("name", "text"), [("gpus", "1.5"), ("price", "nan"), ("rate", "1,,2"), ("arrivals", "../log.csv")]
)
def test_a_bad_value_names_its_field(name, text):
    with pytest.raises(InputError) as refused:
        keywords(PLAN, {name: text}, {})
    assert in_fields(str(refused.value)).startswith(f"“{FIELDS[name].label}”")


@pytest.mark.parametrize(
    ("terminal", "page"),
    [
        ("--to-batch 0: it is too few", "“New batch” 0: it is too few"),
        ("Add --config with its config.json.", "Fill in “Model config” with its config.json."),
        ("Give --gpus 2 or more.", "Set “GPUs” to 2 or more."),
        ("Give --config FILE with --gpu NAME.", "Give “Model config” with “GPU”."),
        ("Use gpuscope plan with --gpu.", "Use gpuscope plan with “GPU”."),
        ("Run gpuscope interference, and pass --seed.", "Run gpuscope interference, and fill in “Seed”."),
        ("It is slow. Add --details for ranks and kernels.", "It is slow."),
        ("They are in --json.", "They are in gpuscope analyze --json."),
        ("Or add it with --rules.", "Or add it with gpuscope dashboard --rules."),
        ("Run gpuscope record --server URL --config model/ -o run.", None),
        ("Measure it: vllm bench serve --seed 1 --max-concurrency 8", None),
        ("Start SGLang with --enable-metrics and --context-length 4096.", None),
        ("List names with gpuscope analyze --details.", None),
    ],
)
def test_messages_name_fields_and_commands_stay_whole(terminal, page):
    assert in_fields(terminal) == (page or terminal)
    assert in_fields(page or terminal) == (page or terminal)


def prose(block):
    match block:
        case str():
            yield block
        case Element(tag, _, _, children) if tag not in ("code", "pre"):
            for child in children:
                yield from prose(child)
        case Detail(content):
            yield from prose(content)
        case Control():
            yield from (block.hint, *block.options.values())


@pytest.mark.parametrize("run", ["eager", "graphed", "experiment", "phases"])
def test_no_view_names_a_flag_that_has_a_field(library, run):
    found = set()
    for name, view in VIEWS.items():
        context = Context(library.runs[run], {"view": name, "gpus": "1", "to_gpu": "B200"}, library)
        for part in filter(None, (view.page, view.detail)):
            for words in prose(draw(view, context, part)):
                if FLAGS & set(re.findall(r"--[a-z][\w-]*", words)) and in_fields(words) != words:
                    found.add((name, words))
    assert found == set()


def test_the_deployment_goes_with_links_to_its_own_run_only(library):
    context = Context(library.runs["eager"], {"view": "whatif", "gpu": "H100", "on": "1"}, library)
    assert dict(parse_qsl(context.url("timeline", step=2)[1:])) == {
        "run": "eager",
        "view": "timeline",
        "gpu": "H100",
        "step": "2",
    }
    assert context.url(run="phases") == "?run=phases&view=whatif"


def test_a_grid_takes_from_the_url_only_what_fits_it():
    frame = pd.DataFrame({"kernel": ["a"], "count": [1]})
    assert grids.filters(frame, '{"count": ["lessThan", 3], "gone": ["equals", 1]}') == {
        "count": {"filterType": "number", "type": "lessThan", "filter": 3}
    }
    for text in ("", "[]", "[" * 5000, '{"count": ["equals", NaN]}', '{"kernel": ["lessThan", "a"]}'):
        assert grids.filters(frame, text) == {}
    assert grids.order(frame, "gone,-count,kernel") == [
        {"colId": "count", "sort": "desc"},
        {"colId": "kernel", "sort": "asc"},
    ]
