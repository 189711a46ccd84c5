"""The loop that the formats with one label file per image share."""

from collections.abc import Callable, Sequence

from robusttrain.config.text import read_text
from robusttrain.errors import DataError
from robusttrain.vision.detection.formats.folder import DataFolder
from robusttrain.vision.detection.formats.records import (
    MAX_LABEL_FILE_BYTES,
    Labels,
    Record,
    classes_in,
)
from robusttrain.vision.files.progress import map_with_progress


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
    folder.one_record_per_image(labels.records)
    labels.classes = classes_in(labels.records)
    return labels
