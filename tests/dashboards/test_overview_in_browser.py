import csv
import re

import pytest
from browser_pages import query, settled
from dashboard_runs import run_of
from playwright.sync_api import expect
from sketch import ALL_REDUCE, DECODE, GEMM, Sketch

from gpuscope.dashboards.report import write_report
from gpuscope.units import duration


def test_what_is_on_the_path_downloads_as_shown_and_leads_to_its_cost(tab):
    page = tab("?run=eager&view=overview")
    card = page.locator(".card", has_text="What is on that path")
    with page.expect_download() as saved:
        card.get_by_text("CSV").click()
    with saved.value.path().open(encoding="utf-8-sig") as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    shown = card.locator(".name:has(a)").evaluate_all(
        "names => names.map(name => [name.title, name.nextSibling.nextSibling.textContent])"
    )
    assert shown == [[name, duration(float(rows[name]["mean_ns"]))] for name, _ in shown]
    assert {rows[name]["list"] for name, _ in shown} >= {"Python frames", "Host ops"}
    frame, cost = next(each for each in shown if rows[each[0]]["list"] == "Python frames")
    card.get_by_title(frame, exact=True).locator("a").click()
    expect(page.locator("main[data-view=timeline] aside")).to_contain_text(cost)
    assert query(page)["find"] == frame


def test_the_tiles_agree_where_one_rank_waits_for_a_late_one(tab, library):
    ranks = [Sketch(rank, 2) for rank in range(2)]
    for sketch, start in zip(ranks, (0, 6000), strict=True):
        sketch.mark(DECODE, start, start + 10)
        sketch.kernel(GEMM, start + 20, start + 2000, start + 2)
        sketch.kernel(ALL_REDUCE, start + 2001, 9000, start + 4)
    library.add(run_of(*ranks, name="apart"))
    page = tab("?run=apart&view=overview")
    step = page.locator(".tile", has_text="Median").locator(".value").inner_text()
    said = page.locator(".tile", has_text="GPU busy").inner_text()
    share, busy, whole = re.search(r"([\d.]+)%\s+([\d.]+) ms of ([\d.]+ ms) on rank \d", said).groups()
    assert whole == step and float(share) == pytest.approx(100 * float(busy) / float(whole[:-3]), abs=1)


def test_the_report_goes_between_phases(tab, library, tmp_path):
    write_report(library.runs["phases"].analysis, tmp_path / "report.html")
    page = tab((tmp_path / "report.html").as_uri())
    settled(page)
    page.locator("#timeline-prefill").get_by_role("link", name="decode").click()
    expect(page.locator("#timeline-decode .scene")).to_be_in_viewport()
    expect(page.locator("#timeline-decode [aria-current=true]")).to_have_text("decode")
