"""Add up the ranks' gradients with DDP, and carry each rank's verdict along with them."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robusttrain.distributed.team import Team
from robusttrain.watch import heartbeat

_NAME = "the gradient reduction"

# A forward pass: returns the loss, and a number that is finite unless something went wrong.
Pass = Callable[[], tuple[Tensor, Tensor]]


class _Objective(nn.Module):
    """What DDP wraps, so that the user's code is handed the user's own module.

    The gradient of `ballot` is this rank's health, so the verdict needs no collective of its own.
    It also gives a rank with nothing to learn from a reason to join the reduction.
    """

    def __init__(self, model: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.model = model
        self.ballot = nn.Parameter(like.real.new_zeros(1))

    def forward(self, run_pass: Pass) -> Tensor:
        loss, health = run_pass()
        # 0 where healthy, else NaN. Only its gradient is used.
        return loss + (self.ballot * (health * 0).to(self.ballot.dtype)).sum()


class _Parallel(DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """torch's refuses `nn.SyncBatchNorm` on the CPU, where our SyncBN runs it."""


class _Shortcut(dist.ProcessGroup):
    """Takes DDP's own all-reduce, of which parameters were used, the way that the gradients go."""

    def __init__(self, reducer: "GradientReducer") -> None:
        super().__init__(reducer.team.rank, reducer.team.size)  # type: ignore[call-arg, arg-type]
        self.reducer = reducer

    def getBackendName(self) -> str:
        return "robusttrain"

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        with self.reducer.inside_ddp():
            self.reducer.start_sum(tensors[0])()
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(done)


def _in_ddp(module: nn.Module, group: dist.ProcessGroup) -> DistributedDataParallel:
    is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    no_buffers: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
    return _Parallel(
        module,
        process_group=group,
        init_sync=False,  # the replicas have been compared
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
        **no_buffers,
    )


class _SpendWarning(torch.autograd.Function):
    """DDP advises, once, against looking for unused parameters, which users cannot act on. Only
    inside a torch call does that C++ warning pass through Python's filters."""

    @staticmethod
    def forward(context: Any, zero: Tensor, group: dist.ProcessGroup) -> Tensor:
        with torch.enable_grad():
            _in_ddp(nn.PReLU(device=zero.device), group)(zero)
        return zero.clone()


class GradientReducer:
    def __init__(self, model: nn.Module, team: Team, hold: bool) -> None:
        """With `hold`, nothing is sent until the backward pass has ended. SyncBN needs that, since
        unused parameters change when buckets are ready, and NCCL needs one order on all ranks."""
        self.model = model
        self.team = team
        self.hold = hold
        self.parameters = list(model.parameters())
        self.trainable: list[bool] = []
        self.group = _Shortcut(self) if team.shared_sum else team.gradients
        self.ddp: Any = None
        self.buckets: list[Tensor] = []
        self.sums: list[Callable[[], None]] = []
        self.own_squares: list[Tensor] = []
        self.failure: BaseException | None = None

    def freezing_has_changed(self) -> bool:
        return [parameter.requires_grad for parameter in self.parameters] != self.trainable

    def start_step(self) -> None:
        # DDP never synchronises a parameter that was frozen when it wrapped the model.
        if self.freezing_has_changed():
            self.trainable = [parameter.requires_grad for parameter in self.parameters]
            self._wrap()
        self.ddp.module.ballot.grad = None
        self.buckets, self.sums, self.own_squares = [], [], []

    def backward(self, run_pass: Pass, is_last: bool) -> None:
        if not is_last:
            with self.ddp.no_sync():
                self.ddp(run_pass).backward()
            return
        try:
            self.ddp(run_pass).backward()
        except RuntimeError:
            if self.failure:
                raise self.failure from None
            raise
        finally:
            heartbeat.current().stop_waiting()

    @contextlib.contextmanager
    def inside_ddp(self) -> Iterator[None]:
        """Keep our exception, which DDP would report as a RuntimeError of its own."""
        try:
            yield
        except BaseException as error:
            self.failure = error
            raise

    def everyones_health(self) -> Tensor:
        return self.ddp.module.ballot.grad[0]

    def own_gradient_is_finite(self) -> bool:
        """Whether this rank's share was finite, before the others' were added to it."""
        return all(bool(square.isfinite()) for square in self.own_squares)

    def _wrap(self) -> None:
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        objective = _Objective(self.model, (trained or self.parameters)[-1].detach())
        if self.ddp is None:
            # An axis of length 1 may have any stride, so this misfires on channels-last kernels.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _SpendWarning.apply(torch.zeros(1, device=self.team.device), self.group)
        self.ddp = _in_ddp(objective, self.group)
        self.ddp.register_comm_hook(self, _reduce_bucket)

    def take(self, bucket: Tensor, is_last: bool) -> None:
        self.buckets.append(bucket)
        if is_last or not self.hold:
            # A sum, not a mean: each loss term is already divided by its global count.
            self.sums += map(self.start_sum, self.buckets[len(self.sums) :])
        if is_last:
            for finish in self.sums:
                finish()
            heartbeat.current().wait_in(_NAME)  # DDP now exchanges which parameters were used

    def start_sum(self, bucket: Tensor) -> Callable[[], None]:
        """Add up the ranks' buckets in place. Returns the function that finishes it."""
        team = self.team
        if team.shared_sum and not bucket.is_sparse:
            return functools.partial(team.shared_sum.add_up, bucket, self._meet)
        self._note_own(bucket.coalesce().values().flatten() if bucket.is_sparse else bucket)
        work = dist.all_reduce(bucket, group=team.gradients, async_op=True)
        return functools.partial(team.wait, work, _NAME, on_device=True)

    def _meet(self, own: Tensor) -> None:
        self._note_own(own)
        self.team.through_pipes(b"\0", self.team.gradients, _NAME)

    def _note_own(self, share: Tensor) -> None:
        self.own_squares.append(torch.vdot(share, share))


def _reduce_bucket(
    reducer: GradientReducer, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """DDP reads the results only after the last bucket's hook, which waits for them all."""
    buffer = bucket.buffer()
    with reducer.inside_ddp():
        reducer.take(buffer, bucket.is_last())
    result: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[buffer.device] if buffer.is_cuda else None
    )
    result.set_result(buffer)
    return result
