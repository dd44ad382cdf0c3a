"""Episodes of several turns. Each goes on as soon as its own environment has answered."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import Config
from rlhf.data.chat import encode_observation
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt, reworded
from rlhf.envs.protocol import EnvRunner, Feedback
from rlhf.errors import UserError
from rlhf.inference.sampling import Response, decode_response
from rlhf.utils.seeding import derive_seed
from rlhf.utils.threads import in_background

_POLL_SECONDS = 0.05
_DEFAULT_TURNS = 8


@dataclass
class MultiTurnSettings:
    """What all of a run's conversations share."""

    host: EnvRunner
    config: Config
    tokenizer: PreTrainedTokenizerBase
    eos_ids: frozenset[int]
    prompt_limit: int | None


@dataclass
class _Conversation:
    prompt: Prompt
    seed: int
    environment: Any = None
    episode: Episode = field(default_factory=lambda: Episode([], [], []))
    turns: int = 0
    response: Response | None = None  # while the policy is writing
    answer: Future[Any] | None = None  # while the environment is
    deadline: float = 0.0


class Conversations:
    """A sampler's `FollowUps`. Tokens are only ever appended, so what was sampled is what is trained on."""

    def __init__(self, rules: MultiTurnSettings, is_stopping: Callable[[], bool]) -> None:
        self._rules, self._is_stopping = rules, is_stopping
        self._all: list[_Conversation] = []

    def begin(self, starts: list[tuple[Prompt, int, int]]) -> list[Response]:
        """The first turns, from each episode's prompt, its environment's seed and its own seed."""
        rules = self._rules
        self._all = [_Conversation(prompt, seed) for prompt, _, seed in starts]
        for talk, (prompt, shared_seed, _) in zip(self._all, starts, strict=True):
            self._ask(talk, rules.host.reset, prompt.columns, shared_seed)
        for talk in self._all:
            while talk.answer is not None and not self._has_answer(talk):
                if self._is_stopping():
                    return []
                wait([talk.answer], _POLL_SECONDS)
            talk.environment, opening = self._take_answer(talk)
            if opening is not None:
                talk.prompt = reworded(talk.prompt, opening, rules.tokenizer, rules.config.data)
                if not 0 < talk.prompt.size <= (rules.prompt_limit or talk.prompt.size):
                    raise UserError(
                        f"{rules.host.name} opened with {talk.prompt.size} tokens, and a prompt may have from 1 to "
                        f"{rules.prompt_limit}. Shorten it, or raise data.max_prompt_tokens."
                    )
            self._append(talk, talk.prompt.tokens)
        return [self._next_turn(talk) for talk in self._all]

    def poll(self, patience: bool) -> list[Response]:
        while not self._is_stopping():
            ready = []
            for talk in self._all:
                if talk.response is not None and talk.response.ending is not None:
                    self._hand_over(talk, talk.response)
                elif self._has_answer(talk) and self._goes_on(talk, self._take_answer(talk)):
                    ready.append(self._next_turn(talk))
            awaited = [talk.answer for talk in self._all if talk.answer is not None]
            if ready or not (patience and awaited):
                return ready
            wait(awaited, _POLL_SECONDS, FIRST_COMPLETED)
        return []

    def results(self) -> list[tuple[Prompt, Episode]]:
        return [(talk.prompt, talk.episode) for talk in self._all]

    def _ask(self, talk: _Conversation, method: Callable[..., Any], *arguments: Any) -> None:
        talk.answer = in_background(lambda: method(*arguments))
        talk.deadline = time.monotonic() + self._rules.host.seconds

    def _has_answer(self, talk: _Conversation) -> bool:
        if talk.answer is not None and not talk.answer.done() and time.monotonic() > talk.deadline:
            raise UserError(
                f"{self._rules.host.name} gave no answer in turn {talk.turns} within env.timeout_seconds="
                f"{self._rules.config.env.timeout_seconds:g}. Mend it, or allow more time."
            )
        return talk.answer is not None and talk.answer.done()

    def _take_answer(self, talk: _Conversation) -> Any:
        answer, talk.answer = talk.answer, None
        assert answer is not None
        return answer.result()

    def _append(self, talk: _Conversation, tokens: list[int], chosen: bool = False) -> None:
        talk.episode.tokens += tokens
        talk.episode.actions += [chosen] * len(tokens)

    def _room(self, talk: _Conversation) -> int:
        return self._rules.config.rollout.max_new_tokens - (
            len(talk.episode.tokens) - talk.prompt.size
        )

    def _next_turn(self, talk: _Conversation) -> Response:
        limit = min(self._room(talk), self._rules.config.env.max_turn_tokens or self._room(talk))
        talk.response = Response(
            list(talk.episode.tokens), derive_seed(talk.seed, talk.turns), limit
        )
        return talk.response

    def _hand_over(self, talk: _Conversation, response: Response) -> None:
        episode, talk.response, talk.turns = talk.episode, None, talk.turns + 1
        self._append(talk, response.tokens, chosen=True)
        episode.logprobs += response.logprobs
        episode.response = decode_response(response, self._rules.tokenizer)
        episode.transcript.append({"role": "assistant", "content": episode.response})
        episode.extras["turns"] = float(talk.turns)
        episode.ending = "length"
        # A reply that meets its own turn's limit is passed on as it is. One that meets the episode's is not.
        # Nor is it with tools, where a reply without a whole call would pass for the final answer.
        is_passed_on = (
            len(response.tokens) == self._rules.config.env.max_turn_tokens
            and not self._rules.config.env.tools
        )
        if response.ending != "length" or is_passed_on:
            marked = decode_response(response, self._rules.tokenizer, with_markup=True)
            self._ask(
                talk, self._rules.host.step, talk.environment, episode.response, marked, talk.turns
            )

    def _goes_on(self, talk: _Conversation, feedback: Feedback) -> bool:
        rules, episode = self._rules, talk.episode
        episode.extras |= feedback.metrics
        if feedback.reward:
            episode.turn_rewards.append(
                (len(episode.tokens) - 1 - talk.prompt.size, feedback.reward)
            )
        if feedback.done:
            episode.ending = "stop"
            return False
        assert isinstance(feedback.observation, list)
        chat = None if talk.prompt.messages is None else rules.config.data.chat_template_kwargs
        tokens = encode_observation(
            rules.tokenizer, feedback.observation, chat, episode.tokens[-1], rules.eos_ids
        )
        if talk.turns >= (rules.config.env.max_turns or _DEFAULT_TURNS) or len(
            tokens
        ) >= self._room(talk):
            return False
        self._append(talk, tokens)
        episode.transcript += feedback.observation
        return True
