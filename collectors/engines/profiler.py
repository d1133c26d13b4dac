"""Starts an engine's profiler, and stops it if it has not stopped by itself."""

import logging
import stat
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuscope.collectors.engines import trace_files
from gpuscope.collectors.engines.endpoints import Server, Unanswered
from gpuscope.collectors.engines.identity import Engine, section
from gpuscope.collectors.engines.trace_files import TraceFiles
from gpuscope.collectors.recording.window import Window
from gpuscope.errors import InputError
from gpuscope.units import count

_log = logging.getLogger("gpuscope")
_VLLM_RESTART = (
    """Restart it with --profiler-config '{"profiler":"torch","torch_profiler_dir":"DIR","""
    """"detailed_trace_annotation":true,"ignore_frontend":true}', then record with --server-dir DIR. """
    "--metrics-only needs no restart."
)
# For each option, the field of vLLM's request that carries it, and the start-up setting that does the same.
_VLLM_OPTIONS = {
    "--steps": ("max_iterations", "max_iterations"),
    "--stacks": ("profiler_kwargs", "torch_profiler_with_stack"),
    "--no-shapes": ("profiler_kwargs", "torch_profiler_record_shapes"),
}
_NEVER = 10**15


class Profiler:
    def __init__(self, server: Server, engine: Engine, window: Window, timeout: float) -> None:
        self._server, self._engine, self._window, self._timeout = server, engine, window, timeout
        self.counts_steps = engine.name == "sglang" or "max_iterations" in (engine.profile_fields or ())
        # SGLang's whole replicas each count their own steps, and an idle one never stops by itself.
        replicas = engine.settings.get("dp_size", 1) != 1 and not engine.settings.get("enable_dp_attention")
        self._due = (engine.ranks or 1) if replicas else 1

    def check(self, folder: Path, server_dir: Path | None, asked: Collection[str]) -> None:
        """Refuses what cannot work, before anything is started. `asked` has the options that were given."""
        url, engine = self._server.url, self._engine
        if engine.name == "sglang":
            states = engine.told.get("internal_states")
            variables = section(states[0] if isinstance(states, list) and states else None, "env_vars")
            if str(variables.get("SGLANG_PROFILE_V2")).lower() in ("1", "true", "yes", "y"):
                cause = "under SGLANG_PROFILE_V2 a profile that is not by stage ends the server"
                raise InputError(url, cause, "Restart it without that, or use --metrics-only.")
            if server_dir is None and _is_closed_to(folder, self._server.local_user()):
                cause = "the server's user cannot write there, and SGLang would end when it tried"
                remedy = "Record as that user, or pass its SGLANG_TORCH_PROFILER_DIR (/tmp) as --server-dir."
                raise InputError(folder, cause, remedy)
            return
        if engine.profile_fields is None:
            raise InputError(url, "this vLLM was started without profiling", _VLLM_RESTART)
        if section(engine.told, "profiler_config").get("profiler", "torch") != "torch":
            raise InputError(url, "this vLLM's profiler is not torch's", _VLLM_RESTART)
        if server_dir is None:
            cause = "vLLM writes its traces only to the folder that it was started with"
            raise InputError(url, cause, "Pass its torch_profiler_dir as --server-dir.")
        for option, (field, setting) in _VLLM_OPTIONS.items():
            if option in asked and field not in engine.profile_fields:
                remedy = f"Set {setting} in the server's --profiler-config."
                _log.warning("gpuscope: vLLM %s ignores %s. %s", engine.version, option, remedy)

    def check_free(self) -> None:
        if self._engine.name == "sglang" and self._engine.since(0, 5):
            # A plain start would replace a profile in progress. One for a later step is refused instead.
            self._accepted(*self._server.ask("POST", "/start_profile", {"start_step": _NEVER}, self._timeout))

    def run(self, files: TraceFiles, folder: Path | None, ended: Callable[[], object]) -> InputError | None:
        """Returns what went wrong in stopping. SGLang is told to write to `folder`, if there is one."""
        self._start(folder)
        window = self._window
        try:
            steps = f"{count(window.steps, 'step')}, or " * bool(window.steps and self.counts_steps)
            _log.info(
                "Recording %s for %s%g s. It needs requests meanwhile.",
                self._engine.name,
                steps,
                window.seconds,
            )
            deadline = time.monotonic() + window.seconds
            # A file shows that the engine has stopped by itself, after its steps.
            while not ended() and time.monotonic() < deadline and len(files.new()) < self._due:
                time.sleep(trace_files.POLL_S)
            _log.info("Waiting for the traces. Writing them can take minutes.")
        finally:
            trouble = None if self._has_stopped(files) else self._stop()
        return trouble

    def _start(self, folder: Path | None) -> None:
        try:
            status, text = self._server.ask("POST", "/start_profile", self._request(folder), self._timeout)
        except (Unanswered, KeyboardInterrupt):
            self._stop()
            raise
        self._accepted(status, text)

    def _request(self, folder: Path | None) -> dict[str, Any]:
        window = self._window
        options = {"with_stack": window.stacks, "record_shapes": window.shapes}
        if self._engine.name == "vllm":
            fields = {"max_iterations": window.steps, "profiler_kwargs": options}
            return {
                name: value for name, value in fields.items() if name in (self._engine.profile_fields or ())
            }
        return {
            "activities": ["CPU", "GPU"],
            "detailed_annotations": True,
            **options,
            **({"num_steps": window.steps} if window.steps else {}),
            **({"output_dir": str(folder)} if folder else {}),
        }

    def _accepted(self, status: int, text: str) -> None:
        """A profile that is in progress is somebody else's, and not ours to stop."""
        if status in (404, 405) and self._engine.name == "vllm":
            raise InputError(self._server.url, "this vLLM was started without profiling", _VLLM_RESTART)
        if status != 200:
            cause = f"the profiler did not start ({self._server.quoted(status, text)})"
            remedy = "See its log. If a profile is already in progress, end it with POST /stop_profile."
            raise InputError(self._server.url, cause, remedy)

    def _has_stopped(self, files: TraceFiles) -> bool:
        """SGLang logs a traceback if it is stopped twice. vLLM must be told even after its last step."""
        if self._engine.name != "sglang" or not self._window.steps:
            return False
        if len(files.new()) < self._due:
            # The scheduler answers this, so a trace that it is busy writing is there afterwards.
            with suppress(InputError):
                self._server.read(self._engine.info_route, self._timeout)
        return len(files.new()) >= self._due

    def _stop(self) -> InputError | None:
        url = self._server.url
        remedy = f"The profiler may still be running. Stop it with: curl -X POST {url}/stop_profile"
        for _ in range(2):
            try:
                status, _text = self._server.ask("POST", "/stop_profile", timeout=self._timeout)
            except InputError as error:
                cause = error.cause
            else:
                # SGLang's last step may have come just before, so the files decide.
                return None if status == 200 else InputError(url, f"stopping gave HTTP {status}", remedy)
        _log.warning("gpuscope: %s", remedy)
        return Unanswered(url, cause, "Its log may give the cause.")


def _is_closed_to(folder: Path, user: int | None) -> bool:
    """For certain. The user's groups are unknown, and an access list shows in the group's bits."""

    def denies(path: Path, bits: int) -> bool:
        about = path.stat()
        return about.st_uid != user and not about.st_mode & bits

    write, enter = stat.S_IWGRP | stat.S_IWOTH, stat.S_IXGRP | stat.S_IXOTH
    return bool(user) and (denies(folder, write) or any(denies(each, enter) for each in folder.parents))
