"""Run a rollout's agents side by side, and pass their calls to the sampler as they come."""

import logging
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlhf.config.schema import EnvConfig
from rlhf.data.chat import TooLong
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.data.thoughts import ReplyReader
from rlhf.errors import UserError
from rlhf.inference.sampling import OpenCalls, Response
from rlhf.rewards.base import as_score
from rlhf.rollout.agents.codec import ChatCodec
from rlhf.rollout.agents.history import Call, find_parent, to_episode
from rlhf.rollout.agents.server import AgentServer
from rlhf.rollout.agents.session import Session
from rlhf.rollout.agents.wire import Answer, ApiError, ChatRequest
from rlhf.rollout.multi_turn import Turn, stop_unless_skipping, warn_of_failures
from rlhf.rollout.sampling import decode_response, single_turn_episode
from rlhf.usercode.failures import CallFailed, CallTimedOut
from rlhf.usercode.runner import Runner
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# An idle sampler waits this long for one more call, so that it starts on a fuller batch.
_GATHER_SECONDS = 0.01
_DEFAULT_CALLS = 32
# An agent may make several calls at once, but each row of the cache takes memory, used or not.
_ROWS_PER_AGENT = 2


@dataclass
class Agent:
    """What all the episodes of a run's agent share.

    Attributes:
        name: What messages call the agent.
        function: Calls the agent with those of the given arguments that it names.
        needs_reward: Whether the run has no reward of its own to fall back on.
        server: The server, while the run has one.
    """

    name: str
    function: Callable[[dict[str, Any]], Any]
    fingerprint: str
    options: EnvConfig
    codec: ChatCodec
    reader: ReplyReader
    max_new_tokens: int
    max_prompt_tokens: int
    needs_reward: bool
    is_stopping: Callable[[], bool]
    longest_prompt: int | None = None
    server: AgentServer | None = None
    has_instances = False
    _warned_of: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        options = self.options
        self.runner = Runner("env", options.timeout_seconds, options.concurrency, self.is_stopping)

    @property
    def fingerprints(self) -> list[str]:
        return [self.name, self.fingerprint, str(self.max_prompt_tokens)]

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Keep a server for the length of the block."""
        with closing(AgentServer()) as self.server:
            yield

    def episodes(self, max_new_tokens: int | None) -> "AgentEpisodes":
        """Return the supply of one rollout's calls."""
        return AgentEpisodes(self, max_new_tokens or self.max_new_tokens)

    def open_calls(self, num_episodes: int) -> OpenCalls:
        """Return what the sampler must be ready for in a rollout of so many episodes."""
        num_running = min(num_episodes, self.options.concurrency)
        return OpenCalls(self.max_prompt_tokens, _ROWS_PER_AGENT * num_running)

    def warn_of_overrides(self, request: ChatRequest) -> None:
        """Say once in a run that a parameter is not obeyed."""
        for name in sorted(set(request.overridden) - self._warned_of):
            self._warned_of.add(name)
            logger.warning(
                "The agent's calls set %s, which has no effect: the policy is sampled as the "
                "run's rollout and eval sections say.",
                name,
            )


