"""Draw masks, boxes and captions on images (HxWx3 uint8 arrays)."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from robusttrain.vision.boxes import Boxes, as_array
from robusttrain.vision.fonts import font_for, has_font

Colors = Sequence[Sequence[int]]

BACKGROUND_NAMES = ("_background_", "__background__", "background", "bg", "背景")
_FIRST_COLORS = "3b6fe0 f2542d 1fb873 ffc31f b04fe0 19c6dc f06eb4 9bd12a a8672f 0f7f84".split()  # noqa: SIM905


def draw_labels(
    image: Any, labels: Any, classes: Sequence[str] = (), colors: Colors | None = None
) -> np.ndarray:
    """A copy of `image` with `labels` on it: a mask of class indices, `Boxes`, or a caption.

    Mask values that are not class indices mark ignored pixels, which are hatched.
    """
    picture = as_rgb(image)
    if isinstance(labels, Boxes):
        return _draw_boxes(picture, labels, classes, colors)
    if isinstance(labels, str):
        canvas = Image.fromarray(picture)
        draw_caption(canvas, labels, (0, 0), (0, 0, 0), _text_size(picture))
        return np.array(canvas)
    return _draw_mask(picture, as_array(labels), classes, colors)


def as_rgb(image: Any) -> np.ndarray:
    """HxWx3 uint8 from a Pillow image, array or tensor. Other dtypes are scaled to 0..255."""
    if isinstance(image, Image.Image):
        return np.array(image.convert("RGB"))
    array = as_array(image)
    if array.ndim == 2:
        array = array[:, :, None]
    elif array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] > 4 or array.dtype.kind not in "biuf" or not array.size:
        raise ValueError(f"An array of shape {array.shape} and type {array.dtype} is no picture.")
    array = array[:, :, :3] if array.shape[2] >= 3 else array[:, :, :1].repeat(3, axis=2)
    if array.dtype != np.uint8:
        values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        low, high = float(values.min()), float(values.max())
        low, high = (0, 1) if low >= 0 and high <= 1 else (low, high)
        array = ((values - low) * (255 / max(high - low, 1e-12))).round().astype(np.uint8)
    return np.ascontiguousarray(array)


def class_colors(count: int, colors: Colors | None = None) -> np.ndarray:
    """[count, 3] uint8: the dataset's colours, unless all are grey, which is hard to see."""
    if colors is not None and len(colors) >= count:
        own = np.array(colors, np.uint8).reshape(-1, 3)[:count]
        if (own != own[:, :1]).any():
            return own
    palette = [tuple(bytes.fromhex(color)) for color in _FIRST_COLORS[:count]]
    for index in range(len(palette), count):
        hue, value = index * 0.618034 % 1, (1.0, 0.8, 0.6)[index % 3]
        rgb = colorsys.hsv_to_rgb(hue, (0.85, 0.55)[index // 3 % 2], value)
        palette.append(tuple(round(255 * part) for part in rgb))
    return np.array(palette, np.uint8).reshape(-1, 3)


def shrink(image: Any, labels: Any, longest: int) -> tuple[np.ndarray, Any]:
    """Resize an image and its labels to a longer side of `longest`. Draw after, for sharp lines."""
    picture = as_rgb(image)
    height, width = picture.shape[:2]
    scale = longest / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    resized = np.array(Image.fromarray(picture).resize(size, Image.Resampling.BILINEAR))
    if isinstance(labels, Boxes):
        return resized, Boxes(labels.xyxy * scale, labels.labels, labels.scores)
    if labels is None or isinstance(labels, str):
        return resized, labels
    mask = as_array(labels)
    rows = ((np.arange(size[1]) + 0.5) * mask.shape[0] / size[1]).astype(int)
    columns = ((np.arange(size[0]) + 0.5) * mask.shape[1] / size[0]).astype(int)
    return resized, mask[rows[:, None], columns]


def edges_of(pixels: np.ndarray) -> np.ndarray:
    """True for each pixel that differs from one of its four neighbours."""
    edge = np.zeros(pixels.shape, bool)
    down, across = pixels[1:] != pixels[:-1], pixels[:, 1:] != pixels[:, :-1]
    edge[1:] = down
    edge[:-1] |= down
    edge[:, 1:] |= across
    edge[:, :-1] |= across
    return edge


def _draw_mask(
    picture: np.ndarray, mask: np.ndarray, classes: Sequence[str], colors: Colors | None
) -> np.ndarray:
    if mask.shape != picture.shape[:2]:
        raise ValueError(f"The mask is {mask.shape}, but the picture is {picture.shape[:2]}.")
    count = len(classes) or int(mask[mask != 255].max(initial=0)) + 1
    index = np.where((mask >= 0) & (mask < count), mask.astype(np.int32), count)
    opacity = np.full(count + 1, 120, np.uint8)
    opacity[[i for i, name in enumerate(classes) if name.lower() in BACKGROUND_NAMES]] = 0
    alpha = opacity[index]
    alpha[edges_of(index) & (alpha > 0)] = 220
    rows, columns = np.nonzero(index == count)
    alpha[rows, columns] = np.where((rows + columns) % 8 < 2, 200, 0)
    palette = np.vstack([class_colors(count, colors), np.full((1, 3), 255, np.uint8)])
    layers = Image.fromarray(palette[index]), Image.fromarray(picture), Image.fromarray(alpha)
    return np.array(Image.composite(*layers))


def _draw_boxes(
    picture: np.ndarray, boxes: Boxes, classes: Sequence[str], colors: Colors | None
) -> np.ndarray:
    canvas = Image.fromarray(picture)
    pen = ImageDraw.Draw(canvas)
    palette = class_colors(max(len(classes), int(boxes.labels.max(initial=0)) + 1), colors)
    size = _text_size(picture)
    boxes = boxes[np.isfinite(boxes.xyxy).all(axis=1)]
    order = range(len(boxes)) if boxes.scores is None else np.argsort(boxes.scores).tolist()
    for index in order:
        left, top, right, bottom = boxes.xyxy[index].tolist()
        color = tuple(palette[boxes.labels[index]].tolist())
        corners = left, top, max(left, right - 1), max(top, bottom - 1)
        pen.rectangle(corners, outline=color, width=max(2, size // 7))
    for index in order:
        label = int(boxes.labels[index])
        name = classes[label] if 0 <= label < len(classes) else str(label)
        name = name if has_font(name) else f"#{label}"
        text = name if boxes.scores is None else f"{name} {boxes.scores[index]:.2f}"
        left, top = boxes.xyxy[index, :2].tolist()
        draw_caption(canvas, text, (left, top - size - 2), tuple(palette[label].tolist()), size)
    return np.array(canvas)


def _text_size(picture: np.ndarray) -> int:
    return max(10, min(48, max(picture.shape[:2]) // 50))


def draw_caption(
    canvas: Image.Image, text: str, at: tuple[float, float], color: tuple[int, ...], size: int
) -> None:
    text = " ".join(text.split())[:80]
    font = font_for(text, size)
    pen = ImageDraw.Draw(canvas)
    width = pen.textlength(text, font) + 4
    left, top = max(0, min(at[0], canvas.width - width)), max(0, at[1])
    pen.rectangle((left, top, left + width, top + size + 2), fill=color)
    is_light = np.dot(color, (0.299, 0.587, 0.114)) > 150
    pen.text((left + 2, top - 1), text, fill="black" if is_light else "white", font=font)
