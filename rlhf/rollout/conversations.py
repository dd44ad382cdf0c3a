"""Episodes with an environment.

Tokens are only ever appended, so what was sampled is what is trained on.
"""

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.config.schema.data import NO_ROWS
from rlhf.data.chat import tokenize_rendered
from rlhf.data.episode import Episode
from rlhf.data.messages import Content
from rlhf.data.observations import encode_observation
from rlhf.data.prompts import Prompt, check_has_no_image, reworded
from rlhf.envs.protocol import Environment, EnvRunner, Feedback, Markup, ToolOpening
from rlhf.errors import UserError
from rlhf.inference.sampling import OpenCalls
from rlhf.rollout.episodes import Driver, Interaction, Start, Turn, add_turn, decode_response
from rlhf.usercode.failures import CallFailed, CallTimedOut
from rlhf.usercode.runner import Runner
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_DEFAULT_TURNS = 8


@dataclass(kw_only=True)
class Conversations(Interaction):
    """What all of a run's conversations share."""

    env_runner: EnvRunner
    row_of: Callable[[Prompt], dict[str, Any]]  # what an environment's `reset` is told
    data: DataConfig
    tokenizer: PreTrainedTokenizerBase
    eos_ids: frozenset[int]
    prompt_limit: int | None

    def __post_init__(self) -> None:
        seconds = self.env_runner.seconds
        self.runner = Runner("env", seconds, self.options.concurrency, self.is_stopping)
        # An environment is closed even when the run is stopping.
        self.closing_runner = Runner("env", seconds, self.options.concurrency)
        if self.data.path == NO_ROWS:
            self.longest_prompt = self.data.max_prompt_tokens
            row_of = self.row_of
            self.row_of = lambda prompt: row_of(replace(prompt, columns={}))

    @contextmanager
    def playing(
        self, driver: Driver, starts: list[Start]
    ) -> Iterator[list[tuple[Prompt, Episode]]]:
        def open_next(_: object = None) -> None:
            if waiting:
                conversation = waiting.popleft()
                driver.call(conversation.reset, then=conversation.begin)

        def pass_place_on(closing: Future[None] | None) -> None:
            if closing is None:
                open_next()
            elif waiting:
                driver.after(closing, open_next)

        conversations = [_Conversation(self, driver, start, pass_place_on) for start in starts]
        first = conversations[: self.options.max_open]
        waiting = deque(conversations[len(first) :])
        results: list[tuple[Prompt, Episode]] = []
        try:
            self.env_runner.begin_rollout()
            resets = [driver.call(conversation.reset) for conversation in first]
            # The first turns come all at once, since the sampler sizes its cache by them.
            for conversation, reset in zip(first, resets, strict=True):
                wait([reset])
                if self.is_stopping():
                    break
                conversation.begin(reset)
            yield results
            results += [(each.prompt, each.episode) for each in conversations]
        finally:
            wait(driver.cancel_calls())
            closings = [conversation.close() for conversation in conversations]
            # Its episode is whole, so a failure to close costs no more than a warning.
            errors = [error for each in closings if each and (error := each.exception())]
            if errors:
                cause = self.describe(errors[0], "close")
                logger.warning("%s %d environments may still be open.", cause, len(errors))

    def open_calls(self, num_episodes: int) -> OpenCalls | None:
        max_open = self.options.max_open or num_episodes
        # An episode that opens later may have a longer prompt than the first ones.
        return OpenCalls(sys.maxsize, max_open) if max_open < num_episodes else None

    def first_prompt(self, prompt: Prompt, opening: str | ToolOpening | None) -> Prompt:
        """Return the prompt of an episode's first turn, given what its `reset` returned."""
        name, limit = self.env_runner.name, self.prompt_limit
        if prompt.source == NO_ROWS and (opening is None or isinstance(opening, Markup)):
            raise UserError(
                f"{name} takes its prompts from the data, and the run has none. Set data.path, or "
                "have reset(row, seed) return the prompt."
            )
        if opening is None:
            return prompt
        prompt = _opened(prompt, opening, self.tokenizer, self.data)
        if prompt.size == 0 or (limit is not None and prompt.size > limit):
            raise UserError(
                f"{name} opened with {prompt.size} tokens, and a prompt may have from 1 to "
                f"{limit}. Shorten it, or raise data.max_prompt_tokens."
            )
        return prompt

    def describe(self, error: BaseException, when: str) -> str:
        """Return the cause of a failure as a sentence."""
        if isinstance(error, CallTimedOut):
            return f"{self.env_runner.name}, in {when}, {error}."
        return str(error)


