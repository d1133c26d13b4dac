"""Reads rule files, the user's and the built-in ones alike."""

import functools
import json
import operator
import re
import tomllib
from collections.abc import Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any

from gpuscope.errors import InputError
from gpuscope.rules.choosing import BOUND, FACTS, OPEN_FACTS, Condition, Effort, FixRule, Sign, Value
from gpuscope.rules.entry import Entry, suggest
from gpuscope.rules.model import COLLECTIVES, ENGINES, FORMATS, Fusion, Gpu, Role, Trait
from gpuscope.rules.ruleset import GpuRule, KernelRule, Rules

VERSION = 1
# In the order in which their rules are tried.
_KERNELS = ("pytorch", "communication", "vendors", "attention", "sampling", "experts", "layers", "generic")
_BUILT_IN = (*(f"kernels/{name}.toml" for name in _KERNELS), "fusions.toml", "gpus.toml", "signs.toml")
_KINDS = ("kernel", "fusion", "gpu", "fix", "sign")
_SIGN_SOURCES = ("setting", "kernel", "span")
_ROLES = tuple(role.value for role in Role)
_TRAITS = {name.lower(): trait for name, trait in Trait.__members__.items()}
_GPU_KEYS = tuple(field.name for field in fields(Gpu))
_RATES = tuple(key for key in _GPU_KEYS if key not in ("name", "sms", "domain_gpus", "bridge_gpus", "lacks"))


def load_rules(files: Sequence[str | PathLike[str]] = ()) -> Rules:
    """The built-in rules, extended by `files`. A later file wins over an earlier one."""
    if isinstance(files, str | PathLike):
        files = [files]
    rules = _built_in()
    for file in files:
        rules = _merge(_read(Path(file)), rules)
    return rules


@functools.cache
def _built_in() -> Rules:
    folder = Path(__file__).parent
    files = [*(folder / name for name in _BUILT_IN), *sorted(folder.glob("fixes/*.toml"))]
    return functools.reduce(_merge, map(_read, files))


def _merge(winner: Rules, loser: Rules) -> Rules:
    replaced = {fusion.name for fusion in winner.fusions}
    fusions = [*winner.fusions, *(fusion for fusion in loser.fusions if fusion.name not in replaced)]
    return Rules(
        winner.kernel_rules + loser.kernel_rules,
        tuple(sorted(fusions, key=lambda fusion: -len(fusion.chain))),
        winner.gpu_rules + loser.gpu_rules,
        winner.fixes + loser.fixes,
        winner.signs + loser.signs,
    )


def _read(path: Path) -> Rules:
    document = _parse(path)
    _check_version(path, document.pop("version", None))
    entries: dict[str, list[Entry]] = {kind: [] for kind in _KINDS}
    for kind, tables in document.items():
        if kind not in entries:
            raise InputError(path, f"'{kind}' is not a kind of rule", suggest(kind, _KINDS))
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError(path, f"'{kind}' is not a list of rules", f"Start each rule with [[{kind}]].")
        entries[kind] = [Entry(str(path), kind, number, table) for number, table in enumerate(tables, 1)]
    return Rules(
        tuple(map(_kernel, entries["kernel"])),
        tuple(map(_fusion, entries["fusion"])),
        tuple(map(_gpu, entries["gpu"])),
        tuple(rule for entry in entries["fix"] for rule in _fix(entry)),
        tuple(map(_sign, entries["sign"])),
    )


