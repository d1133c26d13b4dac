"""The requests that a layout is tried on."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from gpuscope.trace import Floats, Ints

# Clients of exactly one length stay in step for ever, and their prompts queue in every round. Benchmarks
# that draw lengths from 0.8 to 1 of a limit have about this spread.
SPREAD = 0.1
# Closed-loop benchmarks start all clients at once and send about this many requests from each.
ROUNDS = 10
MOST_REQUESTS = 20_000  # of a benchmark with more rounds


@dataclass(frozen=True, eq=False)
class Traffic:
    """Requests in order of arrival. Only those in `scored` count towards the results."""

    prompts: Ints
    outputs: Ints
    arrivals_ms: Floats
    scored: slice
    clients: int = 0  # in a closed loop; 0 where requests arrive whether or not others have ended
    cached: Ints | None = None  # the tokens of each prompt that the prefix cache holds
    ignore_eos: bool = True  # as in benchmarks: the engine knows each answer's length beforehand
    round_trip: bool = True  # an engine begins its next step before a client can answer the last

    def at(self, rate: float) -> Self:
        """Traffic of one request a second, made `rate` times as fast."""
        return replace(self, arrivals_ms=self.arrivals_ms / rate)


@dataclass(frozen=True, eq=False)
class Load:
    """Lengths within `spread` of the means, arriving at random; or a log's lengths and bursts."""

    input_tokens: float
    output_tokens: float
    spread: float = SPREAD
    log: pd.DataFrame | None = None
    seed: int = 0
    prefix_hit: float = 0  # the share of all prompt tokens
    rounds: tuple[tuple[int, float], ...] = ()  # clients, and the requests that each sent in a benchmark

    @classmethod
    def logged(cls, log: pd.DataFrame, seed: int = 0) -> Self:
        log = log.assign(input_tokens=log.input_tokens.clip(1), output_tokens=log.output_tokens.clip(1))
        hit = log.cached_tokens.sum() / log.input_tokens.sum() if "cached_tokens" in log else 0
        return cls(log.input_tokens.mean(), log.output_tokens.mean(), log=log, seed=seed, prefix_hit=hit)

    @property
    def context(self) -> float:
        return self.input_tokens + self.output_tokens / 2

    @cached_property
    def attended(self) -> float:
        """The earlier tokens that a computed prompt token attends to, on average."""
        prompts = self.input_tokens if self.log is None else self.log.input_tokens.to_numpy(float)
        return float(np.mean(np.square(prompts)) / self.input_tokens * (1 + self.prefix_hit) / 2)

    @cached_property
    def rate(self) -> float | None:
        """A log's requests a second, unless they all came at once."""
        if self.log is None or not (span := np.ptp(self.log.arrival_ns.to_numpy())):
            return None
        return float((len(self.log) - 1) / span * 1e9)

    @cached_property
    def reusable(self) -> float | None:
        """The share of a log's prompt tokens that a cache without limit would hold, if it has hashes."""
        if self.log is None or "reusable_tokens" not in self.log:
            return None
        return float(self.log.reusable_tokens.sum() / self.log.input_tokens.sum())

    @cached_property
    def _hits(self) -> Floats | None:
        """`prefix_hit`, on those of a log's prompts that were or could be cached, if they can bear it."""
        if self.log is None or not (names := {"reusable_tokens", "cached_tokens"} & set(self.log)):
            return None
        tokens = self.log[names.pop()].to_numpy()
        most = tokens.sum() / self.log.input_tokens.sum()
        if not most or (self.prefix_hit > most and not self.reusable):
            return None
        return np.asarray(tokens * min(self.prefix_hit / most, 1))

    @cached_property
    def longest(self) -> int:
        if self.log is None:
            return round((self.input_tokens + self.output_tokens) * (1 + self.spread))
        return int((self.log.input_tokens + self.log.output_tokens).max())

    def closed(self, clients: int, requests: int | None = None) -> Traffic:
        rounds = np.interp(clients, *np.transpose(self.rounds)) if self.rounds else ROUNDS
        count = max(requests or min(round(rounds * clients), max(MOST_REQUESTS, ROUNDS * clients)), clients)
        rows = np.arange(count)
        if self.log is not None:
            rows = np.random.default_rng(self.seed).integers(len(self.log), size=count)
        return self._traffic(rows, np.zeros(count), slice(None), clients)

    def open(self, least: int, margin: int = 0) -> Traffic:
        """One request a second, with `margin` more before and after so that the rest meet a steady state.

        A log is scored whole, and repeats where it is shorter than `least`.
        """
        count = least if self.log is None else max(least, len(self.log))
        rows = np.arange(-margin, count + margin)
        if self.log is not None and self.rate:
            gaps = np.append(1, np.diff(self.log.arrival_ns) * self.rate / 1e9)[rows % len(self.log)]
        else:
            gaps = np.random.default_rng([self.seed, 1]).exponential(size=len(rows))
            gaps /= gaps.mean()
        return self._traffic(rows, 1000 * np.cumsum(gaps), slice(margin, margin + count))

    def _traffic(self, rows: Ints, arrivals_ms: Floats, scored: slice, clients: int = 0) -> Traffic:
        (prompts, outputs), cached = self._lengths(rows), None
        if self.prefix_hit and self._hits is not None:
            cached = self._hits[rows % len(self._hits)].astype(np.int64)
        elif self.prefix_hit:
            cached = (prompts * self.prefix_hit).astype(np.int64)
        return Traffic(prompts, outputs, arrivals_ms, scored, clients, cached, self.log is None)

    def _lengths(self, rows: Ints) -> tuple[Ints, Ints]:
        if self.log is not None:
            rows = rows % len(self.log)
            return self.log.input_tokens.to_numpy()[rows], self.log.output_tokens.to_numpy()[rows]
        # An even spread in random order has the right mean, however few the requests are.
        random, factors = np.random.default_rng([self.seed, 0]), (np.arange(len(rows)) + 0.5) / len(rows)
        prompts, outputs = (
            (mean * (1 + self.spread * (2 * random.permutation(factors) - 1)))
            .round()
            .clip(1)
            .astype(np.int64)
            for mean in (self.input_tokens, self.output_tokens)
        )
        return prompts, outputs
