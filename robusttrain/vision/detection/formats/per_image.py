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
from robusttrain.watch.heartbeat import note_progress


def read_each(
    folder: DataFolder,
    sources: Sequence[str],
    format_name: str,
    read_file: Callable[[DataFolder, str, str], Record | None],
) -> Labels:
    """A broken file costs only its own image. `read_file` gives None for a file of another kind."""
    labels = Labels(format_name, [], {})
    for source in sources:
        note_progress()
        try:
            text = read_text(folder.root / source, MAX_LABEL_FILE_BYTES)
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
