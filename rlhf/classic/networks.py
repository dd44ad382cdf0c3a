"""The policies over choices. N counts situations, and K the choices of the one with the most."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlhf.algorithms.kl import exact_entropy, exact_kl
from rlhf.classic.situation import Decision, Situation
from rlhf.errors import UserError
from rlhf.inference.sampling import choose_tokens
from rlhf.models.actor_critic import ValueHead
from rlhf.models.head import Entropy, tempered_logprobs
from rlhf.models.layouts.inputs import to_device
from rlhf.models.layouts.microbatch import ModelOutputs


@dataclass
class ChoiceMicrobatch:
    """The decisions of one forward pass."""

    inputs: dict[str, Tensor]
    valid: Tensor  # (N, K)
    actions: Tensor  # (N,), or (N, D) if they are continuous

    width: ClassVar[int] = 1


class ChoicePolicy(nn.Module, ABC):
    """Gives each valid choice a probability. `value_head` is its critic."""

    value_head: nn.Module
    temperature = 1.0

    @abstractmethod
    def cost(self, situation: Situation) -> int:
        """Return a situation's size in tokens, or refuse one that this policy cannot read."""

    @abstractmethod
    def _encode(self, situations: Sequence[Situation], device: torch.device) -> dict[str, Tensor]:
        """Return the network's inputs."""

    @abstractmethod
    def _logits_and_values(
        self, batch: ChoiceMicrobatch, values_only: bool
    ) -> tuple[Tensor, Tensor]:
        """Return logits (N, K) and values (N,)."""

    def any_decision(self, situation: Situation) -> Decision:
        """Return a valid decision, for a forward pass whose action does not matter."""
        return Decision(situation, situation.valid.index(True))

    def distribution_size(self, situation: Situation) -> int:
        """Return how many numbers describe the distribution of actions in a situation."""
        return len(situation.valid)

    @classmethod
    def sample(
        cls, distributions: Tensor, generator: torch.Generator, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Draw from `distributions` (N, K), and return the actions and their log-probabilities."""
        uniforms = torch.rand(len(distributions), generator=generator)
        return choose_tokens(distributions, uniforms, temperature)

    @staticmethod
    def logprobs_of(distributions: Tensor, actions: Tensor) -> Tensor:
        """Return each action's log-probability (N,) under its row of `distributions` (N, K)."""
        return distributions.gather(1, actions[:, None])[:, 0]

    @staticmethod
    def exact_kl(distributions: Tensor, ref_distributions: Tensor, direction: str) -> Tensor:
        """Return the KL divergence (...) between distributions (..., K), in a named direction."""
        return exact_kl(distributions, ref_distributions, direction)

    @staticmethod
    def metrics(distributions: Tensor) -> dict[str, float]:
        """Return what is logged about the `distributions` (N, K) that a rollout was drawn from."""
        return {}

    def collate(self, decisions: Sequence[Decision], device: torch.device) -> ChoiceMicrobatch:
        """Return the input of a forward pass."""
        situations = [decision.situation for decision in decisions]
        width = max(len(situation.valid) for situation in situations)
        valid = [list(s.valid) + [False] * (width - len(s.valid)) for s in situations]
        actions = [decision.action for decision in decisions]
        return ChoiceMicrobatch(
            self._encode(situations, device),
            to_device(valid, device).bool(),
            to_device(actions, device),
        )

    def forward(
        self, batch: ChoiceMicrobatch, values_only: bool = False, entropy: Entropy = Entropy.MEASURE
    ) -> ModelOutputs:
        """Score the actions. With `values_only`, only the critic gets a gradient."""
        logits, values = self._logits_and_values(batch, values_only)
        if values_only:
            return ModelOutputs(values=values[:, None])
        logits = logits.masked_fill(~batch.valid, -torch.inf)
        distribution = tempered_logprobs(logits, self.temperature)
        entropies = exact_entropy(
            distribution if entropy is Entropy.TRAIN else distribution.detach()
        )
        return ModelOutputs(
            logprobs=self.logprobs_of(distribution, batch.actions)[:, None],
            entropy=entropies[:, None],
            values=values[:, None],
            choices=distribution[:, None],
        )

    @torch.no_grad()
    def probabilities(
        self, state: Any, choices: Any = None, question: str = "", mask: Any = None
    ) -> list[float]:
        """Return the probability of each choice.

        Args:
            state: Text, or a flat list of numbers.
            choices: The choices as texts. A numeric state needs none.
            question: Text that follows the state.
            mask: For each choice, whether it is valid. An invalid one gets 0.

        Example:
            `policy.probabilities("Get fish.", ["fresh cod", "roses"])` gives two numbers that
            add up to 1.
        """
        if choices is None:
            choices = getattr(self, "actions", None)
        situation = Situation.of(state, question, choices, mask)
        self.cost(situation)
        batch = self.collate([Decision(situation, 0)], next(self.parameters()).device)
        return self(batch).choices[0, 0].exp().tolist()


class MlpPolicy(ChoicePolicy):
    """Two small networks over a numeric state, initialised as is usual for PPO."""

    def __init__(self, features: int, actions: int, hidden: list[int]) -> None:
        super().__init__()
        self.features = features
        self.actions = actions
        self.hidden = hidden
        self.actor = _mlp([features, *hidden, actions], last_gain=0.01)
        self.value_head = _mlp([features, *hidden, 1], last_gain=1.0)

    def cost(self, situation: Situation) -> int:
        fits = len(situation.state) == self.features and len(situation.valid) == self.actions
        if situation.choices or not fits:
            raise UserError(
                f"This policy takes {self.features} numbers and has {self.actions} actions, which "
                f"does not fit the state {situation.text[:80]!r} with {len(situation.valid)}. "
                "For text, set model.name to an encoder."
            )
        return 1

    def _encode(self, situations: Sequence[Situation], device: torch.device) -> dict[str, Tensor]:
        states = torch.tensor([situation.state for situation in situations])
        return {"states": states.to(device, non_blocking=device.type != "cpu")}

    def _logits_and_values(
        self, batch: ChoiceMicrobatch, values_only: bool
    ) -> tuple[Tensor, Tensor]:
        states = batch.inputs["states"]
        with torch.autocast(states.device.type, enabled=False):  # too small to gain from bf16
            return self.actor(states), self.value_head(states)[:, 0]


def _mlp(widths: list[int], last_gain: float) -> nn.Sequential:
    linears = [nn.Linear(*sizes) for sizes in itertools.pairwise(widths)]
    layers: list[nn.Module] = []
    for linear in linears:
        is_last = linear is linears[-1]
        nn.init.orthogonal_(linear.weight, last_gain if is_last else 2**0.5)
        nn.init.zeros_(linear.bias)
        layers.append(linear)
        if not is_last:
            layers.append(nn.Tanh())
    return nn.Sequential(*layers)


class EncoderPolicy(ChoicePolicy):
    """A text encoder that reads the state with each choice, as a pair of its own.

    So no score depends on the other choices or on their order. A choice's score, and the value of
    the state alone, come from the first token.
    """

    def __init__(self, encoder: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.encoder = encoder
        self.tokenizer = tokenizer
        self.critic_trains_trunk = False
        self.score_head = ValueHead(encoder.config.hidden_size, bias=False)
        self.value_head = ValueHead(encoder.config.hidden_size)
        nn.init.normal_(self.score_head.weight, std=0.02)
        if getattr(encoder, "pooler", None) is not None:
            encoder.pooler.requires_grad_(False)
        context = getattr(encoder.config, "max_position_embeddings", tokenizer.model_max_length)
        self._max_tokens = min(tokenizer.model_max_length, context)

    def cost(self, situation: Situation) -> int:
        if not situation.choices:
            raise UserError(
                "The state is numbers, and an encoder reads text. Set model.name=builtin:mlp."
            )
        sequences = _tokenize(self.tokenizer, situation)
        longest = max(len(sequence["input_ids"]) for sequence in sequences)
        if longest > self._max_tokens:
            raise UserError(
                f"The state {situation.text[:80]!r} with one of its choices is {longest} tokens, "
                f"and the encoder takes {self._max_tokens}. Shorten them, or choose another "
                "model.name."
            )
        return longest * len(sequences)

    def _encode(self, situations: Sequence[Situation], device: torch.device) -> dict[str, Tensor]:
        """The rows are each situation's state, and then all the valid pairs."""
        states = []
        pairs = []
        for situation in situations:
            state, *its_pairs = _tokenize(self.tokenizer, situation)
            states.append(state)
            pairs += its_pairs
        padded = self.tokenizer.pad(
            states + pairs, padding_side="right", return_attention_mask=True
        )
        return {name: to_device(rows, device) for name, rows in padded.items()}

    def _logits_and_values(
        self, batch: ChoiceMicrobatch, values_only: bool
    ) -> tuple[Tensor, Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not values_only):
            first_tokens = self.encoder(**batch.inputs).last_hidden_state[:, 0]
        num_states = len(batch.valid)
        scores = self.score_head(first_tokens[num_states:])
        logits = scores.new_zeros(batch.valid.shape).masked_scatter(batch.valid, scores)
        states = first_tokens[:num_states]
        if not self.critic_trains_trunk:
            states = states.detach()
        return logits, self.value_head(states)


@functools.lru_cache(maxsize=4096)
def _tokenize(
    tokenizer: PreTrainedTokenizerBase, situation: Situation
) -> list[dict[str, list[int]]]:
    """Return the encoding of the state alone, and then of the state with each valid choice."""
    valid_choices = itertools.compress(situation.choices, situation.valid)
    texts = [(situation.text,), *((situation.text, choice) for choice in valid_choices)]
    return [dict(tokenizer(*parts, split_special_tokens=True, verbose=False)) for parts in texts]
