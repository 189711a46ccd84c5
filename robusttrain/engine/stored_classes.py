"""Match the classes of a weights file to the trainer's by name, and say what came of it."""

from collections.abc import Iterable, Mapping
from shlex import quote
from typing import Any

from torch import Tensor, nn

from robusttrain.checkpoint.class_heads import by_name, class_keys, plain_name
from robusttrain.checkpoint.head_search import find_heads
from robusttrain.checkpoint.weights import Weights
from robusttrain.errors import DataError
from robusttrain.rundir.commands import as_override
from robusttrain.wording import listed

Notice = tuple[str, str]  # a message and its kind
_DECLARE = 'list the layers that have one row for each class as "class_layers" in describe()'


def follow_classes(
    model: nn.Module,
    description: Mapping[str, Any],
    stored: dict[str, Tensor],
    weights: Weights,
    whole: bool,
) -> tuple[dict[str, Tensor], Notice | None]:
    """`stored`, with its heads in the order of the model's classes. `whole` needs all of them."""
    ours, theirs = _names(description), _names(weights.description)
    if not ours or not stored:
        return stored, None
    own, described = model.state_dict(), {**description, "classes": ours}
    heads = find_heads(model, described, stored, len(theirs or ours))
    present = [name for name in heads.rows if name in stored]
    if not theirs:
        copied = [name for name in present if stored[name].shape == own[name].shape]
        message = (
            f"{weights.path} does not name its classes, so its head ({_layers(copied)}) is taken "
            f"to have them in this order: {listed(ours, 8)}. Check that it was trained so."
        )
        return stored, (message, "notice") if copied else None
    if heads.has_background and len(theirs) > 1 and plain_name(theirs[0]) == "background":
        theirs = theirs if "class_outputs" in weights.description else theirs[1:]
    keys = class_keys(ours, theirs)
    outputs = weights.description.get("class_outputs", list(heads.outputs))
    fits = all(stored[name].shape == own[name].shape for name in present)
    # `whole` refuses a head of another size later, by its shape.
    if keys[0] == keys[1] and (outputs == list(heads.outputs) if fits else whole):
        return stored, None
    moved = {
        name: by_name(own[name], stored[name], heads.rows[name], heads, keys, weights.description)
        for name in present
    }
    done = {name: tensor for name, tensor in moved.items() if tensor is not None}
    is_exact = heads.is_certain and done and len(done) == len(moved)
    if whole and not (is_exact and set(keys[0]) == set(keys[1])):
        given = weights.options.get("classes")
        example = f", as in {quote(as_override('options.classes', given))}" if given else ""
        raise DataError(
            f"{weights.path} was trained on the classes {theirs}, but this data has {ours}, so the "
            f"result would be wrong. Give the classes in the weights' order{example}"
            + (f", or {_DECLARE}." if set(keys[0]) == set(keys[1]) else ".")
        )

    new = [name for name, key in zip(ours, keys[0], strict=True) if key not in keys[1]]
    gone = [name for name, key in zip(theirs, keys[1], strict=True) if key not in keys[0]]
    said = []
    if done:
        kept = f"{len(ours) - len(new)} of {len(ours)} classes keep their trained rows"
        said.append(f"The classes of {weights.path} were matched by name in {_layers(done)}: ")
        said[0] += f"{kept}."
        said.append(f"New, so left as built: {listed(new, 8)}." if new else "")
        said.append(f"Only in the file: {listed(gone, 8)}." if gone else "")
    doubtful = [x for x in heads.doubtful if any(name.startswith(f"{x}.") for name in stored)]
    # A tensor of another shape is not copied, and is named already.
    trained = dict(model.named_parameters())
    is_copied = all(name in stored and stored[name].shape == own[name].shape for name in trained)
    if doubtful or (is_copied and not heads.rows):
        outcome = "No head was found, so all was"
        if doubtful:
            outcome = f"{listed(doubtful, 4)} may depend on them, but was"
        said.append(
            f"The file's classes are {listed(theirs, 8)}, and the model's are {listed(ours, 8)}. "
            f"{outcome} copied as it is. To have rows matched by name, {_DECLARE}."
        )
    is_clear = done and len(new) < len(ours) and not doubtful
    result = {name: tensor for name, tensor in stored.items() if name not in moved} | done
    text = " ".join(filter(None, said))
    return result, (text, "notice" if is_clear else "warning") if text else None


def _names(description: Mapping[str, Any]) -> list[str]:
    """A description may have a count there, or the names by their indices."""
    classes = description.get("classes")
    if isinstance(classes, Mapping):
        by_index = {str(index): name for name, index in classes.items()}
        by_index |= {str(index): name for index, name in classes.items()}
        in_order = [by_index.get(str(index)) for index in range(len(classes))]
        classes = list(classes) if None in in_order else in_order
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str)
    return [str(name) for name in classes or ()] if is_list else []


def _layers(tensors: Iterable[str]) -> str:
    return listed(list(dict.fromkeys(name.rpartition(".")[0] or name for name in tensors)), 4)
