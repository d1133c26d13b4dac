"""The dashboard and the report in Chromium. Any console error, or request to another host, fails a test."""

import re

import pytest
from browser_pages import painted, query, settled, visit
from dashboard_runs import FORMULA, MARKUP
from playwright.sync_api import expect
from sketch import GEMM, queued
from typer.testing import CliRunner

from gpuscope.cli import app


def test_every_view_draws(tab):
    page = tab("")
    expect(page.locator("h1")).to_contain_text("host-bound")
    for view, sign in {
        "timeline": "Longest on the critical path",
        "launches": "Why the GPU was idle",
        "moe": "Anatomy of a layer",
        "whatif": "before and after",
        "sharing": "Split sweep",
        "layouts": "No plan",
        "compare": "as fast",
    }.items():
        visit(page, view)
        expect(page.locator("main")).to_contain_text(sign)
    page.go_back()
    expect(page.locator("main[data-view=layouts]")).to_be_visible()
    page.get_by_title("Light or dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 18, 26)")


def test_zoom_click_and_search_live_in_the_url_of_their_own_tab(tab):
    page, other = tab("?view=timeline"), tab("?view=timeline")
    whole = painted(page)
    page.bring_to_front()
    page.get_by_label("Zoom in").click()
    expect(page.locator(".scene")).not_to_have_attribute("data-painted", " ".join(map(str, whole)))
    start, end = painted(page)
    assert end - start == pytest.approx(0.4 * (whole[1] - whole[0]), rel=0.01)
    assert (query(page)["from"], query(page)["to"]) == (str(start), str(end))

    page.locator("canvas").click(position={"x": 600, "y": 42})  # on the critical path
    expect(page.locator("aside")).to_contain_text("Why it started then")
    expect(page.locator("aside")).to_contain_text(re.compile(r"server/\w+\.py\(\d+\)"))
    panel = page.locator("aside").inner_text()
    page.reload()
    assert painted(page) == [start, end] and page.locator("aside").inner_text() == panel

    page.get_by_placeholder("kernel, op or role").fill("expert_gemm")
    page.keyboard.press("Enter")
    page.get_by_text("Costliest").click()
    expect(page.locator("aside .facts").first).to_contain_text("expert_gemm")
    page.get_by_role("combobox", name="Step").select_option("Whole trace")
    expect(page.locator("aside")).to_contain_text("Click an op")
    assert painted(page)[1] - painted(page)[0] > 3 * (whole[1] - whole[0])
    assert painted(other) == whole and query(other) == {"view": "timeline"}


def test_a_what_if_follows_its_controls_and_leads_to_the_evidence(tab):
    page = tab("?view=whatif")
    speedup, switch = page.locator(".tile .value").nth(2), page.get_by_label("Capture CUDA graphs")
    first = speedup.inner_text()
    switch.uncheck()
    expect(speedup).to_have_text("1.00x")
    switch.check()
    expect(speedup).to_have_text(first)
    page.get_by_role("slider").first.press("Home")
    expect(speedup).not_to_have_text(first)
    assert "0" in [value for name, value in query(page).items() if name != "on"]
    page.get_by_role("link", name="Show").first.click()
    expect(page.locator("aside")).to_contain_text(re.compile("Capture CUDA graphs.*Why it started then"))


def test_the_kernel_table_filters_and_downloads_and_names_stay_text(tab):
    page = tab("?run=hostile&view=launches")
    expect(page.locator(".ag-row")).to_have_count(3)
    page.get_by_label("Kernel Filter Input").fill("HYPER")
    expect(page.locator(".ag-row")).to_have_count(1)
    page.locator(".ag-row .ag-cell").nth(2).click()
    expect(page.locator(".variant code")).to_have_text(FORMULA)
    with page.expect_download() as download:
        page.get_by_title("Download kernels.csv").click()
    assert "\"'=HYPERLINK" in download.value.path().read_text()
    page = tab("?run=hostile&view=timeline&op=0")
    expect(page.locator("aside code.block")).to_have_text(MARKUP)
    page.locator("canvas").hover(position={"x": 590, "y": 42})
    expect(page.locator(".tooltip")).to_contain_text("compute")
    visit(page, "overview")
    expect(page.locator(".heading")).to_contain_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_samples_and_dropped_traces_open(tab, tmp_path):
    page = tab("?view=runs")
    page.get_by_text("synthetic-moe-decode", exact=True).click()
    expect(page.locator(".heading")).to_contain_text("A decode step takes")
    page.get_by_title("Open another run").click()
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Choose files").click()
    chooser.value.set_files(queued([GEMM], steps=3).write(tmp_path / "mine.json"))
    expect(page.locator(".heading")).to_contain_text("A decode step takes 101 us")
    settled(page)
    page.locator(".chart").scroll_into_view_if_needed()
    box = page.locator(".chart .point path").nth(1).bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("main[data-view=timeline]")).to_contain_text("decode step 1")


def test_a_dropped_before_and_after_can_be_compared(tab, tmp_path):
    page = tab("?view=runs")
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Choose files").click()
    sides = {"before.json": 100, "after.json": 150}
    chooser.value.set_files([queued([GEMM], 3, ns).write(tmp_path / name) for name, ns in sides.items()])
    expect(page.locator(".heading")).to_contain_text("A decode step takes 101 us")
    page = tab("?view=compare&run=before.json&after=after.json")
    expect(page.locator("h1")).to_contain_text("50% slower")


def test_the_report_stands_alone(tab, folders, tmp_path):
    result = CliRunner().invoke(app, ["report", str(folders[0]), "-o", str(tmp_path / "report.html")])
    assert result.exit_code == 0
    page = tab((tmp_path / "report.html").as_uri())
    settled(page)
    expect(page.locator("h1")).to_contain_text("host-bound")
    assert page.locator(".chart").count() > 4 and page.locator(".scene").count() == 3
    assert str(folders[0]) not in page.content() and not page.locator("a[href^='?']").count()
