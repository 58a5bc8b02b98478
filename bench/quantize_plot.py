"""KL divergence against size, as SVG: a panel for each model."""

from collections.abc import Iterator
from dataclasses import dataclass

from quality_plot import (
    BOTTOM,
    HEALED,
    LEFT,
    PUBLISHED,
    RIGHT,
    axes,
    dot,
    figure,
    log_scale,
    text,
)


@dataclass(frozen=True)
class Point:
    name: str
    megabytes: float
    peer: float
    own: float


def panel(title: str, points: list[Point], across: str) -> Iterator[str]:
    sizes = [p.megabytes for p in points]
    smallest, largest = min(sizes) * 0.96, max(sizes) * 1.06
    divergences = [each for p in points for each in (p.peer, p.own)]
    low, high = min(divergences) / 1.3, max(divergences) * 1.3
    y_of = log_scale(low, high)

    def x_of(size: float) -> float:
        return LEFT + (RIGHT - LEFT) * (size - smallest) / (largest - smallest)

    yield from axes(title, across, "KL divergence on WikiText-2", low, high)
    step = max(1, round((largest - smallest) / 5))
    for tick in range(step * (int(smallest) // step + 1), int(largest) + 1, step):
        yield text(x_of(tick), BOTTOM + 17, tick)
    for p in points:
        x, before, after = x_of(p.megabytes), y_of(p.peer), y_of(p.own)
        yield f"<path d='M{x:.1f} {before:.1f}V{after:.1f}' stroke='#999'/>"
        yield dot(x, before, PUBLISHED) + dot(x, after, HEALED)
        yield text(x, before - 9, p.name, "text-anchor='middle' font-size='11'")


def draw(
    panels: dict[str, list[Point]],
    rival: str = "the peer",
    own: str = "Tonsor's default",
    across: str = "Weights, MB",
) -> str:
    return figure(rival, [panel(title, points, across) for title, points in panels.items()], own)
