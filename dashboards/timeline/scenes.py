"""Tracks as the JSON that assets/scene.js draws. Times are nanoseconds from the scene's zero."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuscope.dashboards.blocks import Element, el
from gpuscope.dashboards.palette import colour
from gpuscope.dashboards.parts import card, legend
from gpuscope.dashboards.timeline.lanes import SHADES, Track
from gpuscope.dashboards.timeline.visible import Columns, Highlight, Trail, Viewport, visible
from gpuscope.render.terminal import shorten

Scene = dict[str, Any]

# Slices sent as they are, over all tracks. A fixed scene gets more, since zooming fetches nothing.
LIVE_SLICES, FIXED_SLICES, FIXED_COLUMNS = 12_000, 30_000, 2_400
_FEWEST_ON_A_TRACK, _LONGEST_LABEL = 40, 140
# Of a Python frame, whose file and function say more.
_FOLDERS = re.compile(r"^\S*/(?=[^/\s]+\.py\()")


def scene(
    tracks: Sequence[Track],
    viewport: Viewport,
    origin: int,
    most: int = FIXED_SLICES,
    highlight: Highlight | None = None,
) -> Scene:
    labels: dict[str, int] = {}
    names: dict[int, int] = {}  # for a label on the host, its index among the trace's strings
    rows = []
    for track in tracks:
        seen = visible(track, viewport, max(most // len(tracks), _FEWEST_ON_A_TRACK), highlight)
        slices = seen.slices
        used, place = np.unique(slices.label, return_inverse=True)
        known = [labels.setdefault(track.labels[label], len(labels)) for label in used.tolist()]
        if track.kind == "host":
            names |= zip(known, used.tolist(), strict=True)
        rows.append(
            {
                "kind": track.kind,
                "title": track.title,
                "rank": track.rank,
                "thread": None if track.thread is None else str(track.thread),
                "minor": track.minor,
                "start": (slices.start - origin).tolist(),
                "length": (slices.end - slices.start).tolist(),
                "shade": slices.shade.tolist(),
                "label": np.array(known, int)[place].tolist(),
                "op": slices.op.tolist(),
                "lit": seen.lit.astype(int).tolist() if highlight else None,
                "merged": _packed(seen.merged) if seen.merged else None,
            }
        )
    stretch = [viewport.start - origin, viewport.end - origin]
    return {
        "range": stretch,
        "bounds": stretch,
        "shades": [[shade, colour(shade)] for shade in SHADES],
        "labels": [short_label(label) for label in labels],
        "names": names,
        "tracks": rows,
    }


def short_label(name: str) -> str:
    return shorten(_FOLDERS.sub("", name), _LONGEST_LABEL)


def trail_data(trail: Trail, origin: int) -> dict[str, Any]:
    start, end = (times - origin for times in (trail.start, trail.end))
    return {"start": start.tolist(), "end": end.tolist(), "track": trail.track.tolist(), "exact": trail.exact}


def canvas(data: Scene, description: str) -> Element:
    text = json.dumps(data, separators=(",", ":"))
    return el(".scene", data_scene=text, tabIndex="0", role="img", aria_label=description)


def aligned(tracks: Sequence[Track], description: str) -> Element:
    """Excerpts that all begin at zero."""
    end = max(int(track.slices.end.max(initial=1)) for track in tracks)
    return canvas(scene(tracks, Viewport(0, end, FIXED_COLUMNS), 0) | {"roomy": True}, description)


def paths_card(title: str, tracks: Sequence[Track]) -> Element:
    """For the tracks of `Lanes.excerpts`."""
    note = "Each path by cause, and below it any ops that run on it. Ctrl + scroll zooms."
    tracks = [track for track in tracks if track.kind == "path" or len(track.slices)]
    legends = [
        shades_in(mine) for kind in ("path", "device") if (mine := [t for t in tracks if t.kind == kind])
    ]
    return card(title, aligned(tracks, title), legends, note=note)


def shades_in(tracks: Sequence[Track]) -> Element:
    shades = np.concatenate([track.slices.shade for track in tracks])
    return legend(SHADES[shade] for shade in dict.fromkeys(shades.tolist()))


def _packed(columns: Columns) -> str:
    """Two bytes a column: the shade, with 128 added if it is dimmed, and the cover out of 255."""
    pairs = np.stack((columns.shade + 128 * ~columns.lit, np.ceil(columns.cover * 255)), axis=1)
    return base64.b64encode(pairs.astype(np.uint8).tobytes()).decode()
