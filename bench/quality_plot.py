"""Perplexity against size, as SVG: a panel for each model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 400, 340, 56, 384, 56, 292
SMALLEST, LARGEST = 0.55, 1.04
PUBLISHED, HEALED = "fill='white' stroke='#d55e00' stroke-width='2'", "fill='#0072b2'"


@dataclass(frozen=True)
class Point:
    name: str
    size: float
    published: float
    healed: float


def text(x: float, y: float, words: object, style: str = "text-anchor='middle'") -> str:
    return f"<text x='{x:.0f}' y='{y:.0f}' {style}>{words}</text>"


def dot(x: float, y: float, style: str) -> str:
    return f"<circle cx='{x:.1f}' cy='{y:.1f}' r='4.5' {style}/>"


def log_scale(low: float, high: float) -> Callable[[float], float]:
    return lambda value: BOTTOM - (BOTTOM - TOP) * math.log(value / low) / math.log(high / low)


def axes(title: str, across: str, up: str, low: float, high: float) -> Iterator[str]:
    """All but the ticks along the bottom."""
    y_of = log_scale(low, high)
    yield text(LEFT, TOP - 10, title, "font-weight='bold' font-size='14'")
    for tick in (digit * 10**power for power in range(-4, 5) for digit in (1, 2, 3, 5, 7)):
        if low < tick < high:
            yield f"<path d='M{LEFT} {y_of(tick):.1f}H{RIGHT}' stroke='#e4e4e4'/>"
            yield text(LEFT - 6, y_of(tick) + 4, f"{tick:g}", "text-anchor='end'")
    yield f"<path d='M{LEFT} {TOP}V{BOTTOM}H{RIGHT}' fill='none' stroke='#222'/>"
    yield text((LEFT + RIGHT) / 2, HEIGHT - 10, across)
    yield text(-(TOP + BOTTOM) / 2, 18, up, "transform='rotate(-90)' text-anchor='middle'")


def panel(title: str, points: list[Point]) -> Iterator[str]:
    low = min(p.healed for p in points) / 1.15
    high = max(max(p.published, p.healed) for p in points) * 1.2

    def x_of(size: float) -> float:
        return LEFT + (RIGHT - LEFT) * (size - SMALLEST) / (LARGEST - SMALLEST)

    y_of = log_scale(low, high)
    yield from axes(title, "Parameters that are not zero", "WikiText-2 perplexity", low, high)
    for percent in range(60, 101, 10):
        yield text(x_of(percent / 100), BOTTOM + 17, f"{percent}%")

    # Cuts of about one size are set a little apart, with their names on either side.
    points = sorted(points, key=lambda p: (round(p.size, 3), p.name))
    for index, p in enumerate(points):
        crowded = any(other.size - p.size < 0.05 for other in points[index + 1 :])
        side = 0 if p.size == 1 else -1 if crowded else 1
        x, before, after = x_of(p.size) + 5 * side, y_of(p.published), y_of(p.healed)
        if side:
            yield f"<path d='M{x:.1f} {before:.1f}V{after:.1f}' stroke='#999'/>"
            yield dot(x, before, PUBLISHED)
        yield dot(x, after, HEALED if side else "")
        anchor = f"text-anchor='{'start' if side > 0 else 'end'}' font-size='11'"
        height = (before + after) / 2 if side > 0 else before
        yield text(x + (9 if side > 0 else -9), height + 4, p.name, anchor)


def figure(rival: str, panels: list[Iterator[str]], own: str = "Tonsor's default") -> str:
    width = WIDTH * len(panels)
    parts = [
        f"<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{HEIGHT}' "
        "font-family='Helvetica, Arial, sans-serif' font-size='12' fill='#222'>",
        "<rect width='100%' height='100%' fill='white'/>",
        dot(LEFT + 5, 14, PUBLISHED) + text(LEFT + 15, 18, rival, ""),
        dot(LEFT + 145, 14, HEALED) + text(LEFT + 155, 18, own, ""),
    ]
    for index, drawn in enumerate(panels):
        parts += [f"<g transform='translate({index * WIDTH})'>", *drawn, "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def draw(panels: dict[str, list[Point]]) -> str:
    return figure("published method", [panel(title, points) for title, points in panels.items()])
