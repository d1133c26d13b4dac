"""The simulator's event loop. Times are milliseconds.

Decode steps between two changes of the batch are taken in one stride, so the cost goes with the number
of requests and not of tokens.
"""

import math
from typing import Any

from gpuscope.jit import loop, part
from gpuscope.serving import records, scheduler, steptime
from gpuscope.serving.records import CHUNKED, DECODE_ONLY, NONE, PREFILL_ONLY, WHOLE, Records
from gpuscope.serving.steptime import CONTEXT, DECODE, FIXED, LANE, PAIR, PREFILL, TOKEN

__all__ = ["CHUNKED", "DECODE_ONLY", "PREFILL_ONLY", "WHOLE", "run"]


def _run(
    requests: Records,
    workers: Records,
    entry: int,
    curves: Any,
    heaps: Records,
    wake: Any,
    clients: int,
    round_trip: bool,
) -> None:
    """Requests go to the first `entry` workers. With `clients`, each finish lets the next one arrive:
    after a `round_trip`, just too late for the worker's next step.

    `heaps` begins with room for every request, for those whose KV cache is on its way.
    """
    arrived, released, sending, turn = 0, clients or len(requests), 0, 0
    while True:
        index, now = 0, math.inf
        for other, time in enumerate(wake):
            if time < now:
                index, now = other, time
        arrival = requests[arrived].arrival if arrived < released else math.inf
        if sending and heaps[0].key <= min(now, arrival):
            now, request = heaps[0].key, scheduler.pop(heaps, 0, sending)
            sending, turn = sending - 1, turn + 1
            _enqueue(requests, workers, wake, _least_loaded(workers, entry, len(wake), turn), request, now)
        elif arrival <= now and arrived < released:
            _enqueue(requests, workers, wake, _least_loaded(workers, 0, entry, arrived), arrived, arrival)
            arrived += 1
        elif now == math.inf:
            return
        else:
            worker = workers[index]
            if worker.prompts and worker.partner != NONE:
                _interrupt(workers[worker.partner], wake, worker.partner, now)
            finished = _end_decodes(requests, worker, heaps, now)
            sent, done = _end_prompts(requests, workers, index, heaps, sending, wake, now)
            sending += sent
            due = min(released + finished + done, len(requests))
            for request in range(released, due):
                requests[request].arrival = now
            if round_trip or due == released:
                _begin(requests, workers, index, curves, heaps, wake, now)
            released = due


@part
def _least_loaded(workers: Records, first: int, end: int, turn: int) -> int:
    best = first + turn % (end - first)
    least = workers[best].load
    for index in range(first, end):
        if workers[index].load < least:
            best, least = index, workers[index].load
    return best


@part
def _enqueue(requests: Records, workers: Records, wake: Any, index: int, request: int, now: float) -> None:
    worker = workers[index]
    scheduler.append(requests, worker, request)
    worker.load += 1
    if wake[index] == math.inf:
        wake[index] = now
    _interrupt(worker, wake, index, now)


@part
def _interrupt(worker: Records, wake: Any, index: int, now: float) -> None:
    """Ends a stride with the step that is under way."""
    if worker.stride > 1:
        passed, slope = now - worker.began, worker.step_ms - worker.growth / 2
        steps = 2 * passed / (slope + math.sqrt(slope * slope + 2 * worker.growth * passed))
        worker.stride = max(1, min(worker.stride, math.ceil(steps)))
        wake[index] = max(now, _stride_end(worker))


@part
def _stride_end(worker: Records) -> Any:
    return worker.began + worker.stride * (worker.step_ms + worker.growth * (worker.stride - 1) / 2)


