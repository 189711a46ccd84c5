"""Which images `predict` reads, and where their results go. No torch, so a typo fails at once."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir.console import warn
from robusttrain.rundir.files import read_json
from robusttrain.vision.datasets.images import is_image_name
from robusttrain.vision.datasets.walk import list_files

INDEX_NAME = "predictions.json"
INDEX_FORMAT = "robusttrain-predictions"
MASKS, OVERLAYS = "masks", "overlays"
_UNSUPPORTED = ("", ".heic", ".heif", ".dcm", ".nii", ".dng", ".cr2", ".nef", ".exr", ".jxl")


@dataclass(frozen=True)
class Input:
    path: Path
    name: str
    """Relative to the input folder."""
    stem: str
    """`name` without its extension, made unique among the inputs."""


def find_inputs(source: Path, output: Path) -> list[Input]:
    _refuse_overwriting(source, output)
    if os.path.isfile(source):
        return [Input(source, source.name, source.stem)]
    if not os.path.exists(source):
        raise DataError(f"{source}: there is no such file or folder. Give an image or a folder.")
    listing = list_files(source)
    for entry in listing.skipped:
        warn(f"Passed over {entry}.")
    root, results = source.resolve(), [output.resolve() / name for name in (MASKS, OVERLAYS)]
    earlier = tuple(
        f"{path.relative_to(root).as_posix()}/" for path in results if root in path.parents
    )
    names = [name for name in listing.names if is_image_name(name) and not name.startswith(earlier)]
    if unread := [n for n in listing.names if PurePosixPath(n).suffix.lower() in _UNSUPPORTED]:
        warn(f"Passed over {len(unread)} file(s) such as {unread[0]}. Save them as PNG or JPEG.")
    if not names:
        raise DataError(f"{source}: holds no images (JPEG, PNG, BMP, TIFF, WebP...) at any depth.")
    return [Input(source / n, n, stem) for n, stem in zip(names, _stems(names), strict=True)]


def _stems(names: list[str]) -> list[str]:
    """a.jpg gives a, or a_jpg if a.png exists too. Case is ignored, as on some disks."""
    bare = [name.removesuffix(PurePosixPath(name).suffix) for name in names]
    counts = Counter(stem.casefold() for stem in bare)
    taken, stems = set(counts), []
    for name, stem in zip(names, bare, strict=True):
        if counts[stem.casefold()] > 1:
            stem = f"{stem}_{name[len(stem) + 1 :]}"
            while stem.casefold() in taken:
                stem += "_"
            taken.add(stem.casefold())
        stems.append(stem)
    return stems


def _refuse_overwriting(source: Path, output: Path) -> None:
    """A dataset's own masks/ must not be overwritten if `--output` is the dataset."""
    elsewhere = "Give --output a new folder."
    if os.path.exists(output) and not output.is_dir():
        raise ConfigError(f"{output}: is a file, but predictions go into a folder. {elsewhere}")
    if os.path.exists(source) and output.resolve() == source.resolve():
        raise ConfigError(f"{output}: is the input folder, which is never written to. {elsewhere}")
    is_ours = read_json(output / INDEX_NAME).get("format") == INDEX_FORMAT
    for name in (MASKS, OVERLAYS, INDEX_NAME):
        if os.path.exists(output / name) and not is_ours:
            raise ConfigError(f"{output / name}: exists, and is not from predict. {elsewhere}")
        if source.resolve().is_relative_to(output.resolve() / name):
            raise ConfigError(f"{source}: would be overwritten by its own results. {elsewhere}")
