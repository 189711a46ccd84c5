"""Load a config from a file and overrides, validate it, and write it back out."""

import copy
import dataclasses
import enum
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from robusttrain.config import extending, interpolation
from robusttrain.config.binding import bind, refuse, stable_repr
from robusttrain.config.extending import ALTERNATIVES, ConfigFile
from robusttrain.config.locate import find_config, is_run_folder, is_shared_weights, started_in
from robusttrain.config.parsing import guess_scalar, parse_override
from robusttrain.config.schema import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, Config, Source

FORMAT_VERSION = 1


class _LooseOptions(dict[str, Any]):
    """The `options` section, before it is checked against a trainer's `Options`."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def load_config(
    path: str | os.PathLike[str] | Mapping[str, Any] | None = None, overrides: Iterable[str] = ()
) -> Config:
    """Read a YAML file (or take a mapping, or the defaults) and apply `key=value` overrides.

    The configs that it names under `extends` are merged below it.

    Raises `ConfigError`, with the place, the key and the fix. The `options` section is checked
    when a trainer is made from the result.
    """
    source = Source()
    files = _read(path, source)
    tree = plain(extending.merged(files, source.origins))  # a copy
    _apply_overrides(tree, [overrides] if isinstance(overrides, str) else overrides, source)
    defaults = plain(Config())
    extending.leave_base_run_dir(tree, files, defaults, source)
    interpolation.resolve(tree, defaults, source)
    return _build(tree, source)


def with_options(config: Config, options_class: type, trainer: str | None = None) -> Config:
    """A validated copy whose `options` is an `options_class`, with all defaults filled in."""
    source = copy.deepcopy(config.source)
    result = _build(plain(config), source)
    result.trainer = trainer or result.trainer
    result.run.dir = run_dir_of(result)
    result.options = bind(options_class, result.options, "options", source)
    train = result.train
    if train.steps is None and train.epochs is None:
        train.epochs = DEFAULT_EPOCHS
    if train.batch_size is None and train.batch_size_per_device is None:
        train.batch_size = DEFAULT_BATCH_SIZE
    return result


def plain(value: Any) -> Any:
    """A config, or part of one, as dicts, lists and scalars."""
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value) if field.init]
        return {name: plain(getattr(value, name)) for name in fields}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":
        return [plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.name
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def storable(config: Config) -> dict[str, Any]:
    """Like `plain`, but `${oc.env:NAME}` stays unresolved: its value may be a secret."""

    def masked(value: Any, key: str) -> Any:
        if key in config.source.from_environment:
            return config.source.from_environment[key]
        if isinstance(value, dict):
            return {name: masked(v, f"{key}.{name}".lstrip(".")) for name, v in value.items()}
        if isinstance(value, list):
            return [masked(item, f"{key}.{index}") for index, item in enumerate(value)]
        if isinstance(value, str):
            return value.replace("${", "\\${")
        return value if isinstance(value, int | float | None) else stable_repr(value)

    return masked(plain(config), "")


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        style = None if isinstance(guess_scalar(text), str) else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(config: Config) -> str:
    tree = {"version": FORMAT_VERSION, **storable(config)}
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _read(path: Any, source: Source) -> list[ConfigFile]:
    """The config's bases, and then the config itself."""
    if path is None or isinstance(path, Mapping):
        child = ConfigFile(source.name, None, plain(path or {}))
    else:
        child = ConfigFile.read(find_config(path), os.fspath(path))
        source.name, source.folder = child.name, str(child.folder)
    files = extending.with_bases(child)
    for file in files:
        version = file.tree.pop("version", FORMAT_VERSION)
        if version != FORMAT_VERSION:
            file.refuse("version", f"is {version!r}; this robusttrain reads {FORMAT_VERSION}.")
        if file.path and file.path.name == "config.yaml":
            if file is child:
                _point_at(file.path.parent, file.tree, source)
            elif file.run:
                _find_data(file.run, file.tree)
                _forget_defaults(file)
    if len(files) > 1:
        source.folders = extending.import_folders(files)
    return files


