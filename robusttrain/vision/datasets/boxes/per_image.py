"""The loop that the formats with one label file per image share."""

from collections.abc import Callable, Sequence

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.datasets.boxes.folder import DataFolder
from robusttrain.vision.datasets.boxes.records import (
    MAX_LABEL_FILE_BYTES,
    Labels,
    Record,
    are_fractions,
    classes_in,
)
from robusttrain.vision.datasets.progress import map_with_progress


def read_each(
    folder: DataFolder,
    sources: Sequence[str],
    format_name: str,
    read_file: Callable[[DataFolder, str, str], Record | None],
) -> Labels:
    """A broken file costs only its own image. `read_file` gives None for a file of another kind."""

    def load(source: str) -> str | DataError:
        try:
            return read_text(folder.root / source, MAX_LABEL_FILE_BYTES)
        except DataError as error:
            return error

    labels = Labels(format_name, [], {})
    for source, text in zip(
        sources, map_with_progress(load, sources, "Reading labels"), strict=True
    ):
        try:
            if isinstance(text, DataError):
                raise text
            record = read_file(folder, source, text)
        except DataError as error:
            folder.findings.add("unreadable_labels", str(error).removeprefix(f"{folder.root}/"))
            labels.refused.append(source)
            continue
        if record is not None:
            record.image = folder.image_for(source, record.wanted)
            labels.records.append(record)
    _refuse_fractions(folder, labels)
    folder.one_record_per_image(labels.records)
    labels.classes = classes_in(labels.records)
    return labels


def _refuse_fractions(folder: DataFolder, labels: Labels) -> None:
    in_pixels = [record for record in labels.records if record.boxes and not record.relative]
    if in_pixels and are_fractions([box for record in in_pixels for box in record.boxes]):
        raise DataError(
            f"{folder.root / in_pixels[0].source}: every box holds fractions of the image, where "
            f"{labels.format} has pixels. Correct the converter that wrote it."
        )
