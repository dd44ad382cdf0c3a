"""Episodes with an agent, which calls the policy as it likes."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlhf.data.chat import TooLong
from rlhf.data.episode import Episode
from rlhf.data.messages import Message
from rlhf.data.prompts import Prompt
from rlhf.errors import UserError
from rlhf.inference.sampling import OpenCalls
from rlhf.rewards.base import as_score
from rlhf.rollout.agents.codec import ChatCodec
from rlhf.rollout.agents.grammars import Matcher
from rlhf.rollout.agents.request import MODEL, Answer, ApiError, ChatRequest, Delivery, invalid
from rlhf.rollout.agents.server import AgentServer, invalid_key, keep_calls_at_home
from rlhf.rollout.agents.tree import Call, find_parent, lay_out
from rlhf.rollout.episodes import Driver, Interaction, Start, Turn, add_turn, decode_response
from rlhf.usercode.failures import CallFailed
from rlhf.usercode.runner import Runner, Timer, clock
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

ARGUMENTS = ("row", "seed", "base_url", "api_key", "model")

_DEFAULT_CALLS = 32
# An agent may make several calls at once, but each slot of the cache takes memory, used or not.
_SLOTS_PER_AGENT = 2
# Calls that an agent makes together arrive within this time of each other.
_TOGETHER_SECONDS = 0.1
_MAX_WARNINGS = 16


@dataclass(kw_only=True)
class Agent(Interaction):
    """What all the episodes of a run's agent share.

    Attributes:
        name: What messages call the agent.
        function: Calls the agent with those of the given arguments that it names.
        needs_reward: Whether the run has no reward of its own to fall back on.
        server: The server, while the run has one.
    """

    is_batched_by_clock = True

    name: str
    function: Callable[[dict[str, Any]], Any]
    codec: ChatCodec
    max_prompt_tokens: int
    needs_reward: bool
    server: AgentServer | None = None

    def __post_init__(self) -> None:
        options = self.options
        self.runner = Runner("env", options.timeout_seconds, options.concurrency, self.is_stopping)
        self.makes_parallel_calls = False  # until it has been seen to
        self.is_known = False  # whether it has played, and so has had the chance
        self._warned_of: set[object] = set()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Keep a server for the length of the block."""
        keep_calls_at_home()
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
            self.is_known = True
            driver.cancel_calls()
            for session in sessions:
                session.end()  # An agent that still runs is refused at its next call.

    def open_calls(self, num_episodes: int) -> OpenCalls:
        num_running = min(num_episodes, self.options.concurrency)
        return OpenCalls(self.max_prompt_tokens, _SLOTS_PER_AGENT * num_running)

    def warn_once(self, topic: object, message: str) -> None:
        """Log a warning, unless the run has had one on that topic."""
        if topic not in self._warned_of and len(self._warned_of) < _MAX_WARNINGS:
            self._warned_of.add(topic)
            logger.warning("%s", message)