def _parse(path: Path) -> dict[str, object]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(path, f"cannot read it: {error.strerror}", "Name a TOML file of rules.") from None
    try:
        text = data.decode(json.detect_encoding(data))
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError:
        raise InputError(path, "it is not UTF-8 or UTF-16 text", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        remedy = "Correct it there. A regular expression with backslashes needs 'single quotes'."
        raise InputError(path, f"it is not valid TOML: {error}", remedy) from None


def _check_version(path: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        cause = "it has no version" if version is None else f"it has version = {version!r}"
        raise InputError(path, cause, f"Make its first line: version = {VERSION}")
    if version > VERSION:
        cause = f"it holds rules of version {version}, and this gpuscope reads up to version {VERSION}"
        raise InputError(path, cause, "Upgrade gpuscope.")


def _kernel(entry: Entry) -> KernelRule:
    entry.allow("match", "words", "full_name", "role", "traits", "collective", "library", "short")
    entry.require_any("match", "words", "full_name")
    entry.require_any("role", "traits", "collective", "library", "short")
    role = entry.choice("role", _ROLES)
    if role not in (None, Role.COMMUNICATION) and entry.values.keys() & {"collective", "library"}:
        entry.fail(f"gives a collective or library to '{role}'", "Only the role communication has them.")
    traits = (_TRAITS[entry.check("trait", word, _TRAITS)] for word in entry.words("traits"))
    return KernelRule(
        entry.pattern("match"),
        entry.pattern("words", from_word_start=True),
        entry.pattern("full_name"),
        Role(role) if role else None,
        functools.reduce(operator.or_, traits, Trait(0)),
        entry.choice("collective", COLLECTIVES),
        entry.text("library"),
        entry.text("short"),
    )


def _fusion(entry: Entry) -> Fusion:
    entry.allow("name", "title", "chain", "siblings")
    name, chain = entry.required_text("name"), entry.words("chain")
    for link in chain:
        entry.check("link", link[:-1] if link.endswith(("+", "?")) else link, (*_ROLES, *COLLECTIVES, "add"))
    if sum(not link.endswith("?") for link in chain) < 2:
        entry.fail("has a chain of fewer than two kernels", "Give chain at least two links without a '?'.")
    siblings = entry.choice("siblings", [link.rstrip("+?") for link in chain])
    return Fusion(name, entry.text("title") or name, tuple(chain), siblings)


def _gpu(entry: Entry) -> GpuRule:
    entry.allow("match", *_GPU_KEYS)
    entry.require_any("match")
    match = entry.pattern("match")
    assert match is not None
    lacks = frozenset(entry.check("format", word, FORMATS) for word in entry.words("lacks"))
    for word in sorted(lacks):
        if f"{word}_tflops" in entry.values:
            entry.fail(f"has {word}_tflops, but lacks {word}", "Remove one of the two.")
    gpu = Gpu(
        entry.required_text("name"),
        sms=entry.whole("sms"),
        domain_gpus=entry.whole("domain_gpus"),
        bridge_gpus=entry.whole("bridge_gpus"),
        lacks=lacks,
        **{key: entry.positive(key) for key in _RATES},
    )
    return GpuRule(match, gpu)


def _fix(entry: Entry) -> list[FixRule]:
    entry.allow("key", *ENGINES, "when", "needs", "unless", "effort", "lossy")
    entry.require_any(*ENGINES)
    key, effort = entry.required_text("key"), entry.choice("effort", tuple(map(str, Effort)))
    when, needs, unless = (_conditions(entry, name) for name in ("when", "needs", "unless"))
    if not isinstance(lossy := entry.values.get("lossy", False), bool):
        entry.fail(f"has lossy = {lossy!r}", "Write true or false, without quotes.")
    # A long text may be wrapped in the file; the report wraps it again.
    texts = {engine: " ".join(text.split()) for engine in ENGINES if (text := entry.text(engine))}
    return [
        FixRule(key, engine, text, when, needs, unless, Effort(effort) if effort else None, lossy)
        for engine, text in texts.items()
    ]


def _conditions(entry: Entry, key: str) -> tuple[Condition, ...]:
    if not isinstance(table := entry.values.get(key, {}), dict):
        entry.fail(f"has {key} = {table!r}", f'Write a table of facts: {key} = {{ vendor = "amd" }}.')
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    found = []
    for fact, value in flat.items():
        if not fact.startswith(OPEN_FACTS):
            entry.check("fact", fact, FACTS)
        allowed = tuple(value) if isinstance(value, list) else (value,)
        ranges = [
            each for each in allowed if isinstance(each, str) and each.lstrip().startswith(tuple("<>=!~"))
        ]
        plain = allowed and all(isinstance(each, Value) for each in allowed)
        if not plain or any(BOUND.sub("", each).strip(", ") for each in ranges):
            remedy = 'Give a value, a list of values, or a range such as ">=9.0, <12".'
            entry.fail(f"has {fact} = {value!r} in {key}", remedy)
        found.append(Condition(fact, allowed))
    return tuple(found)


def _sign(entry: Entry) -> Sign:
    entry.allow("fact", "value", "role", *_SIGN_SOURCES)
    fact = entry.check("fact", entry.required_text("fact"), FACTS)
    patterns = [(source, pattern) for source in _SIGN_SOURCES if (pattern := entry.pattern(source))]
    if len(patterns) != 1 or not isinstance(value := entry.values.get("value"), Value):
        entry.fail("is not one pattern with one value", "Give value, and one of setting, kernel and span.")
    ((source, pattern),) = patterns
    lines = re.compile(pattern.pattern, pattern.flags | re.MULTILINE)
    try:
        lines.sub(str(value), "")
    except (re.error, IndexError) as error:
        entry.fail(f"has a value that its pattern cannot fill: {error}", "Quote only groups that it has.")
    return Sign(fact, value, source, entry.guarded(lines), entry.choice("role", _ROLES))
