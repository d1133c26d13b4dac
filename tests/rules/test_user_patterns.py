"""A user's pattern means what it does to `re`, and cannot hang."""

import re

import pytest

from gpuscope.errors import InputError
from gpuscope.patterns import UserPattern
from gpuscope.rules import Role, load_rules

NAME = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_warpgroupsize1x1x1_execute_kernel"
ENDLESS = r"(\w|\w\w)*\d{9}"


@pytest.fixture(autouse=True)
def little_time(monkeypatch):
    monkeypatch.setattr("gpuscope.patterns._MOST_S", 0.1)


@pytest.mark.parametrize(
    "text",
    [r"(?<=xmma_)gemm(?!_fp8)", r"(bf16)\1", r"(?i)XMMA", r"(?x) tile size (?P<m>\d+) x (?P=m)", r"fp8\Z"],
)
def test_it_finds_what_re_finds(text):
    expected, found = re.search(text, NAME), UserPattern(re.compile(text), "here").search(NAME)
    assert (found and found.span()) == (expected and expected.span())


@pytest.mark.parametrize(
    "text", ["{default arg#1}", "::{d", "scan{e}", r"\{d", r"[{]d", r"\\{i}", "n{,2}:{2}", r"\N{COLON}{1,}"]
)
def test_a_brace_that_is_no_repeat_is_itself(text):
    name = r"scan::{default arg#1}\{i}"
    expected, found = re.search(text, name), UserPattern(re.compile(text), "here").search(name)
    assert (found and found.span()) == (expected and expected.span())


@pytest.mark.filterwarnings("ignore:Possible nested set")
def test_a_class_with_no_such_name_is_explained(tmp_path):
    with pytest.raises(InputError, match="not a regular expression: unknown property"):
        _rules(tmp_path, "[[kernel]]\nmatch = '[[:digits:]]'\nrole = 'attention'")


def _rules(tmp_path, text):
    (file := tmp_path / "mine.toml").write_text(f"version = 1\n{text}\n")
    return load_rules([file])


def test_nested_repeats_in_a_rule_are_answered(tmp_path):
    rules = _rules(tmp_path, "[[kernel]]\nmatch = '(\\w+_?)+gemm$'\nrole = 'attention'")
    assert rules.kernel(NAME[:50]).role is Role.DENSE_GEMM
    assert rules.kernel("my_own_gemm").role is Role.ATTENTION


@pytest.mark.parametrize("key", ["match", "words", "full_name"])
def test_an_endless_rule_is_named(tmp_path, key):
    rules = _rules(tmp_path, f"[[kernel]]\n{key} = '{ENDLESS}'\nrole = 'attention'")
    with pytest.raises(InputError, match=r"mine.toml, \[\[kernel\]\] number 1: the pattern takes too long"):
        rules.kernel("a" * 80)


def test_an_endless_sign_is_named(tmp_path):
    rules = _rules(tmp_path, f"[[sign]]\nfact = 'vendor'\nvalue = 'amd'\nkernel = '{ENDLESS}'")
    with pytest.raises(InputError, match=r"\[\[sign\]\] number 1"):
        rules.signs[0].pattern.search(NAME)


def test_searches_that_are_each_bearable_add_up():
    pattern = UserPattern(re.compile(ENDLESS), "here")
    with pytest.raises(InputError, match="too long"):
        list(map(pattern.search, ["a" * 21] * 100_000))
