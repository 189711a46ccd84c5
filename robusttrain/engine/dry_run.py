"""Cut a run short for `fit --dry-run`. Its length, and so its schedule, stay the real ones."""

import dataclasses

from robusttrain.engine.loop import Loop
from robusttrain.engine.post_step import FinishedStep, PostStepTasks
from robusttrain.wording import counted

EVALUATION_BATCHES = 2  # on each rank
_STEPS = 3
_MOST_STEPS = 30  # fp16 skips the first steps, while it searches for a loss scale


@dataclasses.dataclass(frozen=True)
class _EndingEarly(PostStepTasks):
    first_step: int
    last_steps: list[int] = dataclasses.field(default_factory=list)

    def due_after(self, step: FinishedStep) -> list[str]:
        if step.number - self.first_step >= (_STEPS if self.progress.updates else _MOST_STEPS):
            self.last_steps.append(step.number)
            step = dataclasses.replace(step, is_last=True)
        return super().due_after(step)

    def run_pending(self) -> None:
        super().run_pending()
        self.progress.stopped_early |= self.progress.step in self.last_steps


def shortened(loop: Loop, first_step: int) -> Loop:
    return dataclasses.replace(loop, tasks=_EndingEarly(**vars(loop.tasks), first_step=first_step))


def summary(loop: Loop, first_step: int, ranks: int) -> str:
    progress, total = loop.progress, loop.data.total_steps
    steps = counted(progress.step - first_step, "step")
    steps += f" of {total - first_step:,}" if total else ""
    scored = f"scored up to {EVALUATION_BATCHES} validation batches on each, "
    return (
        f"The dry run passed: it took {steps} on {counted(ranks, 'rank')}, "
        f"{scored * (progress.evaluated_step > first_step)}and wrote a checkpoint and the weights. "
        "Nothing is kept."
    )
