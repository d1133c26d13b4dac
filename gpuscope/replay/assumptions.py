"""What the edits assume where a trace cannot tell, each with its reason.

`low` is the value that gives the least gain, and `high` the most. Estimates unless a reason says otherwise.
"""

from typing import NamedTuple

EVERY = 2**31


class Assumption(NamedTuple):
    low: float
    likely: float
    high: float


# Any edit

# Share of an unexplained silence on the host that was work. The cautious form must still do it.
SILENCE_AS_WORK, LIKELY_WAIT_AS_WORK = 0.5, 1
# Percentile of the host's time before a launch that goes with the launch. It may hold other work too.
DISPATCH_PERCENTILE = Assumption(25, 50, 90)

# CUDA graphs

# What each node adds to the launch call: much under a profiler and on older drivers, else nothing.
GRAPH_NODE_NS = Assumption(1_500, 0, 0)
# Published gaps between kernels, in a graph and in a stream: 0.5 and 0.9 us (V100), 1.3 and 2.1 us (H100).
GRAPH_GAP_LEFT = Assumption(1, 0.6, 0.25)

# Fusion

# A typical member reads two tensors and writes one. Fused, only its one new input is read.
FUSED_WORK_LEFT = Assumption(2 / 3, 1 / 3, 0)
# Members that bring a new input. A long chain keeps reusing the same few tensors.
FUSED_NEW_INPUTS = Assumption(EVERY, 2, 0)
# Timed in a loop on a CPU, the guards and wrappers of a compiled function cost as much as 20 eager calls.
COMPILED_CALL_IN_EAGER_CALLS = Assumption(40, 20, 0)
# Of the Python between a model's ops, what is left once all of it is compiled.
COMPILED_MODEL_PYTHON_LEFT = Assumption(1, 0, 0)
# The generated code still calls each op that it did not fuse, as a chain of eager ops does.
GENERATED_CALL_IN_EAGER_CALLS = Assumption(1, 1, 0)

# Grouped experts

# Work left, over the share of the SMs that an expert's GEMM filled. Half of them saturate memory.
GROUPED_WORK_PER_FILL = Assumption(4, 2, 1)
# Timed on tiny matrices, the loop inside torch's grouped product costs a third of one in Python.
CPU_GROUPED_LOOP_LEFT = Assumption(1, 1 / 3, 0)

# Overlap

# Share of a step's tokens that an expert gets, where routing was not recorded: 8 of 256, 128 or 64.
ROUTED_SHARE = Assumption(1 / 32, 1 / 16, 1 / 8)
# Compute's loss, over the share of the SMs that communication holds. The two also share memory bandwidth,
# and compute that waits for memory does not need every SM.
LOSS_PER_SM_SHARE = Assumption(2, 1, 0.5)
# SMs that a transfer holds, where its grid was not recorded: DeepEP's default.
TRANSFER_SMS = 20
# The same as a share, where the number of SMs is unknown too. GPUs have from 60 to 300.
TRANSFER_SM_SHARE = 0.15
# Rows below which a GEMM's time is that of reading its weights, on a GPU whose peaks are unknown.
# Nearly every GPU in the rules lies in this span.
RIDGE_ROWS = Assumption(450, 250, 100)
# What half of a batch leaves of a GEMM, where the step's tokens are unknown.
HALF_BATCH_GEMM_LEFT = 0.6
# gloo copies with the host's cores, and a trace does not say whether any are spare.
CPU_TRANSFER_CORE_SHARE = 0.5
# With cold caches, dispatching and allocating take many times what the quickest op does.
CPU_SETUP_IN_QUICKEST_OPS = Assumption(40, 20, 1)
# A CPU core reads the weights in the time that it multiplies this many rows, and not both at once.
CPU_WEIGHT_ROWS = 10
# Each half's extra share of that reading. At the high end, the second finds the weights in the cache.
CPU_WEIGHTS_READ_AGAIN = Assumption(0.5, 0.5, 0)

# Balance

# Share of the uneven compute that evens out. Loads change from step to step, and no placement follows them.
COMPUTE_EVENED = Assumption(0.5, 1, 1)
# Ranks on one host share cores and memory bandwidth, so one that waits already speeds up the others.
CPU_COMPUTE_EVENED = Assumption(0, 1, 1)
# The same for an all-to-all, which lasts as long as its largest share takes, unless latency sets its time.
TRANSFER_EVENED = Assumption(0, 1, 1)
# With peers out of view, a wait for them may come from uneven load or from anything else.
PEER_WAIT_LEFT = Assumption(1, 0.5, 0)
# Share of what a given placement leaves uneven that goes too. Even loads take replicas.
EVENED_BY_REPLICAS = Assumption(0, 0, 1)
# Share of a slow GPU's excess that goes. Some may be the chip's own, and not its cooling or power limit.
SLOW_GPU_MENDED = Assumption(0.5, 1, 1)

# The host

