"""Sample episodes from the policy."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf.config.schema import RolloutConfig
from rlhf.config.schema.option import section
from rlhf.core.carry_over import Backlog, Finished
from rlhf.core.policy import Policy
from rlhf.core.prompts import PromptGroup
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.distributed.sharing import even_share
from rlhf.errors import UserError
from rlhf.inference.local import local_sampler
from rlhf.inference.sampler_model import WeightSync
from rlhf.inference.sampling import FollowUps, Limits, Response, Sampler, StopRule, Truncation
from rlhf.kernels.cpu.runtime import release_workers
from rlhf.rollout.episodes import Driver, Interaction, Start, single_turn_episode
from rlhf.tracking.rows import loggable_columns
from rlhf.utils.devices import memory_advice
from rlhf.utils.seeding import derive_seed

OpenSampler = Callable[[StopRule], tuple[Sampler, WeightSync]]
_Pair = tuple[PromptGroup, int]  # a response's group, and its number in that

# The other keys of the `rollout` section belong to the policy, to `batches` or to `collect`.
_OPTIONS = ("top_p", "top_k", "stop", "max_rows", "max_staleness", "carry_over")


class Generator:
    """Samples responses from a policy, at the policy's temperature. Every rank must make one.

    Args:
        policy: The policy. `collect` keeps the generator up to date with its weights.
        max_new_tokens: The most tokens in a response.
        open_sampler: Makes another sampler than the built-in one, such as vLLM's.
        **options: The keys `top_p`, `top_k`, `stop` and `max_rows` of the `rollout`
            section. `max_staleness` lets a `Trainer` sample ahead of its updates. With
            `carry_over=True`, `collect` leaves unfinished responses to its next call.

    Attributes:
        version: The version of the policy that it samples from.
        backlog: With `carry_over`, the groups that wait for a later step.

    Example:
        ```python
        generator = rlhf.Generator(policy, max_new_tokens=64, top_p=0.95, stop=["\\n\\n"])
        ```
    """

    def __init__(
        self,
        policy: Policy,
        max_new_tokens: int = RolloutConfig.max_new_tokens,
        *,
        interaction: Interaction | None = None,
        open_sampler: OpenSampler | None = None,
        **options: Any,
    ) -> None:
        if "temperature" in options:
            raise UserError(
                "Training must score tokens at the temperature at which they were sampled, so "
                "give it to Policy.load."
            )
        self.options = replace(
            section(RolloutConfig, options, only=_OPTIONS, max_new_tokens=max_new_tokens),
            temperature=policy.temperature,
        )
        self.policy = policy
        self.world = policy.world
        self.interaction = interaction  # only a recipe gives one, and checks its reward for it
        self.version: int | None = None
        self.is_ahead = False  # whether a `Prefetcher` chooses the version
        self.backlog = Backlog(self.world) if self.options.carry_over else None
        # Another engine computes the same weights in its own way, so its samples need correcting.
        self.is_off_policy = self.options.max_staleness > 0 or open_sampler is not None

        files = policy.files
        stop = StopRule(max_new_tokens, files.stop_ids, self.options.stop, files.tokenizer.decode)
        if open_sampler is not None:
            self.sampler, self.weight_sync = open_sampler(stop)
        else:
            self.sampler, self.weight_sync = local_sampler(
                policy.actor, policy.precision, stop, self.options, policy.loader.token_budget
            )

    @property
    def training_limits(self) -> Limits:
        """How it samples the episodes that are to be trained on."""
        return Limits(Truncation(self.options.top_p, self.options.top_k, is_replayed=True))

    def publish(self) -> None:
        """Sample from the policy as it is now. Every rank must call this."""
        if self.version != self.policy.version:
            with self.world.phase("publish"):
                activate = self.capture()
                activate()

    def capture(self) -> Callable[[], None]:
        """Take the policy as it is now, and return a function that makes the sampler use that."""
        version = self.policy.version
        activate_weights = self.weight_sync.capture(version)

        def activate() -> None:
            with self.world.phase("publish"):
                activate_weights()
            self.version = version

        return activate

    def generate(
        self, groups: Sequence[PromptGroup], samples: int, temperature: float, limits: Limits
    ) -> tuple[list[Prompt], list[Episode]]:
        """Sample this rank's share of `samples` episodes a group. Every rank must call this.

        Each episode comes with its prompt, which an environment may have replaced.
        """
        self._check_room(groups, limits)
        pairs = self._own_pairs(groups, samples)
        # A response's random stream is named by its draw, so it does not depend on the batching.
        starts = [Start(draw.prompt, draw.seed, derive_seed(draw.seed, i)) for draw, i in pairs]
        with self._sampling():
            results = self._play(starts, temperature, limits)
        return self._labelled(pairs, results)

    def generate_with_backlog(
        self, batch: Sequence[PromptGroup], samples: int
    ) -> tuple[Finished, list[Prompt], list[Episode]]:
        """Like `generate` for training, but of as many groups as `batch` that have finished.

        They may be those of earlier or later batches. The others stay in `backlog`.
        """
        assert self.backlog is not None
        assert self.interaction is None
        assert self.version is not None
        backlog, limits = self.backlog.copy(), self.training_limits

        def sample(responses: list[Response]) -> None:
            self._check_room([group.draw for group in backlog.groups], limits)
            with self._sampling():
                self._sample(self.policy.temperature, limits, responses)

        options = replace(self.options, samples=samples)
        finished = backlog.finish(batch, options, self.version, sample)
        pairs = self._own_pairs(finished.groups, samples)
        with self.world.propagate_errors():
            results = [
                (draw.prompt, single_turn_episode(response, self.policy.files.reader))
                for (draw, _), response in zip(pairs, finished.responses, strict=True)
            ]
        self.backlog = backlog if backlog.groups or options.carry_over else None
        return finished, *self._labelled(pairs, results)

    def _own_pairs(self, groups: Sequence[PromptGroup], samples: int) -> list[_Pair]:
        pairs = list(itertools.product(groups, range(samples)))
        return pairs[even_share(len(pairs), self.world.rank, self.world.size)]

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        with (
            memory_advice("Lower rollout.max_rows or rollout.max_new_tokens."),
            self.world.phase("sample"),
            self.world.propagate_errors(),
        ):
            yield
        release_workers()  # A thread that samples ahead may now wait long for the reward.
        self.world.stop_if_signalled()

    def _labelled(
        self, pairs: list[_Pair], results: list[tuple[Prompt, Episode]]
    ) -> tuple[list[Prompt], list[Episode]]:
        prompt_of_group = {draw.group: draw.prompt for draw, _ in pairs}
        columns = {group: loggable_columns(prompt) for group, prompt in prompt_of_group.items()}
        for (draw, _), (prompt, episode) in zip(pairs, results, strict=True):
            episode.group = draw.group
            episode.transcript.prompt = prompt.text
            episode.transcript.columns = columns[draw.group]
        return [prompt for prompt, _ in results], [episode for _, episode in results]

    def _check_room(self, groups: Sequence[PromptGroup], limits: Limits) -> None:
        source = self.policy.files.source
        longest = max(draw.prompt.size for draw in groups)
        new_tokens = limits.max_new_tokens or self.options.max_new_tokens
        if source.context and longest + new_tokens > source.context:
            raise UserError(
                f"A prompt of {longest} tokens and a response of {new_tokens} do not fit in the "
                f"{source.context}-token context of {source.name}. Lower max_new_tokens, or give "
                "Prompts.load a max_prompt_tokens."
            )

    def _sample(
        self,
        temperature: float,
        limits: Limits,
        responses: list[Response],
        follow_ups: FollowUps | None = None,
    ) -> None:
        def goes_on(num_ended: int) -> bool:
            self.world.progress.advance(min(num_ended, len(responses)), len(responses))
            return not self.world.stop_signal

        self.sampler.sample(responses, temperature, goes_on, follow_ups, limits)

    def _play(
        self, starts: list[Start], temperature: float, limits: Limits
    ) -> list[tuple[Prompt, Episode]]:
        if self.interaction is not None:
            limits = replace(limits, open_calls=self.interaction.open_calls(len(starts)))
        sample = partial(self._sample, temperature, limits)
        if self.interaction is not None:
            driver = Driver(self.interaction, limits.max_new_tokens or self.options.max_new_tokens)
            return driver.play(starts, sample)
        responses = [Response(start.prompt.tokens, start.seed) for start in starts]
        sample(responses, None)
        if self.world.stop_signal:
            return []
        return [
            (start.prompt, single_turn_episode(response, self.policy.files.reader))
            for start, response in zip(starts, responses, strict=True)
        ]
