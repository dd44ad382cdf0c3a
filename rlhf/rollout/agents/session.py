"""Episodes with an agent, which calls the policy as it likes.

An episode's calls form a tree, since a call may continue one that was answered earlier. Each path
from a root to a leaf is a sequence that the model saw. Earlier replies lie in it as they were
sampled, and are never decoded and encoded again.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.data.chat import TooLong
from rlhf.data.episode import Episode
from rlhf.data.messages import Message, Messages, parse_json
from rlhf.data.prompts import Prompt
from rlhf.data.thoughts import Reply
from rlhf.errors import UserError
from rlhf.inference.sampling import OpenCalls
from rlhf.rewards.base import as_score
from rlhf.rollout.agents.codec import ChatCodec
from rlhf.rollout.agents.server import (
    MODEL,
    AgentServer,
    Answer,
    ApiError,
    ChatRequest,
    invalid_key,
)
from rlhf.rollout.episodes import Driver, Interaction, Start, Turn, add_turn, decode_response
from rlhf.usercode.failures import CallFailed, CallTimedOut
from rlhf.usercode.runner import Runner, Timer, clock
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

ARGUMENTS = ("row", "seed", "base_url", "api_key", "model")

_DEFAULT_CALLS = 32
# An agent may make several calls at once, but each slot of the cache takes memory, used or not.
_SLOTS_PER_AGENT = 2


@dataclass(kw_only=True)
class Agent(Interaction):
    """What all the episodes of a run's agent share.

    Attributes:
        name: What messages call the agent.
        function: Calls the agent with those of the given arguments that it names.
        needs_reward: Whether the run has no reward of its own to fall back on.
        server: The server, while the run has one.
    """

    name: str
    function: Callable[[dict[str, Any]], Any]
    codec: ChatCodec
    max_prompt_tokens: int
    needs_reward: bool
    server: AgentServer | None = None

    def __post_init__(self) -> None:
        options = self.options
        self.runner = Runner("env", options.timeout_seconds, options.concurrency, self.is_stopping)
        self._warned_of: set[str] = set()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Keep a server for the length of the block."""
        with closing(AgentServer()) as self.server:
            yield

    @contextmanager
    def playing(
        self, driver: Driver, starts: list[Start]
    ) -> Iterator[list[tuple[Prompt, Episode]]]:
        sessions = [_Session(self, driver, start) for start in starts]
        try:
            for session in sessions:
                session.begin()
            yield [
                (start.prompt, each.episode) for start, each in zip(starts, sessions, strict=True)
            ]
        finally:
            driver.cancel_calls()
            for session in sessions:
                session.end()  # An agent that still runs is refused at its next call.

    def open_calls(self, num_episodes: int) -> OpenCalls:
        num_running = min(num_episodes, self.options.concurrency)
        return OpenCalls(self.max_prompt_tokens, _SLOTS_PER_AGENT * num_running)

    def warn_of_overrides(self, request: ChatRequest) -> None:
        """Say once in a run that a parameter is not obeyed."""
        for name in sorted(set(request.overridden) - self._warned_of):
            self._warned_of.add(name)
            logger.warning(
                "The agent's calls set %s, which has no effect: the policy is sampled as the "
                "run's rollout and eval sections say.",
                name,
            )


@dataclass(eq=False)
class _Call:
    """A request that went to the sampler.

    Attributes:
        parent: The call whose prompt and reply its own prompt begins with.
        wave: It grows with each call that comes while no other is open.
        reply: The text of the response, once that has ended.
        message: That reply as the agent got it.
    """

    request: ChatRequest
    response: Turn
    parent: "_Call | None"
    wave: int
    reply: Reply | None = None
    message: Message | None = None

    @property
    def tokens(self) -> list[int]:
        """The prompt and the reply."""
        return self.response.prompt + self.response.tokens

    @property
    def messages(self) -> Messages:
        """The request's messages and the reply."""
        assert self.message is not None
        return [*self.request.messages, self.message]

    @property
    def new_messages(self) -> Messages:
        """The messages that the parent does not hold."""
        return self.messages[len(self.parent.messages) if self.parent else 0 :]


