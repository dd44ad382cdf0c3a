"""Our decode loop, with continuous batching.

Each prompt is computed once, however many responses it has. A response that ends leaves the batch,
and a waiting one takes its slot in the cache.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.inference.cache import DecodeCache, Prefill
from rlhf.inference.cpu_cache import CpuCache
from rlhf.inference.sampler_model import SamplerModel
from rlhf.inference.sampling import FollowUps, OnProgress, Response, StopRule, choose_tokens
from rlhf.kernels.cuda.graphs import mark_static
from rlhf.models.head import output_logits
from rlhf.models.inputs import ModelInput, hidden_states, to_device
from rlhf.models.packing import split_by_tokens

# A compiled step's cache is a multiple of this long, so that few prompts force a new compilation.
_STATIC_ROUNDING = 128


def decode_step(
    model: PreTrainedModel, cache: DecodeCache, tokens: Tensor, positions: Tensor, width: int
) -> Tensor:
    """Return the logits (N, vocabulary) after `tokens` (N,), without waiting for the device."""
    inputs = ModelInput(tokens[:, None], positions[:, None], cache.layout(positions, width))
    return output_logits(model, hidden_states(model, inputs)[:, 0])


class DecodeEngine:
    """The sampler for any model that attends through our layouts.

    Args:
        model: The policy.
        stop: Says when a response ends.
        max_rows: The most responses in flight.
        prefill_tokens: The most prompt tokens in one forward pass.
        compiled_step: A compiled `decode_step`. Every step then runs all slots at their full
            length, and the cache is kept between calls.

    Attributes:
        burst: How many tokens are decoded between two looks from the host. What a row decodes
            past its end is thrown away.
    """

    def __init__(
        self,
        model: SamplerModel,
        stop: StopRule,
        max_rows: int,
        prefill_tokens: int,
        compiled_step: Callable[..., Tensor] | None = None,
    ) -> None:
        self.model = model
        self.burst = 1 if model.device.type == "cpu" else 16
        self._device = model.device
        self._stop = stop
        self._max_rows = max_rows
        self._prefill_tokens = prefill_tokens
        self._compiled_step = compiled_step
        self._static_cache: DecodeCache | None = None

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None = None,
    ) -> None:
        """Fill in the responses. See `Sampler.sample`."""
        with self.model.loaded() as model:
            prefiller = _Prefiller(
                model, self._stop, temperature, self._max_rows, self._prefill_tokens, self._device
            )
            queue = _Queue(prefiller, responses, follow_ups)
            first = queue.peek(wait=True)
            if first is None:
                return
            batch = _RunningBatch(self._make_cache(responses, first.prefill), self._device)
            ended_in_batch = 0
            while on_progress(prefiller.num_ended + ended_in_batch):
                batch.refill(queue)
                if not batch.rows:
                    return
                ended_in_batch += self._decode_burst(model, batch, temperature)

    def _make_cache(self, responses: list[Response], like: Prefill) -> DecodeCache:
        capacity = max(len(response.prompt) for response in responses) + self._stop.max_new_tokens
        if self._compiled_step is None:
            num_slots = min(self._max_rows, len(responses))
            if like.keys[0].is_cpu and like.keys[0].dtype == torch.float32:
                return CpuCache(like, num_slots, capacity)
            return DecodeCache(like, num_slots, capacity)
        if self._static_cache is None or self._static_cache.capacity < capacity:
            capacity = math.ceil(capacity / _STATIC_ROUNDING) * _STATIC_ROUNDING
            self._static_cache = DecodeCache(like, self._max_rows, capacity)
            mark_static(self._static_cache.keys + self._static_cache.values)
        return self._static_cache

    def _decode_burst(
        self, model: PreTrainedModel, batch: "_RunningBatch", temperature: float
    ) -> int:
        """Decode a few tokens with one wait for the device, and return how many responses ended."""
        responses = [row.response for row in batch.rows]
        room = min(self._stop.limit(response) - len(response.tokens) for response in responses)
        num_steps = min(self.burst, room)
        last_tokens = [response.tokens[-1] for response in responses]
        last_positions = [row.length - 1 for row in batch.rows]
        idle_slots = []
        if self._compiled_step is not None:
            idle_slots = [0] * (batch.cache.num_slots - len(responses))
        tokens = to_device(last_tokens + idle_slots, self._device)
        positions = to_device(last_positions + idle_slots, self._device)
        uniforms = torch.stack([row.next_uniforms(num_steps) for row in batch.rows], 1)
        uniforms = uniforms.to(self._device)

        step_function = self._compiled_step or decode_step
        chosen = []
        for step in range(num_steps):
            width = batch.cache.capacity if self._compiled_step else max(last_positions) + step + 1
            logits = step_function(model, batch.cache, tokens, positions + step, width)
            new_tokens, logprobs = choose_tokens(
                logits[: len(responses)], uniforms[step], temperature
            )
            tokens[: len(responses)] = new_tokens
            # Float64 holds a token id exactly, so ids and log-probabilities travel together.
            chosen.append(torch.stack([new_tokens.double(), logprobs.double()], 1))

        num_ended = 0
        for response, burst in zip(responses, torch.stack(chosen, 1).tolist(), strict=True):
            for token, logprob in burst:
                if self._stop.extend(response, int(token), logprob):
                    num_ended += 1
        return num_ended


@dataclass
class _Row:
    """A response with the random numbers, (max_new_tokens,), that choose its tokens."""

    response: Response
    uniforms: Tensor

    @property
    def length(self) -> int:
        return len(self.response.prompt) + len(self.response.tokens)

    @property
    def has_ended(self) -> bool:
        return self.response.ending is not None

    def next_uniforms(self, count: int) -> Tensor:
        start = len(self.response.tokens)
        return self.uniforms[start : start + count]


@dataclass
class _PrefilledPrompt:
    """A prompt's keys and values, and its responses that have a first token and need a slot."""

    rows: deque[_Row]
    prefill: Prefill
    path: Tensor  # where the prompt lies in `prefill`


