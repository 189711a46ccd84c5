"""The result of `inspect_data`, as text for people."""

import textwrap
import unicodedata
from typing import Any

_FILES_SHOWN = 5
_CLASSES_SHOWN = 100


def as_text(result: dict[str, Any]) -> str:
    lines = ["How the data was read", *(_wrapped(note, "  ", "    ") for note in result["notes"])]
    for name, split in result["splits"].items():
        size = "a stream" if split["samples"] is None else f"{split['samples']:,} samples"
        lines.append(f"  {name}: {size}, of which {split['loaded']:,} were loaded as a trial")
        lines += [f"    {key}: {part}" for key, part in split["sample"].items()]
    lines += _class_table(result["splits"])
    lines += ["", "Findings"] if result["findings"] else []
    for finding in result["findings"]:
        count = f" ({finding['count']:,})" if finding["count"] > 1 or finding["files"] else ""
        title = f"{finding['level']}: {finding['kind'].replace('_', ' ')}{count}"
        lines += [f"  {title}", _wrapped(finding["message"], "    ", "    ")]
        lines += [f"      {file}" for file in finding["files"][:_FILES_SHOWN]]
        if (more := len(finding["files"]) - _FILES_SHOWN) > 0:
            lines.append(f"      and {more:,} more (--json lists them all)")
    lines.append("")
    if result["contact_sheet"]:
        lines.append(f"See that the labels line up: {result['contact_sheet']}")
    warnings = sum(finding["level"] == "warning" for finding in result["findings"])
    ready = f"Ready to train, with {warnings} warning(s)." if warnings else "Ready to train."
    lines.append(ready if result["ready"] else "Not ready to train: see the first warning.")
    return "\n".join(lines)


def _wrapped(text: str, first: str, later: str) -> str:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return "\n".join(
        textwrap.fill(line, 100, initial_indent=first, subsequent_indent=later, **options)
        for line in text.splitlines()
    )


def _class_table(splits: dict[str, Any]) -> list[str]:
    names = list(dict.fromkeys(n for split in splits.values() for n in split["class_counts"]))
    if not names:
        return []
    partial = not all(split["counted_in_full"] for split in splits.values())
    title = f"Classes, in {splits['train']['unit']}" + (" (of the samples loaded)" * partial)
    totals = {key: sum(split["class_counts"].values()) or 1 for key, split in splits.items()}
    width = max(map(_display_width, names[:_CLASSES_SHOWN]))
    lines = ["", title, " " * (width + 2) + "".join(f"{key:>16}{'':8}" for key in splits).rstrip()]
    for name in names[:_CLASSES_SHOWN]:
        counts = {key: split["class_counts"].get(name, 0) for key, split in splits.items()}
        cells = "".join(f"{count:>16,}{count / totals[key]:>8.1%}" for key, count in counts.items())
        lines.append(f"  {name}{' ' * (width - _display_width(name))}{cells}")
    if len(names) > _CLASSES_SHOWN:
        lines.append(f"  and {len(names) - _CLASSES_SHOWN:,} more (--json lists them all)")
    return lines


def _display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)
