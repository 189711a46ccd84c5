"""Read a file's role (image or mask) and its split from folder and file names."""

import re
import unicodedata
from functools import lru_cache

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
_SPLITS = {
    "train": "train|training",
    "val": "val|valid|validation|eval",
    "test": "test|testing",
}
_CHINESE_SPLITS = {"train": "训练|訓練", "val": "验证|驗證", "test": "测试|測試"}


def _whole_words(latin: str, chinese: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])(?:{latin})(?![a-z])|{chinese}")


_MASK_WORD = _whole_words(_MASK, _CHINESE_MASK)
_ROLE_WORD = _whole_words(f"{_MASK}|{_IMAGE}", f"{_CHINESE_MASK}|{_CHINESE_IMAGE}")
_FOLDER_WORD = _whole_words(f"{_MASK}|{_IMAGE}|{_FILLER}", f"{_CHINESE_MASK}|{_CHINESE_IMAGE}")
_SPLIT_WORDS = {name: _whole_words(_SPLITS[name], _CHINESE_SPLITS[name]) for name in _SPLITS}
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_GLUED_SPLIT = re.compile(f"^(train|val|test)(?=(?:{_MASK}|{_IMAGE})$)")
_SEPARATORS = re.compile(r"[\s_.\-]+")
_SPACE_BESIDE_A_NON_DIGIT = re.compile(r"(?<!\d) | (?!\d)")


def stem_of(name: str) -> str:
    """The file's name without its extension, or both of them in `cat.jpg.png`."""
    stem = name.rpartition("/")[2].rpartition(".")[0]
    stem = stem.rpartition(".")[0] if is_image_name(stem) else stem
    return unicodedata.normalize("NFC", stem)


def words_of(text: str) -> str:
    return _SEPARATORS.sub(" ", _CAMEL_CASE.sub(" ", text).casefold()).strip()


def without_roles(words: str) -> str:
    """`cat 01 mask` and `img cat01` both give `cat01`; `1 23` and `12 3` stay apart."""
    return _SPACE_BESIDE_A_NON_DIGIT.sub("", " ".join(_ROLE_WORD.sub(" ", words).split()))


def count_mask_words(words: str) -> int:
    return len(_MASK_WORD.findall(words))


@lru_cache(maxsize=4096)
def folder_words(folder: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", folder).split("/")
    return tuple(_GLUED_SPLIT.sub(r"\1 ", words_of(part)) for part in parts if part)


@lru_cache(maxsize=4096)
def neutral_parts(folder: str) -> tuple[str, ...]:
    """Each level of the folder without its role: `Tile 1/masks` gives ("tile 1", "")."""
    return tuple(" ".join(_FOLDER_WORD.sub(" ", part).split()) for part in folder_words(folder))


@lru_cache(maxsize=4096)
def split_of(folder: str) -> str:
    """The split of the innermost folder whose name has exactly one split in it, or ""."""
    for part in reversed(folder_words(folder)):
        named = [name for name, word in _SPLIT_WORDS.items() if word.search(part)]
        if len(named) == 1:
            return named[0]
    return ""
