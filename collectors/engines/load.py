"""`--load`: clients that each send their next request when the last is answered."""

import json
import logging
import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from gpuscope.collectors.engines.endpoints import Server
from gpuscope.collectors.engines.identity import Engine, section
from gpuscope.errors import InputError
from gpuscope.units import count

_log = logging.getLogger("gpuscope")
_MOST_CLIENTS = 512  # each has a thread and a socket
_MOST_TOKENS = 10**7
_SMALLEST_VOCABULARY = 2000
_LONGEST_RAMP_S = 5.0
_POLL_S = 0.02


@dataclass(frozen=True)
class Load:
    clients: int
    input_tokens: int = 512
    output_tokens: int = 64

    def __post_init__(self) -> None:
        for flag, value, most in (
            ("--load", self.clients, _MOST_CLIENTS),
            ("--input-tokens", self.input_tokens, _MOST_TOKENS),
            ("--output-tokens", self.output_tokens, _MOST_TOKENS),
        ):
            if not 1 <= value <= most:
                raise InputError(flag, f"{value} is out of range", f"Give a number from 1 to {most:,}.")

    def check(self, engine: Engine) -> None:
        if engine.settings.get("disaggregation_mode") in ("prefill", "decode"):
            cause = "this server is half of a disaggregated pair, and takes requests only from its router"
            raise InputError("--load", cause, "Leave it out, and send load to the router.")
        longest = engine.model.longest
        # SGLang keeps a few places of the context back, and would shorten the answer.
        if type(prompt := engine.told.get("max_req_input_len")) is int:
            longest = min(longest or prompt, prompt)
        if longest and (tokens := self.input_tokens + self.output_tokens) > longest:
            cause = f"a request would have {tokens:,} tokens, and the server takes {longest:,}"
            raise InputError("--load", cause, "Lower --input-tokens or --output-tokens.")


class Clients:
    def __init__(
        self, server: Server, engine: Engine, load: Load, vocabulary: int | None, timeout: float
    ) -> None:
        self._server, self._engine, self._load, self._timeout = server, engine, load, timeout
        size = vocabulary or _SMALLEST_VOCABULARY
        # Special tokens lie at either end.
        self._ids = range(size // 10, max(size * 3 // 4, 1))
        self._ending = threading.Event()
        self._threads: list[threading.Thread] = []
        self._answered: list[float] = []  # the seconds that each took
        self.failure: InputError | None = None

    @contextmanager
    def running(self, interruptions: list[int]) -> Iterator[None]:
        """Enters once every client has begun, or on a signal. Leaves once all requests are answered."""
        load = self._load
        lengths = f"{load.input_tokens:,} tokens in and {load.output_tokens:,} out"
        _log.info("Starting %s, with %s.", count(load.clients, "client"), lengths)
        try:
            self._start(0)
            self._await(lambda: self._answered or self.failure or interruptions, self._timeout + 1)
            if self._answered:
                # Clients that began together would prefill together ever after.
                ramp = min(self._answered[0], _LONGEST_RAMP_S)
                for client in range(1, load.clients):
                    self._start(ramp * client / load.clients)
                self._await(lambda: self.failure or interruptions, ramp)
            if self.failure:
                raise self.failure
            yield
        finally:
            self._ending.set()
            # A request that is cut off is an error in the server's log.
            self._await(
                lambda: len(interruptions) > 1 or not any(t.is_alive() for t in self._threads), self._timeout
            )
        _log.info("The server answered %s of ours.", count(len(self._answered), "request"))

    def settings(self) -> dict[str, object]:
        """For run.json. A load that broke off was not what was recorded."""
        if self.failure:
            _log.warning("gpuscope: the load ended early. %s", self.failure)
            return {}
        load = self._load
        return {"load": load.clients, "input_tokens": load.input_tokens, "output_tokens": load.output_tokens}

    def _start(self, delay: float) -> None:
        self._threads.append(threading.Thread(target=self._client, args=(delay,), daemon=True))
        self._threads[-1].start()

    def _client(self, delay: float) -> None:
        self._ending.wait(delay)
        while not self._ending.is_set():
            began = time.monotonic()
            try:
                self._request()
            except InputError as error:
                self.failure = self.failure or error
                self._ending.set()
            else:
                self._answered.append(time.monotonic() - began)

    def _request(self) -> None:
        load = self._load
        # A salt of its own keeps a request from any cached prefix, even of one token.
        prompt, salt = random.choices(self._ids, k=load.input_tokens), secrets.token_hex(16)
        body: dict[str, Any]
        if self._engine.name == "sglang":
            sampling = {"max_new_tokens": load.output_tokens, "ignore_eos": True}
            route, counts = "/generate", "meta_info"
            body = {"input_ids": prompt, "sampling_params": sampling, "extra_key": salt}
        else:
            route, counts = "/v1/completions", "usage"
            body = {"model": self._engine.model.name, "prompt": prompt, "cache_salt": salt}
            body |= {"max_tokens": load.output_tokens, "ignore_eos": True}
        status, text = self._server.ask("POST", route, body, self._timeout)
        if status != 200:
            cause = f"a request of --load failed ({self._server.quoted(status, text)})"
            raise InputError(self._server.url, cause, "Try fewer clients or tokens, or send your own load.")
        usage = {}
        with suppress(ValueError, RecursionError):
            usage = section(json.loads(text), counts)
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), load.output_tokens):
            cause = "it did not keep to the lengths of a request of --load"
            raise InputError(self._server.url, cause, "Lower --input-tokens or --output-tokens.")

    @staticmethod
    def _await(done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
