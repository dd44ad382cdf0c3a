"""The policy and the critic, as modules that score a microbatch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.errors import UserError
from rlhf.models.capabilities import Capabilities
from rlhf.models.head import (
    Entropy,
    TeacherTargets,
    chunked_divergence,
    chunked_logprobs,
    output_logits,
    output_logprobs,
    replayed_logprobs,
)
from rlhf.models.layouts.inputs import hidden_states
from rlhf.models.layouts.microbatch import Microbatch, ModelOutputs

# Inside the context that it returns, the module gives the outputs of the policy at step 0.
Reference = Callable[[], AbstractContextManager[nn.Module]]
# Makes a critic's head from the hidden size.
HeadClass = Callable[[int], nn.Module]
# The ridge critic keeps this many numbers of each state, however wide the model is.
STATE_WIDTH = 256


@dataclass(frozen=True)
class Trainable:
    """A network that learns.

    Attributes:
        module: The network itself. Call it to score without gradients.
        wrapped: The network as DDP or FSDP2 wraps it. Call it when gradients are wanted.
    """

    module: nn.Module
    wrapped: nn.Module


class ValueHead(nn.Linear):
    """Turns states (N, hidden) into values (N,). It starts at zero, and stays in float32."""

    def __init__(self, hidden_size: int, bias: bool = True) -> None:
        super().__init__(hidden_size, 1, bias)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.to(self.weight.dtype))[:, 0]


class OwnHead(nn.Module):
    """Runs a user's head in float32, from states (N, hidden) to values (N,)."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head.float().eval()

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            values = self.head(hidden.float())
        if values.shape not in ((len(hidden),), (len(hidden), 1)):
            raise UserError(
                f"{type(self.head).__name__} gave a tensor of shape {tuple(values.shape)} for "
                f"{len(hidden)} states. A critic's head must give one value for each."
            )
        return values.view(-1)


class PolicyNetwork(nn.Module):
    """A causal language model, with the critic's head if the critic shares its trunk.

    Args:
        model: The Hugging Face model.
        capabilities: What `enable_fast_paths` found for it.
        temperature: Divides the logits, as it does in sampling.
        head_chunk_size: The most tokens whose logits exist at once.
        value_head: The head of a shared critic.
        critic_trains_trunk: Whether the value loss reaches `model` too.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        capabilities: Capabilities,
        temperature: float,
        head_chunk_size: int,
        value_head: nn.Module | None = None,
        critic_trains_trunk: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head
        self.capabilities = capabilities
        self.temperature = temperature
        self.head_chunk_size = head_chunk_size
        self.critic_trains_trunk = critic_trains_trunk

    def forward(
        self,
        batch: Microbatch,
        values_only: bool = False,
        entropy: Entropy = Entropy.SKIP,
        teacher: TeacherTargets | None = None,
        with_states: bool = False,
    ) -> ModelOutputs:
        """Score the microbatch's actions, and measure the divergence from any `teacher`.

        With `values_only`, only the value head is trained. `with_states` is for the ridge critic.
        """
        with torch.set_grad_enabled(torch.is_grad_enabled() and not values_only):
            hidden, logits = self._run_model(batch, with_states)

        values = states = None
        if with_states:
            assert hidden is not None
            states = fold(F.layer_norm(hidden.float(), hidden.shape[1:]), STATE_WIDTH)
        if self.value_head is not None:
            assert hidden is not None
            critic_input = hidden if self.critic_trains_trunk else hidden.detach()
            values = batch.to_grid(self.value_head(critic_input))
        if values_only:
            return ModelOutputs(values=values, states=states)

        settings = (batch.targets, self.temperature, self.head_chunk_size, entropy)
        # The model has given either its logits, or the states from which its head makes them.
        head = partial(output_logits, self.model) if logits is None else torch.clone
        inputs = hidden if logits is None else logits
        assert inputs is not None
        if batch.kept_sets is not None:  # A kept set lies within its action's mask.
            logprobs, entropies = replayed_logprobs(head, inputs, batch.kept_sets, *settings)
        elif logits is None and batch.masks is None:
            logprobs, entropies = output_logprobs(self.model, inputs, *settings)
        else:
            logprobs, entropies = chunked_logprobs(head, inputs, *settings, batch.masks)
        outputs = ModelOutputs(batch.to_grid(logprobs), batch.to_grid(entropies), values)
        outputs = outputs._replace(states=states)
        if teacher is None:
            return outputs
        divergence = chunked_divergence(
            head, inputs, teacher, self.temperature, self.head_chunk_size, batch.masks
        )
        return outputs._replace(divergence=batch.to_grid(divergence))

    def head_inputs(self, batch: Microbatch) -> Tensor:
        """Return the states that predict the actions, or logits if the head cannot be chunked."""
        hidden, logits = self._run_model(batch)
        inputs = hidden if logits is None else logits
        assert inputs is not None
        return inputs

    def logits(self, batch: Microbatch) -> Tensor:
        """Return the logits (N, vocabulary) that predict a few actions, before the temperature."""
        hidden, logits = self._run_model(batch)
        if logits is not None:
            return logits
        assert hidden is not None
        return output_logits(self.model, hidden)

    def _run_model(
        self, batch: Microbatch, needs_hidden: bool = False
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the states (N, hidden) and logits (N, vocabulary) that predict the actions.

        The logits are None if they can be made later from the states, a chunk at a time.
        """
        if self.capabilities.chunked_head:
            return hidden_states(self.model, batch.inputs).flatten(0, 1)[batch.predictors], None
        needs_hidden = needs_hidden or self.value_head is not None
        output = self.model(**batch.inputs.as_kwargs(), output_hidden_states=needs_hidden)
        hidden = output.hidden_states[-1].flatten(0, 1)[batch.predictors] if needs_hidden else None
        return hidden, output.logits.flatten(0, 1)[batch.predictors]


class Critic(nn.Module):
    """A trunk of its own under a value head. A reward model is trained in this form too."""

    def __init__(
        self, model: PreTrainedModel, capabilities: Capabilities, value_head: nn.Module
    ) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head
        self.capabilities = capabilities

    def forward(self, batch: Microbatch) -> ModelOutputs:
        """Return the value of the state before each action."""
        hidden = hidden_states(self.model, batch.inputs).flatten(0, 1)[batch.predictors]
        return ModelOutputs(values=batch.to_grid(self.value_head(hidden)))


def fold(states: Tensor, width: int) -> Tensor:
    """Narrow states (N, K) to at most `width`, by adding up the columns that lie that far apart."""
    if states.shape[1] <= width:
        return states
    pieces = F.pad(states, (0, -states.shape[1] % width)).unflatten(1, (-1, width))
    return pieces.sum(1) / pieces.shape[1] ** 0.5


def trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that learn, by name."""
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
