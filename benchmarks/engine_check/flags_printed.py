"""Every flag, command and variable of vLLM and SGLang that gpuscope prints or its docs give."""

import ast
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product, takewhile
from pathlib import Path

import typer

from gpuscope.cli import app
from gpuscope.deployment.parallel import Parallel
from gpuscope.readers.inputs.configs import read_config
from gpuscope.readers.inputs.options import named_gpu
from gpuscope.rules import Rules
from gpuscope.rules.choosing import FixRule, filled
from gpuscope.serving.expected import System, uncalibrated
from gpuscope.serving.planner.flags import engine_flags
from gpuscope.serving.planner.layouts import KINDS, TOGETHER, Layout, Setup

ROOT = Path(__file__).parents[2]
RELEASES = {"vllm": "0.33.0", "sglang": "0.5.23"}

_GPUS = ("H100", "GB200", "MI300X")
_WORKERS = "tp1 tp4 tp4ep4 tp4ep2 dp4 dp4ep4 tp2dp2ep4 tp2dp2ep2 tp4pp2 tp8pp2 dp3ep3 dp16ep16 dp24ep24"
_SOURCES = ("gpuscope", "collectors", "dashboards", "reference_kernels")
_RECORDED_NAMES = "collectors/recording/environment.py"  # read from any release, and never advised
# Of profilers, pip, torchrun, a style sheet and the scripts in benchmarks/.
_OTHER_TOOLS = """
    --cuda-graph-trace --sample --trace-fork-before-exec --type --force-overwrite --output-format --query-gpu
    --kernel-trace --format --force-reinstall --no-deps --nproc-per-node --help --to- --mark
    --peer --list --pairs --slack --again --only --rounds --keep-network
    --training --decode --nsight --rows --repeats
"""
_LIBRARY_VARIABLES = ("PYTORCH_", "AITER_", "NCCL_")
# Passed over only in a paragraph that says so.
_OF_OTHER_RELEASES = {"--dbo-schedule", "--enable-dp-attention", "VLLM_TORCH_PROFILER_DIR"}
_SAYS_OTHER_RELEASE = re.compile(r"[oO]lder release|from \d[\d.]* on")

_WORD = r"""(?:'[^']*'|"[^"]*"|[^\s`;|()'"#&>]+)"""
_PROGRAM = r"vllm (?:bench \w+|serve)|sglang serve|python3? -m sglang[\w.]*\w"
_COMMAND = re.compile(rf"({_PROGRAM})((?: +{_WORD})*)")
_FLAG = re.compile(rf"(?<![\w(-])(--[a-z][\w.=-]*|-cc\.[\w.=]+|-O\d)(?: (?!-[-a-zA-Z])({_WORD}))?")
_ASIDE = re.compile(r"(\(and --[^)]*\))([^;]*)")  # in the middle of a command, which goes on after it
_SCRIPT = re.compile(r"\.py(?: --[\w-]+)+")  # of an engine's repository, which its wheel lacks
_KEY_IN_FLAG = re.compile(r"`(\w+)` in `(--[\w-]+-config)`")
_VARIABLE = re.compile(r"(?<![\w.=])((?:VLLM|SGLANG)_[A-Z0-9_]+|[A-Z]+_[A-Z0-9_]+(?==))(=\w+)?")
# After a flag in a sentence, any other word is taken for its value.
_PROSE_WORDS = "and or if is at in to that must beside unless for with on requests"
_PROSE = frozenset(_PROSE_WORDS.split())
_NUMBERS = """
    gpus tp dp ep pp batch worker_batch spare machines size requests clients rate input_tokens output_tokens
    workers prefill_workers step_tokens worker_step_tokens prompt_tokens worker_prompt_tokens
"""
_SAMPLES = dict.fromkeys(_NUMBERS.split(), "8") | {"worker": "", "prefill_worker": ""}


@dataclass(frozen=True)
class Usage:
    """It passes if one of `engines` takes it. A text that names no engine may mean either."""

    engines: tuple[str, ...]
    kind: str  # a whole "command", a "flag" out of a sentence, or a "variable"
    words: tuple[str, ...]
    program: str | None = None  # of a command
    other_release: bool = False
    where: str = field(default="", compare=False)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.program, *self.words)))


