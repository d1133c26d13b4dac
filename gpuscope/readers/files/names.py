"""What the names that vLLM, SGLang and torch give their files say about the process."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePath

_RANK = re.compile(r"(?<![a-z])(?<!local_)rank[-_]?(\d{1,7})(?!\d)", re.IGNORECASE)
# vLLM writes dp0_pp0_tp1, SGLang TP-1-DP-0, and its merged files [TP01-DP00].
_VLLM = re.compile(r"(?<![a-z])dp(?P<dp>\d{1,7})_pp(?P<pp>\d{1,7})_tp(?P<tp>\d{1,7})")
_SGLANG = re.compile(
    r"(?:(?<![A-Za-z])TP-|\[TP)(?P<tp>\d{1,7})(-DP-?(?P<dp>\d{1,7}))?(-PP-?(?P<pp>\d{1,7}))?"
)
_STAGE = re.compile(r"(.*TP-\d+(?:-[DPE]P-\d+)*)-(?:[A-Z_]+|prefill|decode)(\.trace\.json.*)")
_SGLANG_ID = re.compile(r"(.+?)-TP-\d")
# torch's tensorboard_trace_handler, which vLLM uses, writes <worker>.<Unix time>.pt.trace.json.
_HANDLER = re.compile(r"(?P<worker>.+)\.(?P<time>\d{19}|\d{13})\.pt\.trace\.json")
_NUMBERED = re.compile(r"(?<![a-z])(node|host|worker|replica|stage|gpu|rank|dp|pp)[-_]?(\d+)")
_WORDS = {
    "before": ("side", "before"),
    "after": ("side", "after"),
    "prefill": ("phase", "prefill"),
    "extend": ("phase", "prefill"),
    "decode": ("phase", "decode"),
}


@dataclass(frozen=True, order=True)
class Place:
    """A process's data-, pipeline- and tensor-parallel indexes."""

    dp: int
    pp: int
    tp: int


@lru_cache(4096)
def place(source: str) -> Place | None:
    name = PurePath(source).name
    found = [*_VLLM.finditer(name), *_SGLANG.finditer(name)]
    return Place(*(int(found[-1][axis] or 0) for axis in ("dp", "pp", "tp"))) if found else None


def named_rank(source: str) -> int | None:
    """SGLang's names give only the index within a group, which `assign_ranks` completes."""
    if ranks := _RANK.findall(PurePath(source).name):
        return int(ranks[-1])
    where = place(source)
    return where.tp if where else None


def least_sizes(source: str) -> tuple[int, int, int]:
    """Of DP, PP and TP. SGLang names DP, PP and EP only where there are several."""
    where, name = place(source) or Place(0, 0, 0), PurePath(source).name
    dp, pp, ep = (1 + bool(re.search(rf"TP-\d+(-[DP]P-\d+)*-{axis}-\d", name)) for axis in ("DP", "PP", "EP"))
    return max(where.dp + 1, dp), max(where.pp + 1, pp), max(where.tp + 1, ep)


def expert_rank(source: str) -> int | None:
    """SGLang's. vLLM names one even where the experts are tensor-parallel."""
    found = re.search(r"TP-\d+(?:-[DP]P-\d+)*-EP-(\d{1,7})", PurePath(source).name)
    return int(found[1]) if found else None


def capture_id(source: str) -> str | None:
    """SGLang's is the same for all ranks. Torch's, the time of writing, is only close."""
    name = PurePath(source).name
    if found := _SGLANG_ID.match(name):
        return found[1]
    return found["time"] if (found := _HANDLER.match(name)) else None


def written_at(name: str) -> list[int]:
    """In Unix nanoseconds, if the name says."""
    return [int(found["time"].ljust(19, "0"))] if (found := _HANDLER.match(name)) else []


def labels(path: str) -> dict[str, str]:
    """What the words of a path say about a process, by kind: "node1/decode.json" has a node and a phase."""
    found = dict(_NUMBERED.findall(path.lower()))
    found |= dict(_WORDS[word] for word in re.findall("[a-z]+", path.lower()) if word in _WORDS)
    return found | ({"writer": named["worker"]} if (named := _HANDLER.match(PurePath(path).name)) else {})


def is_front_end(source: str) -> bool:
    return "async_llm" in PurePath(source).name


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in (".gz", ".bz2", ".xz", ".zst") else path


def without_stage(path: Path) -> Path:
    """The same for all files of one process that SGLang wrote with `profile_by_stage`."""
    staged = _STAGE.fullmatch(path.name)
    return path.with_name(staged[1] + staged[2]) if staged else path


def natural(text: str) -> list[tuple[int, str]]:
    """A sort key that puts rank2 before rank10."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [(int(part) if index % 2 else -1, part) for index, part in enumerate(parts)]
