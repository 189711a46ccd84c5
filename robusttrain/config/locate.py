"""Find bundled configs, and the class that a config's `trainer` names."""

import ast
import contextlib
import dataclasses
import difflib
import importlib
import importlib.machinery
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, Literal

from robusttrain.config import data_options
from robusttrain.config.binding import refuse
from robusttrain.config.parsing import COMMAND_LINE
from robusttrain.config.schema import Config
from robusttrain.errors import ConfigError

_PACKAGE = Path(__file__).resolve().parents[1]
_RECIPES = "robusttrain.recipes."


def bundled_folder(name: str) -> Path:
    """`configs` or `recipes`: inside the package in a wheel, beside it in a checkout."""
    inside = _PACKAGE / name
    return inside if any(inside.glob("[a-z]*.*")) else _PACKAGE.parent / name


def find_config(path: str | os.PathLike[str]) -> Path:
    given = Path(os.path.expanduser(path))
    if os.path.isfile(given / "config.yaml"):
        return given / "config.yaml"
    if os.path.exists(given) and not os.path.isdir(given):
        return given
    bundled = {file.name: file for file in bundled_folder("configs").glob("*.yaml")}
    if given.parent in (Path(), Path("configs")):
        for name in (given.name, f"{given.name}.yaml"):
            if name in bundled:
                return bundled[name]
    listed = ", ".join(f"configs/{name}" for name in sorted(bundled))
    raise ConfigError(f"{path}: there is no such config file. Give its path, or one of: {listed}.")


def split_entry(weights: str | os.PathLike[str]) -> tuple[Path, str]:
    """`last.pth#ema` is the entry `ema` of that file, unless a file has the whole name."""
    file, _, entry = os.fspath(weights).rpartition("#")
    is_split = os.path.isfile(file) and not os.path.exists(weights)
    return (Path(file), entry) if is_split else (Path(weights), "")


def is_run_folder(folder: str | os.PathLike[str]) -> bool:
    """By its run.json or, if that is damaged or gone, by what else only training leaves."""
    path = Path(folder)
    with contextlib.suppress(OSError):
        if marker := _marker(path):
            return "version" in marker
        has_checkpoints = any(path.glob("checkpoints/step-*.pt"))
        if (path / "run.json").is_file():
            signs = ("logs/live", "model.safetensors", ".lock")
            return has_checkpoints or any((path / sign).exists() for sign in signs)
        return has_checkpoints and _has_a_runs_config(path)
    return False


def is_shared_weights(folder: str | os.PathLike[str]) -> bool:
    """A run as people often pass it on: only its config and its weights. Nothing trains in it."""
    path = Path(folder)
    has_weights = any(os.path.exists(path / f"{name}.safetensors") for name in ("model", "best"))
    return has_weights and not is_run_folder(path) and _has_a_runs_config(path)


def _is_untrusted(folder: str | os.PathLike[str]) -> bool:
    return is_run_folder(folder) or is_shared_weights(folder)


def _has_a_runs_config(path: Path) -> bool:
    """A project may have a copy of one too, but it keeps its runs in a folder below."""
    with contextlib.suppress(OSError), (path / "config.yaml").open("rb") as file:
        is_ours = re.match(rb"version: 1\ntrainer: .*\nguards:\n", file.read(2**20), re.S)
        return bool(is_ours) and not any(path.glob("*/run.json")) and not (path / "runs").exists()
    return False


def is_from_run_folder(config: Config) -> bool:
    return bool(config.source.folder and _is_untrusted(config.source.folder))


def started_in(folder: str | os.PathLike[str]) -> str:
    """The working directory of the run's latest start, if it is known."""
    return str(_marker(Path(folder)).get("working_dir", ""))


def _marker(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "run.json").read_bytes()))
    return {}


def import_named(config: Config) -> Any:
    """Import whatever `config.trainer` names."""
    module_name, class_name = _split(config)
    file = _require_module(config, module_name)
    if not module_name.startswith(_RECIPES):
        first, last = _folders(config)
        sys.path[:0] = [folder for folder in first if folder not in sys.path]
        sys.path += [folder for folder in last if file and Path(file).is_relative_to(folder)]
    found: Any = importlib.import_module(module_name)
    for part in class_name.split("."):
        if not hasattr(found, part):
            classes = [name for name, value in vars(found).items() if hasattr(value, "build_model")]
            close = difflib.get_close_matches(part, classes, 1, 0)
            hint = f"Did you mean {close[0]}?" if close else "Name a Trainer subclass."
            refuse(config.source, "trainer", f"names {part}, which {module_name} lacks. {hint}")
        found = getattr(found, part)
    return found


