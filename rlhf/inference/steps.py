"""Three ways to run a decode step: as it is, through CUDA graphs, and compiled."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from rlhf.inference.cache import PagedCache
from rlhf.kernels.cuda.graphs import GraphRunner
from rlhf.models.head import output_logits
from rlhf.models.inputs import ModelInput, hidden_states

_MIN_GRAPH_ROWS = 16  # a step with fewer rows is no quicker on a GPU


def decode_states(
    model: PreTrainedModel, cache: PagedCache, tokens: Tensor, positions: Tensor, num_pages: int
) -> Tensor:
    """Return the last states (N, hidden) after `tokens` (N,), without waiting for the device."""
    position_ids = positions + cache.position_shifts[: len(positions)]
    inputs = ModelInput(tokens[:, None], position_ids[:, None], cache.layout(positions, num_pages))
    return hidden_states(model, inputs)[:, 0]


def decode_step(
    model: PreTrainedModel, cache: PagedCache, tokens: Tensor, positions: Tensor, num_pages: int
) -> Tensor:
    """Return the logits (N, vocabulary) after `tokens` (N,), without waiting for the device."""
    return output_logits(model, decode_states(model, cache, tokens, positions, num_pages))


class EagerSteps:
    """Runs each step at its own shape, one operator at a time.

    Attributes:
        step: What to call in place of `decode_step`.
    """

    def __init__(self, step: Callable[..., Tensor] = decode_step) -> None:
        self.step = step

    def padded_shape(self, cache: PagedCache, num_rows: int, num_pages: int) -> tuple[int, int]:
        """Return the rows, and the pages of a row, at which to run a step that needs so many."""
        return num_rows, num_pages

    def finish(self) -> None:
        """Forget the cache and the weights of this rollout."""


class CompiledSteps(EagerSteps):
    """Runs a compiled `decode_step`, always with every row at its full length."""

    def padded_shape(self, cache: PagedCache, num_rows: int, num_pages: int) -> tuple[int, int]:
        max_rows, max_pages = cache.page_table.shape
        return max_rows, max_pages


class GraphedSteps(EagerSteps):
    """Replays the model's trunk as a CUDA graph. Shapes are rounded up, so that few are needed."""

    def __init__(self, graphs: GraphRunner) -> None:
        super().__init__(self._replay)
        self._graphs = graphs

    def padded_shape(self, cache: PagedCache, num_rows: int, num_pages: int) -> tuple[int, int]:
        max_rows, max_pages = cache.page_table.shape
        num_rows = _next_power_of_two(max(num_rows, _MIN_GRAPH_ROWS))
        return min(num_rows, max_rows), min(_next_power_of_two(num_pages), max_pages)

    def finish(self) -> None:
        self._graphs.clear()

    def _replay(
        self,
        model: PreTrainedModel,
        cache: PagedCache,
        tokens: Tensor,
        positions: Tensor,
        num_pages: int,
    ) -> Tensor:
        # The head stays outside, or every graph would hold memory for its logits.
        trunk = partial(decode_states, model, cache, num_pages=num_pages)
        hidden = self._graphs.run((len(tokens), num_pages), trunk, tokens, positions)
        return output_logits(model, hidden)


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
