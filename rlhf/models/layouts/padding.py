"""Sequences of unequal length as the rows of a batch, for models that cannot be packed."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.models.layouts.inputs import ModelInput, to_device

# A batch ends where its next row would be more than this share of padding.
_MAX_PADDING = 0.3


class PaddedRows:
    """Sequences with padding after them, which a causal model needs no mask to ignore.

    Attributes:
        tokens: (B, T) token ids.
        paths: `paths[i][t]` is where token t of sequence i lies in the flattened `tokens`.
    """

    def __init__(self, sequences: Sequence[list[int]], device: torch.device) -> None:
        width = max(map(len, sequences))
        self.tokens = to_device([row + [0] * (width - len(row)) for row in sequences], device)
        self.paths = [
            list(range(index * width, index * width + len(row)))
            for index, row in enumerate(sequences)
        ]

    def as_input(self) -> ModelInput:
        """Return the input of a forward pass over these rows."""
        return ModelInput(self.tokens)


def split_by_length(lengths: dict[int, int], budget: int) -> list[list[int]]:
    """Group rows of similar length into batches of at most `budget` tokens, padding included.

    A row that is longer than the budget gets a batch of its own.
    """
    batches: list[list[int]] = []
    width = 0
    for row in sorted(lengths, key=lengths.__getitem__, reverse=True):
        has_room = batches and (len(batches[-1]) + 1) * width <= budget
        if has_room and lengths[row] >= (1 - _MAX_PADDING) * width:
            batches[-1].append(row)
        else:
            batches.append([row])
            width = lengths[row]
    return batches


def _cache_name(model: PreTrainedModel) -> str:
    """Return what the model calls its cache, which depends on the release of transformers."""
    parameters = inspect.signature(type(model).forward).parameters
    old_names = [name for name in ("cache_params", "past_key_values") if name in parameters]
    return "cache" if "cache" in parameters or not old_names else old_names[0]


class PaddedDecoder:
    """Continues prompts of unequal length through the model's own attention and cache.

    The padding goes before each prompt, and is masked.

    Attributes:
        logits: (rows, vocabulary), for each row's next token.
    """

    def __init__(
        self, model: PreTrainedModel, prompts: Sequence[list[int]], device: torch.device
    ) -> None:
        width = max(map(len, prompts))
        tokens = to_device([[0] * (width - len(prompt)) + prompt for prompt in prompts], device)
        lengths = to_device([len(prompt) for prompt in prompts], device)
        positions = torch.arange(width, device=device) - (width - lengths[:, None])
        self._model = model
        self._cache: Any = None
        self._cache_name = _cache_name(model)
        self.logits: Tensor
        self._mask = (positions >= 0).long()
        self._run(tokens, positions.clamp(min=0), self._mask)

    def select(self, rows: list[int]) -> None:
        """Go on with these rows alone. A row that is named twice is copied."""
        indices = to_device(rows, self._mask.device)
        self._cache.reorder_cache(indices)
        self._mask = self._mask[indices]
        self.logits = self.logits[indices]

    def step(self, tokens: Tensor) -> None:
        """Add a token (rows,) to each row."""
        positions = self._mask.sum(1, keepdim=True)
        self._mask = torch.cat([self._mask, self._mask[:, -1:]], 1)
        # A model without attention has no old token to mask, and would misread the mask.
        has_attention = not all(self._cache.is_linear)
        self._run(tokens[:, None], positions, self._mask if has_attention else None)

    def _run(self, tokens: Tensor, positions: Tensor, mask: Tensor | None) -> None:
        output = self._model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self._cache_name: self._cache},
        )
        self._cache = output[self._cache_name]
        self.logits = output.logits[:, -1]
