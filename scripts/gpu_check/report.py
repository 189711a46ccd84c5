"""The report file. It is valid at every moment, even if the check is killed."""

import contextlib
import re
import textwrap
import time
from collections import Counter
from pathlib import Path

from robusttrain.rundir.files import write_atomically
from scripts.gpu_check.results import Result, Verdict

_SIMULATED = (
    "ON SIMULATED GPUS. No real GPU took part. Every timing and figure below is meaningless."
)


class Report:
    def __init__(
        self, file: Path, facts: dict[str, str], started: float, is_simulated: bool, is_quick: bool
    ) -> None:
        self.file = file
        self.facts = facts
        self.started = started  # on the monotonic clock
        self.is_simulated = is_simulated
        self.is_quick = is_quick
        self.results: dict[str, Result] = {}

    def record(self, name: str, result: Result) -> None:
        self.results[name] = result
        write_atomically(self.file, self.text().encode(errors="replace"), durable=False)

    def show(self, name: str) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone, but the file must be written
            print(self._row(name), flush=True)

    def conclusion(self) -> str:
        counts = Counter(result.verdict for result in self.results.values())
        tally = ", ".join(f"{counts[one]} {one.value}" for one in Verdict if counts[one])
        where = " on simulated GPUs" if self.is_simulated else ""
        return f"Parts{where}: {tally}, after {time.monotonic() - self.started:.0f} s."

    def text(self) -> str:
        sections = [_SIMULATED] if self.is_simulated else []
        sections.append(f"robusttrain GPU check\n{self.conclusion()}")
        sections.append("\n".join(f"  {name:<10} {fact}" for name, fact in self.facts.items()))
        sections.append("\n".join(map(self._row, self.results)))
        sections += self._figures()
        sections += [
            f"--- {name} ---\n{textwrap.indent(result.details.rstrip(), '  ')}"
            for name, result in self.results.items()
            if result.details
        ]
        return _without_home("\n\n".join(sections)) + "\n"

    def _row(self, name: str) -> str:
        result = self.results[name]
        seconds = "" if result.seconds is None else f"{result.seconds:.0f} s"
        return f"  {name:<10} {result.verdict.value:<8} {seconds:>6}  {result.summary}".rstrip()

    def _figures(self) -> list[str]:
        is_judged = not (self.is_simulated or self.is_quick)
        lines = [one.line(is_judged) for result in self.results.values() for one in result.figures]
        title = "Figures: the median, the middle half of the rounds, and the target"
        if self.is_simulated:
            title += ". MEANINGLESS on simulated GPUs"
        elif self.is_quick:
            title += ". The targets are not for the small sizes of --quick"
        return ["\n".join([title, *lines])] if lines else []


def _without_home(text: str) -> str:
    """The report is for pasting in public, so it leaves out the user's name."""
    home = Path("~").expanduser()
    if len(home.parts) < 2:
        return text
    return re.sub(rf"(?<![\w/]){re.escape(str(home))}(?![\w-])", "~", text)
