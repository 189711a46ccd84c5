"""Read a text file in any of the encodings that users' editors save."""

import codecs
import logging
import os
from pathlib import Path

from robusttrain.errors import DataError
from robusttrain.wording import printable

# After a byte order mark, the first of these that decodes the whole file is used. GB2312, the
# everyday part of GBK, comes before Windows-1252. All of GBK (gb18030) comes after it, because an
# accented letter and the letter after it are often valid GBK. Latin-1 takes whatever is left.
_ENCODINGS = ["utf-8", "gb2312", "cp1252", "gb18030", "latin-1"]
_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE)
_announced: list[Path | str] = []  # one notice is enough for a folder of label files


def read_text(path: Path | str, max_bytes: int) -> str:
    """The file's text with `\\n` line ends, from UTF-8, UTF-16, UTF-32, GBK or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # slow to import, and `status` does not need it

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
    if raw in _EMPTY:  # the library would log a warning
        return ""
    decoded = UnicodeDammit(raw, user_encodings=_ENCODINGS)
    text = decoded.unicode_markup or ""
    is_damaged = decoded.detector.sniffed_encoding not in (None, decoded.original_encoding)
    if is_damaged or decoded.original_encoding == "latin-1" or "\0" in text:
        raise DataError(
            f"{path}: is not text in UTF-8, GBK, or UTF-16 with a BOM. Save it as UTF-8."
        )
    if decoded.original_encoding == "cp1252" and not _announced:
        _announced.append(path)
        logging.getLogger("robusttrain").warning(
            f"{printable(str(path))} is not UTF-8, and was read as Windows-1252; other files may "
            "be too. If accented or Chinese names look wrong, save them as UTF-8."
        )
    if decoded.original_encoding == "gb2312":  # Python's table differs from GBK in two marks
        text = text.replace("\u30fb", "\u00b7").replace("\u2015", "\u2014")
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
