"""From an episode's score to the rewards that the algorithm sees. No other module changes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.shaping import Moments, penalize, token_rewards
from rlhf.config.schema import RewardConfig
from rlhf.data.episode import Episode


@dataclass(frozen=True)
class RewardShaper:
    """Applies the config's normalisation, clipping and length penalties."""

    config: RewardConfig
    max_new_tokens: int

    def scores(self, episodes: list[Episode], moments: Moments | None = None) -> Tensor:
        """Return each episode's shaped score, (B,). It is 0 for an episode without a reward.

        `moments` are those of all the run's scores so far, for `reward.normalize`.
        """
        config = self.config
        scores = torch.tensor([episode.reward or 0.0 for episode in episodes], dtype=torch.float64)
        if config.normalize and moments is not None:
            scores = moments.standardize(scores)
        if config.clip is not None:
            scores = scores.clamp(-config.clip, config.clip)
        scores = penalize(
            scores.float(),
            lengths=torch.tensor([episode.response_width for episode in episodes]),
            finished=torch.tensor([episode.finished for episode in episodes]),
            max_length=self.max_new_tokens,
            unfinished_score=config.unfinished_score,
            unfinished_penalty=config.unfinished_penalty,
            min_length=config.min_length,
            overlong_buffer=config.overlong_buffer,
            overlong_factor=config.overlong_factor,
        )
        is_scored = torch.tensor([episode.reward is not None for episode in episodes])
        return scores.where(is_scored, 0.0)

    def token_rewards(
        self, episodes: list[Episode], moments: Moments, kl: Tensor, mask: Tensor, kl_coef: float
    ) -> Tensor:
        """Return rewards (B, T): the score on the last action, less `kl_coef * kl` on each."""
        rewards = token_rewards(self.scores(episodes, moments), kl, mask, kl_coef)
        # The rewards of turns are part of the score. They move back to where they were earned,
        # unless the score is no longer their sum.
        score_was_rescaled = self.config.normalize or self.config.clip is not None
        for row, episode in enumerate(episodes):
            score_was_replaced = not episode.finished and self.config.unfinished_score is not None
            if score_was_rescaled or score_was_replaced:
                continue
            for position, turn_reward in episode.turn_rewards:
                rewards[row, position] += turn_reward
                rewards[row, episode.response_width - 1] -= turn_reward
        return rewards

    def is_trained_on(self, episode: Episode) -> bool:
        """Whether an episode's tokens count in the loss."""
        if self.config.mask_unfinished and not episode.finished:
            return False
        return episode.reward is not None
