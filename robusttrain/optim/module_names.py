"""Resolve the module names that a config gives."""

import difflib
from collections.abc import Iterable

from torch import nn

from robusttrain.errors import ConfigError


def modules_named(
    model: nn.Module, names: Iterable[str], key: str, or_parameters: bool = False
) -> list[str]:
    """Full paths for `names`. One that is not a full path matches at any depth."""
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    paths += [path for path, _ in model.named_parameters(remove_duplicate=False) if or_parameters]
    found = []
    for name in names:
        matches = [name] if name in paths else [p for p in paths if p.endswith(f".{name}")]
        if not matches:
            close = difflib.get_close_matches(name, paths, 3) or [p for p in paths if "." not in p]
            raise ConfigError(
                f"{key} names '{name}', which is not a module of the model. "
                f"Try one of: {', '.join(close[:12])}."
            )
        found += matches
    return found