class _Session:
    """One episode: its address, its time limit, and the calls that it makes.

    The agent's thread calls `_run`, and the server's calls `_submit`. All else is the sampler's.
    """

    def __init__(self, agent: Agent, driver: Driver, start: Start) -> None:
        self.episode = Episode([], [], [])
        self._agent = agent
        self._driver = driver
        self._start = start
        self._calls: list[_Call] = []
        self._repeats: Counter[int] = Counter()  # so that each repeat has a stream of its own
        self._reached_limit = False  # whether the last request was too long, or one too many
        self._revoke: Callable[[], None] = lambda: None
        self._lock = threading.Lock()  # for the three below
        self._has_ended = False
        self._unanswered: set[Future[Answer]] = set()
        self._timer: Timer | None = None

    @property
    def _answered_calls(self) -> list[_Call]:
        return [call for call in self._calls if call.message is not None]

    def begin(self) -> None:
        """Start the agent."""
        run = self._driver.call(self._run, then=self._finish)
        run.add_done_callback(lambda _: self.end())

    def _run(self) -> Any:
        """Call the agent with an address of its own."""
        server = self._agent.server
        assert server is not None
        self._timer = clock.current_timer()
        access = server.grant(self._submit)
        self._revoke = partial(server.revoke, access)
        row = deepcopy(self._start.prompt.columns)
        values = (row, self._start.group_seed % 2**32, access.base_url, access.api_key, MODEL)
        return self._agent.function(dict(zip(ARGUMENTS, values, strict=True)))

    def _submit(self, request: ChatRequest) -> Future[Answer]:
        """Take a request. The agent's time does not run while it waits for an answer."""
        future: Future[Answer] = Future()
        future.set_running_or_notify_cancel()  # Now only we can end it.
        with self._lock:
            if self._has_ended:
                raise invalid_key()
            assert self._timer is not None
            self._timer.is_paused = True
            self._unanswered.add(future)
        self._driver.later(self._admit, request, future)
        return future

    def _admit(self, request: ChatRequest, future: Future[Answer]) -> None:
        if self._has_ended:
            return
        self._agent.warn_of_overrides(request)
        try:
            call = self._new_call(request)
        except ApiError as error:
            self._settle(future, error)
            return
        self._reached_limit = False  # The agent has shortened its history, and goes on.
        self._calls.append(call)
        self._driver.ask(call.response, then=lambda _: self._answer(call, future))

    def _new_call(self, request: ChatRequest) -> _Call:
        max_calls = self._agent.options.max_turns or _DEFAULT_CALLS
        if len(self._calls) >= max_calls:
            self._reached_limit = True
            message = f"An episode may make {max_calls} calls (env.max_turns)."
            raise ApiError(429, "insufficient_quota", message)

        answered = self._answered_calls
        parent = _find_parent(request, answered)
        history = parent.tokens if parent else []
        num_known = len(parent.messages) if parent else 0
        max_tokens = self._agent.max_prompt_tokens
        try:
            prompt = history + self._agent.codec.encode(request, history, num_known, max_tokens)
        except TooLong as error:
            raise self._too_long(f"over {len(history) + error.least_tokens}") from None
        if not prompt:
            raise ApiError(400, "invalid_value", "The messages hold no text.", "messages")
        if len(prompt) > max_tokens:
            raise self._too_long(str(len(prompt)))

        limits = (
            self._driver.max_new_tokens,
            self._agent.options.max_turn_tokens,
            request.max_tokens,
        )
        limit = min(limit for limit in limits if limit is not None)
        # A call's stream is named by what it asks, so the order in which calls come has no effect.
        digest = derive_seed(repr((request.seed, limit, request.stop)), *prompt)
        seed = derive_seed(self._start.seed, digest, self._repeats[digest])
        self._repeats[digest] += 1
        wave = self._calls[-1].wave if self._calls else 0
        if len(answered) == len(self._calls):
            wave += 1
        return _Call(request, Turn(prompt, seed, limit, stop_strings=request.stop), parent, wave)

    def _too_long(self, num_tokens: str) -> ApiError:
        self._reached_limit = True
        message = (
            f"This model's maximum context length is {self._agent.max_prompt_tokens} tokens "
            f"for a prompt (data.max_prompt_tokens), and the messages have {num_tokens}."
        )
        return ApiError(400, "context_length_exceeded", message, "messages")

    def _answer(self, call: _Call, future: Future[Answer]) -> None:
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
        if self._settle(future, answer):
            call.reply = reply
            call.message = message

    def _settle(self, future: Future[Answer], result: Answer | ApiError) -> bool:
        """Answer or refuse a request, and return whether the agent was still there for it."""
        with self._lock:
            if future not in self._unanswered:
                return False
            assert self._timer is not None
            self._unanswered.remove(future)
            if isinstance(result, Answer):
                self._timer.remaining = self._agent.options.timeout_seconds
                future.set_result(result)
            else:
                future.set_exception(result)
            self._timer.is_paused = bool(self._unanswered)
        return True

    def end(self) -> None:
        """End the key, and refuse the requests that still wait. Any thread may call this."""
        self._revoke()
        with self._lock:
            self._has_ended = True
            while self._unanswered:
                self._unanswered.pop().set_exception(invalid_key())
            if self._timer is not None:
                self._timer.is_paused = False

    def _finish(self, run: Future[Any]) -> None:
        """Make the episode of an agent that has returned or failed."""
        agent, episode, calls = self._agent, self.episode, self._answered_calls
        error = run.exception()
        if error is not None and not isinstance(error, CallFailed):
            raise error
        if calls:
            _lay_out(episode, calls, self._driver.max_new_tokens)
        # Few agents catch the refusal at a limit, and an episode that meets one is only cut off.
        is_cut_off = self._reached_limit and not isinstance(error, CallTimedOut)
        if not calls or (error is not None and not is_cut_off):
            what = "returned without a reply from its base_url" if error is None else str(error)
            self._driver.fail(episode, f"{agent.name} {what.removesuffix('.')}.", error)
            episode.ending = "length"
            if not calls:  # Every row of a batch needs an action, so one token is sampled.
                filler = Turn(self._start.prompt.tokens, self._start.seed, limit=1)
                self._driver.ask(filler, then=self._fill)
            return

        if self._reached_limit:
            episode.ending = "length"
        # None leaves the reward to the run. Like an environment, one that is cut off has paid 0.
        reward = 0.0 if agent.needs_reward else None
        if error is None:
            reward = as_score(run.result(), episode, agent.name)
        if reward is not None:
            episode.score.reward = episode.score.filter_score = reward
            episode.score.terms = [(1.0, reward)]
        elif agent.needs_reward:
            raise UserError(
                f"{agent.name} returned None, which leaves the reward to the run, and the run has "
                "none. Return a number, or set reward.function."
            )

    def _fill(self, filler: Turn) -> None:
        add_turn(self.episode, filler, decode_response(filler, self._agent.reader))
        self.episode.ending = "length"


