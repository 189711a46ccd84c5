"""One function for each row of docs/performance.md."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from robusttrain.rundir.files import read_json
from scripts.benchmark.contender import OURS, ROOT, Contender, take_turns, warmed_up
from scripts.benchmark.figures import Figure, milliseconds, ratios
from scripts.benchmark.stamps import Stamp

_PEERS = ("bare", "accelerate", "lightning")
_BATCH = 8


@dataclass(frozen=True)
class Setting:
    gpus: int
    has_bf16: bool
    rounds: int

    @property
    def world_sizes(self) -> list[int]:
        return [1] if self.gpus == 1 else [1, 2]

    @property
    def side(self) -> int:
        return 512 if self.gpus else 128

    @property
    def stride(self) -> int:
        """A stamp makes a GPU wait, so there it comes only now and then."""
        return 10 if self.gpus else 1

    @property
    def repeats(self) -> int:
        """For what costs a start or a restart each time."""
        return max(self.rounds // 4, 1)

    def workload(self, name: str, *overrides: str) -> list[str]:
        size = [f"options.side={self.side}"] * (name in ("Segmenter", "Saving"))
        trainer = f"trainer=scripts.benchmark.workloads:{name}"
        return ["scripts/benchmark/workload.yaml", trainer, *size, *overrides]


def step(setting: Setting) -> Iterator[Figure]:
    """Step time of DeepLabV3+ on ResNet-18, batch 8, from memory"""
    arguments, stride = setting.workload("Segmenter"), setting.stride
    for ranks in setting.world_sizes:
        starts = {n: partial(Contender, n, ranks, arguments, stride) for n in (*_PEERS, OURS)}
        if ranks > 1:
            starts["SyncBN"] = partial(Contender, OURS, ranks, [*arguments, "train.sync_bn=true"])
        with warmed_up(starts) as contenders:
            times = take_turns(contenders, setting.rounds, 1.0)
        yield Figure(f"{ranks} rank(s): bare loop", milliseconds(times["bare"]), "ms")
        for name in list(starts)[1:]:
            label = f"{OURS} with SyncBN" if name == "SyncBN" else name
            shares, limit = ratios(times[name], times["bare"]), 1.02 if name == OURS else None
            yield Figure(f"{ranks} rank(s): {label} / bare", shares, at_most=limit)
        if ranks > 1:
            shares, limit = ratios(times["SyncBN"], times[OURS]), None if setting.gpus else 1.25
            yield Figure("SyncBN / local BatchNorm", shares, at_most=limit)


def overhead(setting: Setting) -> Iterator[Figure]:
    """Time added to each step of a tiny model"""
    arguments = setting.workload("Tiny", "train.precision=fp32")
    for ranks in setting.world_sizes:
        starts = {n: partial(Contender, n, ranks, arguments, 10) for n in (*_PEERS, OURS)}
        with warmed_up(starts, stamps=10) as contenders:
            times = take_turns(contenders, setting.rounds, 0.4)
        bare = milliseconds(times.pop("bare"))
        added = {
            name: [own - base for own, base in zip(milliseconds(each), bare, strict=True)]
            for name, each in times.items()
        }
        yield Figure(f"{ranks} rank(s): bare loop", bare, "ms")
        for name, each in added.items():
            limit = statistics.median(added["accelerate"]) if name == OURS else None
            yield Figure(f"{ranks} rank(s): {name} adds", each, "ms", at_most=limit)


def files(setting: Setting) -> Iterator[Figure]:
    """Images per second from files: the recipes on their defaults, on one rank"""
    from scripts.benchmark.from_files import write_files

    target = 1.3 if setting.gpus else 1.5 if setting.has_bf16 else None
    with tempfile.TemporaryDirectory() as root:
        write_files(Path(root), 512 if setting.gpus else 128, setting.side)
        for recipe, data in (("DeepLab", "masks"), ("Detector", "boxes")):
            arguments = [f"configs/{recipe.lower()}.yaml", f"options.data={root}/{data}"]
            arguments += [f"trainer=scripts.benchmark.from_files:Stamped{recipe}"]
            arguments += ["options.pretrained=false", "options.val_fraction=0", "train.steps=99999"]
            starts = {
                n: partial(Contender, n, 1, arguments, setting.stride) for n in ("plain", OURS)
            }
            with warmed_up(starts) as contenders:
                times = take_turns(contenders, setting.rounds, 1.0)
                waiting = _waiting_share(contenders[OURS])
            for name, each in times.items():
                yield Figure(f"{recipe}: {name}", [_BATCH / one for one in each], "/s")
            shares = ratios(times["plain"], times[OURS])
            yield Figure(f"{recipe}: {OURS} / plain", shares, at_least=target)
            limit = 5 if setting.gpus else None
            yield Figure(f"{recipe}: time spent fetching", [100 * waiting], "%", at_most=limit)


def _waiting_share(contender: Contender) -> float:
    """From the run's own account, over a stretch with no suspension in it."""

    def spent() -> dict[str, float]:
        return read_json(contender.run_dir / "status.json")["seconds"]

    contender.tell_all("resume")
    contender.wait_for_stamps(2, time.monotonic() + 1.5)
    before = spent()
    contender.wait_for_stamps(2, time.monotonic() + 3)
    lately = {phase: seconds - before.get(phase, 0) for phase, seconds in spent().items()}
    return lately["fetching"] / sum(lately.values())


