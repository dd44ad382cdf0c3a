"""Which responses are computed when: prompts are prefilled, wait in a queue, and join the batch.

A response joins when the cache has pages for it. If those run out as responses grow, the shortest
is evicted, and later prefilled again with the tokens that it has. Its own random numbers choose its
tokens, so none of this changes a sample.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.inference.cache import LayerStates, PagedCache, Placement, count_pages
from rlhf.inference.sampling import FollowUps, Response, StopRule, TokenChooser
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
    path: list[int]  # where its tokens lay in the states of its prefill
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
    """A prompt's keys and values, and its responses that have a next token and wait for room."""

    slots: deque[Slot]
    states: list[LayerStates]
    shared_pages: list[int] = field(default_factory=list)  # those that it fills, once it has any


@dataclass
class Prefiller:
    """Runs prompts through the model, and gives each of their responses its next token."""

    model: PreTrainedModel
    chooser: TokenChooser
    max_slots: int
    token_budget: int
    device: torch.device
    cache: PagedCache | None = None  # the first prefill shows what shape it must have
    num_ended: int = 0  # responses for which that token was the last

    def prefill(self, responses: list[Response]) -> Iterator[PrefilledPrompt]:
        """Yield the distinct prompts. A pack of them is run only when its first is asked for."""
        ordered = sorted(responses, key=lambda response: (response.prompt, response.tokens))
        alike = itertools.groupby(ordered, key=lambda response: (response.prompt, response.tokens))
        groups = [list(group) for _, group in alike]
        prompts = [group[0].context for group in groups]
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
        slots: list[Slot] = []
        count = self.chooser.stop.max_new_tokens
        for group, path in zip(groups, prefill.paths, strict=True):
            shift = position_shift(self.model, group[0].prompt)
            slots += [Slot(response, response.uniforms(count), path, shift) for response in group]
        for start in range(0, len(slots), self.max_slots):
            part = slots[start : start + self.max_slots]
            ends = to_device([slot.path[-1] for slot in part], self.device)
            self._choose_first_tokens(part, hidden[ends])

        open_slots = [slot for slot in slots if not slot.has_ended]
        for _, alike in itertools.groupby(open_slots, key=lambda slot: slot.response.prompt):
            yield PrefilledPrompt(deque(alike), prefill.states)

    def _choose_first_tokens(self, slots: list[Slot], hidden: Tensor) -> None:
        logits = output_logits(self.model, hidden)
        uniforms = torch.cat([slot.next_uniforms(1) for slot in slots])
        uniforms = uniforms.to(self.device, non_blocking=True)
        responses = [slot.response for slot in slots]
        choices = self.chooser.choose(logits, uniforms, responses)
        self.num_ended += self.chooser.record(responses, [choices])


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
    """The responses that wait for room: those that were given, the evicted, and follow-ups."""

    def __init__(
        self, prefiller: Prefiller, responses: list[Response], follow_ups: FollowUps | None
    ) -> None:
        self._prefiller = prefiller
        self._follow_ups = follow_ups
        self._prompts = prefiller.prefill(responses)
        self._head: PrefilledPrompt | None = None
        self.evicted: list[Response] = []

    def peek(self, wait: bool) -> PrefilledPrompt | None:
        """Return the first prompt that has waiting responses. `wait` waits for follow-ups."""
        while self._head is None or not self._head.slots:
            self._head = next(self._prompts, None)
            if self._head is not None:
                break
            ready, self.evicted = self.evicted, []
            if self._follow_ups:
                ready += self._follow_ups.poll(wait and not ready)
            if not ready:
                return None
            self._prompts = self._prefiller.prefill(ready)
        return self._head


