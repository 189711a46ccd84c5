"""Choose the training and validation images: the data's own splits, or a seeded hold-out."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from robusttrain.errors import DataError
from robusttrain.vision.datasets.cache import Scan, cached_scan
from robusttrain.vision.datasets.findings import Findings
from robusttrain.vision.datasets.records import SPLITS, UNLISTED
from robusttrain.vision.datasets.scan import FolderScan
from robusttrain.vision.datasets.settings import ReadSettings

_MOST_COPIES = 10


class Divider:
    """Sets of images are boolean arrays over `whole`, which joins the `scans`.

    So that its splits stay as released, segmentation on mask images or labelme (`as_masks`) scores
    a val_data folder and a lone val split whole, trains on images that are in no split folder, and
    hashes whole paths where names repeat.
    """

    def __init__(
        self,
        whole: FolderScan,
        scans: dict[str, FolderScan],
        settings: ReadSettings,
        findings: Findings,
    ) -> None:
        self.whole, self.scans, self.settings, self.findings = whole, scans, settings, findings
        self.table, self.as_masks = whole.table, whole.facts["as_masks"]
        owner = np.repeat(np.arange(len(scans)), [len(scan.table) for scan in scans.values()])
        self.inside = {"train": owner < 0} | {label: owner == at for at, label in enumerate(scans)}
        self.apart = [label for label in scans if label != "train"]
        self.loose = self.inside["train"] & (self.table["splits"] & ~UNLISTED == 0)
        own = [split for split in ("train", "trainval") if self._has(split, "train")]
        self.trained: str = settings.train_split or next(iter(own), "")
        self.scored = "" if self.apart else self._validation_split("train")

    def divide(self) -> tuple[dict[str, np.ndarray], str]:
        """The indices of each set, and a line that says where they come from."""
        settings, files = self.settings, self.table["file"]
        vals = {label: self._validation_set(label) for label in self.apart}
        if self.scored:
            vals = {"val": self._split(self.scored, "train", "options.val_split: ")}
        train = self._training_set()
        how = "with options.val_data" if self.apart else f"by {self.whole.facts['split_source']}"
        if vals:
            train, val = self._part(train, np.logical_or.reduce(list(vals.values())))
            vals = {label: one & val for label, one in vals.items()}
            if self.scored == "test" and not settings.val_split:
                how += "; there is no validation split, so the test split is scored"
        else:
            val = np.zeros_like(train)
            val[train] = self._held_out(np.flatnonzero(train))
            train, vals = train & ~val, {"val": val}
            how = f"at random (options.val_fraction, options.split_seed={settings.split_seed})"
        if (left := self.loose & ~train & ~val).any():
            self._report("no_split", left & ~np.isin(files, files[~left]))
        members = {label: self._indices(one) for label, one in {"train": train, **vals}.items()}
        line = f"{train.sum():,} images for training and {val.sum():,} for validation, split {how}"
        if "val" not in vals:
            line += f" ({', '.join(f'{label} {one.sum():,}' for label, one in vals.items())})"
        return members | {"val": np.flatnonzero(val)}, line

    def named(self, split: str) -> np.ndarray:
        fix = (
            f" Add one: a folder, a label file or a list named {split}, or `{split}:` in "
            "data.yaml. To score any other folder, give options.val_data=FOLDER eval.weights=RUN "
            "run.dir=NEW_FOLDER in place of the split."
        )
        return self._indices(self._split(split, "train", fix=fix))

    def _in(self, split: str, label: str) -> np.ndarray:
        return self.inside[label] & (self.table["splits"] & SPLITS.get(split, 0) > 0)

    def _has(self, split: str, label: str) -> bool:
        is_absent = label in self.scans and split in self.scans[label].facts["absent"]
        return is_absent or bool(self._in(split, label).any())

    def _split(self, split: str, label: str, option: str = "", fix: str = "") -> np.ndarray:
        scan = self.scans.get(label, self.whole)
        if split in scan.facts["absent"]:
            raise DataError(f"{scan.root}: in the {split} split, {scan.facts['absent'][split]}")
        if not self._has(split, label):
            have = ", ".join(name for name in SPLITS if self._has(name, label)) or "none"
            raise DataError(
                f"{option}{scan.root} has no labelled {split} split (it has {have}).{fix}"
            )
        return self._in(split, label)

    def _validation_split(self, label: str) -> str:
        if self.settings.val_split:
            return self.settings.val_split
        if self.as_masks if self.apart else not (self.trained or self.loose.any() or self.as_masks):
            return ""  # the folder is scored whole, or its only split must be divided
        if self._has("val", label) and self.trained != "val":
            return "val"
        # Test sets are often published without their labels.
        is_labelled = self.table["is_labelled"][self._in("test", label)].any()
        return "test" if is_labelled and self.trained != "test" else ""

    def _validation_set(self, label: str) -> np.ndarray:
        split = self._validation_split(label)
        return self._split(split, label, "options.val_split: ") if split else self.inside[label]

    def _training_set(self) -> np.ndarray:
        if not self.trained:
            is_divided = self.scored or self.as_masks or (self.apart and self.loose.any())
            return self.loose if is_divided else self.inside["train"]
        train = self._split(self.trained, "train", "options.train_split: ")
        # A small folder that happens to be called train must not push out the rest of the set.
        # But a script that divides a set may leave the originals beside its copies.
        digests = self.table["digest"]
        rest = self.loose & (self.table["splits"] == 0) & ~np.isin(digests, digests[~self.loose])
        outnumber = rest.sum() > train.sum() and not self.scored
        if self.settings.train_split or not (self.as_masks or outnumber):
            return train
        self._report("loose_images", rest)
        return train | rest

    def _part(self, train: np.ndarray, val: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Images in both go to validation, unless nothing would be left or the user chose so."""
        files, origins = self.table["file"], self.table["origin"]
        both = train & np.isin(files, files[val])
        if self.settings.train_split or (both == train).all():
            self._report("in_both_splits", both)
        else:
            self._report("listed_twice", both & (self.trained == "train"))
            train = train & ~both
        is_copy = np.isin(origins, origins[train & ~both & (origins != 0)])
        self._report("copies_in_both_splits", val & is_copy)
        return train, val

    def _held_out(self, members: np.ndarray) -> np.ndarray:
        fraction, seed = self.settings.val_fraction, self.settings.split_seed
        if not 0 < fraction < 1 or not members.size:
            return np.full(len(members), fraction >= 1)
        digests, origins = self.table["digest"][members], self.table["origin"][members]
        origins = np.where(origins * (not self.settings.old_rules), origins, digests)
        key = [
            fraction,
            seed,
            self.as_masks,
            hashlib.sha256(self.table[members].tobytes() + origins.tobytes()).hexdigest(),
        ]
        draw = partial(self._draw, members, digests, origins)
        held = cached_scan("hold-out", self.whole.files, key, draw).arrays["held"]
        parted = members[
            held & (origins != digests) & np.isin(origins, origins[~held & (origins != digests)])
        ]
        self.findings.add_each("copies_in_both_splits", self.whole.images.select(parted))
        return held

    def _draw(self, members: np.ndarray, digests: np.ndarray, origins: np.ndarray) -> Scan:
        """Copies stay together, unless that leaves one side with nearly everything."""
        fraction, seed = self.settings.val_fraction, self.settings.split_seed
        # By the bare name, so that moving or converting the files keeps the split.
        paths = [name.rpartition(".")[0] for name in self.whole.images.select(members)]
        names = [path.rpartition("/")[2] for path in paths]
        names = paths if self.as_masks and len(set(names)) < len(names) else names
        # Far more copies than other photographs have are many photographs of one name.
        _, of_image, copies = np.unique(origins, return_inverse=True, return_counts=True)
        related = np.where(copies[of_image] > _MOST_COPIES * np.median(copies), digests, origins)
        for groups in [_connected(digests, related), digests, *[None] * self.as_masks]:
            held = hold_out(names, fraction, seed, None if groups is None else groups.tolist())
            if held.any() and held.mean() <= (1 + fraction) / 2:
                break
        return Scan({}, {"held": held})

    def _indices(self, chosen: np.ndarray) -> np.ndarray:
        members, scan = np.flatnonzero(chosen), self.whole
        files = self.table["file"][members]  # they are sorted by name, so twins are neighbours
        for at in np.flatnonzero(files[1:] == files[:-1])[:1]:
            first, second = scan.sources.select(members[at : at + 2])
            fix = (
                "options.data to the file to train on, and options.val_data to the one to score on"
            )
            if not (self.trained or self.scored):
                fix = f"{self.settings.labels_key}='{first}' to choose one; or {fix}"
            name = scan.images[members[at]]
            raise DataError(f"{scan.root}: {first} and {second} both label {name}. Set {fix}.")
        return members

    def _report(self, kind: str, chosen: np.ndarray) -> None:
        if chosen.any():
            self.findings.add_each(kind, self.whole.images.select(np.flatnonzero(chosen)))


