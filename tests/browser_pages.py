"""Ways to drive the dashboard's pages in Chromium."""

from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect

from gpuscope.dashboards.views import VIEWS

PATIENCE_MS = 90_000
expect.set_options(PATIENCE_MS)


def query(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).query, keep_blank_values=True))


def visit(page, view):
    page.locator(".tabs").get_by_text(VIEWS[view].title, exact=True).click()
    expect(page.locator(f"main[data-view={view}]")).to_be_visible()
    settled(page)


def settled(page):
    expect(page.locator(".waiting, .chart:not(:has(.main-svg)), .scene:not([data-painted])")).to_have_count(0)


def painted(page):
    return [int(time) for time in page.locator(".scene[data-painted]").get_attribute("data-painted").split()]
