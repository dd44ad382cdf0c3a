"""The record that advantages and losses read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """B responses padded to T positions, which are counted from each response's first token.

    Only `entropy` carries a gradient. A field that the run has no use for holds zeros, as
    `old_values` does without a critic.

    Attributes:
        mask: True at the tokens to train on, (B, T).
        groups: An id that the responses to one prompt share, (B,).
        scored: False for a response to which the reward did not apply, (B,).
        baselines: The greedy response's score or V*, if the advantage needs one, (B,).
        rewards: Each token's KL shaping, plus the score on the last token, (B, T). Padding is 0.
        sampler_logprobs: The log-probs under the weights that sampled the tokens, (B, T).
        old_logprobs: The log-probs under the policy at the start of this step's update, (B, T).
        ref_logprobs: The log-probs under the reference, (B, T).
        ref_choices: A choice policy's whole reference distribution over K choices, (B, 1, K).
        episode_shares: If a row is one step of an episode, that episode's length divided by its
            limit, (B,).
        old_values: The critic's value of the state before each token, (B, T).
        advantages: What the `Advantage` returned, (B, T).
        returns: The critic's targets, (B, T).
        prepared: What `Loss.prepare` returned, (B,), (B, T) or (B, 1, K).
        term_scores: The score of each of the reward's K terms, if the advantage needs them,
            (B, 1, K). What an environment paid is a term too.
        term_weights: The weight of each term, which is 0 where it does not apply, (B, 1, K).
        tokens: The ids of the responses' tokens, with any observations among them, (B, T).
        entropy: The policy's entropy at each token, for a loss that `needs_entropy`, (B, T).
        columns: Each column of the data by name, as a list of B values. Do not change them.
        step: The step of the run, counted from 1.
        ages: With `rollout.carry_over`, how many updates ago each token was drawn, (B, T).

    Examples:
        >>> batch = Batch.of(torch.ones(1, 2), rewards=torch.tensor([[0.0, 1.0]]))
        >>> batch.rewards.sum(-1)
        tensor([1.])
    """

    mask: Tensor
    groups: Tensor
    scored: Tensor
    baselines: Tensor
    rewards: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor
    ref_logprobs: Tensor
    ref_choices: Tensor
    episode_shares: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor
    prepared: Tensor
    term_scores: Tensor = field(default_factory=lambda: torch.zeros(0))
    term_weights: Tensor = field(default_factory=lambda: torch.zeros(0))
    tokens: Tensor = field(default_factory=lambda: torch.zeros(0))
    entropy: Tensor = field(default_factory=lambda: torch.zeros(0))
    columns: Mapping[str, list[Any]] = field(default_factory=dict)
    step: int = 0
    ages: Tensor = field(default_factory=lambda: torch.zeros(0))

    def __post_init__(self) -> None:
        # Fields that may be left out must still have a row for each response.
        no_terms = (len(self.mask), 1, 0)
        for name, shape, dtype in [
            ("term_scores", no_terms, torch.float32),
            ("term_weights", no_terms, torch.float32),
            ("tokens", self.mask.shape, torch.long),
            ("entropy", self.mask.shape, torch.float32),
            ("ages", self.mask.shape, torch.float32),
        ]:
            if isinstance(given := getattr(self, name), Tensor) and given.shape == (0,):
                object.__setattr__(self, name, self.mask.new_zeros(shape, dtype=dtype))

    @classmethod
    def of(cls, mask: Tensor, **given: Any) -> "Batch":
        """Make a batch from only some of its fields.

        Args:
            mask: True or 1 at the tokens to train on, (B, T).
            **given: Any other fields.

        Returns:
            A batch. Unless they are given, each response is scored and alone in its group, and
            the other fields are zero.

        Examples:
            >>> Batch.of(torch.ones(3, 5)).groups
            tensor([0, 1, 2])
        """
        size = len(mask)
        device = mask.device
        zeros = torch.zeros(mask.shape, device=device)
        defaults: dict[str, Any] = {entry.name: zeros for entry in fields(cls)}
        defaults.update(
            mask=mask.bool(),
            groups=torch.arange(size, device=device),
            scored=torch.ones(size, dtype=torch.bool, device=device),
            episode_shares=torch.zeros(size, device=device),
            baselines=torch.zeros(size, device=device),
            term_scores=torch.zeros(size, 1, 0, device=device),
            term_weights=torch.zeros(size, 1, 0, device=device),
            tokens=torch.zeros(mask.shape, dtype=torch.long, device=device),
            columns={},
            step=0,
        )
        return cls(**(defaults | given))

    def take(self, rows: list[int], width: int | None = None) -> "Batch":
        """Pick some of the responses.

        Args:
            rows: The indices of the responses.
            width: How many positions to keep. None keeps all of them.

        Returns:
            A batch of those responses, in the given order.

        Examples:
            >>> Batch.of(torch.ones(3, 5)).take([2, 0], width=4).mask.shape
            torch.Size([2, 4])
        """
        index = torch.tensor(rows, dtype=torch.long)
        taken: dict[str, Any] = {
            name: tensor[index, :width] if tensor.ndim == 2 else tensor[index]
            for name, tensor in self._tensors().items()
        }
        columns = {name: [values[row] for row in rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, **taken)

    def to(self, device: torch.device) -> "Batch":
        """Move the batch to a device.

        Args:
            device: The device. A copy to a GPU does not make the host wait.

        Returns:
            A batch with every field on that device.

        Examples:
            >>> Batch.of(torch.ones(3, 5)).to(torch.device("cpu")).mask.device.type
            'cpu'
        """
        non_blocking = device.type != "cpu"
        moved: dict[str, Any] = {
            name: tensor.to(device, non_blocking=non_blocking)
            for name, tensor in self._tensors().items()
        }
        return replace(self, **moved)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