class _Conversation:
    """One episode. Its methods come in the order in which they run.

    At its end it calls `on_end` with the call that closes its environment, if there is one.
    """

    def __init__(
        self,
        shared: Conversations,
        driver: Driver,
        start: Start,
        on_end: Callable[[Future[None] | None], None],
    ) -> None:
        self.prompt = start.prompt
        self.episode = Episode([], [], [])
        self._shared = shared
        self._options = shared.options
        self._driver = driver
        self._start = start
        self._on_end = on_end
        self._row = shared.row_of(start.prompt)
        self._environment: Environment | None = None
        self._closing: Future[None] | None = None
        self._turns = 0
        self._is_cut_off = False  # whether its last reply met the episode's limit

    def reset(self) -> str | ToolOpening | None:
        """Make the environment, and return its opening. This runs in another thread."""
        env_runner = self._shared.env_runner
        self._environment = environment = env_runner.create()
        return env_runner.begin(environment, self._row, self._start.group_seed)

    def begin(self, reset: Future[Any]) -> None:
        """Ask for the first turn."""
        opening = self._result(reset)
        if isinstance(opening, ToolOpening):
            self.episode.transcript.environment = opening.instance
        if not self.episode.score.failures:
            self.prompt = self._shared.first_prompt(self.prompt, opening)
        self._ask(list(self.prompt.tokens))

    def _room(self, tokens: list[int]) -> int:
        """`max_new_tokens` bounds an episode's replies and observations together."""
        return self._driver.max_new_tokens - (len(tokens) - self.prompt.size)

    def _ask(self, tokens: list[int]) -> None:
        limit = self._room(tokens)
        if self._options.max_turn_tokens is not None:
            limit = min(limit, self._options.max_turn_tokens)
        if self.episode.score.failures:
            limit = 1  # its reset failed, but every row of a batch needs an action
        seed = derive_seed(self._start.seed, self._turns)
        self._driver.ask(Turn(tokens, seed, limit), then=self._pass_on)

    def _pass_on(self, turn: Turn) -> None:
        """Add a turn that has ended to the episode, and give it to the environment."""
        episode, env_runner, options = self.episode, self._shared.env_runner, self._options
        reply = decode_response(turn, self._shared.reader)
        add_turn(episode, turn, reply, num_known=len(episode.tokens))
        self._turns += 1
        episode.transcript.has_answered = turn.ending != "length" and not options.has_tools
        episode.transcript.conversation.append(episode.transcript.last_message)
        episode.score.extras["turns"] = float(self._turns)
        episode.ending = "length"  # unless the environment says that it is done
        # An episode goes on after a reply that was cut at its own turn's limit. With tools it does
        # not, since a reply without a whole call would pass for the final answer.
        self._is_cut_off = turn.ending == "length" and (
            options.has_tools or len(turn.tokens) != options.max_turn_tokens
        )
        if episode.score.failures or (self._is_cut_off and not env_runner.hears_cut_off):
            self._on_end(self.close())
            return
        assert self._environment is not None
        arguments = (self._environment, reply.text, reply.marked_answer, self._turns)
        self._driver.call(partial(env_runner.step, *arguments), then=self._go_on)

    def _go_on(self, step: Future[Any]) -> None:
        feedback = self._result(step)
        if feedback is not None and (tokens := self._take_feedback(feedback)):
            self._ask(tokens)
        else:
            self._on_end(self.close())

    def _take_feedback(self, feedback: Feedback) -> list[int] | None:
        """Add the feedback to the episode, and return the next turn's prompt if there is one."""
        episode = self.episode
        episode.score.extras |= feedback.metrics | {"turns": float(self._turns)}
        if feedback.reward:
            last_position = len(episode.tokens) - self.prompt.size - 1
            episode.score.turn_rewards.append((last_position, feedback.reward))
        if self._is_cut_off:
            return None
        if feedback.done:
            episode.ending = "stop"
            return None
        if self._turns >= (self._options.max_turns or _DEFAULT_TURNS):
            return None
        assert isinstance(feedback.observation, list)
        tokens = episode.tokens + self._encode(feedback.observation)
        if self._room(tokens) <= 0:
            return None
        episode.transcript.conversation += feedback.observation
        return tokens

    def _encode(self, messages: list[dict[str, Any]]) -> list[int]:
        tokenizer, eos_ids = self._shared.tokenizer, self._shared.eos_ids
        if isinstance(text := messages[0]["content"], Markup):
            messages[0]["content"] = str(text)  # The transcript travels as plain data.
            return tokenize_rendered(tokenizer, [text])[0]
        options = self.prompt.chat_options if self.prompt.messages is not None else None
        return encode_observation(tokenizer, messages, options, self.episode.tokens[-1], eos_ids)

    def _result(self, call: Future[Any]) -> Any:
        """Return what a call of the environment gave, or None if it failed and is skipped."""
        try:
            return call.result()
        except CallFailed as failure:
            when = f"turn {self._turns}" if self._turns else "reset"
            self._driver.fail(self.episode, self._shared.describe(failure, when), failure)
            return None

    def close(self) -> Future[None] | None:
        """Begin to close the environment, unless that is done, and return that call."""
        environment, self._environment = self._environment, None
        if environment is not None and hasattr(environment, "close"):
            close = partial(self._shared.env_runner.close, environment)
            self._closing = self._shared.closing_runner.submit(close)
        return self._closing


def _opened(
    prompt: Prompt, opening: str | ToolOpening, tokenizer: PreTrainedTokenizerBase, data: DataConfig
) -> Prompt:
    """Return the prompt that an episode begins with, given what its `reset` returned."""
    if isinstance(opening, Markup):
        check_has_no_image(prompt)
        (tokens,) = tokenize_rendered(tokenizer, [opening])
        return replace(prompt, tokens=tokens)
    if isinstance(opening, str):
        return reworded(prompt, opening, tokenizer, data)
    if not opening.text and opening.tools == prompt.chat_options.get("tools"):
        return prompt
    prompt = replace(prompt, chat_options=prompt.chat_options | {"tools": opening.tools})
    return reworded(prompt, _appended(prompt.content, opening.text), tokenizer, data)


def _appended(content: Content, text: str) -> Content:
    if isinstance(content, str):
        return content + text
    *earlier, last = content
    return [*earlier, last | {"content": last["content"] + text}]
