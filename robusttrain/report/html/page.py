"""The page: its heading, and the sections that every run has."""

import itertools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import robusttrain
from robusttrain.report.html import evaluation
from robusttrain.report.html.charts import line_chart
from robusttrain.report.html.markup import Markup, bar, duration, is_number, number, table, tag
from robusttrain.report.html.record import RunRecord

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STATES = ("running", "finished", "stopped", "failed")
_ROUTINE = {"start", "data", "notice", "checkpoint", "best", "finish", "finished", "eval"}
_UNPLOTTED = {"epoch", "time", "version", "skipped"}
_OPEN_CHARTS, _MOST_CHARTS = 9, 120
_OPEN_EVENTS = 60
_MOST_TILES = 4


def render_page(record: RunRecord) -> str:
    builders: dict[str, Callable[[RunRecord], list[Markup]]] = {
        "Diagnosis": _diagnosis,
        "Curves": _curves,
        "Scores": _scores,
        "Classes": partial(evaluation.for_each_set, evaluation.class_scores),
        "Confusion matrix": partial(evaluation.for_each_set, evaluation.confusion),
        "Best and worst predictions": partial(evaluation.for_each_set, evaluation.predictions),
        "Test scores": _test_scores,
        "Where the time went": _time_spent,
        "Timeline": _timeline,
        "Config": _config,
    }
    built = {title: _guarded(builder, record) for title, builder in builders.items()}
    sections = {title: body for title, body in built.items() if body}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{record.name} · robusttrain"),
        tag("style", Markup(Path(__file__).with_name("style.css").read_text("utf-8"))),
    )
    body = tag(
        "body",
        tag("header", _guarded(_heading, record)),
        tag("nav", [tag("a", title, href=f"#{_anchor(title)}") for title in sections]),
        [tag("section", tag("h2", t), part, id=_anchor(t)) for t, part in sections.items()],
        tag("footer", f"Written by robusttrain {robusttrain.__version__}, {_clock(time.time())}."),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _guarded(builder: Callable[[RunRecord], list[Markup]], record: RunRecord) -> list[Markup]:
    """The page matters most after a failure, so a malformed file breaks only its section."""
    try:
        return builder(record)
    except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError) as error:
        text = f"The run's files for this part are malformed ({error!r})."
        return [tag("p", text, class_="note")]


def _anchor(title: str) -> str:
    return title.lower().replace(" ", "-")


def _clock(moment: Any) -> str:
    if not is_number(moment) or not 0 <= moment < 2**35:
        return "–"
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def _incidents(record: RunRecord) -> list[dict[str, Any]]:
    return [event for event in record.events if str(event.get("kind")) not in _ROUTINE]


def _last_step(record: RunRecord) -> float:
    steps = [series[-1][0] for series in record.curves.values()]
    reached: Any = record.status.get("step")
    return max([0, *steps, reached if is_number(reached) else 0])


def _final_scores(record: RunRecord) -> dict[str, float]:
    scores = {name: series[-1][1] for name, series in record.curves.items()}
    scores = {name: value for name, value in scores.items() if name.startswith("val/")}
    for row in reversed(record.later_evaluations):
        scores = scores or {name: row[name] for name in row if name.startswith("val/")}
    return scores


def _overall(names: Iterable[str]) -> list[str]:
    """Those that are not a class's: `val/map`, or with named sets `val/night/map`, in turns."""
    scores = [name for name in names if "/" in name]
    depth = min((name.count("/") for name in scores), default=0)
    by_set = defaultdict(list)
    for name in (name for name in scores if name.count("/") == depth):
        by_set[name.rpartition("/")[0]].append(name)
    return [name for turn in itertools.zip_longest(*by_set.values()) for name in turn if name]


def _heading(record: RunRecord) -> list[Markup]:
    status = record.status
    state = status.get("state") if status.get("state") in _STATES else None
    total = f" of {number(status['total_steps'])}" if is_number(status.get("total_steps")) else ""
    scores = _final_scores(record)
    tiles = [(name, number(scores[name])) for name in _overall(scores)[:_MOST_TILES]]
    if losses := record.curves.get("train/loss"):
        tiles.append(("train/loss", number(losses[-1][1])))
    tiles.append(("steps", f"{number(_last_step(record))}{total}"))
    if spent := _seconds(record):
        tiles.append(("time", duration(sum(spent.values()))))
    tiles.append(("incidents", number(len(_incidents(record)))))
    facts = [record.setting("trainer"), record.setting("options", "data")]
    facts = [fact for fact in facts if isinstance(fact, str)]
    if is_number(status.get("started")):
        facts.append(f"started {_clock(status['started'])}")
    message = status.get("message") if state != "finished" else None
    return [
        tag("h1", record.name, state and tag("span", state, class_=f"state {state}")),
        tag("p", " · ".join(facts), class_="note"),
        tag("pre", message, class_="message") if message else Markup(),
        tag("dl", [tag("div", tag("dt", name), tag("dd", value)) for name, value in tiles]),
    ]


def _diagnosis(record: RunRecord) -> list[Markup]:
    if not record.diagnosis:
        return []
    is_failed = record.status.get("state") == "failed"
    title = "diagnosis.txt" if is_failed else "diagnosis.txt, from a fault along the way"
    return [_folded(title, tag("pre", record.diagnosis), is_open=is_failed)]


