"""Counts, lists and causes, as messages write them."""

import re
from collections.abc import Sequence

# Control characters except tab and newline, and those that reverse the direction of text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters written out, as `\\x1b`, so that a terminal does not obey them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    """`1 rank`, `1,200 steps`."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def listed(
    items: Sequence[object], limit: int, total: int | None = None, separator: str = ", "
) -> str:
    """`a, b and 3 more`. Give `total` if `items` holds only the first few."""
    hidden = (len(items) if total is None else total) - limit
    more = f"{separator.removeprefix(',')}and {hidden} more" if hidden > 0 else ""
    return separator.join(map(str, items[:limit])) + more


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a sentence."""
    return (str(error).strip() or repr(error)).splitlines()[0][:300].rstrip(".")


def says(name: str, words: str) -> bool:
    """Whether a name such as `head.cls_score` has a word that the pattern `words` matches."""
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()))
