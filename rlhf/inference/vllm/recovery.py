"""Try a request again when a server fails, once the server is known to have our weights."""

from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from rlhf.distributed.world import World
from rlhf.errors import Interrupted, RunError
from rlhf.inference.vllm.client import Refused, Server, Unavailable
from rlhf.utils.retries import with_retries
from rlhf.utils.threads import in_background

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 30
_POLL_SECONDS = 0.05


@dataclass
class ServerPool:
    """The run's servers, and the policy for their failures.

    Attributes:
        servers: The servers.
        retries: How often a request, and the recovery after its failure, is tried again.
        restore: Makes a server serve the current weights after the given failure.
        world: Tells when a signal has asked the run to stop.
    """

    servers: list[Server]
    retries: int
    restore: Callable[[Server, RunError], None]
    world: World

    def with_retries(self, server: Server, request: Callable[[], T]) -> T:
        """Return a request's result. After any failure, none is sent until the server recovers."""

        def attempt() -> T:
            with server.lock:
                if server.failure is not None:
                    self._recover(server)
            try:
                return request()
            except Unavailable as error:
                server.failure = error
                raise
            except Refused as error:
                # A server that has restarted answers 404 for our adapter.
                if error.status != 404:
                    raise
                server.failure = error
                raise Unavailable(str(error)) from None

        try:
            return self._retry(attempt)
        except Unavailable as error:
            raise RunError(
                f"{error} ({self.retries + 1} tries). Look at its log, then repeat the command."
            ) from None

    def on_each(self, job: Callable[[Server], None]) -> None:
        """Run a job for all servers side by side, with retries. A signal gives it up."""
        futures = [
            in_background(partial(self.with_retries, server, partial(job, server)))
            for server in self.servers
        ]
        while wait(futures, _POLL_SECONDS).not_done:
            if self.world.stop_signal:
                raise Interrupted(self.world.stop_signal)
        for future in futures:
            future.result()

    def _recover(self, server: Server) -> None:
        """One thread waits for the server on behalf of all, so they share its tries."""

        def attempt() -> None:
            assert server.failure is not None
            try:
                self.restore(server, server.failure)
            except (Unavailable, Refused) as error:
                server.failure = error
                raise Unavailable(str(error)) from None

        if not server.is_lost:
            try:
                self._retry(attempt)
            except Unavailable:
                server.is_lost = True
        if server.is_lost:
            raise RunError(
                f"{server.failure}, and did not recover. Start it again, then repeat the command."
            )
        server.failure = None

    def _retry(self, attempt: Callable[[], T]) -> T:
        return with_retries(
            attempt, self.retries, _LONGEST_PAUSE_SECONDS, lambda: bool(self.world.stop_signal)
        )
