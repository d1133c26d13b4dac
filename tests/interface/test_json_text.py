import json

import pytest

from gpuscope.render.json_text import json_text

ROWS = [{"name": 'a},\n    {"b', "ns": 1, "share": 0.5}, {"name": "é\x1b", "ns": None, "share": True}]


@pytest.mark.parametrize(
    "value", [ROWS, ROWS[:1], [], {}, [{}], [*ROWS, {}], [*ROWS, 1], [{"rows": ROWS}], {1: ROWS}, "\n", None]
)
def test_the_text_is_that_of_the_standard_encoder(value):
    data = {"first": value, "inner": {"second": value}}
    assert json_text(data) == json.dumps(data, indent=2)


def test_a_table_with_a_nan_is_refused():
    with pytest.raises(ValueError, match="not JSON compliant"):
        json_text({"rows": [{"ns": float("nan")}]})
