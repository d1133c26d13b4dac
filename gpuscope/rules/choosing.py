"""What to type or change, and the conditions under which it acts."""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

from gpuscope.patterns import Pattern

Value = str | int | float | bool
Facts = Mapping[str, Value | None]  # one that is None or absent is unknown

# Each fact's name in a condition that is put into words.
FACTS = {
    "engine": "the engine",
    "version": "the engine's version",
    "vendor": "the GPU's vendor",
    "gpu": "the GPU",
    "capability": "the GPU's compute capability",
    "family": "the model's type",
    "moe": "the model is a mixture of experts",
    "mla": "attention is MLA",
    "weights": "the weights' precision",
    "activations": "the activations' precision",
    "cache": "the KV cache's precision",
    "tp": "the tensor-parallel size",
    "dp": "the data-parallel size",
    "ep": "the expert-parallel size",
    "pp": "the number of pipeline stages",
    "compiled": "the model is compiled",
    "graphs": "graphs are in use",
    "decode_graphs": "decode's kind of graph",
    "prefill_graphs": "prefill's kind of graph",
    "async_scheduling": "scheduling is asynchronous",
    "moe_backend": "the MoE backend",
    "attention_backend": "the attention backend",
    "gemm_backend": "the GEMM library",
    "all_reduce_backend": "the all-reduce",
    "all_to_all_backend": "the all-to-all backend",
    "quantiser": "the scaling of activations",
    "aiter": "AITER is on",
    "eplb": "experts are balanced",
    "fused_all_reduce": "the all-reduce is fused with the norm",
    "fused_qk_norm_rope": "QK norm is fused with rope",
    "fused_rope_kv_write": "rope is fused with the KV write",
    "old_frames": "the engine is an old release",
}
# `settings.NAME` is the engine's own setting, and `given.NAME` a value that the advice hands in.
OPEN_FACTS = ("settings.", "given.")
BOUND = re.compile(r"(>=|<=|>|<)\s*(\d+(?:\.\d+)*)")
_COMPARE = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_BOUND_WORDS = {">=": "at least", "<=": "at most", ">": "above", "<": "below"}
_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD"}


class Effort(StrEnum):
    SETTING = auto()  # a flag, a variable, a checkpoint or a command
    CODE = auto()  # an edit of the program, which for an engine's user is someone else's
    NONE = auto()  # no setting exists, and no ready kernel
    MOOT = auto()  # already done, or impossible here: the advice is withheld


@dataclass(frozen=True, slots=True)
class Fix:
    text: str
    today: bool = True  # it can be done with no new code in the engine
    lossy: bool = False  # it may cost accuracy
    moot: bool = False
    unless: tuple["Condition", ...] = field(default=(), compare=False)  # what would undo it


@dataclass(frozen=True, slots=True)
class Condition:
    """A fact is one of `allowed`. A text such as ">=9.0, <12" is a range of dotted numbers."""

    fact: str
    allowed: tuple[Value, ...]

    def holds(self, facts: Facts) -> bool | None:
        if (value := facts.get(self.fact)) is None:
            return None
        found = [_is(value, each) for each in self.allowed]
        return True if True in found else None if None in found else False

    def __str__(self) -> str:
        subject = FACTS.get(self.fact)
        if subject and all(isinstance(each, bool) for each in self.allowed):
            return subject if self.allowed[0] else re.sub(r" (is|are) ", r" \1 not ", subject, count=1)
        values = " or ".join(map(_in_words, self.allowed))
        return f"{subject or self.fact.partition('.')[2]} is {values}"


@dataclass(frozen=True, slots=True)
class FixRule:
    key: str
    engine: str
    text: str
    when: tuple[Condition, ...] = ()  # all are known to hold
    needs: tuple[Condition, ...] = ()  # none is known to fail, and the text names those that are unknown
    unless: tuple[Condition, ...] = ()  # none is known to hold
    effort: Effort | None = None  # by default a setting, and for PyTorch code
    lossy: bool = False

    def applies(self, facts: Facts) -> bool:
        return (
            all(each.holds(facts) for each in self.when)
            and all(each.holds(facts) is not False for each in self.needs)
            and not any(each.holds(facts) for each in self.unless)
        )

    def fix(self, facts: Facts, values: Mapping[str, object]) -> Fix:
        text = filled(self.text, values)
        if unknown := [str(each) for each in self.needs if each.holds(facts) is None]:
            text = f"If {' and '.join(unknown)}: {text}"
        effort = self.effort or (Effort.CODE if self.engine == "pytorch" else Effort.SETTING)
        own_code = effort is Effort.CODE and facts.get("engine", "pytorch") == "pytorch"
        return Fix(text, effort is Effort.SETTING or own_code, self.lossy, effort is Effort.MOOT)


@dataclass(frozen=True, slots=True)
class Sign:
    """Shows a fact. Its pattern sees lower-case text, and a value may quote a group of it."""

    fact: str
    value: Value
    source: str  # "setting" (as name=value), "kernel" or "span"
    pattern: Pattern
    role: str | None = None  # of the kernels that count


def first_fix(rules: Iterable[FixRule], facts: Facts, values: Mapping[str, Value]) -> Fix | None:
    facts = {**facts, **{f"given.{name}": value for name, value in values.items()}}
    rule = next((rule for rule in rules if rule.applies(facts)), None)
    return replace(rule.fix(facts, values), unless=rule.unless) if rule else None


def filled(text: str, values: Mapping[str, object]) -> str:
    # Not str.format: flags hold JSON.
    for name, value in values.items():
        text = text.replace(f"{{{name}}}", str(value))
    return text


def _is(value: Value, allowed: Value) -> bool | None:
    if not (isinstance(allowed, str) and (bounds := BOUND.findall(allowed))):
        # A model is Qwen3Moe to its class, and qwen3_moe to its config.
        return str(value).lower().replace("_", "") == str(allowed).lower().replace("_", "")
    # A build from source calls itself 0.0.0 or 0.1.dev, whatever its age.
    number = re.match(r"(?!0\.0\.0|0\.1\.dev)v?(\d{1,18}(?:\.\d{1,18})*)", str(value))
    return all(_COMPARE[sign](_parts(number[1]), _parts(limit)) for sign, limit in bounds) if number else None


def _parts(number: str) -> tuple[int, ...]:
    return (*map(int, number.split(".")), 0, 0, 0)[:4]


def _in_words(allowed: Value) -> str:
    text = str(allowed).lower() if isinstance(allowed, bool) else str(allowed)
    bounds = [f"{_BOUND_WORDS[sign]} {limit}" for sign, limit in BOUND.findall(text)]
    return " and ".join(bounds) or _VENDORS.get(text, text)
