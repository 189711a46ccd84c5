"""Sum the ranks' gradients with DDP, together with a flag for a loss that is not finite."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robusttrain.distributed.backward_plan import plan_backward
from robusttrain.distributed.communicator import Communicator
from robusttrain.distributed.sync_bn import SyncBN
from robusttrain.distributed.sync_bn_calls import CallLog
from robusttrain.errors import TrainingFailed
from robusttrain.watch import heartbeat

REDUCTION = "the gradient reduction"

# A forward pass: returns the loss, and its value, which is NaN if something went wrong.
Forward = Callable[[], tuple[Tensor, Tensor]]


class _Objective(nn.Module):
    """What DDP wraps, so that the user's code gets the plain model.

    The gradient of `finite_flag` is this rank's loss, or NaN if its forward pass was not finite. It
    is summed with the other gradients, so all ranks learn the global loss without another
    collective. It also makes a rank whose loss uses no parameter join the reduction.

    The gradient of `exchange_flag` adds up the ranks' requests for an exchange on the host. It is
    always used, since DDP waits for the GPU to learn of a parameter that is not.
    """

    def __init__(self, model: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.model = model
        self.finite_flag = nn.Parameter(like.real.new_zeros(1))
        self.exchange_flag = nn.Parameter(like.real.new_zeros(1))
        self.request = 0

    def forward(self, forward: Forward) -> Tensor:
        # Used first, so that its gradient comes last and the last bucket ends the backward pass.
        finite_flag, exchange_flag = self.finite_flag.view(()), self.exchange_flag.view(())
        loss, health = forward()
        loss = torch.add(loss, exchange_flag, alpha=self.request)
        return loss + finite_flag * health.to(finite_flag.dtype)


class _Parallel(DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """torch's version refuses `nn.SyncBatchNorm` on the CPU, which our SyncBN supports."""


def _in_ddp(module: nn.Module, group: dist.ProcessGroup) -> DistributedDataParallel:
    known = inspect.signature(DistributedDataParallel).parameters
    buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
    off: dict[str, Any] = {name: False for name in (buffers, "init_sync") if name in known}
    # The replicas have been compared. torch 2.6 has no init_sync, and its broadcast of the weights
    # refuses complex ones.
    no_broadcast = mock.patch(f"{DistributedDataParallel.__module__}._sync_module_states")
    with contextlib.nullcontext() if "init_sync" in known else no_broadcast:
        return _Parallel(
            module,
            process_group=group,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
            **off,
        )


class _TriggerWarning(torch.autograd.Function):
    """DDP warns once about find_unused_parameters, which users cannot act on. This triggers the
    C++ warning early and inside a torch call, the only place where Python can filter it."""

    @staticmethod
    def forward(context: Any, zero: Tensor, group: dist.ProcessGroup) -> Tensor:
        with torch.enable_grad():
            _in_ddp(nn.PReLU(device=zero.device), group)(zero)
        return zero.clone()


