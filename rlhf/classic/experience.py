"""From T x N decisions to a batch of as many rows, each of one position."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from rlhf.algorithms import Batch, exact_kl, vector_gae, whiten
from rlhf.algorithms.advantages import GAE
from rlhf.algorithms.masked import explained_variance
from rlhf.algorithms.shaping import Moments
from rlhf.classic.collator import ChoiceMicrobatchRunner
from rlhf.classic.networks import ChoicePolicy
from rlhf.training.objective import Objective


def _column(decisions: Sequence[Any], name: str) -> Tensor:
    """(B, 1)"""
    return torch.tensor([[getattr(decision, name)] for decision in decisions], dtype=torch.float32)


@dataclass
class ChoiceExperienceBuilder:
    reference: Callable[[], AbstractContextManager[ChoicePolicy]] | None
    passes: ChoiceMicrobatchRunner
    objective: Objective
    episode_limit: int

    def annotate(self, episodes: Sequence[Any]) -> tuple[Batch, dict[str, float]]:
        """Collective. The policy's own outputs are known from acting."""
        logprobs = torch.tensor([decision.logprobs for decision in episodes])
        batch = Batch.of(
            torch.ones_like(logprobs),
            sampler_logprobs=logprobs,
            old_logprobs=logprobs,
            old_values=_column(episodes, "value"),
            episode_shares=_column(episodes, "episode_length")[:, 0] / self.episode_limit,
        )
        if self.reference is None:
            return batch, {"policy/logprob_gap": 0.0}
        with self.passes.progress.phase("reference"), self.reference() as reference:
            anchor, _ = self.passes.distributions(
                reference, [decision.situation for decision in episodes]
            )
        chosen = anchor.gather(1, _column(episodes, "action").long())
        batch = replace(batch, ref_choices=anchor[:, None], ref_logprobs=chosen)
        return batch, {"policy/logprob_gap": 0.0, "kl/ref": self._kl(batch, episodes).mean().item()}

    def estimate(
        self, batch: Batch, episodes: Sequence[Any], kl_coef: float, moments: Moments | None = None
    ) -> tuple[Batch, dict[str, float]]:
        config, options = self.objective.config, self.objective.advantage
        assert isinstance(options, GAE)
        rewards = _column(episodes, "reward")
        rewards = whiten(rewards, batch.mask, keep_mean=True) if options.whiten_rewards else rewards
        more = (_column(episodes, name) for name in ("next_value", "terminated", "truncated"))
        by_time = [part.view(-1, config.env.count) for part in (rewards, batch.old_values, *more)]
        advantages, returns = (
            part.view(-1, 1) for part in vector_gae(*by_time, gamma=options.gamma, lam=options.lam)
        )
        advantages = whiten(advantages, batch.mask) if options.whiten else advantages
        explained = explained_variance(batch.old_values, returns, batch.mask).item()
        batch = replace(batch, rewards=rewards, advantages=advantages, returns=returns)
        return batch, {"critic/explained_variance": explained}

    def _kl(self, batch: Batch, decisions: Sequence[Any]) -> Tensor:
        """(B, 1)"""
        width = batch.ref_choices.shape[-1]
        old = torch.tensor([[(d.distribution + [-torch.inf] * width)[:width]] for d in decisions])
        return exact_kl(old, batch.ref_choices, self.objective.config.kl.estimator)
