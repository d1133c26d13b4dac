"""Answers questions from an ordered set of rules: the first rule that applies wins."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product

from gpuscope.patterns import Pattern, UserPattern
from gpuscope.rules.choosing import Facts, Fix, FixRule, Sign, Value, first_fix
from gpuscope.rules.model import Fusion, Gpu, Kernel, Role, Trait
from gpuscope.rules.names import Function, find_function, shorten, split_words, unnumbered
from gpuscope.trace import Device

_PRODUCTS = (Role.DENSE_GEMM, Role.EXPERT_GEMM, Role.CONVOLUTION)


@dataclass(frozen=True, slots=True)
class KernelRule:
    """Its patterns see lower-case text. Without a role it adds what it has, and the search goes on."""

    match: Pattern | None
    words: Pattern | None
    full_name: Pattern | None
    role: Role | None
    traits: Trait
    collective: str | None
    library: str | None
    short: str | None

    @property
    def is_users(self) -> bool:
        return isinstance(self.match or self.words or self.full_name, UserPattern)


@dataclass(frozen=True, slots=True)
class GpuRule:
    match: Pattern
    gpu: Gpu


@dataclass(frozen=True, slots=True, repr=False)
class Rules:
    """The built-in rules and the user's. `load_rules` makes one."""

    kernel_rules: tuple[KernelRule, ...]
    fusions: tuple[Fusion, ...]
    gpu_rules: tuple[GpuRule, ...]
    fixes: tuple[FixRule, ...]
    signs: tuple[Sign, ...]
    # Ranks share their kernels, and a template's instances their function.
    _by_function: dict[Function, tuple[list[KernelRule], Kernel | None]] = field(
        default_factory=dict, init=False, compare=False
    )

    def kernel(self, name: str) -> Kernel:
        """Classifies a kernel by its name alone, mangled or not."""
        function = find_function(name)
        rules, kernel = self._by_function.get(function) or self._learn(function)
        if kernel:
            return kernel
        lower = name.lower()
        return _kernel(function, (r for r in rules if not r.full_name or r.full_name.search(lower)))

    def _learn(self, function: Function) -> tuple[list[KernelRule], Kernel | None]:
        """The rules that its kernels may come to, and the answer if their full names cannot change it."""
        stem = unnumbered(function)
        if stem == function or self.kernel_rules[0].is_users:  # a user may single one out by its number
            rules = list(_matching(self.kernel_rules, function))
        else:
            rules = (self._by_function.get(stem) or self._learn(stem))[0]
        kernel = None if any(rule.full_name for rule in rules) else _kernel(function, rules)
        self._by_function[function] = rules, kernel
        return rules, kernel

    def gpu(self, name: str | None) -> Gpu | None:
        """The peaks of the device that the driver calls `name`."""
        if not name:
            return None
        return next((rule.gpu for rule in self.gpu_rules if rule.match.search(name.lower())), None)

    def gpu_of(self, device: Device) -> Gpu | None:
        """By its name, or else by its properties: ROCm often gives no name, or a generic one."""
        if found := self.gpu(device.name):
            return found
        if not (device.compute_capability and device.sms and device.memory_bytes):
            return None
        major, minor = device.compute_capability
        return self.gpu(f"cc{major}.{minor} {device.sms}sm {device.memory_bytes / 2**30:.0f}gib")

    def fix(self, key: str, facts: Facts, **values: Value) -> Fix | None:
        """What to type or change. PyTorch's text stands in for an engine that has none that applies."""
        # `fusion.<name>` falls back to `fusion`, so that a user's chain needs no text of its own.
        order = product((key, key.partition(".")[0]), (facts.get("engine"), "pytorch"))
        rules = (rule for each in order for rule in self.fixes if (rule.key, rule.engine) == each)
        return first_fix(rules, facts, values)

    def own_fix(self, key: str, facts: Facts, **values: Value) -> Fix | None:
        """The same with no stand-in."""
        rules = (rule for rule in self.fixes if (rule.key, rule.engine) == (key, facts.get("engine")))
        return first_fix(rules, facts, values)


def _matching(rules: Iterable[KernelRule], function: Function) -> Iterator[KernelRule]:
    subject, words = str(function).lower(), None
    for rule in rules:
        if rule.match and not rule.match.search(subject):
            continue
        if rule.words and not rule.words.search(words := words or split_words(function)):
            continue
        yield rule
        if rule.role and not rule.full_name:
            return


def _kernel(function: Function, rules: Iterable[KernelRule]) -> Kernel:
    role, traits = Role.UNKNOWN, 0
    collective = library = short = None
    for rule in rules:
        traits |= int(rule.traits)
        collective = collective or rule.collective
        library = library or rule.library
        short = short or rule.short
        if rule.role:
            role = rule.role
            break
    if role not in _PRODUCTS:
        traits &= ~int(Trait.FP32)
    short = short or shorten(function)
    if role is Role.COMMUNICATION:
        return Kernel(role, short, Trait(traits), collective or "generic", library or "custom")
    return Kernel(role, short, Trait(traits))
