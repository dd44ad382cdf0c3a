"""The policy for continuous actions. N counts situations, and D the numbers of an action.

A distribution is a row of 2 D numbers: the means, and then the standard deviations.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from rlhf.classic.networks import ChoiceMicrobatch, MlpPolicy
from rlhf.classic.situation import Decision, Situation
from rlhf.errors import UserError
from rlhf.models.head import Entropy
from rlhf.models.layouts.microbatch import ModelOutputs


class Bounds(NamedTuple):
    """The limits of an action, each in the action's shape. They may be infinite."""

    low: Tensor
    high: Tensor


class GaussianPolicy(MlpPolicy):
    """An MLP gives the mean of each number of an action. Its deviation is the same in every state.

    The network works in units in which the bounds are -1 and 1, so that one learning rate suits
    any range. A sample is trained on as it was drawn, and only the environment gets it clipped.
    """

    low: Tensor
    high: Tensor
    center: Tensor
    scale: Tensor

    def __init__(self, features: int, bounds: Bounds, hidden: list[int]) -> None:
        super().__init__(features, bounds.low.numel(), hidden)
        self.log_std = nn.Parameter(torch.zeros(self.actions))
        radius = (bounds.high - bounds.low).flatten() / 2
        has_range = radius.isfinite() & (radius > 0)
        self.register_buffer("low", bounds.low.clone())
        self.register_buffer("high", bounds.high.clone())
        self.register_buffer("center", torch.where(has_range, bounds.low.flatten() + radius, 0))
        self.register_buffer("scale", torch.where(has_range, radius, 1))

    def has_bounds(self, bounds: Bounds) -> bool:
        """Whether the policy was made for these bounds."""
        return torch.equal(self.low, bounds.low) and torch.equal(self.high, bounds.high)

    def cost(self, situation: Situation) -> int:
        if situation.valid or len(situation.state) != self.features:
            raise UserError(
                f"This policy takes {self.features} numbers and has continuous actions, which "
                f"does not fit the state {situation.text[:80]!r}. Name another model.name."
            )
        return 1

    def any_decision(self, situation: Situation) -> Decision:
        return Decision(situation, [0.0] * self.actions)

    def distribution_size(self, situation: Situation) -> int:
        return 2 * self.actions

    def collate(self, decisions: Sequence[Decision], device: torch.device) -> ChoiceMicrobatch:
        inputs = self._encode([decision.situation for decision in decisions], device)
        actions = torch.tensor([decision.action for decision in decisions])
        actions = actions.to(device, non_blocking=device.type != "cpu")
        no_choices = actions.new_zeros((len(decisions), 0), dtype=torch.bool)
        return ChoiceMicrobatch(inputs, no_choices, actions)

    def forward(
        self, batch: ChoiceMicrobatch, values_only: bool = False, entropy: Entropy = Entropy.MEASURE
    ) -> ModelOutputs:
        unit_means, values = self._logits_and_values(batch, values_only)
        if values_only:
            return ModelOutputs(values=values[:, None])
        means = self.center + self.scale * unit_means
        # Raising a density to the power 1 / temperature multiplies its variance by the temperature.
        stds = self.scale * self.log_std.exp() * self.temperature**0.5
        distributions = torch.cat([means, stds.expand_as(means)], -1)
        return ModelOutputs(
            logprobs=self.logprobs_of(distributions, batch.actions)[:, None],
            entropy=_normal(distributions).entropy().sum(-1, keepdim=True),
            values=values[:, None],
            choices=distributions[:, None],
        )

    @classmethod
    def sample(
        cls, distributions: Tensor, generator: torch.Generator, temperature: float
    ) -> tuple[Tensor, Tensor]:
        means, stds = distributions.chunk(2, -1)
        noise = torch.randn(means.shape, generator=generator)
        actions = means + stds * temperature**0.5 * noise
        return actions, cls.logprobs_of(distributions, actions)

    @staticmethod
    def logprobs_of(distributions: Tensor, actions: Tensor) -> Tensor:
        return _normal(distributions).log_prob(actions).sum(-1)

    @staticmethod
    def exact_kl(distributions: Tensor, ref_distributions: Tensor, direction: str) -> Tensor:
        policy = _normal(distributions)
        reference = _normal(ref_distributions)
        if direction == "reverse":
            return kl_divergence(policy, reference).sum(-1)
        return kl_divergence(reference, policy).sum(-1)

    @staticmethod
    def metrics(distributions: Tensor) -> dict[str, float]:
        return {"policy/std": _normal(distributions).stddev.mean().item()}

    def probabilities(
        self, state: Any, choices: Any = None, question: str = "", mask: Any = None
    ) -> list[float]:
        raise UserError("This policy has continuous actions, not choices. Call its `act(state)`.")

    @torch.no_grad()
    def act(self, state: Any) -> np.ndarray:
        """Return the likeliest action, which is what evaluation takes by default.

        Args:
            state: The observation, as a flat list of numbers.

        Returns:
            An array in the shape of the environment's `Box`, and within its bounds.

        Example:
            `observation, reward, *_ = env.step(policy.act(observation))`
        """
        situation = Situation.continuous(state)
        self.cost(situation)
        batch = self.collate([self.any_decision(situation)], self.low.device)
        means = _normal(self(batch).choices).mean
        return means.reshape(self.low.shape).clamp(self.low, self.high).cpu().numpy()


def _normal(distributions: Tensor) -> Normal:
    means, stds = distributions.chunk(2, -1)
    return Normal(means, stds, validate_args=False)  # validation would wait for the GPU
