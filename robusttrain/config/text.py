"""Decode text files as editors really save them."""

import codecs
import os
import re
from pathlib import Path

from robusttrain.errors import DataError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path | str, max_bytes: int) -> str:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32, GBK or Windows-1252."""
    try:
        with open(path, "rb") as file:
            size = os.stat(path).st_size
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
        return ["gb18030"] if _is_gbk_by_chance(raw) else ["utf-8"]
    if _decodes(raw, "gb2312") or not _mostly_lone_high_bytes(raw[:65536]):
        return ["gb18030", "cp1252"]
    return ["cp1252", "gb18030"]


def _is_gbk_by_chance(raw: bytes) -> bool:
    """A few Chinese words in GBK can be valid UTF-8 too, as letters that nobody writes so."""
    if raw.isascii() or len(raw) > 2**20 or not _decodes(raw, "gb2312"):
        return False
    text = raw.decode()
    letters = set(re.findall(r"[^\0-\x7f]", text))
    if max(letters) > "\u07ff":
        return False
    if re.search("[\u0180-\u0217\u021c-\u02ff\u0370-\u0385\u0460-\u048f\u0500-\u052f]", text):
        return True
    in_a_word = re.search(r"[A-Za-z0-9][^\0-\x7f]|[^\0-\x7f][A-Za-z0-9]", text)
    return not in_a_word and min(letters) >= "\u00c0" and max(letters) < "\u0180"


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
