"""torchmetrics and the user's own collectives, when ranks have unequal numbers of batches."""

import cases
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import all_reduce


def ranks():
    return dist.get_world_size()


class Criterion(torch.nn.Module):
    def forward(self, logits, masks):
        count = masks.sum().double()
        all_reduce(count)
        return F.cross_entropy(logits, masks, reduction="sum") / (count / ranks())


class Everything(cases.Base):
    """Each score is made in another way. On one rank, they are all plainly right.

    Three ranks get 2, 1 and 1 batches in the first evaluation, and then 1, 1 and 0.
    """

    def build_dataset(self, split):
        self.val = super().build_dataset(split)
        return self.val

    def build_model(self):
        import torchmetrics as tm

        task = {"task": "multiclass", "num_classes": 2}
        self.plain = tm.Accuracy(**task)
        self.unsynced = tm.Accuracy(**task, sync_on_compute=False)
        self.grouped = tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary")])
        self.listed = {"auroc": tm.AUROC("binary"), "pearson": tm.PearsonCorrCoef()}
        self.order, self.never_reset, self.in_hook = tm.CatMetric(), tm.SumMetric(), tm.SumMetric()
        self.trained_on, self.best = tm.SumMetric(), tm.MaxMetric()
        model = super().build_model()
        model[0].inside = tm.F1Score("binary", dist_sync_on_step=True)
        return model

    def losses(self, model, images, masks):
        self.trained_on.update(len(images))
        return super().losses(model, images, masks)

    def eval_batch(self, model, batch):
        images, masks, indices = batch
        logits = model(images)
        chance, guess = logits.softmax(1)[:, 1].float(), logits.argmax(1)
        for metric in (self.plain, self.unsynced, self.grouped):
            metric.update(guess, masks)
        model[0].inside(guess, masks)
        self.listed["auroc"](chance, masks)
        self.listed["pearson"].update(chance.flatten(), masks.flatten().float())
        for metric in (self.order, self.never_reset, self.in_hook):
            metric.update(indices)
        sums = torch.stack([(guess == masks).sum(), torch.tensor(masks.numel())])
        dist.all_reduce(sums, async_op=True).wait()
        dist.all_gather_object(seen := [None] * ranks(), indices.tolist())
        dist.barrier()
        own = {"detr": Criterion()(logits, masks), "reduced": sums, "gathered": seen}
        return super().eval_batch(model, batch) | own

    def summarize(self, totals):
        assert self.order.compute().tolist() == list(range(len(self.val)))
        assert set().union(*totals["gathered"]) == set(range(len(self.val)))
        named = {"plain": self.plain, "unsynced": self.unsynced, "inside": self.model[0].inside}
        scores = super().summarize(totals) | self.grouped.compute()
        scores |= {name: metric.compute() for name, metric in (named | self.listed).items()}
        for metric in (*named.values(), *self.listed.values(), self.grouped, self.order):
            metric.reset()
        reduced = totals["reduced"][0].double() / totals["reduced"][1]
        never_reset = self.never_reset.compute()
        return scores | {"detr": totals["detr"], "reduced": reduced, "never_reset": never_reset}

    def on_eval_end(self, metrics):
        assert (self.in_hook.compute(), self.plain.update_count) == (sum(range(len(self.val))), 0)
        self.val.size = 5
        self.best.update(-self.step)
        assert self.best.compute() == -4
        if self.rank == 0:
            self.in_hook.reset()

    def on_step_end(self):
        assert self.trained_on.compute() == 8 * self.step


class KeepsItsSums(cases.Base):
    def eval_batch(self, model, batch):
        seen = torch.tensor(len(batch[0]), device=self.device)
        all_reduce(seen)
        self.seen = getattr(self, "seen", 0) + seen
        return {}

    def summarize(self, totals):
        return {"seen": self.seen}


def scores(space):
    return [{k: v for k, v in row.items() if k[:4] == "val/"} for row in space.rows()[3::4]]


@pytest.mark.slow
def test_every_way_to_score_gives_on_three_ranks_what_it_gives_on_one(space, make):
    space.write("config.yaml", cases.CONFIG)
    settings = "train.epochs=2", "data.workers=0", "eval.batch_size=3"
    make(*settings, kind=Everything).fit()
    expected = scores(space)
    assert [one["val/never_reset"] for one in expected] == [55, 65]
    for name in ("plain", "unsynced", "reduced"):
        assert expected[0][f"val/{name}"] == pytest.approx(expected[0]["val/accuracy"])
    space.run = space.folder / "three"
    space.fit(*settings, f"trainer=engine.{__name__}:Everything", "run.devices=3", "run.dir=three")
    torch.testing.assert_close(scores(space), expected, rtol=1e-6, atol=1e-6)
    said = [
        event["message"] for event in space.events("warning") if "stands in" in event["message"]
    ]
    assert len(said) == 1
    assert "test_evaluation_on_ranks.py" in said[0]


def test_sums_in_validation_finishes_with_the_loss_of_one_rank(space, make):
    space.write("config.yaml", cases.CONFIG)
    settings = "train.epochs=1", "data.workers=0", "eval.batch_size=4"
    alone = make(*settings, "run.dir=alone", kind=cases.SumsInValidation).fit()
    output = space.fit(*settings, "trainer=cases:SumsInValidation")
    assert space.rows()[-1]["val/ce"] == pytest.approx(alone["val/ce"], abs=1e-9)
    assert output.count("answers the all_reduce in losses at ") == 1


def test_all_reduced_sums_that_the_trainer_keeps_count_each_sample_once(gpus):
    gpus.write("config.yaml", cases.CONFIG)
    gpus.fit("train.epochs=1", "data.workers=0", f"trainer=engine.{__name__}:KeepsItsSums")
    assert gpus.rows()[-1]["val/seen"] == 11


def test_a_metric_forgets_a_pass_that_ran_out_of_memory(space, make):
    class Short(cases.Metric):
        def eval_batch(self, model, batch):
            if len(batch[0]) == 4 and 4 in batch[2]:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().eval_batch(model, batch)

    space.write("config.yaml", cases.CONFIG)
    settings = "train.epochs=1", "data.workers=0", "eval.batch_size=4"
    expected = make(*settings, "run.dir=base", kind=cases.Base).fit()["val/accuracy"]
    assert make(*settings, kind=Short).fit()["val/accuracy"] == pytest.approx(expected)
    assert space.events("out_of_memory")
