import pytest

from gpuscope.analysis import host
from gpuscope.analysis.timeline import Lane


@pytest.mark.parametrize("at_once", [2, 100])
def test_a_stretch_is_covered_only_by_the_pieces_on_its_thread(at_once, monkeypatch):
    monkeypatch.setattr(host, "_AT_ONCE", at_once)
    lane = Lane.of(5, start=[0, 10, 20, 0, 0], end=[10, 20, 30, 30, 30], thread=[1, 1, 1, 2, 3], rank=0)
    pieces = Lane.of(3, start=[6, 27, 1], end=[22, 40, 8], thread=[1, 1, 2], rank=0)
    assert host.time_in(lane, pieces).tolist() == [4, 10, 5, 7, 0]
