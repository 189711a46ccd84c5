"""Give each record its image. What one file cannot decide is decided by the whole set."""

import posixpath
import re
from collections import Counter, defaultdict
from contextlib import suppress
from urllib.parse import unquote

from robusttrain.errors import DataError
from robusttrain.vision.datasets import naming
from robusttrain.vision.datasets.folder import DataFolder, either, family_of
from robusttrain.vision.datasets.images import inspect_image
from robusttrain.vision.datasets.naming import bare_name, file_name, folded, folder_of, image_key
from robusttrain.vision.datasets.records import SPLITS, Labels, Record
from robusttrain.watch.heartbeat import note_progress

_SIZES_COMPARED = 32


def match_images(folder: DataFolder, labels: Labels, per_image: bool) -> None:
    """`per_image` formats have a label file for each image, usually of the same name."""
    differing: dict[Record, str | None] = {}
    split_names = {bit: name for name, bit in SPLITS.items()}
    for place, record in enumerate(labels.records):
        wanted, source = record.wanted, record.source
        own, stated = bare_name(source) if per_image else "", file_name(wanted)
        record.id = own or record.id
        if not per_image:
            record.image = folder.find_image(wanted, source, split_names.get(record.splits, ""))
            if not record.image and "%" in wanted:  # as in a URL
                record.image = folder.find_image(unquote(wanted), source)
        elif not wanted or image_key(stated) == image_key(own):
            record.image = folder.find_image(stated or own, source)
        elif image := folder.find_image(own, source):
            record.image, differing[record] = image, None
            with suppress(DataError):
                differing[record] = folder.find_image(wanted, source)
        else:
            record.image = folder.find_image(wanted, source)
        if place % 4096 == 0:
            note_progress()
    if differing and _statements_hold(folder, labels.records, differing):
        for record, image in differing.items():
            record.image = image
            labels.findings.add("stated_name", record.source, folder.settings.match_by == "auto")
    else:
        labels.findings.add_each("stale_name", (record.source for record in differing))
    _one_record_per_image(folder, labels.records, per_image)
    if not folder.settings.old_rules:
        drop_stand_ins(folder, labels.records)
    for record in labels.records:
        if record.has_copy and (folder.settings.draws or not folder.settings.old_rules):
            record.image = record.image or record.source


def _statements_hold(
    folder: DataFolder, records: list[Record], differing: dict[Record, str | None]
) -> bool:
    """People rename images and label files, but not the name inside. That leaves traces."""
    if folder.settings.match_by != "auto":
        return folder.settings.match_by == "stated"
    claims = Counter(differing.get(record, record.image) for record in records)
    credible = [
        (record, image)
        for record, image in differing.items()
        if image and claims[image] == 1 and folder_of(image) == folder_of(str(record.image))
    ]
    if (
        2 * len(credible) < len(differing)
        or 10 * len(credible) <= len(records)
        or len(credible) < 2
    ):
        return False
    votes = 0
    for record, image in credible[:_SIZES_COMPARED]:
        with suppress(DataError):
            stated, own = (inspect_image(folder.root / str(n)) for n in (image, record.image))
            fits = [record.declared_size == (one.width, one.height) for one in (stated, own)]
            votes += fits[0] - fits[1]
    if votes:
        return votes > 0
    record, image = credible[0]
    raise DataError(
        f"{folder.root / record.source}: says that its image is {image}, but has the name of "
        f"{record.image}; {len(differing):,} label files differ so. Set options.match_by=stated "
        "to believe them, or options.match_by=name if the files were renamed after labelling."
    )


def _one_record_per_image(folder: DataFolder, records: list[Record], per_image: bool) -> None:
    """If two labels match one image, the nearer one keeps it. A tie of two files is an error."""

    def closeness(record: Record) -> tuple[int, ...]:
        image = str(record.image)
        if not per_image:
            return (
                len(posixpath.commonprefix([folded(record.wanted)[::-1], folded(image)[::-1]])),
            )
        label, own = (folded(n.rpartition(".")[0]).split("/") for n in (record.source, image))
        return label[-1] == own[-1], len(set(label) & set(own))

    claims = defaultdict(list)
    for record in records:
        claims[record.image, "" if per_image else record.source].append(record)
    for (image, _), rivals in claims.items():
        if image and len(rivals) > 1:
            first, second = (rivals := sorted(rivals, key=closeness, reverse=True))[:2]
            if per_image and closeness(first) == closeness(second):
                choice = either(folder.settings.labels_key, first.source, second.source)
                raise DataError(
                    f"{folder.root / image}: is labelled by both {first.source} and "
                    f"{second.source}. Choose with {choice}."
                )
            for record in rivals[1:]:
                record.image = None


def add_unlabelled_images(folder: DataFolder, labels: Labels) -> None:
    """Only in folders with labels, or listed for training. Other images are masks or previews."""
    choice, trained = folder.settings.unlabelled, labels.split_entries.get("train", [])
    as_empty = choice == "empty" or (choice == "auto" and labels.format == "yolo")
    listed = tuple(f"/{folded(entry)}" for entry in trained if len(trained) > 1)
    labelled = {record.image: record.splits for record in labels.records if record.image}
    if not (rest := [name for name in folder.images if name not in labelled]):
        return
    homes = {folder_of(name): splits for name, splits in labelled.items()}
    splits = set(map(naming.split_of, homes))
    splits |= {"train", "val"} if "" in splits else set()
    broken, taken = {image_key(bare_name(n)) for n in labels.errors}, set(map(image_key, labelled))
    for name in (name for name in rest if folded(bare_name(name)) not in broken):
        if (home := folder_of(name)) not in homes and not f"/{folded(home)}".endswith(listed):
            is_lost = naming.split_of(home) in {"train", "val"} - splits  # a whole split's labels
            labels.findings.add(
                *(("unpaired_image", name) if is_lost else ("unlabelled_folder", home or "."))
            )
        elif as_empty and not {image_key(name), _without_mask_ending(name, folder)} & taken:
            labels.findings.add("assumed_empty", name)
            labels.records.append(
                Record(name, name, bare_name(name), None, name, homes.get(home, 0))
            )
        else:
            advice = " If they show no objects, set options.unlabelled=empty to train on them."
            labels.findings.add("unpaired_image", name, detail=advice)


def _without_mask_ending(name: str, folder: DataFolder) -> str:
    """The key of a.jpg for a_mask.png, which is no photograph without objects."""
    parts = re.fullmatch(r"(.*)[_. -]([^/]*)", image_key(name))
    is_mask = parts and naming.count_mask_words(parts[2]) and not folder.settings.old_rules
    return parts[1] if parts and is_mask else ""


def drop_stand_ins(folder: DataFolder, records: list[Record]) -> None:
    """A mask or a preview must not take the place of one photograph that is missing.

    It is known by its folder, which holds unused namesakes of most other labels' images.
    """
    homes: dict[str, dict[tuple[str, str], list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        if record.image:
            homes[folder_of(record.source)][family_of(record.image)].append(record)
    used = {name for record in records for name in (record.image, record.source)}
    for families in (families for families in homes.values() if len(families) > 1):
        spare: Counter[tuple[str, str]] = Counter()
        for record in (record for members in families.values() for record in members):
            namesakes = folder.by_stem[image_key(file_name(str(record.image)))][:8]
            spare.update(family_of(name) for name in namesakes if name not in used)
        most = max(map(len, families.values()))
        for family, members in families.items():
            for record in members if len(members) < min(spare[family], most) else ():
                stated = folded(record.wanted)
                if not (stated and f"/{folded(str(record.image))}".endswith(f"/{stated}")):
                    record.image = None
