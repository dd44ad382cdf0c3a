"""An algorithm's four choices, checked against each other, and the loss that they make."""

from dataclasses import dataclass, replace

from torch import Tensor

from rlhf.algorithms import (
    Advantage,
    Batch,
    Loss,
    approx_kl,
    exact_kl,
    importance_ratio,
    kl_estimate,
    value_loss,
)
from rlhf.algorithms.aggregation import weighted_sum
from rlhf.algorithms.regression import OptimalAdvantage
from rlhf.config.schema import Config
from rlhf.distributed.metrics import MetricAccumulator
from rlhf.errors import UserError, refuse_first
from rlhf.models.microbatch import ModelOutputs


def per_token(values: Tensor, batch: Batch, part: Advantage | Loss) -> Tensor:
    """Refuse a shape that would broadcast the wrong way, such as one number a response along the positions."""
    if values.shape not in (batch.mask.shape, (len(batch.mask), 1)):
        raise UserError(
            f"{type(part).__name__} gave a tensor of shape {tuple(values.shape)}. It must be (responses, positions) "
            f"= {tuple(batch.mask.shape)}; for one number a response, add [:, None]."
        )
    return values


@dataclass(frozen=True)
class Objective:
    advantage: Advantage
    loss: Loss
    config: Config

    @property
    def needs_reference(self) -> bool:
        return self.loss.needs_reference or self.config.kl.coef > 0 or self.config.kl.measure

    @property
    def is_off_policy(self) -> bool:
        return bool(self.config.rollout.max_staleness or self.config.vllm.urls)

    def prepare(self, logprobs: Tensor, batch: Batch) -> Batch:
        return replace(batch, prepared=self.loss.prepare(logprobs, self._corrected(batch)[0]))

    def _corrected(self, batch: Batch) -> tuple[Batch, Tensor | None]:
        """What the loss is given for samples of another policy, and each token's importance weight."""
        algorithm = self.config.algorithm
        if not (self.is_off_policy and self.loss.needs_correction):
            return batch, None
        if algorithm.correction == "none":
            return replace(batch, old_logprobs=batch.sampler_logprobs), None
        weights = importance_ratio(batch.old_logprobs, batch.sampler_logprobs, batch.mask)
        return batch, weights.clamp(max=algorithm.correction_cap)

    def __call__(
        self,
        scores: ModelOutputs,
        batch: Batch,
        weights: Tensor,
        tokens: int,
        kl_coef: float,
        tally: MetricAccumulator,
    ) -> Tensor:
        """A microbatch's part of the total loss, from whichever of the policy's and the critic's outputs it has.

        `weights` (B, T) are its part of the minibatch's, and `tokens` counts the whole minibatch's valid tokens.
        """
        config, mask = self.config, batch.mask
        total = weights.new_zeros(())
        if scores.logprobs is not None and scores.entropy is not None:
            seen, importance = self._corrected(batch)
            policy = self.loss(scores.logprobs, seen)
            losses = per_token(policy.values, batch, self.loss)
            if importance is not None:
                losses = losses * importance
                tally.add_tokens(
                    "policy/capped_fraction", importance == config.algorithm.correction_cap, mask
                )
            policy_loss = weighted_sum(losses, weights)
            total = (
                total
                + policy_loss
                - config.algorithm.entropy_coef * weighted_sum(scores.entropy, weights)
            )
            if config.kl.placement == "loss" and kl_coef:
                total = total + kl_coef * weighted_sum(
                    self._kl(scores.logprobs, scores.choices, batch), weights
                )
            drift = approx_kl(scores.logprobs.detach(), batch.old_logprobs, mask)
            tally.add("policy/loss", policy_loss * tokens, mask.sum())
            for name, values in (
                {"entropy": scores.entropy, "approx_kl": drift} | policy.metrics
            ).items():
                tally.add_tokens(f"policy/{name}", values, mask)
        if scores.values is not None:
            critic = config.critic
            value = value_loss(
                scores.values,
                batch.old_values,
                batch.returns,
                mask,
                critic.clip,
                critic.huber_delta,
            )
            critic_loss = weighted_sum(value.values, weights)
            total = total + critic.coef * critic_loss
            tally.add("critic/loss", critic_loss * tokens, mask.sum())
            tally.add_tokens("critic/clip_fraction", value.metrics["clip_fraction"], mask)
        return total

    def _kl(self, logprobs: Tensor, choices: Tensor | None, batch: Batch) -> Tensor:
        estimator = self.config.kl.estimator
        if choices is None:
            return kl_estimate(
                logprobs, batch.ref_logprobs, batch.mask, estimator, batch.old_logprobs
            )
        return exact_kl(choices, batch.ref_choices[..., : choices.shape[-1]], estimator)

    def _check(self) -> None:
        config, name = self.config, f"algorithm={self.config.algorithm.name}"
        faults = [
            (
                (self.advantage.needs_groups or self.loss.needs_groups)
                and config.rollout.samples < 2,
                f"{name} compares the responses to one prompt, so it needs rollout.samples of 2 or more.",
            ),
            (
                self.loss.needs_groups and config.update.minibatches > config.rollout.prompts,
                f"{name} keeps each group in one minibatch, so update.minibatches must not pass rollout.prompts.",
            ),
            (
                not self.loss.allows_kl and config.kl.coef > 0,
                f"{name} is anchored to the reference by its own loss, and a KL term would count that twice. "
                "Set kl.coef=0; algorithm.loss.beta sets the anchor's strength.",
            ),
            (
                config.algorithm.correction == "decoupled" and not self.loss.needs_correction,
                f"The loss of {name} allows for stale samples itself. Set algorithm.correction=auto.",
            ),
            (
                self.loss.aggregation not in (None, config.algorithm.aggregation),
                f"The loss of {name} is one number a response. Set algorithm.aggregation={self.loss.aggregation}.",
            ),
            (
                config.reward.normalize
                and (
                    self.advantage.needs_greedy_score
                    or isinstance(self.advantage, OptimalAdvantage)
                ),
                f"The baselines of {name} are in the reward's own units. Set reward.normalize=false.",
            ),
            (
                self.advantage.needs_critic
                and config.critic.kind == "shared"
                and config.critic.name is not None,
                "critic.name is the start of a separate critic. Set critic.kind=separate too.",
            ),
        ]
        refuse_first(faults)
