"""One function for each group of rows in docs/performance.md."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from robusttrain.rundir.files import read_json, read_lines
from scripts.benchmark.contender import OURS, ROOT, WATCHED, Contender, Entry
from scripts.benchmark.figures import Figure, milliseconds, ratios
from scripts.benchmark.setting import Setting
from scripts.benchmark.stamps import Stamp
from scripts.benchmark.turns import take_turns, warmed_up


def step(setting: Setting) -> Iterator[Figure]:
    """Step time of DeepLabV3+ on ResNet-18, from memory"""
    for ranks in setting.world_sizes:
        arguments = setting.segmenter(ranks)
        entries = {name: Entry(name, ranks, arguments) for name in ("bare", *setting.peers, OURS)}
        if ranks > 1:
            entries["SyncBN"] = Entry(OURS, ranks, [*arguments, "train.sync_bn=true"])
        with warmed_up(entries, setting.warm_up_steps) as players:
            times = take_turns(players, setting.rounds, 0.6 if setting.gpus else 1.0)
        yield Figure(f"{ranks} rank(s): bare loop", milliseconds(times["bare"]), "ms")
        for name in list(entries)[1:]:
            label = f"{OURS} with SyncBN" if name == "SyncBN" else name
            shares, limit = ratios(times[name], times["bare"]), 1.02 if name == OURS else None
            yield Figure(f"{ranks} rank(s): {label} / bare", shares, at_most=limit)
        if ranks > 1:
            shares, limit = ratios(times["SyncBN"], times[OURS]), None if setting.gpus else 1.25
            yield Figure(f"{ranks} rank(s): SyncBN / local BatchNorm", shares, at_most=limit)


def overhead(setting: Setting) -> Iterator[Figure]:
    """Time added to each step of a tiny model"""
    for ranks in setting.world_sizes:
        arguments = setting.workload("Tiny", "train.precision=fp32")
        entries = {name: Entry(name, ranks, arguments) for name in ("bare", *setting.peers, OURS)}
        with warmed_up(entries, steps=100) as players:
            times = take_turns(players, setting.rounds, 0.4)
        bare = milliseconds(times.pop("bare"))
        added = {
            name: [own - base for own, base in zip(milliseconds(each), bare, strict=True)]
            for name, each in times.items()
        }
        yield Figure(f"{ranks} rank(s): bare loop", bare, "ms")
        for name, each in added.items():
            has_target = name == OURS and "accelerate" in added
            limit = statistics.median(added["accelerate"]) if has_target else None
            yield Figure(f"{ranks} rank(s): {name} adds", each, "ms", at_most=limit)


def guards(setting: Setting) -> Iterator[Figure]:
    """Time inside the guards of state, data and training health: the DeepLab recipe's demo"""
    steps = 4 if setting.is_quick else 10 * setting.rounds
    arguments = ["configs/deeplab.yaml", "trainer=scripts.benchmark.guard_times:TimedDeepLab"]
    arguments += [f"options.image_size={setting.side}", "train.steps=99999", "data.workers=0"]
    for ranks in setting.world_sizes:
        with contextlib.closing(Contender(Entry(OURS, ranks, arguments))) as job:
            file = job.run_dir / "guards.jsonl"
            job.wait_for(lambda f=file: f.exists() and f.read_bytes().count(b"\n") > steps)  # type: ignore[misc]
            first, *_, last = read_lines(file)[: steps + 1]
        spent = {name: (last[name] - first[name]) / steps for name in first}
        whole = spent.pop("time")
        yield Figure(f"{ranks} rank(s): a step", milliseconds([whole]), "ms")
        for name, seconds in spent.items():
            yield Figure(f"{ranks} rank(s): {name}", milliseconds([seconds]), "ms")
        share = 100 * sum(spent.values()) / whole
        yield Figure(f"{ranks} rank(s): all, of a step", [share], "%", at_most=1)


