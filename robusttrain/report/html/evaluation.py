"""The sections made from evaluation.json: classes, the confusion matrix and sample predictions."""

import re
from collections.abc import Callable
from typing import Any

from robusttrain.report.html.markup import Markup, bar, is_number, number, table, tag
from robusttrain.report.html.record import RunRecord

_READABLE_VERSION = 1
_LARGEST_MATRIX = 40
_LARGEST_WITH_NUMBERS = 22
_MOST_CONFUSIONS = 30
_MOST_IN_LEGEND = 60
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")


Section = Callable[[dict[str, Any]], list[Markup]]


def for_each_set(section: Section, record: RunRecord, of_validation: bool = True) -> list[Markup]:
    parts = []
    for evaluation in record.evaluations:
        label = str(evaluation.get("set", "val"))
        if (label.partition("/")[0] == "val") == of_validation and (body := section(evaluation)):
            parts += body if label == "val" else [tag("h3", label), *body]
    return parts


def class_scores(evaluation: dict[str, Any]) -> list[Markup]:
    if evaluation and evaluation.get("version") != _READABLE_VERSION:
        text = "evaluation.json is from another version of robusttrain. Upgrade to see it."
        return [tag("p", text)]
    columns = evaluation.get("class_scores")
    if not columns:
        return []
    rows, data = [], evaluation.get("set", "val")
    data = "validation" if data == "val" else data
    for index in range(len(evaluation["classes"])):
        scores = [column[index] for column in columns.values()]
        first = bar(scores[0]) if is_number(scores[0]) else f"not in the {data} data"
        shown = [f"{score:.3f}" if is_number(score) else "–" for score in scores]
        rows.append([_class_label(evaluation, index), *shown, first])
    return [_when(evaluation), table(["Class", *columns, ""], rows, "figures")]


def confusion(evaluation: dict[str, Any]) -> list[Markup]:
    if evaluation.get("version") != _READABLE_VERSION or not evaluation.get("confusion"):
        return []
    matrix = evaluation["confusion"]
    names = [*evaluation["classes"], "(background)"][: len(matrix)]
    present = [i for i, row in enumerate(matrix) if any(row) or any(r[i] for r in matrix)]
    if len(present) > _LARGEST_MATRIX:
        return _commonest_confusions(matrix, names)
    rows = []
    for truth in present:
        total, cells = sum(matrix[truth]) or 1, []
        for guess in present:
            count = matrix[truth][guess]
            share = count / total
            text = f"{share:.0%}" if share >= 0.005 else "<1%" if count else ""
            cell = tag(
                "td",
                text if len(present) <= _LARGEST_WITH_NUMBERS else "",
                title=f"{names[truth]} taken for {names[guess]}: {count:,.0f} ({share:.1%})",
                style=f"--share:{share**0.5:.2f}",
                class_=("right" if truth == guess else "wrong") + (" strong" * (share > 0.4)),
            )
            cells.append(cell)
        rows.append(tag("tr", tag("th", names[truth]), cells))
    head = tag("tr", tag("th"), [tag("th", tag("span", names[guess])) for guess in present])
    caption = "Rows are the truth and add up to 100%; columns are predictions. Hover for counts."
    if len(matrix) > len(evaluation["classes"]):
        caption += " The last column is what was missed, and the last row is false alarms."
    kind = "matrix" if len(present) <= _LARGEST_WITH_NUMBERS else "matrix dense"
    grid = tag("table", tag("thead", head), tag("tbody", rows), class_=kind)
    return [tag("p", caption, class_="note"), tag("div", grid, class_="scroll")]


def _commonest_confusions(matrix: list[list[float]], names: list[str]) -> list[Markup]:
    pairs = [
        (count, count / total, names[truth], names[guess])
        for truth, row in enumerate(matrix)
        if (total := sum(row))
        for guess, count in enumerate(row)
        if count and guess != truth
    ]
    worst = sorted(pairs, key=lambda pair: -pair[0])[:_MOST_CONFUSIONS]
    rows = [[truth, guess, number(count), f"{share:.1%}"] for count, share, truth, guess in worst]
    note = "Too many classes for a grid: the commonest confusions. evaluation.json has them all."
    head = ["Truth", "Taken for", "Count", "Of the true class"]
    return [tag("p", note, class_="note"), table(head, rows, "figures")]


def predictions(evaluation: dict[str, Any]) -> list[Markup]:
    if evaluation.get("version") != _READABLE_VERSION or not evaluation.get("examples"):
        return []
    shown = range(min(len(evaluation["classes"]), _MOST_IN_LEGEND))
    legend = tag("p", [_class_label(evaluation, index) for index in shown], class_="legend")
    parts = [_when(evaluation), legend]
    for group in ("worst", "best"):
        members = [example for example in evaluation["examples"] if example["group"] == group]
        if members:
            figures = [_example(example, evaluation["image_score_name"]) for example in members]
            parts += [tag("h3", group.capitalize()), tag("div", figures, class_="examples")]
    return parts


def _example(example: dict[str, Any], score_name: str) -> Markup:
    panels = [
        tag(
            "div",
            tag("img", src=f"data:image/jpeg;base64,{example[title]}", alt=title),
            tag("span", title),
        )
        for title in ("image", "truth", "prediction")
        if _BASE64.fullmatch(example.get(title, ""))
    ]
    score = tag("span", f"{score_name} {example['score']:.3f}")
    caption = tag("figcaption", tag("b", example["name"]), score)
    return tag("figure", caption, tag("div", panels, class_="panels"))


def _class_label(evaluation: dict[str, Any], index: int) -> Markup:
    red, green, blue = (int(part) for part in evaluation["colors"][index])
    swatch = tag("i", class_="swatch", style=f"background:rgb({red},{green},{blue})")
    return tag("span", swatch, evaluation["classes"][index])


def _when(evaluation: dict[str, Any]) -> Markup:
    text = f"From the latest evaluation, with the weights of step {number(evaluation.get('step'))}."
    return tag("p", text, class_="note")
