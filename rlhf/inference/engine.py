"""Our decode loop. Finished responses leave the batch, and waiting ones take their slots."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.inference.cache import DecodeCache, Prefill
from rlhf.inference.cpu_cache import CpuCache
from rlhf.inference.sampling import FollowUps, Response, StopRule, choose_tokens
from rlhf.models.capabilities import hidden_states
from rlhf.models.head import output_logits
from rlhf.inference.sampler_model import InferenceCopy
from rlhf.models.packing import split_by_tokens, to_device

# A compiled step's cache is a multiple of this long, so that few prompts force a new compilation.
_STATIC_ROUNDING = 128


def decode_step(
    model: PreTrainedModel, cache: DecodeCache, tokens: Tensor, positions: Tensor, width: int
) -> Tensor:
    """The next logits (N, vocabulary) after `tokens` (N,). Nothing here reads a tensor's content on the host."""
    layout = cache.layout(positions, width)
    return output_logits(
        model, hidden_states(model, tokens[:, None], positions[:, None], layout)[:, 0]
    )


@dataclass
class _Waiting:
    """Responses to one prompt that have their first token and need a slot."""

    responses: deque[Response]
    prefill: Prefill
    path: Tensor


class FastSampler:
    def __init__(
        self,
        weights: InferenceCopy,
        stop: StopRule,
        device: torch.device,
        max_rows: int,
        prefill_tokens: int,
        compiled_step: Callable[..., Tensor] | None = None,
    ) -> None:
        """With `compiled_step`, every step runs all slots at their full length, and the cache is kept between calls."""
        self.weights, self._stop, self._device = weights, stop, device
        self._max_rows, self._prefill_tokens, self._compiled_step = (
            max_rows,
            prefill_tokens,
            compiled_step,
        )
        # Tokens decoded between two looks from the host. What a row decodes past its end is thrown away.
        self.burst = 1 if device.type == "cpu" else 16
        self._static_cache: DecodeCache | None = None

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: Callable[[int], bool],
        follow_ups: FollowUps | None = None,
    ) -> None:
        with self.weights.current() as model:
            self._decode(model, responses, temperature, on_progress, follow_ups)

    def _decode(
        self,
        model: PreTrainedModel,
        responses: list[Response],
        temperature: float,
        on_progress: Callable[[int], bool],
        follow_ups: FollowUps | None,
    ) -> None:
        uniforms: dict[int, Tensor] = {}
        queue = self._prefill(model, responses, uniforms, temperature)
        rows: list[Response] = []

        def next_waiting() -> _Waiting | None:
            nonlocal queue
            while (found := next(queue, None)) is None and follow_ups is not None:
                if not (
                    ready := follow_ups.poll(patience=all(row.ending is not None for row in rows))
                ):
                    break
                queue = self._prefill(model, ready, uniforms, temperature)
            return found

        if (waiting := next_waiting()) is None:
            return
        cache = self._cache_for(responses, waiting.prefill)
        while on_progress(sum(response.ending is not None for response in responses)):
            waiting = waiting or next_waiting()
            free = deque(slot for slot, row in enumerate(rows) if row.ending is not None)
            free += range(len(rows), len(cache.buffers[0]))
            while waiting is not None and free:
                slots = [free.popleft() for _ in range(min(len(free), len(waiting.responses)))]
                cache.fill(to_device(slots, self._device), waiting.prefill, waiting.path)
                for slot in slots:
                    rows[slot : slot + 1] = [waiting.responses.popleft()]
                waiting = waiting if waiting.responses else next_waiting()
            # With nothing left to admit, the last row moves into each gap.
            for slot in reversed([slot for slot in free if slot < len(rows)]):
                last = rows.pop()
                if slot < len(rows):
                    cache.move(len(rows), slot, len(last.prompt) + len(last.tokens))
                    rows[slot] = last
            if not rows:
                return
            self._advance(model, cache, rows, uniforms, temperature)

    def _prefill(
        self,
        model: PreTrainedModel,
        responses: list[Response],
        uniforms: dict[int, Tensor],
        temperature: float,
    ) -> Iterator[_Waiting]:
        """Runs a pack of prompts only when the one before has been admitted."""
        for response in responses:
            uniforms[id(response)] = response.uniforms(self._stop.max_new_tokens)
        ordered = sorted(responses, key=lambda response: response.prompt)
        groups = [
            list(group)
            for _, group in itertools.groupby(ordered, key=lambda response: response.prompt)
        ]
        prompts = [group[0].prompt for group in groups]
        for run in split_by_tokens(prompts, list(range(len(prompts))), self._prefill_tokens):
            prefill = Prefill([prompts[index] for index in run], self._device)
            hidden = hidden_states(model, prefill.tokens, prefill.positions, prefill)[0]
            starts = (
                (path[-1], r)
                for index, path in zip(run, prefill.paths, strict=True)
                for r in groups[index]
            )
            while part := list(itertools.islice(starts, self._max_rows)):
                logits = output_logits(
                    model, hidden[to_device([end for end, _ in part], self._device)]
                )
                first = torch.stack([uniforms[id(response)][0] for _, response in part]).to(
                    self._device
                )
                tokens, logprobs = choose_tokens(logits, first, temperature)
                for (_, response), token, logprob in zip(
                    part, tokens.tolist(), logprobs.tolist(), strict=True
                ):
                    self._stop.extend(response, token, logprob)
            for index, path in zip(run, prefill.paths, strict=True):
                if unfinished := deque(
                    response for response in groups[index] if response.ending is None
                ):
                    yield _Waiting(unfinished, prefill, to_device(path, self._device))

    def _cache_for(self, responses: list[Response], like: Prefill) -> DecodeCache:
        capacity = max(len(response.prompt) for response in responses) + self._stop.max_new_tokens
        if self._compiled_step is None:
            kind = (
                CpuCache
                if like.states[0].is_cpu and like.states[0].dtype == torch.float32
                else DecodeCache
            )
            return kind(like, min(self._max_rows, len(responses)), capacity)
        if self._static_cache is None or self._static_cache.buffers[0].shape[2] < capacity:
            self._static_cache = DecodeCache(
                like, self._max_rows, -(-capacity // _STATIC_ROUNDING) * _STATIC_ROUNDING
            )
            for buffer in self._static_cache.buffers:
                torch._dynamo.mark_static_address(buffer)  # or a CUDA graph would not write into it
        return self._static_cache

    def _advance(
        self,
        model: PreTrainedModel,
        cache: DecodeCache,
        rows: list[Response],
        uniforms: dict[int, Tensor],
        temperature: float,
    ) -> None:
        """Decode one burst, with a single wait for the device at its end."""
        steps = min(self.burst, *(self._stop.limit(row) - len(row.tokens) for row in rows))
        slots, _, capacity, _ = cache.buffers[0].shape
        idle = [0] * (slots - len(rows) if self._compiled_step else 0)
        starts = [len(row.prompt) + len(row.tokens) - 1 for row in rows]
        tokens, positions = to_device(
            [[row.tokens[-1] for row in rows] + idle, starts + idle], self._device
        )
        draws = torch.stack([uniforms[id(row)][len(row.tokens) :][:steps] for row in rows], 1).to(
            self._device
        )
        tokens = tokens.clone()
        chosen = []
        for step in range(steps):
            width = capacity if self._compiled_step else max(starts) + step + 1
            logits = (self._compiled_step or decode_step)(
                model, cache, tokens, positions + step, width
            )
            next_tokens, logprobs = choose_tokens(logits[: len(rows)], draws[step], temperature)
            tokens[: len(rows)] = next_tokens
            chosen.append(torch.stack([next_tokens.double(), logprobs.double()], 1))
        for row, burst in zip(rows, torch.stack(chosen, 1).tolist(), strict=True):
            for token, logprob in burst:
                if row.ending is None:
                    self._stop.extend(row, int(token), logprob)
