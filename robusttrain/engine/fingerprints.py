"""Checksums of the user's code and data, to tell later whether they have changed.

No sample is read, and nothing depends on where the files are or on the number of ranks.
"""

import ast
import contextlib
import importlib.util
import os
import re
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from itertools import islice
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
import torch

from robusttrain.data.objects import attributes, reachable
from robusttrain.engine.base_trainer import BaseTrainer

Checksums = dict[str, str]

_MAX_MODULES = 200
_MAX_OBJECTS = 2_000
_MAX_VALUES = 200_000  # of one list or dict, at any depth
_MAX_FILES = 1_000  # of one list or folder
_MAX_BYTES = 2**25  # of one array, or of the files of one list or folder
_FILE_SECONDS = 5.0
_ABOUT_LABELS = re.compile("label|class|target|mask|(^|_)ann(o|s?$|s?_)", re.IGNORECASE)
_SCRATCH = re.compile("cache|buffer|te?mp($|_)|rng|seed|(^|_)log|(^|_)out", re.IGNORECASE)
_DATA_FILE = re.compile(
    r"\.(png|jpe?g|tiff?|bmp|webp|np[yz]|pt|txt|jsonl?|[ct]sv|xml|parquet|h5|nii|gz|pkl|wav)$",
    re.IGNORECASE,
)


def of_code(trainer_class: type) -> dict[str, Checksums]:
    """For the trainer's files and the user's modules that they import: each definition."""
    own = [sys.modules.get(kind.__module__) for kind in trainer_class.__mro__]
    modules = [m for m in dict.fromkeys(own) if _source(m) and not _is_ours(m)]
    found: dict[str, Checksums] = {}
    for module in islice(modules, _MAX_MODULES):  # the list grows
        file = Path(_source(module))
        name = file.name if file.name not in found else f"{file.parent.name}/{file.name}"
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError, ImportError):
            tree = ast.parse(file.read_bytes())
            found[name] = _definitions(tree)
            for imported in map(
                sys.modules.get, _imports(tree, attributes(module).get("__package__"))
            ):
                if imported not in modules and _is_users(imported):
                    modules.append(imported)
    return found


def of_dataset(dataset: Any, name: str) -> tuple[Checksums, Checksums]:
    """Those of the arrays, lists and tables that it holds, and those of the files that they name.

    Of large ones, only evenly spaced parts count.
    """
    held: Checksums = {}
    files: list[Iterator[tuple[str, str]]] = []
    is_skipped = lambda value: isinstance(value, BaseTrainer | torch.nn.Module)  # noqa: E731
    for path, holder in islice(reachable(dataset, name, is_skipped), _MAX_OBJECTS):
        with contextlib.suppress(Exception):  # the user's objects may do anything
            if not _SCRATCH.search(path) and not _is_table(holder):
                _inspect(holder, path, held, files, holder is dataset)
    # In a thread, since a disk may hang. Files that it does not reach in time are not compared.
    read: Checksums = {}
    reader = threading.Thread(target=_read_all, args=(files, read), daemon=True)
    reader.start()
    reader.join(_FILE_SECONDS)
    files.clear()
    return held, read.copy()


def _source(module: Any) -> str:
    file = attributes(module).get("__file__")
    return file if isinstance(file, str) and file.endswith(".py") else ""


def _is_ours(module: Any) -> bool:
    return bool(re.match(r"robusttrain($|\.(?!recipes))", module.__name__))


def _is_users(module: Any) -> bool:
    if not _source(module) or _is_ours(module):
        return False
    is_installed = re.search(r"(site|dist)-packages", _source(module))
    return not is_installed and module.__name__.split(".")[0] not in sys.stdlib_module_names


def _statements(tree: ast.Module) -> list[ast.AST]:
    """Like `ast.walk`, but it does not enter expressions, which are most of a tree."""
    kinds = ast.stmt | ast.excepthandler | ast.match_case
    found: list[ast.AST] = [tree]
    for node in found:  # the list grows
        found += [child for child in ast.iter_child_nodes(node) if isinstance(child, kinds)]
    return found


