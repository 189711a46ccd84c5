"""Detect the format of a folder's labels, and call its reader."""

import math
import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes import yolo_manifest
from robusttrain.vision.datasets.boxes.coco import read_coco
from robusttrain.vision.datasets.boxes.folder import DataFolder, folded, stem_of, without_suffix
from robusttrain.vision.datasets.boxes.labelme import read_labelme
from robusttrain.vision.datasets.boxes.parsing import split_named_in
from robusttrain.vision.datasets.boxes.records import Labels, Record
from robusttrain.vision.datasets.boxes.split_lists import find_splits, is_split_list
from robusttrain.vision.datasets.boxes.voc import read_voc
from robusttrain.vision.datasets.boxes.yolo import parse_row, read_yolo
from robusttrain.vision.datasets.boxes.yolo_manifest import Manifest, is_name_list
from robusttrain.vision.datasets.images import is_image_name

_PEEK_BYTES = 65536
_PEEKED_FILES = 64
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_COCO_KEY = re.compile(r'"(images|annotations|categories)"\s*:\s*\[')


def locate(data: str | Path) -> tuple[Path, Path | None]:
    """The folder to list, and the label file or data.yaml if that is what was given."""
    path = Path(data).expanduser().absolute()
    if not path.is_file():
        manifest = path / "data.yaml"
        root = yolo_manifest.root_named_in(manifest) if manifest.is_file() else path
        return (path, None) if root.is_relative_to(path) else (root, manifest)
    if path.suffix.lower() in (".yaml", ".yml"):
        return yolo_manifest.root_named_in(path), path
    if path.suffix.lower() != ".json":
        raise DataError(f"{path}: is not a folder, a COCO JSON file or a YOLO data.yaml.")
    holds_images = any(is_image_name(entry.name) for entry in path.parent.iterdir())
    is_label_folder = re.search("anno|label|json", path.parent.name.lower())
    return path.parents[1 if is_label_folder and not holds_images else 0], path


def read_labels(
    folder: DataFolder,
    chosen: Path | None = None,
    format_name: str = "auto",
    classes: Sequence[str] = (),
    unlabelled: str = "auto",
) -> Labels:
    """Every label under the folder, with its splits. The images are paired but not opened."""
    sources = _label_files(folder)
    if chosen is not None:
        format_name = "coco" if chosen.suffix.lower() == ".json" else "yolo"
        if format_name == "coco":
            sources["coco"] = [chosen.relative_to(folder.root).as_posix()]
    elif format_name == "auto":
        format_name = _only_format(folder, sources)
    if not sources[format_name]:
        raise DataError(
            f"{folder.root}: holds no {format_name} labels for its images. "
            "Check options.data and options.format."
        )
    manifest = Manifest()
    if format_name == "yolo":
        manifest = yolo_manifest.read_manifest(folder, chosen)
        labels = read_yolo(folder, sources["yolo"], manifest, classes)
    else:
        reader = {"coco": read_coco, "voc": read_voc, "labelme": read_labelme}[format_name]
        labels = reader(folder, sources[format_name])
    as_empty = unlabelled == "empty" or (unlabelled == "auto" and format_name == "yolo")
    if format_name != "coco" or chosen is None:
        _handle_unlabelled_images(folder, labels, as_empty, manifest)
    if not labels.splits:
        labels.splits = find_splits(folder, labels.records, manifest)
    return labels


def _label_files(folder: DataFolder) -> dict[str, list[str]]:
    """For each format, the files that may be in it. Empty unless at least one clearly is."""
    json_files = folder.with_suffix(".json")
    paired = {name for name in json_files if folder.has_image_named_like(name)}
    labelme = _if_any(folder, sorted(paired) or json_files, lambda text: '"shapes"' in text)
    coco = [
        name
        for name in json_files
        if not (labelme and name in paired) and _looks_like_coco(name, _peek(folder.root / name))
    ]
    for_boxes = [n for n in coco if not posixpath.basename(n).startswith(_OTHER_COCO_TASKS)]
    texts = [n for n in folder.with_suffix(".txt") if not is_name_list(n) and not is_split_list(n)]
    homes = {posixpath.dirname(name) for name in texts if folder.has_image_named_like(name)}
    texts = [n for n in texts if posixpath.dirname(n) in homes and "readme" not in n.lower()]
    return {
        "coco": for_boxes or coco,
        "voc": _if_any(folder, folder.with_suffix(".xml"), _looks_like_voc),
        "yolo": _if_any(folder, texts, _looks_like_yolo),
        "labelme": sorted(set(json_files) - set(coco)) if labelme else [],
    }


