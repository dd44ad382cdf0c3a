"""Episodes made ready for one forward pass, and what comes back from it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from rlhf.data.episode import Episode
from rlhf.models.layouts.inputs import to_device
from rlhf.models.layouts.packing import Pack
from rlhf.models.layouts.padding import PaddedRows
from rlhf.models.masks import TokenMasks


class ModelOutputs(NamedTuple):
    """What a model says about each action. A field is None if the model did not compute it.

    Unless noted they are (B, T), where T counts from each response's first token. They are 0 where
    there is no action.
    """

    logprobs: Tensor | None = None
    entropy: Tensor | None = None
    values: Tensor | None = None
    # (B, 1, K): a choice policy's log-probability of every choice, which is -inf if it is invalid.
    choices: Tensor | None = None
    # The divergence from a teacher, over the whole vocabulary.
    divergence: Tensor | None = None
    # (N, K): what the ridge critic reads of the state before each action, with no padding.
    states: Tensor | None = None


class Microbatch:
    """The episodes of one forward pass, with N actions among them.

    Attributes:
        inputs: What the model is given.
        predictors: (N,), for each action the token whose output predicts it, as an index into the
            flattened input.
        targets: (N,), each action's token.
        kept_sets: (N, K), the tokens that each action was sampled among, followed by -1. It is None
            if they were sampled among all.
        masks: The tokens that a grammar allowed at each action, or None if none had one.
        width: T, the length of the longest response.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        device: torch.device,
        layout_class: type[Pack | PaddedRows] = Pack,
    ) -> None:
        """Pack the episodes, or pad them."""
        # No output is read at a sequence's last token, so that token is not fed.
        sequences = [tokens[:-1] for episode in episodes for tokens in episode.sequences]
        layout = layout_class(sequences, device)
        self.inputs = layout.as_input()

        self._num_rows = len(episodes)
        self.width = max(episode.response_width for episode in episodes)
        predictors: list[int] = []
        targets: list[int] = []
        cells: list[int] = []
        paths = iter(layout.paths)
        for row, episode in enumerate(episodes):
            path = _joined_path(episode, paths)
            positions = [t for t, is_action in enumerate(episode.actions) if is_action]
            predictors += [path[t - 1] for t in positions]
            targets += [episode.tokens[t] for t in positions]
            cells += [row * self.width + t - positions[0] for t in positions]
        self.predictors, self.targets, self._cells = to_device([predictors, targets, cells], device)
        self.kept_sets = _kept_sets(episodes, device)
        self.masks = None
        if any(episode.masks for episode in episodes):
            masks = [each.masks.get(number) for each in episodes for number in range(each.length)]
            self.masks = TokenMasks.of(masks, device)

    def to_grid(self, per_action: Tensor) -> Tensor:
        """Spread one number for each action, (N,), over a grid (B, T) of zeros."""
        grid = per_action.new_zeros(self._num_rows * self.width)
        return grid.index_copy(0, self._cells, per_action).view(self._num_rows, self.width)


def _joined_path(episode: Episode, paths: Iterator[Sequence[int]]) -> Sequence[int]:
    """Take the paths of an episode's sequences, and return one whose entry t - 1 predicts t."""
    if not episode.sequence_positions:
        return next(paths)
    joined = [0] * len(episode.tokens)
    for positions in episode.sequence_positions:
        for position, predictor in zip(positions[1:], next(paths), strict=True):
            joined[position - 1] = predictor
    return joined


def _kept_sets(episodes: Sequence[Episode], device: torch.device) -> Tensor | None:
    kept_sets = [kept_set for episode in episodes for kept_set in episode.kept_sets]
    if not kept_sets:
        return None
    ids = numpy.frombuffer(b"".join(kept_sets), numpy.int32)
    sizes = numpy.array([len(kept_set) for kept_set in kept_sets]) // ids.itemsize
    padded = numpy.full((len(sizes), sizes.max()), -1, numpy.int32)
    padded[numpy.arange(sizes.max()) < sizes[:, None]] = ids
    return torch.from_numpy(padded).to(device, non_blocking=True)
