"""The four checks: which trials each needs, and its verdict. No torch."""

import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from robusttrain.errors import ConfigError
from robusttrain.verify.comparison import (
    DATA,
    OUTCOMES,
    Gaps,
    Tolerance,
    changed_attributes,
    gaps,
    rounding_of_batch_norm,
)
from robusttrain.verify.findings import RANKS, REPEAT, RESTART, WORKERS, Discrepancy, Pair, explain
from robusttrain.verify.records import END, Item, TrialRecord
from robusttrain.verify.runner import TrialResult
from robusttrain.verify.trial import Trial
from robusttrain.watch.outcome import Ending
from robusttrain.wording import counted, listed

_NEEDS_16_BITS = re.compile(r"Half|BFloat16|b?float16|bf16|fp16")
_ABOUT_THE_TRIAL = re.compile(
    r" *(Step \d+ is saved|No step is saved|run\.max_restarts).*Details: .*"
)
_ABOUT_DATA = re.compile(r"\b(train|val) set\b|\bstream\b")
_MOST_RELAYED = 5  # of the engine's own warnings
CHECKS = (REPEAT, RANKS, WORKERS, RESTART)
_JITTER = 4e-6  # 32 units in the last place of float32
_BLIND = 0.25  # a tolerance at which a comparison says little


@dataclass
class Verdict:
    name: str
    status: Literal["same", "rounding", "differs", "failed", "skipped"]
    summary: str
    finding: Discrepancy | None = None