def _curves(record: RunRecord) -> list[Markup]:
    overall = _overall(_final_scores(record))
    leading = ["train/loss", *overall[:2], "lr"]
    names = [name for name in record.curves if name not in _UNPLOTTED]
    if not names:
        return [tag("p", "No training step has been logged.", class_="note")]
    by_class = {name for name in names if name.count("/") > 1} - set(overall)
    names.sort(key=lambda name: (*[name != first for first in leading], name in by_class))
    marks = [event["step"] for event in _incidents(record) if is_number(event.get("step"))]
    last = _last_step(record)
    charts = [line_chart(name, record.curves[name], last, marks) for name in names[:_MOST_CHARTS]]
    notes = ["By step. Where steps are dense, the line is their mean and the band their range."]
    if marks:
        notes.append("Red lines mark incidents.")
    if record.stride > 1:
        notes.append(f"One training step in {record.stride} is shown.")
    if len(names) > _MOST_CHARTS:
        notes.append(f"{len(names) - _MOST_CHARTS} more curves are only in metrics.jsonl.")
    parts = [tag("p", " ".join(notes), class_="note")]
    parts.append(tag("div", charts[:_OPEN_CHARTS], class_="charts"))
    if rest := charts[_OPEN_CHARTS:]:
        parts.append(_folded(f"{len(rest)} more curves", tag("div", rest, class_="charts")))
    return parts


def _scores(record: RunRecord) -> list[Markup]:
    """Each evaluation as a row. Per-class scores have a section of their own."""
    by_step: dict[float, dict[str, Any]] = {}
    for name in _overall(name for name in record.curves if name.startswith("val/")):
        for step, value in record.curves[name]:
            by_step.setdefault(step, {})[name] = value
    rows = [(number(step), by_step[step]) for step in sorted(by_step)]
    return _score_table(rows + _later_rows(record, of_validation=True))


def _test_scores(record: RunRecord) -> list[Markup]:
    """From `robusttrain eval --split`."""
    classes = evaluation.for_each_set(evaluation.class_scores, record, of_validation=False)
    return _score_table(_later_rows(record, of_validation=False)) + classes


def _later_rows(record: RunRecord, of_validation: bool) -> list[tuple[str, dict[str, Any]]]:
    rows = []
    for row in record.later_evaluations:
        if names := _overall(name for name in row if name.startswith("val/") == of_validation):
            rows.append((f"{number(row.get('step'))} (eval)", {name: row[name] for name in names}))
    return rows


def _score_table(rows: list[tuple[str, dict[str, Any]]]) -> list[Markup]:
    names = [*dict.fromkeys(name for _, row in rows for name in row)][:16]
    if not names:
        return []
    head = ["Step", *(name.removeprefix("val/") for name in names)]
    cells = [[step, *(number(row.get(name)) for name in names)] for step, row in rows]
    parts = []
    if earlier := cells[:-12]:
        parts.append(_folded(f"{len(earlier)} earlier", table(head, earlier, "figures")))
    return [*parts, table(head, cells[-12:], "figures")]


def _seconds(record: RunRecord) -> dict[str, float]:
    spent = record.status.get("seconds")
    spent = spent if isinstance(spent, dict) else {}
    return {phase: value for phase, value in spent.items() if is_number(value) and value > 0}


def _time_spent(record: RunRecord) -> list[Markup]:
    if not (spent := _seconds(record)):
        return []
    total = sum(spent.values())
    rows = [
        [phase, duration(seconds), f"{seconds / total:.1%}", bar(seconds / total)]
        for phase, seconds in sorted(spent.items(), key=lambda item: -item[1])
        if seconds >= total / 2000
    ]
    note = tag("p", "On rank 0, summed over the run.", class_="note")
    return [note, table(["Phase", "Time", "Share", ""], rows, "figures")]


def _timeline(record: RunRecord) -> list[Markup]:
    counts = Counter(str(event.get("kind")) for event in _incidents(record))
    summary = ", ".join(f"{count} × {_words(kind)}" for kind, count in counts.most_common())
    parts = [tag("p", f"Incidents: {summary}." if counts else "No incidents.", class_="note")]
    rows = [
        [
            _clock(event.get("time")),
            number(event.get("step")),
            number(event.get("rank")),
            tag("span", _words(kind), class_="kind" if kind in _ROUTINE else "kind alarm"),
            str(event.get("message", "")),
        ]
        for event in record.events
        for kind in [str(event.get("kind"))]
    ]
    head = ["Time", "Step", "Rank", "Kind", "What happened"]
    if rows:
        parts.append(table(head, rows[:_OPEN_EVENTS], "events"))
    if later := rows[_OPEN_EVENTS:]:
        parts.append(_folded(f"{len(later):,} later events", table(head, later, "events")))
    return parts


def _words(kind: str) -> str:
    return re.sub("_+", " ", kind)


def _config(record: RunRecord) -> list[Markup]:
    return [_folded("config.yaml", tag("pre", record.config_text))] if record.config_text else []


def _folded(title: str, content: Markup, is_open: bool = False) -> Markup:
    return tag("details", tag("summary", title), content, open="" if is_open else None)
