"""PPO for a choice policy: T steps of N environments become T x N rows of one position each."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from rlhf.algorithms import Batch, vector_gae, whiten
from rlhf.algorithms.advantages import GAE
from rlhf.algorithms.masked import explained_variance
from rlhf.classic.actor import Actor
from rlhf.classic.situation import Decision
from rlhf.classic.source import VectorSource
from rlhf.classic.storage import save_policy
from rlhf.core.experience import Experience, Scores
from rlhf.core.loop import Evaluation, RunContext
from rlhf.core.ragged import RaggedBatch
from rlhf.core.rollout import Rollout
from rlhf.core.trainer import RLLoop
from rlhf.core.updater import Updater
from rlhf.distributed.sharing import even_share
from rlhf.models.actor_critic import Reference


class ChoiceTrainer(RLLoop[Decision]):
    """The RL step on decisions. The policy's own outputs are known from acting.

    `episode_limit` is the most steps of an episode.
    """

    source: VectorSource

    def __init__(
        self,
        context: RunContext,
        source: VectorSource,
        actor: Actor,
        gae: GAE,
        updater: Updater[Decision],
        evaluator: Evaluation | None,
        episode_limit: int,
    ) -> None:
        self.source = source
        self.actor = actor
        self.gae = gae
        self.episode_limit = episode_limit
        super().__init__(context, gae, updater, evaluator)

    def publish(self, for_evaluation: bool) -> None:
        self.source.policy_version = self.state.step

    def export(self, path: Path) -> None:
        save_policy(path, self.actor.policy, self.world)

    def make_experience(self, rollout: Rollout[Decision]) -> Experience[Decision]:
        """Estimate the advantages of decisions that are in time order, N at a time.

        Every rank has them all, since it took part in acting. It keeps its share of them.
        """
        samples = rollout.samples
        reference = self.updater.policy.reference
        logprobs = _column(samples, "logprob")
        values = _column(samples, "value")
        mask = torch.ones_like(logprobs, dtype=torch.bool)
        rewards = _column(samples, "reward")
        if self.gae.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages, returns = self._advantages_and_returns(samples, rewards, values, self.gae.lam)
        # These hold the critic's own guess only where the rollout cuts an episode off.
        _, real_returns = self._advantages_and_returns(samples, rewards, values, lam=1.0)
        if self.gae.whiten:
            advantages = whiten(advantages, mask)
        batch = Batch.of(
            mask,
            rewards=rewards,
            sampler_logprobs=logprobs,
            old_logprobs=logprobs,
            old_values=values,
            advantages=advantages,
            returns=returns,
            episode_shares=_column(samples, "episode_length")[:, 0] / self.episode_limit,
        )
        metrics = {
            "policy/logprob_gap": 0.0,
            "critic/explained_variance": explained_variance(values, real_returns, mask).item(),
        }
        policy = self.actor.policy
        distributions = _distributions(samples)
        metrics |= policy.metrics(distributions)
        if reference is not None:
            batch = self._with_reference(batch, samples, reference)
            kl = policy.exact_kl(distributions, batch.ref_choices[:, 0], self.kl.options.estimator)
            metrics["kl/ref"] = kl.mean().item()
        return self._keep_share(samples, batch, metrics)

    def _keep_share(
        self, decisions: list[Decision], batch: Batch, metrics: dict[str, float]
    ) -> Experience[Decision]:
        share = even_share(len(decisions), self.world.rank, self.world.size)
        rows = list(range(len(decisions))[share])
        own = vars(batch.take(rows))
        fields = {k: v for k, v in own.items() if isinstance(v, Tensor) and k != "prepared"}
        policy = self.updater.policy
        local = RaggedBatch.of(rows, [1] * len(rows), self.world, step=policy.version + 1)
        local = local.with_tokens(**{k: v[:, 0] for k, v in fields.items() if v.ndim == 2})
        local = local.with_rows(**{k: v for k, v in fields.items() if v.ndim != 2})
        return Experience(
            decisions[share],
            local,
            self.kl,
            policy.reference is not None,
            self.config.rollout.max_new_tokens,
            scores=Scores(spread=batch.returns.std(correction=0).item()),
            metrics=metrics,
        )

    def _advantages_and_returns(
        self, decisions: list[Decision], rewards: Tensor, values: Tensor, lam: float
    ) -> tuple[Tensor, Tensor]:
        def by_time(column: Tensor) -> Tensor:
            return column.view(-1, self.config.env.count)

        advantages, returns = vector_gae(
            by_time(rewards),
            by_time(values),
            by_time(_column(decisions, "next_value")),
            by_time(_column(decisions, "terminated")),
            by_time(_column(decisions, "truncated")),
            gamma=self.gae.gamma,
            lam=lam,
        )
        return advantages.view(-1, 1), returns.view(-1, 1)

    def _with_reference(
        self, batch: Batch, decisions: list[Decision], reference: Reference
    ) -> Batch:
        situations = [decision.situation for decision in decisions]
        with self.world.phase("reference"), reference() as model:
            distributions, _ = self.actor.score(situations, model)
        actions = torch.tensor([decision.action for decision in decisions])
        logprobs = self.actor.policy.logprobs_of(distributions, actions)
        return replace(batch, ref_choices=distributions[:, None], ref_logprobs=logprobs[:, None])


def _distributions(decisions: list[Decision]) -> Tensor:
    """Return what each action was drawn from, (B, K). A choice that a row lacks has -inf."""
    rows = [decision.distribution for decision in decisions]
    width = max(map(len, rows))
    return torch.tensor([row + [-torch.inf] * (width - len(row)) for row in rows])


def _column(decisions: list[Decision], name: str) -> Tensor:
    """Return one field of every decision, (B, 1)."""
    return torch.tensor([[getattr(decision, name)] for decision in decisions], dtype=torch.float32)
