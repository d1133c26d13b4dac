"""The Layouts view in Chromium."""

import pytest
from browser_pages import settled
from layout_runs import benchmarked
from playwright.sync_api import expect

import gpuscope
from gpuscope.dashboards.library import Library
from gpuscope.render.planning_words import figure


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library = Library(cache=False)
    library.add(benchmarked(tmp_path_factory.mktemp("sweep")))
    return library


def field(page, label):
    return page.get_by_role("group", name=label, exact=True).locator("input")


def enter(page, label, text):
    field(page, label).fill(text)
    page.keyboard.press("Enter")


def test_benchmarks_of_unknown_size_are_asked_about_and_then_planned_as_in_a_terminal(tab, library):
    page = tab("?run=sweep&view=layouts&gpus=16&tpot_ms=20&chunk_tokens=2048&max_batch=16")
    detail = page.locator("#detail")
    expect(detail).to_contain_text("How many GPUs did the benchmarked deployment have?")
    expect(detail.locator("table")).to_have_count(0)
    enter(page, "GPUs that were measured", "eight")
    expect(detail).to_contain_text("“GPUs that were measured” eight")
    enter(page, "GPUs that were measured", "8")

    options = {"gpus": 16, "tpot_ms": 20, "chunk_tokens": [2048], "max_batch": 16}
    plan = gpuscope.plan(benchmarks=library.runs["sweep"].benchmarks, measured_gpus=8, **options)
    expect(detail.locator("h3").first).to_have_text(plan.summary)
    expect(field(page, "First token within (ms)")).to_have_attribute("placeholder", f"{plan.ttft_limit_ms:g}")

    # Sharing has the highest goodput here, but by an assumption.
    assumed, best = plan.layouts.iloc[0], plan.layouts[plan.layouts.counted].iloc[0]
    assert not assumed.counted and "tp8" in best["name"]
    rows = detail.locator("table").first.locator("tbody tr")
    expect(rows.first).to_contain_text(best["name"])
    expect(rows.first.locator("td").nth(1)).to_have_text(figure(best.goodput))
    expect(rows.last).to_contain_text(assumed["name"])
    expect(rows.last).to_contain_text("left out of the verdict")
    settled(page)
    expect(page.locator(".legendtext", has_text="left out of the verdict")).to_have_count(2)
