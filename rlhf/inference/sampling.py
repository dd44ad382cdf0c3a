"""What every sampler shares: a response, its limits, and the choice of each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rlhf.data.episode import Ending
from rlhf.kernels.cuda.logits import draw
from rlhf.kernels.cuda.self_check import SelfCheck, random_tensors
from rlhf.models.head import tempered_logprobs
from rlhf.models.masks import BANNED_LOGIT, TokenMasks, stored_mask
from rlhf.utils.devices import is_gpu
from rlhf.utils.seeding import derive_seed

# Training stores each token's kept set, so top-p alone must not keep a whole vocabulary.
MAX_REPLAYED_TOKENS = 512

# A sampler calls it with the number of responses that have ended. False asks it to give up.
OnProgress = Callable[[int], bool]


@dataclass(frozen=True)
class Truncation:
    """Which tokens may be sampled. As in transformers and vLLM, top-k applies before top-p.

    Attributes:
        top_p: The fewest tokens whose probabilities add up to this are kept.
        top_k: At most this many tokens are kept.
        is_replayed: Whether each token's kept set is recorded, so that training can score the token
            within the same set.
    """

    top_p: float = 1.0
    top_k: int | None = None
    is_replayed: bool = False

    @property
    def is_active(self) -> bool:
        """Whether it can leave out any token."""
        return self.top_p < 1 or self.top_k is not None

    def choose(self, logprobs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sample from the truncated distribution, without waiting for the device.

        Args:
            logprobs: (N, vocabulary), at the sampling temperature.
            uniforms: (N,) random numbers in [0, 1).

        Returns:
            The tokens (N,), their log-probabilities within the kept sets (N,), and those sets
            (N, K) as token ids, followed by -1.
        """
        top_logprobs, top_tokens = logprobs.topk(self._most_tokens(logprobs.shape[-1]))
        if self.top_k is not None:
            top_logprobs = top_logprobs.log_softmax(-1)
        probabilities = top_logprobs.exp()
        is_kept = probabilities > 0
        if self.top_p < 1:
            is_kept &= probabilities.cumsum(-1) - probabilities < self.top_p
        is_kept[:, 0] = True  # Logits that are not finite then show in the log-probability.

        kept_logprobs = top_logprobs.masked_fill(~is_kept, -torch.inf).log_softmax(-1)
        cumulative = kept_logprobs.exp().cumsum(-1)
        places = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        places = places.minimum(is_kept.sum(-1, keepdim=True) - 1)
        return (
            top_tokens.gather(-1, places)[:, 0],
            kept_logprobs.gather(-1, places)[:, 0],
            top_tokens.int().masked_fill(~is_kept, -1),
        )

    def _most_tokens(self, vocabulary_size: int) -> int:
        if self.top_k is not None:
            return min(self.top_k, vocabulary_size)
        return min(MAX_REPLAYED_TOKENS, vocabulary_size) if self.is_replayed else vocabulary_size


class Constraint(Protocol):
    """Says which tokens one response may go on with, as a grammar does."""

    def allowed_after(self, tokens: list[int]) -> bytes:
        """Return a bit for each token id, lowest first. `tokens` only ever grows."""


@dataclass
class Response:
    """A request that is handed to a sampler, and that the sampler fills in.

    Attributes:
        prompt: The token ids to continue.
        seed: Names this response's own random stream.
        limit: The most tokens to sample, if that is less than the stop rule allows.
        tokens: The sampled ids, including the one that ended the response. A sampler goes on
            from any that it is given.
        logprobs: Their log-probabilities at the sampling temperature.
        kept_sets: For each token, the int32 ids that it was sampled among, if those are replayed.
        ending: Why it ended, or None until it has. It is set after the other fields.
        stop_strings: Strings that end this response, beside those of the stop rule.
        constraint: Restricts its tokens. Only the built-in samplers obey one.
        masks: What that allowed at each step, for training to score the token within the same.
    """

    prompt: list[int]
    seed: int
    limit: int | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    kept_sets: list[bytes] = field(default_factory=list)
    ending: Ending | None = None
    stop_strings: Sequence[str] = ()
    constraint: Constraint | None = None
    masks: dict[int, bytes] = field(default_factory=dict)

    @property
    def context(self) -> list[int]:
        """The tokens that the next one follows."""
        return self.prompt + self.tokens

    def next_mask(self) -> bytes | None:
        """Note and return what the constraint allows next, or None if nothing restricts that."""
        if self.constraint is None or self.ending is not None:
            return None
        mask = self.masks[len(self.tokens)] = stored_mask(
            self.constraint.allowed_after(self.tokens)
        )
        return mask

    @property
    def next_seed(self) -> int:
        """The seed for an engine that cannot go on in the middle of a stream."""
        return derive_seed(self.seed, len(self.tokens)) if self.tokens else self.seed

    def uniforms(self, count: int) -> Tensor:
        """Return a number in [0, 1) for each token, drawn on the host so that all devices agree."""
        return torch.rand(count, generator=torch.Generator().manual_seed(self.seed))


