"""Tell from their names which image files are the frames of one clip, and in which order."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"([0-9]+)")
_ROBOFLOW_ENDING = re.compile(r"_\w{3,4}\.rf\.\w+$")


def find_clips(files: Iterable[str]) -> dict[str, list[int]]:
    """Each clip's name, such as "street/cam2_*", and the places of its frames in `files`.

    A clip's frames are in one folder, and their names differ only in the frame number. That is
    the last number that varies among the folder's names of the same form.
    """
    alike = defaultdict(list)
    for place, file in enumerate(files):
        folder, name = posixpath.split(file)
        parts = _NUMBER.split(_ROBOFLOW_ENDING.sub("", posixpath.splitext(name)[0]))
        alike[folder, tuple(parts[::2])].append((place, parts))
    clips = defaultdict(list)
    for (folder, _), members in alike.items():
        columns = reversed(range(1, len(members[0][1]), 2))
        counter = next((at for at in columns if len({parts[at] for _, parts in members}) > 1), None)
        for place, parts in members:
            name = "".join("*" if at == counter else part for at, part in enumerate(parts))
            number = 0 if counter is None else int(parts[counter])
            clips[posixpath.join(folder, name)].append((number, place))
    return {name: [place for _, place in sorted(clips[name])] for name in sorted(clips)}
