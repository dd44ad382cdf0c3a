"""Our decode loop, with continuous batching.

Each prompt is computed once, however many responses it has. A response that ends leaves the batch,
and waiting ones take its pages. A conversation's next turn computes only its new tokens.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.inference.cache import (
    CacheSize,
    LayerStates,
    PagedCache,
    count_pages,
    pages_needed,
)
from rlhf.inference.cpu_cache import CpuCache
from rlhf.inference.sampler_model import SamplerModel
from rlhf.inference.sampling import (
    NO_LIMITS,
    FollowUps,
    Limits,
    OnProgress,
    OpenCalls,
    Response,
    StopRule,
    TokenChooser,
)
from rlhf.inference.scheduler import FittingFollowUps, Prefiller, RunningBatch, WaitingQueue
from rlhf.kernels.cuda.attention import FLASH_PAGE_SIZE
from rlhf.kernels.cuda.graphs import GraphRunner
from rlhf.models.head import output_logits
from rlhf.models.layouts.inputs import ModelInput, hidden_states, to_device
from rlhf.utils.devices import is_gpu

_MIN_GRAPH_SLOTS = 16  # a step with fewer slots is no quicker on a GPU

_CPU_PAGE_SIZE = 64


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

    def padded_shape(self, cache: PagedCache, num_slots: int, num_pages: int) -> tuple[int, int]:
        """Return the slots, and the pages of a slot, at which to run a step that needs so many."""
        return num_slots, num_pages

    def finish(self) -> None:
        """Forget the cache and the weights of this rollout."""


class GraphedSteps(EagerSteps):
    """Replays the model's trunk as a CUDA graph. Shapes are rounded up, so that few are needed."""

    def __init__(self, graphs: GraphRunner) -> None:
        super().__init__(self._replay)
        self._graphs = graphs

    def padded_shape(self, cache: PagedCache, num_slots: int, num_pages: int) -> tuple[int, int]:
        max_slots, max_pages = cache.page_table.shape
        num_slots = _next_power_of_two(max(num_slots, _MIN_GRAPH_SLOTS))
        return min(num_slots, max_slots), min(_next_power_of_two(num_pages), max_pages)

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


