"""What the page's template draws: axes, and series of points."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Okabe and Ito's colours, each with a shape of its own as an SVG path.
STYLES = [
    ("#0072b2", "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0"),
    ("#e69f00", "M-3.6-3.6h7.2v7.2h-7.2z"),
    ("#009e73", "M0-4.8l4.6 8.2h-9.2z"),
    ("#cc79a7", "M0-5l5 5-5 5-5-5z"),
    ("#56b4e9", "M0 4.8l4.6-8.2h-9.2z"),
    ("#d55e00", "M4.8 0l-8.2 4.6v-9.2z"),
    ("#000000", "M-4.8 0l8.2 4.6v-9.2z"),
    ("#999999", "M-2.5 0a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0-5 0"),
]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def spanning(cls, title: str, values: Iterable[float | None], steps: int = 5) -> "Axis":
        """With round ticks around the finite values."""
        finite = [value for value in values if value is not None and math.isfinite(value)] or [0]
        low = min(finite)
        high = max(max(finite), low + abs(low) / 1000)
        least_step = (high - low or 0.01) / steps
        power = 10.0 ** math.floor(math.log10(least_step))
        step = next(power * each for each in (1, 2, 5, 10, 20) if power * each >= least_step)
        first = math.floor(low / step)
        ticks = [step * each for each in range(first, max(math.ceil(high / step), first + 1) + 1)]
        return cls(title, ticks[0], ticks[-1], {tick: f"{tick:g}" for tick in ticks})

    @classmethod
    def naming(cls, title: str, names: dict[float, str], most: int = 10) -> "Axis":
        """With a tick at each named place that has room, counted from the last."""
        low = min(names)
        high = max(names)
        margin = (high - low or 1) / 25
        ticks = {high: names[high]}
        for place in sorted(names, reverse=True):
            if min(ticks) - place >= (high - low) / most:
                ticks[place] = names[place]
        return cls(title, low - margin, high + margin, ticks)

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1. One past an end lies at that end."""
        return round(min(max((value - self.low) / (self.high - self.low), 0), 1), 4)


class Point(NamedTuple):
    x: float
    y: float
    interval: Sequence[float] | None = None  # of y
    note: str = ""  # shown to one who points at it
    ringed: bool = False


@dataclass(frozen=True)
class Series:
    name: str  # in the legend, unless it is empty
    points: list[Point]
    line: bool = True
    marks: float = 0.0  # their size, where 1 is the legend's
    dashed: bool = False


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    series: list[Series]
    guides: list[tuple[Point, Point]] = field(default_factory=list)  # thin lines, by their ends
    name: str = ""
