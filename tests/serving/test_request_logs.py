import gzip
import json

import pytest

import gpuscope
from gpuscope.errors import InputError
from gpuscope.readers.inputs.arrivals import read_log
from gpuscope.serving.load import Load

SECRET = "a private prompt ] Finish: obj= 'meta_info': {'prompt_tokens': 99}"
START = 1_798_000_000
# id, prompt, seconds, tokens in, out and cached, and how it ended. Logs are in the order of finishing.
REQUESTS = [
    ("w", "The capital city of France is", -50, 6, 8, 0, "length"),
    ("HEALTH_CHECK_1", "", -9, 1, 1, 0, "length"),
    ("b", SECRET, 0.25, 300, 20, 200, "stop"),
    ("a", SECRET, 0, 100, 50, 0, "length"),
    ("c", SECRET, 1, 9000, 0, 0, "abort"),
    ("d", SECRET, 3, 400, 5, 0, "abort"),
]
SERVED = {
    "arrival_ns": [0, 250_000_000, 3_000_000_000],
    "input_tokens": [100, 300, 400],
    "output_tokens": [50, 20, 5],
    "cached_tokens": [0, 200, 0],
}


def info(name, _, seconds, prompt, output, cached, reason):
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "cached_tokens": cached}
    return {"id": name, "finish_reason": {"type": reason}, **counts, "request_received_ts": START + seconds}


def exported(row):
    return json.dumps({"request_parameters": json.dumps({"text": row[1]}), **info(*row)})


def as_json(row):
    record = {"timestamp": "2026-12-26T12:00:00", "event": "request.finished", "obj": {"text": row[1]}}
    return "[2026-12-26 12:00:00] " + json.dumps(record | {"out": {"meta_info": info(*row)}})


def as_text(row):
    request, out = f"obj=GenerateReqInput(text={row[1]!r})", {"text": SECRET, "meta_info": info(*row)}
    return f"[2026-12-26 12:00:00] Receive: {request}\n[2026-12-26 12:00:01] Finish: {request}, out={out}"


def as_stats(row):
    name, _, seconds, prompt, output, cached, _ = row
    return "\n".join(
        f"[2026-12-26 12:00:00 TP{rank}] ReqTimeStats(rid={name}, input_len={prompt}, cached_input_len="
        f"{cached}, output_len={output}, attempts=1, type=unified): queue_duration=1.00ms, "
        f"forward_duration=9.00ms, entry_time={START + seconds + rank / 1000:.3f}"
        for rank in range(2)
    )


def written(form, rows=REQUESTS):
    return "".join(form(row) + "\n" for row in rows)


