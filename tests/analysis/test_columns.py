"""The whole-column idioms and their threads, against plain loops."""

import numpy as np
import pytest

from gpuscope import threads
from gpuscope.analysis.arrays import among, at, groups
from gpuscope.analysis.intervals import Intervals


@pytest.mark.parametrize("keys", [[], [4], [4, 4, 2, 2, 9], [4, 4, 2, 4, 4], [1, 2, 1, 3], [3, 2, 1]])
def test_groups_come_in_order_of_appearance(keys):
    expected = [[row for row, key in enumerate(keys) if key == each] for each in dict.fromkeys(keys)]
    assert [rows.tolist() for rows in groups(np.array(keys, np.int64))] == expected


@pytest.mark.parametrize("known", [[], [7], [10**15, -1, 7, 7]])
def test_among(known):
    values = [-1, 0, 7, 8, 10**15, 10**16]
    assert among(np.array(values), np.array(known, np.int64)).tolist() == [v in known for v in values]


def test_rows_out_of_range_get_the_default():
    found = [at(np.array([5, 6]), np.array(rows, np.int64), 0).tolist() for rows in ([], [1], [-1, 0], [2])]
    assert found == [[], [6], [0, 5], [0]]


@pytest.mark.parametrize("size", [0, 1, 12])
def test_overlap_is_exact_to_the_nanosecond_on_the_epoch_clock(size):
    chance, epoch = np.random.default_rng(size), 1_800_000_000 * 10**9 + 1
    start, begin = epoch + chance.integers(0, 60, size), epoch + chance.integers(-10, 70, 200)
    end, finish = start + chance.integers(0, 4, size), begin + chance.integers(0, 30, 200)
    held = {ns for pair in zip(start, end, strict=True) for ns in range(*pair)}
    expected = [len(held & set(range(*pair))) for pair in zip(begin, finish, strict=True)]
    assert Intervals.union(start, end).overlap(begin, finish).tolist() == expected


@pytest.mark.parametrize("cores", [1, 3])
def test_threads_keep_order_and_raise(cores, monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: cores)
    assert threads.thread_map(str, range(50)) == [str(n) for n in range(50)]
    assert threads.thread_map(str, []) == []
    assert [threads.both(lambda: 1, lambda: 2, rows) for rows in (0, 10**6)] == [(1, 2)] * 2
    with pytest.raises(ZeroDivisionError):
        threads.thread_map(lambda n: 1 / n, range(-5, 5))
