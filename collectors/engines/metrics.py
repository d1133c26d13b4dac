"""Watches a server's own metrics. It only sends GETs, and keeps only numbers."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from gpuscope.collectors.engines.endpoints import Server
from gpuscope.collectors.engines.metrics_tally import Tally
from gpuscope.errors import InputError
from gpuscope.readers.inputs.metrics import Stretch
from gpuscope.readers.inputs.metrics_file import FORMAT, NAME
from gpuscope.readers.inputs.metrics_scrape import Scrape, parse_loads, parse_metrics

_log = logging.getLogger("gpuscope")
_BEFORE_S, _AFTER_S, _SETTLE_S = 5.0, 2.0, 5.0
_QUICKEST_S, _USUAL_S, _SLOWEST_S = 0.1, 1.0, 15.0
_REST = 20  # times as long as a scrape took, so that a slow front end is asked less often
_SWITCHED_OFF = {
    "vllm": "Restart it without --disable-log-stats.",
    "sglang": "Restart it with --enable-metrics.",
}


class Watch:
    """`stopped` says whether to end early, which keeps what has been read."""

    def __init__(self, server: Server, engine: str) -> None:
        self._server, self._engine = server, engine
        self._stretches: dict[str, Stretch] = {}
        self._sources: list[Callable[[], Scrape | None]] = []
        self._trouble: InputError | None = None
        self._role: str | None = None
        # Only what answers now is asked again, so a missing endpoint costs one line of the server's log.
        for source in (self._metrics, self._loads) if engine == "sglang" else (self._metrics,):
            try:
                self._sources += [source] * bool(source())
            except InputError as error:
                self._trouble = error

    def require(self) -> None:
        if not self._sources:
            raise self._trouble or InputError(
                self._server.url, "it gives no metrics", _SWITCHED_OFF[self._engine]
            )
        if self._metrics not in self._sources:
            why = self._trouble or _SWITCHED_OFF[self._engine]
            _log.warning("gpuscope: /metrics gives nothing, so the load will be unknown. %s", why)

    def alone(self, seconds: float, stopped: Callable[[], object]) -> None:
        _log.info("Reading the metrics of %s for %g s. Ctrl-C keeps what was read.", self._engine, seconds)
        self._stretches["unprofiled"] = self._watch(seconds, stopped)

    def before(self, window_s: float, stopped: Callable[[], object]) -> None:
        if self._sources:
            seconds = min(_BEFORE_S, window_s / 2)
            _log.info("Reading the engine's metrics for %g s, before the profiler starts.", seconds)
            self._stretches["unprofiled"] = self._watch(seconds, stopped)

    def after(self, window_s: float, stopped: Callable[[], object]) -> None:
        """Call it once the traces are written."""
        if self._stretches and self._settle(stopped):
            self._stretches["after"] = self._watch(min(_AFTER_S, window_s / 2), stopped)

    def save(self, folder: Path) -> None:
        if self._stretches:
            stretches = {name: asdict(each) for name, each in self._stretches.items()}
            saved = {"format": FORMAT, "engine": self._engine, "role": self._role, **stretches}
            (folder / NAME).write_text(json.dumps(saved, indent=1) + "\n")

    def _watch(self, seconds: float, stopped: Callable[[], object]) -> Stretch:
        tally, end = Tally(), None
        pause = min(max(seconds / 10, _QUICKEST_S), _USUAL_S)
        while True:
            asked = time.monotonic()
            scrape = self._scrape()
            now = time.monotonic()
            tally.add(now, scrape)
            end = end or now + seconds
            if now >= end or stopped():
                return tally.stretch
            due = min(end, now + max(pause, min(_REST * (now - asked), _SLOWEST_S, seconds / 5)))
            while not stopped() and (left := due - time.monotonic()) > 0:
                time.sleep(min(left, _QUICKEST_S))

    def _settle(self, stopped: Callable[[], object]) -> bool:
        """Counts lag, SGLang's by 15 steps. Once they have moved twice, the export's stall is past."""
        seen: set[float] = set()
        end = time.monotonic() + _SETTLE_S
        while not stopped() and time.monotonic() < end and (scrape := self._scrape()):
            seen.add(scrape.totals.get("decode.steps", scrape.totals.get("iterations", 0)))
            if len(seen) > 2:
                return True
            if not (scrape.levels.get("running") or len(seen) > 1):
                break
            time.sleep(2 * _QUICKEST_S)
        return False

    def _scrape(self) -> Scrape | None:
        found = Scrape(self._engine, levels={} if self._metrics in self._sources else {"only_loads": 1})
        for source in self._sources:
            try:
                part = source()
            except InputError:
                return None
            if part is None:
                return None
            found = found.joined(part)
        self._role = found.role
        return found

    def _metrics(self) -> Scrape | None:
        status, text = self._server.ask("GET", "/metrics")
        try:
            return parse_metrics(text) if status == 200 else None
        except ValueError as error:
            remedy = "Give the address of the engine itself, not of a router or proxy."
            raise InputError(self._server.url, f"/metrics cannot be used, as {error}", remedy) from None

    def _loads(self) -> Scrape | None:
        return parse_loads(self._server.read("/v1/loads"))
