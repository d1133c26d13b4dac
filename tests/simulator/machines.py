"""The machines that a serving loop runs on."""

from dataclasses import dataclass, field

from .engine import Profiler, Timing
from .kineto import RankWriter
from .layers import ATTENTION, DENSE_GEMM
from .rocm import RocmWriter

# A graph's node costs 0.7 to 2.8 us in real traces. The others are of the size that a CPU shows.
COSTLY = Profiler(frame_ns=400, op_ns=1_200, call_ns=700, node_ns=900)


@dataclass(frozen=True, eq=False)
class Machine:
    name: str
    timing: Timing
    shortest_ns: int  # what a kernel with no work takes
    kernels: dict = field(default_factory=dict)
    writer: type = RankWriter
    blocking_copy: str | None = None  # the call behind `.cpu()`, where one call both copies and waits

    def __repr__(self):
        return self.name


COMMON = {
    "embedding": "void at::native::indexSelectLargeIndex<c10::BFloat16, long>(long)",
    "rope": "void vllm::rotary_embedding_kernel<c10::BFloat16, true>(long const*, c10::BFloat16*)",
    "router": "void vllm::moe::topkGatingSoftmax<8, 128, 4, 16, int>(float const*, float*, int)",
    "expert_gemm": "fused_moe_kernel",
    "activation": "void vllm::act_and_mul_kernel<c10::BFloat16>(c10::BFloat16*, int)",
    "sampling": "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, "
    "at::native::ArgMaxOps<float>, unsigned int, long, 4> >(int)",
    "fill": "void at::native::vectorized_elementwise_kernel<4, at::native::FillFunctor<int> >(int)",
}
H100 = Machine(
    "H100",
    Timing(),
    1_800,
    COMMON
    | ATTENTION
    | {
        "norm": "void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>(c10::BFloat16*, int)",
        "dense_gemm": DENSE_GEMM["bf16"],
    },
)
# In real ROCm traces, queued kernels abut and none is shorter than about 4 us. The costs of calls are of
# the size seen there. The latency, the wake time and the queue's depth are guesses.
MI300X = Machine(
    "MI300X",
    Timing(
        launch_call=5_700,
        graph_call=27_000,
        small_call=1_700,
        latency=7_300,
        stream_gap=0,
        graph_gap=0,
        wake=11_000,
        queue_depth=4_096,
        jitter=0.03,
        sms=304,
    ),
    3_900,
    COMMON
    | {
        "norm": "_ZN5aiter24add_rmsnorm_quant_kernelIDF16bDF16bLi256ELi16ELb1ELb0ELb1ELi1EEEvPT0_",
        "dense_gemm": "Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT32x32x256_MI16x16x1_SN",
        "decode": "void paged_attention_ll4mi_QKV_mfma16_kernel<__hip_bfloat16, 128, 256>(float*)",
        "prefill": "_ZN7ck_tile6kentryILi2ENS_38FmhaBatchPrefillWithPagedKVCacheKernelINS_5ArgsEEEEEvDpT1_",
    },
    RocmWriter,
    "hipMemcpyWithStream",
)