def _if_any(folder: DataFolder, names: list[str], test: Callable[[str], bool]) -> list[str]:
    """All the names, if one of a sample passes `test`. Empty files do not count as tried."""
    tried = 0
    stride = max(1, len(names) // _PEEKED_FILES)
    for name in (name for start in range(stride) for name in names[start::stride]):
        text = _peek(folder.root / name)
        if test(text):
            return names
        tried += bool(text.strip())
        if tried > _PEEKED_FILES:
            break
    return []


def _peek(path: Path) -> str:
    """The ASCII characters at the start and the end of a file, in any encoding."""
    try:
        with path.open("rb") as file:
            head = file.read(_PEEK_BYTES)
            file.seek(max(len(head), file.seek(0, 2) - _PEEK_BYTES))
            return (head + file.read(_PEEK_BYTES)).replace(b"\0", b"").decode("ascii", "ignore")
    except OSError:
        return ""


def _looks_like_coco(name: str, text: str) -> bool:
    """An empty val.json counts, so that a failed export is an error and is not skipped."""
    return bool(_COCO_KEY.search(text) if text.strip() else split_named_in(name))


def _looks_like_voc(text: str) -> bool:
    return bool(re.search(r"<annotation[\s>]", text, re.IGNORECASE))


def _looks_like_yolo(text: str) -> bool:
    rows = map(parse_row, text.splitlines()[:5])
    return any(len(row) >= 5 and math.isfinite(sum(row[1:])) for row in rows)


def _only_format(folder: DataFolder, sources: dict[str, list[str]]) -> str:
    present = [name for name, files in sources.items() if files]
    if len(present) > 1:
        found = ", ".join(f"{name} ({sources[name][0]})" for name in present)
        raise DataError(
            f"{folder.root}: holds labels in several formats, which may differ: {found}. "
            f"Choose one, as in options.format={present[0]}."
        )
    if not present:
        raise DataError(
            f"{folder.root}: has {len(folder.images):,} images and no boxes for them in COCO JSON, "
            "VOC XML, YOLO text or labelme JSON. Set options.data to the folder that holds both "
            "the images and their labels."
        )
    return present[0]


def _handle_unlabelled_images(
    folder: DataFolder, labels: Labels, as_empty: bool, manifest: Manifest
) -> None:
    """Only in folders with labels, or listed for training. Other images are masks or previews."""
    trained = manifest.entries.get("train", [])
    listed = tuple(f"/{folded(entry)}" for entry in trained if len(trained) > 1)
    labelled = {record.image for record in labels.records if record.image}
    homes = {posixpath.dirname(name): name for name in sorted(labelled)}
    broken = {folded(stem_of(name)) for name in labels.refused}
    taken = {folded(without_suffix(name)) for name in labelled}
    split_of = {r.image: members for members in labels.splits.values() for r in members}
    for name in folder.images:
        stem = stem_of(name)
        if name in labelled or folded(stem) in broken:
            continue
        home = posixpath.dirname(name)
        if home not in homes and not f"/{folded(home)}".endswith(listed):
            folder.findings.add("unlabelled_folder", home or ".")
        elif as_empty and folded(without_suffix(name)) not in taken:
            folder.findings.add("assumed_empty", name)
            record = Record(name, name, name, stem)
            labels.records.append(record)
            split_of.get(homes.get(home), []).append(record)
        else:
            folder.findings.add("unpaired_image", name)
