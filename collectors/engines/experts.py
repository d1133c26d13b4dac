"""Runs SGLang's expert recorder beside its profiler, unless somebody else is using it."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from gpuscope.collectors.engines.endpoints import Server, Unanswered
from gpuscope.collectors.engines.expert_dump import read_counts
from gpuscope.collectors.engines.expert_steps import Routed, routed_steps
from gpuscope.collectors.engines.identity import Engine
from gpuscope.errors import InputError

_log = logging.getLogger("gpuscope")
_START, _STOP, _DUMP = (f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump"))
_FOLDER = "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR"
_DUMPS = "expert_distribution_recorder_*.pt"
_ANSWERED = "sglang:http_responses_total"


class ExpertRecorder:
    """Whatever goes wrong here costs only the routing."""

    def __init__(
        self, server: Server, engine: Engine, top_k: int | None, server_dir: Path | None, timeout: float
    ) -> None:
        self._server, self._engine, self._top_k, self._timeout = server, engine, top_k, timeout
        own = Path(os.environ.get(_FOLDER) or "/tmp") if server.is_local or _FOLDER in os.environ else None
        self._folders = [folder.resolve() for folder in (server_dir, own) if folder]
        self._written: set[Path] = set()
        self._routed: Routed | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        calls = None
        # Without this setting, a request to the recorder ends the server.
        if self._engine.settings.get("expert_distribution_recorder_mode"):
            with _at_the_cost_of_routing():
                calls = self._start()
        try:
            yield
        finally:
            if calls is not None:
                with _at_the_cost_of_routing():
                    self._finish(calls)

    def place(self, traces: Sequence[Path]) -> None:
        if self._written and self._top_k:
            with _at_the_cost_of_routing():
                # Each rank that holds the first experts writes the same sums.
                dumps = map(read_counts, self._written)
                counts = next(dumps)
                if not all(np.array_equal(counts, other) for other in dumps):
                    raise ValueError("another server dumped its counts into the same folder meanwhile")
                self._routed = routed_steps(counts, traces, self._engine, self._top_k)

    def save(self, folder: Path) -> None:
        if self._routed:
            self._routed.save(folder)

    def _start(self) -> Counter[str]:
        settings, told = self._engine.settings, self._engine.told
        reports = told.get("expert_balancedness_report_mode") not in (None, "off")
        if settings.get("enable_eplb") or reports or told.get("enable_expert_distribution_metrics"):
            raise ValueError("the server uses the recorder itself, to balance experts or report on them")
        if settings["expert_distribution_recorder_mode"] != "stat":
            raise ValueError("it takes --expert-distribution-recorder-mode stat")
        if self._engine.ranks != settings.get("tp_size"):
            raise ValueError("the counts of pipeline stages and of whole replicas cannot be read")
        if told.get("enable_dp_attention_local_control_broadcast"):
            # A dump is a collective of all ranks, and each group would begin it before a different batch.
            raise ValueError("a dump can hang a server with --enable-dp-attention-local-control-broadcast")
        if not self._top_k:
            raise ValueError("it takes the config of a model with experts")
        calls = self._calls()
        # Starting clears the counts, and SGLang tells whether it is recording by no other means.
        if calls[_START] > min(calls[_STOP], calls[_DUMP]):
            raise ValueError(f"somebody started the recorder, and has yet to POST {_STOP} or {_DUMP}")
        try:
            self._post(_START)
        except Unanswered:
            self._post(_STOP)
            raise
        return calls

    def _finish(self, before: Counter[str]) -> None:
        try:
            taken = self._calls()[_START] > before[_START] + 1
        except (InputError, ValueError):
            taken = False
        if taken:
            raise ValueError("somebody else restarted the recorder, and it is left running")
        self._post(_STOP)
        old = self._dumps()
        self._post(_DUMP)
        self._written = self._dumps() - old
        if not self._written:
            places = " or ".join(map(str, self._folders))
            raise ValueError(f"no dump appeared in {places}. Set {_FOLDER} to the server's, as seen here")

    def _dumps(self) -> set[Path]:
        return {file for folder in self._folders for file in folder.glob(_DUMPS)}

    def _post(self, route: str) -> None:
        status, text = self._server.ask("POST", route, timeout=self._timeout)
        if status != 200:
            raise ValueError(f"{route} gave {self._server.quoted(status, text)}")

    def _calls(self) -> Counter[str]:
        """How often each route has succeeded."""
        lines = []
        if self._engine.told.get("enable_metrics"):
            text = self._server.ask("GET", "/metrics", timeout=self._timeout)[1]
            lines = [line for line in text.splitlines() if line.startswith(_ANSWERED)]
        if not lines:
            raise ValueError("without --enable-metrics, nothing shows whether the recorder is in use")
        calls: Counter[str] = Counter()
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if sample.labels.get("status_code") == "200":
                    calls[sample.labels.get("endpoint", "")] += int(sample.value)
        return calls


@contextmanager
def _at_the_cost_of_routing() -> Iterator[None]:
    try:
        yield
    except (InputError, ValueError, OverflowError, OSError) as error:
        cause = error.cause if isinstance(error, InputError) else error
        _log.warning("gpuscope: expert routing is not recorded: %s.", cause)