def usages_in(text: str, engines: tuple[str, ...], where: str) -> Iterator[Usage]:
    text = _ASIDE.sub(r"\2 \1", text)
    for program, rest in _COMMAND.findall(text):
        engine = "vllm" if program.startswith("vllm") else "sglang"
        words = tuple(takewhile(lambda word: word not in _PROSE, shlex.split(rest.rstrip(".,:"))))
        if any(word.startswith("-") for word in words):
            yield Usage((engine,), "command", words, program.replace("python3", "python"), where=where)
    text = _KEY_IN_FLAG.sub(r"`\2.\1`", _SCRIPT.sub("", text))
    for flag, value in _FLAG.findall(_COMMAND.sub("", text)):
        alone = flag.endswith(".") or "=" in flag or value.rstrip(".,:") in ("", *_PROSE)
        words = (flag.rstrip("."), *(() if alone else shlex.split(value.rstrip(".,:"))))
        yield Usage(engines, "flag", words, where=where)
    for name, value in _VARIABLE.findall(text):
        own = tuple(each for each in RELEASES if name.startswith(each.upper()))
        if not name.startswith(_LIBRARY_VARIABLES):
            yield Usage(own or engines, "variable", (name + value,), where=where)


def in_fixes(rules: Rules) -> Iterator[Usage]:
    """Whatever their conditions, with each value that a condition allows."""
    for rule in rules.fixes:
        if rule.engine in RELEASES:
            facts = {"version": RELEASES[rule.engine]}
            other = any(each.holds(facts) is False for each in rule.when + rule.needs)
            for text in _texts(rule):
                for usage in usages_in(text, (rule.engine,), f"fix {rule.key}"):
                    yield replace(usage, other_release=other)


def _texts(rule: FixRule) -> Iterator[str]:
    given = {
        each.fact.removeprefix("given."): each.allowed for each in rule.when if each.fact == "given.backend"
    }
    for values in product(*given.values()):
        text = filled(rule.text, _SAMPLES | dict(zip(given, values, strict=True)))
        yield re.sub(r"Add \{sizes\} to (--[\w-]+)", r"\1 24", text)


def in_plans(rules: Rules, model: Path) -> Iterator[Usage]:
    """Whole commands as the planner joins them, for each kind of layout."""
    checkpoint = read_config(model)
    for name in _GPUS:
        gpu = named_gpu(rules, name)
        known = uncalibrated(System(checkpoint, gpu), Parallel())
        setup = Setup(known, known.model, checkpoint, gpu)
        for kind, worker in product(KINDS, map(Parallel.parse, _WORKERS.split())):
            prefill = () if kind in (*TOGETHER, "shared") else (1, worker)
            layout = Layout(kind, 2, worker, 512 if kind == "chunked" else 0, *prefill)
            for engine, text in engine_flags(rules, setup, layout, 32).items():
                if engine in RELEASES:
                    yield from usages_in(text, (engine,), f"plan of {layout.name} on {name}")


def in_prose(root: Path = ROOT) -> Iterator[Usage]:
    """In the docs and the source's strings. A flag that is not known as another tool's is an engine's."""
    not_engines = _own_flags() | {*_OTHER_TOOLS.split()}
    for where, text in _paragraphs(root):
        named = tuple(engine for engine in RELEASES if engine in text.lower())
        for usage in usages_in(text, named or tuple(RELEASES), where):
            name = re.split(r"[.=]", usage.words[0])[0]
            if usage.kind == "flag" and (name in not_engines or "_" in name):  # TensorRT-LLM's have `_`
                continue
            if usage.kind == "variable" and not name.startswith(("VLLM_", "SGLANG_")):
                continue
            other = name in _OF_OTHER_RELEASES and bool(_SAYS_OTHER_RELEASE.search(text))
            yield replace(usage, other_release=other)


def _own_flags() -> set[str]:
    group = typer.main.get_command(app)
    options = [option for command in (group, *group.commands.values()) for option in command.params]
    return {name for option in options for name in option.opts + option.secondary_opts}


def _paragraphs(root: Path) -> Iterator[tuple[str, str]]:
    for path in sorted([*root.glob("README.md"), *root.glob("traces/README.md"), *root.glob("docs/**/*.md")]):
        text = re.sub(r"\s*\\\n\s*", " ", path.read_text(encoding="utf-8"))
        for paragraph in re.split(r"\n\n|\n(?=\||- )", text):
            yield str(path.relative_to(root)), paragraph
    for path in sorted(path for folder in _SOURCES for path in (root / folder).rglob("*.py")):
        if (where := path.relative_to(root).as_posix()) != _RECORDED_NAMES:
            yield from ((where, text) for text in _strings(ast.parse(path.read_bytes())))


def _strings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.JoinedStr):
        yield "".join(str(part.value) if isinstance(part, ast.Constant) else "N" for part in node.values)
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                yield from _strings(part)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)
