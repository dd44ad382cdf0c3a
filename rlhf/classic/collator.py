"""Split decisions over the ranks and into microbatches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf.classic.networks import ChoiceMicrobatch, ChoicePolicy
from rlhf.classic.situation import Decision, Situation
from rlhf.models.microbatch import ModelOutputs
from rlhf.training.microbatches import MicrobatchRunner, share_out


@dataclass(kw_only=True)
class ChoiceMicrobatchRunner(MicrobatchRunner):
    reader: ChoicePolicy

    def _plan(self, episodes: Sequence[Any], rows: list[int]) -> list[list[list[int]]]:
        costs = {row: self.reader.cost(episodes[row].situation) for row in rows}

        def split(share: list[int]) -> list[list[int]]:
            runs: list[list[int]] = []
            used = self.token_budget
            for row in share:
                if used + costs[row] > self.token_budget:
                    runs.append([])
                    used = 0
                runs[-1].append(row)
                used += costs[row]
            return runs

        return share_out(rows, list(costs.values()), self.world.size, split)

    def _microbatch(self, episodes: Sequence[Any], run: list[int]) -> ChoiceMicrobatch:
        chosen = [episodes[row] for row in run or [0]]
        return self.reader.read(
            [d.situation for d in chosen], [d.action for d in chosen], self.world.device
        )

    def distributions(
        self, model: Callable[..., ModelOutputs], situations: Sequence[Situation]
    ) -> tuple[Tensor, Tensor]:
        """Collective: log-probabilities (N, K), -inf where there is no valid choice, and values (N,), on every host."""
        decisions = [
            Decision.at(situation, situation.valid.index(True)) for situation in situations
        ]
        width = max(len(situation.valid) for situation in situations)
        table = torch.zeros(len(situations), 1 + width)
        for run, scores in self.outputs(
            model, decisions, list(range(len(decisions))), interruptible=True
        ):
            assert scores.choices is not None
            assert scores.values is not None
            found = torch.cat([scores.values, scores.choices[:, 0]], 1).to(table)
            table[run] = torch.nn.functional.pad(
                found, (0, 1 + width - found.shape[1]), value=-torch.inf
            )
        table = self.world.sum(table)
        return table[:, 1:], table[:, 0]