class RunningBatch:
    """The responses in flight. With `keeps_turns`, those that end stay in the cache for a while."""

    def __init__(
        self, cache: PagedCache, queue: WaitingQueue, stop: StopRule, keeps_turns: bool
    ) -> None:
        self.cache = cache
        self.slots: list[Slot] = []
        self._pool = cache.pool
        self._queue = queue
        self._stop = stop
        self._keeps_turns = keeps_turns
        self._num_decoded = 0  # tokens
        self._num_ended = 0

    def refill(self) -> None:
        """Take out the responses that have ended, and let in as many as there are pages for."""
        for slot in self.slots:
            if slot.has_ended:
                self._retire(slot)
        self.slots = [slot for slot in self.slots if not slot.has_ended]

        # The prompts of one prefill are copied together, which takes few launches.
        states: list[LayerStates] = []
        placements: list[Placement] = []
        promised = None
        # The queue is asked even when there is no room, so that environments hear of ended turns.
        while prompt := self._queue.peek(wait=not self.slots):
            if len(self.slots) == self.cache.size.num_slots:
                break
            if promised is None:
                promised = sum(self._expected_pages(slot) - len(slot.pages) for slot in self.slots)
            wanted = self._expected_pages(prompt.slots[0])
            if self.slots and not self._pool.can_give(promised + wanted - len(prompt.shared_pages)):
                break
            if placements and prompt.states is not states:
                self.cache.fill(states, placements)
                placements = []
            states = prompt.states
            placements += self._admit(prompt)
            promised += wanted - len(self.slots[-1].pages)
        if placements:
            self.cache.fill(states, placements)

    def make_room(self, num_steps: int) -> None:
        """Give each slot the pages for its next steps, evicting some if need be."""

        def missing(slot: Slot) -> int:
            return count_pages(slot.length - 1 + num_steps, self._pool.page_size) - len(slot.pages)

        while not self._pool.can_give(sum(map(missing, self.slots))):
            # The shortest loses the least work, and the longest is sure to end.
            place = min(range(len(self.slots)), key=lambda i: len(self.slots[i].response.tokens))
            evicted = self.slots.pop(place)
            self._pool.release(evicted.pages)
            self._queue.evicted.append(evicted.response)
        for slot in self.slots:
            self._pool.grow(slot.pages, slot.length - 1 + num_steps)
        self._num_decoded += num_steps * len(self.slots)
        self.cache.set_slots([slot.pages for slot in self.slots])
        self.cache.set_position_shifts([slot.position_shift for slot in self.slots])

    def _expected_pages(self, slot: Slot) -> int:
        """Return the pages to count on for a slot: for a mean response, and at least one more.

        The tokens decoded for each ending estimate that mean. So responses that all run to their
        limit are never evicted. No earlier call has a say, since a resume could not repeat that.
        """
        page_size, response = self._pool.page_size, slot.response
        length = self._stop.limit(response)
        if self._num_ended:
            mean = self._num_decoded // self._num_ended + 1
            length = min(length, max(mean, len(response.tokens) + page_size))
        # The last token is chosen, but never fed to the model.
        return max(count_pages(len(response.prompt) + length - 1, page_size), len(slot.pages))

    def _retire(self, slot: Slot) -> None:
        self._num_ended += 1
        if self._keeps_turns:
            self._pool.keep(slot.response.context[:-1], slot.pages)
        else:
            self._pool.release(slot.pages)

    def _admit(self, prompt: PrefilledPrompt) -> list[Placement]:
        """Let one of a prompt's responses in, and return what must be copied for it."""
        placements = []
        slot = prompt.slots.popleft()
        num_full_pages = len(slot.response.prompt) // self._pool.page_size
        num_shared = num_full_pages * self._pool.page_size
        if len(prompt.shared_pages) < num_full_pages:
            self._pool.grow(prompt.shared_pages, num_shared)
            placements.append(Placement(slot.path[:num_shared], prompt.shared_pages))

        slot.pages = self._pool.share(prompt.shared_pages)
        self._pool.grow(slot.pages, len(slot.path))
        if num_shared < len(slot.path):
            placements.append(Placement(slot.path[num_shared:], slot.pages[num_full_pages:]))
        self.slots.append(slot)
        if not prompt.slots:
            self._pool.release(prompt.shared_pages)
        return placements
