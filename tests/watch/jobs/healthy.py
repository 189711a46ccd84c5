"""Jobs that are slow or unusual, and must raise no alarm."""

import http.server
import os
import pdb
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from parts import Samples, batches, having, join, meet, ones, step, train, wrap
from torch import nn

SECONDS = 12
TIMES = 10 * SECONDS


def on_rank_0(work):
    """The other rank waits for it in a barrier."""

    def scenario(rank):
        meet()
        if rank == 0:
            work()
        meet()

    scenario.__name__ = work.__name__
    return scenario


def look_at_file(_):
    os.stat(".")
    time.sleep(0.1)


@on_rank_0
def scans():
    for number in range(TIMES):
        look_at_file(number)


@on_rank_0
def scans_on_threads():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(look_at_file, range(2 * TIMES)))


class Trickle(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        for _ in range(TIMES):
            self.wfile.write(b"x")
            time.sleep(0.1)

    def log_message(self, *_):
        pass


@on_rank_0
def downloads():
    server = http.server.HTTPServer(("127.0.0.1", 0), Trickle)
    threading.Thread(target=server.handle_request, daemon=True).start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert len(opener.open(f"http://127.0.0.1:{server.server_port}").read()) == TIMES


@on_rank_0
def downloads_in_a_subprocess():
    script = f"for i in $(seq {TIMES}); do echo x; sleep 0.1; done > download"
    subprocess.run(["sh", "-c", script], check=True)


@on_rank_0
def computes():
    os.nice(19)
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        torch.ones(64, 64).square().sum()


@on_rank_0
def validates():
    for _ in batches(TIMES // 2, look_at_file):
        pass


@on_rank_0
def loads_one_long_batch():
    samples = torch.utils.data.Subset(Samples(TIMES, look_at_file), range(TIMES))
    list(torch.utils.data.DataLoader(samples, TIMES, num_workers=1))


def typed_later(text):
    """A stream on which a person types `text`, after a while."""
    ours, theirs = os.pipe()
    threading.Timer(SECONDS, os.write, (theirs, text)).start()
    return open(ours)


@on_rank_0
def debugs():
    with open(os.devnull, "w") as screen:
        pdb.Pdb(stdin=typed_later(b"continue\n"), stdout=screen).set_trace()
        screen.flush()


@on_rank_0
def asks():
    sys.stdin = typed_later(b"yes\n")
    assert input() == "yes"


@on_rank_0
def scans_folder_by_folder():
    for _ in range(TIMES):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(look_at_file, range(2)))


@having(joins_itself=True)
def scans_before_it_joins(rank):
    for number in range(TIMES if rank == 0 else 0):
        look_at_file(number)
    join()


def polls_for_a_scan(rank):
    meet()
    if rank == 0:
        for number in range(TIMES):
            look_at_file(number)
        os.mkdir("cache")
    while not os.path.exists("cache"):
        time.sleep(0.1)


def takes_other_lines(rank):
    for _ in batches(3):
        if rank == 0:
            dist.broadcast(ones(2, 3), 0)
        else:
            dist.broadcast(ones(6), 0)
        dist.all_gather_object([None, None], "x" * (1 + 100 * rank))
        dist.send(ones(1), 1) if rank == 0 else dist.recv(ones(1), 0)
    group = dist.new_group([0])
    if rank == 0:
        dist.barrier(group)
    meet()


def joins_uneven_inputs(rank):
    model = wrap()
    with model.join():
        for batch in batches(3 + 2 * rank):
            step(model, batch)
    meet()


def accumulates(rank):
    model = wrap(nn.Linear(4, 4))
    with model.no_sync():
        train(model, 1 + rank)
    train(model)
