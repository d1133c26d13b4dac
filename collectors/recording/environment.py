"""What a run ran on, with nothing that names the machine or its user."""

import os
import platform
import sys
from importlib import metadata
from typing import Any

import torch

from gpuscope.collectors.cpu import cpu_name
from gpuscope.collectors.recording.topology import machine

_LIBRARIES = ("vllm", "sglang", "tensorrt_llm", "transformers", "flashinfer", "deep_ep", "deep_gemm")
# Whole names and no prefixes: VLLM_API_KEY and NCCL_SOCKET_IFNAME share theirs with harmless switches.
_VARIABLES = """
    CUDA_DEVICE_MAX_CONNECTIONS CUDA_DEVICE_ORDER CUDA_LAUNCH_BLOCKING CUDA_MODULE_LOADING
    CUDA_MPS_ACTIVE_THREAD_PERCENTAGE CUDA_MPS_CLIENT_PRIORITY CUDA_MPS_PINNED_DEVICE_MEM_LIMIT
    CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE TEARDOWN_CUPTI OMP_NUM_THREADS MKL_NUM_THREADS
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING TORCHDYNAMO_DISABLE
    TORCHINDUCTOR_MAX_AUTOTUNE TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_HIGH_PRIORITY TRITON_INTERPRET
    NCCL_ALGO NCCL_PROTO NCCL_BUFFSIZE NCCL_NTHREADS NCCL_MIN_NCHANNELS NCCL_MAX_NCHANNELS NCCL_MIN_CTAS
    NCCL_MAX_CTAS NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_IB_DISABLE NCCL_NET_GDR_LEVEL
    NCCL_IB_QPS_PER_CONNECTION NCCL_NVLS_ENABLE NCCL_CUMEM_ENABLE NCCL_MNNVL_ENABLE NCCL_CROSS_NIC
    NVSHMEM_DISABLE_P2P NVSHMEM_IB_ENABLE_IBGDA NVSHMEM_QP_DEPTH
    VLLM_ALL2ALL_BACKEND VLLM_ATTENTION_BACKEND VLLM_ALLREDUCE_USE_FLASHINFER VLLM_ALLREDUCE_USE_SYMM_MEM
    VLLM_DBO_COMM_SMS VLLM_DEEPEP_BUFFER_SIZE_MB VLLM_MOE_USE_DEEP_GEMM VLLM_USE_DEEP_GEMM
    VLLM_USE_FUSED_MOE_GROUPED_TOPK VLLM_MOE_ROUTING_SIMULATION_STRATEGY
    SGLANG_DEEPEP_BF16_DISPATCH SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK SGLANG_DEEPGEMM_PDL
    SGLANG_ENABLE_JIT_DEEPGEMM TRTLLM_ENABLE_PDL
"""
given_version: str | None = None  # by `gpuscope record`, as the recorded Python may not have gpuscope


def environment(cuda: bool) -> dict[str, Any]:
    return {
        "gpuscope": given_version or _version("gpuscope"),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "cuda": torch.version.cuda if cuda else None,
        "hip": torch.version.hip if cuda else None,
        "nccl": _nccl() if cuda else None,
        "cpu": cpu_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count() * cuda)],
        **(machine() if cuda else {}),
        # Only those that the program uses, and without importing any.
        **{
            name: str(version)
            for name in _LIBRARIES
            if sys.modules.get(name)
            and (version := vars(sys.modules[name]).get("__version__") or _version(name))
        },
        "variables": {name: os.environ[name] for name in _VARIABLES.split() if name in os.environ},
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _nccl() -> str | None:
    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
