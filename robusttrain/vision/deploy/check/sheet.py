"""A contact sheet: training samples as the model will see them, with their labels."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset

from robusttrain.rundir.console import warn
from robusttrain.vision.deploy.check import samples
from robusttrain.vision.drawing import as_rgb, draw_caption, shrink
from robusttrain.vision.fonts import has_font
from robusttrain.wording import listed

_COLUMNS, _ROWS = 5, 4
_SIDE, _GAP, _CAPTION = 320, 8, 20
_LEGEND_WIDTH, _LEGEND_HEIGHT, _MOST_IN_LEGEND = 328, 24, 300


def contact_sheet(dataset: Any, seed: int) -> bytes | None:
    """A PNG file, or None if the samples are not images."""
    cells = []
    for index, sample in samples.load(dataset, _COLUMNS * _ROWS, seed):
        if isinstance(sample, Exception):
            continue
        if hasattr(dataset, "draw_sample") and not isinstance(dataset, IterableDataset):
            samples.seed_sample(seed, index)
            picture: np.ndarray | None = as_rgb(dataset.draw_sample(index))
        else:
            picture = samples.draw_plain(sample, dataset, _SIDE)
        if picture is not None:
            cells.append((_caption(dataset, index), shrink(picture, None, _SIDE)[0]))
    if not cells:
        return None
    width = max(picture.shape[1] for _, picture in cells) + _GAP
    height = max(picture.shape[0] for _, picture in cells) + _CAPTION + _GAP
    columns = min(_COLUMNS, len(cells))
    size = columns * width + _GAP, math.ceil(len(cells) / columns) * height + _GAP
    legend = _legend(dataset, size[0])
    sheet = Image.new("RGB", (size[0], size[1] + legend.height), "white")
    sheet.paste(legend, (0, size[1]))
    for position, (caption, picture) in enumerate(cells):
        left, top = _GAP + position % columns * width, _GAP + position // columns * height
        sheet.paste(Image.fromarray(picture), (left, top))
        draw_caption(sheet, caption, (left, top + len(picture) + 2), (255, 255, 255), 13)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _legend(dataset: Any, width: int) -> Image.Image:
    """Each class's name on its colour. One that is not drawn, the background, is on white."""
    is_ours = any(kind.__module__.startswith("robusttrain.") for kind in type(dataset).__mro__)
    colors = dataset.legend() if is_ours and hasattr(dataset, "legend") else {}
    columns = max(1, width // _LEGEND_WIDTH)
    entries = list(colors.items())[:_MOST_IN_LEGEND]
    legend = Image.new("RGB", (width, math.ceil(len(entries) / columns) * _LEGEND_HEIGHT), "white")
    for index, (name, color) in enumerate(entries):
        at = _GAP + index % columns * _LEGEND_WIDTH, index // columns * _LEGEND_HEIGHT
        text = f"#{index} {name if has_font(name) else ''}"[:40]
        draw_caption(legend, text, at, tuple(color or (255, 255, 255)), 16)
    if unwritten := [f"#{at} {name}" for at, (name, _) in enumerate(entries) if not has_font(name)]:
        warn(
            f"No installed font can write {listed(unwritten, 12)}, so the legend has numbers only."
        )
    return legend


def _caption(dataset: Any, index: int) -> str:
    name = samples.sample_name(dataset, index).removeprefix(f"sample {index}").strip()[1:-1]
    return f"{index}  {name if len(name) <= 38 else '...' + name[-35:]}"