def _imports(tree: ast.Module, package: str | None) -> Iterator[str]:
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _definitions(tree: ast.Module) -> Checksums:
    """Comments, docstrings, layout and the script's `__main__` block do not count."""
    has_docstring = ast.Module | ast.ClassDef | ast.FunctionDef
    for node in _statements(tree):
        if isinstance(node, has_docstring) and ast.get_docstring(node) is not None:
            del node.body[0]
    texts: dict[str, str] = {}

    def add(body: Sequence[ast.AST], prefix: str, rest: str) -> None:
        for node in body:
            if isinstance(node, ast.ClassDef):
                name = prefix + node.name
                add([*node.decorator_list, *node.bases, *node.body], f"{name}.", name)
            elif not (text := ast.unparse(node)).startswith("if __name__ == '__main__':"):
                name = prefix + node.name if isinstance(node, ast.FunctionDef) else rest
                texts[name] = texts.get(name, "") + text

    add(tree.body, "", "the top level")
    return {name: _checksum(text.encode(errors="replace")) for name, text in texts.items()}


def _inspect(
    holder: Any, path: str, held: Checksums, files: list[Iterator[tuple[str, str]]], is_root: bool
) -> None:
    own = {**_used_by_getitem(holder), **attributes(holder)}
    values = {key: value for key, value in own.items() if not _SCRATCH.search(key)}
    if is_root and isinstance(holder, list | tuple):
        held[path] = _checksum(_content(holder, _MAX_VALUES))
    holds_samples = is_root or isinstance(holder, Sized | torch.utils.data.Dataset)
    places = {k: os.fspath(v) for k, v in values.items() if isinstance(v, str | os.PathLike)}
    roots = ["", *places.values()]
    names_files = False
    for key, value in values.items():
        is_about_labels = _ABOUT_LABELS.search(key)
        if hasattr(value, "to_numpy") and _is_table(value):
            value = value.to_numpy()
        if not (holds_samples or is_about_labels):
            continue
        if is_about_labels and isinstance(value, int | float):
            held[f"{path}.{key}"] = str(value)
        elif _is_table(value) or isinstance(value, list | tuple | dict):
            is_array = isinstance(value, np.ndarray | torch.Tensor)
            if is_array and value.ndim == 0:
                continue
            per_sample = isinstance(holder, Sized) and len(value) == len(holder)
            if is_array or per_sample or is_about_labels or key == "tensors" or len(value) > 16:
                held[f"{path}.{key}"] = _checksum(_content(value, _MAX_VALUES))
                if not isinstance(value, dict) and len(value) and _paths_in(value[0]):
                    names_files = True
                    files.insert(0 if is_about_labels else len(files), _listed(value, roots, key))
    for key, place in places.items() if holds_samples else ():
        if not names_files or _ABOUT_LABELS.search(key) or _DATA_FILE.search(place):
            files.append(_under(place, key))


def _used_by_getitem(holder: Any) -> dict[str, Any]:
    """The globals about labels and the paths that a dataset's own code names."""
    method = getattr(type(holder), "__getitem__", None)
    if not isinstance(method, FunctionType) or not _is_users(sys.modules.get(method.__module__)):
        return {}
    code, known = method.__code__, {**method.__globals__, **vars(type(holder))}
    texts = [text for text in code.co_consts if isinstance(text, str) and len(text) < 200]
    paths = [
        t for t in texts if _DATA_FILE.search(t) or (t.endswith("/") and _ABOUT_LABELS.search(t))
    ]
    names = [name for name in code.co_names if name in known and _ABOUT_LABELS.search(name)]
    return {name: known[name] for name in names} | {path: path for path in paths}


def _is_table(value: Any) -> bool:
    is_known = type(value).__name__ in ("PackedStrings", "DataFrame", "Series")
    return is_known or isinstance(value, np.ndarray | torch.Tensor)