def _find_parent(request: ChatRequest, answered: Iterable[_Call]) -> _Call | None:
    """Return the latest call of the conversation that a request goes on with, if there is one."""
    meanings = [_meaning(message) for message in request.messages]

    def is_continued(call: _Call) -> bool:
        messages = call.messages
        if len(messages) >= len(meanings) or call.request.tools != request.tools:
            return False
        # The reply is compared first, since it rules most calls out.
        places = reversed(range(len(messages)))
        return all(_meaning(messages[place]) == meanings[place] for place in places)

    candidates = filter(is_continued, answered)
    return max(candidates, key=lambda call: (len(call.messages), call.response.seed), default=None)


def _meaning(message: Message) -> tuple[Any, ...]:
    """Leave out what clients change in a reply that they send back, such as its JSON's spacing."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], parse_json(function["arguments"])) for function in functions]
    return message["role"], message["content"].strip(), calls


def _lay_out(episode: Episode, answered: list[_Call], max_new_tokens: int) -> None:
    """Lay what each call added end to end, and note which of those positions form each sequence."""
    # Calls that overlapped are ordered by their content, and not by which came first.
    calls = sorted(answered, key=lambda call: (call.wave, call.response.prompt, call.response.seed))
    sequences: list[list[int]] = []
    sequence_of: dict[_Call, int] = {}
    for call in calls:
        index = len(sequences)
        known: list[int] = []
        if call.parent is not None:
            parent_sequence = sequences[sequence_of[call.parent]]
            known = parent_sequence[: len(call.parent.tokens)]
            if len(known) == len(parent_sequence):  # No other call has continued it.
                index = sequence_of[call.parent]
        if index == len(sequences):
            sequences.append(known)
        sequence_of[call] = index

        start = len(episode.tokens)
        assert call.reply is not None
        add_turn(episode, call.response, call.reply, len(known))
        sequences[index] += range(start, len(episode.tokens))
        episode.transcript.calls.append({"row": index, "messages": call.new_messages})

    episode.sequence_positions = sequences if len(sequences) > 1 else []
    episode.score.extras = {"turns": float(len(calls)), "forks": float(len(sequences) - 1)}
    episode.longest_reply = max(len(call.response.tokens) for call in calls)
    # A reward reads the last call's sequence, from its first reply on.
    first = last = calls[-1]
    while first.parent is not None:
        first = first.parent
    episode.transcript.conversation = last.messages[len(first.request.messages) :]
    # A reply that stops at a lower limit, such as the agent's own max_tokens, is not cut off.
    if episode.ending == "length" and len(last.response.tokens) < max_new_tokens:
        episode.ending = "stop"
