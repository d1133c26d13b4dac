"""Real kernel names, model-labelled."""

import gzip
import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuscope.rules import Role, Trait, load_rules

RULES = load_rules()
ADD = "void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float> >(int)"
ADD_SCALAR = ADD.replace("CUDAFunctor_add", "CUDAFunctorOnSelf_add")
ARGMAX = (
    "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::ArgMaxOps<float> > >()"
)
FLASH_BWD = "void cutlass::device_kernel<flash::FlashAttnBwd<flash::CollectiveMainloopBwd<2> > >(Params)"
ADD_NORM = (
    "std::enable_if<(((8)>(0)))&&vllm::T<x>::exists, void>::type vllm::fused_add_rms_norm_kernel<x, 8>(int)"
)
DEEP_GEMM = "void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 4096u, (deep_gemm::GemmType){}>(float*)"

ROLES = {
    "attention": """
        flashinfer::BatchPrefillWithPagedKVCacheKernel<x>(y) BatchDecodeWithPagedKVCacheKernel kernel_mha
        BatchMLAPageAttentionHopperKernel PrefillWithKVCacheKernel sparse_attn_fwd_kernel _fwd_kernel
        _fwd_grouped_kernel_stage1 _fwd_kernel_stage2 flash_fwd_splitkv_mla_combine_kernel
        paged_attention_v2_kernel kernel_unified_attention_3d PersistentVariableLengthMergeStatesKernel
        sm90_fp8_paged_mqa_logits topKPerRowDecode topk_transform_decode_kernel get_mla_metadata_kernel
        cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<x>>>(y)
        _ZN5aiter42pa_bf16_pertokenFp8_gqa10_1tg_4w_mtp3_msk1E
        _ZN5aiter35mla_a8w8_qh64_1tg_16mx4_64nx1_sparseE fmha_cutlassF_bf16_aligned_64x64_rf_sm80
        cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16
        fused_recurrent_gated_delta_rule_fwd_kernel _selective_scan_update_kernel
        triton_tem_fused_flex_attention_0 aten::_scaled_dot_product_flash_attention_for_cpu""",
    "router": """
        vllm::moe::topkGatingSoftmax<x>(y) moeSoftmax moeTopK grouped_topk_fused_kernel
        moe_fused_gate_kernel fp32_router_gemm_kernel deepseek_v3_topk_kernel routingMainKernel
        cuda::top2_sum_gate<32>(x)""",
    "permute": """
        moe_align_block_size_kernel count_and_sort_expert_tokens_kernel _fwd_kernel_ep_scatter_1
        expandInputRowsKernel blockExpertPrefixSumKernel fusedBuildExpertMapsSortFirstTokenKernel
        permuteKernel deepep_permute_triton_kernel deep_ep::internode::get_dispatch_layout<256>(x)
        deep_ep::elastic::dispatch_copy_epilogue_impl<x>(y) hybrid_ep::scan<x>(y)""",
    "unpermute": """
        moe_sum_kernel _fwd_kernel_ep_gather finalizeMoeRoutingKernel finalizeKernelVecLoad
        unpermute_kernel deep_ep::elastic::combine_reduce_epilogue_impl<x>(y)
        _finalize_matmul_scatter_bf16""",
    "expert_gemm": """
        fused_moe_kernel batched_triton_kernel marlin_moe_wna16::Marlin<x>(y) moe_wna16_gemm_kernel
        bmm_E2m1_E2m1E2m1_Fp32_t128x8x512_swiGlu aiter::fmoe_bf16_blockscaleFp8_g1u1_silu
        ck::kernel_moe_gemm<x>(y) _matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1_swiglu
        deep_gemm::sm100_fp8_fp4_mega_moe_impl<x>(y)
        cutlass::device_kernel<cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<x>>>(y)
        _ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalINS1_17GroupProblemShapeIiEEEEEEvNT_6ParamsE
        cutlass::device_kernel<dpsk::grouped_gemm::cuda::m_grouped_fp8_ptp128c::GemmKernel>(x)""",
    "dense_gemm": """
        nvjet_tst_64x8_64x16_4x1_v_bz_TNT _w8a8_triton_block_scaled_mm sm90_xmma_gemm_bf16bf16 Kernel2
        cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16_64x64>(x)
        Cijk_Alik_Bljk_BBS_BH_MT32x32x64
        cutlass::device_kernel<dpsk::grouped_gemm::cuda::fp8_ptp128c::GemmKernel>(x) marlin::Marlin<x>(y)
        _ZN5aiter33f4gemm_bf16_per1x32Fp4_tn_256x256E triton_tem_fused_addmm_relu_0 wvSplitK_hf_sml_
        aten::addmm""",
    "activation": """
        act_and_mul_kernel silu_mul_fp8_quant_deep_gemm_kernel swigluoai_and_mul_kernel
        doGatedActivationKernel _silu_and_mul_post_quant_kernel activationDeepSeekKernel
        triton_poi_fused_mul_silu_1""",
    "norm": """
        rms_norm_static_fp8_quant_kernel FusedAddRMSNormKernel add_rmsnorm_quant_kernel
        _gemma_rmsnorm_kernel GemmaRMSNormKernel
        triton_red_fused__to_copy_add_all_reduce_mean_mul_pow_rsqrt_2""",
    "rope": "fusedQKNormRopeKernel BatchQKApplyRotaryKernel RopeQuantizeKernel fused_rope_kernel",
    "quantise": """
        per_token_group_quant_8bit_kernel dynamic_scaled_int8_quant_kernel nvfp4QuantKernel
        fp8_blockscale_gemm::scale_1x128_kernel _per_token_group_quant_mla_deep_gemm_masked_fp8""",
    "sampling": """
        TopKTopPSamplingFromProbKernel OnlineSoftmaxFusedKernel TopPRenormProbKernel TopKMaskLogitsKernel
        _topk_topp_kernel _gumbel_sample_kernel _temperature_kernel _penalties_kernel""",
    "kv_write": """
        reshape_and_cache_flash_kernel concat_and_cache_mla_kernel store_kvcache_kernel
        set_mla_kv_buffer_kernel AppendPagedKVCacheKernel""",
    "topk": "at::native::sbtopk::gatherTopK<float>(x) cub::DeviceRadixSortOnesweepKernel<x>(y)",
    "softmax": "softmax_warp_forward<float>(x) cunn_SoftMaxForward triton_per_fused__softmax_3",
    "elementwise": "triton_poi_fused_all_reduce_0 triton_poi_fused_pad_moe_forward_0 triton__0d1d2d",
    "indexing": "fbgemm_gpu::permute_2D_data_kernel<x>(y) split_embedding_codegen_forward_weighted_kernel",
    "convolution": "sm80_xmma_fprop_implicit_gemm_tf32f32 volta_scudnn_128x64_relu_small_nn_v1",
    "unknown": "my_kernel<flash::Attention>(ncclComm*) probe_group_by",
}


