"""What every sampler shares: its interface, the choice of a token, and the rule for stopping."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from rlhf.data.episode import Ending
from rlhf.errors import RunError
from rlhf.models.head import tempered_logprobs


@dataclass
class Response:
    """Handed to a sampler empty, and filled in by it."""

    prompt: list[int]
    seed: int  # names this response's own random stream
    limit: int | None = None  # of tokens, if below the rule's
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ending: Ending | None = None

    def uniforms(self, count: int) -> Tensor:
        """(count,): one number in [0, 1) for each token, drawn on the host so that every device gets the same."""
        return torch.rand(count, generator=torch.Generator().manual_seed(self.seed))


@dataclass(frozen=True)
class StopRule:
    max_new_tokens: int
    eos_ids: frozenset[int]
    strings: Sequence[str] = ()
    decode: Callable[[list[int]], str] = str

    def limit(self, response: Response) -> int:
        return response.limit or self.max_new_tokens

    def extend(self, response: Response, token: int, logprob: float) -> None:
        """Add a token, and set the ending if it is the last. The token that stops a response is part of it."""
        response.tokens.append(token)
        response.logprobs.append(logprob)
        if token in self.eos_ids:
            response.ending = "eos"
        elif self.strings and self._ends_in_string(response.tokens):
            response.ending = "stop"
        elif len(response.tokens) == self.limit(response):
            response.ending = "length"

    def _ends_in_string(self, tokens: list[int]) -> bool:
        # A token is at least a byte; one more keeps a tokenizer from dropping the tail's leading space.
        tail = self.decode(tokens[-max(len(string.encode()) for string in self.strings) - 1 :])
        return any(string in tail for string in self.strings)


class FollowUps(Protocol):
    """Responses that go on from earlier ones. None ends over `max_new_tokens` past its first prompt."""

    def poll(self, patience: bool) -> list[Response]:
        """Those that have become ready. With `patience` it waits for one, and an empty list means that all is over."""


class Weights(Protocol):
    def capture(self, version: int) -> Callable[[], None]:
        """Collective: take the policy as it is now. Calling the result, which is collective too, samples from that."""


class Sampler(Protocol):
    @property
    def weights(self) -> Weights: ...

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: Callable[[int], bool],
        follow_ups: FollowUps | None = None,
    ) -> None:
        """Collective: complete this rank's responses with the weights last taken; temperature 0 is greedy.

        `on_progress` is told how many are done, and returns False to give up the rest.
        """


def decode_response(
    response: Response, tokenizer: PreTrainedTokenizerBase, with_markup: bool = False
) -> str:
    """The text of a response that has ended."""
    if not sum(response.logprobs) <= 0:
        raise RunError(
            "The policy's logits are not finite. Resume from an earlier checkpoint with a lower optim.lr."
        )
    # An EOS that only the model's config declares is no special token to the tokenizer.
    tokens = response.tokens[:-1] if response.ending == "eos" else response.tokens
    return tokenizer.decode(tokens, skip_special_tokens=not with_markup)


def choose_tokens(logits: Tensor, uniforms: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Tokens (N,) and their log-probabilities (N,), by inverting the cumulative distribution at `uniforms` (N,)."""
    logprobs = tempered_logprobs(logits, temperature or 1.0)
    if temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(-1)
        # Scaled by the total, which rounding leaves a little off 1.
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]