class AgentEpisodes:
    """The episodes of one rollout, as a sampler's `FollowUps`. It must be closed afterwards.

    Other threads only put work in a queue. It is done in `poll`, so the tokenizer and the
    episodes are used by the sampler's thread alone.
    """

    def __init__(self, agent: Agent, max_new_tokens: int) -> None:
        self._agent = agent
        self._options = agent.options
        self._max_new_tokens = max_new_tokens
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._runs: dict[Session, Future[Any]] = {}
        self._episodes: dict[Session, Episode] = {}
        self._ready: list[Response] = []

    def begin(self, starts: list[tuple[Prompt, int, int]]) -> list[Response]:
        """Start the agents, and return their first calls. See `Conversations.begin`."""
        agent = self._agent
        assert agent.server is not None
        agent.runner.check_abandoned_calls()
        on_request = partial(self._later, self._admit)
        for prompt, group_seed, seed in starts:
            session = Session(prompt, group_seed, seed, self._options.timeout_seconds, on_request)
            run = agent.runner.submit(partial(session.run, agent.function, agent.server))
            self._runs[session] = run
            run.add_done_callback(partial(self._on_return, session))
        return self.poll(True)

    def poll(self, wait: bool, /) -> list[Response]:
        """Answer the calls that have been sampled, and return those that have come in."""
        while not self._agent.is_stopping():
            should_wait = wait and len(self._episodes) < len(self._runs)
            seconds = _GATHER_SECONDS if self._ready else _POLL_SECONDS
            try:
                work = self._work.get(should_wait, seconds)
            except queue.Empty:
                if should_wait and not self._ready:
                    continue
                ready = self._ready
                self._ready = []
                return ready
            work()
        return []

    def results(self) -> list[tuple[Prompt, Episode]]:
        if self._agent.is_stopping():
            return []
        return [(session.prompt, self._episodes[session]) for session in self._runs]

    def close(self) -> None:
        """End every key. An agent that still runs is refused at its next call."""
        for run in self._runs.values():
            run.cancel()
        for session in self._runs:
            session.end()
        warn_of_failures(list(self._episodes.values()))

    def _later(self, method: Callable[..., None], *arguments: Any) -> None:
        self._work.put(partial(method, *arguments))

    def _on_return(self, session: Session, run: Future[Any]) -> None:
        session.end()
        self._later(self._finish, session, run)

    def _admit(self, session: Session, request: ChatRequest, future: Future[Answer]) -> None:
        if session.has_ended:
            return
        self._agent.warn_of_overrides(request)
        try:
            call = self._new_call(session, request)
        except ApiError as error:
            session.settle(future, error)
            return
        session.reached_limit = False  # The agent has shortened its history, and goes on.
        call.response.on_end = partial(self._later, self._answer, session, call, future)
        session.calls.append(call)
        self._ready.append(call.response)

    def _new_call(self, session: Session, request: ChatRequest) -> Call:
        max_calls = self._options.max_turns or _DEFAULT_CALLS
        if len(session.calls) >= max_calls:
            session.reached_limit = True
            message = f"An episode may make {max_calls} calls (env.max_turns)."
            raise ApiError(429, "insufficient_quota", message)

        answered = session.answered_calls
        parent = find_parent(request, answered)
        history = parent.tokens if parent else []
        num_known = len(parent.messages) if parent else 0
        max_tokens = self._agent.max_prompt_tokens
        try:
            prompt = history + self._agent.codec.encode(request, history, num_known, max_tokens)
        except TooLong as error:
            raise self._too_long(session, f"over {len(history) + error.least_tokens}") from None
        if not prompt:
            raise ApiError(400, "invalid_value", "The messages hold no text.", "messages")
        if len(prompt) > max_tokens:
            raise self._too_long(session, str(len(prompt)))

        limits = (self._max_new_tokens, self._options.max_turn_tokens, request.max_tokens)
        limit = min(limit for limit in limits if limit is not None)
        # A call's stream is named by what it asks, so the order in which calls come has no effect.
        digest = derive_seed(repr((request.seed, limit, request.stop)), *prompt)
        seed = derive_seed(session.seed, digest, session.repeats[digest])
        session.repeats[digest] += 1
        wave = session.calls[-1].wave if session.calls else 0
        if len(answered) == len(session.calls):
            wave += 1
        return Call(request, Turn(prompt, seed, limit, stop_strings=request.stop), parent, wave)

    def _too_long(self, session: Session, num_tokens: str) -> ApiError:
        session.reached_limit = True
        message = (
            f"This model's maximum context length is {self._agent.max_prompt_tokens} tokens "
            f"for a prompt (data.max_prompt_tokens), and the messages have {num_tokens}."
        )
        return ApiError(400, "context_length_exceeded", message, "messages")

    def _answer(self, session: Session, call: Call, future: Future[Answer]) -> None:
        response = call.response
        reply = decode_response(response, self._agent.reader)
        message = self._agent.codec.to_message(call.request, response, reply)
        finish_reason = "length" if response.ending == "length" else "stop"
        answer = Answer(
            id=f"chatcmpl-{response.seed:x}",
            message=message,
            finish_reason="tool_calls" if "tool_calls" in message else finish_reason,
            prompt_tokens=len(response.prompt),
            completion_tokens=len(response.tokens),
        )
        # A reply that comes after the agent has returned had no part in the reward.
        if session.settle(future, answer):
            call.reply = reply
            call.message = message

    def _finish(self, session: Session, run: Future[Any]) -> None:
        """Make the episode of an agent that has returned or failed."""
        if self._agent.is_stopping():
            return
        calls = session.answered_calls
        error = run.exception()
        if error is not None and not isinstance(error, CallFailed):
            raise error
        # Few agents catch the refusal at a limit, and an episode that meets one is only cut off.
        is_cut_off = session.reached_limit and bool(calls) and not isinstance(error, CallTimedOut)
        name = self._agent.name
        if error is not None and not is_cut_off:
            self._fail(session, f"{name} {error}".removesuffix("."), error)
            return
        if not calls:
            self._fail(session, f"{name} returned without a reply from its base_url", None)
            return

        episode = to_episode(calls, self._max_new_tokens)
        if session.reached_limit:
            episode.ending = "length"
        reward = self._reward(run, episode)
        if reward is not None:
            episode.score.reward = reward
            episode.score.filter_score = reward
            episode.score.terms = [(1.0, reward)]
        self._episodes[session] = episode

    def _reward(self, run: Future[Any], episode: Episode) -> float | None:
        """Return the agent's reward, or None to leave it to the run's."""
        agent = self._agent
        if run.exception() is not None:  # Like an environment that is cut off, it has paid nothing.
            return 0.0 if agent.needs_reward else None
        reward = as_score(run.result(), episode, agent.name)
        if reward is None and agent.needs_reward:
            raise UserError(
                f"{agent.name} returned None, which leaves the reward to the run, and the run has "
                "none. Return a number, or set reward.function."
            )
        return reward

    def _fail(self, session: Session, cause: str, error: BaseException | None) -> None:
        stop_unless_skipping(self._options, f"{cause}.", error)

        def keep(episode: Episode) -> None:
            episode.score.failures = 1
            episode.score.failure_cause = cause
            episode.ending = "length"
            self._episodes[session] = episode

        if calls := session.answered_calls:
            keep(to_episode(calls, self._max_new_tokens))
            return
        # Every row of a batch needs an action, so one token is sampled after the row's prompt.
        filler = Turn(session.prompt.tokens, session.seed, limit=1)
        filler.on_end = lambda: keep(single_turn_episode(filler, self._agent.reader))
        self._ready.append(filler)