@pytest.mark.parametrize("role", ROLES)
def test_roles(role):
    found = {name: RULES.kernel(name).role.value for name in ROLES[role].split()}
    assert found == dict.fromkeys(found, role)


@pytest.mark.parametrize(
    ("name", "collective", "library", "traits"),
    [
        ("ncclDevKernel_AllGather_RING_LL(x)", "all_gather", "NCCL", 0),
        ("ncclKernel_ReduceScatter_RING_LL_Sum_float", "reduce_scatter", "NCCL", 0),
        ("ncclDevKernel_Reduce_Sum_f32_RING_LL", "reduce", "NCCL", 0),
        ("ncclDevKernel_SendRecv", "send_recv", "NCCL", 0),
        ("ncclSymkDevKernel_AllReduce_AGxLL_R_sum_bf16", "all_reduce", "NCCL", 0),
        ("ncclDevKernel_Generic_1(x)", "generic", "RCCL", 0),
        ("mscclKernel_Sum_half_LL", "generic", "RCCL", 0),
        ("gloo:all_to_all", "all_to_all", "gloo", 0),
        ("void deep_ep::legacy::intranode::dispatch<8>(x)", "dispatch", "DeepEP", 0),
        ("deep_ep::elastic::hybrid_combine_impl<1>(x)", "combine", "DeepEP", 0),
        ("combine", "combine", "DeepEP", 0),
        (
            "deep_ep::internode::notify_dispatch<4>(x)",
            "dispatch",
            "DeepEP",
            Trait.PEER_WAIT | Trait.HOST_WAITS,
        ),
        ("deep_ep::intranode::cached_notify_dispatch<8>(x)", "dispatch", "DeepEP", Trait.PEER_WAIT),
        ("deep_ep::intranode::cached_notify_combine<8>(x)", "combine", "DeepEP", Trait.PEER_WAIT),
        ("dpsk::ep::internode::cached_notify<false>(x)", "barrier", "DeepEP", Trait.PEER_WAIT),
        ("deep_ep::elastic::barrier_impl<1>(x)", "barrier", "DeepEP", Trait.PEER_WAIT),
        ("deep_ep::internode_ll::combine<7168>(x)", "combine", "DeepEP", Trait.HOOKED),
        ("dpsk::ep::internode::dispatch_ll<true, 3>(x)", "dispatch", "DeepEP", Trait.HOOKED),
        ("hybrid_ep::dispatch_kernel<x>(y)", "dispatch", "Hybrid-EP", 0),
        ("hybrid_ep::device_sync_kernel(x)", "barrier", "Hybrid-EP", Trait.PEER_WAIT),
        ("void (anonymous namespace)::combineKernel<x>(y)", "combine", "pplx", 0),
        ("a2a_dispatch_recv_kernel", "dispatch", "pplx", 0),
        ("moeA2ADispatchKernel", "dispatch", "TensorRT-LLM", 0),
        ("moeAllToAllKernel", "all_to_all", "TensorRT-LLM", 0),
        ("nvshmemi_proxy_rma_entrypoint_blocking", "send_recv", "NVSHMEM", Trait.ONE_SIDED),
        ("barrier_on_stream_kernel_threadgroup", "barrier", "NVSHMEM", Trait.PEER_WAIT),
        ("_ZN5aiter26cross_device_reduce_2stageIDF16bLi8ELb0EEEvPNS_8RankDataE", "all_reduce", "custom", 0),
        ("one_shot_all_reduce_norm_kernel", "all_reduce", "custom", 0),
        ("twoShotAllReduceKernel", "all_reduce", "custom", 0),
        ("transfer_page_head_kernel_impl", "kv_transfer", "custom", Trait.ONE_SIDED),
    ],
)
def test_communication(name, collective, library, traits):
    kernel = RULES.kernel(name)
    assert kernel.role is Role.COMMUNICATION
    assert (kernel.collective, kernel.library, kernel.traits) == (collective, library, traits)


