"""`extends:`: read a config's bases, and merge them below it. docs/config.md has the rules."""

import logging
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from robusttrain.config.binding import refuse
from robusttrain.config.interpolation import references
from robusttrain.config.locate import bundled_folder, find_config, is_run_folder, is_shared_weights
from robusttrain.config.parsing import parse_yaml
from robusttrain.config.schema import Origin, Source
from robusttrain.config.text import read_text
from robusttrain.errors import ConfigError, DataError

MAX_CONFIG_BYTES = 2**20
MAX_FILES = 32
# A config sets one key of each pair.
ALTERNATIVES = (
    ("train", "steps", "epochs"),
    ("train", "batch_size", "batch_size_per_device"),
    ("eval", "every_steps", "every_epochs"),
)


@dataclass
class ConfigFile:
    """One file's own values, or those of a mapping that was given in Python."""

    name: str
    path: Path | None
    tree: dict[str, Any]
    origins: dict[str, Origin] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, name: str) -> "ConfigFile":
        if path.suffix in (".safetensors", ".pth", ".pt", ".ckpt"):
            raise ConfigError(
                f"{name}: is a weights file, not a config. Give a config or a run there, and add "
                f"eval.weights={name} to score it, or train.init_from={name} to start from it."
            )
        origins: dict[str, Origin] = {}
        try:
            tree = parse_yaml(read_text(path, MAX_CONFIG_BYTES), name, origins)
        except DataError as error:
            raise ConfigError(str(error)) from None
        return cls(name, path, tree, origins)

    @property
    def folder(self) -> Path:
        return self.path.resolve().parent if self.path else Path.cwd()

    @property
    def run(self) -> Path | None:
        """The run folder that holds this file. It may be downloaded, so it is not trusted."""
        places = [self.path.parent.resolve(), *self.path.resolve().parents] if self.path else []
        return next((one for one in places if is_run_folder(one) or is_shared_weights(one)), None)

    def refuse(self, key: str, problem: str) -> NoReturn:
        refuse(Source(self.name, origins=self.origins), key, problem)


def with_bases(child: ConfigFile) -> list[ConfigFile]:
    """The files in the order in which they apply. A base that several files share applies once."""
    done: list[ConfigFile] = []

    def visit(file: ConfigFile, trail: list[ConfigFile]) -> None:
        trail = [*trail, file]
        for key, written in _named_bases(file):
            path = _find_base(file, key, written)
            if circle := [index for index, one in enumerate(trail) if _is_at(one, path)]:
                names = " -> ".join(one.name for one in [*trail[circle[0] :], trail[circle[0]]])
                file.refuse(key, f"makes a circle: {names}. Remove one of these links.")
            if any(_is_at(one, path) for one in done):
                continue
            if len(done) + len(trail) == MAX_FILES:
                file.refuse(key, f"brings in more than {MAX_FILES} files. Join some of them.")
            visit(ConfigFile.read(path, _shown(path)), trail)
        done.append(file)

    visit(child, [])
    return done


def merged(files: list[ConfigFile], origins: dict[str, Origin]) -> dict[str, Any]:
    """Each file on top of those before it. `origins` gets the place of each value."""
    tree: dict[str, Any] = {}
    for file in files:
        for section, *pair in ALTERNATIVES:
            if any(_value(file.tree, f"{section}.{name}") is not None for name in pair):
                tree = without(tree, section, pair)
        tree = _merge(tree, file.tree, "", file.origins, origins)
    return tree


def without(tree: dict[str, Any], section: str, names: list[str]) -> dict[str, Any]:
    if not isinstance(keys := tree.get(section), dict):
        return tree
    return {**tree, section: {name: value for name, value in keys.items() if name not in names}}


