"""Compare vLLM's log-probabilities with ours.

An answer of 200 to a request to load weights does not show that the server samples from them.
"""

import torch
from torch import Tensor
from torch.distributed.fsdp import register_fsdp_forward_method

from rlhf.data.episode import Episode
from rlhf.inference.vllm.client import Server
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.head import tempered_logprobs
from rlhf.models.layouts.microbatch import Microbatch
from rlhf.models.layouts.padding import PaddedRows
from rlhf.models.precision import Precision

TOP_TOKENS = 5
_PREFIXES_PER_PROMPT = 4
_TOLERANCE_32_BITS = 1e-3
_TOLERANCE_16_BITS = 0.1

# For each prefix, the log-probabilities of the likeliest next tokens, by token id.
TopLogprobs = list[dict[int, float]]


class Probe:
    """Asks the policy and vLLM what comes after P prefixes of a few prompts.

    It runs the policy that is being trained, so a sharded one is gathered a layer at a time.

    Attributes:
        prefixes: The P lists of token ids.
        temperature: The temperature at which the two are compared.
    """

    def __init__(
        self, policy: PolicyNetwork, precision: Precision, prompts: list[list[int]]
    ) -> None:
        self.prefixes = [prompt[:n] for prompt in prompts for n in _prefix_lengths(prompt)]
        self.temperature = policy.temperature
        self._policy = policy
        self._precision = precision
        self._episodes = [_with_actions_after_prefixes(prompt) for prompt in prompts]
        register_fsdp_forward_method(policy, "logits")

    @torch.no_grad()
    def our_logits(self) -> Tensor:
        """Return the policy's logits (P, vocabulary), on the host. Every rank must call this."""
        device = self._precision.device
        if self._policy.capabilities.packing:
            batches = [Microbatch(self._episodes, device)]
        else:
            batches = [Microbatch([episode], device, PaddedRows) for episode in self._episodes]
        with self._precision.autocast():
            return torch.cat([self._policy.logits(batch) for batch in batches]).float().cpu()

    def tolerance(self, their_dtype: torch.dtype | None) -> float:
        """Return the nats by which rounding alone may set vLLM apart from the policy."""
        if their_dtype == torch.float32 and not self._precision.is_mixed:
            return _TOLERANCE_32_BITS
        # A low temperature magnifies the rounding of the logits.
        return _TOLERANCE_16_BITS / min(self.temperature, 1) ** 0.5

    def ask(self, server: Server, model_name: str) -> TopLogprobs:
        """Return what a server's model gives."""
        replies = server.complete(
            model_name,
            self.prefixes,
            temperature=self.temperature,
            max_tokens=1,
            logprobs=TOP_TOKENS,
            seed=0,
        )
        return [_by_token_id(logprobs["top_logprobs"][0]) for _, logprobs in replies]


def logprob_gap(served: TopLogprobs, logits: Tensor, temperature: float) -> float:
    """Return the mean distance between a server's log-probabilities and those of `logits`.

    It is weighted by probability, since in 16 bits the tail is mostly noise.
    """
    vocabulary_size = logits.shape[1]
    if any(max(top) >= vocabulary_size for top in served):
        return torch.inf
    total = 0.0
    for top, ours in zip(served, tempered_logprobs(logits, temperature), strict=True):
        theirs = torch.tensor(list(top.values()))
        total += (theirs.softmax(0) * (theirs - ours[list(top)]).abs()).sum().item()
    return total / len(served)


def _by_token_id(top_logprobs: dict[str, float]) -> dict[int, float]:
    return {int(name.removeprefix("token_id:")): value for name, value in top_logprobs.items()}


def _with_actions_after_prefixes(prompt: list[int]) -> Episode:
    tokens = [*prompt, 0]
    lengths = _prefix_lengths(prompt)
    actions = [position in lengths for position in range(len(tokens))]
    return Episode(tokens, actions, [0.0] * len(lengths))


def _prefix_lengths(prompt: list[int]) -> list[int]:
    """The prefixes end in the second half, which a system prompt is least likely to fill."""
    cuts = (len(prompt) * i // (2 * _PREFIXES_PER_PROMPT) for i in range(_PREFIXES_PER_PROMPT))
    return sorted({len(prompt) - cut for cut in cuts})