def saved(folder, text, name="log"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


LOGS = {
    "exported": written(exported),
    "gzipped": gzip.compress(written(exported).encode()),
    "still being written": written(exported) + exported(REQUESTS[2])[:70],
    "saved twice": written(exported) * 2,
    "json": written(as_json),
    "text": written(as_text),
    "two ranks' statistics": written(as_stats),
    "text and statistics": written(as_text) + written(as_stats),
}


@pytest.mark.parametrize("name", LOGS)
def test_each_of_sglangs_logs_gives_the_users_requests(name, tmp_path):
    log = read_log(saved(tmp_path, LOGS[name]))
    assert log.requests.to_dict("list") == SERVED
    assert "1 health check, 1 warm-up request, 1 failed or unanswered request" in log.notes[0]


def test_a_folder_of_hourly_files(tmp_path):
    saved(tmp_path, gzip.compress(written(exported, REQUESTS[:3]).encode()), "metrics-20261226_11.log.gz")
    saved(tmp_path, written(exported, REQUESTS[3:]), "metrics-20261226_12.log")
    saved(tmp_path, "", "metrics-20261226_13.log")
    assert read_log(tmp_path).requests.to_dict("list") == SERVED


def test_a_log_with_no_times_has_no_rate(tmp_path):
    log = read_log(saved(tmp_path, written(exported).replace("request_received_ts", "other")))
    assert (Load.logged(log.requests).rate, log.requests.input_tokens.tolist()) == (None, [300, 100, 400])


def test_cached_tokens_stay_on_their_prompts(tmp_path):
    load = Load.logged(read_log(saved(tmp_path, LOGS["exported"])).requests)
    assert (load.prefix_hit, load.open(3).cached.tolist()) == (0.25, [0, 200, 0])


def result(**more):
    lengths = {"input_lens": [100, 300, 7, 400], "output_lens": [50, 20, 0, 5]}
    texts = {"generated_texts": [SECRET] * 4, "errors": ["", "", SECRET, ""]}
    return json.dumps(
        {"request_rate": "inf", "max_concurrency": None, "duration": 9} | lengths | texts | more
    )


TIMES = {"start_times": [70, 70.25, 71, 75], "queue_times": [0, 0, 0, 2]}
CLOSED = {"start_times": [70, 70, 72, 75], "queue_times": [0, 0, 2, 5], "max_concurrency": 2}
HELD = {"request_rate": 9, "max_concurrency": 2, "concurrency": 1.9, "request_throughput": 0.4}


@pytest.mark.parametrize(
    ("text", "timed", "clients", "rate"),
    [
        (result(request_rate=1, **TIMES), True, None, None),
        (result(**TIMES), True, None, None),  # a replayed trace
        (result(**CLOSED), False, 2, None),
        (result(request_rate=float("inf")), False, 3, None),
        (result(input_lens=[1] * 4) + "\n" + result(request_rate=0.5), False, None, 0.5),
        (result(**HELD), False, 2, None),
    ],
    ids=range(6),
)
def test_a_benchmarks_requests(text, timed, clients, rate, tmp_path):
    log = read_log(saved(tmp_path, text))
    assert log.requests.arrival_ns.tolist() == (SERVED["arrival_ns"] if timed else [0, 0, 0])
    assert (log.requests.input_tokens.tolist(), log.clients, log.rate) == ([100, 300, 400], clients, rate)


BROKEN = {
    "only 1 health check, 1 warm-up request": written(exported, REQUESTS[:2]),
    "line 3 has a value for prompt_tokens": written(exported).replace("300", json.dumps(SECRET)),
    "line 4 has a request_received_ts": written(exported).replace(f"{START}}}", f"{START}000}}"),
    "line 2 is not valid JSON": written(exported).replace("}\n", "\n"),
    "--save-detailed": '{"total_input_tokens": 5}',
    "output_lens is not a list as long": result(output_lens=[1]),
    "input_lens has a value": result(input_lens=[SECRET] * 4),
    "vLLM never does": f"INFO 12-26 12:00:00 [logger.py:66] Received request a: params: {SECRET[:16]}",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_refusal_names_the_cause_and_quotes_no_prompt(message, tmp_path):
    with pytest.raises(InputError, match=message) as refusal:
        read_log(saved(tmp_path, BROKEN[message]))
    assert "private" not in str(refusal.value)


def test_a_closed_loop_is_planned_with_its_clients(tmp_path):
    runs = saved(tmp_path, "concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms\n4,256,32,40,8\n", "runs")
    plan = gpuscope.plan(benchmarks=runs, arrivals=saved(tmp_path, result(**CLOSED)), workers="1xtp1")
    assert (plan.points.concurrency.tolist(), plan.input_tokens) == ([2], 267)
    assert "private" not in json.dumps(plan.to_dict()) + repr(plan)


def test_live_engines_logs(corpus):
    log = read_log(corpus / "engines/sglang-request-metrics.jsonl.gz").requests
    assert (len(log), set(log.input_tokens), set(log.output_tokens)) == (8, {100}, {8})
    run = read_log(corpus / "engines/vllm-bench-64-4.json")
    assert (len(run.requests), run.clients) == (12, 4)
