"""Write a predictor as ONNX, and keep the file only if onnxruntime agrees with PyTorch."""

import contextlib
import io
import json
import logging
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch.overrides import TorchFunctionMode

import robusttrain
from robusttrain.errors import RobustTrainError
from robusttrain.rundir import console
from robusttrain.rundir.files import write_atomically
from robusttrain.vision.deploy.comparison import Comparison, Mismatch
from robusttrain.vision.deploy.predictor import BoxPredictor, Predictor
from robusttrain.wording import first_line

FORMAT_VERSION = 1
OPSET = 18
INPUT_NAME = "image"
_EXPORT_SECONDS = 240
_AXES = {0: "batch", 2: "height", 3: "width"}


@dataclass(frozen=True)
class Exported:
    signature: list[str]
    comparison: Comparison
    fallback: str | None
    """Why the file takes only one input shape, although the model takes any."""


def export_onnx(
    predictor: Predictor, pictures: Sequence[np.ndarray], path: Path, source: dict[str, Any]
) -> Exported:
    """Trace on the first image and check on all of them. The predictor must be on the CPU."""
    module = predictor.exported().eval()
    inputs = [predictor.prepare(picture).contiguous() for picture in pictures]
    first = inputs[0]
    same_size = [batch for batch in inputs if batch.shape == first.shape] + [first.flip(-1)]
    sizes = [2, 3] if first.ndim == 4 and any(b.shape != first.shape for b in inputs) else []
    # Boxes come as one list, so a detector takes one image at a time.
    batches = [] if isinstance(predictor, BoxPredictor) else [0]
    pair = [torch.cat([first, first.flip(-1)])] if batches else []
    plans = [(batches + sizes, inputs + same_size[-1:] + pair)]
    if batches + sizes:
        plans.append(([], same_size))

    failures: list[str] = []
    for free_axes, checked in plans:
        with torch.no_grad(), _TiesAsInOnnx():
            expected = [_arrays(module(batch)) for batch in checked]
        names = _output_names(predictor, len(expected[0]))
        # The tracer is several times quicker and handles torchvision's detectors, but is
        # deprecated. Either can be silently wrong, so the result is always checked.
        for use_dynamo in (False, True):
            if use_dynamo:
                console.warn(f"Tracing failed. Trying torch.export, for up to {_EXPORT_SECONDS} s.")
            try:
                with _time_limit(_EXPORT_SECONDS if use_dynamo else 0):
                    model = _convert(module, first, names, expected[0], free_axes, use_dynamo)
                _declare_fixed_sizes(model, expected)
                _add_metadata(model, predictor, source)
                content = model.SerializeToString()
                comparison = _check(content, predictor, checked, expected)
            except Exception as error:
                exporter = "torch.export" if use_dynamo else "tracing"
                failures.append(f"{exporter}: {_root_cause(error)}")
                continue
            write_atomically(path, content)
            fallback = failures[0] if free_axes != plans[0][0] else None
            return Exported(_signature(model), comparison, fallback)
    tried = "".join(f"\n  {failure}" for failure in dict.fromkeys(failures))
    raise RobustTrainError(
        f"No ONNX file that agrees with PyTorch could be made, so none was written.{tried}\n"
        "The predictor's exported() must be a module of tensor operations that ONNX has, with "
        "no Python branch on the input's values."
    )


