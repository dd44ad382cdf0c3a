"""Everything that one forward pass of a Hugging Face model is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.models.layouts.attention import Layout


@dataclass(frozen=True)
class ModelInput:
    """The arguments of a forward pass.

    Attributes:
        input_ids: (batch, tokens).
        position_ids: (batch, tokens), or None to count from 0.
        layout: Which tokens attend to which, or None for the model's own causal attention.
    """

    input_ids: Tensor
    position_ids: Tensor | None = None
    layout: Layout | None = None

    def as_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments of the model's forward call."""
        kwargs: dict[str, Any] = {"input_ids": self.input_ids, "use_cache": False}
        if self.position_ids is not None:
            kwargs["position_ids"] = self.position_ids
        if self.layout is not None:
            kwargs["layout"] = self.layout
        return kwargs


def hidden_states(model: PreTrainedModel, inputs: ModelInput) -> Tensor:
    """Run the model without its head, and return the last states, (batch, tokens, hidden)."""
    return model.base_model(**inputs.as_kwargs()).last_hidden_state


def to_device(integers: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Copy integers to the device, without waiting for the work that is queued there."""
    return torch.tensor(integers, dtype=torch.long).to(device, non_blocking=device.type != "cpu")
