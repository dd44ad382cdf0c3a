"""GDPO (arXiv 2601.05242), which standardises each term of the reward on its own."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.algorithms.advantages import group_advantages
from rlhf.algorithms.batch import Batch
from rlhf.algorithms.masked import group_totals, select
from rlhf.algorithms.parts import Advantage

_EPSILON = 1e-4


@dataclass
class GDPO(Advantage):
    """GDPO's advantage, in which a term scored by its weight and not by the size of its scores.

    Each term is standardised within the group, among the responses to which it applies. The
    weighted sum of those is then standardised over the rollout.

    Penalties and KL shaping are the part of a response's reward that no term explains. They join
    the sum less their group's mean, but unscaled, so that their coefficients keep a meaning.

    Examples:
        >>> scores = torch.tensor([[[1.0, 0.0]], [[0.0, 500.0]]])
        >>> weights = torch.tensor([[[2.0, 1.0]], [[2.0, 1.0]]])
        >>> batch = Batch.of(
        ...     torch.ones(2, 1),
        ...     groups=torch.tensor([0, 0]),
        ...     rewards=(weights * scores).sum(-1),
        ...     term_scores=scores,
        ...     term_weights=weights,
        ... )
        >>> GDPO()(batch)
        tensor([[ 0.7070],
                [-0.7070]])
    """

    reads = "totals"
    needs_groups = True
    needs_terms = True

    def __call__(self, batch: Batch) -> Tensor:
        scores = batch.term_scores[:, 0].double()
        weights = batch.term_weights[:, 0].double()
        shaping = batch.rewards.double().sum(-1) - (weights * scores).sum(-1)
        totals = group_advantages(shaping, batch.groups, normalize=False, scored=batch.scored)
        for score, weight in zip(scores.T, weights.T, strict=True):
            applies = batch.scored & (weight != 0)
            totals = totals + weight * _standardize(score, batch.groups, applies)
        one_group = torch.zeros_like(batch.groups)
        advantages = _standardize(totals, one_group, batch.scored)
        return select(advantages[:, None].to(batch.rewards.dtype), batch.mask)


def _standardize(values: Tensor, groups: Tensor, scored: Tensor) -> Tensor:
    """Standardise `values` (B,) within each group, and give 0 where `scored` (B,) is false."""
    deviations = group_advantages(values, groups, normalize=False, scored=scored)
    sizes = group_totals(scored.double(), groups)
    variances = group_totals(deviations.square(), groups) / (sizes - 1).clamp(min=1)
    return deviations / (variances.sqrt() + _EPSILON)
