"""Adds up what a server counted between scrapes, and leaves out the intervals that cannot be trusted."""

from collections import defaultdict, deque

from gpuscope.readers.inputs.metrics import Stretch
from gpuscope.readers.inputs.metrics_scrape import MOMENTS, Scrape

_PEAK_S = 60.0
# A profile that ends by itself leaves no sign of its end.
_PROFILE_S = 60.0
_FIXED = ("kv_capacity", "max_running", "replicas", "only_loads")


class Tally:
    def __init__(self) -> None:
        self._totals: dict[str, float] = defaultdict(float, seconds=0.0)
        self._levels: dict[str, float] = {}
        self._last: tuple[float, Scrape] | None = None
        self._missed = False
        self._profiled_until = -1.0
        self._minute: deque[tuple[float, float]] = deque([(0.0, 0.0)])
        self._undecided: dict[str, float] | None = None

    @property
    def stretch(self) -> Stretch:
        return Stretch(dict(self._totals), dict(self._levels))

    def add(self, now: float, scrape: Scrape | None) -> None:
        """None stands for a scrape that failed. Counters may have restarted and grown back meanwhile."""
        if scrape is None:
            self._totals["lost_s"] += now - self._last[0] if self._last else 0
            self._last, self._missed = self._last and (now, self._last[1]), True
            return
        if self._last:
            self._interval(now - self._last[0], now, self._last[1], scrape)
        self._last, self._missed = (now, scrape), False
        self._levels |= {name: scrape.levels[name] for name in _FIXED if name in scrape.levels}
        if "kv_usage" in scrape.levels:
            self._raise("peak_kv_usage", scrape.levels["kv_usage"])
        if "waiting" in scrape.levels:
            self._levels.setdefault("first_waiting", scrape.levels["waiting"])
            self._levels["last_waiting"] = scrape.levels["waiting"]

    def _interval(self, seconds: float, now: float, old: Scrape, new: Scrape) -> None:
        undecided, self._undecided = self._undecided, None
        # SGLang lists a counter only once it has counted something.
        grown = {name: new.totals.get(name, 0) - old.totals.get(name, 0) for name in old.totals | new.totals}
        replaced = old.started != new.started or old.levels.get("replicas", 1) != new.levels.get(
            "replicas", 1
        )
        # Sums over label sets come in any order, so they differ by rounding.
        if self._missed or replaced or any(n < -1e-9 * old.totals.get(name, 0) for name, n in grown.items()):
            self._totals["lost_s"] += seconds
            return
        if grown.get("profile_calls"):
            self._profiled_until = now + _PROFILE_S
        if now <= self._profiled_until:
            self._totals["profiled_s"] += seconds
            return
        grown["seconds"] = seconds
        for name in {"running", "waiting"} & old.levels.keys() & new.levels.keys():
            grown[f"{name}_s"] = (old.levels[name] + new.levels[name]) / 2 * seconds
        if grown.get("prompt_tokens") == 0:
            # vLLM counts a prompt at its first token, so its early chunks show only in the next interval.
            grown |= undecided or {}
            self._undecided = _decode_moments(grown)
        for name, amount in grown.items():
            self._totals[name] += max(amount, 0)
        self._note_peak()

    def _note_peak(self) -> None:
        seconds, requests = self._totals["seconds"], self._totals.get("input.count")
        if requests is None:
            return
        self._minute.append((seconds, requests))
        while seconds - self._minute[1][0] >= _PEAK_S:
            self._minute.popleft()
        since, before = self._minute[0]
        if seconds - since >= _PEAK_S:
            self._raise("peak_requests_per_s", (requests - before) / (seconds - since))

    def _raise(self, name: str, value: float) -> None:
        self._levels[name] = max(self._levels.get(name, 0), value)


def _decode_moments(grown: dict[str, float]) -> dict[str, float] | None:
    """With no prefill, vLLM's gap between a request's outputs is a step, however many tokens it made."""
    steps, gaps, seconds = (grown.get(name, 0) for name in ("iterations", "itl.count", "itl.sum"))
    if steps <= 0 or gaps < steps:
        return None
    batch, us = gaps / steps, seconds / gaps * 1e6
    sums = (steps, gaps, steps * us, gaps * batch, gaps * us, grown.get("generated_tokens", gaps))
    return dict(zip(MOMENTS, sums, strict=True))
