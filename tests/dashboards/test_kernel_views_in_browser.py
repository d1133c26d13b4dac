import pytest
from browser_pages import settled
from dashboard_runs import barely_compared, graph_replays, run_of
from playwright.sync_api import expect
from sketch import queued

from gpuscope.dashboards.library import Library

FILL = "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<{}> >(int)".format


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    library = Library(cache=False)
    library.add(graph_replays(tmp_path_factory.mktemp("replays")))
    library.add(barely_compared())
    others = [f"kernel_{letter}" for letter in "abcdefghijklmn"]
    library.add(run_of(queued([FILL("float"), FILL("long")] * 2 + others, steps=3), name="variants"))
    return library


def test_the_roofline_of_graph_replays_has_a_point_for_the_gemms(tab):
    page = tab("?run=replays&view=launches")
    chart = page.locator(".card", has=page.get_by_role("heading", name="Roofline")).locator(".chart")
    expect(chart.locator(".legendtext")).to_contain_text(["bf16 roof, 989 TFLOP/s", "dense_gemm"])
    expect(chart.locator(".scatterlayer .trace:last-child .point")).to_have_count(1)
    expect(page.locator(".card", has_text="Rates by role").locator("tbody tr")).to_have_count(4)


def test_a_clicked_kernel_comes_into_view_without_its_variants(tab):
    page = tab("?run=variants&view=launches")
    page.set_viewport_size({"width": 1280, "height": 720})
    expect(page.locator(".ag-row").first).to_be_attached()
    settled(page)
    for each in ("long", "float"):
        cell = page.locator(".ag-row").get_by_text(f"fill<{each}>")
        page.locator(".ag-root").evaluate("grid => grid.scrollIntoView({block: 'end'})")
        cell.click()
        expect(page.locator(".variant code")).to_have_text(FILL(each))
        expect(page.locator("[data-reveal]")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("[data-reveal]")).to_contain_text("6 runs")


def test_sharing_says_how_little_was_compared(tab):
    page = tab("?run=barely&view=sharing")
    expect(page.locator(".finding").first).to_contain_text("Only 910 us of the 9.04 ms")
    expect(page.locator(".tile", has_text="Lost beside").locator(".value")).to_have_text("unknown")
