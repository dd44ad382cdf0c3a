"""From a sampler's responses to episodes: of a single turn, or of many that a `Driver` plays."""

import logging
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

from rlhf.config.schema import EnvConfig
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.data.thoughts import Reply, ReplyReader
from rlhf.errors import RunError, UserError
from rlhf.inference.sampling import FollowUps, OpenCalls, Response
from rlhf.usercode.runner import Runner

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
# An idle sampler waits this long for one more turn, so that it starts on a fuller batch.
_GATHER_SECONDS = 0.01


def decode_response(response: Response, reader: ReplyReader) -> Reply:
    """Return the text of a response that has ended."""
    if not sum(response.logprobs) <= 0:  # a NaN fails this comparison too
        raise RunError(
            "The policy's logits are not finite. "
            "Resume from an earlier checkpoint with a lower optim.lr."
        )
    # An EOS that only the model's config declares is no special token to the tokenizer.
    tokens = response.tokens[:-1] if response.ending == "eos" else response.tokens
    return reader.read(response.prompt, tokens)


def add_turn(episode: Episode, response: Response, reply: Reply, num_known: int = 0) -> None:
    """Add a response that has ended, and its prompt but for the first `num_known` tokens."""
    assert response.ending is not None
    context = response.prompt[num_known:]
    episode.tokens += context + response.tokens
    episode.actions += [False] * len(context) + [True] * len(response.tokens)
    episode.masks |= {episode.length + step: mask for step, mask in response.masks.items()}
    episode.logprobs += response.logprobs
    episode.kept_sets += response.kept_sets
    episode.ending = response.ending
    transcript = episode.transcript
    transcript.response, transcript.thought, transcript.answer, _ = reply


def single_turn_episode(response: Response, reader: ReplyReader) -> Episode:
    """Return the episode that consists of one response, which has ended."""
    episode = Episode([], [], [])
    add_turn(episode, response, decode_response(response, reader))
    return episode


class Start(NamedTuple):
    """One episode to play."""

    prompt: Prompt
    group_seed: int  # what its environment or agent is given
    seed: int  # the random stream of each turn is derived from it


@dataclass(kw_only=True)
class Interaction(ABC):
    """What plays a run's episodes of several turns: an environment or an agent.

    Attributes:
        fingerprints: What decides a score beside the reward and `options`, for the V* cache.
        longest_prompt: The most tokens in a prompt, if the data's prompts do not tell that.
        runner: Calls the user's code.
    """

    # Whether the clock decides which turns share a batch, so that the sampler's rounding varies.
    is_batched_by_clock: ClassVar[bool] = False

    options: EnvConfig
    reader: ReplyReader
    is_stopping: Callable[[], bool]
    fingerprints: Sequence[str]
    longest_prompt: int | None = None
    runner: Runner = field(init=False)

    @property
    def has_instances(self) -> bool:
        """Whether rewards read objects that live on the rank which played the episode."""
        return self.options.factory is not None

    def open_calls(self, num_episodes: int) -> OpenCalls | None:
        """Return what the sampler must be ready for, beyond one turn of each episode."""
        return None

    @abstractmethod
    def playing(
        self, driver: "Driver", starts: list[Start]
    ) -> AbstractContextManager[list[tuple[Prompt, Episode]]]:
        """Start the episodes. Leaving ends whatever still runs.

        The list that it gives holds each episode with its prompt, at the latest once it is left.
        """


class Turn(Response):
    """A response that reports its own end, so that nobody has to search thousands for it."""

    on_end: Callable[[], None]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "ending" and value is not None:
            self.on_end()


class Driver:
    """Plays one rollout's episodes side by side, each as fast as its own user code answers.

    An episode goes on by `call`ing that code or by `ask`ing the policy. Other threads only put work
    in a queue. It is done in `poll`, so only the sampler's thread uses tokenizer and episodes.
    """

    def __init__(self, interaction: Interaction, max_new_tokens: int) -> None:
        self.max_new_tokens = max_new_tokens
        self._interaction = interaction
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        # Until their end has been dealt with; each with whether it may be cancelled.
        self._calls: dict[Future[Any], bool] = {}
        self._ready: list[Response] = []

    def play(
        self, starts: list[Start], sample: Callable[[list[Response], FollowUps | None], None]
    ) -> list[tuple[Prompt, Episode]]:
        """Return each episode with its prompt, which an environment may have replaced."""
        first_turns: list[Response] = []
        with ExitStack() as cleanup:
            try:
                self._interaction.runner.check_abandoned_calls()
                results = cleanup.enter_context(self._interaction.playing(self, starts))
                first_turns = self.poll(True)
            finally:
                # Sampling begins with a collective, so a rank whose environment failed joins too.
                sample(first_turns, self if first_turns else None)
        if causes := [each.score.failure_cause for _, each in results if each.score.failures]:
            logger.warning(
                "%s. env.on_failure=skip applies to %d episodes.", causes[0], len(causes)
            )
        return results

    def poll(self, wait: bool, /) -> list[Response]:
        """Do the work that has come in, and return the turns that can now be sampled."""
        while True:
            should_wait = wait and bool(self._calls)
            try:
                work = self._work.get(
                    should_wait, _GATHER_SECONDS if self._ready else _POLL_SECONDS
                )
            except queue.Empty:
                work = None
            if self._interaction.is_stopping():  # That ends calls early, which is no failure.
                return []
            if work is not None:
                work()
            elif self._ready or not should_wait:
                ready, self._ready = self._ready, []
                return ready

    def later(self, work: Callable[..., None], *arguments: Any) -> None:
        """Have the sampler's thread do something. Any thread may call this."""
        self._work.put(partial(work, *arguments))

    def ask(self, turn: Turn, then: Callable[[Turn], None]) -> None:
        """Have a turn sampled, and then go on with it."""
        turn.on_end = partial(self.later, then, turn)
        self._ready.append(turn)

    def call(
        self, job: Callable[[], Any], then: Callable[[Future[Any]], None] | None = None
    ) -> Future[Any]:
        """Run the user's code in another thread, and then go on with what came of it."""
        call = self._interaction.runner.submit(job)
        self.after(call, then, may_cancel=True)
        return call

    def after(
        self,
        call: Future[Any],
        then: Callable[[Future[Any]], None] | None,
        may_cancel: bool = False,
    ) -> None:
        """Keep the rollout going until a call has ended, and then go on with it."""

        def go_on(call: Future[Any]) -> None:
            del self._calls[call]
            if then is not None:
                then(call)

        self._calls[call] = may_cancel
        call.add_done_callback(partial(self.later, go_on))

    def cancel_calls(self) -> list[Future[Any]]:
        """Cancel the calls that have not begun, and return the others."""
        return [
            call for call, may_cancel in self._calls.items() if may_cancel and not call.cancel()
        ]

    def fail(self, episode: Episode, cause: str, error: BaseException | None) -> None:
        """Apply `env.on_failure`: stop the run, or leave the episode without a reward."""
        if self._interaction.options.on_failure == "stop":
            raise UserError(
                f"{cause}\nMend it and repeat the command, or go on past failures with "
                "env.on_failure=skip."
            ) from error
        episode.score.failures += 1
        episode.score.failure_cause = cause.removesuffix(".")
        episode.score.turn_rewards.clear()
