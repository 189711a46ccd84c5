"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from itertools import groupby

from robusttrain.report.html.markup import Markup, number, tag
from robusttrain.report.html.record import Series

_WIDTH, _HEIGHT = 360, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 342, 10, 166
_BUCKETS = 145
_MOST_DOTS = 40
_LOG_RATIO = 50


def line_chart(name: str, series: Series, last_step: float, incidents: Sequence[float]) -> Markup:
    """Where many steps share a few pixels, the line is their mean and the band their range."""
    values = [value for _, value in series]
    low, high = min(values), max(values)
    is_log = name.startswith("train/") and low > 0 and high > _LOG_RATIO * low
    scale = math.log10 if is_log else float
    low, high = scale(low), scale(high)
    margin = max((high - low) * 0.06, abs(high) * 1e-3, 1e-200) if high or low else 1
    low, high = low - margin, high + margin
    last_step = max(last_step, series[-1][0], 1)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (scale(value) - low) / (high - low), 1)

    parts = []
    for level in _log_ticks(low, high) if is_log else _ticks(low, high):
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(level), y2=y(level), class_="grid"))
        parts.append(tag("text", number(level), x=_LEFT - 6, y=y(level) + 4, text_anchor="end"))
    for step in _ticks(0, last_step):
        if step == round(step):
            parts.append(tag("text", number(step), x=x(step), y=_BOTTOM + 17, text_anchor="middle"))
    for mark in sorted({round(x(step)) for step in incidents if 0 <= step <= last_step}):
        parts.append(tag("line", x1=mark, x2=mark, y1=_TOP, y2=_BOTTOM, class_="incident"))

    middle, above, below = [], [], []
    for _, members in groupby(series, lambda point: point[0] * _BUCKETS // last_step):
        steps, bucket = zip(*members, strict=True)
        position = x(sum(steps) / len(steps))
        middle.append(f"{position},{y(sum(bucket) / len(bucket))}")
        above.append(f"{position},{y(max(bucket))}")
        below.append(f"{position},{y(min(bucket))}")
    if above != below:
        parts.append(tag("polygon", points=" ".join(above + below[::-1]), class_="band"))
    parts.append(tag("polyline", points=" ".join(middle), class_="line"))
    if len(series) <= _MOST_DOTS:
        for step, value in series:
            hint = tag("title", f"step {number(step)}: {number(value)}")
            parts.append(tag("circle", hint, cx=x(step), cy=y(value), r=3))

    last = f"{'log scale · ' if is_log else ''}last {number(series[-1][1])}"
    return tag(
        "figure",
        tag("figcaption", tag("b", name), tag("span", last)),
        tag("svg", parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=name),
        class_="chart score" if name.startswith("val/") else "chart",
    )


def _ticks(low: float, high: float) -> list[float]:
    """Three to six round numbers within the range."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 2.5, 5, 10, 20) if power * factor >= rough)
    return [index * gap for index in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    exponents = range(max(math.floor(low), -300), min(math.floor(high), 300) + 1)
    factors = (1, 3) if high - low < 3 else (1,)
    ticks = [factor * 10.0**exponent for exponent in exponents for factor in factors]
    ticks = [tick for tick in ticks if low <= math.log10(tick) <= high]
    return ticks[:: len(ticks) // 7 + 1]
