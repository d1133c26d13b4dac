"""A test that takes `random_loop` runs on loops of every kind, or of those that its `kinds` mark names."""

import os
from dataclasses import replace
from functools import cache, cached_property

import pytest
from simulator import serve
from simulator.random_loops import random_loops

import gpuscope


def pytest_generate_tests(metafunc):
    if "random_loop" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("kinds")
        seeds = range(int(os.environ.get("LOOP_SEEDS", 1)))
        loops = random_loops(*mark.args if mark else (), seeds=seeds)
        metafunc.parametrize("random_loop", loops.values(), ids=loops)


class Recorded:
    """A simulated loop, and what gpuscope makes of its traces."""

    def __init__(self, loop, folder):
        self.served = serve(loop)
        self.paths = self.served.write(folder)
        self.recording = gpuscope.load(self.paths, cache=False)

    @cached_property
    def unprofiled(self):
        return serve(self.served.loop.unprofiled())

    def true_speedup(self, **changes):
        """What these changes to the loop's options gain, end to end and without the profiler."""
        runs = self.unprofiled, serve(replace(self.unprofiled.loop, **changes))
        before, after = (sum(step.ns for step in each.truth if step.closed) for each in runs)
        return before / after

    @cached_property
    def analysis(self):
        return gpuscope.analyze(self.recording).to_dict()

    @property
    def phases(self):
        return {each["phase"]: each for each in self.analysis["phases"]}

    @property
    def main(self):
        """The phase with the most time."""
        return max(self.phases.values(), key=lambda each: each["steps"] * each["step_ns"])

    def whatif(self, **changes):
        return gpuscope.whatif(self.recording, **changes).to_dict()


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    """Each loop is simulated and analysed once, for all the laws."""
    return cache(lambda loop: Recorded(loop, tmp_path_factory.mktemp("loop")))
