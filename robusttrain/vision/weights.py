"""What the tasks share when they describe a model or load weights into it."""


def class_path(model: object) -> str:
    """Stored as "model_class" in a weights file, and compared when the model is rebuilt."""
    return f"{type(model).__module__}.{type(model).__qualname__}"


def first_line(error: Exception) -> str:
    """Why a download or a load failed, short enough for a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
