"""Sample and score ahead of training, in a thread on each rank."""

import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from rlhf.core.generator import Generator
from rlhf.core.rollout import Rollout
from rlhf.core.sources import RolloutSource
from rlhf.data.episode import Episode
from rlhf.inference.engine import DecodeEngine
from rlhf.kernels.cpu.runtime import release_workers

_POLL_SECONDS = 0.002


class _CapturedPolicy(NamedTuple):
    version: int
    activate: Callable[[], None]


class Prefetcher:
    """A rollout source that runs another one at most `max_staleness` steps ahead.

    The rollout for step s is ordered only once version s - 1 - `max_staleness` is published, and it
    starts from the newest version there is by then. Only a rollout that has been trained on moves
    the run's position, so a resume samples the buffered prompts again.
    """

    def __init__(
        self, source: RolloutSource[Episode], generator: Generator, total_steps: int
    ) -> None:
        generator.is_ahead = True
        self.source = source
        self._generator = generator
        self._max_staleness = generator.options.max_staleness
        self._total_steps = total_steps
        self._world = world = generator.world
        self._progress = world.progress
        self._newest = _CapturedPolicy(-1, lambda: None)
        self._buffer: deque[Future[Rollout[Episode]]] = deque()
        self._position: int | None = None  # where the next rollout starts; None after a failure
        self._idle_since = time.perf_counter()
        self._thread = ThreadPoolExecutor(1, "rollouts", initializer=world.open_side_channel())

    def publish(self, exclusive: bool) -> None:
        """Offer the thread the policy as it is now. Every rank must call this.

        `exclusive` also keeps the sampler free for an evaluation, until the next rollout.
        """
        version = self._generator.policy.version
        is_first, sampler = self._newest.version < 0, self._generator.sampler
        if version != self._newest.version:
            self._newest = _CapturedPolicy(version, self._generator.capture())
        if is_first and isinstance(sampler, DecodeEngine) and sampler.model.fits_cuda_graph:
            self._newest.activate()
            sampler.probe_graphs()
        if exclusive:
            self.wait_until_full()
            self._newest.activate()

    def wait_until_full(self) -> None:
        """Wait until the thread has made every rollout that was ordered."""
        for future in self._buffer:
            future.result()

    def collect(self, position: int) -> Rollout[Episode]:
        """Order as many rollouts as the bound allows, and return the oldest."""
        if not self._buffer:
            self._position = position
        steps_left = self._total_steps - self._newest.version
        while len(self._buffer) < min(self._max_staleness + 1, steps_left):
            self._buffer.append(self._thread.submit(self._produce))
        with self._progress.phase("trainer_wait"):
            return self._buffer.popleft().result()

    def close(self) -> None:
        """End the thread."""
        # Queued work is told to stop, not cancelled, since another rank may be inside it already.
        earlier_signal = self._world.stop_signal
        self._world.stop_signal = signal.SIGTERM
        self._thread.shutdown()
        self._world.stop_signal = earlier_signal

    def _produce(self) -> Rollout[Episode]:
        position = self._position
        if position is None:
            raise RuntimeError("An earlier rollout failed.")
        self._position = None
        idle_seconds = time.perf_counter() - self._idle_since
        self._progress.clear_seconds()
        self._activate_newest()
        rollout = self.source.collect(position)
        release_workers()
        rollout.source_metrics |= self._progress.seconds()
        rollout.source_metrics["perf/sampler_wait_seconds"] = idle_seconds
        self._position = rollout.position
        self._idle_since = time.perf_counter()
        return rollout

    def _activate_newest(self) -> None:
        """The ranks publish a version a moment apart, so wait until they agree on the newest."""
        while True:
            self._world.stop_if_signalled()
            newest = self._newest
            if len(set(self._world.gather(newest.version))) == 1:
                newest.activate()
                return
            time.sleep(_POLL_SECONDS)
