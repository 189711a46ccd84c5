"""Counts, lists and causes, as messages write them."""

from collections.abc import Sequence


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
