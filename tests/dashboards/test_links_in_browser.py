"""Inputs outlive a change of tab, and stay with their run."""

from browser_pages import query, visit
from playwright.sync_api import expect


def test_inputs_wait_for_their_view_and_give_way_to_a_target(tab):
    page = tab("?run=eager&view=whatif&kv_precision=fp8")
    slider, switch = page.get_by_role("slider").first, page.get_by_label("Capture CUDA graphs")
    slider.press("Home")
    switch.uncheck()
    page.wait_for_url("**on=*")
    visit(page, "timeline")
    with page.expect_request("**/scene?*kv_precision=fp8*"):
        page.get_by_label("Zoom in").click()
    zoom = query(page)["from"]
    visit(page, "whatif")
    expect(slider).to_have_attribute("aria-valuenow", "0")
    expect(switch).not_to_be_checked()
    page.go_back()
    expect(page.locator("main[data-view=timeline]")).to_be_visible()
    assert query(page)["from"] == zoom
    page.go_forward()
    switch.check()

    page.get_by_role("link", name="Show").first.click()
    expect(page.locator("main[data-view=timeline]")).to_be_visible()
    assert query(page)["evidence"] == "0" and query(page).get("from") != zoom
    visit(page, "whatif")
    expect(slider).to_have_attribute("aria-valuenow", "0")
    page.get_by_role("link", name="Reset all").click()
    expect(slider).to_have_attribute("aria-valuenow", "1")
    assert query(page)["kv_precision"] == "fp8"

    page.get_by_title("Open another run").click()
    page.locator(".runs").get_by_text("phases", exact=True).click()
    page.wait_for_url("**run=phases*")
    assert set(query(page)) <= {"run", "view"}
