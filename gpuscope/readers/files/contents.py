"""Tells from its first bytes whether a file is gpuscope's own output, or something that it reads."""

import re
from pathlib import Path

from gpuscope.errors import InputError
from gpuscope.readers.files.archives import TAR, ZIP
from gpuscope.readers.files.source import Source
from gpuscope.readers.formats import FORMATS

OWN_OUTPUT = re.compile(
    rb'\{"synthetic": \w+, "traceEvents": \[\r?\n\{"ph": "M",[^\n]*Critical path"\}\}'
    rb"|<!DOCTYPE html>\n[^\n]{0,4096}: gpuscope report</title>"
)

_BY_CONTENT = {
    **{each.mark: "a trace" for each in FORMATS},
    rb"PAR1": "a Parquet table",
    ZIP + b"|" + TAR: "an archive",
    rb'(?s)\s*[\[{].*?"\w+_(ttft|tpot|itl)_ms"\s*:': "a benchmark's result",
    rb'(?s)\s*\{.*?"(model_type|num_hidden_layers)"\s*:': "a model's config",
    rb'(?s)\s*\{.*?"(settings|environment|tenants)"\s*:': "a run's notes",
}
_BY_NAME = {
    **{f"{re.escape(ending)}$": "a trace" for each in FORMATS for ending in each.sure_endings},
    r"\.(trace\.json(\.gz)?|rpd|pftrace|xplane\.pb)$": "a trace",
    r"^(run|interference)\.json$": "a run's notes",
    r"\.toml$": "rules",
    r"\.(parquet|csv|tsv|jsonl)(\.gz)?$": "a table",
}


def is_own_output(path: Path) -> bool:
    return bool(OWN_OUTPUT.match(_head(path) or b""))


def holds_input(path: Path) -> str | None:
    """What kind of input, if any. A damaged one is known by its name."""
    if (head := _head(path)) is None:
        return "damaged compressed data"
    kinds = [kind for pattern, kind in _BY_CONTENT.items() if re.match(pattern, head)]
    kinds += [kind for pattern, kind in _BY_NAME.items() if re.search(pattern, path.resolve().name)]
    return kinds[0] if kinds and path.stat().st_size else None


def _head(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            source = Source(path, file)
            return None if source.damage and not source.head else next(source.text_blocks())
    except InputError:
        return None
