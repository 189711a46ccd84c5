"""What the tasks share when they describe a model or load weights into it."""


def class_path(model: object) -> str:
    """Stored as "model_class" in a weights file, and compared when the model is rebuilt."""
    return f"{type(model).__module__}.{type(model).__qualname__}"
