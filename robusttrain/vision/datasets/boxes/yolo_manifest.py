"""A YOLO dataset's class names and splits, from data.yaml or Darknet's files."""

import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes import parsing
from robusttrain.vision.datasets.boxes.folder import DataFolder

_MAX_BYTES = 2**24
_NAME_LISTS = ("classes.txt", "class.txt", "labels.txt", "names.txt", "_darknet.labels")


@dataclass
class Manifest:
    source: str = ""
    names: dict[int, str] = field(default_factory=dict)
    entries: dict[str, list[str]] = field(default_factory=dict)
    """For each split: folders, list files or images."""
    has_keypoints: bool = False


def read_manifest(folder: DataFolder, chosen: Path | None) -> Manifest:
    if chosen is not None:
        return _from_yaml(chosen, chosen.name, _load_yaml(chosen))
    found = []
    for name in folder.with_suffix(".yaml", ".yml"):
        text = read_text(folder.root / name, _MAX_BYTES)
        if "names" in text and "names" in (content := _load_yaml(folder.root / name)):
            found.append(_from_yaml(folder.root / name, name, content))
    manifest = _only_manifest(folder, [m for m in found if m.source == "data.yaml"] or found)
    if not manifest.entries:
        for name in folder.with_suffix(".data")[:1]:
            pairs = [line.partition("=") for line in parsing.read_lines(folder.root / name)]
            manifest.source = name
            manifest.entries = _entries({key.strip(): value.strip() for key, _, value in pairs})
    if not manifest.names:
        lists = []
        for name in filter(is_name_list, folder.names):
            if lines := parsing.read_lines(folder.root / name):
                lists.append(Manifest(name, dict(enumerate(map(parsing.class_name, lines)))))
        named = _only_manifest(folder, lists)
        manifest.names, manifest.source = named.names, manifest.source or named.source
    return manifest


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
    return name.endswith(".names") or posixpath.basename(name).lower() in _NAME_LISTS


def _load_yaml(path: Path) -> dict[str, Any]:
    """Every scalar stays text: a class may be called "no" or "010"."""
    text = read_text(path, _MAX_BYTES).replace("\t", "  ").replace("\u00a0", " ")
    try:
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise DataError(
            f"{path}{f':{mark.line + 1}' if mark else ''}: is not valid YAML "
            f"({getattr(error, 'problem', None) or 'it cannot be parsed'}). Correct it."
        ) from None
    return content if isinstance(content, dict) else {}


def _only_manifest(folder: DataFolder, found: list[Manifest]) -> Manifest:
    for other in found[1:]:
        if (other.names, other.entries) != (found[0].names, found[0].entries):
            raise DataError(
                f"{folder.root}: {found[0].source} and {other.source} describe the data "
                "differently. Remove one, or set options.data to the data.yaml that is right."
            )
    return found[0] if found else Manifest()


def _from_yaml(path: Path, source: str, content: dict[str, Any]) -> Manifest:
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
    return Manifest(source, dict(sorted(names.items())), _entries(content), "kpt_shape" in content)


def _entries(content: dict[str, Any]) -> dict[str, list[str]]:
    entries = {}
    for key, value in content.items():
        values = value if isinstance(value, list) else [value]
        paths = [v for v in values if isinstance(v, str) and v not in ("", "null", "~", "None")]
        if key.isalpha() and (split := parsing.split_named_in(key)) and key != "eval" and paths:
            entries[split] = paths
    return entries
