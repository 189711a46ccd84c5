"""Which images are in which split: by the label files, a manifest, lists, or the folders' names."""

import posixpath
import re
from collections import defaultdict

from robusttrain.errors import DataError
from robusttrain.vision.datasets import naming
from robusttrain.vision.datasets.folder import DataFolder, either
from robusttrain.vision.datasets.formats.parsing import read_lines
from robusttrain.vision.datasets.images import IMAGE_SUFFIXES, is_image_name
from robusttrain.vision.datasets.naming import bare_name, endings, folded, folder_of, image_key
from robusttrain.vision.datasets.records import SPLITS, UNLISTED, Labels, Record
from robusttrain.wording import listed

_LIST = re.compile(
    r"(^|/)(train(ing|val|_?aug)?|aug|val(id(ation)?)?|test)(_?list|\d{4})?\.txt$", re.IGNORECASE
)
_LIST_FOLDER = re.compile(r"(^|/)(imagesets(/[^/]+)?|splits?|lists?|annotations)$", re.IGNORECASE)
_EXTENSION = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_PATH = re.compile(rf"[\s,;\"']*(.+?(?:{_EXTENSION}))(?=[\s,;\"']|$)", re.IGNORECASE)
_LONGEST_LINE = 2048


def is_split_list(name: str) -> bool:
    return bool(_LIST.search(name[-24:]))


def split_lists(folder: DataFolder) -> list[str]:
    if pattern := folder.settings.split_lists:
        named = [x for x in folder.with_suffix(".txt") if naming.split_of(naming.file_name(x))]
        return folder.chosen(named, pattern, "options.split_lists")
    lists = list(filter(is_split_list, folder.with_suffix(".txt")))
    # VOC keeps lists for detection (Main), segmentation, actions and layout side by side.
    lists = [name for name in lists if not re.search("imagesets/(layout|action)/", name.lower())]
    return [n for n in lists if ("imagesets/main/" in n.lower()) != folder.settings.draws] or lists


def paths_in(line: str) -> list[str]:
    """The image files that a list's line begins with. Their names may hold spaces."""
    paths, at = list[str](), 0
    while match := _PATH.match(line[:_LONGEST_LINE], at):
        paths, at = [*paths, match[1]], match.end()
    return paths


def assign_splits(folder: DataFolder, labels: Labels) -> None:
    """Set each record's `splits`, and the labels' `split_source`."""
    records, finder = labels.records, _Finder(folder, labels)
    for split, entries in labels.split_entries.items():
        for entry in entries:
            found = finder.at(entry, labels.split_source)
            if found is None and split == "train":
                raise DataError(
                    f"{folder.root / labels.split_source}: train is {entry!r}, and no path in "
                    f"{folder.root} ends like that. Correct it."
                )
            if not found and split != "test":
                labels.findings.add("unknown_list_entry", f"{labels.split_source} ({entry})")
            for record in found or ():
                record.splits |= SPLITS[split]
    if any(record.splits for record in records) and not folder.settings.split_lists:
        labels.split_source = labels.split_source if labels.split_entries else "the label files"
        for record in records:
            record.splits = record.splits or UNLISTED
        return
    given = _read_lists(folder, labels, finder)
    old_masks, old_rules = folder.settings.old_masks, folder.settings.old_rules
    for record in (record for record in records if not record.splits):
        home = folder_of(record.image or record.source)
        named = folder.split_of(home) or folder.split_of(folder_of(record.source) * (not old_masks))
        own, covered = SPLITS.get(named, 0), 0
        for above in naming.folders_above(home) if given else ():
            covered |= given.get(above, 0)
        # A folder's name gives only the splits that no list gives.
        is_overruled = (covered & own and not old_masks) or (
            covered & SPLITS["train"] and named in ("", "trainval")
        )
        record.splits = UNLISTED if is_overruled or (given and old_rules and not old_masks) else own


