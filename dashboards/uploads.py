"""Takes in the files that someone drops on the page."""

import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from flask import Request, Response, jsonify
from werkzeug.datastructures import FileStorage

from gpuscope.dashboards.fields import FIELDS, Field
from gpuscope.dashboards.library import Library, Run, name_of
from gpuscope.readers.files.listing import named_like_trace

_LONGEST_NAME_BYTES = 230
# A config's reader looks for this beside it.
_QUANTISATION = "hf_quant_config.json"


def receive(request: Request, library: Library, folder: Path) -> Response:
    """Stores them under `folder`. Answers with their field's value, or else with the name of their run."""
    if not _is_ours(request):
        return _refusal("Files are taken from the dashboard's own page only.", 403)
    # The body is spooled once before it is stored.
    if request.content_length is None or 2 * request.content_length > shutil.disk_usage(folder).free:
        return _refusal("There is no room for a copy. Name the path instead: gpuscope dashboard PATH", 413)
    if not (files := request.files.getlist("file")):
        return _refusal("No file came.")
    if "field" in request.args:
        return _for_field(FIELDS.get(request.args["field"]), files, library, folder)
    names = sorted(Path(_name(file)) for file in files)
    if (folders := names.count(Path("run.json"))) > 1:
        return _refusal("Send the files of one run folder at a time.")
    name = name_of([each for each in names if named_like_trace(each)] or names)
    own, paths = _store(files, folder, name if folders else "")
    # A folder is read as one: its other files are no traces, and need not be.
    sources = list(dict.fromkeys(path.parent for path in paths)) if folders else paths
    return jsonify(run=library.add(Run(name, sources, dropped_in=own)))


def remove(request: Request, library: Library) -> Response:
    run = library.runs.get(request.args.get("run", ""))
    if not _is_ours(request) or (run and not run.dropped_in):
        return _refusal("Only an upload can be removed, from the dashboard's own page.", 403)
    if run:
        library.remove(run)
    return jsonify()


def _is_ours(request: Request) -> bool:
    """A form on another site cannot set this header."""
    return request.headers.get("X-Requested-With") == "gpuscope"


def _for_field(field: Field | None, files: Sequence[FileStorage], library: Library, folder: Path) -> Response:
    if field is None or field.kind not in ("file", "files"):
        return _refusal("No such field takes a file.")
    beside = _QUANTISATION if field.name == "config" else None
    if field.kind == "file" and sum(_name(file) != beside for file in files) != 1:
        return _refusal(f"Choose one config.json, with any {beside}." if beside else "Choose one file.")
    _, paths = _store(files, folder)
    return jsonify(value="/".join(library.add_file(path) for path in paths if path.name != beside))


def _store(files: Sequence[FileStorage], folder: Path, within: str = "") -> tuple[Path, list[Path]]:
    own, paths = Path(tempfile.mkdtemp(dir=folder)), list[Path]()
    seen = Counter[str]()
    for file in files:
        # Names tell ranks and stages, so a second file of one name goes in a second folder.
        seen[name := _name(file)] += 1
        paths.append(own / str(seen[name]) / within / name)
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        file.save(paths[-1])
    return own, paths


def _name(file: FileStorage) -> str:
    """Its last part, in whatever script. The end of a long one is kept, as that tells the format."""
    name = re.sub(r"[\x00-\x1f\x7f]", "", re.split(r"[/\\]", file.filename or "")[-1])
    name = name.encode(errors="replace")[-_LONGEST_NAME_BYTES:].decode(errors="ignore")
    return name.lstrip(". ").rstrip() or "trace"


def _refusal(words: str, status: int = 400) -> Response:
    return Response(words, status, mimetype="text/plain")