class _Session:
    """One episode: its address, its time limit, and the calls that it makes.

    The agent's thread calls `_run`, and the server's calls `_submit` and `_note_refusal`. All else
    is the sampler's.
    """

    def __init__(self, agent: Agent, driver: Driver, start: Start) -> None:
        self.episode = Episode([], [], [])
        self._agent = agent
        self._driver = driver
        self._start = start
        self._calls: list[Call] = []
        self._repeats: Counter[int] = Counter()  # so that each repeat has a stream of its own
        self._waiting: list[tuple[Call, Future[Answer]]] = []  # for this wave's answers
        self._wave = 0
        self._last_arrival = 0.0
        self._num_refusals = 0
        self._limits: list[ApiError] = []  # the refusals of what was too long, or one too many
        self._is_at_limit = False  # whether the last request got one
        self._revoke: Callable[[], None] = lambda: None
        self._lock = threading.Lock()  # for the three below
        self._has_ended = False
        self._unanswered: set[Future[Answer]] = set()
        self._timer: Timer | None = None

    def begin(self) -> None:
        """Start the agent."""
        run = self._driver.call(self._run, then=self._wind_up)
        run.add_done_callback(lambda _: self.end())

    def _run(self) -> Any:
        """Call the agent with an address of its own."""
        server = self._agent.server
        assert server is not None
        self._timer = clock.current_timer()
        access = server.grant(self._submit, self._note_refusal)
        self._revoke = partial(server.revoke, access)
        row = deepcopy(self._start.prompt.columns)
        values = (row, self._start.group_seed % 2**32, access.base_url, access.api_key, MODEL)
        return self._agent.function(dict(zip(ARGUMENTS, values, strict=True)))

    def _submit(self, request: ChatRequest, delivery: Delivery) -> Future[Answer]:
        """Take a request. The agent's time does not run while it waits for an answer."""
        future: Future[Answer] = Future()
        future.set_running_or_notify_cancel()  # Now only we can end it.
        with self._lock:
            if self._has_ended:
                raise invalid_key()
            assert self._timer is not None
            self._timer.is_paused = True
            self._unanswered.add(future)
        self._driver.later(self._admit, request, delivery, future)
        return future

    def _note_refusal(self, error: ApiError) -> None:
        """An agent may catch a refusal and go on, and would then be trained on less in silence."""
        self._num_refusals += 1
        message = f"A call of {self._agent.name} got {error.status}, {error.code}: {error}"
        self._agent.warn_once((error.code, error.param), f"{message} reward/refusals counts these.")

    def _admit(self, request: ChatRequest, delivery: Delivery, future: Future[Answer]) -> None:
        if self._has_ended:
            return
        for name in request.overridden:
            self._agent.warn_once(
                name,
                f"The agent's calls set {name}, which has no effect: the policy is sampled as the "
                "run's rollout and eval sections say.",
            )
        try:
            call = self._call_for(request, delivery)
        except ApiError as error:
            if error.code in ("insufficient_quota", "context_length_exceeded"):
                self._limits.append(error)
                self._is_at_limit = True
            self._settle(future, error)
            return
        self._is_at_limit = False  # The agent has shortened its history, and goes on.
        if call.message is not None:
            self._settle(future, _answer_of(call, call.message))
            return
        if any(other is not call and not other.delivery.is_lost for other, _ in self._waiting):
            self._agent.makes_parallel_calls = True
        self._waiting.append((call, future))
        self._last_arrival = time.monotonic()
        self._answer_wave()

    def _call_for(self, request: ChatRequest, delivery: Delivery) -> Call:
        """Return the call that a request repeats because its answer was lost, or else a new one."""
        digest = derive_seed(repr(request))
        same = [call for call in self._calls if call.digest == digest]
        lost = [call for call in same if call.delivery.is_lost]
        if delivery.is_retry and not lost:  # Its time ran out just as the answer came.
            lost = [call for call in same if call.message is not None][-1:]
        if lost:
            if lost[0].message is not None and lost[0] not in self._received_calls():
                lost[0].wave = self._wave  # The agent gets it after all that were sent since.
                self._wave += 1
            lost[0].delivery = delivery
            return lost[0]

        max_calls = self._agent.options.max_turns or _DEFAULT_CALLS
        if len(self._calls) >= max_calls:
            message = f"An episode may make {max_calls} calls (env.max_turns)."
            raise ApiError(429, "insufficient_quota", message)

        parent = find_parent(request, self._received_calls())
        history = parent.tokens if parent else []
        num_known = len(parent.messages) if parent else 0
        max_tokens = self._agent.max_prompt_tokens
        try:
            prompt = history + self._agent.codec.encode(request, history, num_known, max_tokens)
        except TooLong as error:
            raise self._too_long(f"over {len(history) + error.least_tokens}") from None
        if not prompt:
            raise invalid("messages", "The messages hold no text.")
        if len(prompt) > max_tokens:
            raise self._too_long(str(len(prompt)))

        matcher = self._agent.codec.matcher(request, prompt)
        limits = (
            self._driver.max_new_tokens,
            self._agent.options.max_turn_tokens,
            request.max_tokens,
        )
        limit = min(limit for limit in limits if limit is not None)
        # A call's stream is named by what it asks, so the order in which calls come has no effect.
        form = [request.schema, request.forced_tools] if matcher else []
        stream = derive_seed(repr((request.seed, limit, request.stop, *form)), *prompt)
        seed = derive_seed(self._start.seed, stream, self._repeats[stream])
        self._repeats[stream] += 1
        turn = Turn(prompt, seed, limit, stop_strings=request.stop, constraint=matcher)
        self._calls.append(Call(request, turn, parent, self._wave, digest, delivery))
        self._driver.ask(turn, then=lambda _: self._answer_wave())
        return self._calls[-1]

    def _received_calls(self) -> list[Call]:
        """Return the calls whose replies the agent has had. One that it went on from is such."""
        parents = {call.parent for call in self._calls}
        sent = [call for call in self._calls if call.message is not None]
        return [call for call in sent if not call.delivery.is_lost or call in parents]

    def _too_long(self, num_tokens: str) -> ApiError:
        message = (
            f"This model's maximum context length is {self._agent.max_prompt_tokens} tokens "
            f"for a prompt (data.max_prompt_tokens), and the messages have {num_tokens}."
        )
        return ApiError(400, "context_length_exceeded", message, "messages")

    def _answer_wave(self) -> None:
        """Answer the calls that were made together, once all have ended.

        What the agent does next, and the order of its calls, then owe nothing to the clock.
        """
        ended = [(call, future) for call, future in self._waiting if call.response.ending]
        still_open = [(call, future) for call, future in self._waiting if not call.response.ending]
        if not ended or any(not call.delivery.is_lost for call, _ in still_open):
            return
        delay = self._last_arrival + _TOGETHER_SECONDS - time.monotonic()
        if delay > 0 and (self._agent.makes_parallel_calls or not self._agent.is_known):
            threading.Timer(delay, self._driver.later, [self._answer_wave]).start()
            return
        self._waiting = still_open
        self._wave += 1
        for call, future in ended:
            if isinstance(matcher := call.response.constraint, Matcher) and matcher.error:
                cause = f"The schema is too complex to enforce: {matcher.error}"
                self._settle(future, invalid(call.request.restricting_parameter, cause))
                continue
            call.reply = decode_response(call.response, self._agent.reader)
            message = self._agent.codec.to_message(call.request, call.response, call.reply)
            # A reply that comes after the agent has returned had no part in the reward.
            if self._settle(future, _answer_of(call, message), renews_time=True):
                call.message = message

    def _settle(
        self, future: Future[Answer], result: Answer | ApiError, renews_time: bool = False
    ) -> bool:
        """Answer or refuse a request, and return whether the agent was still there for it."""
        with self._lock:
            if future not in self._unanswered:
                return False
            assert self._timer is not None
            self._unanswered.remove(future)
            if renews_time:
                self._timer.remaining = self._agent.options.timeout_seconds
            if isinstance(result, Answer):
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

    def _wind_up(self, run: Future[Any]) -> None:
        """The agent may have hung up on a call just before it returned."""
        assert self._agent.server is not None
        noted: Future[None] = Future()
        self._driver.after(noted, lambda _: self._finish(run))
        self._agent.server.after_hang_ups(partial(noted.set_result, None))

    def _finish(self, run: Future[Any]) -> None:
        """Make the episode of an agent that has returned or failed."""
        agent, episode, calls = self._agent, self.episode, self._received_calls()
        error = run.exception()
        if error is not None and not isinstance(error, CallFailed):
            raise error
        if calls:
            lay_out(episode, calls, self._driver.max_new_tokens)
        episode.score.extras["refusals"] = float(self._num_refusals)
        episode.score.extras["lost_replies"] = float(len(self._calls) - len(calls))
        # Few agents catch the refusal at a limit, and an episode that meets one is only cut off.
        is_cut_off = _stems_from(error, self._limits)
        if not calls or (error is not None and not is_cut_off):
            what = "returned without a reply from its base_url" if error is None else str(error)
            self._driver.fail(episode, f"{agent.name} {what.removesuffix('.')}.", error)
            episode.ending = "length"
            if not calls:  # Every row of a batch needs an action, so one token is sampled.
                filler = Turn(self._start.prompt.tokens, self._start.seed, limit=1)
                self._driver.ask(filler, then=self._fill)
            return

        if is_cut_off or self._is_at_limit:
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


def _answer_of(call: Call, message: Message) -> Answer:
    turn = call.response
    is_cut_off = turn.ending == "length"
    return Answer(f"{turn.seed:x}", message, is_cut_off, len(turn.prompt), len(turn.tokens))


def _stems_from(error: BaseException | None, refusals: list[ApiError]) -> bool:
    """Whether an exception is a client's form of a refusal, or was raised `from` one."""
    if error is None:
        return False
    if isinstance(error, BaseExceptionGroup):
        return all(_stems_from(each, refusals) for each in error.exceptions)
    response = getattr(error, "response", None)  # requests and httpx keep the body there
    with suppress(Exception):  # Reading a body that was streamed may fail.
        text = f"{error} {getattr(response, 'text', '')}"
        if any(str(refusal) in text for refusal in refusals):
            return True
    return _stems_from(error.__cause__, refusals)