class GradientReducer:
    """Sends buckets during the backward pass: when full, or with SyncBN, as planned for it."""

    def __init__(
        self, model: nn.Module, parameters: list[Tensor], comm: Communicator, sync_bn: SyncBN | None
    ) -> None:
        self.model = model
        self.comm = comm
        self.sync_bn_calls = sync_bn.calls if sync_bn else None
        self.parameters = parameters  # a hook may add to them
        self.trainable: list[int] | None = None
        self.ddp: Any = None
        self.layout: list[list[Tensor]] = []  # each bucket's parameters, known after one step
        self.ready: list[Tensor] = []
        self.own_squares: list[Tensor] = []  # one for each bucket that was sent
        self.failure: BaseException | None = None

    def freezing_has_changed(self) -> bool:
        return self._trainable_ids() != self.trainable

    def start_step(self) -> None:
        # DDP never synchronises a parameter that was frozen when it wrapped the model.
        if self.freezing_has_changed():
            self.trainable = self._trainable_ids()
            self._wrap()
        objective = self.ddp.module
        objective.finite_flag.grad = objective.exchange_flag.grad = None
        objective.request = 0
        self.ready, self.own_squares = [], []

    def backward(self, forward: Forward, is_last: bool) -> None:
        if self.sync_bn_calls:
            forward = functools.partial(self._planned, forward, self.sync_bn_calls, is_last)
        if not is_last:
            with self.ddp.no_sync():
                self.ddp(forward).backward()
            return
        try:
            self.ddp(forward).backward()
        except RuntimeError:
            if self.failure:
                raise self.failure from None
            raise
        finally:
            heartbeat.current().stop_waiting()

    def ask_for_exchange(self, weight: int) -> None:
        """Call it in the last forward pass. `requests` is then the sum of the ranks' weights."""
        self.ddp.module.request = weight

    def requests(self) -> Tensor:
        return self.ddp.module.exchange_flag.grad[0]

    def global_health(self) -> Tensor:
        return self.ddp.module.finite_flag.grad[0]

    def own_gradient_is_finite(self) -> bool:
        """Whether this rank's own gradient was finite, before the reduction."""
        return all(bool(square.isfinite()) for square in self.own_squares)

    def _trainable_ids(self) -> list[int]:
        return [id(parameter) for parameter in self.parameters if parameter.requires_grad]

    def _wrap(self) -> None:
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        objective = _Objective(self.model, (trained or self.parameters)[-1].detach())
        if self.ddp is None:
            # An axis of length 1 may have any stride, so this is a false alarm on channels-last.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                _TriggerWarning.apply(
                    torch.zeros(1, device=self.comm.device), self.comm.gradient_group
                )
        self.ddp, self.layout = _in_ddp(objective, self.comm.gradient_group), []
        self.ddp.register_comm_hook(self, _reduce_bucket)

    def _planned(self, forward: Forward, calls: CallLog, is_last: bool) -> tuple[Tensor, Tensor]:
        with calls.recording():
            loss, health = forward()
            loss, releases = plan_backward(loss, calls, self.layout[:-1] if is_last else [])
        for node, count in releases.items():
            node.register_hook(functools.partial(self._send, count))
        return loss, health

    def take(self, bucket: dist.GradBucket) -> None:
        if bucket.index() == len(self.layout):
            self.layout.append(bucket.parameters())
        self.ready.append(bucket.buffer())
        if bucket.is_last() or not self.sync_bn_calls:
            self._send(len(self.ready))
        if bucket.is_last():
            self.comm.wait_for_pending()
            heartbeat.current().wait_in(REDUCTION)  # DDP now exchanges which parameters were used

    def _send(self, count: int, *_: object) -> None:
        """Start the all-reduce of each of the first `count` buckets that was not yet sent."""
        if count > len(self.ready):
            raise TrainingFailed(
                f"On rank {self.comm.rank}, the backward pass did not follow its graph, so the "
                "ranks' collectives would not match. Give activation checkpointing "
                "use_reentrant=False, and call no .backward() inside another."
            )
        for bucket in self.ready[len(self.own_squares) : count]:
            own = bucket.coalesce().values().flatten() if bucket.is_sparse else bucket
            self.own_squares.append(torch.vdot(own, own))
            # A sum, not a mean: each loss term is already divided by its global count.
            work = dist.all_reduce(bucket, group=self.comm.gradient_group, async_op=True)
            self.comm.add_pending(work, REDUCTION)


def _reduce_bucket(
    reducer: GradientReducer, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """DDP reads the results only after the last bucket's hook, which waits for them all."""
    try:
        reducer.take(bucket)
    except BaseException as error:
        reducer.failure = error  # DDP would report it as a RuntimeError of its own
        raise
    buffer = bucket.buffer()
    result: torch.futures.Future[Tensor] = torch.futures.Future(
        devices=[buffer.device] if buffer.is_cuda else None
    )
    result.set_result(buffer)
    return result
