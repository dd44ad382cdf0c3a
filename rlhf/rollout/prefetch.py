"""Sample and score ahead of training, in a thread on each rank."""

import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from rlhf.kernels.cpu.openmp import release_workers
from rlhf.rollout.collector import RolloutCollector
from rlhf.rollout.sources import Rollout, RolloutSource


class Prefetcher:
    """A rollout source that runs another one at most `max_staleness` steps ahead.

    The rollout for step s is ordered only once version s - 1 - `max_staleness` is published, and starts from the newest
    version there is by then. Only a rollout that has been trained on moves the run's position, so a resume samples the
    buffered prompts again.
    """

    def __init__(
        self, source: RolloutSource, generator: RolloutCollector, max_staleness: int, steps: int
    ) -> None:
        self._source, self._generator, self._world = source, generator, generator.world
        self._max_staleness, self._steps = max_staleness, steps
        self._newest: tuple[int, Callable[[], None]] = (-1, lambda: None)
        self._buffer: deque[Future[Rollout]] = deque()
        self._position: int | None = None  # where the next rollout starts; None after a failure
        self._idle_since = time.perf_counter()
        self._thread = ThreadPoolExecutor(1, "rollouts", self._world.open_side_channel())

    def publish(self, version: int, exclusive: bool) -> None:
        """Collective. With `exclusive`, the generator is the caller's until the next `collect`, at this version."""
        if version != self._newest[0]:
            self._newest = version, self._generator.capture(version)
        if exclusive:
            self.wait_until_full()
            self._newest[1]()

    def wait_until_full(self) -> None:
        for rollout in self._buffer:
            rollout.result()

    def collect(self, position: int) -> Rollout:
        if not self._buffer:
            self._position = position
        while len(self._buffer) < min(self._max_staleness + 1, self._steps - self._newest[0]):
            self._buffer.append(self._thread.submit(self._produce))
        with self._generator.progress.phase("trainer_wait"):
            return self._buffer.popleft().result()

    def close(self) -> None:
        # Work that is queued is not cancelled but told to stop, since another rank may be inside it already.
        before, self._world.stop_signal = self._world.stop_signal, signal.SIGTERM
        self._thread.shutdown()
        self._world.stop_signal = before

    def _produce(self) -> Rollout:
        position, self._position = self._position, None
        if position is None:
            raise RuntimeError("An earlier rollout failed.")
        progress, waited = self._generator.progress, time.perf_counter() - self._idle_since
        progress.clear_seconds()
        self._adopt_newest()
        rollout = self._source.collect(position)
        release_workers()
        rollout.metrics |= progress.seconds() | {"perf/sampler_wait_seconds": waited}
        self._position, self._idle_since = rollout.position, time.perf_counter()
        return rollout

    def _adopt_newest(self) -> None:
        """The ranks publish a version a moment apart, and must agree on it."""
        while True:
            self._world.stop_if_signalled()
            version, adopt = self._newest
            if len(set(self._world.gather(version))) == 1:
                return adopt()
            time.sleep(0.002)
