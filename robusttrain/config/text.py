"""Decode text files as editors really save them."""

import codecs
from pathlib import Path

from robusttrain.errors import DataError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, max_bytes: int) -> str:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32, GBK or Windows-1252."""
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            raw = b"" if size > max_bytes else file.read(size or max_bytes)
    except OSError as error:
        raise DataError(f"{path}: cannot be read ({error.strerror}).") from None
    if size > max_bytes:
        raise DataError(
            f"{path}: is {size / 2**20:,.1f} MiB, over the limit of {max_bytes / 2**20:,.0f} MiB "
            "for this kind of file. Check that it is the right file."
        )
    for encoding in _likely_encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
    raise DataError(f"{path}: is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")


def _likely_encodings(raw: bytes) -> list[str]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if raw.startswith(mark):
            return [encoding]
    head = raw[:4096]
    if b"\0" in head:
        return ["utf-16-le" if head[1::2].count(0) >= head[::2].count(0) else "utf-16-be"]
    # An accented Latin letter and the ASCII letter after it also make a valid GBK pair. Everyday
    # Chinese has both bytes high, so lone high bytes point to a Western code page.
    if _decodes(raw, "utf-8"):
        return ["utf-8"]
    if _decodes(raw, "gb2312") or not _mostly_lone_high_bytes(raw[:65536]):
        return ["gb18030", "cp1252"]
    return ["cp1252", "gb18030"]


def _decodes(raw: bytes, encoding: str) -> bool:
    try:
        raw.decode(encoding)
    except UnicodeDecodeError:
        return False
    return True


def _mostly_lone_high_bytes(raw: bytes) -> bool:
    runs = bytes(byte if byte > 127 else 32 for byte in raw).split(b" ")
    lengths = [len(run) for run in runs if run]
    return 2 * lengths.count(1) > sum(lengths)
