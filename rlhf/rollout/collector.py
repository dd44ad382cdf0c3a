"""Prompts in, scored episodes out. The ranks share the work, and each ends up with all the episodes."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.inference.sampling import FollowUps, Response, Sampler, decode_response
from rlhf.kernels.cpu.openmp import release_workers
from rlhf.rewards.total import Reward
from rlhf.rollout.multi_turn import Conversations, MultiTurnSettings
from rlhf.tracking.progress import Progress
from rlhf.utils.memory import memory_advice
from rlhf.utils.seeding import derive_seed


@dataclass(frozen=True)
class PromptGroup:
    """One use of a prompt."""

    prompt: Prompt
    index: int  # in its set
    group: int
    seed: int


@dataclass
class RolloutCollector:
    sampler: Sampler
    tokenizer: PreTrainedTokenizerBase
    reward: Reward
    world: World
    progress: Progress
    rules: MultiTurnSettings | None = None  # of a conversation, if episodes have several turns
    policy_version: int = 0

    def capture(self, version: int) -> Callable[[], None]:
        """Collective: take the policy as it is now. Calling the result, which is collective too, samples from that."""
        adopt_weights = self.sampler.weights.capture(version)

        def adopt() -> None:
            with self.progress.phase("publish"):
                adopt_weights()
            self.policy_version = version

        return adopt

    def publish(self, version: int, exclusive: bool = True) -> None:
        """Collective."""
        self.capture(version)()

    def run(self, draws: list[PromptGroup], samples: int, temperature: float) -> list[Episode]:
        """Collective: `samples` episodes for each draw, in the order of `draws`."""
        world = self.world
        mine = [
            (draw, derive_seed(draw.seed, i))
            for draw in draws[world.rank :: world.size]
            for i in range(samples)
        ]
        advice = "Lower rollout.max_rows or rollout.max_new_tokens."
        with memory_advice(advice), self.progress.phase("sample"), world.propagate_errors():
            results = (
                self._converse(self.rules, mine, temperature)
                if self.rules
                else self._answer(mine, temperature)
            )
        release_workers()  # the reward may wait for long
        world.stop_if_signalled()
        for (draw, _), (prompt, episode) in zip(mine, results, strict=True):
            episode.group, episode.policy_version, episode.prompt = (
                draw.group,
                self.policy_version,
                prompt.text,
            )
        episodes = [episode for _, episode in results]
        with self.progress.phase("reward"), memory_advice("Lower update.microbatch_tokens."):
            self.reward.score([prompt for prompt, _ in results], episodes, self.policy_version)
        by_rank = [iter(part) for part in world.gather([vars(episode) for episode in episodes])]
        return [
            Episode(**next(by_rank[index % world.size]))
            for index in range(len(draws))
            for _ in range(samples)
        ]

    def _sample(
        self, responses: list[Response], temperature: float, follow_ups: FollowUps | None = None
    ) -> bool:
        """Whether it ran to the end."""

        def on_progress(done: int) -> bool:
            self.progress.advance(done, len(responses))
            return not self.world.stop_signal

        self.sampler.sample(responses, temperature, on_progress, follow_ups)
        return not self.world.stop_signal

    def _answer(
        self, starts: list[tuple[PromptGroup, int]], temperature: float
    ) -> list[tuple[Prompt, Episode]]:
        responses = [Response(draw.prompt.tokens, seed) for draw, seed in starts]
        if not self._sample(responses, temperature):
            return []
        return [
            (draw.prompt, self._episode(response))
            for (draw, _), response in zip(starts, responses, strict=True)
        ]

    def _converse(
        self, rules: MultiTurnSettings, starts: list[tuple[PromptGroup, int]], temperature: float
    ) -> list[tuple[Prompt, Episode]]:
        conversations, responses = Conversations(rules, lambda: bool(self.world.stop_signal)), []
        try:
            responses = conversations.begin(
                [(draw.prompt, draw.seed, seed) for draw, seed in starts]
            )
        finally:  # sampling begins with a collective, which a rank whose environment failed must join too
            self._sample(responses, temperature, conversations if responses else None)
        return conversations.results()

    def _episode(self, response: Response) -> Episode:
        assert response.ending is not None
        return Episode(
            tokens=response.prompt + response.tokens,
            actions=[False] * len(response.prompt) + [True] * len(response.tokens),
            logprobs=response.logprobs,
            ending=response.ending,
            response=decode_response(response, self.tokenizer),
        )
