"""The default critic: a ridge regression from the policy's own hidden states to real returns.

It is solved exactly from running sums, so it has no learning rate, no gradient and no weights to
shard. A rollout is always valued by a fit to earlier ones. That makes each rollout a fair test,
which picks the strength of the ridge, and tells when the mean would do better.

In shapes, N counts this rank's positions end to end, T one response's actions, K the width of a
state, F the features, and R the ridges.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.algorithms.masked import select
from rlhf.core.ragged import RaggedBatch
from rlhf.models.actor_critic import fold

# These are relative to the features' variance, so they suit any model. The first leaves the mean.
_RIDGES = (torch.inf, 100.0, 10.0, 1.0, 0.1, 0.01)
# What a rollout counts for beside the next, since the policy and its states move on.
_DECAY = 0.9
_STRETCH_WIDTH = 64


class Valuation(NamedTuple):
    """What a critic makes of a rollout.

    Attributes:
        predictions: What it expected before it saw any of these returns, (N,).
        values: What the advantages are to subtract, (N,).
        refitted: The critic that has learnt from this rollout too.
    """

    predictions: Tensor
    values: Tensor
    refitted: "RidgeCritic"


@dataclass(frozen=True)
class RidgeCritic:
    """All that it has learnt, as decayed means. They are on the host, and alike on every rank.

    Attributes:
        gram: The covariance of the features, (F, F).
        cross: Their covariance with the return, (F,).
        errors: Each ridge's squared error on rollouts that it had not been fitted to, (R,).
        weight: The decayed count of the rollouts.
        mean: The last rollout's mean return.
    """

    gram: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    cross: Tensor = field(default_factory=lambda: torch.zeros(0))
    errors: Tensor = field(default_factory=lambda: torch.zeros(len(_RIDGES)))
    weight: Tensor = field(default_factory=lambda: torch.zeros(()))
    mean: Tensor = field(default_factory=lambda: torch.zeros(()))

    def value(self, batch: RaggedBatch, states: dict[int, Tensor], returns: Tensor) -> Valuation:
        """Value a rollout, and then learn from it. Every rank must call this.

        Args:
            states: For each of this rank's trained rows, the states before its actions, (T, K).
            returns: The real returns, (N,).
        """
        world, mask, device = batch.world, batch["mask"], batch.world.device
        count = int(world.sum(mask.sum()))
        if not count:
            return Valuation(torch.zeros_like(returns), torch.zeros_like(returns), self)
        mean = batch.mean(returns).float()
        centred = select(returns - mean, mask)

        # A response longer than any before brings new features, of which nothing is known yet.
        width = max(world.gather(max((row.shape[1] for row in states.values()), default=0)))
        size = max(len(self.cross), _features(torch.zeros(1, width), batch.max_width).shape[1])
        added = size - len(self.cross)
        gram, cross = F.pad(self.gram, (0, added, 0, added)), F.pad(self.cross, (0, added))
        coefficients = _solve(gram.to(device), cross.to(device))

        # One response at a time, so that no sum depends on ranks, and none has many features held.
        outputs = torch.zeros(len(returns), len(_RIDGES), device=device)
        sums = torch.zeros(size + 2, size + 2, dtype=torch.float64, device=device)
        for positions, response in _standardized(batch, states, width, count):
            features = _features(response.to(device, non_blocking=True), batch.max_width)
            features = F.pad(features, (0, size - features.shape[1]))
            outputs[positions.to(device, non_blocking=True)] = features @ coefficients
            targets = centred[positions, None].to(device, non_blocking=True)
            table = torch.cat([features, targets, torch.ones_like(targets)], 1)
            sums += table.T @ table
        moments = world.sum(sums) / count
        means = moments[-1, :-1]
        covariance = (moments[:-1, :-1] - means.outer(means)).float()
        outputs = select(outputs.cpu() - means[:-1].float() @ coefficients.cpu(), mask[:, None])
        errors = world.sum((outputs - centred[:, None]).double().square().sum(0)).float() / count

        # Earlier rollouts choose the ridge. This one can only send it back to the mean.
        best = int(self.errors.argmin())
        predictions = select(outputs[:, best] + self.mean, mask)
        used = outputs[:, best] if errors[best] < errors[0] else torch.zeros_like(returns)
        values = select(used + _mean_of_others(batch, returns - used, self.mean), mask).float()

        if not covariance.isfinite().all():  # The update will find the same, and be skipped.
            return Valuation(predictions, values, self)
        weight = _DECAY * self.weight + 1
        refitted = replace(
            self,
            gram=gram.lerp(covariance[:-1, :-1], 1 / weight),
            cross=cross.lerp(covariance[-1, :-1], 1 / weight),
            errors=self.errors.lerp(errors, 1 / weight),
            weight=weight,
            mean=mean,
        )
        return Valuation(predictions, values, refitted)


def _standardized(
    batch: RaggedBatch, states: dict[int, Tensor], width: int, count: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each row's actions (T,) as positions, with its states at the rollout's unit scale."""
    sums = torch.zeros(2, width, dtype=torch.float64)
    for response in states.values():
        sums += torch.stack([response.double().sum(0), response.double().square().sum(0)])
    mean, square = batch.world.sum(sums) / count
    # The floor keeps states that differ only by rounding from looking like a signal.
    scale = (square - mean.square() + 1e-4).rsqrt()
    for row, response in states.items():
        positions = batch.local.spans.positions([row])
        yield positions[batch["mask"][positions]], (response - mean.float()) * scale.float()


def _features(states: Tensor, longest: int) -> Tensor:
    """Turn a response's states (T, K) into features (T, F), each of which sees only the past.

    A state says little about what came before it, so sums carry that: one of all the states so far,
    and one for each stretch of the response. Stretches double in length, up to `longest`.
    """
    position = torch.arange(len(states), device=states.device)[:, None]
    so_far = states.cumsum(0) / (position + 1).sqrt()

    ends = 2 ** torch.arange((longest - 1).bit_length() + 1, device=states.device)
    starts = ends // 2
    shares = ((starts <= position) & (position < ends)) / (ends - starts).sqrt()
    stretches = (shares[:, :, None] * fold(states, _STRETCH_WIDTH)[:, None]).cumsum(0)
    # Tripled, the few features of the position have a variance like the others'.
    has_begun = 3.0 * (starts <= position)[:, :, None]
    stretches = torch.cat([stretches, has_begun], 2).flatten(1)
    return torch.cat([states, so_far, 3 * position.log1p(), stretches], 1)


def _solve(gram: Tensor, cross: Tensor) -> Tensor:
    """Return the coefficients under each ridge, (F, R)."""
    gram, targets = gram.double(), cross.double()[:, None]
    # Sums over long responses grow large. A feature that is seldom there gets no such allowance.
    variances = gram.diagonal().clamp(min=1).diag()
    solutions = [torch.zeros_like(targets)]
    for ridge in _RIDGES[1:]:
        solutions.append(targets.cholesky_solve(torch.linalg.cholesky(gram + ridge * variances)))
    return torch.cat(solutions, 1).float()


def _mean_of_others(batch: RaggedBatch, values: Tensor, alone: Tensor) -> Tensor:
    """Give each position the mean of `values` (N,) over all other responses, or else `alone`.

    A mean that held the response's own return would bias its advantage.
    """
    mask = batch["mask"]
    own = torch.stack([batch.row_sums(select(values, mask)), batch.row_sums(mask)], 1)
    totals, counts = (batch.world.sum(own.sum(0)) - own).unbind(1)
    return batch.to_tokens(torch.where(counts > 0, totals / counts, alone))
