"""Which files `predict` reads, and where their results go. No torch, so a typo fails at once."""

import importlib
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from robusttrain.errors import ConfigError, DataError
from robusttrain.rundir.console import warn
from robusttrain.rundir.files import read_json
from robusttrain.vision.datasets.images import count_pages, is_image_name
from robusttrain.vision.datasets.walk import list_files
from robusttrain.vision.deploy.input_masks import find_masks
from robusttrain.wording import counted, first_line

INDEX_NAME = "predictions.json"
INDEX_FORMAT = "robusttrain-predictions"
MASKS, OVERLAYS, FRAMES = "masks", "overlays", "frames"
_VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .3gp .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .wmv .asf .flv .ogv .mxf".split()  # noqa: SIM905
)
_UNSUPPORTED = ("", ".heic", ".heif", ".dcm", ".nii", ".dng", ".cr2", ".nef", ".exr", ".jxl")


@dataclass(frozen=True)
class Input:
    path: Path
    name: str
    """Relative to the input folder."""
    stem: str
    """`name` without its extension, made unique among the inputs."""


@dataclass(frozen=True)
class Inputs:
    images: list[Input]
    videos: list[Input]
    passed_over: dict[str, list[str]]
    """The names of the `masks` and the `videos` that are not predicted."""


def find_inputs(source: Path, output: Path, include_masks: bool, include_videos: bool) -> Inputs:
    _refuse_overwriting(source, output, (MASKS, OVERLAYS, INDEX_NAME))
    if os.path.isfile(source):
        only, nothing = [Input(source, source.name, source.stem)], _passed_over([], [])
        inputs = Inputs([], only, nothing) if _is_video(source.name) else Inputs(only, [], nothing)
    elif os.path.exists(source):
        inputs = _in_folder(source, output, include_masks, include_videos)
    else:
        raise DataError(
            f"{source}: there is no such file or folder. Give an image, a video or a folder."
        )
    if inputs.videos:
        _refuse_overwriting(source, output, (FRAMES,))
        _require_opencv(inputs.videos[0])
    return inputs


def pages_of(item: Input, bands: list[int] | None) -> list[Input]:
    """The image, and the further pages of a TIFF stack, as `a.tif#2` with the stem `a#2`."""
    try:
        endings = [f"#{page}" for page in range(2, count_pages(item.path, bands) + 1)]
    except DataError:  # it is reported when it is read
        endings = []
    return [item, *(Input(Path(f"{item.path}{x}"), item.name + x, item.stem + x) for x in endings)]


def _in_folder(source: Path, output: Path, include_masks: bool, include_videos: bool) -> Inputs:
    listing = list_files(source)
    for entry in listing.skipped:
        warn(f"Passed over {entry}.")
    root, results = source.resolve(), [output.resolve() / name for name in (MASKS, OVERLAYS)]
    earlier = tuple(
        f"{path.relative_to(root).as_posix()}/" for path in results if root in path.parents
    )
    names = [name for name in listing.names if not name.startswith(earlier)]
    images, videos = list(filter(is_image_name, names)), list(filter(_is_video, names))
    if unread := [n for n in listing.names if PurePosixPath(n).suffix.lower() in _UNSUPPORTED]:
        warn(f"Passed over {len(unread)} file(s) such as {unread[0]}. Save them as PNG or JPEG.")
    if not images and not videos:
        raise DataError(
            f"{source}: holds no images (JPEG, PNG, BMP, TIFF, WebP...) and no videos (MP4, MOV, "
            "MKV, AVI...) at any depth."
        )
    masks = [] if include_masks else find_masks(listing, images)
    # A video among images is often their source, and may take far longer than all of them.
    unwanted = videos if images and not include_videos else []
    left_out = {*masks, *unwanted}

    def chosen(names: list[str]) -> list[Input]:
        """The stems count the masks too, so that a result's name does not depend on a flag."""
        stems = zip(names, _stems(names), strict=True)
        return [Input(source / name, name, stem) for name, stem in stems if name not in left_out]

    return Inputs(chosen(images), chosen(videos), _passed_over(masks, unwanted))


def _passed_over(masks: list[str], videos: list[str]) -> dict[str, list[str]]:
    for noun, names in (("mask", masks), ("video", videos)):
        if names:
            warn(
                f"Passed over {counted(len(names), noun)} among the images, such as {names[0]}. "
                f"To predict {noun}s too, add --include-{noun}s."
            )
    return {"masks": masks, "videos": videos}


def _is_video(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in _VIDEO_SUFFIXES


def _require_opencv(video: Input) -> None:
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        raise ConfigError(
            f"{video.path}: a video needs the video extra ({first_line(error)}): "
            "pip install opencv-python-headless"
        ) from None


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


def _refuse_overwriting(source: Path, output: Path, written: tuple[str, ...]) -> None:
    """A dataset's own masks/ must not be overwritten if `--output` is the dataset."""
    elsewhere = "Give --output a new folder."
    if os.path.exists(output) and not output.is_dir():
        raise ConfigError(f"{output}: is a file, but predictions go into a folder. {elsewhere}")
    if os.path.exists(source) and output.resolve() == source.resolve():
        raise ConfigError(f"{output}: is the input folder, which is never written to. {elsewhere}")
    is_ours = read_json(output / INDEX_NAME).get("format") == INDEX_FORMAT
    for name in written:
        if os.path.exists(output / name) and not is_ours:
            raise ConfigError(f"{output / name}: exists, and is not from predict. {elsewhere}")
        if source.resolve().is_relative_to(output.resolve() / name):
            raise ConfigError(f"{source}: would be overwritten by its own results. {elsewhere}")
