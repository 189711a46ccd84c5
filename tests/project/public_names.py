"""Lists what programs and stored runs depend on, as facts about each name.

Run it with a release on PYTHONPATH to print that release's listing.
"""

import argparse
import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import robusttrain
from robusttrain import errors
from robusttrain.cli.main import main

RECIPES = [f"robusttrain.recipes.{name}" for name in ("deeplab", "detector", "rtdetr")]
MODULES = ["robusttrain", "robusttrain.vision", *RECIPES]
SPECIAL_METHODS = ("__init__", "__call__", "__len__", "__getitem__", "__iter__")
STORED_CLASSES = ("Progress", "FirstStart", "Purpose", "Phase", "Ending")


def listing():
    return dict(sorted([*python_names(), *config_keys(), *commands(), *stored_names()]))


def python_names():
    modules = [importlib.import_module(name) for name in MODULES]
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    names = {value: name for name, value in public.items()}
    for name, value in public.items():
        yield from class_facts(name, value, names) if is_class(value) else [(name, facts(value))]


def class_facts(name, cls, public_names):
    bases = [
        public_names.get(base, base.__name__)
        for base in cls.__mro__[1:-1]
        if base in public_names or not is_ours(base)
    ]
    yield name, ["class", *(f"derives from {base}" for base in bases)]
    fields = [field.name for field in dataclass_fields(cls) if not field.name.startswith("_")]
    yield from ((f"{name}.{field}", ["field"]) for field in fields)
    members = {key for base in cls.__mro__ if is_ours(base) for key in vars(base)}
    for key in members - set(fields):
        if key.startswith("_") and key not in SPECIAL_METHODS:
            continue
        member = inspect.getattr_static(cls, key)
        if is_class(member):
            yield from class_facts(f"{name}.{key}", member, public_names)
        else:
            yield f"{name}.{key}", facts(member)
    if ".Options" in name and dataclasses.is_dataclass(cls):
        yield f"{name}()", defaults(cls())


def facts(value):
    if isinstance(value, staticmethod | classmethod):
        return [type(value).__name__, *parameters(value.__func__)]
    if inspect.isfunction(value):
        return ["function", *parameters(value)]
    return ["attribute", f"= {value!r}"] if isinstance(value, int | tuple) else ["attribute"]


def parameters(function):
    """A new optional parameter at the end adds a fact. Any other change removes one."""
    required = 0
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield each.kind.description
            continue
        place = {each.KEYWORD_ONLY: "keyword", each.POSITIONAL_ONLY: f"only {position}"}
        default = "" if each.default is each.empty else f"={shown(each.default)}"
        required += not default
        yield f"{place.get(each.kind, position)}: {each.name}{default}"
    yield f"{required} required"


def defaults(section):
    values = {field.name: getattr(section, field.name) for field in dataclass_fields(section)}
    return [f"{key}={shown(value)}" for key, value in values.items()]


def config_keys():
    config = robusttrain.load_config()
    for field in dataclass_fields(config):
        value = getattr(config, field.name)
        if field.init:
            yield f"config {field.name}", defaults(value) or [f"= {value!r}"]


def commands():
    (choice,) = (action for action in parser_of()._actions if action.choices)
    for words in [[], *([name] for name in choice.choices)]:
        command, found = " ".join(["command robusttrain", *words]), parser_of(*words)._actions
        positional = [action for action in found if not action.option_strings]
        yield (
            command,
            [f"{sum(action.required for action in found if action.nargs != '*')} required"],
        )
        for position, action in enumerate(positional if words else ()):
            yield f"{command} argument {position}", argument_facts(action)
        for action in found:
            yield from (
                (f"{command} {flag}", argument_facts(action)) for flag in action.option_strings
            )
    yield "exit statuses", [f"{k}={v}" for k, v in vars(errors).items() if k.startswith("EXIT_")]


def argument_facts(action):
    choices = [f"may be {choice}" for choice in action.choices or ()]
    return [f"nargs={action.nargs}", f"default={action.default!r}", *choices]


def parser_of(*words):
    patch = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with patch as print_help, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    return print_help.call_args.args[0]


def stored_names():
    """The classes are found by name, so that they may move between modules."""
    package = Path(robusttrain.__file__).parent
    for file in package.rglob("*.py"):
        module = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        for name in re.findall(r"^class (\w+)", file.read_text("utf-8"), re.MULTILINE):
            if name not in STORED_CLASSES:
                continue
            cls = getattr(importlib.import_module(module), name)
            if issubclass(cls, enum.Enum):
                yield f"stored {name}", [f"{member.name}={member.value}" for member in cls]
            elif dataclasses.is_dataclass(cls):
                yield f"stored {name}", [field.name for field in dataclasses.fields(cls)]


def dataclass_fields(value):
    return dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()


def shown(value):
    if dataclasses.is_dataclass(value):
        return type(value).__name__
    return "a function" if callable(value) else repr(value)


def is_class(value):
    return isinstance(value, type)


def is_ours(cls):
    return cls.__module__.startswith("robusttrain")


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(found)}" for name, found in listing().items())
    print("{", ",\n".join(lines), "}", sep="\n")
