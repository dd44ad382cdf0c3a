"""The total loss of a microbatch: the policy's loss, the entropy bonus, KL and the value loss.

In shapes, b counts rows, T their padded positions, and N this rank's positions end to end.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from rlhf.algorithms import (
    Batch,
    Loss,
    approx_kl,
    exact_kl,
    importance_ratio,
    kl_estimate,
    value_loss,
)
from rlhf.algorithms.aggregation import response_weights, weighted_sum
from rlhf.algorithms.correction import masked_importance_weights
from rlhf.algorithms.masked import select
from rlhf.config.schema import AlgorithmConfig, CriticConfig
from rlhf.core.estimation import checked_shape, with_prepared
from rlhf.core.kl import KL
from rlhf.core.ragged import RaggedBatch
from rlhf.distributed.sharing import MetricAccumulator
from rlhf.errors import UserError
from rlhf.models.head import Entropy
from rlhf.models.layouts.microbatch import ModelOutputs


class LossWeights(NamedTuple):
    """How token losses add up to the loss of one optimiser step.

    Attributes:
        per_row: The weight of each token of a row, (b,). They are worked out over the whole
            minibatch, so any split of its rows gives parts that add up to the same loss.
        num_tokens: The valid tokens of the whole minibatch.
    """

    per_row: Tensor
    num_tokens: int

    def take(self, rows: list[int], device: torch.device) -> "LossWeights":
        """Return the weights of a microbatch's rows, on the device."""
        return self._replace(per_row=self.per_row[rows].to(device, non_blocking=True))

    def total(self, losses: Tensor, mask: Tensor) -> Tensor:
        """Add up the losses (b, T) of the tokens that `mask` (b, T) selects."""
        return weighted_sum(losses, select(self.per_row[:, None], mask))


