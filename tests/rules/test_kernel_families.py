"""Names from the kernel libraries' sources, model-labelled, for the families whose words mislead."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuscope.rules import Role, Trait, load_rules
from gpuscope.rules.names import find_function, split_words

RULES = load_rules()


def cute(module, name):
    return f"kernel_cutlass_kernel_{module.replace('.', '')}{name}_object_at__tensorptrbf16gmem_0"


COLLECTIVES = {
    "all_reduce": """
        vllm::tensorrt_llm::minimax_reduce_qk_rms_kernel_lamport_float4 vllm::beam::finishTwoshot
        sglang::inkling_ar_sconv_norm_kernel aiter::ar_rmsnorm_gfx1250 rdxn_on_stream_kernel
        flashinfer::comm::pcie_ipc::ipc_topo_rsag8_block_param_kernel
        flashinfer::trtllm_mnnvl_allreduce::rmsNormLamport""",
    "all_gather": """
        vllm::mnnvl_lamport_all_gather fcollect_on_stream_kernel userbuffers_fp16_sum_inplace_gpu_mc_ag
        mori::collective::OneShotAllGatherSdmaKernel sglang::attn_res_fused_direct_ag_kernel
        flashinfer::comm::pcie_ipc::all_gather::detail::recursive_doubling_kernel""",
    "reduce_scatter": """
        vllm::mnnvl_lamport_reduce_scatter_kernel sglang::attn_res_fused_pull_rs_kernel
        flashinfer::comm::pcie_ipc::reduce_scatter::detail::flat_cyclic_kernel""",
    "all_to_all": "flashinfer::comm::ulysses::ulysses_a2a_kernel helixAllToAllKernel wait_lse_combine_kernel",
    "dispatch": """
        deep_ep::extensions::dispatch_low_precision nccl_ep_jit_ht_dispatch_kernel _convert_dp_to_ep
        mori::moe::EpDispatchInterNodeV1Kernel""",
    "combine": "deep_ep::extensions::low_precision_combine combine_channels moeA2ASentinelCombineKernel",
    "send_recv": "deep_ep::elastic::pp_recv_impl kuserbuffers_pushsend",
    "barrier": "deep_ep::elastic::engram_fetch_wait_impl aiter::end_sync_kernel ce_wait_flag_kernel",
    "kv_transfer": "sglang::hicache_transfer_all_layer sglang::transfer_mamba_backup_kernel",
    "generic": "sglang::nvlink_pull_kernel sglang::dpx_pair::pair_push_kernel _q_exchange_kernel",
}

ROLES = {
    "attention": """
        flashinfer::PODWithKVCacheTensorKernel vllm::cooperative::cooperative_topk_cs2 _gqa_sparse_fwd_kernel
        sglang::flash_c128_online_decode_v2 seg_la_d_kernel chunk_dplr_fwd_kernel_h ConcatMLAQKernel
        sglang::dcp_topk_hip_detail::dcp_local_candidates_kernel _dcp_a2a_unpack_combine_kernel
        flashinfer::sparse_mla_sm120::dsv4_fp8_splitkv_decode::merge deep_gemm::smxx_clean_logits""",
    "kv_write": """
        fusedKimiK3MLAKeyConcatKVCacheInsertKernel _store_fp4_index_k_cache_kernel copy_to_kv_cache_kernel
        _fused_qk_rope_cat_and_cache_mla_kernel""",
    "router": """
        vllm::moe::moeSigmoid vllm::moe::single_group_topk::detail::single_group_topk_warp_kernel
        sglang::route_quant_fused_kernel _hash_topk_triton_kernel inkling_gate_topk_renorm_v2_kernel
        routingIndicesBlockScoresKernel""",
    "permute": """
        flashinfer::trtllm_alltoall::inplaceSendRecvRankCumSumKernel nccl_ep::ht::dense_to_sparse_prob_kernel
        deep_gemm::mega_moe_pre_dispatch_kernel compute_expert_blockscale_offsets preprocessTopkIdKernel
        sglang::marlin_moe_ops_sm90::prefill_scatter_kernel nccl_ep_jit_ht_scan_kernel""",
    "unpermute": "moe_fused_mul_sum_kernel _shuffle_weighted_sum_kernel hybrid_ep::unpermute_kernel",
    "expert_gemm": """
        _down_gemv_kernel e2e_moe_persistent_kernel tgmm_persistent_kernel _fused_moe_lora_one_shot_kernel
        sglang::marlin_moe_gemv::marlin_gemv __get_group_gemm_starts
        computeStridesTmaWarpSpecializedKernel""",
    "dense_gemm": "aiter::wvSplitKQ_hf_ aiter::HGEMV_WFPerRow lmhead_mma_kernel internal::gemvx::kernel",
    "activation": """
        sglang::situ_mul_quant_varlen_kernel _act_mul_and_dynamic_mxfp4_quant_kernel
        activationDeepSeekPermutedKernel""",
    "norm": """
        flashinfer::trtllm_allreduce::reduce_fusion::rms_pre_post_norm_kernel _minimax_rms_apply_kernel
        _fused_rms_fp8_group_quant_kernel""",
    "rope": "aiter::kn_entry_1c_thd_uncached _rope_kernel_cached_thd_2c_gqa_fwd mlaRoPEInplaceKernel",
    "quantise": """
        deep_ep::extensions::quantize_bf16_to_fp8_kernel dequantize_block_q2_K swizzle_row_scaling_kernel
        flashinfer::gemm::smooth_quantize_detail::smooth_quantize_fast_kernel
        deep_gemm::pack_fp32_into_ue8m0 fp8_blockscale_gemm::scale_128x128_kernel""",
    "sampling": "LogitsBitmaskKernel _markov_greedy_combine_kernel OnlineSoftmaxReduceKernel _bias_kernel",
    "indexing": """
        _post_update_kernel _dcp_local_seq_lens_kernel _engram_lookup_kernel _gather_block_tables_kernel
        _combine_sampled_and_draft_tokens_kernel""",
    "elementwise": """
        dpsk::grouped_gemm::cuda::utils::transpose fast_hadamard_transform_kernel mhc_post_tilelang
        flashinfer::trtllm_allreduce::reduce_fusion::lamport_initialize_kernel
        marlin::gptq_marlin_repack_kernel deep_ep::legacy::internode_ll::query_mask_buffer""",
    "unknown": "_combine_kernel deep_gemm::locality_domain_probe_chase moeWaitSignalForGpuStageKernel",
}


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_collectives(collective):
    found = {
        name: RULES.kernel(f"void {name}<1>(int)").collective for name in COLLECTIVES[collective].split()
    }
    assert found == dict.fromkeys(found, collective)


@pytest.mark.parametrize("role", ROLES)
def test_roles(role):
    found = {name: RULES.kernel(name).role.value for name in ROLES[role].split()}
    assert found == dict.fromkeys(found, role)


@pytest.mark.parametrize(
    ("name", "role", "exchanges"),
    [
        ("deep_gemm::sm100_bf16_mega_moe_impl", "expert_gemm", True),
        (cute("flashinfer.moe_ep.mega", "BlockScaledSwapAbMegaMoeKernel"), "expert_gemm", True),
        (cute("flashinfer.moe_ep.local_mega", "BlockScaledSwapAbLocalMegaMoeKernel"), "expert_gemm", False),
        ("sglang::gemm_ag::gemm_ag_gemv_kernel", "dense_gemm", True),
        ("wait_signal_matmul_triton_kernel", "dense_gemm", True),
        (cute("vllm.kernels.linear.cute_dsl", "Sm100GemmRsAr"), "dense_gemm", True),
        (
            cute("flashinfer.cute_dsl.gemm_allreduce_two_shot", "PersistentDenseGemmKernel"),
            "dense_gemm",
            True,
        ),
        (cute("flashinfer.gemm.kernels", "PersistentDenseGemmKernel"), "dense_gemm", False),
        ("_norm_quant_megamoe_nvfp4_kernel", "norm", False),
        ("flashinfer::ar_rmsnorm_ws2_kernel", "communication", False),
    ],
)
def test_compute_that_exchanges_keeps_its_role(name, role, exchanges):
    kernel = RULES.kernel(name)
    assert (kernel.role, Trait.EXCHANGES in kernel.traits) == (role, exchanges)


@pytest.mark.parametrize(
    ("name", "one_sided"),
    [
        ("moeA2APrepareCombineKernel", True),
        ("mori::collective::AllGatherAsyncPutKernel", True),
        ("sglang::ipc_a2a::bump_signal_kernel", True),
        ("moeA2ACombineKernel", False),
        ("sglang::all_reduce_2shot_push_unrolled_kernel", False),
    ],
)
def test_what_waits_for_no_peer_is_one_sided(name, one_sided):
    assert (Trait.ONE_SIDED in RULES.kernel(name).traits) == one_sided


@pytest.mark.parametrize(
    "name",
    [
        "_fused_dsa_decode_metadata_kernel",
        "_qsa_graph_layout_kernel",
        "_dequantize_k_cache_paged_kernel",
        "sglang::topk_ragged_kernel",
        "_fused_conv_window_scatter_multi_kernel",
    ],
)
def test_what_only_prepares_attention_opens_no_layer(name):
    kernel = RULES.kernel(name)
    assert (kernel.role, kernel.traits) == (Role.ATTENTION, Trait.AUXILIARY)


SCOPES = (
    "gemm grouped_gemm moe fmha flash attention norm sampling quantization cudnn cub nccl_ep deep_ep mori"
)


@settings(derandomize=True, max_examples=60)
@given(
    st.lists(
        st.sampled_from([*SCOPES.split(), "trtllm_allreduce", "comm", "nvshmem"]), min_size=1, max_size=3
    )
)
def test_a_namespace_alone_gives_no_role(scopes):
    assert RULES.kernel(f"void {'::'.join(scopes)}::helper<8>(int)").role is Role.UNKNOWN
    assert RULES.kernel(cute("vllm.models." + ".".join(scopes), "Helper")).role is Role.UNKNOWN


def test_a_cute_dsl_kernel_is_known_by_its_class():
    kernel = RULES.kernel(cute("vllm.models.step5.nvidia.ops.rms_norm", "RMSNormKernel"))
    assert (kernel.role, kernel.short) == (Role.NORM, "RMSNormKernel")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("void moe::fusedQKNorm_v2<8>(int)", "fused-qk-norm-v2"),
        ("moeA2ADispatchKernel", "moe-a2a-dispatch-kernel"),
        ("_MoETopKSwiGLU__x", "moe-topk-swiglu-x"),
        ("void cutlass::device_kernel<flash::FlashAttnFwdSm90<2> >(P)", "flash-attn-fwd-sm90"),
        ("gloo:all_reduce", "gloo-all-reduce"),
    ],
)
def test_words(name, words):
    assert split_words(find_function(name)) == words


def test_a_users_words_match_from_the_start_of_a_word(tmp_path):
    rules = tmp_path / "rules.toml"
    rules.write_text("version = 1\n[[kernel]]\nwords = '''\nx-y\n| Acme-step  # ours'''\nrole = 'rope'")
    roles = [
        load_rules([rules]).kernel(name).role for name in ("fusedAcmeStep", "pacme_step", "acme_step::f")
    ]
    assert roles == [Role.ROPE, Role.UNKNOWN, Role.UNKNOWN]