def _spaced(count: int, most: int) -> range:
    return range(0, count, -(-count // max(most, 1)) or 1)


def _content(value: Any, budget: int, depth: int = 0) -> bytes:
    if type(value) in (int, float):  # first, since most values are
        return str(value).encode()
    if isinstance(value, str | os.PathLike):  # the data may have moved
        return os.path.basename(value).encode(errors="replace")
    if isinstance(value, int | float | np.generic):
        return str(value).encode()
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if is_numeric or isinstance(value, torch.Tensor):
        return _numbers(value, budget * _MAX_BYTES // _MAX_VALUES)
    if isinstance(value, Mapping):
        value = list(islice(value.items(), max(budget // 4, 16)))
    if depth > 6 or not (isinstance(value, list | tuple) or _is_table(value)):
        return b""
    most = budget // _weight(value[0]) if len(value) and budget > 16 else 0
    places = _spaced(len(value), max(most, 16))
    share = max(budget // max(len(places), 1), 1)
    parts = [_content(value[place], share, depth + 1) for place in places]
    return b"%d %d" % (len(value), zlib.crc32(b",".join(parts)))


def _weight(entry: Any, depth: int = 0) -> int:
    """About how much work one entry is, where a number is 1."""
    if isinstance(entry, Mapping):
        entry = list(islice(entry.items(), 16))
    if isinstance(entry, list | tuple) and depth < 6:
        return 2 + sum(_weight(part, depth + 1) for part in entry[:16])
    return 1 if isinstance(entry, int | float) else 4


def _numbers(array: Any, most_bytes: int) -> bytes:
    if isinstance(array, np.memmap):  # a read may hang: its file is compared in a thread
        return b""
    while array.nbytes > most_bytes and array.ndim:
        rows = len(array) * most_bytes // array.nbytes
        array = array[:: _spaced(len(array), rows).step] if rows else array[0]
    if isinstance(array, torch.Tensor):
        array = array.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return b"%d" % zlib.crc32(np.ascontiguousarray(array).tobytes())


def _paths_in(entry: Any) -> list[str]:
    entry = list(entry.values()) if isinstance(entry, Mapping) else entry
    parts = entry[:8] if isinstance(entry, list | tuple) else [entry]
    texts = [os.fspath(part) for part in parts if isinstance(part, str | os.PathLike)]
    return [text for text in texts if _DATA_FILE.search(text)]


def _listed(column: Any, roots: list[str], key: str) -> Iterator[tuple[str, str]]:
    for index in _spaced(len(column), _MAX_FILES):
        for place, name in enumerate(_paths_in(column[index])):
            # A name may stand for an image in one folder, and for its mask in another.
            for number, file in enumerate(dict.fromkeys(os.path.join(r, name) for r in roots)):
                yield f"{os.path.basename(name)} ({key} {index}.{place}.{number})", file


def _under(place: str, key: str) -> Iterator[tuple[str, str]]:
    """The file itself, or the data files in the folder, unless that is the project's own."""
    if _DATA_FILE.search(place):
        yield f"{os.path.basename(place)} ({key})", place
    if Path.cwd().is_relative_to(os.path.realpath(place)):
        return
    for folder, inner, names in islice(os.walk(place), _MAX_FILES):
        is_run = "run.json" in names
        inner[:] = sorted(n for n in inner if not (is_run or n[0] == "." or _SCRATCH.search(n)))
        inner.sort(key=lambda name: not _ABOUT_LABELS.search(name))
        for name in sorted(filter(_DATA_FILE.search, [] if is_run else names)):
            file = os.path.join(folder, name)
            yield f"{os.path.relpath(file, place)} ({key})", file


def _read_all(groups: list[Iterator[tuple[str, str]]], found: Checksums) -> None:
    for group in groups:
        spent, count = 0, 0
        with contextlib.suppress(Exception):
            for label, path in group:
                if spent > _MAX_BYTES or count >= _MAX_FILES or not groups:
                    break
                if os.path.isfile(path):
                    with open(path, "rb") as file:
                        content = file.read(_MAX_BYTES // 2)
                    found[label] = f"{os.path.getsize(path)} {_checksum(content)}"
                    spent, count = spent + len(content), count + 1


def _checksum(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"
