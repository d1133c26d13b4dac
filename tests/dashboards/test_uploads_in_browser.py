"""Opening runs from the page, and saying what was deployed."""

import json

import pytest
from browser_pages import query, visit
from model_configs import MOE
from playwright.sync_api import expect
from sketch import GEMM, Sketch, queued

from gpuscope.dashboards.library import Library


@pytest.fixture(scope="module")
def library():
    return Library(cache=False)


def choose(page, words, *files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name=words).click()
    chooser.value.set_files(files)


def test_a_failed_upload_leaves_the_start_page_and_can_be_removed(tab, url, tmp_path):
    (text := tmp_path / "заметки メモ.txt").write_text("words")
    page = tab("")
    choose(page, "Choose files", text)
    expect(page.locator(".absent")).to_contain_text(f"That could not be opened{text.name}: ")
    page.goto(url)
    expect(page.locator("main[data-view=runs] .entry h3")).to_have_text(text.name)
    page.get_by_role("button", name="Remove").click()
    expect(page.locator(".entry")).to_have_count(0)


def test_two_traces_of_rank_0_are_two_runs_and_a_correction_stays_with_one(tab, tmp_path):
    names = [f"{side}-a-change-with-a-name-that-is-long.json" for side in ("before", "after")]
    for ns, name in zip((100, 120), names, strict=True):
        queued([GEMM], steps=3, ns=ns, sketch=Sketch(0, 2, clock=10**6 * ns)).write(tmp_path / name)
    (config := tmp_path / "config.json").write_text(json.dumps(MOE | {"hidden_size": "wide"}))
    page = tab("")
    page.set_viewport_size({"width": 1280, "height": 720})
    choose(page, "Choose files", *(tmp_path / name for name in names))
    expect(page.locator(".masthead .run")).to_have_text(names[0])
    visit(page, "deployment")
    assert page.locator(".masthead").bounding_box()["height"] < 56
    assert page.locator(".tabs").evaluate("tabs => tabs.scrollWidth <= tabs.clientWidth")

    choose(page, "Choose config.json", config)
    expect(page.get_by_role("alert")).to_contain_text("config.json: ")
    assert "/" not in page.get_by_role("alert").inner_text().partition(":")[0]
    page.get_by_title("Remove").click()
    expect(page.get_by_role("alert")).to_have_count(0)
    (gpu := page.get_by_role("group", name="GPU", exact=True).locator("input")).fill("B200")
    gpu.press("Enter")
    expect(page.get_by_role("row", name="GPU B200")).to_contain_text("given by you")
    visit(page, "compare")
    assert query(page)["gpu"] == "B200"
    expect(page.get_by_role("group", name="After", exact=True)).to_contain_text(names[1])
    page.locator(".brand").click()
    page.locator(".entry a", has_text=names[1]).click()
    expect(page.locator(".masthead .run")).to_have_text(names[1])
    assert query(page) == {"run": names[1]}
