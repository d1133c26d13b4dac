"""The Overview, the report and a notebook's display give the command line's answers."""

import csv
import io
import json
import re
from dataclasses import replace
from html import unescape
from urllib.parse import parse_qsl

import pytest
from dashboard_runs import attributes, context_of, found, words
from typer.testing import CliRunner

import gpuscope
from gpuscope.cli import app
from gpuscope.dashboards.blocks import Element, el
from gpuscope.dashboards.library import Run
from gpuscope.dashboards.report import write_report
from gpuscope.dashboards.views import VIEWS, draw
from gpuscope.units import duration

REAL = {
    "sglang": ("moe/sglang-qwen3-30b-a3b-tp4ep4-gb300", "models/Qwen3-30B-A3B"),
    "olmoe": ("moe/vllm-olmoe-rtxpro6000/decode.json.gz", "models/OLMoE-1B-7B"),
}


def overview(run, **query):
    return draw(VIEWS["overview"], context_of(run, **query))


def of_class(block, name):
    return [each for each in found(block, Element) if name in each.attributes.get("class", "").split()]


def downloads(block):
    files = zip(attributes(block, "data-file"), attributes(block, "data-csv"), strict=True)
    return {name: list(csv.DictReader(io.StringIO(text))) for name, text in files}


def text_of(html):
    return " ".join(unescape(re.sub(r"<(script|style)>.*?</\1>|<[^>]*>", " ", html, flags=re.S)).split())


@pytest.fixture(scope="module", params=REAL)
def real(request, corpus):
    trace, config = (corpus / path for path in REAL[request.param])
    printed = CliRunner().invoke(app, ["analyze", str(trace), "--config", str(config), "--json"])
    return Run.of(gpuscope.analyze(gpuscope.load(trace, config=config))), json.loads(printed.stdout)


def check_figures(said, data, phase):
    name = phase["phase"]
    assert f"Median {name} step {duration(phase['step_ns'])}" in said
    assert f"Without the profiler {duration(phase['unprofiled_ns'])}" in said
    for row in [row for row in data["efficiency"] if row["phase"] == name][:4]:
        cells = said.partition(f"Headroom by role in a {name} step")[2]
        cells = cells.partition(f" {row['role']} {duration(row['time_ns'])} ")[2][:80]
        if row["floor_ns"] is None:
            assert cells.startswith("\N{EN DASH}")
            continue
        assert duration(row["floor_high_ns"] or row["floor_ns"]) in cells and row["limit"] in cells
        assert all(duration(row[key]) in cells for key in ("step_at_floor_ns", "best_ns") if row[key])
    for change in data["recommendations"]:
        gain = f"{change['speedup']:.2f}x {change['low']:.2f}\N{EN DASH}{change['high']:.2f}"
        assert f"{gain} {change['title']}" in said


