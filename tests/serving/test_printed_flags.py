"""What `make engine-check` hands to the engines' parsers. The parsers themselves need the engines."""

import re
import sys
from pathlib import Path

import pytest

from gpuscope.rules import load_rules

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(sys, "path", [*sys.path, str(Path(__file__).parents[2])])
    from benchmarks.engine_check.flags_printed import RELEASES, in_fixes, in_plans, in_prose, usages_in


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Drop --enforce-eager or -O0. Graphs are on.", ["--enforce-eager", "-O0"]),
        ("Pass --a fp8 --b FLASH_ATTN: it is quick.", ["--a fp8", "--b FLASH_ATTN"]),
        ("With VLLM_A=1, pass -cc.b.c=true. It pays.", ["-cc.b.c=true", "VLLM_A=1"]),
        ("Set `with_stack` in `--profiler-config`.", ["--profiler-config.with_stack"]),
        (
            """2 x vllm serve M --a -1 (and --b unless N is 0) --c '{"d": 1}'; and a proxy""",
            ['vllm serve M --a -1 --c {"d": 1}', "--b"],
        ),
    ],
)
def test_flags_are_taken_out_of_sentences(text, wanted):
    assert [str(usage) for usage in usages_in(text, ("vllm",), "")] == wanted


def test_no_flag_of_a_fix_escapes():
    rules = load_rules()
    collected = {word for usage in in_fixes(rules) for word in usage.words}
    texts = " ".join(rule.text for rule in rules.fixes if rule.engine in RELEASES)
    written = set(re.findall(r"--[a-z][\w-]*", texts))
    assert written - {re.split(r"[.=]", word)[0] for word in collected} == {"--tune"}  # of a script
    assert not [word for word in collected if re.search(r"\{\w+\}", word)]


def test_only_other_releases_get_the_flags_that_these_refuse():
    refused = {"--dbo-schedule", "--disable-cuda-graph", "--enable-dp-attention"}
    usages = [usage for usage in in_fixes(load_rules()) if refused & {*usage.words}]
    assert {usage.words[0] for usage in usages} == refused
    assert all(usage.other_release for usage in usages)


def test_plans_give_whole_commands(config):
    commands = [str(usage) for usage in in_plans(load_rules(), config()) if usage.kind == "command"]
    for together in (
        ("--nnodes 2", "kv_consumer"),
        ("--attn-dp-size 16", "mori", "--disaggregation-mode prefill"),
        ("--pp-size 2", "--enable-mixed-chunk"),
        ("--enable-pdmux",),
        ("launch_router",),
    ):
        assert any(all(part in command for part in together) for command in commands), together


def test_a_new_flag_in_the_docs_or_a_message_is_an_engines(tmp_path: Path):
    for folder in ("docs", "gpuscope"):
        (tmp_path / folder).mkdir()
    (tmp_path / "docs/a.md").write_text(
        "Give `--gpus`, and SGLang `--enable-dp-attention`.\n\n"
        "Older releases take `VLLM_TORCH_PROFILER_DIR`.\n"
    )
    (tmp_path / "gpuscope/a.py").write_text('remedy = f"Restart it with --new {size}."  # --unprinted\n')
    assert [(usage.engines, str(usage), usage.other_release) for usage in in_prose(tmp_path)] == [
        (("sglang",), "--enable-dp-attention", False),
        (("vllm",), "VLLM_TORCH_PROFILER_DIR", True),
        (("vllm", "sglang"), "--new N", False),
    ]
