"""What a trace says outside its event list. Damage here never costs an event."""

import codecs
import functools
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from gpuscope.readers.cleaning.text import PARSED_BYTES, integer, printable
from gpuscope.trace import Device

_SETTINGS = [
    *("schemaVersion", "host_name", "cupti_version", "cuda_runtime_version", "cuda_driver_version"),
    *("roctracer_version", "hip_runtime_version", "hip_driver_version"),
    *("record_shapes", "with_stack", "with_flops", "with_modules", "profile_memory"),
]
_WANTED = [*_SETTINGS, "baseTimeNanoseconds", "deviceProperties", "distributedInfo", "synthetic"]
_PROPERTIES = (
    *("name", "uuid", "computeMajor", "computeMinor", "numSms"),
    *("maxThreadsPerMultiprocessor", "regsPerMultiprocessor", "totalGlobalMem"),
)
_NESTED = frozenset({list, dict})  # which no cache can take as a key
_WANTED_KEY = re.compile(rf'"({"|".join(_WANTED)})"\s*:\s*')
_TRAILING_COMMA = re.compile(r",(?=\s*[\]}])")
_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)
_MALFORMED = (ValueError, RecursionError, ArithmeticError)


@dataclass(frozen=True)
class Header:
    base_ns: int | None
    rank: int | None
    world_size: int | None
    devices: dict[int, Device]
    environment: dict[str, str]
    synthetic: bool
    repaired: bool


def read_header(head: bytes, tail: bytes) -> Header:
    """Keys may come before or after the events."""
    text = (head + b"[]" + tail).decode(errors="replace").lstrip("[ \t\r\n") if head else "{}"
    try:
        values: Any = _DECODER.raw_decode(text)[0] if len(text) <= PARSED_BYTES else {}
    except _MALFORMED:
        values = None
    repaired = not isinstance(values, dict)
    if repaired or "traceEvents" not in values:
        values = _salvage(text)
    job = values.get("distributedInfo")
    job = job if isinstance(job, dict) else {}
    settings = {key: values.get(key) for key in _SETTINGS}
    settings |= {key: job.get(key) for key in ("backend", "nccl_version")}
    return Header(
        base_ns=integer(values.get("baseTimeNanoseconds")),
        rank=_count(job.get("rank"), least=0),
        world_size=_count(job.get("world_size")),
        devices=_devices(values.get("deviceProperties")),
        environment={"format": "kineto"} | {k: t for k, v in settings.items() if (t := _setting(v))},
        synthetic=values.get("synthetic") is True,
        repaired=repaired,
    )


def split_documents(head: bytes, between: bytes) -> tuple[bytes, bytes]:
    """Part the text between two event lists into one document's tail and the next one's head."""
    opening = head.lstrip(b"[ \t\r\n") + b"[]"
    try:
        end = _DECODER.raw_decode((opening + between)[:PARSED_BYTES].decode("latin-1"))[1] - len(opening)
    except _MALFORMED:
        end = max(between.rfind(b'"schemaVersion"'), 0)
    end = max(end, 0)
    return between[:end], between[end:].lstrip(b", \t\r\n").removeprefix(codecs.BOM_UTF8)


def _salvage(text: str) -> dict[str, Any]:
    """Finds the wanted keys one by one, in text that is broken or too long to parse."""
    places: dict[str, int] = {}
    for key in _WANTED_KEY.finditer(text):
        places.setdefault(key[1], key.end())
    values: dict[str, Any] = {}
    for name, place in places.items():
        try:
            values[name] = _DECODER.raw_decode(_TRAILING_COMMA.sub("", text[place : place + PARSED_BYTES]))[0]
        except _MALFORMED:
            if name == "distributedInfo":  # group descriptions have held garbage
                numbers = re.findall(r'"(rank|world_size)"\s*:\s*(\d+)\s*[,}]', text[place : place + 4096])
                values[name] = dict(reversed(numbers))
    return values


def _setting(value: object) -> str | None:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, int | Decimal):
        return str(value if integer(value) is None else integer(value))
    return None


def _count(value: object, least: int = 1, bits: int = 31) -> int | None:
    number = value if type(value) is int else integer(value)
    return number if number is not None and least <= number < 1 << bits else None


def _devices(listed: object) -> dict[int, Device]:
    devices: dict[int, Device] = {}
    for place, entry in enumerate(listed if isinstance(listed, list) else []):
        if isinstance(entry, dict):
            index = _count(entry.get("id"), least=0)
            shared = entry.get("sharedMemPerMultiprocessor", entry.get("maxSharedMemoryPerMultiProcessor"))
            values = (*map(entry.get, _PROPERTIES), shared)
            describe = _device if _NESTED.isdisjoint(map(type, values)) else _device.__wrapped__
            devices.setdefault(place if index is None else index, describe(*values))
    return devices


@functools.lru_cache(1024, typed=True)
def _device(
    name: object,
    uuid: object,
    major: object,
    minor: object,
    sms: object,
    threads: object,
    registers: object,
    memory: object,
    shared: object,
) -> Device:
    """Every rank lists all the GPUs that it can see, so most come again and again."""
    major, minor, sms, threads = _count(major), _count(minor, least=0), _count(sms), _count(threads)
    if sms is None and threads is not None and threads < 1024:
        sms, threads = threads, None  # torch 2.13's Python exporter puts the SM count there
    return Device(
        name=printable(name).strip() or None if isinstance(name, str) else None,
        sms=sms,
        compute_capability=None if major is None or minor is None else (major, minor),
        threads_per_sm=threads,
        registers_per_sm=_count(registers),
        shared_bytes_per_sm=_count(shared),
        memory_bytes=_count(memory, bits=63),
        uuid=printable(uuid) or None if isinstance(uuid, str) else None,
    )