def watch(setting: Setting) -> Iterator[Figure]:
    """A bare loop under `robusttrain watch`, against the same loop alone"""
    for ranks in setting.world_sizes:
        names, label = ("bare", WATCHED), f"{ranks} rank(s):"
        # The cost is far below the noise of a real step, so it is also taken on a tiny model.
        arguments = setting.workload("Tiny", "train.precision=fp32")
        with warmed_up({name: Entry(name, ranks, arguments) for name in names}, 100) as players:
            tiny = take_turns(players, setting.rounds, 0.4)
        added = [own - bare for own, bare in zip(tiny[WATCHED], tiny["bare"], strict=True)]
        yield Figure(f"{label} added to a tiny model's step", milliseconds(added), "ms")
        entries = {name: Entry(name, ranks, setting.segmenter(ranks)) for name in names}
        entries["again"] = entries["bare"]  # to show the noise
        with warmed_up(entries, setting.warm_up_steps) as players:
            watcher = players[WATCHED].roots[0]
            used = sum(watcher.cpu_times()[:2])
            times = take_turns(players, setting.rounds, 0.6 if setting.gpus else 2.0)
            share = (sum(watcher.cpu_times()[:2]) - used) / players[WATCHED].seconds_played
        yield Figure(f"{label} DeepLabV3+, bare", milliseconds(times["bare"]), "ms")
        yield Figure(f"{label} watched / bare", ratios(times[WATCHED], times["bare"]))
        yield Figure(f"{label} bare / bare", ratios(times["again"], times["bare"]))
        yield Figure(f"{label} the watcher, of one core", [100 * share], "%")
        # At worst, the watcher takes all its time from a rank that the others wait for.
        cost = statistics.median(added) / statistics.median(times["bare"]) + share
        yield Figure(f"{label} both, of a step", [100 * cost], "%", at_most=1)


def files(setting: Setting) -> Iterator[Figure]:
    """Images per second from files: the recipes on their defaults, on one rank"""
    from scripts.benchmark.from_files import write_files

    target = 1.3 if setting.gpus else 1.5 if setting.has_bf16 else None
    with tempfile.TemporaryDirectory() as root:
        write_files(Path(root), setting.file_count, setting.side)
        for recipe, data in (("DeepLab", "masks"), ("Detector", "boxes")):
            arguments = [f"configs/{recipe.lower()}.yaml", f"options.data={root}/{data}"]
            arguments += [f"trainer=scripts.benchmark.from_files:Stamped{recipe}"]
            arguments += ["options.pretrained=false", "options.val_fraction=0", "train.steps=99999"]
            arguments += [f"train.batch_size={setting.batch}"]
            entries = {name: Entry(name, 1, arguments) for name in ("plain", OURS)}
            with warmed_up(entries, setting.warm_up_steps) as players:
                ours = players[OURS]
                before = ours.seconds_fetching()
                # Batches arrive in bursts, and a turn on a GPU must cover several bursts.
                times = take_turns(players, setting.rounds, 1.5 if setting.gpus else 1.0)
                waiting = (ours.seconds_fetching() - before) / ours.seconds_played
            for name, each in times.items():
                yield Figure(f"{recipe}: {name}", [setting.batch / one for one in each], "/s")
            shares = ratios(times["plain"], times[OURS])
            yield Figure(f"{recipe}: {OURS} / plain", shares, at_least=target)
            limit = 5 if setting.gpus else None
            yield Figure(f"{recipe}: time spent fetching", [100 * waiting], "%", at_most=limit)


def checkpoint(setting: Setting) -> Iterator[Figure]:
    """Training paused by a checkpoint"""
    every = setting.steps_between_checkpoints
    steps = every * (setting.repeats + 2) + 1
    arguments = setting.segmenter(
        1, f"checkpoint.every_steps={every}", f"train.steps={steps}", name="Saving"
    )
    with contextlib.closing(Contender(Entry(OURS, 1, arguments))) as contender:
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
    arguments = setting.segmenter(2, "train.sync_bn=true", "run.max_restarts=99")
    with contextlib.closing(Contender(Entry(OURS, 2, arguments))) as contender:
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
    rival, limit = ("lightning", 1) if "lightning" in setting.peers else ("bare", None)
    for ranks in setting.world_sizes:
        times: dict[str, list[float]] = {rival: [], OURS: []}
        for name in list(times) * setting.repeats:
            with contextlib.closing(Contender(Entry(name, ranks, setting.segmenter(ranks)))) as job:
                times[name].append(job.wait_for_stamps(1)[0].time - job.started)
        for name, each in times.items():
            yield Figure(f"{ranks} rank(s): {name}", each, "s")
        shares = ratios(times[OURS], times[rival])
        yield Figure(f"{ranks} rank(s): {OURS} / {rival}", shares, at_most=limit)
    started = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", OURS, "--help"], cwd=ROOT, capture_output=True, check=True
    )
    yield Figure("robusttrain --help", [time.monotonic() - started], "s")


def scaling(setting: Setting) -> Iterator[Figure]:
    """Work per rank for the agreement and the watcher, on a tiny model"""
    for ranks in (2, 4, 8):
        entry = Entry(OURS, ranks, setting.workload("Agreeing"))
        with contextlib.closing(Contender(entry)) as contender:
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


MEASURES = [step, overhead, guards, watch, files, checkpoint, recovery, launch, scaling]
