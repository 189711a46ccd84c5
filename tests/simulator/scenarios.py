"""Plain torch programs for test_simulator.py, which share two processes because starting is slow.

Each scenario's result, and what the simulator reported during it, go to `results-RANK.json`.
"""

import json
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from simulator import device

RANK = int(os.environ["RANK"])
VIOLATIONS = Path(f"violations-{RANK}.txt")


def ones(size=4, dtype=torch.float32):
    return torch.ones(size, dtype=dtype, device="cuda")


def error_of(function):
    try:
        function()
    except RuntimeError as error:
        return str(error)


def reductions():
    wrong = []
    values = torch.tensor([[1, 3, 7], [3, 5, 1]])
    for dtype in (torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64):
        for name, expected in [("SUM", [4, 8, 8]), ("MAX", [3, 5, 7]), ("AVG", [2, 4, 4])]:
            tensor = values[RANK].to("cuda", dtype)
            dist.all_reduce(tensor, getattr(dist.ReduceOp, name))
            if tensor.tolist() != expected:
                wrong.append(f"{name} of {dtype}")
    large = torch.arange(700_000, device="cuda")  # several pieces
    gathered = [torch.empty_like(large) for _ in range(2)]
    dist.all_gather(gathered, large + RANK)
    dist.barrier()
    return wrong + ([] if gathered[1].equal(large + 1) else ["all_gather"])


def late_collective():
    """Rank 1 does not join until rank 0 has looked."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    tensor, has_looked = ones(), Path("has-looked")
    while RANK == 1 and not has_looked.exists():
        time.sleep(0.01)
    start.record()
    dist.all_reduce(tensor)
    end.record()
    time.sleep(0.1)
    was_ready = end.query()
    has_looked.touch()
    total = (tensor + 1).sum().item()
    return {"was_ready": was_ready, "total": total, "milliseconds": start.elapsed_time(end)}


def missing_wait():
    tensor = ones()
    work = dist.all_reduce(tensor, async_op=True)
    time.sleep(0.2)  # it has finished, and torch's watchdog has seen that, but nothing waited
    tensor.neg()
    work.wait()


def two_communicators(wait=False):
    first, second = ones(), ones()
    work = dist.all_reduce(first, async_op=True)
    if wait:
        work.wait()
    dist.all_reduce(second, group=OTHER_GROUP)
    work.wait()


def two_communicators_in_order():
    two_communicators(wait=True)


def side_stream(wait=False, record=False):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    source = torch.ones(4).pin_memory()
    for _ in range(3):  # so that the allocator hands the batch's memory out again
        with torch.cuda.stream(side):
            batch = source.to("cuda", non_blocking=True)
        if wait:
            main.wait_stream(side)
        if record:
            batch.record_stream(main)
        batch.neg()
        del batch


def side_stream_without_record():
    side_stream(wait=True)


def side_stream_in_order():
    side_stream(wait=True, record=True)


def early_read(wait=False):
    copy = ones().to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event()
    if wait:
        assert done.query()
    copy.tolist()


def read_after_query():
    early_read(wait=True)


def counted_syncs():
    device.syncs.clear()
    tensor = ones()
    tensor[tensor > 1] = 0
    tensor[tensor > 0].sum().item()
    torch.tensor([1.0], device="cuda")
    torch.cuda.current_stream().synchronize()
    return sorted(place.split()[1] for place in device.syncs)


def sync_batch_norm():
    torch.manual_seed(0)
    whole = torch.randn(5, 3, 2, 2, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn_like(whole)
    share = slice(0, 2) if RANK == 0 else slice(2, 5)
    plain, synced = nn.BatchNorm2d(3).double(), nn.SyncBatchNorm(3).double().cuda()
    expected = plain(whole)
    expected.backward(upstream)
    part, upstream = whole.detach()[share].cuda().requires_grad_(), upstream[share].cuda()
    device.launches.clear()
    output = synced(part)
    output.backward(upstream)
    launches = device.launches.total()
    pairs = [
        (output, expected[share]),
        (part.grad, whole.grad[share]),
        (synced.running_var, plain.running_var),
    ]
    return {"error": max((a.cpu() - b).abs().max().item() for a, b in pairs), "launches": launches}


def empty_first_row():
    def mean_with(first_count):
        rows = torch.tensor([[0.0], [3.0]], device="cuda")
        counts = torch.tensor([first_count, 4.0], device="cuda")
        arguments = ones((2, 1)), rows, ones((2, 1)), None, None, 0.1, 1e-5, counts
        return str(torch.batch_norm_gather_stats_with_counts(*arguments)[0].item())

    return [mean_with(0.0), mean_with(1e-30)]


def nondeterministic():
    def pool():
        functional.adaptive_avg_pool2d(ones((1, 1, 4, 4)).requires_grad_(), 2).sum().backward()

    torch.use_deterministic_algorithms(True, warn_only=True)
    with warnings.catch_warnings(record=True) as caught:
        pool()
    torch.use_deterministic_algorithms(True)
    error = error_of(pool)
    torch.use_deterministic_algorithms(False)
    return [str(caught[0].message), error]


def dead_peer():
    """The number of kernels that were launched before the abort, and the collective's result."""
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)  # it stays a zombie until rank 0 has ended
    tensor, launched, before_abort = ones(), [], []

    def abort():
        while "launch queue full" not in Path(os.environ["SIM_LOG"]).read_text():
            time.sleep(0.01)
        before_abort.append(len(launched))
        dist.distributed_c10d._abort_process_group()

    threading.Thread(target=abort).start()
    dist.all_reduce(tensor)
    for _ in range(100):
        launched.append(tensor + 1)
    return [*before_abort, str(tensor.sum().item())]


def class_out_of_range():
    target = torch.full((1,), 7, device="cuda")
    losses = []
    at_launch = error_of(lambda: losses.append(functional.cross_entropy(ones((1, 3)), target)))
    return [at_launch, error_of(losses[0].item)]


def mismatch():
    group = dist.new_group()
    dist.all_reduce(ones(4 + RANK), group=group)
    while not VIOLATIONS.read_text():
        time.sleep(0.01)
    has_finished = torch.cuda.current_stream().query()
    dist.distributed_c10d._abort_process_group(group)
    return has_finished


SCENARIOS = [
    *(reductions, late_collective, missing_wait, two_communicators, two_communicators_in_order),
    *(side_stream, side_stream_without_record, side_stream_in_order, early_read, read_after_query),
    *(counted_syncs, sync_batch_norm, empty_first_row, nondeterministic, mismatch),
    *(dead_peer, class_out_of_range),  # last, because nothing works after them
]

if __name__ == "__main__":
    os.environ["SIM_VIOLATIONS"] = str(VIOLATIONS)
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", "file://" + os.path.abspath("store"), rank=RANK, world_size=2)
    OTHER_GROUP = dist.new_group()
    results = {}
    for scenario in SCENARIOS:
        torch.cuda.synchronize()
        VIOLATIONS.write_text("")
        results[scenario.__name__] = {"result": scenario(), "reports": VIOLATIONS.read_text()}
        Path(f"results-{RANK}.json").write_text(json.dumps(results))
    os._exit(0)  # torch cannot shut down cleanly after a device-side assert
