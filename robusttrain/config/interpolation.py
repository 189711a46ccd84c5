"""Resolve `${section.key}` and `${oc.env:NAME}` with OmegaConf, within a size limit."""

import re
from collections.abc import Iterator
from typing import Any

from robusttrain.config.schema import Origin, Source
from robusttrain.errors import ConfigError

MAX_CHARACTERS = 100_000
_EXPRESSION = re.compile(r"(?<!\\)\$\{([^{}]*)\}")


def resolve(tree: dict[str, Any], defaults: dict[str, Any], source: Source) -> None:
    """Resolve `tree` in place. Values from the environment are noted, so they are not saved."""
    pending = [slot for slot in _slots(tree, "") if _has_expression(slot[1][slot[2]])]
    if not pending:
        return
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    known = {key: holder[name] for part in (defaults, tree) for key, holder, name in _slots(part)}
    sizes: dict[str, tuple[int, bool]] = {}
    for key, holder, name in pending:
        origin = source.origins.get(key, Origin(source.name))
        try:
            size, from_environment = _measure(key, known, sizes, ())
            if size > MAX_CHARACTERS:
                raise ValueError(f"it expands to more than {MAX_CHARACTERS:,} characters")
            written = holder[name]
            scope = OmegaConf.create()
            for needed in _closure(key, known):
                OmegaConf.update(scope, needed, known[needed], force_add=True)
            value = OmegaConf.select(scope, key)
            holder[name] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
        except (OmegaConfBaseException, ValueError) as error:
            raise ConfigError(
                f"{origin.place}: {key} cannot be resolved: {str(error).splitlines()[0]}. "
                "Write ${section.key} for a key that exists, or ${oc.env:NAME} for a variable "
                "that is set."
            ) from None
        source.origins[key] = Origin(origin.place)
        source.origins.update({f"${{{name}}}": origin for name in references(written)})
        if from_environment:
            source.from_environment[key] = written


def is_referenced(source: Source, key: str) -> bool:
    """Whether another value was written as `${key}`."""
    return f"${{{key}}}" in source.origins


def _slots(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        key = f"{prefix}{name}"
        yield key, tree, name
        if isinstance(value, dict | list):
            yield from _slots(value, f"{key}.")


def _has_expression(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


def references(value: Any) -> list[str]:
    return [text.strip() for text in _EXPRESSION.findall(str(value))]


def _closure(key: str, known: dict[str, Any]) -> list[str]:
    found = [key]
    for name in found:
        found += [new for new in references(known[name]) if new in known and new not in found]
    return found


def _measure(
    key: str, known: dict[str, Any], sizes: dict[str, tuple[int, bool]], trail: tuple[str, ...]
) -> tuple[int, bool]:
    """The expanded length of `key`, and whether it uses an environment variable."""
    if key in trail or len(trail) > 50:
        raise ValueError(f"{key} refers to itself")
    if key not in known:
        raise ValueError(f"there is no key {key}")
    if key not in sizes:
        if "${" in _EXPRESSION.sub("", str(known[key])).replace("\\${", ""):
            raise ValueError("an expression is nested or not closed")
        size, from_environment = len(str(known[key])), False
        for name in references(known[key]):
            is_variable = name.startswith("oc.env:")
            part = (0, True) if is_variable else _measure(name, known, sizes, (*trail, key))
            size, from_environment = size + part[0], from_environment or part[1]
        sizes[key] = size, from_environment
    return sizes[key]
