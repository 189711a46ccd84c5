"""Read what a part has left in its folder, and give a verdict. The runner adds the exit status."""

from collections import Counter
from pathlib import Path

from robusttrain.rundir.files import read_json, read_lines
from scripts.benchmark.figures import Figure
from scripts.gpu_check.results import Result, Verdict, tail

FATES, FIGURES, RUN = "fates.jsonl", "figures.json", "run"
_FAILURES_IN_FULL = 5
_TROUBLE = ("restart", "worker_restart", "skip", "checkpoint_failed")


def judge_doctor(folder: Path, output: str) -> Result:
    """Its findings describe the machine, so they are kept even if all is well."""
    return Result(Verdict.PASSED, tail(output, 1), tail(output, 80))


def judge_tests(folder: Path, output: str) -> Result:
    tests = {line["test"]: line for line in read_lines(folder / FATES)}
    if not tests:
        return Result(Verdict.FAILED, "no test ran")
    counts = Counter(line["fate"] for line in tests.values())
    details, explained = [], 0
    for name, line in tests.items():
        if line["fate"] == "skipped":
            details.append(f"skipped: {name}: {line['text']}")
        elif line["fate"] != "passed":
            details.append(f"{line['fate']}: {name}")
        if line["fate"] == "failed":
            explained += 1
            details.append(tail(line["text"], 40 if explained <= _FAILURES_IN_FULL else 3) + "\n")
    if counts["unfinished"]:
        details.append(tail(output, 20))
    verdict = Verdict.SKIPPED if counts["skipped"] else Verdict.PASSED
    verdict = verdict if counts.keys() <= {"passed", "skipped"} else Verdict.FAILED
    summary = ", ".join(f"{count} {fate}" for fate, count in sorted(counts.items()))
    return Result(verdict, f"tests: {summary}", "\n".join(details))


def judge_figures(is_judged: bool, folder: Path, output: str) -> Result:
    measures = [one for one in read_json(folder / FIGURES).values() if isinstance(one, dict)]
    figures = [Figure(**fields) for measure in measures for fields in measure.values()]
    targets = [figure for figure in figures if figure.target]
    if not targets:
        return Result(Verdict.FAILED, "no figure with a target", figures=figures)
    if not is_judged:
        return Result(Verdict.PASSED, "it ran; the figures are not judged", figures=figures)
    met = sum(not figure.is_missed for figure in targets)
    verdict = Verdict.PASSED if met == len(targets) else Verdict.MISSED
    return Result(verdict, f"targets met: {met} of {len(targets)}", figures=figures)


def judge_recipe(gpu: str, steps: int, folder: Path, output: str) -> Result:
    """A run can finish on the CPU, or after a restart, and still exit with 0."""
    last = (read_lines(folder / RUN / "metrics.jsonl") or [{}])[-1]
    events = read_lines(folder / RUN / "events.jsonl")
    if last.get("step") != steps:
        return Result(Verdict.FAILED, f"it did not finish its {steps} steps")
    if gpu not in output:
        return Result(Verdict.FAILED, f"it did not run on the {gpu}")
    if trouble := sorted({event["kind"] for event in events if event["kind"] in _TROUBLE}):
        return Result(Verdict.FAILED, f"it finished, but after these events: {', '.join(trouble)}")
    if "train/loss" not in last or not any(name.startswith("val/") for name in last):
        return Result(Verdict.FAILED, "its last step has no finite loss, or no score")
    fallbacks = [event["message"] for event in events if event["kind"] == "fallback"]
    summary = f"{steps} steps and an evaluation; loss {last['train/loss']:.3g}"
    return Result(Verdict.PASSED, summary, "\n".join(fallbacks))
