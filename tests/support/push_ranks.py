"""Ranks of a push as processes of their own, which run a test's commands."""

import multiprocessing
import os
import signal
import time

import torch

from instar.weights import group, shards
from instar.weights.receiver import Receiver
from instar.weights.sender import Sender
from instar.weights.table import WeightTable
from ranks_program import place_of
from tiny import tiny_model

BUCKET_BYTES = 10_000


def weights(version):
    """Versions differ in few values, as after a step in bfloat16."""
    model = tiny_model().bfloat16()
    generator = torch.Generator().manual_seed(version)
    for parameter in model.parameters():
        parameter.data += 0.01 * (torch.rand(parameter.shape, generator=generator) < 0.01)
    return model


class Rank:
    """What runs in the process."""

    def __init__(self, device):
        self.device = device
        self.sender, self.receiver = Sender("127.0.0.1", device), Receiver("127.0.0.1", device)

    def offer(self, version, timeout):
        self.table = WeightTable(weights(version).to(self.device))
        return self.sender.offer(version, self.table.specs(torch.bfloat16), timeout)

    def send(self, plan):
        before = self.sender.sent_bytes
        self.sender.send(plan, map(self.table.gather, shards.plan_buckets(plan.offer.tensors)), remember=True)
        return self.sender.sent_bytes - before

    def receive(self, plan, rank, staging, fault=None):
        """Returns what arrived, as plain arrays, and where it was staged."""
        arrived = {}

        def write(pieces):
            for name, tensor in shards.whole_tensors(pieces):
                arrived[name] = tensor.view(torch.int16).cpu().numpy()
                if fault and len(arrived) == 3:
                    os.kill(os.getpid(), signal.SIGKILL if fault == "dies" else signal.SIGSTOP)

        if fault == "dies while connecting":
            group.PushGroup.broadcast = lambda *_: os._exit(1)
        staged = self.receiver.stage(plan, rank, staging, spare_gpu_bytes=2**30)
        self.receiver.load(plan, rank, write)
        return arrived, self.receiver._copy[0].device.type if staged else None


def _serve(connection, index, count, kind):
    os.environ.update(place_of(index, count))
    shards.BUCKET_BYTES = BUCKET_BYTES
    torch.set_num_threads(1)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if kind == "cuda" else torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device)
    rank = Rank(device)
    while True:
        method, args = connection.recv()
        started = time.monotonic()
        try:
            result = getattr(rank, method)(*args)
        except Exception as error:
            result = error
        connection.send((result, time.monotonic() - started))


class RemoteRank:
    def __init__(self, index, count, kind):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, index, count, kind), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, method, *args):
        self._connection.send((method, args))

    def result(self):
        """What the call returned or raised. Its seconds are then in `self.seconds`."""
        assert self._connection.poll(180), "the rank hangs"
        result, self.seconds = self._connection.recv()
        return result

    def call(self, method, *args):
        self.start(method, *args)
        return self.result()
