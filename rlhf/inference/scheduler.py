"""Which responses are computed when: prompts are prefilled, wait in a queue, and join the batch."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.inference.cache import LayerStates, PagedCache, Placement
from rlhf.inference.sampling import FollowUps, Response, TokenChooser
from rlhf.models.head import output_logits
from rlhf.models.layouts.attention import AttentionSpec
from rlhf.models.layouts.inputs import ModelInput, hidden_states, to_device
from rlhf.models.layouts.packing import Pack, split_by_tokens
from rlhf.models.layouts.varlen import HeadShape, Span, VarlenLayout
from rlhf.models.vision.images import position_shift

# A prefill only copies a cached token, so this many of them count as one towards its budget.
_CACHED_TOKENS_PER_NEW = 4


class Prefill(Pack):
    """A pack of whole prompts."""

    def __init__(self, prompts: Sequence[list[int]], device: torch.device) -> None:
        super().__init__(prompts, device)
        self.states: list[LayerStates] = []

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend as any pack does, and keep the keys and values."""
        # A view would keep the whole output of a fused projection alive.
        keys = key[0].transpose(0, 1).contiguous()
        values = value[0].transpose(0, 1).contiguous()
        self.states.append(LayerStates(layer, HeadShape.of(query, key, value), keys, values))
        return super().attend(layer, query, key, value)


