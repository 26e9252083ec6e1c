"""Prints the sweep's table, and draws docs/speed.svg from it."""

import html
import math
from pathlib import Path

from benchmarks import harness, peers
from benchmarks.sweep import alone

CHART = Path(__file__).parents[2] / "docs/speed.svg"
_LINE, _LEFT, _OCTAVE = 14, 400, 44  # Pixels: of a row, before a speed-up of 1, and for each doubling.


def on_ranks(framework: str) -> list[tuple[str, float, str, float | None, float]]:
    rivals = {"Roundel": peers.ROUNDEL, "Horovod": [peers.HOROVOD_GLOO[1], *peers.HOROVOD_MPI[2:]]}
    env = {"FRAMEWORK": framework, "TF_NUM_INTRAOP_THREADS": "1", **harness.TUNED_ALLOCATOR}
    ours, theirs = peers.race("sweep.calls", rivals, (1, 2), env).values()
    names = [name for name in ours if not name.startswith("floor")]
    return [(name, ours[name], "Horovod", theirs[name], ours[f"floor of {name}"]) for name in names]


def draw(gains: dict[str, float]) -> str:
    height, marks = _LINE * len(gains) + 50, []
    for gain in (0.25, 1, 2, 8, 32):
        x = _LEFT + _OCTAVE * math.log2(gain)
        marks.append(f'<path d="M{x} 36V{height}" stroke="#{"333" if gain == 2 else "ccc"}"/>')
        marks.append(f'<text x="{x}" y="32" text-anchor="middle">{gain:g}x</text>')
    for row, (name, gain) in enumerate(sorted(gains.items(), key=lambda each: -each[1])):
        y, length = 42 + _LINE * row, _OCTAVE * math.log2(min(max(gain, 0.2), 100))
        colour = "#2a7ab0" if gain >= 2 else "#d9a021" if gain >= 1 else "#c0392b"
        marks.append(
            f'<rect x="{_LEFT + min(length, 0):.0f}" y="{y}" width="{abs(length):.0f}" height="10" fill="{colour}"/>'
        )
        marks.append(f'<text x="4" y="{y + 9}">{html.escape(name)}</text>')
    title = '<text x="4" y="14" font-weight="bold">Speed-up over the peer. The goal is 2x.</text>'
    font = 'font-family="sans-serif" font-size="10"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="710" height="{height}" {font}>'
    return "\n".join([start, '<rect width="100%" height="100%" fill="white"/>', title, *marks, "</svg>\n"])


def main() -> None:
    results = [*on_ranks("torch"), *on_ranks("tensorflow"), *alone.measure()]
    rows: list[list[str | float]] = []
    for name, ours, peer, theirs, floor in results:
        rows.append([name, ours, floor, *([peer, theirs, harness.gain(ours, theirs)] if theirs else ["", "", ""])])
    harness.print_table("The sweep, milliseconds", ["Case", "Roundel", "Floor", "Peer", "Its time", "Speed-up"], rows)
    CHART.write_text(draw({name: theirs / ours for name, ours, _, theirs, _ in results if theirs}), encoding="utf-8")


if __name__ == "__main__":
    main()
