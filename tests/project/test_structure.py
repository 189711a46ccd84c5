"""The layers, the absence of import circles, and the parts that must stay free of torch."""

import ast
import graphlib
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = (
    "wording errors config rundir watch process doctor distributed data checkpoint report optim "
    "state engine launch trainer vision verify cli"
)
# The modules directly under vision/ come first. The tasks share a rank, and not each other's code,
# except that detection in clips builds on detection.
VISION_LAYERS = {"datasets": 1, "detection": 2, "segmentation": 2, "temporal": 3, "deploy": 4}
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; "
SOURCES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.glob("robusttrain/**/*.py")
    if "templates" not in file.parts
}
# They only export the public names, on first use.
FACADES = ("robusttrain", "robusttrain.vision")


def nodes_of(file):
    return ast.walk(ast.parse(file.read_text("utf-8")))


def imports_of(file):
    """Wherever they stand: in functions and under TYPE_CHECKING too."""
    for node in nodes_of(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file}: a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def dependencies(module):
    """Our modules that it imports, or that it names in a string for a later import."""
    file = SOURCES[module]
    texts = [n.value for n in nodes_of(file) if isinstance(n, ast.Constant)]
    named = {text.partition(":")[0] for text in texts if isinstance(text, str)}
    imported = set()
    for name in imports_of(file):
        parent = name.rpartition(".")[0]
        if parent in FACADES and name not in SOURCES and not name.endswith("__version__"):
            pytest.fail(f"{module} imports {name} through the public facade")
        imported.add(name if name in SOURCES else parent)
    return (imported | named) & SOURCES.keys() - {module, *FACADES}


@pytest.fixture(scope="module")
def graph():
    return {module: dependencies(module) for module in SOURCES if module not in FACADES}


def test_each_layer_imports_only_from_those_above_it(graph):
    layers, checked = [*LAYERS.split(), "recipes", "__main__"], 0
    for module, needed in graph.items():
        for name in needed:
            assert name.split(".")[1] in layers[: layers.index(module.split(".")[1]) + 1], (
                f"{module} imports {name}"
            )
            checked += 1
    assert checked > 100


def test_the_layers_inside_vision(graph):
    vision = {module: module.split(".")[2] for module in graph if ".vision." in module}
    assert set(vision.values()) > set(VISION_LAYERS)
    for module, own in vision.items():
        for other in (vision[name] for name in graph[module] if name in vision):
            is_above = VISION_LAYERS.get(other, 0) < VISION_LAYERS.get(own, 0)
            assert is_above or other == own or other not in VISION_LAYERS, f"{module}: {other}"


def test_no_files_import_each_other_in_a_circle(graph):
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_no_module_touches_the_private_fields_of_another():
    def private_attributes(file):
        attributes = (node for node in nodes_of(file) if isinstance(node, ast.Attribute))
        return [node for node in attributes if node.attr[0] == "_" and node.attr[-1] != "_"]

    def is_on_self(node):
        return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")

    used = {file: private_attributes(file) for file in SOURCES.values()}
    defined = {
        file: {node.attr for node in nodes if is_on_self(node)} for file, nodes in used.items()
    }
    # Not the private fields of torch, which has no public way to some of what we need.
    ours = set().union(*defined.values()) - {"_parameters", "_buffers", "_groups"}
    assert "_runtime" in ours
    for file, nodes in used.items():
        for node in nodes:
            assert node.attr in defined[file] or node.attr not in ours, f"{file}:{node.lineno}"


def test_no_two_classes_share_a_name():
    classes = (n for file in SOURCES.values() for n in nodes_of(file) if type(n) is ast.ClassDef)
    names = [node.name for node in classes]
    assert {name for name in names if names.count(name) > 1} == set()


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.py")), ids=lambda file: file.stem)
def test_recipes_use_public_names_only(recipe):
    ours = [name.rpartition(".") for name in imports_of(recipe) if name.startswith("robusttrain")]
    assert ours
    for module, _, name in ours:
        assert module in FACADES
        assert name in importlib.import_module(module).__all__


def test_the_upper_layers_and_the_supervisor_load_without_torch():
    layers = ("config", "rundir", "watch", "process")
    modules = [name for name in SOURCES if name.partition(".")[2].startswith(layers)]
    code = f"{WITHOUT_TORCH}import robusttrain.launch.supervisor, {', '.join(modules)}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_help_and_status_need_no_torch(clean):
    for arguments, said in ((["--help"], "doctor"), (["status", clean.run], "inished")):
        code = f"{WITHOUT_TORCH}from robusttrain.cli.main import main; sys.exit(main())"
        command = [sys.executable, "-c", code, *arguments]
        assert said in subprocess.run(command, capture_output=True, text=True, check=True).stdout
