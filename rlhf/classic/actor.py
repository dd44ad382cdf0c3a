"""Run a choice policy over situations, with the work shared among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlhf.classic.networks import ChoiceMicrobatch, ChoicePolicy
from rlhf.classic.situation import Decision, Situation
from rlhf.core.microbatches import MicrobatchRunner
from rlhf.distributed.world import World
from rlhf.errors import RunError


@dataclass(frozen=True)
class DecisionCollator:
    """The `Collator` of decisions. The policy says what each costs, and how to encode it.

    Attributes:
        example: Any situation that the policy can read, for a rank that has no rows.
    """

    policy: ChoicePolicy
    example: Situation
    token_budget: int
    device: torch.device

    def costs(self, samples: Sequence[Decision], rows: list[int]) -> dict[int, int]:
        return {row: self.policy.cost(samples[row].situation) for row in rows}

    def split(self, samples: Sequence[Decision], rows: list[int]) -> list[list[int]]:
        parts: list[list[int]] = []
        used = 0
        for row, cost in self.costs(samples, rows).items():
            if parts and used + cost <= self.token_budget:
                parts[-1].append(row)
                used += cost
            else:
                parts.append([row])
                used = cost
        return parts

    def collate(self, samples: Sequence[Decision], rows: list[int]) -> ChoiceMicrobatch:
        decisions = [samples[row] for row in rows]
        filler = self.policy.any_decision(self.example)
        return self.policy.collate(decisions or [filler], self.device)

    def width(self, sample: Decision) -> int:
        return 1


@dataclass
class Actor:
    """Every rank must call each method with the same situations, and gets all the results."""

    policy: ChoicePolicy
    runner: MicrobatchRunner[Decision]
    world: World

    def act(
        self, situations: list[Situation], seed: int, temperature: float | None = None
    ) -> list[Decision]:
        """Choose an action in each situation, by default at the policy's own temperature."""
        distributions, values = self.score(situations)
        if distributions.isnan().any():
            raise RunError(
                "The policy's scores are not finite. "
                "Resume from an earlier checkpoint at a lower optim.lr."
            )
        # The distributions are at the policy's own temperature already.
        further = 1.0 if temperature is None else temperature / self.policy.temperature
        generator = torch.Generator().manual_seed(seed)
        actions, logprobs = self.policy.sample(distributions, generator, further)
        columns = (actions.tolist(), logprobs.tolist(), distributions.tolist(), values.tolist())
        return [Decision(*fields) for fields in zip(situations, *columns, strict=True)]

    def score(
        self, situations: Sequence[Situation], model: nn.Module | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return distributions (N, K), which are -inf at invalid choices, and values (N,).

        They are the policy's, unless another `model` is given.
        """
        decisions = [self.policy.any_decision(situation) for situation in situations]
        width = max(map(self.policy.distribution_size, situations))
        table = torch.zeros(len(situations), 1 + width)
        local_rows = self.runner.deal(decisions)
        for rows, outputs in self.runner.infer(model or self.policy, decisions, local_rows):
            assert outputs.choices is not None
            assert outputs.values is not None
            missing_choices = width - outputs.choices.shape[-1]
            logprobs = F.pad(outputs.choices[:, 0], (0, missing_choices), value=-torch.inf)
            table[rows] = torch.cat([outputs.values, logprobs], 1).to(table)
        table = self.world.sum(table)
        return table[:, 1:], table[:, 0]
