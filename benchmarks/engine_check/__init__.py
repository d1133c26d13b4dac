"""Real engines on a CPU, for `make engine-check` and the accuracy record.

`make engines` installs them, each in an environment of its own.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENGINES = Path(os.environ.get("ENGINES", ROOT / ".venv-engines")).absolute()
SGLANG_PYTHON = ENGINES / "sglang/bin/python"
VLLM_PYTHON = ENGINES / "vllm/bin/python"

VARIABLES = {
    # Without an address, each engine probes an outside one to learn its own.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCH_COMPILE_DISABLE": "1",
}
