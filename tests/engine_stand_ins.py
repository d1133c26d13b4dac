"""The parts of SGLang 0.5.23 and vLLM 0.33 that decide when a batch runs, and whether it is marked."""

import json
import textwrap

SGLANG = {
    "sglang/__init__.py": "import torch\n__version__ = '0.5.23'",
    "sglang/srt/utils/profile_utils.py": """
        def detailed_annotations_enabled():
            return False

        def build_step_span_name(batch):
            detail = f" g_sq={len(batch.reqs)}" * (detailed_annotations_enabled() and not batch.tokens)
            tokens = f" toks={batch.tokens}" * bool(batch.tokens)
            return f"step[{batch.forward_mode.name} bs={len(batch.reqs)}{tokens}{detail}]"
    """,
    "sglang/srt/managers/scheduler.py": """
        import contextlib, types, torch
        from sglang.srt.utils.profile_utils import build_step_span_name

        def profile_range(name):
            wanted = torch.autograd._profiler_enabled()
            return torch.profiler.record_function(name) if wanted else contextlib.nullcontext()

        class Scheduler:
            def __init__(self):
                self.model = torch.nn.Linear(8, 8)
                settings = {"tp_size": 1, "chunked_prefill_size": 512, "api_key": "hunter2"}
                settings["model_path"] = "model"
                self.server_args = types.SimpleNamespace(resolved_dict=lambda: settings)
                for _ in range(30):  # capturing graphs
                    self.model(torch.ones(1, 8))

            def get_init_info(self):
                return {"max_total_num_tokens": 4096}

            def run_batch(self, batch):
                with profile_range("scheduler.run_batch"), profile_range(build_step_span_name(batch)):
                    self.model(torch.ones(batch.tokens or len(batch.reqs), 8))

            def handle_freeze_gc(self, request):
                pass

        def serve(pipe):
            scheduler, bag = Scheduler(), types.SimpleNamespace
            while True:
                with profile_range("scheduler.recv_requests"):
                    request = pipe.recv()
                if request == "freeze":
                    scheduler.handle_freeze_gc(request)
                else:
                    names, prompt, output = request
                    for mode, tokens in [("EXTEND", prompt * len(names))] + [("DECODE", 0)] * (output - 1):
                        reqs = [bag(rid=name) for name in names]
                        scheduler.run_batch(bag(reqs=reqs, forward_mode=bag(name=mode), tokens=tokens))
                pipe.send(None)
    """,
    "sglang/srt/entrypoints/http_server.py": """
        import multiprocessing, torch
        from sglang.srt.managers.scheduler import serve

        def _wait_and_warmup(ask):
            ask((["warm-up"], 6, 8))
            ask("freeze")

        def launch_server(client):
            torch.ones(4).sum()
            ours, theirs = multiprocessing.Pipe()
            scheduler = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
            scheduler.start()

            def ask(request):
                ours.send(request)
                ours.recv()

            try:
                _wait_and_warmup(ask)
                client(ask)
            finally:
                scheduler.kill()
                scheduler.join()
    """,
}
VLLM = {
    "vllm/__init__.py": "import pydantic, torch\n__version__ = '0.33.0'",
    "vllm/v1/worker/gpu_worker.py": """
        import contextlib, torch

        class Worker:
            def __init__(self, vllm_config):
                self.vllm_config, self.profiler, self.model = vllm_config, None, torch.nn.Linear(8, 8)

            def annotate_profile(self, scheduler_output):
                if not self.profiler:
                    return contextlib.nullcontext()
                self.profiler.step()
                if not self.profiler.should_annotate:
                    return contextlib.nullcontext()
                (prefills, prompt), decodes = scheduler_output.context, scheduler_output.generation
                name = f"execute_context_{prefills}({prompt})_generation_{decodes}({decodes})"
                if self.vllm_config.profiler_config.detailed_trace_annotation:
                    name = f"execute_{prompt + decodes}_context_{prefills}(sq{prompt})"
                    name += f"_generation_{decodes}(sq{decodes})"
                return self.profiler.annotate_context_manager(name)

            def execute_model(self, scheduler_output):
                with self.annotate_profile(scheduler_output):
                    if scheduler_output.total_num_scheduled_tokens:
                        self.model(torch.ones(scheduler_output.total_num_scheduled_tokens, 8))

            def execute_dummy_batch(self):
                self.model(torch.ones(1, 8))
    """,
    "vllm/v1/worker/worker_base.py": """
        class WorkerWrapperBase:
            def init_worker(self, vllm_config):
                from vllm.v1.worker.gpu_worker import Worker

                self.vllm_config, self.worker = vllm_config, Worker(vllm_config)

            def execute_model(self, scheduler_output):
                return self.worker.execute_model(scheduler_output)
    """,
}
CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "vocab_size": 4096,
    "dtype": "bfloat16",
}


def install(files, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(CONFIG))