def outline_options(config: Config) -> type | None:
    """A dataclass with the keys of the trainer's `Options`, read from its syntax tree.

    It lets a command refuse a typo before the slow import of torch. No code of the user's runs.
    None means that the source alone does not give the keys.
    """
    module_name, class_name = _split(config)
    file = _require_module(config, module_name)
    try:
        trainer = _classes_in(ast.parse(Path(file or "").read_bytes()))[class_name]
        return None if trainer.decorator_list else _outline(_classes_in(trainer)["Options"])
    except (OSError, SyntaxError, ValueError, TypeError, KeyError):
        return None


def _classes_in(parent: ast.Module | ast.ClassDef) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in parent.body if isinstance(node, ast.ClassDef)}


def _outline(options: ast.ClassDef) -> type:
    """Keeps sections, `Literal` choices and folders. Every other field takes any value."""
    branches = any(isinstance(node, ast.If | ast.Try) for node in options.body)
    bases = [data_options.BASES.get(ast.unparse(base)) for base in options.bases]
    if None in bases or branches or not options.decorator_list:
        raise ValueError("the source alone does not give the fields")
    sections, fields = _classes_in(options), []
    for node in (node for node in options.body if isinstance(node, ast.AnnAssign)):
        written = ast.unparse(node.annotation)
        kind: Any = _outline(sections[written]) if written in sections else Any
        choices = re.fullmatch(r"Literal(\[[^]]*])", written)
        # A default outside the choices is accepted too, so only the real class can judge then.
        if choices and (node.value is None or ast.unparse(node.value) in choices[1]):
            kind = Literal[tuple(ast.literal_eval(choices[1]))]
        folder = "'folder': True" in ast.unparse(node)
        field = dataclasses.field(default=None, metadata={"folder": folder})
        if folder:
            kind = str | dict[str, str] if "dict[" in written else str
        fields.append((ast.unparse(node.target), kind, field))
    return dataclasses.make_dataclass(options.name, fields, bases=tuple(filter(None, bases)))


def _split(config: Config) -> tuple[str, str]:
    if not config.trainer:
        problem = "is missing. Add a line such as `trainer: my_trainer:Segmenter` (module:Class)."
        refuse(config.source, "trainer", problem)
    module_name, _, class_name = config.trainer.rpartition(":")
    return module_name.removeprefix("./").removesuffix(".py").replace("/", "."), class_name


def _folders(config: Config) -> tuple[list[str], list[str]]:
    """Those to search before Python's own path, and the run folders, which come after it."""
    folders = list(dict.fromkeys([os.getcwd(), *_config_folders(config)]))
    runs = list(filter(_is_untrusted, folders))
    return [folder for folder in folders if folder not in runs], runs


def _config_folders(config: Config) -> list[str]:
    """The config's folder, and those of the configs that it extends."""
    return list(filter(None, [*config.source.folders, config.source.folder]))


def _require_module(config: Config, module_name: str) -> str | None:
    """The module's source file, found without importing it or its parents."""
    if module_name in sys.modules:
        return getattr(sys.modules[module_name], "__file__", None)
    first, last = _folders(config)
    if module_name.startswith(_RECIPES):
        parts, search = module_name.split(".")[2:], [str(bundled_folder("recipes"))]
    else:
        parts, search = module_name.split("."), [*first, *sys.path, *last]
    origin = None
    for depth, part in enumerate(parts):
        spec = importlib.machinery.PathFinder.find_spec(part, search) if part else None
        if spec is None and depth == 0 and part and _installed_by_a_hook(part):
            return None
        if spec is None:
            fix = f"Put {parts[-1]}.py in the working directory or beside the config, or correct"
            fix += " the name."
            if last and (before := started_in(last[-1])):
                fix = f"Run this from the folder that holds it: the run was started in {before}."
            problem = f"names the module {module_name}, which was not found. {fix}"
            refuse(config.source, "trainer", problem)
        _refuse_unasked_import(config, spec.origin)
        origin, search = spec.origin, list(spec.submodule_search_locations or [])
    return origin


def _refuse_unasked_import(config: Config, file: str | None) -> None:
    """A run folder may be downloaded, so its own config cannot vouch for the code in it."""
    origin = config.source.origins.get("trainer")
    if not (file and origin and origin.place != COMMAND_LINE):
        return
    runs = filter(_is_untrusted, _config_folders(config))
    if any(map(Path(file).parent.resolve().is_relative_to, runs)):
        name = config.trainer if re.fullmatch(r"[\w.:]+", str(config.trainer)) else "module:Class"
        problem = (
            f"names code inside the run folder ({file}), which is never imported unasked. If you "
            f"trust that code, add trainer={name} to the command."
        )
        refuse(config.source, "trainer", problem)


def _installed_by_a_hook(name: str) -> bool:
    return any(
        finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec")
    )