class DecodeEngine:
    """The sampler for any model that attends through our layouts.

    Args:
        model: The policy.
        stop: Says when a response ends.
        max_rows: The most slots, each of which holds a response in flight.
        prefill_tokens: The most prompt tokens in one forward pass.

    Attributes:
        cache_rows: The cache has room for at most so many responses of full length. More are in
            flight while they are shorter.
        cache_tokens: Another bound on the cache, if the device's memory sets one.
        burst: How many tokens are decoded before the host waits for the device and reads them.
            What a slot decodes past its end is thrown away.
        page_size: How many tokens a page of the cache holds.
        steps: Runs the decode steps.
    """

    def __init__(
        self,
        model: SamplerModel,
        stop: StopRule,
        max_rows: int,
        prefill_tokens: int,
    ) -> None:
        on_gpu = is_gpu(model.device)
        self.model = model
        self.max_rows = self.cache_rows = max_rows
        self.cache_tokens: int | None = None
        self.burst = 16 if on_gpu else 1
        self.page_size = FLASH_PAGE_SIZE if on_gpu else _CPU_PAGE_SIZE
        self.steps = EagerSteps()
        if model.fits_cuda_graph:
            self.steps = GraphedSteps(GraphRunner(model.device))
        self._device = model.device
        self._stop = stop
        self._prefill_tokens = prefill_tokens

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None = None,
        limits: Limits = NO_LIMITS,
    ) -> None:
        """Fill in the responses. See `Sampler.sample`."""
        chooser = TokenChooser(self._stop, temperature, limits)
        calls = limits.open_calls
        with self.model.loaded() as model:
            if follow_ups is None or calls is None:
                self._fill_in(model, responses, chooser, on_progress, follow_ups)
                return
            # The longest prompt that is allowed may be far longer than any that comes. So the
            # cache starts small, and is made anew whenever a prompt outgrows it.
            while responses and on_progress(0):
                longest = max(len(response.prompt) for response in responses)
                room = min(2 * (longest + chooser.stop.max_new_tokens), calls.max_prompt_tokens)
                fitting = FittingFollowUps(follow_ups, room)
                fitting_calls = OpenCalls(room, calls.num_slots)
                self._fill_in(model, responses, chooser, on_progress, fitting, fitting_calls)
                responses = fitting.held_back

    def probe_graphs(self) -> None:
        """Decode one step on the main thread, after which another may capture CUDA graphs."""
        chooser = TokenChooser(StopRule(2, frozenset()), 1.0, NO_LIMITS)
        with self.model.loaded() as model:
            self._fill_in(model, [Response([0], seed=0)], chooser, lambda _: True, None)

    def _fill_in(
        self,
        model: PreTrainedModel,
        responses: list[Response],
        chooser: TokenChooser,
        on_progress: OnProgress,
        follow_ups: FollowUps | None,
        calls: OpenCalls | None = None,
    ) -> None:
        """Decode with one cache, which is sized for `calls` or else for the responses."""
        with ExitStack() as cleanup:
            cleanup.callback(self.steps.finish)
            prefiller = Prefiller(model, chooser, self.max_rows, self._prefill_tokens, self._device)
            queue = WaitingQueue(prefiller, responses, follow_ups)
            # This runs the first prefill, whose keys and values show what the cache must hold.
            first = queue.peek(wait=True)
            if first is None:
                return
            has_turns = follow_ups is not None
            prefiller.cache = self._make_cache(
                responses, chooser.stop.max_new_tokens, has_turns, calls, like=first.states
            )
            del first  # Otherwise that prefill's memory would be held to the end.
            batch = RunningBatch(prefiller.cache, queue, chooser.stop, keeps_turns=has_turns)
            ended_in_batch = 0
            # `on_progress` returns False when the run is asked to stop.
            while on_progress(prefiller.num_ended + ended_in_batch):
                batch.refill()
                if not batch.slots:
                    return
                ended_in_batch += self._decode_burst(model, batch, chooser)

    def _make_cache(
        self,
        responses: list[Response],
        max_new_tokens: int,
        has_turns: bool,
        calls: OpenCalls | None,
        like: list[LayerStates],
    ) -> PagedCache:
        """Return an empty cache for the responses, with the heads and dtype of `like`."""
        prompts = [response.prompt for response in responses]
        longest = calls.max_prompt_tokens if calls else max(map(len, prompts))
        capacity = longest + max_new_tokens
        num_slots = min(self.max_rows, calls.num_slots if calls else len(prompts))

        def pages_for(num_rows: int) -> int:
            if has_turns:
                return self._unshared_size(num_rows, capacity).num_pages
            return pages_needed(prompts, max_new_tokens, num_rows, self.page_size)

        num_pages = pages_for(min(num_slots, self.cache_rows))
        if self.cache_tokens is not None:  # One response must be able to end.
            num_pages = min(num_pages, max(self.cache_tokens // self.page_size, pages_for(1)))
        size = self._unshared_size(num_slots, capacity)._replace(num_pages=num_pages)
        if is_gpu(self._device):
            return PagedCache(like, size, use_kernel=True)
        return CpuCache(like, size)

    def _unshared_size(self, num_slots: int, capacity: int) -> CacheSize:
        """Return room for slots that share nothing, and for a prompt whose responses wait."""
        pages_per_slot = count_pages(capacity, self.page_size)
        num_pages = (num_slots + 1) * pages_per_slot
        return CacheSize(num_slots, pages_per_slot * self.page_size, num_pages, self.page_size)

    def _decode_burst(
        self, model: PreTrainedModel, batch: RunningBatch, chooser: TokenChooser
    ) -> int:
        """Decode a few tokens with one wait for the device, and return how many responses ended."""
        num_steps = min(self.burst, *(chooser.stop.room(slot.response) for slot in batch.slots))
        if any(slot.response.constraint for slot in batch.slots):
            num_steps = 1  # A grammar runs on the host, and must read each token.
        batch.make_room(num_steps)
        responses = [slot.response for slot in batch.slots]
        most_pages = max(len(slot.pages) for slot in batch.slots)
        num_slots, num_pages = self.steps.padded_shape(batch.cache, len(responses), most_pages)
        # A graphed step has a fixed number of slots, which may be more than we have.
        padding = [0] * (num_slots - len(responses))
        tokens = to_device([response.tokens[-1] for response in responses] + padding, self._device)
        positions = to_device([slot.length - 1 for slot in batch.slots] + padding, self._device)
        # Each response's own random numbers choose its tokens, (num_steps, responses).
        uniforms = torch.stack([slot.next_uniforms(num_steps) for slot in batch.slots], 1)
        uniforms = uniforms.to(self._device, non_blocking=True)

        chosen = []
        for step in range(num_steps):
            logits = self.steps.step(model, batch.cache, tokens, positions + step, num_pages)
            chosen.append(chooser.choose(logits[: len(responses)], uniforms[step], responses))
            tokens[: len(responses)] = chosen[-1].tokens
        return chooser.record(responses, chosen)