class OldDivider(Divider):
    """For runs that began under the first rules, in which the two tasks differed."""

    def _training_set(self) -> np.ndarray:
        if self.trained:
            train = self._split(self.trained, "train", "options.train_split: ")
            return train | (self.loose & (self.table["splits"] == 0) & self.as_masks)
        return self.loose if self.scored or self.as_masks else self.inside["train"]

    def _part(self, train: np.ndarray, val: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.as_masks and self.scored == "test":
            return train, val & ~train
        if not self.as_masks and (self.trained == "train" or self.apart):
            return train, val
        return super()._part(train, val)


def _connected(*keys: np.ndarray) -> np.ndarray:
    """A group for each image, such that images that share any of the keys are in one group."""
    places = [np.unique(key, return_inverse=True)[1] for key in keys]
    groups, before = places[0], None
    while before is None or (groups != before).any():
        before = groups
        for place in places:
            lowest = np.full(len(groups), len(groups))
            np.minimum.at(lowest, place, groups)
            groups = lowest[place]
    return groups


def hold_out(
    names: Sequence[str], fraction: float, seed: int = 0, groups: Sequence[int] | None = None
) -> np.ndarray:
    """True for each validation image: at least one, and never all, when there are two or more.

    The choice follows a hash of the seed and each name, so it is the same on every machine, and
    adding images moves few of the old ones. Images with the same value in `groups` (duplicates)
    stay in the same split.
    """
    group_of = list(range(len(names))) if groups is None else [int(group) for group in groups]
    sizes = Counter(group_of)
    rank: dict[int, bytes] = {}
    for name, group in zip(names, group_of, strict=True):
        text = f"{seed}\0{unicodedata.normalize('NFC', name)}"
        digest = hashlib.sha256(text.encode("utf-8", "surrogateescape")).digest()
        rank[group] = min(digest, rank.get(group, digest))
    wanted = max(1, round(len(names) * fraction)) if fraction > 0 else 0
    held: set[int] = set()
    for group in sorted(rank, key=rank.__getitem__)[:-1]:
        if wanted <= 0:
            break
        held.add(group)
        wanted -= sizes[group]
    return np.array([group in held for group in group_of], dtype=bool)
