"""The folders of `options.val_data`, and what is said about a test split."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from robusttrain.errors import ConfigError, DataError

Notices = list[tuple[str, str]]  # a message and its kind, as `Trainer.notify` takes them
ELSEWHERE = (
    "To score any other folder, give options.val_data=FOLDER eval.weights=RUN run.dir=NEW_FOLDER "
    "in place of the split."
)


def validation_folders(val_data: Any) -> dict[str, Any]:
    """{"val": folder} for one, and {"val/NAME": folder} for a mapping."""
    if not isinstance(val_data, Mapping):
        return {"val": val_data} if val_data else {}
    if unfit := [name for name in val_data if not name or "/" in str(name)]:
        raise ConfigError(f"options.val_data: {unfit[0]!r} is no name. Give one without a slash.")
    return {f"val/{name}": folder for name, folder in val_data.items()}


def overlap_notices(
    split: str, files: Iterable[str], used: Mapping[str, Iterable[str]], fix: str
) -> Notices:
    """`used` has the images of "train" and of each validation set. `fix` says how to part them."""
    real, notices = {file: os.path.realpath(file) for file in files}, []
    own = set(real.values())
    names = {os.path.basename(file) for file in (*real, *own)}  # a link may have another name
    shared = {
        label: own & {os.path.realpath(file) for file in others if os.path.basename(file) in names}
        for label, others in used.items()
    }
    if shared["train"] and own == set().union(*shared.values()):
        raise DataError(
            f"All {len(own):,} images of the {split} split are trained on or used for validation, "
            f"so a score on them says nothing. {fix}"
        )
    for label, both in shared.items():
        share = "All" if both == own else f"{len(both):,} of the"
        which = f"{share} {len(own):,} images of the {split} split"
        if both and label == "train":
            notices.append((f"{which} are trained on too, which flatters the score.", "warning"))
        elif both:
            use = "validation" if label == "val" else f"validation ({label})"
            effect = "which chooses the best weights, so this is not a score on unseen data"
            notices.append((f"{which} are already used for {use}, {effect}. {fix}", "warning"))
    return notices