class _UnaskedEntropy:
    """Stands in for `Batch.entropy`, where zeros would silently drop a term from a user's loss."""

    def _refuse(self: Any, *_: object, **__: object) -> NoReturn:
        raise UserError("A loss that reads batch.entropy must set needs_entropy = True.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Copying a batch asks for such names.
            raise AttributeError(name)
        self._refuse()

    __torch_function__: Any = classmethod(_refuse)
    __getitem__ = __neg__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


@dataclass(frozen=True)
class Objective:
    """What the update minimises.

    Attributes:
        loss: The algorithm's policy loss.
        is_off_policy: Whether the samples come from older weights, or from another engine.
        teacher_coef: The weight of the divergence from a teacher, if the policy gives one.
        exact_kl: The KL divergence between a choice policy's distributions and its reference's.
    """

    loss: Loss
    kl: KL
    algorithm: AlgorithmConfig
    critic: CriticConfig
    is_off_policy: bool = False
    teacher_coef: float = 0.0
    exact_kl: Callable[[Tensor, Tensor, str], Tensor] = exact_kl

    def __call__(
        self, outputs: ModelOutputs, batch: Batch, weights: LossWeights, metrics: MetricAccumulator
    ) -> Tensor:
        """Return a microbatch's part of the loss, from whichever outputs the network gave."""
        mask = batch.mask
        total = weights.per_row.new_zeros(())
        if (logprobs := outputs.logprobs) is not None:
            assert outputs.entropy is not None
            view = replace(batch, old_logprobs=self._old_logprobs_for_loss(vars(batch)))
            seen: Any = outputs.entropy if self.loss.needs_entropy else _UnaskedEntropy()
            view = replace(view, entropy=seen)
            result = self.loss(logprobs, view)
            token_losses = checked_shape(result.values, batch, self.loss)
            if self._needs_correction and self.algorithm.correction != "none":
                token_losses = token_losses * self._importance_weights(batch, metrics)
            policy_loss = weights.total(token_losses, mask)
            entropy = weights.total(outputs.entropy, mask)
            total = total + policy_loss - self.algorithm.entropy_coef * entropy
            if kl_coef := self.kl.coef_in("loss"):
                kl = self._kl(outputs, batch)
                if self.is_off_policy and self.algorithm.correction != "none":
                    # Older weights drew a token that was carried over, and the KL is the policy's.
                    ratio = importance_ratio(batch.old_logprobs, batch.sampler_logprobs, mask)
                    capped = ratio.clamp(max=self.algorithm.correction_cap)
                    kl = kl * capped.where(batch.ages > 0, 1.0)
                total = total + kl_coef * weights.total(kl, mask)

            # Summed over the microbatches and divided by their tokens, this is the minibatch's.
            metrics.add("policy/loss", policy_loss * weights.num_tokens, mask.sum())
            drift = approx_kl(logprobs.detach(), batch.old_logprobs, mask)
            metrics.add_tokens("policy/approx_kl", drift, mask)
            for name, measure in result.metrics.items():
                metrics.add_tokens(f"policy/{name}", measure, mask)
            metrics.add_tokens("policy/entropy", outputs.entropy, mask)

        if outputs.divergence is not None:
            total = total + self.teacher_coef * weights.total(outputs.divergence, mask)
            metrics.add_tokens("teacher/kl", outputs.divergence, mask)

        if (values := outputs.values) is not None:
            critic = self.critic
            result = value_loss(
                values, batch.old_values, batch.returns, mask, critic.clip, critic.huber_delta
            )
            critic_loss = weights.total(result.values, mask)
            total = total + critic.coef * critic_loss
            metrics.add("critic/loss", critic_loss * weights.num_tokens, mask.sum())
            metrics.add_tokens("critic/clip_fraction", result.metrics["clip_fraction"], mask)
        return total

    def weights(self, minibatch: RaggedBatch, max_new_tokens: int) -> LossWeights:
        """Return the weights of this rank's rows. Every rank must call this."""
        lengths = minibatch.gather_rows(minibatch.row_sums(minibatch["mask"]))
        shares = minibatch.gather_rows(minibatch["episode_shares"])
        weights = response_weights(lengths, self.algorithm.aggregation, max_new_tokens, shares)
        return LossWeights(minibatch.keep_local(weights).float(), int(lengths.sum()))

    def prepare(self, logprobs: Tensor, minibatch: RaggedBatch) -> RaggedBatch:
        """Show the loss the current log-probabilities (N,). Every rank must call this."""
        old_logprobs = self._old_logprobs_for_loss(minibatch.local.per_token)
        return with_prepared(self.loss, logprobs, minibatch, old_logprobs)

    @property
    def entropy(self) -> Entropy:
        """What the policy's forward pass must do about the entropy."""
        is_trained = self.algorithm.entropy_coef > 0 or self.loss.needs_entropy
        return Entropy.TRAIN if is_trained else Entropy.MEASURE

    @property
    def is_proportional(self) -> bool:
        """Whether the policy's loss has no gradient where the advantage is 0."""
        has_other_terms = self.kl.coef_in("loss") != 0 or self.algorithm.entropy_coef != 0
        return self.loss.is_proportional and not has_other_terms

    def _kl(self, outputs: ModelOutputs, batch: Batch) -> Tensor:
        """Return the KL to the reference (b, T): exact for a choice policy, or else estimated."""
        estimator = self.kl.options.estimator
        if outputs.choices is not None:
            ref_choices = batch.ref_choices[..., : outputs.choices.shape[-1]]
            return self.exact_kl(outputs.choices, ref_choices, estimator)
        assert outputs.logprobs is not None
        return kl_estimate(
            outputs.logprobs, batch.ref_logprobs, batch.mask, estimator, batch.old_logprobs
        )

    @property
    def _needs_correction(self) -> bool:
        # A mask was asked for by name, and rounding in bf16 is a mismatch too.
        is_masked = self.algorithm.mask_level is not None
        return (self.is_off_policy or is_masked) and self.loss.needs_correction

    def _old_logprobs_for_loss(self, fields: dict[str, Tensor]) -> Tensor:
        """Without a correction, the loss takes its ratio against the policy that sampled."""
        is_uncorrected = self._needs_correction and self.algorithm.correction == "none"
        return fields["sampler_logprobs" if is_uncorrected else "old_logprobs"]

    def _importance_weights(self, batch: Batch, metrics: MetricAccumulator) -> Tensor:
        """Return the capped or masked ratio (b, T) of the old policy to the one that sampled."""
        cap = self.algorithm.correction_cap
        if level := self.algorithm.mask_level:
            floor = self.algorithm.correction_floor
            weights = masked_importance_weights(
                batch.old_logprobs, batch.sampler_logprobs, batch.mask, level, floor, cap
            )
            metrics.add_tokens("policy/masked_fraction", weights == 0, batch.mask)
            return weights
        ratio = importance_ratio(batch.old_logprobs, batch.sampler_logprobs, batch.mask)
        metrics.add_tokens("policy/capped_fraction", ratio >= cap, batch.mask)
        return ratio.clamp(max=cap)
