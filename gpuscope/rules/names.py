"""Finds the function in a kernel's name, its words, and a short form of it for people."""

import re
from typing import NamedTuple

SHORT_WIDTH = 40
# Names reach many kilobytes, but what identifies them comes early. The caps bound every search.
_NAME_LIMIT = 1000
_FUNCTION_LIMIT = 200

_RETURN_TYPE = re.compile(r">::type (?=[A-Za-z_])")
_HEAD = re.compile(r"(?:void )?([^<(\[]*)")
_QUALIFIED = re.compile(r"[A-Za-z_]\w*(?:::\w+)*")
# Literals, substitutions and float types hold digits that are not the length of an identifier.
_MANGLED_TOKEN = re.compile(r"L[a-z]n?\d+E|[ST][0-9A-Z]{0,2}_|DF\d+[_b]|D[vB]\d+_|(\d{1,4})")
_CUTE_DSL = re.compile(r"kernel_cutlass_(?:kernel_)?(.+?)(?:_object_at_|_tensorptr|$)")
_INDUCTOR = re.compile(r"(triton_(?:poi|red|per|tem)_\w+_)\d+")

# These launch whatever their template argument names, so their own name says little.
_LAUNCHER = re.compile(
    r"(?:^|::)(?:device_kernel\w*|Kernel2?|kentry\w*|reduce_kernel|trampoline_kernel"
    r"|multi_tensor_apply_kernel|(?:vectorized_|unrolled_|index_|_scatter_gather_)?(?:templated_)?elementwise_kernel\w*)$"
)
_PLUMBING = re.compile(
    r"(?:unsigned|signed|int|long|short|char|bool|float|double|void|const|true|false|u|ul|l|T\d*|std|at"
    r"|B?[fF]loat\d\w*|Half|__\w+|complex|OpaqueType|array|Array|enable_\w+|gfx\w+|gpu_\w*kernel\w*"
    r"|(?:Binary|[AB]Unary)Functor|ReduceOp|func_wrapper_t|TensorList\w*|\w+Op\w*Functor|native)"
)
_TORCH_AFFIXES = re.compile(
    r"^(?:CUDAFunctor_|launch_|_?cuda_|direct_)|(?:_?(?:[kK]ernel|cuda|CUDA|[iI]mpl|[fF]unctor|Ops|internal|out))+$"
)
_SCALAR_OPERAND = re.compile(r"CUDAFunctorOn(?:Self|Other)_(\w+)")
# Too bare to stand without their namespace.
_BARE = frozenset({"kernel", "gemmkernel", "dispatch", "combine", "barrier", "scan", "transpose", "run"})
# Terms whose capitals do not start a word.
_TERM = re.compile(r"MoE|MiniMax|RoPE|LoRA|(?:Swi|Ge)GLU|[A-Z][a-z]LU|Top[KP](?![a-z])")
_WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z\d])(?=[A-Z][a-z])")
_TILE = re.compile(r"\d{1,4}x\d{1,4}(?:x\d{1,4})?")


class Function(NamedTuple):
    """A qualified name and, for a generic launcher, the operation in its template arguments."""

    name: str
    operation: str = ""
    module: str = ""  # CuTe DSL runs a class's module path into its name.

    def __str__(self) -> str:
        return f"{self.name}<{self.operation}>" if self.operation else self.module + self.name


def find_function(kernel: str) -> Function:
    """Drops the return type, the template arguments and the call arguments."""
    text = kernel.strip()[:_NAME_LIMIT].removesuffix(".kd")
    if text.startswith("_Z"):
        text = _demangle(text)
    else:
        text = text.replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    if "enable_if" in text[:40] and (returned := _RETURN_TYPE.search(text)):
        text = text[returned.end() :]
    head = _HEAD.match(text)
    assert head is not None
    name = head[1].strip()[:_FUNCTION_LIMIT] or text[:_FUNCTION_LIMIT]
    if generated := _CUTE_DSL.match(name):
        capital = re.search("[A-Z]", generated[1])
        start = capital.start() if capital else 0
        return Function(generated[1][start:], module=generated[1][:start])
    if text.startswith("<", head.end()) and _LAUNCHER.search(name):
        for argument in _QUALIFIED.finditer(text, head.end()):
            if not _PLUMBING.fullmatch(argument[0].rpartition("::")[2]):
                return Function(name, argument[0][:_FUNCTION_LIMIT])
    return Function(name)


def unnumbered(function: Function) -> Function:
    """Inductor numbers the kernels that it generates, and a model can have thousands of one kind."""
    numbered = _INDUCTOR.fullmatch(function.name)
    return Function(f"{numbered[1]}0") if numbered else function


def split_words(function: Function) -> str:
    """The function's own name in lower-case words: `moe::fusedQKNorm` is `fused-qk-norm`."""
    name = (function.operation or function.name).rpartition("::")[2]
    name = _TERM.sub(lambda term: term[0].capitalize(), name)
    return _WORD_BREAK.sub("-", name).strip("-").lower()


def shorten(function: Function) -> str:
    """At most `SHORT_WIDTH` characters that tell the kernel from its neighbours."""
    *scopes, name = (function.operation or function.name).split("::")
    if function.operation and function.name.startswith("at::"):
        name = _torch_operation(name)
        if function.name.endswith("multi_tensor_apply_kernel"):
            name = f"foreach_{name}"
    elif scopes and name.lower() in _BARE:
        name = f"{scopes[-1]}::{name}"
    return _fit(name or function.name) or "(unnamed)"


def _torch_operation(functor: str) -> str:
    if scalar := _SCALAR_OPERAND.fullmatch(functor):
        return f"{scalar[1]}_scalar"
    words = _TORCH_AFFIXES.sub("", functor).replace("ArgM", "Argm")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", words).lower().strip("_") or functor


def _fit(name: str) -> str:
    if len(name) <= SHORT_WIDTH:
        return name
    # GEMM variants differ in their tile; other long names in how they end.
    tile = _TILE.search(name)
    if tile and len(name) - tile.start() <= SHORT_WIDTH // 2:
        tail = name[tile.start() :]
    elif tile:
        tail = tile[0] if tile.end() > SHORT_WIDTH - 2 else ""
    else:
        tail = name[-14:].partition("_")[2] or name[-12:]
    return f"{name[: SHORT_WIDTH - 2 - len(tail)].rstrip('_')}..{tail}"


def _demangle(symbol: str) -> str:
    """The identifiers of an Itanium symbol as `a::b<c::d, e>`: no more is needed to classify it."""
    names: list[list[str]] = []
    position = identifier_end = 0
    while len(names) < 12 and (token := _MANGLED_TOKEN.search(symbol, position)):
        position = token.end()
        if token[1]:
            # An L between two identifiers marks internal linkage, within one qualified name.
            if not names or symbol[identifier_end : token.start()] not in ("", "L"):
                names.append([])
            identifier_end = position + int(token[1])
            if not symbol.startswith("_GLOBAL__N", position):
                names[-1].append(symbol[position:identifier_end])
            position = identifier_end
    function, *arguments = ["::".join(parts) for parts in names] or [symbol]
    return f"{function or symbol}<{', '.join(arguments)}>"