def leave_base_run_dir(
    tree: dict[str, Any], files: list[ConfigFile], defaults: dict[str, Any], source: Source
) -> None:
    """Drop an inherited `run.dir`, unless it names another folder here than in every base."""
    written, origin = _value(tree, "run.dir"), source.origins.get("run.dir")
    bases = [file for file in files[:-1] if origin and file.origins.get("run.dir") is origin]
    if not (bases and origin and written) or re.fullmatch(r"\$\{oc\.env:[^}]*}", str(written)):
        return

    def parts(values: dict[str, Any]) -> list[Any]:
        whole = _merge(defaults, values, "", {}, {})
        return [_value(whole, key) for key in references(written)]

    if all(parts(merged(files[:count], {})) != parts(tree) for count in range(1, len(files))):
        return
    tree["run"] = {**tree["run"], "dir": None}
    if not bases[0].run:
        logging.getLogger("robusttrain").warning(
            f"{origin.place}: run.dir is not inherited, so {source.name} gets a folder of its own "
            "under runs/. Set run.dir there to choose another."
        )


def import_folders(files: list[ConfigFile]) -> list[str]:
    """Where to look for the trainer's module: first beside the file that names it."""
    by_priority = sorted(files, key=lambda file: "trainer" in file.tree)
    return [str(file.run or file.folder) for file in reversed(by_priority)]


def _merge(
    base: dict[str, Any],
    own: dict[str, Any],
    prefix: str,
    own_origins: dict[str, Origin],
    origins: dict[str, Origin],
) -> dict[str, Any]:
    result = dict(base)
    for name, value in own.items():
        key = f"{prefix}{name}"
        if isinstance(base.get(name), dict):
            # A heading with nothing below it, as when its lines are commented out, changes nothing.
            if key in own_origins and value is None and not own_origins[key].text:
                continue
            if isinstance(value, dict) and (value or not prefix):
                result[name] = _merge(base[name], value, f"{key}.", own_origins, origins)
                continue
        for old in _keys_in(base[name], key) if name in base else ():
            origins.pop(old, None)
        origins.update(
            {new: own_origins[new] for new in _keys_in(value, key) if new in own_origins}
        )
        result[name] = value
    return result


def _keys_in(value: Any, key: str) -> list[str]:
    if not isinstance(value, dict | list):
        return [key]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [key, *(inner for name, item in items for inner in _keys_in(item, f"{key}.{name}"))]


def _value(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _named_bases(file: ConfigFile) -> list[tuple[str, str]]:
    """The key and the text of each base."""
    given = file.tree.pop("extends", None)
    if given is None:
        return []
    if run := file.run:
        problem = f"cannot be used inside a run folder ({run}). Move this file out of it."
        file.refuse("extends", problem)
    is_list = isinstance(given, list)
    named = (
        [(f"extends.{i}", one) for i, one in enumerate(given)] if is_list else [("extends", given)]
    )
    for key, written in named:
        if not (isinstance(written, str) and written.strip()) or "${" in written:
            fix = "Write a file's path, such as `extends: base.yaml`, or a list of them"
            file.refuse(key, f"is {written!r}. {fix}, without ${{...}}.")
    return named


def _find_base(file: ConfigFile, key: str, written: str) -> Path:
    beside = file.folder / os.path.expanduser(written)
    for path in (beside, beside / "config.yaml", Path(f"{beside}.yaml")):
        # `extends: deeplab` in one's own deeplab.yaml means the built-in config.
        if os.path.isfile(path) and (path == beside or not _is_at(file, path)):
            return path
    built_in = bundled_folder("configs")
    try:
        found = find_config(written)
    except ConfigError:
        names = ", ".join(f"configs/{one.name}" for one in sorted(built_in.glob("*.yaml")))
        fix = f"Give its path from this file's folder, or a built-in config: {names}."
    else:
        if found.resolve().parent == built_in.resolve():
            return found
        fix = f"Paths start at this file's folder: write {os.path.relpath(found, file.folder)}."
    file.refuse(key, f"names {written}, but there is no config file {_shown(beside)}. {fix}")


def _is_at(file: ConfigFile, path: Path) -> bool:
    return file.path is not None and file.path.resolve() == path.resolve()


def _shown(path: Path) -> str:
    whole = Path(os.path.abspath(path))
    return str(whole.relative_to(Path.cwd()) if whole.is_relative_to(Path.cwd()) else whole)
