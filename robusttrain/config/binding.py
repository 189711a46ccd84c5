"""Turn plain values into typed dataclasses, or say exactly which value is wrong."""

import dataclasses
import difflib
import enum
import numbers
import operator
import os
import re
import sys
import types
import typing
from collections import abc
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from robusttrain.config.file_names import blame_locale
from robusttrain.config.parsing import COMMAND_LINE, guess_scalar
from robusttrain.config.schema import Config, Origin, Source
from robusttrain.errors import ConfigError

Section = TypeVar("Section")

_BOUNDS = {
    "min": (operator.ge, "at least"),
    "max": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    type(None): "null",
}


class _WrongType(Exception):
    pass


def refuse(source: Source, key: str, problem: str, entry: Any = None) -> NoReturn:
    """Raise a `ConfigError` that gives the place, the key, and then the cause and the fix.

    `entry` is the part of a mapping that is at fault. Another file may have added it.
    """
    origin = source.origins.get(f"{key}.{entry}") or source.origins.get(key)
    place = origin.place if origin else source.name
    if place == COMMAND_LINE:
        place = f"{source.name}, as set on {place}"
    raise ConfigError(f"{place}: {key} {problem}")


def bind(section: type[Section], values: Any, key: str, source: Source) -> Section:
    if values is None:
        values = {}
    if not isinstance(values, Mapping):
        refuse(
            source,
            key,
            f"is a section, but was given {values!r}. Put its keys on indented lines below it, "
            "with a space after each colon.",
        )
    fields = {field.name: field for field in dataclasses.fields(section) if field.init}  # type: ignore[arg-type]
    hints = _type_hints(section)
    prefix = f"{key}." if key else ""
    for name in values:
        if name not in fields:
            _refuse_unknown(prefix, str(name), values[name], list(fields), source)
    arguments = {}
    for name, field in fields.items():
        if name in values:
            arguments[name] = _bind_field(field, hints[name], values[name], prefix + name, source)
        elif field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING:
            refuse(source, prefix + name, f"has no default. Add {prefix}{name}=VALUE.")
    try:
        return section(**arguments)
    except (ValueError, AssertionError) as error:  # the user's own checks, in __post_init__
        problem = str(error) or f"{key} fails an assertion in {section.__name__}.__post_init__."
        raise ConfigError(f"{source.name}: {problem}") from None


