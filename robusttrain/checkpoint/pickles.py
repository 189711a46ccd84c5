"""Open what `torch.save` wrote, without importing or calling anything that the file names.

torch's `weights_only` loader does the reading. Each class or function that it does not know is
registered as an inert stand-in, for the time of the load.
"""

import pickle
import pickletools
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch._utils import IMPORT_MAPPING, NAME_MAPPING

from robusttrain.errors import DataError
from robusttrain.watch.heartbeat import note_progress
from robusttrain.wording import first_line

COPY_AGAIN = "Copy or download it again."
SAVE_AGAIN = (
    "If you trust it, open it where it was made and save only the tensors: "
    "torch.save(model.state_dict(), 'weights.pth')."
)
_BLOCKED_MODULES = ("os", "posix", "nt", "sys")  # torch allows no stand-in for these
_PICKLES_IN_OLD_FORMAT = 5  # a magic number, a version, the system, the content, the storages' keys
_SUBCLASS_OF_TENSOR = ("torch._tensor._rebuild_from_type_v2", 0)  # takes the class second
_FILLS = {"SETITEM": OrderedDict, "SETITEMS": OrderedDict, "APPEND": list, "APPENDS": list}


class StandIn:
    """In place of an object of any other class. It only keeps what was pickled of the object."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _TensorStandIn(torch.Tensor):
    """In place of a subclass of Tensor, such as MONAI's MetaTensor. It keeps only the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __setstate__(self, state: Any) -> None:
        pass


def load_pickled(path: Path) -> Any:
    """The content of a file in torch's zip format or in its old one, on the CPU."""
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stand_ins = _stand_ins(path, _operations(path, file))
            file.seek(0)
            with torch.serialization.safe_globals([StandIn, *stand_ins]):
                return torch.load(file, map_location="cpu", weights_only=True)
    except (DataError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        reason = first_line(error.__context__ or error)  # without torch's advice to run the code
        problem = f"holds an object that cannot be read without running code ({reason})"
        raise DataError(f"{path}: {problem}. {SAVE_AGAIN}") from None
    except Exception as error:  # what is raised depends on which byte is wrong
        raise DataError(
            f"{path}: is truncated or damaged ({first_line(error)}). {COPY_AGAIN}"
        ) from None


def _operations(path: Path, file: BinaryIO) -> Iterator[tuple[Any, Any, Any]]:
    """The pickle's instructions, which are only listed."""
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if is_zip:
        yield from pickletools.genops(_pickle_in_archive(path, file))
    else:
        for _ in range(_PICKLES_IN_OLD_FORMAT):
            yield from pickletools.genops(file)


def _pickle_in_archive(path: Path, file: BinaryIO) -> bytes:
    if not zipfile.is_zipfile(file):
        size = path.stat().st_size
        raise DataError(f"{path}: is truncated: it ends after {size:,} bytes. {COPY_AGAIN}")
    with zipfile.ZipFile(file) as archive:
        parts = {part.filename.partition("/")[2]: part for part in archive.infolist()}
        if "constants.pkl" in parts:
            raise DataError(
                f"{path}: is a TorchScript archive, which is a program and is never run here. If "
                "you trust it, save its tensors: "
                "torch.save(torch.jit.load(FILE).state_dict(), 'weights.pth')."
            )
        if "data.pkl" not in parts:
            raise DataError(
                f"{path}: is a zip archive that torch.save did not write. Unpack it, and give the "
                "weights file in it."
            )
        # torch.load does not check the checksums. They are 0 if torch was told to write none.
        for part in (part for part in parts.values() if part.CRC):
            with archive.open(part) as content:
                while content.read(2**24):
                    note_progress()
        if not parts["data.pkl"].CRC:
            parts["data.pkl"].CRC = None  # type: ignore[assignment]
        return archive.read(parts["data.pkl"])


def _stand_ins(path: Path, operations: Iterator[tuple[Any, Any, Any]]) -> list[Any]:
    """A stand-in for each name in the pickle. Where torch knows a name, it takes its own."""
    stand_ins = []
    for name, kind in _uses(path, operations).items():
        if name.rpartition(".")[0] in _BLOCKED_MODULES:
            raise DataError(
                f"{path}: would call {name} when opened, which weights have no need of. Nothing "
                "was run. Do not open it with torch.load; get the weights from another source."
            )
        stand_ins.append((_stand_in(kind), name))
    return stand_ins


def _stand_in(kind: type | None) -> type:
    """torch fills only plain containers, and calls only what is registered."""
    if kind is None:
        return type("StandIn", (StandIn,), {})
    if kind is torch.Tensor:
        return type("StandIn", (_TensorStandIn,), {})
    return type("Maker", (), {"__new__": lambda *_: StandIn if kind is type else kind()})


def _uses(path: Path, operations: Iterator[tuple[Any, Any, Any]]) -> dict[str, type | None]:
    """For each name, whether its result is used as a dict, a list, a tensor or a class."""
    uses: dict[str, type | None] = {}
    stack: list[tuple[str, int]] = []  # the name that a value comes from, and after how many calls
    marks, memo = [], {}
    for operation, argument, _ in operations:
        code, needs = operation.name, operation.stack_before
        if operation.proto > 2:
            raise DataError(
                f"{path}: was saved with a pickle_protocol above 2, which torch cannot read "
                f"without running code. {SAVE_AGAIN}"
            )
        if code == "GLOBAL":
            module, name = argument.split(" ", 1)
            renamed = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
            stack.append((".".join(renamed), 0))
            uses.setdefault(stack[-1][0], None)
        elif code == "MARK":
            marks.append(len(stack))
        elif code.endswith("PUT"):
            memo[argument] = stack[-1]
        elif code.endswith("GET"):
            stack.append(memo[argument])
        else:
            start = len(stack) - len(needs)
            if pickletools.markobject in needs:
                start = marks.pop() - needs.index(pickletools.markobject)
            source, calls = stack[start] if start < len(stack) else ("", 0)
            if code == "TUPLE" and stack[start - 1 : start] == [_SUBCLASS_OF_TENSOR]:
                uses[stack[start + 1][0]] = torch.Tensor
            is_call = code in ("REDUCE", "NEWOBJ")
            if source and calls == 1 and (is_call or code in _FILLS):
                uses[source] = type if is_call else _FILLS[code]
            is_kept = is_call or code == "BUILD" or code in _FILLS
            result = (source, calls + is_call) if is_kept else ("", 0)
            stack[start:] = [result] * len(operation.stack_after)
    return uses
