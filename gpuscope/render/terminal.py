"""Building blocks for terminal reports. Text from a trace is shown, and never interpreted."""

import io
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

Lines = Iterable[RenderableType]
_PIPE_WIDTH, _WIDEST = 80, 110
_INDENT, _LEAST_WRAPPED = 2, 10


def text(words: object, style: str = "") -> Text:
    return Text(printable(str(words)), style)


def printable(words: str) -> str:
    """Escapes control characters, which could move the cursor or forge a line."""
    return words if words.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in words)


def shorten(name: str, width: int) -> str:
    """Keeps both ends: a frame's end names its function, and a kernel's its variant."""
    return name if len(name) <= width else f"{name[: width // 3]}..{name[width // 3 + 2 - width :]}"


def heading(words: str) -> Text:
    return Text("\n").append(text(words, "bold"))


def paragraph(words: str, label: str = "", indent: int = 2, style: str = "") -> RenderableType:
    """Wrapped text that hangs behind its label."""
    grid = Table.grid()
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(text(" " * indent + label, style), text(words, style))
    return grid


def table(align: str, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> RenderableType:
    """`align` has a letter for each column: r for figures, l for short words, w for text that may wrap."""
    cells = [[cell if isinstance(cell, Text) else text(cell) for cell in row] for row in rows]
    return _Table(align, cells, [text(title) for title in header])


@dataclass(frozen=True)
class _Table:
    """No figure is ever cut: the columns move closer, and then each row becomes a sentence."""

    align: str
    rows: list[list[Text]]
    header: list[Text]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = zip_longest(self.header, *self.rows, fillvalue=Text())
        widths = (max(cell.cell_len for cell in column) for column in columns)
        least = sum(
            min(width, _LEAST_WRAPPED) if letter == "w" else width
            for letter, width in zip(self.align, widths, strict=False)
        )
        gaps = [gap for gap in (2, 1) if _INDENT + least + gap * (len(self.align) - 1) <= options.max_width]
        yield from [self._grid(gaps[0])] if gaps else map(self._sentence, self.rows)

    def _grid(self, gap: int) -> RenderableType:
        shown, padding = bool(self.header), (0, 1, 0, gap - 1)
        grid = Table(box=None, show_header=shown, header_style="dim", pad_edge=False, padding=padding)
        for letter, title in zip_longest(self.align, self.header, fillvalue=""):
            grid.add_column(
                title, justify="right" if letter == "r" else "left", no_wrap=letter != "w", overflow="fold"
            )
        for row in self.rows:
            grid.add_row(*row)
        return Padding(grid, (0, 0, 0, _INDENT), expand=False)

    def _sentence(self, row: list[Text]) -> RenderableType:
        cells = zip_longest(self.header, row, fillvalue=Text())
        return paragraph(", ".join(f"{title} {cell}".strip() for title, cell in cells if cell.plain), "- ")


def as_text(lines: Lines, width: int = _PIPE_WIDTH) -> str:
    console = Console(file=(buffer := io.StringIO()), width=width, color_system=None, force_jupyter=False)
    for line in lines:
        console.print(line, overflow="fold")
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(lines: Lines) -> None:
    if not sys.stdout.isatty():
        print(as_text(lines), flush=True)
        return
    console = Console(width=min(shutil.get_terminal_size().columns, _WIDEST))
    for line in lines:
        console.print(line, overflow="fold")
