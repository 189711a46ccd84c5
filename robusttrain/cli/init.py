"""`robusttrain init DIR`: write a new project that is ready to train."""

import argparse
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from string import Template

from robusttrain.config.locate import bundled_folder
from robusttrain.errors import EXIT_FINISHED, ConfigError
from robusttrain.rundir.console import say

_OWN = Path(__file__).with_name("templates")
_QUICK = (
    "train.steps=3",
    "train.batch_size=2",
    "run.devices=1",
    "data.workers=0",
    "log.every_steps=1",
)


@dataclass(frozen=True)
class _Template:
    trainer: str
    metric: str
    quick: tuple[str, ...] = ()
    """Settings under which the project's test is short and needs no download."""
    exports: bool = True


_TEMPLATES = {
    "minimal": _Template("MyTrainer", "accuracy"),
    "deeplab": _Template("DeepLab", "miou", ("options.pretrained=false", "options.image_size=64")),
    "detector": _Template(
        "Detector", "map", ("options.pretrained=false", "options.image_size=128")
    ),
    "rtdetr": _Template("RTDETR", "map", ("options.pretrained=false", "options.image_size=128")),
    "yolo": _Template("YOLO", "map", ("options.pretrained=false", "options.image_size=128")),
    "temporal": _Template("Temporal", "map", ("options.pretrained=false",), exports=False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the project's folder; no file is replaced")
    parser.add_argument(
        "--template",
        choices=list(_TEMPLATES),
        default="minimal",
        help="a small classifier (the default), or a copy of a recipe",
    )


def run(arguments: argparse.Namespace) -> int:
    folder = Path(os.path.expanduser(arguments.folder))
    files = _files(arguments.template, folder.resolve().name)
    for optional in ("README.md", ".gitignore"):  # a new repository may already have these
        if os.path.lexists(folder / optional):
            del files[optional]
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise ConfigError(
            f"{folder / taken[0]}: exists, so nothing was written. Give a new folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        problem = "is a file" if folder.is_file() else f"cannot be written ({error.strerror})"
        raise ConfigError(f"{folder}: {problem}. Give another folder.") from None
    say(f"Wrote {', '.join(files)} in {folder}. To train:")
    say(f"  cd {shlex.quote(str(folder))}\n  robusttrain fit config.yaml")
    return EXIT_FINISHED


def _files(name: str, project: str) -> dict[str, str]:
    template = _TEMPLATES[name]

    def source(kind: str, suffix: str) -> str:
        folder = _OWN if name == "minimal" else bundled_folder(kind)
        return (folder / f"{name}{suffix}").read_text("utf-8")

    def filled(file: str) -> str:
        quick = "\n".join(f'    "{setting}",' for setting in _QUICK + template.quick)
        text = Template((_OWN / f"{file}.txt").read_text("utf-8"))
        return text.substitute(vars(template), name=project, quick=quick)

    readme = filled("README.md")
    config = source("configs", ".yaml").replace(f"configs/{name}.yaml", "config.yaml")
    return {
        "trainer.py": source("recipes", ".py"),
        "config.yaml": re.sub(
            r"(?m)^trainer: *\S+", f"trainer: trainer:{template.trainer}", config
        ),
        "test_trainer.py": filled("test_trainer.py"),
        "README.md": readme if template.exports else re.sub(r"robusttrain export.*\n", "", readme),
        ".gitignore": "runs/\npredictions/\n__pycache__/\n",
    }
