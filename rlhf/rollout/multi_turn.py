"""Episodes of several turns. Each goes on as soon as its own environment has answered."""

import logging
import queue
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig, EnvConfig
from rlhf.data.chat import tokenize_rendered
from rlhf.data.episode import Episode
from rlhf.data.messages import Content
from rlhf.data.observations import encode_observation
from rlhf.data.prompts import Prompt, check_has_no_image, reworded
from rlhf.data.thoughts import ReplyReader
from rlhf.envs.protocol import Environment, EnvRunner, Feedback, Markup, ToolOpening
from rlhf.errors import UserError
from rlhf.inference.sampling import Response
from rlhf.rollout.sampling import decode_response
from rlhf.usercode.failures import CallFailed, CallTimedOut
from rlhf.usercode.runner import Runner
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_DEFAULT_TURNS = 8


def opened(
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


@dataclass
class MultiTurnSettings:
    """What all of a run's conversations share."""

    env_runner: EnvRunner
    options: EnvConfig
    data: DataConfig
    max_new_tokens: int  # of an episode's replies and observations together
    tokenizer: PreTrainedTokenizerBase
    reader: ReplyReader
    eos_ids: frozenset[int]
    prompt_limit: int | None
    is_stopping: Callable[[], bool]
    row_of: Callable[[Prompt], dict[str, Any]]  # what an environment's `reset` is told
    fingerprints: Sequence[str] = ()
    longest_prompt = None

    def __post_init__(self) -> None:
        seconds = self.env_runner.seconds
        self.runner = Runner("env", seconds, self.options.concurrency, self.is_stopping)
        # An environment is closed even when the run is stopping.
        self.closing_runner = Runner("env", seconds, self.options.concurrency)

    @property
    def has_instances(self) -> bool:
        return self.options.factory is not None

    def episodes(self, max_new_tokens: int | None) -> "Conversations":
        return Conversations(self, max_new_tokens)

    def open_calls(self, num_episodes: int) -> None:
        return None


@dataclass(eq=False)
class _Conversation:
    prompt: Prompt
    seed: int
    environment: Environment | None = None  # until it is closed
    episode: Episode = field(default_factory=lambda: Episode([], [], []))
    turns: int = 0
    is_cut_off: bool = False  # whether its last reply met the episode's limit
    call: Future[Any] | None = None  # the last call of the environment

    @property
    def tokens_after_prompt(self) -> int:
        return len(self.episode.tokens) - self.prompt.size

    def append(self, tokens: list[int], are_actions: bool) -> None:
        self.episode.tokens += tokens
        self.episode.actions += [are_actions] * len(tokens)


class Turn(Response):
    """A response that reports its own end, so that nobody has to search thousands for it."""

    on_end: Callable[[], None]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "ending" and value is not None:
            self.on_end()


def stop_unless_skipping(options: EnvConfig, cause: str, failure: BaseException | None) -> None:
    """Apply `env.on_failure` to an episode's failure."""
    if options.on_failure == "stop":
        raise UserError(
            f"{cause}\nMend it and repeat the command, or go on past failures with "
            "env.on_failure=skip."
        ) from failure


def warn_of_failures(episodes: list[Episode]) -> None:
    """Say how many of a rollout's episodes were skipped, and why the first one was."""
    failed = [episode for episode in episodes if episode.score.failures]
    if failed:
        cause = failed[0].score.failure_cause
        logger.warning("%s. env.on_failure=skip applies to %d episodes.", cause, len(failed))


class Conversations:
    """The episodes of one rollout, as a sampler's `FollowUps`. It must be closed afterwards.

    Tokens are only ever appended, so what was sampled is what is trained on.
    """

    def __init__(self, settings: MultiTurnSettings, max_new_tokens: int | None = None) -> None:
        self._max_new_tokens = max_new_tokens or settings.max_new_tokens
        self._settings = settings
        self._options = settings.options
        self._environments = settings.env_runner
        self._conversations: list[_Conversation] = []
        self._ended_turns: deque[tuple[_Conversation, Response]] = deque()
        self._answered: queue.SimpleQueue[_Conversation] = queue.SimpleQueue()
        self._unanswered = 0
        self._closings: list[Future[None]] = []

    def begin(self, starts: list[tuple[Prompt, int, int]]) -> list[Response]:
        """Reset all environments, and return the first turns.

        Each start is an episode's prompt, the seed of its environment, and the seed of its tokens.
        """
        self._settings.runner.check_abandoned_calls()
        self._environments.begin_rollout()
        for prompt, environment_seed, seed in starts:
            conversation = _Conversation(prompt, seed)
            self._conversations.append(conversation)
            reset = partial(
                self._reset, conversation, self._settings.row_of(prompt), environment_seed
            )
            conversation.call = self._settings.runner.submit(reset)
        for conversation in self._conversations:
            opening = self._wait_for_answer(conversation)
            if self._settings.is_stopping():
                return []
            if isinstance(opening, ToolOpening):
                conversation.episode.transcript.environment = opening.instance
            if opening is not None:
                conversation.prompt = self._reworded(conversation.prompt, opening)
            conversation.append(conversation.prompt.tokens, are_actions=False)
        return [self._next_turn(conversation) for conversation in self._conversations]

    def poll(self, patience: bool) -> list[Response]:
        """Pass the ended turns to their environments, and return the turns that can now begin."""
        ready: list[Response] = []
        while not self._settings.is_stopping():
            while self._ended_turns:
                self._end_turn(*self._ended_turns.popleft())
            should_wait = patience and not ready and self._unanswered > 0
            try:
                conversation = self._answered.get(should_wait, _POLL_SECONDS)
            except queue.Empty:
                if should_wait:
                    continue
                return ready
            self._unanswered -= 1
            feedback = self._wait_for_answer(conversation)
            if feedback is not None and self._take_feedback(conversation, feedback):
                ready.append(self._next_turn(conversation))
            else:
                self._close_environment(conversation)
        return []

    def results(self) -> list[tuple[Prompt, Episode]]:
        return [(each.prompt, each.episode) for each in self._conversations]

    def close(self) -> None:
        """Close every environment that is still open, and warn of the failures that were passed."""
        calls = [each.call for each in self._conversations if each.call is not None]
        running = [call for call in calls if not call.cancel()]
        wait(running)
        for conversation in self._conversations:
            self._close_environment(conversation)
        # Its episode is whole, so a failure to close costs no more than a warning.
        errors = [error for closing in self._closings if (error := closing.exception())]
        if errors:
            cause = self._describe(errors[0], "close")
            logger.warning("%s %d environments may still be open.", cause, len(errors))
        warn_of_failures([each.episode for each in self._conversations])

    def _reset(
        self, conversation: _Conversation, row: dict[str, Any], seed: int
    ) -> str | ToolOpening | None:
        conversation.environment = environment = self._environments.create()
        return self._environments.begin(environment, row, seed)

    def _wait_for_answer(self, conversation: _Conversation) -> Any:
        """Return the result of the last call, or None if it failed and the run is to go on."""
        assert conversation.call is not None
        try:
            return conversation.call.result()
        except CallFailed as failure:
            if self._settings.is_stopping():
                return None
            when = f"turn {conversation.turns}" if conversation.turns else "reset"
            cause = self._describe(failure, when)
            stop_unless_skipping(self._options, cause, failure)
            episode = conversation.episode
            episode.score.failures += 1
            episode.score.failure_cause = cause.removesuffix(".")
            episode.score.turn_rewards.clear()
            return None

    def _describe(self, error: BaseException, when: str) -> str:
        if isinstance(error, CallTimedOut):
            return f"{self._environments.name}, in {when}, {error}."
        return str(error)

    def _reworded(self, prompt: Prompt, opening: str | ToolOpening) -> Prompt:
        prompt = opened(prompt, opening, self._settings.tokenizer, self._settings.data)
        limit = self._settings.prompt_limit
        if prompt.size == 0 or (limit is not None and prompt.size > limit):
            raise UserError(
                f"{self._environments.name} opened with {prompt.size} tokens, and a prompt may "
                f"have from 1 to {limit}. Shorten it, or raise data.max_prompt_tokens."
            )
        return prompt

    def _room(self, conversation: _Conversation) -> int:
        return self._max_new_tokens - conversation.tokens_after_prompt

    def _next_turn(self, conversation: _Conversation) -> Response:
        limit = self._room(conversation)
        if self._options.max_turn_tokens is not None:
            limit = min(limit, self._options.max_turn_tokens)
        if conversation.episode.score.failures:
            limit = 1  # its reset failed, but every row of a batch needs an action
        seed = derive_seed(conversation.seed, conversation.turns)
        turn = Turn(list(conversation.episode.tokens), seed, limit)
        turn.on_end = partial(self._ended_turns.append, (conversation, turn))
        return turn

    def _end_turn(self, conversation: _Conversation, turn: Response) -> None:
        conversation.turns += 1
        conversation.append(turn.tokens, are_actions=True)
        episode = conversation.episode
        episode.logprobs += turn.logprobs
        episode.kept_sets += turn.kept_sets
        reply = decode_response(turn, self._settings.reader)
        episode.transcript.response = reply.text
        episode.transcript.thought = reply.thought
        episode.transcript.answer = reply.answer
        episode.transcript.has_answered = turn.ending != "length" and not self._options.has_tools
        episode.transcript.conversation.append(episode.transcript.last_message)
        episode.score.extras["turns"] = float(conversation.turns)
        episode.ending = "length"  # unless the environment says that it is done
        conversation.is_cut_off = self._is_cut_off(turn)
        if episode.score.failures or (
            conversation.is_cut_off and not self._environments.hears_cut_off
        ):
            self._close_environment(conversation)
            return
        assert conversation.environment is not None
        step = partial(
            self._environments.step,
            conversation.environment,
            episode.response,
            reply.marked_answer,
            conversation.turns,
        )
        self._unanswered += 1
        conversation.call = self._settings.runner.submit(step)
        conversation.call.add_done_callback(lambda _: self._answered.put(conversation))

    def _is_cut_off(self, turn: Response) -> bool:
        """An episode goes on after a reply that was cut at its own turn's limit."""
        if turn.ending != "length":
            return False
        if self._options.has_tools:  # a reply without a whole call would pass for the final answer
            return True
        return len(turn.tokens) != self._options.max_turn_tokens

    def _take_feedback(self, conversation: _Conversation, feedback: Feedback) -> bool:
        """Add the feedback to the episode, and return whether the episode goes on."""
        episode = conversation.episode
        episode.score.extras |= feedback.metrics
        episode.score.extras["turns"] = float(conversation.turns)
        if feedback.reward != 0:
            episode.score.turn_rewards.append(
                (conversation.tokens_after_prompt - 1, feedback.reward)
            )
        if conversation.is_cut_off:
            return False
        if feedback.done:
            episode.ending = "stop"
            return False
        if conversation.turns >= (self._options.max_turns or _DEFAULT_TURNS):
            return False
        assert isinstance(feedback.observation, list)
        tokens = self._encode(conversation, feedback.observation)
        if len(tokens) >= self._room(conversation):
            return False
        conversation.append(tokens, are_actions=False)
        episode.transcript.conversation += feedback.observation
        return True

    def _encode(self, conversation: _Conversation, messages: list[dict[str, Any]]) -> list[int]:
        settings = self._settings
        if isinstance(text := messages[0]["content"], Markup):
            messages[0]["content"] = str(text)  # The transcript travels as plain data.
            return tokenize_rendered(settings.tokenizer, [text])[0]
        is_chat = conversation.prompt.messages is not None
        return encode_observation(
            settings.tokenizer,
            messages,
            conversation.prompt.chat_options if is_chat else None,
            conversation.episode.tokens[-1],
            settings.eos_ids,
        )

    def _close_environment(self, conversation: _Conversation) -> None:
        environment = conversation.environment
        conversation.environment = None
        if environment is not None and hasattr(environment, "close"):
            close = partial(self._environments.close, environment)
            self._closings.append(self._settings.closing_runner.submit(close))
