import os
import threading
import warnings
from dataclasses import replace

import pytest
from browser_pages import PATIENCE_MS
from dashboard_runs import (
    BROWSER_FLAGS,
    EAGER,
    both_phases,
    chromium,
    hostile,
    run_of,
    write_eager,
    write_experiment,
)
from playwright.sync_api import sync_playwright
from simulator import simulate

import gpuscope
from gpuscope.dashboards.library import Library
from gpuscope.dashboards.server import listen


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    simulate(replace(EAGER, graphs="full", ranks=4)).write(root / "graphed")
    return [write_eager(root / "eager"), root / "graphed", write_experiment(root / "experiment")]


@pytest.fixture(scope="session")
def library(folders):
    library = Library(cache=False)
    library.add_paths(folders, lambda paths: gpuscope.load(paths, cache=False))
    library.add(run_of(both_phases(), name="phases"))
    library.add(run_of(hostile(), name="hostile"))
    library.add_samples()
    return library


@pytest.fixture(scope="module")
def profile():
    if not chromium():
        notice = "The dashboard's browser tests need chromium on PATH."
        if os.environ.get("GPUSCOPE_REQUIRE_BROWSER") == "1":
            pytest.fail(notice)
        warnings.warn(f"{notice} They were skipped.", stacklevel=1)
        pytest.skip(notice)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium(), args=BROWSER_FLAGS)
        profile = browser.new_context(viewport={"width": 1400, "height": 900})
        profile.set_default_timeout(PATIENCE_MS)
        yield profile
        browser.close()


@pytest.fixture(scope="module")
def url(profile, library):
    with listen(library, port=0, prefix="/under/here/") as listening:
        threading.Thread(target=listening.server.serve_forever, daemon=True).start()
        yield listening.url
        listening.server.shutdown()


@pytest.fixture
def tab(profile, url):
    faults, own = [], (url, "data:", "blob:", "file:")

    def opened(address):
        page = profile.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.goto(address if "://" in address else url + address)
        return page

    yield opened
    ran = [page.evaluate("window.ran") for page in profile.pages]
    for page in profile.pages:
        page.close()
    assert faults == [] and not any(ran)
