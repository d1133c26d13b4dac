"""Takes in the files that someone drops on the page."""

import shutil
import tempfile
from collections import Counter
from pathlib import Path

from flask import Request, Response, jsonify
from werkzeug.utils import secure_filename

from gpuscope.dashboards.library import Library, Run, name_of

_LONGEST_NAME = 120


def receive(request: Request, library: Library, folder: Path) -> Response:
    """Stores them under `folder` as one run, and answers with its name. Reading may part it."""
    # A form on another site cannot set this header.
    if request.headers.get("X-Requested-With") != "gpuscope":
        return Response("Files are taken from the dashboard's own page only.", 403, mimetype="text/plain")
    # The body is spooled once before it is stored.
    if request.content_length is None or 2 * request.content_length > shutil.disk_usage(folder).free:
        words = "There is no room for a copy. Name the path instead: gpuscope dashboard PATH"
        return Response(words, 413, mimetype="text/plain")
    if not (files := request.files.getlist("file")):
        return Response("No file came.", 400, mimetype="text/plain")
    own, paths = Path(tempfile.mkdtemp(dir=folder)), list[Path]()
    seen = Counter[str]()
    for file in files:
        name = secure_filename(file.filename or "")[-_LONGEST_NAME:].lstrip(".") or "trace"
        # Names tell ranks and stages, so a second file of one name goes in a second folder.
        seen[name] += 1
        paths.append(own / str(seen[name]) / name)
        paths[-1].parent.mkdir(exist_ok=True)
        file.save(paths[-1])
    return jsonify(run=library.add(Run(name_of(paths), paths, dropped_in=own)))
