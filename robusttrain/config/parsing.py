"""Read YAML and `key=value` into plain values, remembering where each was written.

YAML 1.1's implicit types are not used: the schema decides whether `no`, `010` or `1.10` is text.
"""

import re
from typing import Any

import yaml

from robusttrain.config.schema import Origin
from robusttrain.errors import ConfigError

MAX_VALUES = 100_000
MAX_DEPTH = 32
COMMAND_LINE = "the command line"

_WINDOWS_FIX = "Put a Windows path in single quotes, or write it with forward slashes."
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,40}(?<!_)")
_FLOAT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


def guess_scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if _FLOAT.fullmatch(text) else text


def parse_yaml(text: str, name: str, origins: dict[str, Origin]) -> dict[str, Any]:
    # Text pasted from a web page or typed with an input method brings spaces that YAML rejects.
    text = re.sub(r"(?m)(^|(?<=:))[ \u00a0\u3000]+", lambda m: " " * len(m[0]), text)
    text = re.sub(r"(?m)[ \t]+$", "", text)
    try:
        node = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ConfigError(_explain_yaml_error(error, text, name)) from None
    except RecursionError:
        raise ConfigError(f"{name}: is nested more than {MAX_DEPTH} levels deep.") from None
    if node is None:
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise ConfigError(
            f"{name}: a config is a list of `key: value` lines, such as `trainer: my:Trainer`, "
            "with a plain colon and a space after each key."
        )
    return _Converter(name, origins).convert(node, "", 0)


def parse_override(text: str, origins: dict[str, Origin]) -> tuple[str, Any]:
    key, equals, written = text.partition("=")
    key, written = key.strip(), written.strip()
    if not equals or not all(key.split(".")) or key.startswith("-"):
        raise ConfigError(
            f"{COMMAND_LINE}: {text!r} is not a setting. Write key=value, such as optim.lr=0.01, "
            'and put quotes around a value with spaces: "options.data=my folder".'
        )
    value = guess_scalar(written)
    if written[:1] in ("[", "{", '"', "'"):
        try:
            node = yaml.compose(written, Loader=yaml.SafeLoader)
            assert node is not None
            value = _Converter(COMMAND_LINE, origins).convert(node, key, 0)
        except (yaml.YAMLError, RecursionError):
            value = written
    origins[key] = Origin(COMMAND_LINE, None if isinstance(value, str) else written)
    return key, value


class _Converter:
    def __init__(self, name: str, origins: dict[str, Origin]) -> None:
        self.name = name
        self.origins = origins
        self.values_seen = 0

    def place(self, node: yaml.Node) -> str:
        if self.name == COMMAND_LINE:
            return self.name
        return f"{self.name}, line {node.start_mark.line + 1}"

    def convert(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.values_seen += 1
        if self.values_seen > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(
                f"{self.name}: has more than {MAX_VALUES:,} values or {MAX_DEPTH} levels. "
                "Look for an alias (*name) that repeats itself."
            )
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise ConfigError(f"{self.place(node)}: {key} has a YAML tag. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self.convert_mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self.convert(item, f"{key}.{index}", depth + 1) for index, item in items]
        if re.match(r"[A-Za-z]:[\0-\x1f\x85\xa0]", node.value):  # "C:\new" is valid YAML
            raise ConfigError(f"{self.place(node)}: {key} has a backslash escape. {_WINDOWS_FIX}")
        self.origins[key] = Origin(self.place(node), node.value)
        return node.value if getattr(node, "style", None) else guess_scalar(node.value)

    def convert_mapping(self, node: yaml.MappingNode, key: str, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            if not isinstance(name, str):
                raise ConfigError(f"{self.place(name_node)}: a key must be one word.")
            if name == "<<":
                parents = value_node.value if value_node.id == "sequence" else [value_node]
                for parent in parents:
                    if parent.id != "mapping":
                        raise ConfigError(f"{self.place(name_node)}: << needs a section.")
                    inherited = {**self.convert(parent, key, depth + 1), **inherited}
                continue
            path = f"{key}.{name}" if key else name
            if name in own:
                raise ConfigError(
                    f"{self.place(name_node)}: {path} is given twice. Keep one of the two."
                )
            self.origins[path] = Origin(self.place(name_node))
            own[name] = self.convert(value_node, path, depth + 1)
        return {**inherited, **own}


def _explain_yaml_error(error: yaml.YAMLError, text: str, name: str) -> str:
    marks = [getattr(error, field, None) for field in ("context_mark", "problem_mark")]
    lines = text.split("\n")
    numbers = sorted({min(mark.line, len(lines) - 1) for mark in marks if mark})
    if not numbers:
        return f"{name}: is not valid YAML: it holds a control character. Save it as plain text."
    nearby = "\n".join([*lines[max(numbers[-1] - 1, 0) : numbers[-1] + 1], lines[numbers[0]]])
    if "\t" in nearby:
        fix = "Indent with spaces, not tabs."
    elif "：" in nearby:
        fix = "Replace the full-width colon (：) with a plain colon and a space."
    elif "escape" in str(error):
        fix = _WINDOWS_FIX
    elif "```" in nearby:
        fix = "Remove the ``` lines: they belong to the page that this was copied from."
    else:
        fix = "Check the indentation, the space after each colon, and that brackets close."
    shown = [number for number in numbers if lines[number].strip()] or numbers
    quoted = "".join(f"\n  {number + 1} | {lines[number][:120]}" for number in shown)
    problem = getattr(error, "problem", "unreadable")
    return f"{name}, line {shown[-1] + 1}: is not valid YAML ({problem}).{quoted}\n{fix}"
