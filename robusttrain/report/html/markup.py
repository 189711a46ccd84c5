"""Build HTML so that all text is escaped unless this module made it."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

from robusttrain.wording import printable

_VOID = {"img", "meta", "link"}


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """An element. Children may be nested lists; `class_` is class, `text_anchor` text-anchor."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in _VOID:
        return Markup(f"<{name}{written}>")
    return Markup(f"<{name}{written}>{_render(children)}</{name}>")


def _render(child: Any) -> str:
    if isinstance(child, Markup):
        return child
    if isinstance(child, list | tuple):
        return "".join(map(_render, child))
    return "" if child is None else html.escape(printable(str(child)))


def table(head: Sequence[Any], rows: Iterable[Sequence[Any]], kind: str | None = None) -> Markup:
    header = tag("thead", tag("tr", [tag("th", cell) for cell in head]))
    body = tag("tbody", [tag("tr", [tag("td", cell) for cell in row]) for row in rows])
    return tag("div", tag("table", header, body, class_=kind), class_="scroll")


def bar(fraction: float) -> Markup:
    return tag("span", tag("i", style=f"width:{min(max(fraction, 0), 1):.1%}"), class_="bar")


def is_number(value: Any) -> bool:
    """True for what can be plotted: finite, and far enough from overflow to take differences."""
    return type(value) in (int, float) and abs(value) < 1e300


def number(value: Any) -> str:
    if not is_number(value):
        return "–"
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    return f"{minutes // 60} h {minutes % 60} min"