@dataclass(frozen=True)
class StopRule:
    """Ends a response at an EOS token, at one of some strings, or at a length."""

    max_new_tokens: int
    eos_ids: frozenset[int]
    strings: Sequence[str] = ()
    decode: Callable[[list[int]], str] = str

    def limit(self, response: Response) -> int:
        """Return the most tokens that this response may have."""
        return response.limit or self.max_new_tokens

    def room(self, response: Response) -> int:
        """Return how many more it may have."""
        return self.limit(response) - len(response.tokens)

    def strings_for(self, response: Response) -> list[str]:
        """Return the strings that end this response."""
        return [*self.strings, *response.stop_strings]

    def extend(self, response: Response, token: int, logprob: float) -> bool:
        """Add a token to a response that is still open, and return whether that has ended it."""
        if response.ending is not None:
            return False
        response.tokens.append(token)
        response.logprobs.append(logprob)
        if token in self.eos_ids:
            response.ending = "eos"
        elif (self.strings or response.stop_strings) and self._has_stop_string(response):
            response.ending = "stop"
        elif len(response.tokens) == self.limit(response):
            response.ending = "length"
        return response.ending is not None

    def _has_stop_string(self, response: Response) -> bool:
        strings = self.strings_for(response)
        # A token is at least a byte. One more keeps a tokenizer from dropping a leading space.
        tail_length = max(len(string.encode()) for string in strings) + 1
        tail = self.decode(response.tokens[-tail_length:])
        return any(string in tail for string in strings)


@dataclass(frozen=True)
class OpenCalls:
    """What is known of follow-ups that need not go on from earlier responses, as an agent's calls.

    Attributes:
        max_prompt_tokens: The longest prompt that may come.
        num_slots: How many of them the cache should have room for. Any more wait their turn.
    """

    max_prompt_tokens: int
    num_slots: int


@dataclass(frozen=True)
class Limits:
    """What narrows one call of a sampler.

    Attributes:
        truncation: Which tokens may be sampled. Greedy decoding has no use for it.
        max_new_tokens: Takes the place of the stop rule's own length, unless it is None.
        open_calls: Given if the follow-ups may have any prompts.
    """

    truncation: Truncation = field(default_factory=Truncation)
    max_new_tokens: int | None = None
    open_calls: OpenCalls | None = None

    def applied_to(self, stop: StopRule) -> StopRule:
        """Return the stop rule of this call."""
        return replace(stop, max_new_tokens=self.max_new_tokens or stop.max_new_tokens)


NO_LIMITS = Limits()


class Choices(NamedTuple):
    """The next token of each of N responses, still on the device."""

    tokens: Tensor  # (N,)
    logprobs: Tensor  # (N,)
    kept_sets: Tensor | None = None  # (N, K), as `Truncation.choose` gives them