@dataclass
class _Prefiller:
    """Runs prompts through the model, and gives each of their responses its first token."""

    model: PreTrainedModel
    stop: StopRule
    temperature: float
    max_rows: int
    token_budget: int
    device: torch.device
    num_ended: int = 0  # responses whose first token was their last

    def prefill(self, responses: list[Response]) -> Iterator[_PrefilledPrompt]:
        """Yield the distinct prompts. A pack of them is run only when its first is asked for."""
        ordered = sorted(responses, key=lambda response: response.prompt)
        by_prompt = itertools.groupby(ordered, key=lambda response: response.prompt)
        groups = [list(group) for _, group in by_prompt]
        prompts = [group[0].prompt for group in groups]
        for indices in split_by_tokens(prompts, list(range(len(prompts))), self.token_budget):
            yield from self._prefill_pack([groups[index] for index in indices])

    def _prefill_pack(self, groups: list[list[Response]]) -> Iterator[_PrefilledPrompt]:
        prefill = Prefill([group[0].prompt for group in groups], self.device)
        hidden = hidden_states(self.model, prefill.as_input())[0]
        row_groups = [[self._new_row(response) for response in group] for group in groups]
        rows: list[_Row] = []
        prompt_ends: list[int] = []
        for group, path in zip(row_groups, prefill.paths, strict=True):
            rows += group
            prompt_ends += [path[-1]] * len(group)
        for start in range(0, len(rows), self.max_rows):
            part = slice(start, start + self.max_rows)
            self._choose_first_tokens(rows[part], hidden[to_device(prompt_ends[part], self.device)])

        for group, path in zip(row_groups, prefill.paths, strict=True):
            open_rows = deque(row for row in group if not row.has_ended)
            if open_rows:
                yield _PrefilledPrompt(open_rows, prefill, to_device(path, self.device))

    def _new_row(self, response: Response) -> _Row:
        return _Row(response, response.uniforms(self.stop.max_new_tokens))

    def _choose_first_tokens(self, rows: list[_Row], hidden: Tensor) -> None:
        logits = output_logits(self.model, hidden)
        uniforms = torch.cat([row.next_uniforms(1) for row in rows]).to(self.device)
        tokens, logprobs = choose_tokens(logits, uniforms, self.temperature)
        for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
            if self.stop.extend(row.response, token, logprob):
                self.num_ended += 1


class _Queue:
    """The responses that wait for a slot: first those that were given, then any follow-ups."""

    def __init__(
        self, prefiller: _Prefiller, responses: list[Response], follow_ups: FollowUps | None
    ) -> None:
        self._prefiller = prefiller
        self._follow_ups = follow_ups
        self._prompts = prefiller.prefill(responses)
        self._head: _PrefilledPrompt | None = None

    def peek(self, wait: bool) -> _PrefilledPrompt | None:
        """Return the first prompt that has waiting responses. `wait` waits for follow-ups."""
        while self._head is None or not self._head.rows:
            self._head = next(self._prompts, None)
            if self._head is not None:
                break
            ready = self._follow_ups.poll(wait) if self._follow_ups else []
            if not ready:
                return None
            self._prompts = self._prefiller.prefill(ready)
        return self._head


class _RunningBatch:
    """The responses in flight. Row i uses slot i of the cache."""

    def __init__(self, cache: DecodeCache, device: torch.device) -> None:
        self.cache = cache
        self.rows: list[_Row] = []
        self._device = device

    def refill(self, queue: _Queue) -> None:
        """Give the slots of responses that have ended to waiting ones, and close the gaps."""
        free = deque(slot for slot, row in enumerate(self.rows) if row.has_ended)
        free += range(len(self.rows), self.cache.num_slots)
        # The queue is asked even when no slot is free, so that environments hear of ended turns.
        while (prompt := queue.peek(wait=len(free) == self.cache.num_slots)) and free:
            slots = [free.popleft() for _ in range(min(len(free), len(prompt.rows)))]
            self.cache.fill(to_device(slots, self._device), prompt.prefill, prompt.path)
            for slot in slots:
                self._put(slot, prompt.rows.popleft())
        self._close_gaps([slot for slot in free if slot < len(self.rows)])

    def _put(self, slot: int, row: _Row) -> None:
        if slot == len(self.rows):
            self.rows.append(row)
        else:
            self.rows[slot] = row

    def _close_gaps(self, gaps: list[int]) -> None:
        """Move the last row into each gap, so that the batch shrinks."""
        for slot in reversed(gaps):
            last_row = self.rows.pop()
            if slot < len(self.rows):
                self.cache.move(len(self.rows), slot, last_row.length)
                self.rows[slot] = last_row
