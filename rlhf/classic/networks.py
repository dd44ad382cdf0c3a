"""The two choice policies. N counts situations, and K the choices of the one with the most."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.algorithms.kl import exact_entropy
from rlhf.classic.situation import Situation
from rlhf.errors import UserError
from rlhf.models.head import tempered_logprobs
from rlhf.models.microbatch import ModelOutputs
from rlhf.models.actor_critic import ValueHead
from rlhf.models.packing import to_device


@dataclass
class ChoiceMicrobatch:
    inputs: dict[str, Tensor]
    valid: Tensor  # (N, K)
    actions: Tensor  # (N,)
    width = 1


class ChoicePolicy(nn.Module, ABC):
    """`value_head` is the critic. All other weights are the policy's."""

    value_head: nn.Module
    temperature = 1.0

    @abstractmethod
    def cost(self, situation: Situation) -> int:
        """In tokens; a numeric state counts as one. Refuses a situation that this policy cannot read."""

    @abstractmethod
    def _inputs(
        self, situations: Sequence[Situation], device: torch.device
    ) -> dict[str, Tensor]: ...

    @abstractmethod
    def _outputs(self, batch: ChoiceMicrobatch, trains_policy: bool) -> tuple[Tensor, Tensor]:
        """Logits (N, K) and values (N,)."""

    def read(
        self, situations: Sequence[Situation], actions: list[int], device: torch.device
    ) -> ChoiceMicrobatch:
        width = max(len(situation.valid) for situation in situations)
        valid = to_device(
            [[*s.valid, *[False] * (width - len(s.valid))] for s in situations], device
        ).bool()
        return ChoiceMicrobatch(self._inputs(situations, device), valid, to_device(actions, device))

    def forward(
        self, batch: ChoiceMicrobatch, logprobs: bool = True, entropy_gradient: bool | None = None
    ) -> ModelOutputs:
        """Without `logprobs`, only the critic gets a gradient."""
        logits, values = self._outputs(batch, logprobs)
        if not logprobs:
            return ModelOutputs(values=values[:, None])
        choices = tempered_logprobs(logits.masked_fill(~batch.valid, -torch.inf), self.temperature)
        picked = choices.gather(1, batch.actions[:, None])
        entropy = exact_entropy(choices if entropy_gradient else choices.detach())
        return ModelOutputs(picked, entropy[:, None], values[:, None], choices[:, None])

    @torch.no_grad()
    def probabilities(
        self, state: Any, choices: Any = None, question: str = "", mask: Any = None
    ) -> list[float]:
        """One for each choice, and 0 where `mask` is false. A numeric state needs no `choices`."""
        situation = Situation.of(
            state, question, getattr(self, "actions", None) if choices is None else choices, mask
        )
        self.cost(situation)
        return (
            self(self.read([situation], [0], next(self.parameters()).device))
            .choices[0, 0]
            .exp()
            .tolist()
        )


class MlpPolicy(ChoicePolicy):
    """Two small networks, initialised as is usual for PPO."""

    def __init__(self, features: int, actions: int, hidden: list[int]) -> None:
        super().__init__()
        self.features, self.actions, self.hidden = features, actions, hidden
        self.actor, self.value_head = self._network(actions, 0.01), self._network(1, 1.0)

    def _network(self, outputs: int, last_gain: float) -> nn.Sequential:
        linears = [
            nn.Linear(*sizes)
            for sizes in itertools.pairwise([self.features, *self.hidden, outputs])
        ]
        for linear in linears:
            nn.init.orthogonal_(linear.weight, last_gain if linear is linears[-1] else 2**0.5)
            nn.init.zeros_(linear.bias)
        return nn.Sequential(*[layer for linear in linears for layer in (linear, nn.Tanh())][:-1])

    def cost(self, situation: Situation) -> int:
        if situation.choices or (len(situation.state), len(situation.valid)) != (
            self.features,
            self.actions,
        ):
            raise UserError(
                f"This policy takes {self.features} numbers and has {self.actions} actions, which does not fit the "
                f"state {situation.text[:80]!r} with {len(situation.valid)}. For text, set model.name to an encoder."
            )
        return 1

    def _inputs(self, situations: Sequence[Situation], device: torch.device) -> dict[str, Tensor]:
        return {
            "states": torch.tensor([s.state for s in situations]).to(
                device, non_blocking=device.type != "cpu"
            )
        }

    def _outputs(self, batch: ChoiceMicrobatch, trains_policy: bool) -> tuple[Tensor, Tensor]:
        states = batch.inputs["states"]
        with torch.autocast(states.device.type, enabled=False):  # too small to gain from bf16
            return self.actor(states), self.value_head(states)[:, 0]


class EncoderPolicy(ChoicePolicy):
    """Reads the state with each choice as a pair of its own, so no score depends on the other choices or their order.

    A choice's score, and the value of the state alone, come from the first token.
    """

    def __init__(self, encoder: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.encoder, self.tokenizer, self.critic_trains_trunk = encoder, tokenizer, False
        self.score_head, self.value_head = (
            ValueHead(encoder.config.hidden_size, bias) for bias in (False, True)
        )
        nn.init.normal_(self.score_head.weight, std=0.02)
        if getattr(encoder, "pooler", None) is not None:
            encoder.pooler.requires_grad_(False)
        self._limit = min(
            tokenizer.model_max_length, getattr(encoder.config, "max_position_embeddings", 10**9)
        )

    def cost(self, situation: Situation) -> int:
        if not situation.choices:
            raise UserError(
                "The state is numbers, and an encoder reads text. Set model.name=builtin:mlp."
            )
        sizes = [len(sequence["input_ids"]) for sequence in _encoded(self.tokenizer, situation)]
        if max(sizes) > self._limit:
            raise UserError(
                f"The state {situation.text[:80]!r} with one of its choices is {max(sizes)} tokens, and the encoder "
                f"takes {self._limit}. Shorten them, or choose another model.name."
            )
        return max(sizes) * len(sizes)

    def _inputs(self, situations: Sequence[Situation], device: torch.device) -> dict[str, Tensor]:
        """Each situation's state, then all the valid pairs."""
        encoded = [_encoded(self.tokenizer, situation) for situation in situations]
        sequences = [own[0] for own in encoded] + [pair for own in encoded for pair in own[1:]]
        padded = self.tokenizer.pad(sequences, padding_side="right", return_attention_mask=True)
        return {name: to_device(rows, device) for name, rows in padded.items()}

    def _outputs(self, batch: ChoiceMicrobatch, trains_policy: bool) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(trains_policy and torch.is_grad_enabled()):
            first = self.encoder(**batch.inputs).last_hidden_state[:, 0]
        states, scores = first[: len(batch.valid)], self.score_head(first[len(batch.valid) :])
        logits = scores.new_zeros(batch.valid.shape).masked_scatter(batch.valid, scores)
        return logits, self.value_head(states if self.critic_trains_trunk else states.detach())


@functools.lru_cache(maxsize=4096)
def _encoded(
    tokenizer: PreTrainedTokenizerBase, situation: Situation
) -> list[dict[str, list[int]]]:
    pairs = [
        (situation.text, choice)
        for choice in itertools.compress(situation.choices, situation.valid)
    ]
    return [
        dict(tokenizer(*texts, split_special_tokens=True, verbose=False))
        for texts in [(situation.text,), *pairs]
    ]
