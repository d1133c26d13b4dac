"""Grids, sliders, and a server that is slow or gone."""

import csv
import re
import threading

from browser_pages import visit
from playwright.sync_api import expect

from gpuscope.dashboards.server import listen


def test_the_csv_and_the_url_hold_the_table_that_is_shown(tab, library):
    kernels = next(iter(library.runs["eager"].analysis.by_phase.values())).launches.by_kernel
    wanted = kernels[kernels["kernel"].str.contains("moe", case=False)].sort_values("running_ns")
    assert 1 < len(wanted) < len(kernels)
    page = tab("?run=eager&view=launches")
    page.get_by_label("Kernel Filter Input").fill("moe")
    for way in ("descending", "ascending"):
        page.locator(".ag-header-cell-text", has_text="Running").click()
        expect(page.locator(f"[aria-sort={way}]")).to_have_count(1)
    expect(page).to_have_url(re.compile("kernel_filter="))
    for leave_and_return in (lambda: None, page.reload, lambda: (visit(page, "moe"), page.go_back())):
        leave_and_return()
        expect(page.locator(".ag-row")).to_have_count(len(wanted))
        expect(page.get_by_label("Kernel Filter Input")).to_have_value("moe")
        with page.expect_download() as download:
            page.get_by_title("Download kernels.csv").click()
        rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
        assert [[row["kernel"], int(row["running_ns"])] for row in rows] == (
            wanted[["kernel", "running_ns"]].to_numpy().tolist()
        )


def test_a_slider_takes_exactly_what_is_typed_or_clicked(tab):
    page = tab("?run=eager&view=whatif")
    sliders = page.locator("[data-marks]")
    expect(sliders.last.locator(".dash-slider-mark")).to_have_count(5)
    for typed in ("0.5", "0.37"):
        sliders.first.locator("input[type=number]").fill(typed)
        page.keyboard.press("Enter")
        expect(page).to_have_url(re.compile(rf"={typed}(&|$)"))
    for slider in (sliders.first, sliders.last):  # a role's time, and the link
        for mark in slider.locator(".dash-slider-mark").all():
            mark.click()
            value = mark.inner_text().removesuffix("x")
            expect(slider.get_by_role("slider")).to_have_attribute("aria-valuenow", value)
    expect(page).to_have_url(re.compile(f"link={value}"))


def test_a_late_answer_looks_pending_and_never_replaces_a_newer_one(tab):
    page, held = tab("?run=eager&view=whatif"), []
    expect(page.locator("#detail")).to_contain_text("Speedup")
    page.route("**/_dash-update-component*", lambda route: held.append(route), times=1)
    page.get_by_role("slider").first.press("Home")
    expect(page.locator("#detail > *").first).to_have_css("opacity", "0.5")
    visit(page, "timeline")
    with page.expect_response("**/_dash-update-component*") as late:
        held[0].continue_()
    late.value.finished()
    page.route("**/_dash-update-component*", lambda route: held.append(route), times=1)
    page.locator(".tabs").get_by_text("Overview").click()
    expect(page.locator("main")).to_have_css("opacity", "0.5")
    assert "Speedup" not in page.locator("#detail").inner_text()


def test_a_stopped_server_leaves_a_notice_until_it_is_back(profile, library):
    def serve(listening):
        threading.Thread(target=listening.server.serve_forever, args=(0.05,), daemon=True).start()

    with profile.new_page() as page:
        with listen(library, port=0) as listening:
            serve(listening)
            page.goto(listening.url + "?run=eager&view=whatif")
            expect(page.locator("#detail")).to_contain_text("Speedup")
            page.wait_for_load_state("networkidle")
            port = listening.server.server_address[1]
            listening.server.shutdown()
        notice = page.get_by_text("The server does not answer, so")
        expect(notice).to_be_hidden()
        page.get_by_role("slider").first.press("Home")
        expect(notice).to_be_visible()
        expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
        page.locator(".tabs").get_by_text("Timeline").click()
        with listen(library, port=port) as listening:
            serve(listening)
            expect(page.locator("main[data-view=timeline]")).to_be_visible()
            expect(notice).to_be_hidden()
            listening.server.shutdown()


def test_the_result_looks_pending_until_the_last_of_two_requests_is_answered(tab):
    page, held = tab("?run=eager&view=whatif"), []
    result = page.locator("#detail > *").first
    expect(result).to_contain_text("Speedup")
    page.route("**/_dash-update-component*", lambda route: held.append(route))
    for key in ("Home", "End"):
        with page.expect_request("**/_dash-update-component*"):
            page.get_by_role("slider").first.press(key)
    expect(result).to_have_css("opacity", "0.5")
    with page.expect_response("**/_dash-update-component*") as first:
        held[0].continue_()
    first.value.finished()
    page.wait_for_timeout(300)
    assert result.evaluate("each => getComputedStyle(each).opacity") == "0.5"
    held[1].continue_()
    expect(result).to_have_css("opacity", "1")
