"""Where reading stops, so that no file can exhaust the machine. All are far above real use."""

from pathlib import Path

from gpuscope.errors import InputError

MIB = 1 << 20

NESTING = 62  # levels inside one value; the scanner keeps its bracket stack in one machine word
RECORD_BYTES = 32 * MIB
METADATA_BYTES = 64 * MIB  # text before or after the event list
EXPANDED_BYTES = 128 * 1024 * MIB
# Traces compress 10 to 50 times. The ratio counts only once a file has expanded this far.
EXPANSION_RATIO = 400
EXPANSION_GRACE_BYTES = 128 * MIB
WHOLE_JSON_BYTES = 512 * MIB  # for the one format that is parsed in memory, rocprofv3's
PROCESSES = 1024  # in one file
MEMBERS = 100_000  # of an archive


def check_expansion(path: Path, expanded: int, packed: int) -> None:
    if expanded > min(max(EXPANSION_GRACE_BYTES, EXPANSION_RATIO * packed), EXPANDED_BYTES):
        cause = f"it expands past the limit of {EXPANSION_RATIO} times its size or {EXPANDED_BYTES >> 30} GiB"
        raise InputError(path, cause, "If it really is so large, decompress it yourself and pass the result.")


def check_members(path: Path, number: int) -> None:
    if number > MEMBERS:
        cause = f"it holds more than the limit of {MEMBERS:,} members"
        raise InputError(path, cause, "Pack the run folder alone, or unpack it and pass that folder.")


def check_processes(path: Path, number: int) -> None:
    if number > PROCESSES:
        cause = f"it holds more than the limit of {PROCESSES:,} processes"
        raise InputError(path, cause, "Pass a folder with one file for each rank or node.")
