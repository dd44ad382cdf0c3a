"""One pack run by several ranks, by the method of DeepSpeed-Ulysses (arXiv 2309.14509).

Each rank runs the layers on a slice of the pack's tokens. Only attention needs them all, so around
it the ranks trade: each gets every token, for its own share of the heads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.data.episode import Episode
from rlhf.distributed.context import ContextGroup
from rlhf.models.layouts.attention import AttentionSpec, Layout
from rlhf.models.layouts.inputs import to_device
from rlhf.models.layouts.microbatch import Microbatch, ModelOutputs


@dataclass(frozen=True)
class HeadExchange:
    """The layout of one slice of a pack.

    Attributes:
        pack: The layout of the whole pack.
        num_tokens: The pack's length. Padding follows it, so that the slices are equally long.
    """

    pack: Layout
    num_tokens: int
    group: ContextGroup

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute the attention of this rank's slice. See `Layout.attend` for the shapes."""
        # Key heads are repeated until they divide among the ranks, as the query heads do.
        key_heads = key.shape[1]
        repeats = math.lcm(key_heads, self.group.size) // key_heads
        if repeats > 1:
            key = key.repeat_interleave(repeats, 1)
            value = value.repeat_interleave(repeats, 1)
        output = self.pack.attend(
            layer, self._all_tokens(query), self._all_tokens(key), self._all_tokens(value)
        )
        return self._all_heads(output, slice_length=query.shape[2])

    def _all_tokens(self, states: Tensor) -> Tensor:
        """Turn (1, heads, slice, dim) into (1, heads / ranks, tokens, dim)."""
        by_rank = self.group.all_to_all(states[0].unflatten(0, (self.group.size, -1)))
        return by_rank.transpose(0, 1).flatten(1, 2)[None, :, : self.num_tokens]

    def _all_heads(self, output: Tensor, slice_length: int) -> Tensor:
        """Turn (1, tokens, heads / ranks, dim) into (1, slice, heads, dim)."""
        padding = slice_length * self.group.size - self.num_tokens
        padded = F.pad(output[0], (0, 0, 0, 0, 0, padding))
        by_rank = self.group.all_to_all(padded.unflatten(0, (self.group.size, -1)))
        return by_rank.transpose(0, 1).flatten(1, 2)[None]


class MicrobatchSlice:
    """This rank's slice of a pack that holds episodes of each rank in its group.

    A model reads it like a `Microbatch`, and scores the actions that the slice's tokens predict.
    `own_outputs` then brings each action's scores to the rank whose episode it is.

    Args:
        whole: The pack of all the episodes, in the order of the ranks.
        episodes_by_rank: The episodes that each member put in.
    """

    def __init__(
        self, whole: Microbatch, episodes_by_rank: Sequence[list[Episode]], group: ContextGroup
    ) -> None:
        self._group = group
        inputs = whole.inputs
        assert inputs.layout is not None
        assert inputs.position_ids is not None
        num_tokens = inputs.input_ids.shape[1]
        length = math.ceil(num_tokens / group.size)
        start = group.index * length

        def own_slice(per_token: Tensor) -> Tensor:
            padded = F.pad(per_token, (0, length * group.size - num_tokens))
            return padded[..., start : start + length]

        self.inputs = replace(
            inputs,
            input_ids=own_slice(inputs.input_ids),
            position_ids=own_slice(inputs.position_ids),
            layout=HeadExchange(inputs.layout, num_tokens, group),
        )

        self._num_actions = len(whole.predictors)
        self._scored_actions = (whole.predictors // length == group.index).nonzero()[:, 0]
        # A slice may lie within a prompt. One more action, whose scores are dropped, ensures that
        # every rank runs the head.
        actions = F.pad(self._scored_actions, (0, 1))
        self.predictors = whole.predictors[actions] % length
        self.targets = whole.targets[actions]
        self.kept_sets = None if whole.kept_sets is None else whole.kept_sets[actions]
        self.masks = None if whole.masks is None else whole.masks[actions]

        self._episodes = episodes_by_rank[group.index]
        earlier_ranks = episodes_by_rank[: group.index]
        self._first_own_action = sum(e.length for episodes in earlier_ranks for e in episodes)
        self.width = max((episode.response_width for episode in self._episodes), default=1)

    def to_grid(self, per_action: Tensor) -> Tensor:
        """Place this slice's scores among the pack's actions, (N, ...), with 0 elsewhere."""
        scores = per_action.new_zeros(self._num_actions, *per_action.shape[1:])
        return scores.index_copy(0, self._scored_actions, per_action[:-1])

    def own_outputs(self, outputs: ModelOutputs) -> ModelOutputs:
        """Return the outputs (b, T) for this rank's episodes. Every member must call this."""
        scores = {name: flat for name, flat in outputs._asdict().items() if flat is not None}
        if (states := scores.pop("states", None)) is not None:
            own_actions = sum(episode.length for episode in self._episodes)
            states = self._group.sum(self.to_grid(states))
            outputs = outputs._replace(states=states.narrow(0, self._first_own_action, own_actions))
        if not scores:
            return outputs
        # They travel as one tensor, so the backward pass makes the same call on every member,
        # whichever of them its loss reads.
        whole = self._group.sum(torch.stack(list(scores.values())))

        cells = [
            row * self.width + position
            for row, episode in enumerate(self._episodes)
            for position, is_action in enumerate(episode.actions[episode.start :])
            if is_action
        ]
        own = whole.narrow(1, self._first_own_action, len(cells))
        grids = own.new_zeros(len(scores), len(self._episodes), self.width)
        grids = grids.flatten(1).index_copy(1, to_device(cells, own.device), own).view_as(grids)
        return outputs._replace(**dict(zip(scores, grids, strict=True)))
