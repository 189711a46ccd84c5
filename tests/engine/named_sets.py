"""A trainer with three validation sets and a test split."""

import json
from pathlib import Path

import subjects
import torch

# Their names point the wrong way: `errors` has an accuracy, and `top` a count that is not a score.
SIZES = {"errors": (7, 100), "top": (5, 200), "one": (1, 300)}
TEST = 6, 400


class Shifted(subjects.Squares):
    def __init__(self, size, first, faults=()):
        super().__init__(size, augment=False)
        self.first, self.faults = first, faults

    def __getitem__(self, index):
        list(subjects.strike(self.faults, "val", self.first + index))
        return super().__getitem__(self.first + index)


class Named(subjects.Faulty):
    def build_dataset(self, split):
        if split == "train":
            return super().build_dataset(split)
        if split == "test":
            return Shifted(*TEST)
        return {name: Shifted(*size, self.options.faults) for name, size in SIZES.items()}

    @staticmethod
    def collate(samples, split):
        assert split in ("train", "val")
        return torch.utils.data.default_collate(samples)

    def eval_batch(self, model, batch):
        self.due(self.eval_set[4:])
        return super().eval_batch(model, batch)

    def summarize(self, totals):
        first = SIZES.get(self.eval_set[4:], TEST)[1]
        assert min(totals["seen"]) - first in (0, 1)
        return super().summarize(totals)


class WithMetrics(Named):
    """Three ways to hold a torchmetrics object."""

    def build_model(self):
        import torchmetrics as tm

        self.reset_early = tm.SumMetric()
        self.reset_late = tm.MetricCollection({"a": tm.SumMetric(), "b": tm.SumMetric()})
        self.by_set = {f"val/{name}": tm.SumMetric() for name in SIZES}
        return super().build_model()

    def eval_batch(self, model, batch):
        for metric in (self.reset_early, self.reset_late, self.by_set[self.eval_set]):
            metric.update(batch[2])
        return super().eval_batch(model, batch)

    def summarize(self, totals):
        sums = {"early": self.reset_early.compute(), **self.reset_late.compute()}
        self.reset_early.reset()
        return super().summarize(totals) | sums

    def on_eval_end(self, metrics):
        sums = {label: float(metric.compute()) for label, metric in self.by_set.items()}
        Path(f"hook-{self.rank}.json").write_text(json.dumps([sums, list(metrics)]))
        for metric in (self.reset_late, *self.by_set.values()):
            metric.reset()
