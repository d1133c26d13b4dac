"""Where SGLang and vLLM start, and run a batch. Each hook is applied when its module has been imported."""

import os
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from gpuscope.collectors.recording.engine_settings import describe, of_sglang, of_vllm

if TYPE_CHECKING:
    from gpuscope.collectors.recording.attendant import Attendant
    from gpuscope.collectors.recording.engine_guest import EngineGuest

# Set by a front end that will send a warm-up request, for its schedulers.
_WARMS_UP = "GPUSCOPE_WARMS_UP"
_WARM = "warm-"
_HEALTH_CHECK = "HEALTH_CHECK"


def is_server(words: list[str]) -> bool:
    """By the start of Python's command line. Any other way to start an engine is noticed later."""
    modules = {"sglang.launch_server", "vllm.entrypoints.openai.api_server"}
    return not modules.isdisjoint(words) or words[1:] in (["vllm", "serve"], ["sglang", "serve"])


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function is called in place of `owner.name`, with that as its first argument."""
    inner = getattr(owner, name)

    def replace(outer: Callable[..., Any]) -> None:
        @wraps(inner)
        def call(*args: Any, **kwargs: Any) -> Any:
            return outer(inner, *args, **kwargs)

        setattr(owner, name, call)

    return replace


def _starts_engine(owner: Any, name: str, attendant: "Attendant") -> None:
    @_around(owner, name)
    def _(start: Any, /, *args: Any, **kwargs: Any) -> Any:
        attendant.join_engine()
        return start(*args, **kwargs)


def _sglang_engine(module: Any, attendant: "Attendant") -> None:
    _starts_engine(module.Engine, "__init__", attendant)


def _sglang_server(module: Any, attendant: "Attendant") -> None:
    @_around(module, "_wait_and_warmup")
    def _(warm_up: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return warm_up(*args, **kwargs)
        finally:
            attendant.inbox.tell(f"{_WARM}{os.environ.get(_WARMS_UP)}")

    @_around(module, "launch_server")
    def _(launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        attendant.join_engine()
        # The front end in Rust never says when it is warm.
        if os.environ.get("SGLANG_RUST_SERVER", "").lower() not in ("1", "true", "yes", "y"):
            os.environ[_WARMS_UP] = str(os.getpid())
        return launch(*args, **kwargs)


def _sglang_scheduler(module: Any, attendant: "Attendant") -> None:
    warm = False

    @_around(module.Scheduler, "run_batch")
    def _(run: Any, scheduler: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal warm
        guest, traffic = attendant.worker(), False
        if guest.closed:
            return run(scheduler, batch, *args, **kwargs)
        with guest.guard():
            front_end = os.environ.get(_WARMS_UP)
            warm = warm or not front_end or attendant.inbox.heard(f"{_WARM}{front_end}")
            traffic = warm and _is_traffic(batch, guest.started)
            if traffic and not guest.started:
                _ask_sglang_for_marks(guest.wants_marks)
                guest.describe = partial(describe, ask=of_sglang, subject=scheduler)
        with guest.step(traffic):
            return run(scheduler, batch, *args, **kwargs)

    _starts_engine(module.Scheduler, "__init__", attendant)

    # The front end asks for this after its warm-up. It reaches all ranks, on any node, before the same batch.
    @_around(module.Scheduler, "handle_freeze_gc")
    def _(freeze: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal warm
        warm = True
        return freeze(*args, **kwargs)


def _is_traffic(batch: Any, started: bool) -> bool:
    if batch.reqs:
        # A prebuilt batch has just arrived from a prefill server, and runs no model.
        prebuilt = batch.forward_mode.name == "PREBUILT"
        return not (prebuilt or all(str(request.rid).startswith(_HEALTH_CHECK) for request in batch.reqs))
    # With data-parallel attention, this rank keeps step with its peers. A health check has one token.
    return started or max(getattr(batch, "global_num_tokens", None) or [0]) > 1


def _ask_sglang_for_marks(wanted: Callable[[], bool]) -> None:
    """It asks torch whether this thread is profiled, which is false under a profiler of all threads."""
    autograd = vars(sys.modules["torch"].autograd)
    profiled = autograd["_profiler_enabled"]
    autograd["_profiler_enabled"] = either = lambda: wanted() or profiled()
    # Otherwise its custom ops go round the dispatcher, and leave no names.
    if ops := sys.modules.get("sglang.srt.utils.custom_op"):
        vars(ops)["_profiling"] = either
    if spans := sys.modules.get("sglang.srt.utils.profile_utils"):
        detailed = getattr(spans, "detailed_annotations_enabled", bool)
        vars(spans)["detailed_annotations_enabled"] = lambda: wanted() or detailed()


def _vllm_arguments(module: Any, attendant: "Attendant") -> None:
    _starts_engine(module.EngineArgs, "create_engine_config", attendant)


def _vllm_wrapper(module: Any, attendant: "Attendant") -> None:
    # Only the scheduler's batches come through here. The memory probe and the warm-ups call the worker.
    @_around(module.WorkerWrapperBase, "execute_model")
    def _(run: Any, wrapper: Any, /, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        traffic = getattr(scheduler_output, "total_num_scheduled_tokens", 0) > 0
        with _vllm_guest(wrapper, attendant).step(traffic):
            return run(wrapper, scheduler_output, *args, **kwargs)

    _starts_engine(module.WorkerWrapperBase, "init_worker", attendant)


def _vllm_worker(module: Any, attendant: "Attendant") -> None:
    @_around(module.Worker, "annotate_profile")
    def _(annotate: Any, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
        guest = attendant.worker()
        if guest.wants_marks():
            with guest.guard():
                return annotate(_Profiled(worker), *args, **kwargs)
        return annotate(worker, *args, **kwargs)

    # With data parallelism, a rank without requests keeps step with its peers.
    @_around(module.Worker, "execute_dummy_batch")
    def _(run: Any, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _vllm_guest(worker, attendant).step(traffic=True):
            return run(worker, *args, **kwargs)


def _vllm_guest(worker: Any, attendant: "Attendant") -> "EngineGuest":
    guest = attendant.worker()
    guest.describe = guest.describe or partial(describe, ask=of_vllm, subject=worker)
    return guest


class _Profiled:
    """A vLLM worker as it would be under its own profiler, the only one for which it writes marks."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        mark = sys.modules["torch"].profiler.record_function
        self.profiler = SimpleNamespace(step=bool, should_annotate=True, annotate_context_manager=mark)
        self.vllm_config = SimpleNamespace(profiler_config=SimpleNamespace(detailed_trace_annotation=True))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)


HOOKS: dict[str, Callable[[Any, "Attendant"], None]] = {
    "sglang.srt.entrypoints.engine": _sglang_engine,
    "sglang.srt.entrypoints.http_server": _sglang_server,
    "sglang.srt.managers.scheduler": _sglang_scheduler,
    "vllm.engine.arg_utils": _vllm_arguments,
    "vllm.v1.worker.worker_base": _vllm_wrapper,
    "vllm.v1.worker.gpu_worker": _vllm_worker,
}
