"""What the check runs, with the most informative parts first."""

import sys
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from robusttrain.watch.resources import usable_cores
from scripts.gpu_check import judges
from scripts.gpu_check.processes import ROOT
from scripts.gpu_check.results import FOLDER, Part

USUAL_SECONDS = 560  # ten minutes, less a margin for ending a part's processes
# The limits add up to more than the total, since a healthy part ends well before its limit.
LIMITS = {
    "doctor": 45,
    "tests": 130,
    "drills": 170,
    "deeplab": 60,
    "step": 90,
    "files": 170,
    "step-all": 120,
    "detector": 60,
    "rtdetr": 90,
}
_PYTHON = [sys.executable, "-m"]
_CORES_FOR_A_TEST, _MOST_TESTS_AT_ONCE = 4, 4


@dataclass(frozen=True)
class Plan:
    gpus: list[str]
    seconds: float  # for the whole check. Each part's limit grows and shrinks with it.
    is_quick: bool

    def parts(self) -> list[Part]:
        has_detr = all(map(find_spec, ("transformers", "scipy")))
        cards = len(self.gpus)
        return [
            self._doctor(),
            self._tests("tests", "gpu and not drill"),
            self._tests("drills", "gpu and drill"),
            self._recipe("deeplab"),
            self._benchmark("step", "step", ranks=1, rounds=16),
            self._benchmark("files", "files", ranks=1, rounds=7),
            *[self._benchmark("step-all", "step", ranks=cards, rounds=10)] * (cards > 1),
            self._recipe("detector"),
            self._recipe("rtdetr", "" if has_detr else "it needs transformers and scipy"),
        ]

    def _limit(self, name: str) -> float:
        return LIMITS[name] * self.seconds / USUAL_SECONDS

    def _doctor(self) -> Part:
        # Each further card takes longer to connect, and makes a fallback more likely to be needed.
        limit = self._limit("doctor") * (1 + (len(self.gpus) - 1) / 4)
        timeout = min(max(0.85 * limit, 1), 3600)  # so that it can still say which probe hung
        command = [*_PYTHON, "robusttrain", "doctor", FOLDER, f"--timeout={timeout:.0f}"]
        return Part("doctor", command, limit, judges.judge_doctor)

    def _tests(self, name: str, markers: str) -> Part:
        # The other test files take long to import, and some need packages that may be missing.
        files = [str(f) for f in sorted(ROOT.glob("tests/**/test_*.py")) if _is_for_gpus(f)]
        command = pytest_command("-m", markers, *files)
        workers = min(usable_cores() // _CORES_FOR_A_TEST, _MOST_TESTS_AT_ONCE)
        if workers > 1 and find_spec("xdist") and not self.is_quick:
            command += ["-p", "xdist.plugin", f"--numprocesses={workers}", "--dist=worksteal"]
        return Part(name, command, self._limit(name), judges.judge_tests)

    def _recipe(self, name: str, reason_to_skip: str = "") -> Part:
        steps = 3 if self.is_quick else 30
        command = [*_PYTHON, "robusttrain", "fit", f"configs/{name}.yaml", f"train.steps={steps}"]
        command += [f"run.dir={FOLDER}/{judges.RUN}", f"eval.every_steps={steps}"]
        if self.is_quick:
            command += [f"train.batch_size={2 * len(self.gpus)}"]
        judge = partial(judges.judge_recipe, self.gpus[0], steps)
        return Part(name, command, self._limit(name), judge, reason_to_skip)

    def _benchmark(self, name: str, measure: str, ranks: int, rounds: int) -> Part:
        command = [*_PYTHON, "scripts.benchmark", "--only", measure, "--ranks", str(ranks)]
        command += ["--peers", "--json", f"{FOLDER}/{judges.FIGURES}"]  # no peer but our own loops
        command += ["--quick", "--rounds=1"] if self.is_quick else [f"--rounds={rounds}"]
        judge = partial(judges.judge_figures, not self.is_quick)
        return Part(name, command, self._limit(name), judge)


def pytest_command(*arguments: str) -> list[str]:
    """It loads none of the machine's own plugins, which could change what runs."""
    python = ["env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *_PYTHON]
    plugins = ["-p", "scripts.gpu_check.pytest_plugin", "-p", "no:cacheprovider"]
    files = [f"--fates={FOLDER}/{judges.FATES}", f"--basetemp={FOLDER}/tmp"]
    return [*python, "pytest", *plugins, *files, "--quiet", "--tb=short", *arguments]


def _is_for_gpus(file: Path) -> bool:
    return "pytest.mark.gpu" in file.read_text("utf-8")