def _read_lists(folder: DataFolder, labels: Labels, finder: "_Finder") -> dict[str, int]:
    """For each folder that has lists: the splits that they give."""
    given: dict[str, int] = defaultdict(int)
    named_in: dict[tuple[Record, int], str] = {}
    for record in labels.records:
        record.splits = 0
    for name in split_lists(folder):
        split = SPLITS[
            naming.split_of(naming.file_name(name).lower().replace("list", "")) or "train"
        ]
        owner, members = _LIST_FOLDER.sub("", folder_of(name)), finder.listed_in(name)
        if not any(owner in naming.folders_above(folder_of(str(one.image))) for one in members):
            owner, members = "", [] if folder.settings.old_masks else members
        for record in members:
            record.splits |= split
            named_in[record, split] = name
            rival = named_in.get((record, split ^ (SPLITS["train"] | SPLITS["val"])), name)
            if folder_of(rival) != folder_of(name) and not folder.settings.old_rules:
                raise DataError(
                    f"{folder.root}: {rival} and {name} put {record.image} in different splits, as "
                    f"two folds would. Choose with {either('options.split_lists', rival, name)}."
                )
        if members:
            given[owner] |= split | SPLITS["train"] * (split == SPLITS["trainval"])
    labels.split_source = listed(sorted(set(named_in.values())), 3) or "the folders' names"
    return given


class _Finder:
    """Finds records by the longest ending of a path, since it may be from another machine."""

    def __init__(self, folder: DataFolder, labels: Labels) -> None:
        self.folder, self.labels = folder, labels
        self.by_image: dict[str | None, list[Record]] = defaultdict(list)
        self.by_label_name: dict[str, list[Record]] = defaultdict(list)
        self.by_folder: dict[str, list[Record]] = defaultdict(list)
        for record in labels.records if labels.split_entries else ():
            for above in naming.folders_above(folder_of(record.image or record.source)):
                self.by_folder[above].append(record)
        for record in labels.records if labels.split_entries or split_lists(folder) else ():
            self.by_image[record.image].append(record)
            if not labels.ids_by_source and labels.format != "masks":
                self.by_label_name[folded(bare_name(record.source))].append(record)

    def at(self, entry: str, source: str) -> list[Record] | None:
        """The records of a manifest's entry: a folder, a list file or one image."""
        if is_image_name(entry):
            return self.named(entry, source) or None
        if not folded(entry):
            return self.labels.records
        is_list = entry.lower().endswith(".txt")
        places = self.folder.with_suffix(".txt") if is_list else self.by_folder
        if (
            not is_list
            and (exact := entry.removeprefix("./").rstrip("/")) in places
            and "/" not in source
        ):
            return self.by_folder[exact]
        for ending in endings(folded(entry)):
            if not is_list and naming.split_of(folded(entry)) != naming.split_of(ending):
                break  # a missing "valid/images" is not any "images"
            if matches := [place for place in places if f"/{folded(place)}".endswith(f"/{ending}")]:
                home = folded(folder_of(source))
                best = min(matches, key=lambda m: (not folded(m).startswith(home), len(m)))
                return self.listed_in(best) if is_list else self.by_folder[best]
        return None

    def listed_in(self, source: str) -> list[Record]:
        members, is_test = [], naming.split_of(naming.file_name(source)) == "test"
        for line in read_lines(self.folder.root / source):
            # After the image may come a label's path, VOC's 1 or -1, or the boxes themselves.
            ends = [gap.start() for gap in re.finditer(r"[\s,;]+", line[:_LONGEST_LINE])][:8]
            spellings = [line, posixpath.splitext(line)[0], *(line[:end] for end in ends[::-1])]
            tries = (self.named(x.strip("\"' "), source) for x in paths_in(line)[:1] or spellings)
            members += (found := next(filter(None, tries), []))
            if not (found or is_test or line[0] == "#"):  # test sets often come without labels
                self.labels.findings.add("unknown_list_entry", f"{source} ({line[:200]})")
        return members

    def named(self, reference: str, source: str) -> list[Record]:
        key, split_of = image_key(reference), self.folder.split_of
        split = split_of(folder_of(key))
        for ending in endings(key):
            images = self.folder.nearby(ending, folder_of(source))
            found = [record for image in images for record in self.by_image.get(image, ())]
            found = found or self.by_label_name.get(ending, [])
            homes = {record: split_of(folder_of(record.image or record.source)) for record in found}
            if split and "/" not in ending:
                found = [record for record in found if homes[record] in (split, "", "trainval")]
            if len(found) > 1 and self.folder.settings.old_masks:
                return []
            if len(found) > 1:  # as when VOC2007 and VOC2012 lie side by side
                wanted = split_of(naming.file_name(source))
                ranks = {
                    one: (len(posixpath.commonpath([source, one.source])), homes[one] == wanted)
                    for one in found
                }
                best = max(ranks.values())
                found = [record for record in found if ranks[record] == best]
            if found:
                return found if len(found) == 1 or ending == key else []
        return []