def test_the_page_the_report_and_a_notebook_have_the_figures_of_the_json(real, tmp_path, monkeypatch):
    run, data = real
    # The search for layouts takes seconds, and has tests of its own.
    monkeypatch.setitem(VIEWS, "layouts", replace(VIEWS["layouts"], page=lambda _: el("div")))
    write_report(run.analysis, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    cell = run.analysis._repr_html_()
    assert len(data["phases"]) == 2 and data["efficiency"] and data["recommendations"]
    for phase in data["phases"]:
        page = overview(run, phase=phase["phase"])
        for said in (words(page), text_of(report), text_of(cell)):
            check_figures(said, data, phase)
        roles = [
            (row["role"], row["time_ns"]) for row in data["efficiency"] if row["phase"] == phase["phase"]
        ]
        assert [
            (row["role"], int(row["time_ns"])) for row in downloads(page).get("headroom.csv", [])
        ] == roles
    assert "<script" not in cell and "data-figure" not in cell
    assert len(report) < 12e6 and report.count('data-file="batch-curve.csv"') == 1


def test_each_change_leads_to_a_what_if_with_its_figure(real):
    run, _ = real
    tried = 0
    for change in of_class(overview(run), "change"):
        for link in (link for link in attributes(change, "href") if "view=whatif" in link):
            context = replace(context_of(run), query=dict(parse_qsl(link[1:], keep_blank_values=True)))
            said = words(of_class(draw(VIEWS["whatif"], context), "tiles")[0])
            gain, after = words(change).split()[0], re.search(r"→ (\S+ \w+)", words(change))
            assert not after or f"Predicted {after[1]}" in said, words(change)
            # A larger batch is advised by its gain with the prefills, and tried by its gain in decode.
            assert gain in said or "to_batch" in link, words(change)
            tried += 1
    assert tried


def test_the_page_has_the_terminals_sentences(real):
    run, _ = real
    said, terminal = words(overview(run)), " ".join(repr(run.analysis).split())
    assert re.search(r"The host in a \w+ step: .*? between passes\.", terminal)[0] in said
    assert "Fuse or disaggregate?" in said
    if len(run.analysis.recording.ranks) > 1:
        assert re.search(r"Fuse or disaggregate\? (.*?arrive\.)", terminal)[1] in said
        assert "Rank 1 came last 572 times (more time in host)" in said


def test_without_a_config_there_is_a_way_to_give_one_and_no_floor(library):
    page = overview(library.runs["phases"])
    (card,) = (each for each in of_class(page, "card") if words(each).startswith("Headroom"))
    assert "config.json" in words(card) and not re.search(r"\d", words(card))
    assert "view=deployment" in attributes(card, "href")[0]


def test_the_tiles_of_ranks_that_start_apart_fit_the_step(corpus):
    said = words(overview(Run.of(gpuscope.analyze(corpus / "multirank/dlrm-8xv100-complete"))))
    # Ranks 2, 6 and 7 are busy for 11.3 of their 33.7 ms. The others start early, and wait in a collective.
    assert "Median step 11.0 ms" in said and "GPU busy 34% 3.68 ms of 11.0 ms on ranks 2, 6-7" in said
    assert "Rank 7 came last 5 times (started later)" in said


def test_each_csv_is_the_table_beside_it(library):
    run = library.runs["eager"]
    page = overview(run)
    files, said = downloads(page), words(page)
    assert {row["rank"] for row in files["steps.csv"]} == {str(run.inspector.window.lead)}
    assert len(files["recommendations.csv"]) == len(of_class(page, "change"))
    for row in files["recommendations.csv"]:
        assert f"{float(row['speedup']):.2f}x" in said and row["title"] in said
    for column in ("mean_ns", "recorded_ns"):
        assert duration(sum(float(row[column]) for row in files["causes.csv"])) in said
    for row in files["engine-stages.csv"]:
        assert f"{row['stage'] or row['side']} {duration(float(row['time_ns']))}" in said


def test_a_report_has_every_phase_and_what_they_share_once(library, tmp_path):
    write_report(library.runs["phases"].analysis, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8").partition("<script>")[0]
    places = re.findall(r' id="([^"]+)"', html)
    wanted = {
        f"{view}-{phase}" for view in ("overview", "timeline", "moe") for phase in ("prefill", "decode")
    }
    assert wanted <= set(re.findall(r'href="#([^"]+)"', html)) <= set(places)
    assert len(places) == len(set(places))
    cards = re.findall(r'<section class="card.*?</section>', html, re.S)
    assert len(cards) == len(set(cards)) and html.count("<h3>What to change</h3>") == 1


def test_an_engines_metrics_alone_get_a_page_a_report_and_a_display(tmp_path):
    scrape = tmp_path / "metrics.txt"
    scrape.write_text(
        "vllm:num_requests_running 3\n"
        'vllm:time_to_first_token_seconds_bucket{le="+Inf"} 4\n'
        "vllm:time_to_first_token_seconds_count 4\n"
        "vllm:time_to_first_token_seconds_sum 0.5\n"
    )
    result = CliRunner().invoke(app, ["report", str(scrape), "-o", str(tmp_path / "report.html")])
    assert result.exit_code == 0, result.output
    analysis = gpuscope.analyze(scrape)
    report = text_of((tmp_path / "report.html").read_text(encoding="utf-8"))
    for said in (words(overview(Run.of(analysis))), report, text_of(analysis._repr_html_())):
        assert "No trace" in said and "First token 125 ms" in said and "TTFT mean 125 ms" in said
        assert "Decode step" not in said
