"""Inputs other than traces, as other tools write them again."""

import json

import pyarrow as pa
import pytest

from gpuscope.deployment.parallel import Parallel
from gpuscope.readers.inputs.arrivals import read_arrivals
from gpuscope.readers.inputs.metrics_file import read_metrics
from gpuscope.readers.inputs.monitors import read_monitor
from gpuscope.readers.inputs.run_file import read_runs


def test_block_hashes_with_a_point_still_tell_the_shared_prefix(tmp_path):
    rows = [
        {"timestamp": float(at), "input_length": 1024.0, "output_length": 5.0, "hash_ids": [0.0, at + 1.0]}
        for at in range(2)
    ]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_arrivals(log).reusable_tokens.tolist() == [0, 512]


def test_sizes_with_a_point_still_give_the_layout(tmp_path):
    run = {"format": 1.0, "environment": {"engine": "sglang"}, "settings": {"tp_size": 8.0, "ep_size": 4.0}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    assert str(read_runs([tmp_path]).deployment.parallel.value) == "tp8ep4"


@pytest.mark.parametrize("header", ["\x1b[32m#Entity SMACT\x1b[0m", "\0\0\0\0\0#Entity SMACT\0"])
def test_colours_and_zeros_cost_a_log_no_rows(header, tmp_path):
    (log := tmp_path / "dcgm.txt").write_text(f"{header}\nGPU 0 0.2\n#Entity SMACT\nGPU 0 0.4\n")
    [metric] = read_monitor(log)
    assert (metric.samples, metric.mean) == (2, pytest.approx(0.3))


@pytest.mark.parametrize(
    "pack", [lambda text: text.encode("utf-16-le"), lambda text: pa.compress(text.encode(), "zstd")]
)
def test_metrics_are_decoded_as_other_inputs_are(pack, tmp_path):
    text = '# TYPE vllm:generation_tokens_total counter\nvllm:generation_tokens_total{engine="0"} 7.0\n'
    (plain := tmp_path / "plain").write_text(text)
    (packed := tmp_path / "packed").write_bytes(pack(text))
    assert read_metrics(packed) == read_metrics(plain)
    assert read_metrics(packed).engine == "vllm"


@pytest.mark.parametrize("text", [" tp8ep4\n", "TP=8, EP=4", "tp8 ep4", "tp8-ep4", "tp8_ep4", "TP 8 / EP 4"])
def test_layouts_as_people_type_them(text):
    assert Parallel.parse(text) == Parallel(tp=8, ep=4)


@pytest.mark.parametrize("text", ["tp1 6", "tp-8", "tp8,", "tp1,024", "tp8 tp4"])
def test_no_separator_joins_digits_or_hides_a_sign(text):
    with pytest.raises(ValueError, match="not a layout"):
        Parallel.parse(text)