@part
def _begin(
    requests: Records, workers: Records, index: int, curves: Any, heaps: Records, wake: Any, now: float
) -> None:
    worker = workers[index]
    admitting = True
    while scheduler.steps_of_room(worker) < 1:
        scheduler.preempt(requests, worker, heaps)
        admitting = False
    if worker.duty == DECODE_ONLY and admitting:
        scheduler.take_caches(requests, worker, heaps, now)
    tokens, lane, pairs = scheduler.take_prompts(requests, worker, admitting)
    batch = worker.batch if worker.duty != WHOLE or not tokens else 0
    if not batch and not tokens:
        wake[index] = math.inf
        return
    terms = worker.terms
    ms = terms[FIXED] + curves[worker.curve + min(tokens + batch * worker.width, worker.last_knot)]
    if batch:
        ms += terms[DECODE] * batch + terms[CONTEXT] * worker.context
        ms += worker.drafting * (terms[FIXED] + curves[worker.curve + min(batch, worker.last_knot)])
    if tokens:
        ms += terms[PREFILL] + terms[TOKEN] * tokens + (terms[LANE] + terms[PAIR] * pairs / tokens) * lane
        if lane + batch * worker.width / worker.lanes > worker.graph_tokens:
            ms = max(ms, worker.least_prefill_ms)
    slowdown = 1.0
    if worker.partner != NONE:
        partner = workers[worker.partner]
        slowdown = worker.slowdown if partner.prompts or partner.stride else 1.0
        if tokens:
            _interrupt(partner, wake, worker.partner, now)
    worker.began, worker.step_ms = now, ms * slowdown
    worker.growth = terms[CONTEXT] * batch * worker.accepted * slowdown
    if tokens or not admitting:
        worker.stride = min(batch, 1)
    else:
        worker.stride = max(
            int(min(heaps[worker.heap].key - worker.steps, scheduler.steps_of_room(worker))), 1
        )
    wake[index] = now + worker.step_ms if tokens else _stride_end(worker)


@part
def _end_decodes(requests: Records, worker: Records, heaps: Records, now: float) -> int:
    worker.steps += worker.stride
    worker.context += worker.stride * worker.batch * worker.accepted
    worker.decoded += worker.stride * worker.batch
    worker.stride, finished = 0, 0
    while worker.batch and heaps[worker.heap].key <= worker.steps:
        requests[scheduler.stop_decoding(requests, worker, heaps)].finish = now
        finished += 1
    worker.load -= finished
    return finished


@part
def _end_prompts(
    requests: Records, workers: Records, owner: int, heaps: Records, sending: int, wake: Any, now: float
) -> tuple[int, int]:
    """How many KV caches set out for a decode worker, and how many requests ended with their first token."""
    worker = workers[owner]
    index, ahead, sent, finished = worker.head, NONE, 0, 0
    for _ in range(worker.prompts):
        request = requests[index]
        request.prefilled += request.chunk
        behind = request.behind
        if request.prefilled < request.prompt + request.made:
            index, ahead = behind, index
            continue
        if ahead == NONE:
            worker.head = behind
        else:
            requests[ahead].behind = behind
        if behind == NONE:
            worker.tail = ahead
        if not request.made:
            request.first_token = now
        worker.filling -= request.prefilled
        request.made += 1
        if request.made >= request.output:
            request.finish = now
            finished += 1
            worker.load -= 1
            scheduler.release(worker, request)
        elif worker.duty != PREFILL_ONLY:
            scheduler.start_decoding(requests, worker, heaps, index)
        else:
            worker.load -= 1
            scheduler.release(worker, request)
            if worker.partner != NONE:
                _enqueue(requests, workers, wake, worker.partner, index, now)
            else:
                worker.link_free = max(worker.link_free, now) + worker.send_ms * request.prompt
                inlet = workers[len(workers) - 1]  # keeps the queue of all the decode workers' links
                inlet.link_free = max(inlet.link_free, now) + inlet.send_ms * request.prompt
                request.first_token = max(worker.link_free, inlet.link_free)
                scheduler.push(heaps, 0, sending + sent, request.first_token, index)
                sent += 1
        index = behind
    worker.prompts = 0
    return sent, finished


run = loop(_run, uses=(records, scheduler, steptime))
