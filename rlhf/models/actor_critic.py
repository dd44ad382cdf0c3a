"""The policy and the critic: modules that score a microbatch. On the plain path, a microbatch is one episode."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlhf.models.capabilities import hidden_states, is_fast
from rlhf.models.head import chunked_logprobs, output_logprobs
from rlhf.models.microbatch import Microbatch, ModelOutputs


class ValueHead(nn.Linear):
    """Starts at zero, and stays in float32 under autocast."""

    def __init__(self, hidden_size: int, bias: bool = True) -> None:
        super().__init__(hidden_size, 1, bias)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return super().forward(hidden.to(self.weight.dtype))[:, 0]


class Policy(nn.Module):
    """A causal language model, and the critic's head if that shares its trunk."""

    def __init__(
        self,
        model: PreTrainedModel,
        temperature: float,
        head_rows: int,
        value_head: ValueHead | None = None,
        critic_trains_trunk: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head
        self.temperature = temperature
        self.head_rows = head_rows
        self.critic_trains_trunk = critic_trains_trunk

    def forward(
        self, batch: Microbatch, logprobs: bool = True, entropy_gradient: bool | None = None
    ) -> ModelOutputs:
        """Without `logprobs`, only the value head gets a gradient. For the entropy, see `chunked_logprobs`."""
        pack, has_values = batch.pack, self.value_head is not None
        with torch.set_grad_enabled(logprobs and torch.is_grad_enabled()):
            if is_fast(self.model):
                hidden = hidden_states(self.model, pack.tokens, pack.positions, pack)[
                    0, batch.sources
                ]
                score, head_input = partial(output_logprobs, self.model), hidden
            else:
                output = self.model(
                    input_ids=pack.tokens, use_cache=False, output_hidden_states=has_values
                )
                score, head_input = (
                    partial(chunked_logprobs, torch.clone),
                    output.logits[0, batch.sources],
                )
                hidden = output.hidden_states[-1][0, batch.sources] if has_values else head_input
        values = None
        if self.value_head is not None:
            values = batch.to_grid(
                self.value_head(hidden if self.critic_trains_trunk else hidden.detach())
            )
        if not logprobs:
            return ModelOutputs(values=values)
        picked, entropy = score(
            head_input, batch.targets, self.temperature, self.head_rows, entropy_gradient
        )
        return ModelOutputs(batch.to_grid(picked), batch.to_grid(entropy), values)


class Critic(nn.Module):
    """A trunk of its own under a value head."""

    def __init__(self, model: PreTrainedModel, value_head: ValueHead) -> None:
        super().__init__()
        self.model = model
        self.value_head = value_head

    def forward(self, batch: Microbatch) -> ModelOutputs:
        pack = batch.pack
        if is_fast(self.model):
            hidden = hidden_states(self.model, pack.tokens, pack.positions, pack)
        else:
            hidden = self.model(input_ids=pack.tokens, use_cache=False).last_hidden_state
        return ModelOutputs(values=batch.to_grid(self.value_head(hidden[0, batch.sources])))
