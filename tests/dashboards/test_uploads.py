"""Files that a browser sends: for a field, or as a run."""

import io

import pytest
from werkzeug.test import Client

from gpuscope.dashboards.app import create_app
from gpuscope.dashboards.guard import Guard
from gpuscope.dashboards.library import Library

OURS = {"X-Requested-With": "gpuscope"}


@pytest.fixture
def own():
    return Library(cache=False)


@pytest.fixture
def browser(own, tmp_path_factory):
    return Client(create_app(own, tmp_path_factory.mktemp("uploads"), Guard()))


def send(browser, files, **query):
    data = [(io.BytesIO(content), name) for name, content in files]
    return browser.post("/upload", query_string=query, data={"file": data}, headers=OURS)


def test_a_field_gets_names_and_never_paths(own, browser):
    both = [("hf_quant_config.json", b"1"), ("config.json", b"2")]
    assert [send(browser, both, field="config").json["value"] for _ in "ab"] == [
        "config.json",
        "config.json (2)",
    ]
    config = own.files["config.json"]
    assert (config.read_text(), config.with_name("hf_quant_config.json").read_text()) == ("2", "1")
    assert own.without_folder(f"{config}: no") == "config.json: no"
    assert (
        send(browser, [("../a.csv", b""), ("b.csv", b"")], field="benchmarks").json["value"] == "a.csv/b.csv"
    )
    for field, files in (("arrivals", both), ("config", both[:1]), ("gpu", both[:1])):
        assert send(browser, files, field=field).status_code == 400
    assert not own.runs