def checkpoint(setting: Setting) -> Iterator[Figure]:
    """Training paused by a checkpoint"""
    every = 100 if setting.gpus else 5  # long enough for the last one to be on disk
    steps = every * (setting.repeats + 2) + 1
    arguments = setting.workload(
        "Saving", f"checkpoint.every_steps={every}", f"train.steps={steps}"
    )
    with contextlib.closing(Contender(OURS, 1, arguments)) as contender:
        contender.wait_for(lambda: read_json(contender.run_dir / "times.json"))
        times = read_json(contender.run_dir / "times.json")
    first, *pauses = (gap - statistics.median(times["other"]) for gap in times["saving"])
    yield Figure("a blocking torch.save", milliseconds(times["blocking"]), "ms")
    yield Figure("the first pause, which also allocates", milliseconds([first]), "ms")
    yield Figure("each later pause", milliseconds(pauses), "ms")
    yield Figure("pause / torch.save", ratios(pauses, times["blocking"][1:]), at_most=0.25)


def recovery(setting: Setting) -> Iterator[Figure]:
    """From a rank's death to the next step: DeepLabV3+ on two ranks, with SyncBN"""
    gaps, losses = [], []
    arguments = setting.workload("Segmenter", "train.sync_bn=true", "run.max_restarts=99")
    with contextlib.closing(Contender(OURS, 2, arguments)) as contender:
        stamps = contender.wait_for_stamps(8)
        cold, pace = stamps[0].time - contender.started, _pace(stamps[3:])
        for _ in range(setting.repeats):
            (fork_server,) = contender.roots[0].children()
            ranks, last = fork_server.children(), contender.stamps()[-1]
            ranks[1].kill()
            died = time.monotonic()
            contender.wait_for(lambda old=ranks: not any(map(psutil.Process.is_running, old)))  # type: ignore[misc]
            after = contender.wait_for_stamps(5, time.monotonic())
            gaps.append(after[0].time - died)
            losses.append(after[-1].time - last.time - pace * (after[-1].step - last.step))
    yield Figure("a cold start", [cold], "s")
    yield Figure("death to the end of the next step", gaps, "s")
    yield Figure("that / a cold start", [gap / cold for gap in gaps], at_most=0.5)
    speeds = [100 * (1 - lost / 60) for lost in losses]
    yield Figure("speed left by one such loss a minute", speeds, "%", at_least=90)


def _pace(stamps: list[Stamp]) -> float:
    return (stamps[-1].time - stamps[0].time) / (stamps[-1].step - stamps[0].step)


def launch(setting: Setting) -> Iterator[Figure]:
    """From launch to the end of the first step of DeepLabV3+"""
    for ranks in setting.world_sizes:
        times: dict[str, list[float]] = {"lightning": [], OURS: []}
        for name in list(times) * setting.repeats:
            with contextlib.closing(Contender(name, ranks, setting.workload("Segmenter"))) as job:
                times[name].append(job.wait_for_stamps(1)[0].time - job.started)
        for name, each in times.items():
            yield Figure(f"{ranks} rank(s): {name}", each, "s")
        shares = ratios(times[OURS], times["lightning"])
        yield Figure(f"{ranks} rank(s): {OURS} / lightning", shares, at_most=1)
    started = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", OURS, "--help"], cwd=ROOT, capture_output=True, check=True
    )
    yield Figure("robusttrain --help", [time.monotonic() - started], "s")


def scaling(setting: Setting) -> Iterator[Figure]:
    """Work per rank for the agreement and the watcher, on a tiny model"""
    for ranks in (2, 4, 8):
        with contextlib.closing(Contender(OURS, ranks, setting.workload("Agreeing"))) as contender:
            contender.wait_for_stamps(2)
            watcher, started = contender.roots[0], time.monotonic()
            used = sum(watcher.cpu_times()[:2])
            time.sleep(setting.rounds / 2)
            contender.wait_for_stamps(51)
            share = (sum(watcher.cpu_times()[:2]) - used) / (time.monotonic() - started)
            spent = json.loads((contender.run_dir / "agreement-50.json").read_text())
        yield Figure(f"{ranks} ranks: exchanges per step", [spent["calls"]], "")
        yield Figure(f"{ranks} ranks: a rank's share of one", [spent["bytes"]], "bytes")
        yield Figure(f"{ranks} ranks: the rank's own CPU time", [1000 * spent["seconds"]], "ms")
        yield Figure(
            f"{ranks} ranks: the watcher, of one core, per rank", [100 * share / ranks], "%"
        )


MEASURES = [step, overhead, files, checkpoint, recovery, launch, scaling]
