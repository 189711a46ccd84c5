"""A YOLO dataset's class names and splits, from data.yaml or Darknet's files."""

import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.folder import DataFolder
from robusttrain.vision.datasets.formats import parsing
from robusttrain.vision.datasets.masks.label_maps import find_file
from robusttrain.vision.datasets.naming import split_of
from robusttrain.wording import listed

GIVEN = "options.classes"
_MAX_BYTES = 2**24
_NAME_LISTS = ("classes.txt", "class.txt", "labels.txt", "names.txt", "_darknet.labels")


@dataclass
class Manifest:
    source: str = ""
    names: dict[int, str] = field(default_factory=dict)
    entries: dict[str, list[str]] = field(default_factory=dict)
    """For each split: folders, list files or images."""
    has_keypoints: bool = False
    named_by: str = ""


def read_manifest(folder: DataFolder, chosen: Path | None, given: list[str]) -> Manifest:
    """`given` names the class numbers if the data does not, or chooses among its lists."""
    found = [_from_yaml(chosen, chosen.name)] if chosen else []
    for name in [] if chosen else folder.with_suffix(".yaml", ".yml"):
        path = folder.root / name
        text = (parsing.read_label_text if "data" in name else read_text)(path, _MAX_BYTES)
        if "names" in text and "names" in _load_yaml(path):
            found.append(_from_yaml(path, name))
    manifest, *others = [m for m in found if m.source == "data.yaml"] or found or [Manifest()]
    for other in (m for m in others if (m.names, m.entries) != (manifest.names, manifest.entries)):
        raise DataError(
            f"{folder.root}: {manifest.source} and {other.source} describe the data differently. "
            f"Choose with options.data={folder.root / manifest.source}, or with the other file."
        )
    for name in [] if manifest.entries or chosen else folder.with_suffix(".data")[:1]:
        pairs = [line.partition("=") for line in parsing.read_lines(folder.root / name)]
        manifest.source = name
        manifest.entries = _entries({key.strip(): value.strip() for key, _, value in pairs})
    if isinstance(file := folder.settings.label_map, str):
        manifest.names, manifest.named_by = _names_in(find_file(file, folder.root)), file
    elif not manifest.names:
        manifest.named_by, manifest.names = _choose_list(folder, dict(enumerate(given)))
    return manifest


def _choose_list(folder: DataFolder, given: dict[int, str]) -> tuple[str, dict[int, str]]:
    read = {name: _names_in(folder.root / name) for name in filter(is_name_list, folder.names)}
    lists = [(name, names) for name, names in read.items() if names] or [(GIVEN, given)]
    for other, names in (one for one in lists if one[1] != lists[0][1]):
        if given in read.values() and given:
            return GIVEN, given
        raise DataError(
            f"{folder.root}: {lists[0][0]} ({listed([*lists[0][1].values()], 3)}) and {other} "
            f"({listed([*names.values()], 3)}) name the class numbers differently. Choose with "
            f"options.label_map='{lists[0][0]}' or options.label_map='{other}'."
        )
    return lists[0]


def _names_in(path: Path) -> dict[int, str]:
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_yaml(path, "").names
    return dict(enumerate(map(parsing.class_name, parsing.read_lines(path))))


def root_named_in(manifest: Path) -> Path:
    """The data folder: the one in the file's `path`, or else the file's own."""
    content = _load_yaml(manifest)
    base, train = content.get("path"), content.get("train")
    if isinstance(base, str) and isinstance(train, str):
        root = (manifest.parent / Path(base).expanduser()).resolve()
        # A copied dataset may still point to the original, so prefer images beside the file.
        if not (manifest.parent / train).exists() and (root / train).exists():
            return root
    return manifest.parent


def is_name_list(name: str) -> bool:
    return name.lower().endswith(".names") or posixpath.basename(name).lower() in _NAME_LISTS


def _load_yaml(path: Path) -> dict[str, Any]:
    """Every scalar stays text: a class may be called "no" or "010"."""
    text = parsing.read_label_text(path, _MAX_BYTES).replace("\t", "  ").replace("\u00a0", " ")
    try:
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise DataError(
            f"{path}{f':{mark.line + 1}' if mark else ''}: is not valid YAML "
            f"({getattr(error, 'problem', None) or 'it cannot be parsed'}). Correct it."
        ) from None
    return content if isinstance(content, dict) else {}


def _from_yaml(path: Path, source: str) -> Manifest:
    content = _load_yaml(path)
    given = content.get("names") or []
    pairs = list(given.items()) if isinstance(given, dict) else list(enumerate(given))
    if isinstance(given, str) or not all(
        str(index).isdecimal() and float(index) < parsing.MAX_CLASSES and isinstance(name, str)
        for index, name in pairs
    ):
        raise DataError(
            f'{path}: "names" must be a list such as [cat, dog], or a map from class numbers '
            "to names."
        )
    names = {int(index): parsing.class_name(name) or str(index) for index, name in pairs}
    if names and len(names) == 1 and "，" in next(iter(names.values())):
        raise DataError(f'{path}: "names" is parted by full-width commas. Use plain ones.')
    names = dict(sorted(names.items()))
    return Manifest(source, names, _entries(content), "kpt_shape" in content, source)


def _entries(content: dict[str, Any]) -> dict[str, list[str]]:
    entries = {}
    for key, value in content.items():
        values = value if isinstance(value, list) else [value]
        paths = [v for v in values if isinstance(v, str) and v not in ("", "null", "~", "None")]
        if key.isalpha() and (split := split_of(key)) and key != "eval" and paths:
            entries[split] = paths
    return entries