class Continuation:
    """Prompts that go on from turns in the cache, so that only their new tokens are computed.

    It takes those turns out of the cache, and must be run before the cache is written to again.

    Attributes:
        paths: `paths[i][t]` is where token t of prompt i lies in `states`. The new tokens come
            first there, in the order of the input.
        states: Each layer's keys and values, once the pass has run.
    """

    def __init__(self, prompts: Sequence[list[int]], cache: PagedCache) -> None:
        device = cache.page_table.device
        turns = [cache.pool.take_kept(prompt) for prompt in prompts]
        tokens: list[int] = []
        positions: list[int] = []
        spans = []
        old_start = sum(map(len, prompts)) - sum(len(turn.tokens) for turn in turns)
        for prompt, turn in zip(prompts, turns, strict=True):
            old = range(old_start, old_start + len(turn.tokens))
            new = range(len(tokens), len(tokens) + len(prompt) - len(old))
            spans.append(Span(len(new), [old, new]))
            tokens += prompt[len(old) :]
            positions += range(len(old), len(prompt))
            old_start = old.stop

        self.paths = [[index for part in span.keys for index in part] for span in spans]
        self.states: list[LayerStates] = []
        self._cache = cache
        self._pages, self._columns = cache.locate(turns)
        self._tokens, self._positions = to_device([tokens, positions], device)
        self._layout = VarlenLayout(spans, device)

    def as_input(self) -> ModelInput:
        """Return the input of a forward pass over the new tokens."""
        return ModelInput(self._tokens[None], self._positions[None], self)

    def attend(self, layer: AttentionSpec, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over the old and the new tokens, and keep the keys and values of both."""
        keys = self._with_old(key, self._cache.keys[layer.index])
        values = self._with_old(value, self._cache.values[layer.index])
        self.states.append(LayerStates(layer, HeadShape.of(query, key, value), keys, values))
        return self._layout.attend(
            layer, query, keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
        )

    def _with_old(self, new: Tensor, pages: Tensor) -> Tensor:
        old = pages[self._pages, self._columns].to(new.dtype)
        return torch.cat([new[0].transpose(0, 1), old])


@dataclass
class Slot:
    """A response, the random numbers (max_new_tokens,) that choose its tokens, and its pages."""

    response: Response
    uniforms: Tensor
    position_shift: int = 0  # by the images in its prompt
    pages: list[int] = field(default_factory=list)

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
class PrefilledPrompt:
    """A prompt's keys and values, and its responses that have a first token and wait for room."""

    slots: deque[Slot]
    states: list[LayerStates]
    path: list[int]  # where the prompt lies in `states`
    shared_pages: list[int] = field(default_factory=list)  # those that it fills, once it has any


@dataclass
class Prefiller:
    """Runs prompts through the model, and gives each of their responses its first token."""

    model: PreTrainedModel
    chooser: TokenChooser
    max_slots: int
    token_budget: int
    device: torch.device
    cache: PagedCache | None = None  # the first prefill shows what shape it must have
    num_ended: int = 0  # responses whose first token was their last

    def prefill(self, responses: list[Response]) -> Iterator[PrefilledPrompt]:
        """Yield the distinct prompts. A pack of them is run only when its first is asked for."""
        ordered = sorted(responses, key=lambda response: response.prompt)
        by_prompt = itertools.groupby(ordered, key=lambda response: response.prompt)
        groups = [list(group) for _, group in by_prompt]
        prompts = [group[0].prompt for group in groups]
        costs = self._continuation_costs(prompts)
        for indices in _split_by_cost(costs, self.token_budget):
            assert self.cache is not None
            continuation = Continuation([prompts[index] for index in indices], self.cache)
            yield from self._run(continuation, [groups[index] for index in indices])
        uncached = [index for index in range(len(prompts)) if index not in costs]
        for indices in split_by_tokens(prompts, uncached, self.token_budget):
            prefill = Prefill([prompts[index] for index in indices], self.device)
            yield from self._run(prefill, [groups[index] for index in indices])

    def _continuation_costs(self, prompts: list[list[int]]) -> dict[int, int]:
        """Return the cost in tokens, by index, of each prompt that goes on from a kept turn."""
        if self.cache is None:
            return {}
        costs = {}
        for index, prompt in enumerate(prompts):
            kept = self.cache.pool.find_kept(prompt)
            # Negative ids stand for images, whose positions may depend on the whole prompt.
            if kept is not None and min(prompt) >= 0:
                num_cached = len(kept.tokens)
                costs[index] = len(prompt) - num_cached + num_cached // _CACHED_TOKENS_PER_NEW
        return costs

    def _run(
        self, prefill: Prefill | Continuation, groups: list[list[Response]]
    ) -> Iterator[PrefilledPrompt]:
        hidden = hidden_states(self.model, prefill.as_input())[0]
        slot_groups = [self._new_slots(group) for group in groups]
        slots: list[Slot] = []
        prompt_ends: list[int] = []
        for group, path in zip(slot_groups, prefill.paths, strict=True):
            slots += group
            prompt_ends += [path[-1]] * len(group)
        for start in range(0, len(slots), self.max_slots):
            part = slice(start, start + self.max_slots)
            self._choose_first_tokens(
                slots[part], hidden[to_device(prompt_ends[part], self.device)]
            )

        for group, path in zip(slot_groups, prefill.paths, strict=True):
            open_slots = deque(slot for slot in group if not slot.has_ended)
            if open_slots:
                yield PrefilledPrompt(open_slots, prefill.states, path)

    def _new_slots(self, group: list[Response]) -> list[Slot]:
        shift = position_shift(self.model, group[0].prompt)
        count = self.chooser.stop.max_new_tokens
        return [Slot(response, response.uniforms(count), shift) for response in group]

    def _choose_first_tokens(self, slots: list[Slot], hidden: Tensor) -> None:
        logits = output_logits(self.model, hidden)
        uniforms = torch.cat([slot.next_uniforms(1) for slot in slots])
        uniforms = uniforms.to(self.device, non_blocking=True)
        choices = self.chooser.choose(logits, uniforms)
        self.num_ended += self.chooser.record([slot.response for slot in slots], [choices])


def _split_by_cost(costs: dict[int, int], budget: int) -> list[list[int]]:
    parts: list[list[int]] = []
    used = 0
    for index, cost in costs.items():
        if not parts or used + cost > budget:
            parts.append([])
            used = 0
        parts[-1].append(index)
        used += cost
    return parts


@dataclass
class FittingFollowUps:
    """Passes follow-ups on until a prompt is longer than `room`. It then holds all back."""

    follow_ups: FollowUps
    room: int
    held_back: list[Response] = field(default_factory=list)

    def poll(self, wait: bool, /) -> list[Response]:
        ready = self.follow_ups.poll(wait and not self.held_back)
        if self.held_back or any(len(response.prompt) > self.room for response in ready):
            self.held_back += ready
            return []
        return ready


class WaitingQueue:
    """The responses that wait for room: first those that were given, then any follow-ups."""

    def __init__(
        self, prefiller: Prefiller, responses: list[Response], follow_ups: FollowUps | None
    ) -> None:
        self._prefiller = prefiller
        self._follow_ups = follow_ups
        self._prompts = prefiller.prefill(responses)
        self._head: PrefilledPrompt | None = None

    def peek(self, wait: bool) -> PrefilledPrompt | None:
        """Return the first prompt that has waiting responses. `wait` waits for follow-ups."""
        while self._head is None or not self._head.slots:
            self._head = next(self._prompts, None)
            if self._head is not None:
                break
            ready = self._follow_ups.poll(wait) if self._follow_ups else []
            if not ready:
                return None
            self._prompts = self._prefiller.prefill(ready)
        return self._head


class RunningBatch:
    """The responses in flight. With `keeps_turns`, those that end stay in the cache for a while."""

    def __init__(self, cache: PagedCache, keeps_turns: bool) -> None:
        self.cache = cache
        self.slots: list[Slot] = []
        self._pool = cache.pool
        self._max_slots = cache.size.num_slots
        self._keeps_turns = keeps_turns

    def refill(self, queue: WaitingQueue) -> None:
        """Take out the responses that have ended, and let waiting ones in."""
        for slot in self.slots:
            if slot.has_ended:
                self._retire(slot)
        self.slots = [slot for slot in self.slots if not slot.has_ended]

        # The prompts of one prefill are copied together, which takes few launches.
        states: list[LayerStates] = []
        placements: list[Placement] = []
        # The queue is asked even when there is no room, so that environments hear of ended turns.
        while (prompt := queue.peek(wait=not self.slots)) and len(self.slots) < self._max_slots:
            if placements and prompt.states is not states:
                self.cache.fill(states, placements)
                placements = []
            states = prompt.states
            placements += self._admit(prompt)
        if placements:
            self.cache.fill(states, placements)

    def make_room(self, num_steps: int) -> None:
        """Give each slot the pages for its next steps, and tell the cache."""
        for slot in self.slots:
            self._pool.grow(slot.pages, slot.length - 1 + num_steps)
        self.cache.set_slots([slot.pages for slot in self.slots])
        self.cache.set_position_shifts([slot.position_shift for slot in self.slots])

    def _retire(self, slot: Slot) -> None:
        if self._keeps_turns:
            # The last token was chosen, but never fed to the model.
            self._pool.keep(slot.response.prompt + slot.response.tokens[:-1], slot.pages)
        else:
            self._pool.release(slot.pages)

    def _admit(self, prompt: PrefilledPrompt) -> list[Placement]:
        """Let one of a prompt's responses in, and return what must be copied for it."""
        placements = []
        num_full_pages = len(prompt.path) // self._pool.page_size
        num_shared = num_full_pages * self._pool.page_size
        if len(prompt.shared_pages) < num_full_pages:
            self._pool.grow(prompt.shared_pages, num_shared)
            placements.append(Placement(prompt.path[:num_shared], prompt.shared_pages))

        slot = prompt.slots.popleft()
        slot.pages = self._pool.share(prompt.shared_pages)
        self._pool.grow(slot.pages, len(prompt.path))
        if num_shared < len(prompt.path):
            placements.append(Placement(prompt.path[num_shared:], slot.pages[num_full_pages:]))
        self.slots.append(slot)
        if not prompt.slots:
            self._pool.release(prompt.shared_pages)
        return placements
