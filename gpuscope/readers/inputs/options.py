"""What the user says was deployed."""

from dataclasses import dataclass
from numbers import Integral
from os import PathLike

from gpuscope.deployment.deployment import Deployment
from gpuscope.deployment.engine import SERVING_ENGINES, Engine
from gpuscope.deployment.facts import Source, stated
from gpuscope.deployment.parallel import Parallel
from gpuscope.deployment.precision import PRECISIONS, Precision
from gpuscope.errors import InputError, refuse_empty
from gpuscope.rules import Gpu, Rules

_MOST_CONTEXT = 10**8


@dataclass(frozen=True)
class Options:
    """Each is the command line's option of the same name."""

    config: str | PathLike[str] | None = None
    gpu: str | None = None
    engine: str | None = None
    parallel: str | None = None
    precision: str | None = None
    kv_precision: str | None = None
    context: int | None = None


def read_options(options: Options, rules: Rules) -> Deployment:
    refuse_empty(config=options.config)
    given = Deployment(
        weights=stated(_precision("--precision", options.precision), Source.OPTION),
        cache=stated(_precision("--kv-precision", options.kv_precision), Source.OPTION),
        parallel=stated(named_layout(options.parallel), Source.OPTION),
        gpu=stated(None if options.gpu is None else named_gpu(rules, options.gpu), Source.OPTION),
        engine=stated(_engine(options.engine), Source.OPTION),
        context=stated(_context(options.context), Source.OPTION),
    )
    if options.config is None:
        return given
    from gpuscope.readers.inputs.configs import read_config

    return given.over(Deployment.of_model(read_config(options.config), Source.OPTION))


def named_gpu(rules: Rules, name: str, flag: str = "--gpu") -> Gpu:
    known = {rule.gpu.name.lower(): rule.gpu for rule in reversed(rules.gpu_rules)}
    if found := known.get(str(name).lower()) or rules.gpu(str(name).replace("_", " ")):
        return found
    raise InputError(
        f"{flag} {name}", "there is no such GPU in the rules", "Use a name like H100, or add it with --rules."
    )


def _precision(flag: str, name: str | None) -> Precision | None:
    if name is None:
        return None
    if found := PRECISIONS.get(str(name).lower()):
        return found
    raise InputError(f"{flag} {name}", "there is no such precision", f"Use {', '.join(PRECISIONS)}.")


def named_layout(text: str | None, flag: str = "--parallel") -> Parallel | None:
    try:
        return None if text is None else Parallel.parse(str(text))
    except ValueError as error:
        remedy = "Write it like tp4, tp8ep8 or dp32ep32, and add pp2 for two pipeline stages."
        raise InputError(f"{flag} {text}", str(error), remedy) from None


def _engine(name: str | None) -> Engine | None:
    if name is None:
        return None
    if str(name).lower() not in SERVING_ENGINES:
        raise InputError(f"--engine {name}", "there is no such engine", f"Use {', '.join(SERVING_ENGINES)}.")
    return Engine(name.lower())


def _context(tokens: int | None) -> int | None:
    if tokens is not None and (isinstance(tokens, bool) or not _is_context(tokens)):
        remedy = f"Give a whole number from 1 to {_MOST_CONTEXT:,}."
        raise InputError("--context", f"{tokens!r} is out of range", remedy)
    return None if tokens is None else int(tokens)


def _is_context(tokens: object) -> bool:
    return isinstance(tokens, Integral) and 1 <= int(tokens) <= _MOST_CONTEXT