class TokenChooser:
    """Chooses the tokens in one call of a sampler, and adds them to their responses.

    Attributes:
        stop: The stop rule of this call.
    """

    def __init__(self, stop: StopRule, temperature: float, limits: Limits) -> None:
        self.stop = limits.applied_to(stop)
        self._temperature = temperature
        self._truncation = limits.truncation

    def choose(self, logits: Tensor, uniforms: Tensor, responses: list[Response]) -> Choices:
        """Choose from logits (N, vocabulary) with random numbers (N,), and wait for nothing.

        A response with a constraint must have had its last choice recorded.
        """
        stored = [response.next_mask() for response in responses]
        if (masks := TokenMasks.of(stored, logits.device)) is None:
            return self._choose(logits, uniforms)
        logits = masks.apply(logits)
        choices = self._choose(logits, uniforms)
        if self._truncation.is_active:
            return choices
        # Rounding in the cumulative sum may land on a token that has no probability.
        is_barred = logits.gather(-1, choices.tokens[:, None])[:, 0] <= BANNED_LOGIT
        best, tokens = tempered_logprobs(logits, self._temperature or 1.0).max(-1)
        return Choices(
            tokens.where(is_barred, choices.tokens), best.where(is_barred, choices.logprobs)
        )

    def _choose(self, logits: Tensor, uniforms: Tensor) -> Choices:
        if self._temperature == 0 or not self._truncation.is_active:
            return Choices(*choose_tokens(logits, uniforms, self._temperature))
        logprobs = tempered_logprobs(logits, self._temperature)
        tokens, logprobs, kept_sets = self._truncation.choose(logprobs, uniforms)
        return Choices(tokens, logprobs, kept_sets if self._truncation.is_replayed else None)

    def record(self, responses: list[Response], steps: list[Choices]) -> int:
        """Add the choices of some steps to the responses, and return how many that has ended."""
        tokens = torch.stack([step.tokens for step in steps], 1)
        logprobs = torch.stack([step.logprobs for step in steps], 1)
        # Float64 holds a token id exactly, so ids and log-probabilities travel together.
        pairs = torch.stack([tokens.double(), logprobs.double()], 2).tolist()
        kept = [step.kept_sets for step in steps if step.kept_sets is not None]
        kept_sets = torch.stack(kept, 1).cpu().numpy() if kept else None

        num_ended = 0
        for slot, (response, choices) in enumerate(zip(responses, pairs, strict=True)):
            for step, (token, logprob) in enumerate(choices):
                if kept_sets is not None and response.ending is None:
                    ids = kept_sets[slot, step]
                    response.kept_sets.append(ids[ids >= 0].tobytes())
                if self.stop.extend(response, int(token), logprob):
                    num_ended += 1
        return num_ended


class FollowUps(Protocol):
    """A supply of responses that go on from earlier ones, such as a conversation's next turns.

    None of them ends more than `max_new_tokens` past the prompt that it first came from, unless
    `Limits.open_calls` is given.
    """

    def poll(self, wait: bool, /) -> list[Response]:
        """Return those that have become ready.

        With `wait` it waits for one, and an empty list then means that no more will come.
        """


class Sampler(Protocol):
    """Continues token ids with the policy that was last published."""

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None = None,
        limits: Limits = NO_LIMITS,
    ) -> None:
        """Fill in this rank's responses. Temperature 0 is greedy. Every rank must call this."""


def choose_tokens(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Sample by inverting the cumulative distribution.

    Args:
        logits: (N, vocabulary).
        uniforms: (N,) random numbers in [0, 1).
        temperature: Divides the logits. 0 picks the likeliest token.

    Returns:
        The tokens (N,) and their log-probabilities (N,).
    """
    can_fuse = temperature > 0 and is_gpu(logits.device)
    if can_fuse and DRAW_CHECK.passes(logits.device, logits.dtype, logits.shape[1]):
        return draw(logits, uniforms, 1 / temperature)
    return _choose_plainly(logits, uniforms, temperature)


def _choose_plainly(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = tempered_logprobs(logits, temperature or 1.0)
    if temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(-1)
        total = cumulative[:, -1:]  # rounding leaves it a little off 1
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * total, right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]


def _compare_draws(
    device: torch.device, dtype: torch.dtype, vocabulary: int
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    # At this temperature a few tokens have nearly all the probability, so rounding tips none.
    logits = random_tensors(device, dtype)(8, vocabulary)
    uniforms = torch.linspace(0.05, 0.95, 8).to(device)
    return draw(logits, uniforms, 8.0), _choose_plainly(logits, uniforms, 1 / 8)


DRAW_CHECK = SelfCheck("The sampling kernel", _compare_draws)
