"""A Lightning job that saves on rank 0 alone, although `save_checkpoint` has a barrier."""

import lightning
import torch
from parts import Samples


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch, number):
        return self.layer(batch).square().mean()

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            self.trainer.save_checkpoint("last.ckpt")  # SAVES

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(Samples(16, int), 2))  # FITS