class _Timeout(BaseException):
    """Not an Exception, which the exporter would catch in order to try another way."""


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """On some graphs, torch.export's shape inference takes far too long."""

    def give_up(*_: object) -> None:
        raise _Timeout

    is_main = threading.current_thread() is threading.main_thread()
    if not (seconds and is_main and hasattr(signal, "setitimer")):
        yield
        return
    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds, 1)
    try:
        yield
    except _Timeout:
        raise TimeoutError(f"it did not finish in {seconds:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


class _TiesAsInOnnx(TorchFunctionMode):
    """Among equal values ONNX's top-k takes the first, and PyTorch's takes any."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = func in (torch.topk, torch.Tensor.topk)
        return (_stable_topk if is_topk else func)(*args, **(kwargs or {}))


def _stable_topk(
    input: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    values, indices = input.sort(dim=dim, descending=largest, stable=True)
    return torch.return_types.topk((values.narrow(dim, 0, k), indices.narrow(dim, 0, k)))


def _arrays(outputs: Any) -> list[np.ndarray]:
    parts = outputs.values() if isinstance(outputs, dict) else outputs
    tensors = [outputs] if isinstance(outputs, torch.Tensor) else list(parts)
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise RobustTrainError("exported() must give a tensor, or a flat tuple or dict of them.")
    return [tensor.detach().numpy() for tensor in tensors]


def _output_names(predictor: Predictor, count: int) -> list[str]:
    if len(predictor.output_names) == count:
        return list(predictor.output_names)
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def _convert(
    module: torch.nn.Module,
    example: torch.Tensor,
    names: list[str],
    outputs: list[np.ndarray],
    free_axes: list[int],
    use_dynamo: bool,
) -> onnx.ModelProto:
    common: Any = {"input_names": [INPUT_NAME], "output_names": names, "opset_version": OPSET}
    free = {axis: _AXES[axis] for axis in free_axes}
    with _quiet(), torch.no_grad():
        if use_dynamo:
            # torch.export would take a batch of one as fixed.
            example = torch.cat([example, example]) if 0 in free else example
            shapes = (dict.fromkeys(free, torch.export.Dim.DYNAMIC),) if free else None
            program = torch.onnx.export(
                module, (example,), dynamo=True, dynamic_shapes=shapes, verbose=False, **common
            )
            assert program is not None
            return program.model_proto
        axes = {INPUT_NAME: free}
        for name, output in zip(names, outputs, strict=True):
            if names == list(BoxPredictor.output_names):
                axes[name] = {0: "count"}
            elif output.ndim:
                kept = [axis for axis in free if axis == 0 or output.ndim == 4]
                same = output.shape[2:] == example.shape[2:]
                axes[name] = {a: free[a] if same or a == 0 else f"{name}_{free[a]}" for a in kept}
        buffer: Any = io.BytesIO()
        torch.onnx.export(module, (example,), buffer, dynamo=False, dynamic_axes=axes, **common)
        return onnx.load_model_from_string(buffer.getvalue())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporters' many warnings. The check finds the real problems."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


def _declare_fixed_sizes(model: onnx.ModelProto, expected: list[list[np.ndarray]]) -> None:
    """The tracer invents a name for a size that it cannot infer, such as the number of classes."""
    for position, output in enumerate(model.graph.output):
        for axis, dim in enumerate(output.type.tensor_type.shape.dim):
            sizes = {results[position].shape[axis] for results in expected}
            if dim.dim_param.endswith(f"_dim_{axis}") and len(sizes) == 1:
                dim.dim_value = sizes.pop()


def _add_metadata(model: onnx.ModelProto, predictor: Predictor, source: dict[str, Any]) -> None:
    facts = {
        "version": FORMAT_VERSION,
        "exported_by": f"robusttrain {robusttrain.__version__}",
        **source,
        "description": predictor.description,
    }
    properties = {
        "task": str(predictor.description.get("task", "")),
        "classes": json.dumps(predictor.classes),
        "preprocessing": str(predictor.input_note),
        "robusttrain": json.dumps(facts),
    }
    onnx.helper.set_model_props(model, properties)


def _check(
    content: bytes,
    predictor: Predictor,
    inputs: list[torch.Tensor],
    expected: list[list[np.ndarray]],
) -> Comparison:
    onnx.checker.check_model(content)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    comparison = Comparison()
    gives_boxes = isinstance(predictor, BoxPredictor)
    compare = comparison.add_boxes if gives_boxes else comparison.add_tensors
    for batch, wanted in zip(inputs, expected, strict=True):
        try:
            compare(wanted, session.run(None, {INPUT_NAME: batch.numpy()}))
        except Mismatch as error:
            raise Mismatch(f"on an input of {list(batch.shape)}, {error}") from None
        comparison.shapes.append(tuple(batch.shape))
    return comparison


def _root_cause(error: Exception) -> str:
    while error.__cause__ is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return first_line(error)


def _signature(model: onnx.ModelProto) -> list[str]:
    lines = []
    for role, values in (("input", model.graph.input), ("output", model.graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            names = [dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim]
            lines.append(f"{role:<7}{value.name}: {dtype} [{', '.join(names)}]")
    return lines
