"""The plot of `docs/benchmarks.md`, as SVG."""

import math
from collections.abc import Sequence

from benches.bench import Result, figure

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 215, 60, 62, 28
DECADES = 5
OURS, THEIRS, INK, RULE = "#0b63b6", "#c2570c", "#24292f", "#d8dee4"


def _x(rate: float) -> float:
    return round(LEFT + (WIDTH - LEFT - RIGHT) * math.log10(max(rate, 1)) / DECADES, 1)


def _text(x: float, y: float, text: str, anchor: str = "middle", colour: str = INK) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{text}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, colour: str, dashes: str = "none") -> str:
    ends = f'x1="{x1:g}" y1="{y1:g}" x2="{x2:g}" y2="{y2:g}"'
    return f'<line {ends} stroke="{colour}" stroke-dasharray="{dashes}"/>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:g}" cy="{y:g}" r="5" fill="{colour}"/>'


def throughput(pairs: Sequence[tuple[Result, Result]], ceiling: Result) -> str:
    """A row for each pair of Pennon's result and the reference's, on a logarithmic axis."""
    bottom = TOP + ROW * len(pairs)
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(12, 22, "Requests a second on a local directory (log scale)", "start"),
        _dot(WIDTH - 190, 18, THEIRS),
        _text(WIDTH - 180, 22, "reference", "start"),
        _dot(WIDTH - 90, 18, OURS),
        _text(WIDTH - 80, 22, "Pennon", "start"),
    ]
    for rate in (10**power for power in range(DECADES + 1)):
        shapes += [_line(_x(rate), TOP, _x(rate), bottom, RULE)]
        shapes += [_text(_x(rate), bottom + 18, f"{rate:,}")]
    limit = _x(ceiling.rate)
    shapes += [_line(limit, TOP - 6, limit, bottom, INK, "2 4")]
    shapes += [_text(limit, TOP - 12, f"empty route: {figure(ceiling.rate)}")]
    operations = [ours.operation for ours, _ in pairs]
    for row, (ours, theirs) in enumerate(
        sorted(pairs, key=lambda pair: operations.index(pair[0].operation))
    ):
        y, slow, fast = TOP + ROW * (row + 0.5), _x(theirs.rate), _x(ours.rate)
        shapes += [
            _text(LEFT - 24, y + 4, f"{ours.operation}, {ours.tables // 1000}k", "end"),
            _line(slow, y, fast, y, "#8c959f"),
            _text((slow + fast) / 2, y - 4, f"{figure(ours.rate / theirs.rate)}&#215;"),
            _dot(slow, y, THEIRS),
            _text(slow - 9, y + 4, figure(theirs.rate), "end", THEIRS),
            _dot(fast, y, OURS),
            _text(fast + 9, y + 4, figure(ours.rate), "start", OURS),
        ]
    size = f'width="{WIDTH}" height="{bottom + 30}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *shapes, "</svg>\n"])
