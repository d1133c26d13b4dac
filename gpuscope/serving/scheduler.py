"""What a simulated worker admits, batches and preempts, given the room in its KV cache."""

import math
from typing import Any

from gpuscope.jit import part
from gpuscope.serving.records import CHUNKED, DECODE_ONLY, NONE, PREFILL_ONLY, TO_BACK, TO_FRONT, Records

_ROUNDING = 1e-6  # of sums of tokens, which speculation makes fractional


@part
def append(requests: Records, worker: Records, request: int) -> None:
    requests[request].behind, requests[request].prefilled = NONE, NONE
    if worker.head == NONE:
        worker.head = request
    else:
        requests[worker.tail].behind = request
    worker.tail = request


@part
def _whole(worker: Records, request: Records) -> Any:
    return request.prompt + (0 if worker.duty == PREFILL_ONLY else request.output)


@part
def _admit(worker: Records, request: Records) -> bool:
    """An engine that holds anything back wants room for the newcomer's whole answer."""
    if worker.admitted >= worker.max_batch:
        return False
    used, own = worker.context + worker.filling, request.prompt + request.made
    if worker.held_back or worker.duty == PREFILL_ONLY:
        wanted = worker.held_back * (worker.reserved - used) + _whole(worker, request)
    else:
        wanted = own + worker.accepted * (worker.admitted + 1)
    if worker.admitted and used + wanted > worker.kv_tokens + _ROUNDING:
        return False
    worker.admitted += 1
    worker.reserved += _whole(worker, request)
    worker.filling += own
    request.prefilled = request.cached
    return True


@part
def release(worker: Records, request: Records) -> None:
    worker.admitted -= 1
    worker.reserved -= _whole(worker, request)


@part
def start_decoding(requests: Records, worker: Records, heaps: Records, index: int) -> None:
    request = requests[index]
    steps = math.ceil((request.output - request.made) / worker.accepted - _ROUNDING)
    push(heaps, worker.heap, worker.batch, float(worker.steps + steps), index)
    request.joined, request.behind = worker.steps, worker.newest
    worker.newest = index
    worker.batch += 1
    worker.context += request.prompt + request.made


@part
def stop_decoding(requests: Records, worker: Records, heaps: Records) -> int:
    """Takes the request at the top of the heap out of the batch."""
    index = pop(heaps, worker.heap, worker.batch)
    request = requests[index]
    made = request.made + worker.accepted * (worker.steps - request.joined)
    worker.batch -= 1
    worker.context = worker.context - request.prompt - made if worker.batch else 0.0
    request.made = int(made + worker.accepted * _ROUNDING)
    release(worker, request)
    return index


@part
def steps_of_room(worker: Records) -> Any:
    """Until the batch outgrows the KV cache. A request alone always goes on."""
    if worker.held_back == 1 or worker.admitted == 1 or not worker.batch:
        return math.inf
    return (worker.kv_tokens + _ROUNDING - worker.context - worker.filling) / (worker.batch * worker.accepted)


@part
def preempt(requests: Records, worker: Records, heaps: Records) -> None:
    """The newest request gives up its KV cache: one that is in mid-prompt, or else one that decodes."""
    index, newest = worker.head, NONE
    while index != NONE and requests[index].prefilled != NONE:
        index, newest = requests[index].behind, index
    if newest != NONE:
        worker.filling -= requests[newest].prompt + requests[newest].made
        requests[newest].prefilled = NONE
        release(worker, requests[newest])
    else:
        newest, place = worker.newest, worker.batch - 1
        while requests[newest].made >= requests[newest].output:
            newest = requests[newest].behind
        worker.newest = requests[newest].behind
        while heaps[worker.heap + place].request != newest:
            place -= 1
        push(heaps, worker.heap, place, -math.inf, newest)
        stop_decoding(requests, worker, heaps)
        if worker.requeue == TO_BACK or worker.head == NONE:
            append(requests, worker, newest)
        else:
            requests[newest].behind, requests[newest].prefilled = worker.head, NONE
            worker.head = newest
    requests[newest].preemptions += 1


@part
def take_caches(requests: Records, worker: Records, heaps: Records, now: float) -> None:
    """A decode worker admits requests whose KV cache was computed elsewhere, or was kept on the host."""
    while worker.head != NONE and not _recomputes(worker, requests[worker.head]):
        index, request = worker.head, requests[worker.head]
        if not _admit(worker, request):
            break
        if worker.full and not request.preemptions:  # the first token is held back until the answer can go on
            request.first_token = now
        worker.filling -= request.prompt + request.made
        worker.head = request.behind
        start_decoding(requests, worker, heaps, index)
    worker.full = worker.head != NONE or worker.admitted >= worker.max_batch


@part
def _recomputes(worker: Records, request: Records) -> Any:
    return request.preemptions > 0 and worker.requeue == TO_FRONT


@part
def take_prompts(requests: Records, worker: Records, admitting: bool) -> tuple[int, float, float]:
    """The next step's prompt tokens, those of its busiest lane, and their query-key pairs."""
    room, index, tokens, longest, pairs = worker.budget * worker.lanes, worker.head, 0, 0, 0.0
    while index != NONE and tokens < room:
        request = requests[index]
        if worker.duty == DECODE_ONLY and not _recomputes(worker, request):
            break
        chunk = request.prompt + request.made - max(request.prefilled, request.cached)
        if worker.duty == CHUNKED:
            chunk = min(chunk, worker.budget, room - tokens)
        elif tokens and tokens + chunk > room:
            break
        if request.prefilled == NONE and not (admitting and _admit(worker, request)):
            break
        request.chunk = chunk
        worker.prompts += 1
        tokens, longest = tokens + chunk, max(longest, chunk)
        pairs += chunk * (request.prefilled + chunk / 2)
        index = request.behind
    return tokens, max(longest, tokens / worker.lanes), pairs


@part
def push(heaps: Records, base: int, size: int, key: float, request: int) -> None:
    while size and heaps[base + (size - 1) // 2].key > key:
        heaps[base + size] = heaps[base + (size - 1) // 2]
        size = (size - 1) // 2
    heaps[base + size].key, heaps[base + size].request = key, request


@part
def pop(heaps: Records, base: int, size: int) -> int:
    least: int = heaps[base].request
    last, place = heaps[base + size - 1], 0
    while 2 * place + 2 < size:
        child = 2 * place + 1
        if child + 1 < size - 1 and heaps[base + child + 1].key < heaps[base + child].key:
            child += 1
        if heaps[base + child].key >= last.key:
            break
        heaps[base + place] = heaps[base + child]
        place = child
    heaps[base + place] = last
    return least
