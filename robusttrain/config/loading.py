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

from robusttrain.config import interpolation
from robusttrain.config.binding import bind, refuse, stable_repr
from robusttrain.config.locate import find_config, is_run_folder, is_shared_weights, started_in
from robusttrain.config.parsing import guess_scalar, parse_override, parse_yaml
from robusttrain.config.schema import DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, Config, Source
from robusttrain.config.text import read_text
from robusttrain.errors import ConfigError, DataError

FORMAT_VERSION = 1
MAX_CONFIG_BYTES = 2**20
_ALTERNATIVES = (("steps", "epochs"), ("batch_size", "batch_size_per_device"))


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

    Raises `ConfigError`, with the place, the key and the fix. The `options` section is checked
    when a trainer is made from the result.
    """
    source = Source()
    tree = _read(path, source)
    version = tree.pop("version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        refuse(source, "version", f"is {version!r}; this robusttrain reads {FORMAT_VERSION}.")
    _apply_overrides(tree, [overrides] if isinstance(overrides, str) else overrides, source)
    interpolation.resolve(tree, plain(Config()), source)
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


def _read(path: Any, source: Source) -> dict[str, Any]:
    if path is None or isinstance(path, Mapping):
        return plain(path or {})
    file = find_config(path)
    source.name, source.folder = os.fspath(path), str(file.resolve().parent)
    try:
        tree = parse_yaml(read_text(file, MAX_CONFIG_BYTES), source.name, source.origins)
    except DataError as error:
        raise ConfigError(str(error)) from None
    if file.name == "config.yaml" and is_run_folder(file.parent):
        source.folder = str(file.parent.resolve())
        _point_at(file.parent, tree)
    elif file.name == "config.yaml" and is_shared_weights(file.parent):
        source.folder = str(file.parent.resolve())
        if isinstance(section := tree.get("eval") or {}, dict) and not section.get("weights"):
            tree["eval"] = {**section, "weights": str(file.parent).replace("${", "\\${")}
    return tree


def _point_at(run: Path, tree: dict[str, Any]) -> None:
    """A run's own config means the folder that it lies in, and the data that it was run on."""
    section, options = tree.get("run") or {}, tree.get("options")
    if isinstance(section, dict):
        tree["run"] = {**section, "dir": str(run).replace("${", "\\${")}
    for key in ("data", "val_data"):
        given = options.get(key) if isinstance(options, dict) else None
        if options and given and isinstance(given, str) and not os.path.exists(given):
            there = os.path.join(started_in(run), given)
            options[key] = there if os.path.isdir(there) else given


def _apply_overrides(tree: dict[str, Any], overrides: Iterable[str], source: Source) -> None:
    settings = [parse_override(text, source.origins) for text in overrides]
    given = {key for key, value in settings if value is not None}
    if isinstance(tree.get("train"), dict):
        for pair in _ALTERNATIVES:
            if any(f"train.{name}" in given for name in pair):
                tree["train"] = {k: v for k, v in tree["train"].items() if k not in pair}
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
    for first, second in _ALTERNATIVES:
        if getattr(config.train, first) and getattr(config.train, second):
            refuse(source, f"train.{first}", f"and train.{second} are both set. Keep one of them.")
    if config.eval.every_steps and config.eval.every_epochs:
        refuse(source, "eval.every_steps", "and eval.every_epochs are both set. Keep one of them.")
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
    return os.path.join("runs", name[:80])