def _point_at(folder: Path, tree: dict[str, Any], source: Source) -> None:
    """A run's own config means the folder that it lies in, and the data that it was run on."""
    escaped = str(folder).replace("${", "\\${")
    if is_run_folder(folder):
        source.folder = str(folder.resolve())
        if isinstance(section := tree.get("run") or {}, dict):
            tree["run"] = {**section, "dir": escaped}
        _find_data(folder, tree)
    elif is_shared_weights(folder):
        source.folder = str(folder.resolve())
        if isinstance(section := tree.get("eval") or {}, dict) and not section.get("weights"):
            tree["eval"] = {**section, "weights": escaped}


def _forget_defaults(file: ConfigFile) -> None:
    """A run's config lists every key. The user has not set those that are at their default."""
    section = file.tree.get("optim")
    for name, default in plain(Config().optim).items():
        if isinstance(section, dict) and section.get(name) == default:
            file.origins.pop(f"optim.{name}", None)


def _find_data(run: Path, tree: dict[str, Any]) -> None:
    options = tree.get("options")
    for key in ("data", "val_data"):
        given = options.get(key) if isinstance(options, dict) else None
        if options and isinstance(given, dict):
            options[key] = {name: _as_found_by(run, folder) for name, folder in given.items()}
        elif options and given:
            options[key] = _as_found_by(run, given)


def _as_found_by(run: Path, given: Any) -> Any:
    if not given or not isinstance(given, str) or os.path.exists(given):
        return given
    there = os.path.join(started_in(run), given)
    return there if os.path.isdir(there) else given


def _apply_overrides(tree: dict[str, Any], overrides: Iterable[str], source: Source) -> None:
    settings = [parse_override(text, source.origins) for text in overrides]
    given = {key for key, value in settings if value is not None}
    for section, *pair in ALTERNATIVES:
        if any(f"{section}.{name}" in given for name in pair):
            tree.update(extending.without(tree, section, pair))
    for key, value in settings:
        *sections, name = key.split(".")
        holder = tree
        for section in sections:
            if holder.get(section) is None:
                holder[section] = {}
            holder = holder[section]
            if not isinstance(holder, dict):
                refuse(source, key, f"cannot be set: {section} is one value. Set it as a whole.")
        holder[name] = value


def _build(tree: dict[str, Any], source: Source) -> Config:
    config = bind(Config, tree, "", source)
    config.source = source
    if not isinstance(config.options or {}, dict):
        refuse(source, "options", "is a section. Put its keys on indented lines below it.")
    config.options = _LooseOptions(config.options or {})
    for section, first, second in ALTERNATIVES:
        if all(getattr(getattr(config, section), name) for name in (first, second)):
            problem = f"and {section}.{second} are both set. Keep one of them."
            refuse(source, f"{section}.{first}", problem)
    for tracker in ("mlflow", "wandb"):
        if str(getattr(config.log, tracker)).lower() in ("false", "no", "off"):
            setattr(config.log, tracker, None)
    if config.optim.nesterov and not config.optim.momentum:
        refuse(source, "optim.nesterov", "needs momentum. Set optim.momentum above 0.")
    if config.trainer is not None and not re.fullmatch(r".+:[\w.<>]+", config.trainer):
        problem = f"is {config.trainer!r}. Write module:Class, such as my_trainer:Segmenter."
        refuse(source, "trainer", problem)
    return config


def run_dir_of(config: Config) -> str:
    """`run.dir`, or by default a folder that is named after the config and the data."""
    if config.run.dir:
        return os.path.expanduser(config.run.dir)
    if config.source.folder:
        name = Path(config.source.name).stem
    else:
        name = re.split(r"[:.]", config.trainer or "run")[-1].lower()
    data = getattr(config.options, "data", None)
    if isinstance(data, str | Path) and "options.data" not in config.source.from_environment:
        name = "-".join([name, *re.findall(r"\w+", Path(os.path.abspath(data)).name)])
    overfit = config.data.overfit_samples  # so that the real run does not find this one
    return os.path.join("runs", name[:80] + f"-overfit-{overfit}" * bool(overfit))
