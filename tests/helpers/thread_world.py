"""Ranks as threads, for tests of what is worked out over the ranks that need no model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from rlhf.utils import wire


class ThreadWorld:
    """Has the collectives of `World` that a batch uses."""

    def __init__(self, rank, slots, barrier):
        self.rank = rank
        self.size = len(slots)
        self._slots = slots
        self._barrier = barrier

    def sum(self, values):
        return torch.stack(self._all(values)).sum(0).to(values.dtype)

    def gather(self, value):
        return json.loads(json.dumps(self._all(value)))

    def exchange(self, outgoing):
        by_sender = self._all({rank: wire.encode(record) for rank, record in outgoing.items()})
        return [wire.decode(sent[self.rank]) for sent in by_sender if self.rank in sent]

    def _all(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values


def on_ranks(count, work):
    """Call `work(world)` on each of `count` ranks, and return the results."""
    slots = [None] * count
    barrier = threading.Barrier(count, timeout=60)

    def run(rank):
        try:
            return work(ThreadWorld(rank, slots, barrier))
        except threading.BrokenBarrierError:
            return None  # another rank has the error to show
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))
