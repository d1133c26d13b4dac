"""Inputs for the tests of the Layouts view."""

from gpuscope.dashboards.library import Run

# Nothing in it says that these ran on eight GPUs.
SWEEP = """concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms
1,2048,32,130,8.1
4,2048,32,260,16
16,2048,32,700,48
4,512,32,90,10.2
"""


def benchmarked(folder):
    (path := folder / "sweep.csv").write_text(SWEEP)
    return Run("sweep", benchmarks=[path], ready=True)
