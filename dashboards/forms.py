"""Fields as controls, and their values in a URL as the keywords of `load`, `whatif` and `plan`."""

import math
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from gpuscope.dashboards.blocks import Control, Element, el
from gpuscope.dashboards.fields import FIELDS, Field
from gpuscope.dashboards.parts import labelled
from gpuscope.errors import InputError

_LABELS = {field.flag: field.label for field in FIELDS.values()}
# A command runs to the end of its clause, or to a word of the sentence around it.
_COMMAND = (
    r"`[^`]*`|(?<![\w-])(?:gpuscope [a-z]+|vllm [a-z]+|python3?|torchrun|nsys|trtllm-[a-z]+)"
    r"(?:(?<![,.;:]) (?!(?:with|and|or|then|to|for|on|is|has|needs)\b)\S+)*"
)
_FLAG = re.compile(
    rf"{_COMMAND}|(?P<verb>\b(?:[Gg]ive|[Aa]dd|[Pp]ass) )?(?<![\w-])(?P<flag>--[a-z][\w-]*)"
    r"(?P<placeholder> (?:FILE|NAME)\b)?(?P<number> (?=\d))?"
)
# A page shows its details unasked.
_ASK_FOR_DETAILS = re.compile(r" ?Add --details\b[^.]*\.")
_TERMINAL_ONLY = {
    "--details": "analyze",
    "--json": "analyze",
    "--rules": "dashboard",
    "--window": "dashboard",
}


def form(
    fields: Iterable[Field],
    query: Mapping[str, str],
    redraws: Literal["page", "detail"],
    hints: Mapping[str, str] | None = None,
) -> Element:
    """`hints` say what an empty field stands for."""

    def control(field: Field) -> Control | Element:
        value, hint = query.get(field.name, ""), (hints or {}).get(field.name, field.hint)
        match field.kind:
            case "choice":
                options = {"": hint or "automatic"} | {each: each for each in field.choices}
                return Control("choice", field.name, value, redraws, options)
            case "flag":
                return Control("switch", field.name, value, redraws, {"1": "yes"})
            case "file" | "files":
                return el(
                    ".picker",
                    el("button.button", value or hint or "Choose a file"),
                    el("button.quiet", "\N{MULTIPLICATION SIGN}", title="Remove") if value else None,
                    el("p.note", role="status"),
                    data_field=field.name,
                    data_kind=field.kind,
                )
        return Control("text", field.name, value, redraws, hint=hint or "automatic")

    return el(".toolbar.narrow", (labelled(field.label, control(field)) for field in fields))


def keywords(fields: Iterable[Field], query: Mapping[str, str], files: Mapping[str, Path]) -> dict[str, Any]:
    """Empty fields are left out. A browser names a file by its key in `files`, and never by a path."""
    texts = {field: query.get(field.name, "").strip() for field in fields}
    return {field.name: _value(field, text, files) for field, text in texts.items() if text}


def command(verb: str, fields: Iterable[Field], query: Mapping[str, str], *arguments: str) -> str:
    """The command line that gives what the form does. `arguments` follow the verb, as the trace does."""
    words = ["gpuscope", verb, *arguments]
    for field in fields:
        if not (text := query.get(field.name, "").strip()):
            continue
        if field.kind == "flag":
            words.append(field.flag)
        else:
            for value in text.split("/") if field.kind == "files" else [text]:
                words += [field.flag, value]
    return shlex.join(words)


def in_fields(words: str) -> str:
    """Words written for the terminal, with each of gpuscope's flags as its field's label.

    A command that they quote stays whole, as do the flags of other programs.
    """

    def reworded(found: re.Match[str]) -> str:
        flag, verb, space = found["flag"], found["verb"] or "", found["number"] or ""
        if flag in _TERMINAL_ONLY:
            return found[0].replace(flag, f"gpuscope {_TERMINAL_ONLY[flag]} {flag}")
        if flag not in _LABELS:
            return found[0]
        if verb and (space or verb.lower() != "give "):
            plain, space = ("set ", " to ") if space else ("fill in ", "")
            verb = plain.capitalize() if verb.istitle() else plain
        return f"{verb}“{_LABELS[flag]}”{space}"

    return _FLAG.sub(reworded, _ASK_FOR_DETAILS.sub("", words))


def _value(field: Field, text: str, files: Mapping[str, Path]) -> Any:
    def number(word: str) -> float:
        whole = field.kind.startswith("integer")
        try:
            if math.isfinite(value := int(word) if whole else float(word)):
                return value
        except (ValueError, OverflowError):
            pass
        cause = f"it is not a {'whole ' * whole}number"
        raise InputError(f"{field.flag} {word}", cause, "Correct it, or leave it empty.")

    def file(name: str) -> Path:
        if name not in files:
            raise InputError(f"{field.flag} {name}", "this dashboard has no such file", "Choose it again.")
        return files[name]

    match field.kind:
        case "integer" | "number":
            return number(text)
        case "integers" | "numbers":
            return tuple(map(number, text.split(",")))
        case "file":
            return file(text)
        case "files":
            return tuple(map(file, text.split("/")))
        case "flag":
            return True
    return text