# A copy from pageable memory is staged through a pinned buffer, so it moves its bytes twice.
PINNED_COPY_LEFT = Assumption(1, 0.5, 0.25)
# Work that leaves the launching thread must still be handed over, and may contend for the GIL.
HOST_STALL_LEFT = Assumption(0.6, 0.1, 0)
# Inside a model, the next op needs that work, and nothing shows that it can be shortened.
MODEL_STALL_LEFT = Assumption(1, 0.1, 0)
# Workers have each batch ready in time, unless there are too few cores for them.
DATA_LOADING_LEFT = Assumption(0.5, 0, 0)

# The link

# What a collective takes however small it is, unless the trace shows it quicker. Published for NCCL on eight
# H100s: 7.8 us for an all-to-all and 15.5 for an all-reduce. No other link's figure is at hand.
COLLECTIVE_NS = 8_000
# A collective's fixed cost, over that one. Libraries and algorithms differ by about this much.
FIXED_COST_FACTOR = Assumption(2, 1, 0.5)
# With no peer in view, some of a kernel's time may be waiting, which no link shortens.
UNMATCHED_TIME_MOVING = Assumption(0.5, 1, 1)

# Single kernels

# Share of the gain in peak that TF32 brings. Small GEMMs do not fill the tensor cores.
TF32_GAIN_REACHED = Assumption(0.4, 0.85, 1)
# Share of the roofline that a better GEMM reaches. At the low end there is none, and the kernel stays.
ROOFLINE_REACHED = Assumption(0, 0.5, 0.8)
# Work left once a small grid is split over more blocks. Not all work can be split.
SPREAD_GRID_LEFT = Assumption(1, 0.6, 0)
# It leaves no less than this, over the share of the SMs that the grid filled. Half of them saturate memory.
SPREAD_WORK_PER_FILL = 2
# More resident warps hide latency, unless the kernel already saturates memory.
HIGHER_OCCUPANCY_LEFT = Assumption(1, 0.85, 0.6)

# The parts that dominate. "The tables" are aiconfigurator 0.12.0's for vLLM and SGLang on H100 to B300.

# Medians in the tables: memory-bound experts and attention reach 50% to 77% of the peak bandwidth.
USUAL_OF_BANDWIDTH = 0.7
# Their arithmetic comes on top: prefill's attention reaches 30% to 50% of the peak, and busy experts less.
USUAL_OF_ARITHMETIC = 0.45
# A large all-reduce in the tables sends at 50% to 80% of the link's peak.
USUAL_OF_LINK = 0.6
# Share of the gap to such a kernel that another backend, or tuning, closes. There may be no better kernel.
GAP_CLOSED = Assumption(0, 0.5, 1)
# What FP8 saves, over what the roofline saves. These are about the quartiles of the tables' shapes.
FEWER_BYTES_SAVING = Assumption(0.4, 0.8, 1.15)
SMALLER_CACHE_SAVING = Assumption(0, 0.8, 1.2)
# Experts with many tokens each are often slower in FP8, as quantising grows with the tokens.
BUSY_EXPERTS_SAVING = Assumption(-1, 0.4, 1.5)
# For a dense GEMM bound by arithmetic: over what it would save at the same share of the higher peak.
HIGHER_PEAK_SAVING = Assumption(0, 0.55, 0.9)
# A busy GEMM's time with INT4 weights, over its time at the same share of the 16-bit peak.
WIDENED_WEIGHTS_TIME = Assumption(1.1, 1, 0.8)
# Kernels added to quantise a GEMM's input: a scale for a whole tensor takes two, and a norm may do it.
QUANTISING_KERNELS = Assumption(1.5, 1, 0)

# Another batch, layout or GPU

# The tables' attention takes 9 to 15 us at its smallest, and other kernels less.
MOST_LATENCY_NS = 10_000
# Untuned experts in real traces reach a fifth of the peak bandwidth. A kernel that is slower still leaves
# most of the GPU idle, and has room for more work.
SLOWEST_OVER_USUAL = 4
# The gamma shape of experts' popularity, where the trace does not show it. Benchmarks with random tokens
# route evenly. Real text gives about 0.5 for Qwen3-30B-A3B, 2 for DeepSeek-V3 and 3 for Qwen1.5-MoE.
UNSEEN_SKEW = Assumption(1e4, 2, 0.5)
# The error of a part's change in time, as a share of that change.
DOUBT_OF_CHANGE = 0.1
# The error of its whole time where another kernel will run it: about half of the tables' span against traces.
DOUBT_OF_OTHER_KERNEL = 0.15
# The slow end on AMD, where no rate was fitted. Two MI300X decode steps took 1.5 and 1.9 times the usual.
AMD_OVER_USUAL = 2
# A ratio in the tables that is further from the roofline's than this comes of a faulty entry.
MOST_TABLE_OVER_ROOFLINE = 2
# A collective's time over that of the fastest backend. In a step it also waits for its slowest rank.
NEW_COLLECTIVE_TIME = Assumption(2, 1.25, 0.9)
# Scheduling a request, preparing its inputs and taking its token are some tens of Python statements.
HOST_NS_BY_REQUEST = Assumption(15_000, 5_000, 1_000)
