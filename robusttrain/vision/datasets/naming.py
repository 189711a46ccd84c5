"""What the names of files and folders say: which file is meant, its role and its split."""

import fnmatch
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from robusttrain.vision.datasets.images import is_image_name

_MASK = (
    "masks?|labels?|labell?ed|labelids|labelme|lbls?|annotations?|ann|annot?|gts?|ground ?truths?"
    "|segs?|segm|segmentations?|semantic|targets?|trimaps?"
)
_IMAGE = (
    "images?|imgs?|jpe?g|photos?|pictures?|pics?|inputs?|raw|rgb|originals?|orig|sat|frames?|source"
)
_CHINESE_MASK = "标签|標籤|标注|標註|掩码|掩膜|掩模|蒙版|分割"
_CHINESE_IMAGE = "图片|圖片|图像|圖像|原图|原圖|影像|照片"
_FILLER = "dir|png|tiff?|bmp|jsons?|class|aug|data|files"


def _whole_words(latin: str, chinese: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{latin})(?![a-z])|{chinese}")


_MASK_WORD = _whole_words(_MASK, _CHINESE_MASK)
_ROLE_WORD = _whole_words(f"{_MASK}|{_IMAGE}", f"{_CHINESE_MASK}|{_CHINESE_IMAGE}")
_FOLDER_WORD = _whole_words(f"{_MASK}|{_IMAGE}|{_FILLER}", f"{_CHINESE_MASK}|{_CHINESE_IMAGE}")
_SPLIT_WORDS = {
    "train": _whole_words("train|training|trainval", "训练|訓練"),
    "val": _whole_words("val|valid|validation|eval|minival|trainval", "验证|驗證"),
    "test": _whole_words("test|testing", "测试|測試"),
}
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_GLUED_SPLIT = re.compile(f"^(train|val|test)(?=(?:{_MASK}|{_IMAGE})$)")
_SEPARATORS = re.compile(r"[\s_.\-]+")
_SPACE_BESIDE_A_NON_DIGIT = re.compile(r"(?<!\d) | (?!\d)")


def folded(path: str) -> str:
    """A path as Windows and macOS compare it, without leading dots and drive letters."""
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return "/".join([part for part in parts if part not in ("", ".", "..") and part[-1] != ":"])


def folder_of(name: str) -> str:
    return name.rpartition("/")[0]


def file_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def bare_name(name: str) -> str:
    return posixpath.splitext(file_name(name))[0]


def stem_of(name: str) -> str:
    """The file's name without its extension, or both of them in `cat.jpg.png`."""
    stem = name.rpartition("/")[2].rpartition(".")[0]
    stem = stem.rpartition(".")[0] if is_image_name(stem) else stem
    return unicodedata.normalize("NFC", stem)


def image_key(reference: str) -> str:
    """The normalised path without an image extension. A bare "scan.2" keeps its ".2"."""
    return folded(reference.rpartition(".")[0] if is_image_name(reference) else reference)


def endings(path: str) -> Iterator[str]:
    """a/b/c, then b/c, then c."""
    while path:
        yield path
        path = path.partition("/")[2]


def folders_above(path: str) -> Iterator[str]:
    yield path
    while path:
        yield (path := folder_of(path))


def for_any_split(name: str, other: str) -> str:
    """`v2_{split}` for the folder `v2_train`, if `other` is of that split too."""
    is_shared = split_of(name) == split_of(folder_of(other))
    return re.sub("(?i)train|val|test", "{split}", name) if split_of(name) and is_shared else name


def select(root: Path, names: list[str], pattern: str) -> list[str]:
    """The names that an option chooses: by a folder at any depth, a file or a pattern."""
    text = pattern.replace("\\", "/").removeprefix(f"{root.resolve().as_posix()}/")
    text = text.removeprefix("./").strip("/").casefold()
    forms = (text, f"*/{text}", f"{text}/*", f"*/{text}/*")
    regex = "|".join(map(fnmatch.translate, forms))
    matches = re.compile(regex.replace(re.escape("{split}"), "(?:train|val|test)")).match
    return [name for name in names if matches(name.casefold())]


def words_of(text: str) -> str:
    return _SEPARATORS.sub(" ", _CAMEL_CASE.sub(" ", text).casefold()).strip()


def without_roles(words: str) -> str:
    """`cat 01 mask` and `img cat01` both give `cat01`; `1 23` and `12 3` stay apart."""
    return _SPACE_BESIDE_A_NON_DIGIT.sub("", " ".join(_ROLE_WORD.sub(" ", words).split()))


@lru_cache(maxsize=4096)
def count_mask_words(path: str) -> int:
    return len(_MASK_WORD.findall(" / ".join(folder_words(path))))


@lru_cache(maxsize=4096)
def folder_words(folder: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", folder).split("/")
    return tuple(_GLUED_SPLIT.sub(r"\1 ", words_of(part)) for part in parts if part)


@lru_cache(maxsize=4096)
def neutral_parts(folder: str) -> tuple[str, ...]:
    """Each level of the folder without its role: `Tile 1/masks` gives ("tile 1", "")."""
    return tuple(" ".join(_FOLDER_WORD.sub(" ", part).split()) for part in folder_words(folder))


@lru_cache(maxsize=4096)
def split_of(path: str) -> str:
    """The innermost split that a path names: "train" for images/train2017. Else ""."""
    for part in reversed(folder_words(path)):
        named = "".join(name for name, word in _SPLIT_WORDS.items() if word.search(part))
        if named in (*_SPLIT_WORDS, "trainval"):
            return named
    return ""


@lru_cache(maxsize=4096)
def old_split_of(path: str, for_masks: bool) -> str:
    """Under the first rules, masks had no minival or trainval, and boxes only whole words."""
    if for_masks:
        parts = [part.replace("minival", "") for part in folder_words(path)]
        return split_of("/".join(part for part in parts if split_of(part) != "trainval"))
    known = r"[a-z]+(?<!images)(?<!labels)|(训练|验证|测试)集?"
    words = re.findall(r"[^\W\d_]+|/", path.lower())
    return split_of(" ".join(word for word in words if word == "/" or re.fullmatch(known, word)))
