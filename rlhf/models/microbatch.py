"""Episodes made ready for one forward pass, and what comes back from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.data.episode import Episode
from rlhf.models.packing import Pack, to_device


class ModelOutputs(NamedTuple):
    """Each (rows, width), counted from a response's first token and 0 where there is no action; None if not asked."""

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None
    choices: Tensor | None = (
        None  # (rows, 1, K): a choice policy's log-probabilities, -inf where not valid
    )


class Microbatch:
    def __init__(
        self, episodes: Sequence[Episode], device: torch.device, pack_class: type[Pack] = Pack
    ) -> None:
        # No output is read at the last token, so it is not fed.
        self.pack = pack_class([episode.tokens[:-1] for episode in episodes], device)
        self.rows = len(episodes)
        self.width = max(len(episode.tokens) - episode.start for episode in episodes)
        sources, targets, cells = [], [], []
        for row, (episode, path) in enumerate(zip(episodes, self.pack.paths, strict=True)):
            first_cell = row * self.width - episode.start
            chosen = [t for t, is_action in enumerate(episode.actions) if is_action]
            sources += [path[t - 1] for t in chosen]
            targets += [episode.tokens[t] for t in chosen]
            cells += [first_cell + t for t in chosen]
        # For each action: the position in the pack that predicts it, its token, and its place in the grid.
        self.sources, self.targets, self._cells = to_device([sources, targets, cells], device)

    def to_grid(self, per_action: Tensor) -> Tensor:
        """(actions,) to (rows, width)."""
        grid = per_action.new_zeros(self.rows * self.width)
        return grid.index_copy(0, self._cells, per_action).view(self.rows, self.width)
