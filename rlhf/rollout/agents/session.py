"""One episode of an agent: its address, its time limit, and the calls that it makes."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlhf.data.prompts import Prompt
from rlhf.rollout.agents.history import Call
from rlhf.rollout.agents.server import AgentServer, invalid_key
from rlhf.rollout.agents.wire import MODEL, Answer, ApiError, ChatRequest
from rlhf.usercode.runner import Timer, clock

ARGUMENTS = ("row", "seed", "base_url", "api_key", "model")


@dataclass(eq=False)
class Session:
    """The state of one episode.

    The agent's thread calls `run`, and the server's calls `submit`. All else is the sampler's.

    Attributes:
        group_seed: What the agent gets as its `seed`.
        seed: The random stream of each call is derived from it.
        seconds: The time that the agent has for each next call.
        on_request: Tells the sampler's thread of a request, and of where its answer goes.
        calls: The requests that went to the sampler.
        repeats: How often each request has been made, so that each time has a stream of its own.
        reached_limit: Whether the last request was refused as too long, or as one too many.
    """

    prompt: Prompt
    group_seed: int
    seed: int
    seconds: float
    on_request: Callable[["Session", ChatRequest, Future[Answer]], None]
    calls: list[Call] = field(default_factory=list)
    repeats: Counter[int] = field(default_factory=Counter)
    reached_limit: bool = False
    has_ended: bool = False
    _unanswered: set[Future[Answer]] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _timer: Timer | None = None
    _revoke: Callable[[], None] = lambda: None

    @property
    def answered_calls(self) -> list[Call]:
        return [call for call in self.calls if call.message is not None]

    def run(self, agent: Callable[[dict[str, Any]], Any], server: AgentServer) -> Any:
        """Call the agent with an address of its own, from within a `Runner`'s job."""
        self._timer = clock.current_timer()
        access = server.grant(self.submit)
        self._revoke = partial(server.revoke, access)
        row = deepcopy(self.prompt.columns)
        values = (row, self.group_seed % 2**32, access.base_url, access.api_key, MODEL)
        return agent(dict(zip(ARGUMENTS, values, strict=True)))

    def submit(self, request: ChatRequest) -> Future[Answer]:
        """Take a request. The agent's time does not run while it waits for an answer."""
        future: Future[Answer] = Future()
        future.set_running_or_notify_cancel()  # Now only we can end it.
        with self._lock:
            if self.has_ended:
                raise invalid_key()
            assert self._timer is not None
            self._timer.is_paused = True
            self._unanswered.add(future)
        self.on_request(self, request, future)
        return future

    def settle(self, future: Future[Answer], result: Answer | ApiError) -> bool:
        """Answer or refuse a request, and return whether the agent was still there for it."""
        with self._lock:
            if future not in self._unanswered:
                return False
            assert self._timer is not None
            self._unanswered.remove(future)
            if isinstance(result, Answer):
                self._timer.remaining = self.seconds
                future.set_result(result)
            else:
                future.set_exception(result)
            self._timer.is_paused = bool(self._unanswered)
        return True

    def end(self) -> None:
        """End the key, and refuse the requests that still wait. Any thread may call this."""
        self._revoke()
        with self._lock:
            self.has_ended = True
            while self._unanswered:
                self._unanswered.pop().set_exception(invalid_key())
            if self._timer is not None:
                self._timer.is_paused = False