@dataclass
class Verification:
    """`run` takes a trial and the words for it."""

    trial: Trial
    run: Callable[[Trial, str], TrialResult]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._is_exact = False
        self._unsteady: frozenset[str] = frozenset()
        self._controls: dict[tuple[int, int], Gaps] = {}

    def verdicts(self, names: Sequence[str] = CHECKS) -> list[Verdict]:
        """All trials are compared with the one on several ranks, or on one if only that runs."""
        several, one = self._first_trials()
        self.base = base = several if several.has_finished else one
        if one.outcome.ending is Ending.REFUSED and not base.has_finished:
            raise ConfigError(one.outcome.text)
        found, reason = {}, "two runs must agree before they can be compared with a third"
        about_data = [text for text in base.messages("warning") if _ABOUT_DATA.search(text)]
        about_data = [text.replace("Excerpt.dataset", "dataset") for text in about_data]
        about_data += [text for text in base.messages("doubt") if "self.carry" in text]
        if error := base.record.facts.get("unscored"):
            self.notes.append(
                f"No metric was compared: summarize raised {error}, on so few samples or on any. "
                "A larger eval.batch_size gives it more."
            )
        self.notes += (base.messages("state", "skip", "bad_sample") + about_data)[:_MOST_RELAYED]
        if not base.has_finished:
            found[REPEAT], reason = _failure(REPEAT, one, "at all"), "the trainer does not run"
        elif list(names) != [RANKS]:
            found = self._repeat_and_workers()
        is_repeatable = REPEAT not in found or not found[REPEAT].finding
        if RANKS in names and (is_repeatable or several.has_finished != one.has_finished):
            found[RANKS] = self._ranks(several, one)
        if RESTART in names and is_repeatable:
            found[RESTART] = self._restart()
        self.notes[:] = dict.fromkeys(self.notes)
        return [found.get(name) or Verdict(name, "skipped", reason) for name in names]

    def fit_to_cpu(self, fixed: Collection[str]) -> None:
        """Time one small step, and cut the trials if they would be slow."""
        whole = self.trial
        probe = replace(whole, ranks=1, batch=2, is_probe=True)
        seconds = self.run(probe, "one step, to time it").record.facts.get("step_seconds", 0)
        self.trial = trial = whole.affordable(seconds / probe.batch, fixed)
        if trial != whole:
            self.notes.append(
                f"To be quick on the CPU, it ran {trial.epochs} epochs with a batch of "
                f"{trial.batch}, not {whole.epochs} with {whole.batch}. --epochs, and "
                "train.batch_size on the command line, are kept as they are."
            )

    def _first_trials(self) -> tuple[TrialResult, TrialResult]:
        while True:
            trial = self.trial
            several = self.run(trial, f"on {trial.ranks} ranks")
            if self._adapts_to(several):
                continue
            replays = several.has_finished and _store_streams(several)
            one = self.run(replace(trial, ranks=1, replays=replays), "on one rank")
            if not self._adapts_to(one):
                return several, one

    def _adapts_to(self, result: TrialResult) -> bool:
        """Whether the trials must begin again, with other settings."""
        trial, own = self.trial, self.trial.config.train.precision
        samples = result.record.facts.get("train_size") or trial.batch
        if samples < trial.batch and samples >= trial.ranks:
            self.trial = replace(trial, batch=samples // trial.ranks * trial.ranks)
            self.notes.append(f"The batch is {self.trial.batch}: the training set is so small.")
        elif result.messages("out_of_memory") and trial.batch >= 2 * trial.ranks:
            self.trial = trial.halved()
            self.notes.append(f"The batch is cut to {self.trial.batch}, to fit one rank's memory.")
        elif trial.precision != own and _NEEDS_16_BITS.search(result.outcome.traceback[-500:]):
            self.trial = replace(trial, precision=own)
            self.notes.append("The trainer needs 16 bits, so small differences pass as rounding.")
        return self.trial is not trial

    def _repeat_and_workers(self) -> dict[str, Verdict]:
        """One trial serves both checks, unless it differs."""
        trial, configured = self.base.trial, self.trial.config.data.workers
        has_stream = bool(self.base.record.streams)
        count = 1 if has_stream else 2  # a stream's order depends on the number
        title = f"without loader workers and with {count}"
        both = self.run(replace(trial, workers=count, is_fresh=True), "again, with loader workers")
        again = both
        if not both.has_finished or gaps(self.base.record, both.record, across_ranks=False):
            again = self.run(replace(trial, is_fresh=True), "again")
        repeat = self._compare(REPEAT, "two runs", again, ("in one run", "in the other"))
        if repeat.finding:
            return {REPEAT: repeat}
        self._is_exact = repeat.status == "same" and self.base.record.facts["device"] == "cpu"
        self._unsteady = frozenset(
            name
            for step in self.base.record.attributes
            for name in changed_attributes(self.base.record, again.record, step)
        )
        if both.has_finished and not any(batch.in_worker for batch in both.record.all_batches()):
            reason = next((m for m in both.messages("fallback") if "workers" in m), "none started")
            return {REPEAT: repeat, WORKERS: Verdict(WORKERS, "skipped", reason)}
        workers = self._compare(WORKERS, title, both, ("without workers", "with them"))
        if has_stream and not workers.finding and configured not in ("auto", 0, 1):
            more = self.run(replace(trial, workers=2), "with two loader workers")
            if more.has_finished:
                workers = _unsharded(WORKERS, more) or workers
            else:
                workers = _failure(WORKERS, more, "with two workers")
        return {REPEAT: repeat, WORKERS: workers}

    def _ranks(self, several: TrialResult, one: TrialResult) -> Verdict:
        ranks = several.trial.ranks
        if not several.has_finished:
            return _failure(RANKS, several, f"on {ranks} ranks, though it does on one")
        if not one.has_finished:
            return _failure(RANKS, one, f"on one rank, though it does on {ranks}")
        if found := _unsharded(RANKS, several):
            return found
        if several.record.streams:
            if not one.trial.replays:
                return Verdict(RANKS, "skipped", "the stream's samples cannot be pickled")
            self.notes.append(
                f"The one rank was given the samples that {ranks} drew from the stream."
            )
        if any(batch.draws for batch in several.record.all_batches()):
            self.notes.append(
                "The step draws random numbers, as dropout does. Each rank has its own, so real "
                "runs differ by chance. Here they were replaced by fixed values."
            )
        title = f"one rank and {ranks}"
        verdict = self._compare(RANKS, title, one, (f"on {ranks} ranks", "on one"))
        has_slots = several.record.facts.get("has_sequences") and len(several.record.steps) > 1
        return (has_slots and not verdict.finding and self._moved_slots()) or verdict

    def _moved_slots(self) -> Verdict | None:
        """State that is kept in the model does no harm until a slot moves to another rank."""
        trial = replace(self.base.trial, kill_at=1, resumes_alone=True)
        moved = self.run(trial, "with a kill at step 1, and then on one rank")
        words = f"on {trial.ranks} ranks", "after a resume on one"
        title = f"{trial.ranks} ranks, and a resume on one"
        if moved.has_finished:
            verdict = self._compare(RANKS, title, moved, words)
        else:
            verdict = _failure(RANKS, moved, words[1])
        if not verdict.finding:
            return None
        verdict.finding.cause = (
            f"{verdict.finding.cause * (not moved.has_finished)} A sequence's state is kept in the "
            "model or in the trainer, where it does not follow its slot to another rank."
        ).lstrip()
        verdict.finding.fix = "Read it with self.carried(), and hand it on with self.carry()."
        return verdict

    def _restart(self) -> Verdict:
        step = self.base.record.steps[-1]
        if not step:
            return Verdict(RESTART, "skipped", "the run has only one step")
        result = self.run(replace(self.base.trial, kill_at=step), f"with a kill at step {step}")
        if result.has_finished and not result.messages("resume"):
            return Verdict(RESTART, "skipped", "no checkpoint was written before the kill")
        title = f"straight, and through a kill at step {step}"
        return self._compare(RESTART, title, result, ("without the kill", "after it"))

    def _compare(
        self, check: str, title: str, other: TrialResult, words: tuple[str, str]
    ) -> Verdict:
        if not other.has_finished:
            how = {REPEAT: "a second time", WORKERS: "with workers", RESTART: "after a kill"}
            return _failure(check, other, how[check])
        base, across = self.base, check == RANKS
        pair = Pair(check, base, other, words, self._unsteady)
        found = gaps(base.record, other.record, across)
        is_exact = self._is_exact and not across
        facts, steps = base.record.facts, len(base.record.steps)
        tolerance = Tolerance(is_exact, facts.get("has_16_bits", False), facts["is_large"], steps)
        real = tolerance.beyond(found)
        if _breaks_promise(real, found, across) and not is_exact and not _is_plain(real):
            tolerance.learn(*self._control(pair, found))
            real = tolerance.beyond(found)
        if _breaks_promise(real, found, across):
            return Verdict(check, "differs", title, explain(pair, real))
        self._note_harmless(pair, real, tolerance)
        if not any(key.item in OUTCOMES for key in found):
            return Verdict(check, "same", f"{title}: the same bits")
        in_losses = [gap for k, gap in found.items() if k.item is Item.LOSS_TERM and k not in real]
        size = f" ({max(in_losses):.0e} in the losses)" if in_losses else ""
        cause = (
            "chance"
            if any(b.is_random for b in base.record.all_batches()) and across
            else "rounding"
        )
        return Verdict(check, "rounding", f"{title}: the same but for {cause}{size}")

    def _control(self, pair: Pair, found: Gaps) -> tuple[Gaps, float]:
        """What rounding alone does to this model, and random numbers that were not replaced."""
        result, train, trial = pair.first, self.trial.config.train, pair.first.trial
        seed, jitter = 0, _JITTER
        if pair.check == RANKS:
            result, trial = pair.second, pair.second.trial
            seed = int(any(batch.is_random for batch in result.record.all_batches()))
            if train.sync_bn and not (train.sync_bn_exclude or train.micro_batch_size):
                jitter = max(jitter, rounding_of_batch_norm(result.record, found))
        if (key := (trial.ranks, seed)) not in self._controls:
            words = "with other rounding, to measure its effect"
            control = self.run(replace(trial, jitter=jitter, seed=seed), words)
            noise = gaps(result.record, control.record, False) if control.has_finished else {}
            self._controls[key] = noise
        return self._controls[key], jitter

    def _note_harmless(self, pair: Pair, real: Gaps, tolerance: Tolerance) -> None:
        between = f"{pair.words[0]} and {pair.words[1]}"
        logged = [key.name for key in real if key.item in (Item.LOGGED_VALUE, Item.LOSS_TERM)]
        if logged and pair.check in (REPEAT, RANKS):
            names = listed(list(dict.fromkeys(logged)), 4)
            self.notes.append(f"The logs differ {between}, but not the training: {names}.")
        if any(key.item in DATA for key in real):
            self.notes.append(
                f"Parts of the samples differ {between}, to no effect in these steps."
            )
        if pair.check == RESTART and (lost := pair.attributes(END)):
            self.notes.append(
                f"A restart changes {listed(list(lost), 4)}. That had no effect in these steps. If "
                "later ones depend on it, return it from on_save_state."
            )
        keys = [key for key in pair.first.record.prints if key.item in OUTCOMES]
        if blind := list(dict.fromkeys(key.name for key in keys if tolerance.limit(key) > _BLIND)):
            self.notes.append(
                f"Chance or rounding changes {counted(len(blind), 'value')} too much for a close "
                f"comparison {between}: {listed(blind, 3)}."
            )


def _breaks_promise(real: Gaps, found: Gaps, across_ranks: bool) -> bool:
    items = {key.item for key in real}
    if across_ranks and items.intersection(OUTCOMES) == {Item.LOSS_TERM}:
        # As when a loss is multiplied by world_size to make up for a gather without a gradient.
        return any(gap > 1e-4 for key, gap in found.items() if key.item is Item.GRADIENT)
    if not across_ranks and items.intersection(DATA):
        return any(key.item in OUTCOMES for key in found)
    return bool(items.intersection(OUTCOMES))


def _is_plain(real: Gaps) -> bool:
    """Whether it begins with something that neither rounding nor chance can change."""
    first = next(iter(real))
    return first.item in (*DATA, Item.LEARNING_RATE) or first[:2] == (0, Item.WEIGHT)


def _failure(check: str, result: TrialResult, how: str) -> Verdict:
    outcome = result.outcome
    message = _ABOUT_THE_TRIAL.sub("", outcome.message).strip()
    error = outcome.traceback.strip().splitlines()[-1:]
    cause, fix = "".join(error)[:600], ""
    if check == RANKS and result.trial.ranks == 1:
        fix = "Do not assume a number of ranks, or a size of each rank's batch."
    if outcome.ending is Ending.STALL:
        limit = result.trial.shortened().guards.hang_timeout
        fix = f"guards.hang_timeout was {limit:g} here. If it is only slow, give a higher one."
    finding = Discrepancy("failure", outcome.ending.value, outcome.step, message, cause, fix)
    return Verdict(check, "failed", f"the trainer does not finish {how}", finding)


def _unsharded(check: str, result: TrialResult) -> Verdict | None:
    """A stream must give each reader other samples. Chance may make a few alike."""
    readers = "rank" if check == RANKS else "loader worker"
    for split in result.record.streams:
        batches = [
            (step, batch)
            for (name, step), found in result.record.batches.items()
            for _, batch in found
            if name == split and not batch.epoch
        ]
        last = batches[0][0] if split != "train" and batches else END
        seen = Counter(
            (sample.index, *((one.checksum, one.shape) for one in sample.fields.values()))
            for step, batch in batches
            for sample in batch.samples
            if sample.fields and step <= last
        )
        twins = sum(count for count in seen.values() if count > 1)
        if twins > seen.total() * 0.75:
            how = "self.rank and self.world_size" if check == RANKS else "get_worker_info()"
            message = (
                f"In the {split} stream, {twins} of the first {seen.total()} samples are twins."
            )
            cause, fix = f"Each {readers} reads the whole stream.", f"Shard it by {how}."
            finding = Discrepancy("sample", f"the {split} stream", 0, message, cause, fix)
            return Verdict(check, "differs", f"one {readers} and several", finding)
    return None


def _store_streams(result: TrialResult) -> bool:
    """Keep the samples that the ranks drew, for `excerpts.Replay`. False if there are none."""
    record: TrialRecord = result.record
    drawn: dict[str, dict[int, list[bytes | None]]] = {split: {} for split in record.streams}
    drawn["train"] = defaultdict(list)
    for (split, _), found in sorted(record.batches.items()):
        samples = [sample.pickled for _, batch in found for sample in batch.samples]
        if split == "train":
            drawn[split][found[0][1].epoch] += samples
        else:
            drawn.setdefault(split, {}).setdefault(0, samples)
    streams = record.streams
    if not streams or any(None in samples for s in streams for samples in drawn[s].values()):
        return False
    result.trial.replay_file.write_bytes(pickle.dumps(drawn))
    return True
