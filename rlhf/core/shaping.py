"""From an episode's score to the rewards that the algorithm sees. No other module changes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.shaping import Moments, penalize
from rlhf.config.schema import RewardConfig
from rlhf.data.episode import Episode, Outcome


@dataclass(frozen=True)
class RewardShaper:
    """Applies the config's normalisation, clipping and length penalties.

    Attributes:
        moments: Those of all the run's scores so far, for `reward.normalize`.
    """

    config: RewardConfig
    max_new_tokens: int
    moments: Moments | None = None

    def scores(self, episodes: Sequence[Episode | Outcome]) -> Tensor:
        """Return each episode's shaped score, (B,). It is 0 for an episode without a reward."""
        config = self.config
        scores = torch.tensor([episode.reward or 0.0 for episode in episodes], dtype=torch.float64)
        if config.normalize and self.moments is not None:
            scores = self.moments.standardize(scores)
        if config.clip is not None:
            scores = scores.clamp(-config.clip, config.clip)
        scores = penalize(
            scores.float(),
            lengths=torch.tensor([episode.limited_length for episode in episodes]),
            finished=torch.tensor([episode.finished for episode in episodes]).bool(),
            max_length=self.max_new_tokens,
            unfinished_score=config.unfinished_score,
            unfinished_penalty=config.unfinished_penalty,
            min_length=config.min_length,
            overlong_buffer=config.overlong_buffer,
            overlong_factor=config.overlong_factor,
        )
        is_scored = torch.tensor([episode.reward is not None for episode in episodes]).bool()
        return scores.where(is_scored, 0.0)

    def token_rewards(self, episodes: list[Episode], rewards: Tensor) -> Tensor:
        """Add each score to `rewards` (N,) in place, on its last action or where it was earned."""
        rows = rewards.split([episode.response_width for episode in episodes])
        scores = self.scores(episodes)
        # The rewards of turns and tokens are part of the score. They move back to where they were
        # earned, unless the score is no longer their sum.
        score_was_rescaled = self.config.normalize or self.config.clip is not None
        for episode, row, score in zip(episodes, rows, scores, strict=True):
            last_action = -1 - episode.actions[::-1].index(True)
            row[last_action] += score
            score_was_replaced = not episode.finished and self.config.unfinished_score is not None
            if score_was_rescaled or score_was_replaced:
                continue
            for position, turn_reward in episode.score.turn_rewards:
                row[position] += turn_reward
                row[last_action] -= turn_reward
            if episode.score.token_rewards and episode.reward is not None:
                # What an observation's token earns goes to the action before it.
                actions = torch.tensor(episode.actions[episode.start :])
                earners = (torch.arange(len(row)) * actions).cummax(0).values
                row.index_add_(0, earners, torch.tensor(episode.score.token_rewards))
                row[last_action] -= sum(episode.score.token_rewards)
        return rewards

    def terms(self, episodes: list[Episode], num_terms: int) -> tuple[Tensor, Tensor]:
        """Return the scores and the weights of the parts of the reward, (B, 1, K) each.

        Where a score is replaced, as by `reward.unfinished_score`, the parts share the new one in
        proportion to their weights. They then still add up to it.
        """
        config = self.config
        num_parts = 1 + max(num_terms, 1)  # 1 is the environment's
        table = torch.zeros(len(episodes), 1, num_parts, 2)
        for row, episode in enumerate(episodes):
            terms = episode.score.terms
            table[row, 0, : len(terms)] = torch.tensor(terms).view(-1, 2)
        weights, scores = table.unbind(-1)
        replacements = penalize(
            torch.full((len(episodes),), torch.nan),  # this stays where a score is not replaced
            lengths=torch.tensor([episode.limited_length for episode in episodes]),
            finished=torch.tensor([episode.finished for episode in episodes]).bool(),
            max_length=self.max_new_tokens,
            unfinished_score=config.unfinished_score,
            min_length=config.min_length,
        )
        shares = replacements[:, None, None] * weights.sign() / weights.abs().sum(-1, keepdim=True)
        return scores.where(shares.isnan(), shares), weights

    def is_trained_on(self, episode: Episode, needs_reward: bool) -> bool:
        """Whether an episode's tokens count in the loss."""
        if self.config.mask_unfinished and not episode.finished:
            return False
        if not needs_reward:
            return not episode.score.failures
        return episode.reward is not None
