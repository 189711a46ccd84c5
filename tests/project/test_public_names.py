"""Programs and stored runs depend on these names. Adding is free; removing or reordering is not."""

import ast
import json
from pathlib import Path

import public_names

import robusttrain

RELEASED = json.loads((Path(__file__).parent / "release-0.1/public-names.json").read_text())
EVENT_KINDS = """
    bad_sample checkpoint_damaged checkpoint_failed data dropped fallback fault memory notice
    out_of_memory overflow paused restart resume sample_stalled skip stall start stopped warning
    worker_restart
"""


def test_every_released_name_keeps_its_arguments_and_defaults():
    today = public_names.listing()
    lost = [
        f"{name}: {fact}"
        for name, facts in RELEASED.items()
        for fact in facts
        if fact not in today.get(name, ())
    ]
    assert not lost, "\n".join(lost)


def test_every_released_kind_of_event_is_still_in_the_source():
    files = Path(robusttrain.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert not set(EVENT_KINDS.split()) - constants