def _type_hints(section: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(section)
    except NameError:  # a string annotation that names a local variable
        kinds = {field.name: field.type for field in dataclasses.fields(section)}
        simple = {kind.__name__: kind for kind in _NAMES}
        return {
            name: simple.get(kind, Any) if isinstance(kind, str) else kind
            for name, kind in kinds.items()
        }


def _refuse_unknown(prefix: str, name: str, value: Any, valid: list[str], source: Source) -> None:
    everywhere = [
        f"{section.name}.{field.name}"
        for section in dataclasses.fields(Config)
        if section.init and dataclasses.is_dataclass(section.type)
        for field in dataclasses.fields(section.type)
    ]
    key = prefix + name
    if isinstance(value, Mapping) and key not in source.origins:
        key = next((known for known in source.origins if known.startswith(f"{key}.")), key)
    if not prefix:
        valid = [*valid, "extends"]
    close = [prefix + match for match in difflib.get_close_matches(name, valid, 1, 0.7)]
    close += [known for known in everywhere if known.endswith(f".{name}")]
    close += difflib.get_close_matches(key, everywhere, 1, 0.75)
    if name == "extends":
        fix = "Write `extends: base.yaml` in a config file, on a line that is not indented."
    elif "." in name and name in everywhere:
        fix = "In a file, write the section on one line and its key indented on the next."
    elif ":" in name or "：" in name:
        fix = "Write a plain colon and a space after the key."
    elif close:
        fix = f"Did you mean {close[0]}?"
    else:
        fix = f"The keys here are: {', '.join(valid)}." if valid else "This trainer has no options."
    refuse(source, key, f"is not a known key. {fix}")


def _bind_field(field: Any, kind: Any, value: Any, key: str, source: Source) -> Any:
    if value is None and field.default is None:
        return None
    try:
        result = _convert(kind, value, key, source)
    except _WrongType:
        # Each rank, and each resume, validates the config again with its defaults filled in.
        # Accept a default that YAML cannot express, such as `math.inf` or `nn.ReLU`.
        default = field.default_factory() if callable(field.default_factory) else field.default
        if _spelling(value) == _spelling(default):
            return default
        shown = "empty" if value is None else repr(value)[:80]
        problem = f"must be {_describe(kind)}, but is {shown}. Change it or remove it."
        refuse(source, key, problem, _wrong_entry(kind, value, key, source))
    items = result if isinstance(result, list | tuple) else [result]
    for name, number in result.items() if isinstance(result, dict) else enumerate(items):
        for bound, (holds, words) in _BOUNDS.items():
            limit = field.metadata.get(bound)
            if limit is not None and type(number) in (int, float) and not holds(number, limit):
                refuse(source, key, f"must be {words} {limit}, but is {number}. Change it.", name)
    if field.metadata.get("folder") and isinstance(result, dict):
        return {
            n: type(v)(_existing_folder(str(v), f"{key}.{n}", source)) for n, v in result.items()
        }
    if field.metadata.get("folder") and result is not None:
        return type(result)(_existing_folder(str(result), key, source))
    return result


def _wrong_entry(kind: Any, value: Any, key: str, source: Source) -> Any:
    for name, item in value.items() if isinstance(value, Mapping) else ():
        try:
            _convert(kind, {name: item}, key, source)
        except _WrongType:
            return name
    return None


def _spelling(value: Any) -> str:
    if isinstance(value, list | tuple):
        return str([_spelling(item) for item in value])
    return (value if isinstance(value, str) else stable_repr(value)).replace(".inf", "inf")


def stable_repr(value: Any) -> str:
    """`repr` without memory addresses, which differ between processes."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _existing_folder(text: str, key: str, source: Source) -> str:
    path = os.path.expanduser(text)
    fix = f"Set {key} to the folder that holds your images and labels."
    try:
        empty = all(name.startswith(".") for name in os.listdir(path))
    except NotADirectoryError:
        empty = not os.path.isfile(path)
    except FileNotFoundError:
        where = "" if os.path.isabs(path) else f" (looked in {os.getcwd()})"
        refuse(source, key, f"is '{text}', which does not exist{where}. {fix}")
    except (OSError, ValueError) as error:
        blame_locale(error, path)
        refuse(source, key, f"is '{text}', which cannot be read ({error}). {fix}")
    if empty:
        refuse(source, key, f"is '{text}', which is empty. {fix}")
    return path


def _convert(kind: Any, value: Any, key: str, source: Source) -> Any:
    container, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return value
    if container in (typing.Union, types.UnionType):
        return _convert_union(parts, value, key, source)
    if container is Literal:
        for choice in sorted(parts, key=lambda choice: repr(choice) != repr(value)):
            if str(choice).lower() == str(value).lower():
                return choice
        raise _WrongType
    if dataclasses.is_dataclass(kind):
        return bind(kind, value, key, source)  # type: ignore[arg-type]
    if container in (list, tuple, abc.Sequence):
        if not isinstance(value, list | tuple):
            raise _WrongType
        fixed = container is tuple and parts and parts[-1] is not Ellipsis
        kinds = parts if fixed else (parts[:1] or (Any,)) * len(value)
        if len(kinds) != len(value):
            raise _WrongType
        items = [_convert(kinds[i], item, f"{key}.{i}", source) for i, item in enumerate(value)]
        return tuple(items) if container is tuple else items
    if container in (dict, abc.Mapping):
        return _convert_mapping(parts or (Any, Any), value, key, source)
    return _convert_scalar(kind, value, source.origins.get(key))


def _convert_union(choices: tuple[Any, ...], value: Any, key: str, source: Source) -> Any:
    def fit(choice: Any) -> int:
        # Almost any value converts to `str`, so try that last unless the value is a `str`.
        return 0 if choice is type(value) else 2 if choice in (str, Path) else 1

    for choice in sorted(choices, key=fit):
        try:
            return _convert(choice, value, key, source)
        except _WrongType:
            continue
    raise _WrongType


def _convert_mapping(kinds: tuple[Any, ...], value: Any, key: str, source: Source) -> Any:
    if not isinstance(value, Mapping):
        raise _WrongType
    result = {}
    spelled: dict[Any, Any] = {}
    for name, item in value.items():
        try:
            converted = _convert(kinds[1], item, f"{key}.{name}", source)
        except _WrongType:
            origin = source.origins.get(f"{key}.{name}")
            if item is None and origin and origin.text:  # `null` takes out an entry of a base
                continue
            if not isinstance(item, Mapping):
                raise
            # `train.freeze.backbone.layer1=2` names one module, not two levels.
            flat = {f"{name}.{inner}": leaf for inner, leaf in item.items()}
            result.update(_convert_mapping(kinds, flat, key, source))
        else:
            meant = _convert(kinds[0], name, "", source)
            if spelled.setdefault(meant, name) != name:
                problem = f"is given twice, also as {spelled[meant]}. Keep one of the two."
                refuse(source, f"{key}.{name}", problem)
            result[meant] = converted
    return result


def _convert_scalar(kind: Any, value: Any, origin: Origin | None) -> Any:
    if kind in (str, Path) and value is not None:
        if origin and origin.text and not isinstance(value, str):
            written = guess_scalar(origin.text)
            if written == value or (isinstance(written, str) and isinstance(value, list)):
                return kind(origin.text)
        if isinstance(value, str | os.PathLike | int | float):
            return kind(str(value))
    elif kind is bool:
        if str(value).lower() in _SWITCHES:
            return _SWITCHES[str(value).lower()]
    elif kind in (int, float):
        number: Any = guess_scalar(value) if isinstance(value, str) else value
        is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
        if (
            is_number
            and abs(number) <= sys.float_info.max
            and (kind is float or number == int(number))
        ):
            return kind(number)
    elif isinstance(kind, enum.EnumMeta):
        member: Any
        for member in kind:
            if value in (member, member.name, member.value):
                return member
    elif isinstance(kind, type) and isinstance(value, kind):
        return value
    raise _WrongType


def _describe(kind: Any) -> str:
    container, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if container in (typing.Union, types.UnionType):
        return " or ".join(_describe(part) for part in parts)
    if container is Literal or isinstance(kind, enum.EnumMeta):
        choices = [str(part) for part in parts or kind.__members__]
        return choices[0] if len(choices) == 1 else f"one of {', '.join(choices)}"
    if container in (list, tuple, abc.Sequence):
        count = f" of {len(parts)}" if container is tuple and Ellipsis not in parts else ""
        return f"a list{count} in brackets" + (f", each {_describe(parts[0])}" if parts else "")
    if container in (dict, abc.Mapping):
        return "a mapping, {name: value}" + (f", each value {_describe(parts[1])}" if parts else "")
    return _NAMES.get(kind, getattr(kind, "__name__", str(kind)))