def test_local_work_has_no_library():
    kernel = RULES.kernel("deep_ep::layout::get_dispatch_layout<256>(x)")
    assert (kernel.collective, kernel.library) == (None, None)


def test_deep_gemm_is_told_apart_by_its_template_argument():
    grouped = [kind for kind in range(7) if RULES.kernel(DEEP_GEMM.format(kind)).role is Role.EXPERT_GEMM]
    assert grouped == [1, 2, 3, 5, 6]
    assert RULES.kernel(DEEP_GEMM.format(0)).role is Role.DENSE_GEMM


@pytest.mark.parametrize(
    ("name", "traits"),
    [
        (ADD, Trait.ADD | Trait.FUSIBLE),
        (ADD_SCALAR, Trait.FUSIBLE),
        (ARGMAX, 0),
        (FLASH_BWD, Trait.BACKWARD),
        ("cub::DeviceScanKernel<x>(y)", 0),
        ("cublasLt::splitKreduce_kernel<32>(x)", Trait.AUXILIARY),
        ("Cijk_BS_BiasB_PostGSU4", Trait.AUXILIARY),
        ("merge_attn_states_kernel", Trait.AUXILIARY),
        ("ampere_sgemm_128x64_nn", Trait.FP32),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize64x256x8_stage3_ffma", Trait.FP32),
        ("cutlass::Kernel2<cutlass_80_simt_sgemm_128x32_8x5_nn_align1>(x)", Trait.FP32),
        ("cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_128x128_16x5_tn_align4>(x)", 0),
        ("volta_fp16_sgemm_fp16_128x64_nn", 0),
        ("_sgemm_lora_a_kernel", 0),
    ],
)
def test_traits(name, traits):
    assert RULES.kernel(name).traits == traits


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (ADD, "add"),
        (ADD_SCALAR, "add_scalar"),
        (ARGMAX, "argmax"),
        (FLASH_BWD, "FlashAttnBwd"),
        (ADD_NORM, "fused_add_rms_norm_kernel"),
        ("_ZN7ck_tile6kentryILi1ENS_12Rmsnorm2dFwdINS_8sequenceIJLi1EEEEEEEvv", "Rmsnorm2dFwd"),
        ("_ZN2at6native12_GLOBAL__N_110my_kernel2IfEEvv.kd", "my_kernel2"),
        ("_ZN4vllmL9my_kernelEPf", "my_kernel"),
        ("void <unnamed>::softmax_warp_forward<float, (int)9>(T2 *)", "softmax_warp_forward"),
        ("void deep_ep::internode::dispatch<false, 8>(int4*)", "internode::dispatch"),
        (
            "kernel_cutlass_kernel_flashinfernormkernelsrmsnormRMSNormKernel_object_at__tensorptr",
            "RMSNormKernel",
        ),
        (
            "Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT64x32x256_MI16x16x1_SN",
            "Cijk_Alik_Bljk_BBS_BH_Bias_HA..64x32x256",
        ),
    ],
)
def test_short_names(name, short):
    assert RULES.kernel(name).short == short


@given(st.sampled_from(["", "_Z", "_ZN", "void ", "at::reduce_kernel<"]), st.text("aN19_<>(): Eé\n"))
def test_any_text_gets_a_short_name(start, rest):
    assert 0 < len(RULES.kernel(start + rest).short) <= 40


@pytest.mark.parametrize("piece", ["a", "<", "moe_", "_ZN1", "triton_poi_cat_", "attn", "Kernel<int, "])
def test_long_names_stay_cheap(piece):
    started = time.process_time()
    RULES.kernel(piece * 20_000)
    assert time.process_time() - started < 0.1


@pytest.mark.parametrize(
    ("trace", "experts"),
    [
        ("moe/sglang-qwen3-30b-a3b-decode/b300.json.gz", "bmm_"),
        ("moe/vllm-mxfp4-rocm/decode_full_graph.json.gz", "_matmul_ogs"),
        ("moe/deepseek-v3-train-ep64-h800/train.json.gz", "m_grouped"),
    ],
)
def test_real_traces_are_covered(corpus, trace, experts):
    events = json.loads(gzip.decompress((corpus / trace).read_bytes()))["traceEvents"]
    names = {event["name"] for event in events if event.get("cat") == "kernel"}
    roles = {name: RULES.kernel(name).role for name in names}
    assert Role.UNKNOWN not in roles.values()
    assert {name for name in names if roles[name] is Role.EXPERT_GEMM} == {n for n in names if experts in n}
