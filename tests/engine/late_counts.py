"""Trainers whose denominator depends on the predictions."""

from subjects import IGNORE, Faulty, Squares
from torch.nn import functional as F

from robusttrain import Logged, Summed, Trainer


def sums(logits, masks):
    """Two sums over the pixels that the model gets wrong, each weighted by its confidence."""
    confidence, guess = logits.detach().softmax(1).max(1)
    weights = confidence * (guess != masks) * (masks != IGNORE)
    entropy = F.cross_entropy(logits, masks, ignore_index=IGNORE, reduction="none")
    return (weights * entropy).sum(), (weights * logits[:, 0] ** 2).sum() / 10, weights.sum()


class Mined(Faulty):
    eval_batch, summarize = Trainer.eval_batch, Trainer.summarize

    def __init__(self, config):
        super().__init__(config)
        self.passes = 0

    def build_dataset(self, split):
        return Squares(20 if split == "train" else 7, augment=False)

    def compute_losses(self, model, batch):
        images, masks, _ = batch
        logits = model(images)[0]
        self.passes += model.training and self.rank == 1 and self.step % 2
        if (masks == IGNORE).all():
            return {"nothing": logits.sum() * 0}
        ce, size, count = sums(logits, masks)
        return {
            "ce": Summed(ce, per=count),
            "size": Summed(size, per=count),
            "half": Logged(Summed(count, per=2 * count)),
        }

    def on_train_end(self):
        print(f"rank {self.rank} counted {self.passes}.")


class Infinite(Mined):
    def compute_losses(self, model, batch):
        ce, _, count = sums(model(batch[0])[0], batch[1])
        return {"ce": Summed(ce, per=count / ((self.rank, self.step) != (1, 2)))}


class Large(Mined):
    def build_model(self):
        return super().build_model().float()

    def compute_losses(self, model, batch):
        ce, _, count = sums(model(batch[0].float())[0].float(), batch[1])
        return {"ce": Summed(ce * 1e5, per=count * 1e6)}


class Mistaken(Mined):
    def compute_losses(self, model, batch):
        ce, size, count = sums(model(batch[0])[0], batch[1])
        if (self.rank, self.step) == (1, 2):
            return {"size": size}
        return {"ce": Summed(ce, per=count)}
