"""The layers, the public names, and the commands that must stay free of torch."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = "errors wording config rundir watch process doctor distributed data checkpoint report optim engine launch vision cli"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; "


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_those_above_it():
    layers, package, checked = LAYERS.split(), ROOT / "robusttrain", 0
    for file in package.rglob("*.py"):
        own = file.relative_to(package).parts[0].removesuffix(".py")
        if own in ("__init__", "__main__", "recipes") or "templates" in file.parts:
            continue
        for name in imports_of(file):
            top, _, rest = name.partition(".")
            if top == "robusttrain" and rest not in ("", "__version__"):
                assert rest.split(".")[0] in layers[: layers.index(own) + 1], f"{file}: {name}"
                checked += 1
    assert checked > 100


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.py")), ids=lambda file: file.stem)
def test_recipes_use_public_names_only(recipe):
    ours = [name.rpartition(".") for name in imports_of(recipe) if name.startswith("robusttrain")]
    assert ours
    for module, _, name in ours:
        assert module in ("robusttrain", "robusttrain.vision")
        assert name in importlib.import_module(module).__all__


def test_the_upper_layers_load_without_torch():
    files = [f for name in LAYERS.split()[1:4] for f in ROOT.glob(f"robusttrain/{name}/*.py")]
    modules = ", ".join(f"robusttrain.{file.parent.name}.{file.stem}" for file in files)
    subprocess.run([sys.executable, "-c", f"{WITHOUT_TORCH}import {modules}"], check=True)


def test_help_and_status_need_no_torch(clean):
    for arguments, said in ((["--help"], "doctor"), (["status", clean.run], "inished")):
        code = f"{WITHOUT_TORCH}from robusttrain.cli.main import main; sys.exit(main())"
        command = [sys.executable, "-c", code, *arguments]
        assert said in subprocess.run(command, capture_output=True, text=True, check=True).stdout
