"""Defaults and limits of the prediction settings. No torch, so the CLI can check them first."""

from robusttrain.errors import ConfigError

OVERLAP = 0.25
THRESHOLD = 0.3
_SMALLEST_TILE = 32


def validate(tile: int | None, overlap: float, threshold: float) -> None:
    if tile is not None and tile < _SMALLEST_TILE:
        raise ConfigError(f"tile is {tile}, but must be at least {_SMALLEST_TILE} pixels.")
    if not 0 <= overlap <= 0.9:
        raise ConfigError(f"overlap is {overlap:g}, but must be a fraction from 0 to 0.9.")
    if not 0 <= threshold <= 1:
        raise ConfigError(f"threshold is {threshold:g}, but must be a score from 0 to 1.")
