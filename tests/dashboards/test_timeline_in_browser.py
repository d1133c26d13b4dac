"""The timeline's panels and boxes in Chromium, on a laptop's screen."""

import json
import re

from browser_pages import painted, query
from playwright.sync_api import expect

from gpuscope.results.analysis import proposals_of

LAPTOP = {"width": 1280, "height": 720}
# The middle of the widest slice on the first track that has these words in its title.
_WIDEST = """(words) => {
  const host = document.querySelector(".scene"), data = JSON.parse(host.dataset.scene);
  const { gutter, rows } = new gpuscope.Painter(data, innerHeight - 265);
  const row = rows.find((row) => row.title.includes(words)), [from, to] = data.range;
  const seen = row.start.map((start, i) => [Math.max(start, from), Math.min(start + row.length[i], to)]);
  const [start, end] = seen.reduce((a, b) => (b[1] - b[0] > a[1] - a[0] ? b : a));
  const x = gutter + (((start + end) / 2 - from) / (to - from)) * (host.clientWidth - gutter);
  return { x, y: row.y + row.height / 2 - host.scrollTop };
}"""


def opened(tab, address):
    page = tab(address)
    page.set_viewport_size(LAPTOP)
    painted(page)
    return page


def click_track(page, words):
    page.locator("canvas").click(position=page.evaluate(_WIDEST, words))


def test_evidence_shows_each_chain_and_a_clicked_op_comes_into_view(tab, library):
    proposals = proposals_of(library.runs["eager"].analysis)
    place, fusion = next((i, each) for i, each in enumerate(proposals) if each.kind == "fusion")
    page = opened(tab, f"?view=timeline&evidence={place}")
    aside, chains = page.locator("aside"), [*fusion.places, *fusion.more.values()]
    expect(aside).to_contain_text(f"{sum(map(len, chains))} ops picked out")
    tracks = json.loads(page.locator(".scene").get_attribute("data-scene"))["tracks"]
    lit = {
        op for t in tracks if t["kind"] == "device" for op, on in zip(t["op"], t["lit"], strict=True) if on
    }
    assert all(lit & set(chain) for chain in fusion.places)
    aside.get_by_text(fusion.evidence[1]).click()
    expect(aside.locator("[aria-current=true]")).to_have_text(fusion.evidence[1])
    expect(aside).to_contain_text(f"{len(chains[1])} ops picked out")

    page = opened(tab, f"?view=timeline&evidence={place}&step=1&op=")
    click_track(page, "stream")
    expect(page.locator(".picked").get_by_text("Why it started then")).to_be_in_viewport()
    expect(page.locator(".picked h3")).to_be_in_viewport()
    click_track(page, "Critical path")
    expect(page.locator(".picked")).to_contain_text("the host's time before it")


def test_a_frame_on_the_overview_and_a_host_slice_give_occurrences_and_cost(tab):
    page = tab("?view=overview")
    frame = page.locator(".bars .name:has(a[href*='find='])").filter(has_text=".py(").first
    figure = frame.locator("xpath=following-sibling::*[2]").inner_text()
    frame.locator("a").click()
    aside = page.locator("aside")
    expect(aside).to_contain_text(f"Self, without the profiler{figure}")

    page = opened(tab, "?view=timeline&step=1&layer=1")
    aside, before = page.locator("aside"), painted(page)
    click_track(page, "Python")
    expect(aside).to_contain_text(re.compile(r"\.py\(\d+\).*Occurrence.*Self time"))
    number = int(re.search(r"Occurrence (\d+)", aside.inner_text())[1])
    assert painted(page) == before
    aside.get_by_text("Next").click()
    expect(aside).to_contain_text(f"Occurrence {number + 1} of")


def test_the_boxes_follow_the_view_and_search_keeps_its_place(tab):
    page = opened(tab, "?view=timeline&step=1")
    step, layer = (page.get_by_role("combobox", name=name) for name in ("Step", "Layer"))
    expect(step).to_have_value("1")
    for _ in range(8):  # an eighth of the view each
        page.keyboard.press("d")
    expect(step).to_have_value("2")
    layer.select_option("layer 2")
    expect(page).to_have_url(re.compile("layer=2"))
    expect(page.locator(".scene")).to_have_attribute("data-scene", re.compile('"layer":"2"'))
    place = painted(page)
    assert (step.input_value(), query(page)["step"]) == ("2", "2")

    page.get_by_placeholder("kernel, op or role").fill("expert_gemm")
    page.keyboard.press("Enter")
    expect(page.locator("aside")).to_contain_text("Matches for expert_gemm")
    assert painted(page) == place
    page.get_by_text("Nearest").click()
    expect(page.locator(".picked")).to_contain_text("decode step 2, layer 2")
    place = painted(page)
    page.get_by_text("Clear", exact=True).click()
    expect(page.locator("aside")).not_to_contain_text("Matches for")
    assert painted(page) == place and layer.input_value() == "2"
    page.get_by_label("Show all").click()
    expect(step).to_have_value("all")
    expect(layer).to_be_disabled()
