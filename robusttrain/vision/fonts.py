"""Find an installed font for a text. Pillow's own has Latin letters only."""

import os
import sys
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from PIL import ImageFont
from platformdirs import site_data_dir, user_data_dir


def has_font(text: str) -> bool:
    return text.isascii() or bool(_file_for(_letters(text)))


def font_for(text: str, size: int) -> Any:
    """One that has all the letters of `text`, or else Pillow's own."""
    return _load("" if text.isascii() else _file_for(_letters(text)), size)


def _letters(text: str) -> frozenset[str]:
    """With a digit, since some fonts for one script have none, and captions do."""
    return frozenset(letter for letter in f"{text}0" if letter.isprintable() and letter != " ")


@lru_cache(maxsize=1024)
def _file_for(letters: frozenset[str]) -> str:
    """The best font that has the letters beyond ASCII. The best has all."""
    for wanted in (letters, {letter for letter in letters if not letter.isascii()}):
        for file in _installed():
            with suppress(OSError):
                font = _load(file, 16)
                missing = bytes(font.getmask("\U0010ffff"))
                if all(bytes(font.getmask(letter)) != missing for letter in wanted):
                    return file
    return ""


@cache
def _installed() -> list[str]:
    """Plain sans-serif faces come first."""
    homes = [user_data_dir(), *site_data_dir(multipath=True).split(os.pathsep), sys.prefix]
    folders = [*(f"{home}/fonts" for home in homes), "~/.fonts", "~/Library/Fonts"]
    folders += ["/Library/Fonts", "/System/Library/Fonts", os.path.expandvars("$WINDIR/Fonts")]
    files = [
        str(file) for at in folders for file in Path(at).expanduser().rglob("*.[tToO][tT][fFcC]")
    ]
    files = [file for file in files if "lastresort" not in file.lower()]  # it draws placeholders
    styles = ("bold", "italic", "oblique", "mono", "light", "thin", "serif", "math")
    return sorted(files, key=lambda file: (sum(x in Path(file).name.lower() for x in styles), file))


@lru_cache(maxsize=64)
def _load(file: str, size: int) -> Any:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
