"""One rank of a peer: `python -m scripts.benchmark.peers NAME CONFIG [key=value ...]`.

`bare`, `lightning` and `accelerate` take the precision, memory format, allocator, cuDNN tuning and
fused optimizer that robusttrain would. `plain` keeps torch's defaults, except for mixed precision
on a GPU. All have as many loader workers as robusttrain, and pinned batches.
"""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from robusttrain import Summed, load_config
from robusttrain.data.loader import fitting_workers
from robusttrain.launch.job import import_trainer
from robusttrain.optim.precision import Precision, resolve_precision
from robusttrain.process.allocator import keep_freed_memory
from scripts.benchmark.stamps import FOLDER_VARIABLE

_SAMPLES_IN_A_PASS = 10_000_000


@dataclass
class Pinnable:
    """A DataLoader pins no tensor inside a dataclass, unless the batch has this method."""

    batch: Any

    @classmethod
    def collated(cls, collate: Callable[[Any], Any], samples: Any) -> "Pinnable":
        return cls(collate(samples))

    def pin_memory(self) -> "Pinnable":
        return Pinnable(apply_to_collection(self.batch, torch.Tensor, torch.Tensor.pin_memory))


class Parts:
    """A workload's model, optimizer and data, built without the trainer's loop."""

    def __init__(self, arguments: list[str], is_tuned: bool) -> None:
        config = load_config(arguments[0], arguments[1:])
        self.workload = workload = import_trainer(config)(config)
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.on_gpu = torch.cuda.is_available()
        self.device = torch.device("cuda", self.rank) if self.on_gpu else torch.device("cpu")
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = is_tuned
        elif is_tuned:
            keep_freed_memory()
        if self.ranks > 1:
            meeting = f"file://{os.environ[FOLDER_VARIABLE]}/store"
            backend = "nccl" if self.on_gpu else "gloo"
            dist.init_process_group(backend, meeting, rank=self.rank, world_size=self.ranks)
        torch.manual_seed(0)
        self.dataset = workload.build_dataset("train")
        self.model = workload.model = workload.build_model().to(self.device)
        if is_tuned and config.train.channels_last:
            self.model.to(memory_format=torch.channels_last)
        wanted = config.train.precision if is_tuned or self.on_gpu else "fp32"
        self.precision = Precision(resolve_precision(wanted, self.device, self.model), self.device)
        self.optimizer = (
            workload.build_optimizer(self.model)
            if is_tuned
            else torch.optim.AdamW(self.model.parameters(), config.optim.lr)
        )
        self.scheduler = workload.build_scheduler(self.optimizer, config.train.steps)
        self.stamp = workload.stamp  # type: ignore[attr-defined]

    def loader(self, is_bare: bool) -> DataLoader[Any]:
        """The frameworks shard a loader themselves."""
        config = self.workload.config
        workers = config.data.workers
        workers = fitting_workers(self.ranks, self.on_gpu, False) if workers == "auto" else workers
        collate: Any = partial(self.workload.collate, split="train")
        sampler: Any = None
        if is_bare and self.ranks > 1:
            sampler = DistributedSampler(self.dataset)
        elif is_bare:
            # A DataLoader's queue empties after each epoch, which a small dataset would exaggerate.
            sampler = RandomSampler(self.dataset, num_samples=_SAMPLES_IN_A_PASS)
        return DataLoader(
            self.dataset,
            config.train.batch_size // self.ranks,
            shuffle=not is_bare,
            sampler=sampler,
            num_workers=workers,
            persistent_workers=workers > 0,
            collate_fn=partial(Pinnable.collated, collate) if is_bare else collate,
            pin_memory=self.on_gpu,
            drop_last=True,
        )

    def loss(self, model: Any, batch: Any, counts: Any = None) -> torch.Tensor:
        terms = self.workload.compute_losses(model, batch)
        if isinstance(terms, torch.Tensor):
            return terms
        means: list[Any] = [
            term.value / max(counts[term.per], 1) if isinstance(term, Summed) else term
            for term in terms.values()
        ]
        return sum(means[1:], means[0])


def endless(loader: Any) -> Iterator[tuple[int, Any]]:
    return enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1)


def bare(parts: Parts, is_plain: bool = False) -> None:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.to(parts.device, non_blocking=True)
        return moved.contiguous() if is_plain else moved  # our collate may be channels-last

    model = parts.model
    if parts.ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    scaler = parts.precision.new_scaler()
    for step, loaded in endless(parts.loader(is_bare=True)):
        batch = loaded.batch
        counts = parts.workload.count_items(batch)
        if parts.on_gpu or is_plain:
            batch = apply_to_collection(batch, torch.Tensor, move)
        with parts.precision.autocast():
            loss = parts.loss(model, batch, counts)
        parts.optimizer.zero_grad()
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(parts.optimizer)
            scaler.update()
        else:
            loss.backward()
            parts.optimizer.step()
        parts.scheduler.step()
        parts.stamp(step)


def with_accelerate(parts: Parts) -> None:
    from accelerate import Accelerator

    mixed = parts.precision.name.replace("fp32", "no")
    accelerator = Accelerator(cpu=not parts.on_gpu, mixed_precision=mixed)
    assert accelerator.num_processes == parts.ranks
    model, optimizer, loader, scheduler = accelerator.prepare(
        parts.model, parts.optimizer, parts.loader(is_bare=False), parts.scheduler
    )
    for step, batch in endless(loader):
        optimizer.zero_grad()
        accelerator.backward(parts.loss(model, batch))
        optimizer.step()
        scheduler.step()
        parts.stamp(step)


def with_lightning(parts: Parts) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = parts.model

        def training_step(self, batch: Any) -> torch.Tensor:
            loss = parts.loss(self.model, batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> Any:
            schedule = {"scheduler": parts.scheduler, "interval": "step"}
            return {"optimizer": parts.optimizer, "lr_scheduler": schedule}

        def on_train_batch_end(self, *_: Any, **__: Any) -> None:
            parts.stamp(self.global_step)

    precision: Any = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
    lightning.Trainer(
        accelerator=parts.device.type,
        devices=parts.ranks,
        strategy="ddp" if parts.ranks > 1 else "auto",
        precision=precision[parts.precision.name],
        max_epochs=-1,
        default_root_dir=parts.workload.run_dir,
        enable_checkpointing=False,
    ).fit(Module(), parts.loader(is_bare=False))


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    loops: dict[str, Any] = {
        "bare": bare,
        "plain": partial(bare, is_plain=True),
        "accelerate": with_accelerate,
        "lightning": with_lightning,
    }
    loops[name](Parts(arguments, is_tuned=name != "plain"))
