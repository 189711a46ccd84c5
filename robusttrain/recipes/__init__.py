"""The recipes. A wheel carries them here; a checkout keeps them in its top-level recipes/."""

from pathlib import Path

_checkout = Path(__file__).resolve().parents[2]
if not any(Path(__file__).parent.glob("[a-z]*.py")):
    __path__.append(str(_checkout / "recipes"))
