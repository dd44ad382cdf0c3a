"""Compare a server's log-probabilities with ours.

An answer of 200 to a request to load weights does not show that the server samples from them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.inference.sampler_model import SamplerModel
from rlhf.inference.vllm.client import Server
from rlhf.models.capabilities import Capabilities
from rlhf.models.head import output_logits, tempered_logprobs
from rlhf.models.inputs import ModelInput, hidden_states, to_device
from rlhf.models.packing import Pack

_PREFIXES_PER_PROMPT = 4
_TOP_TOKENS = 5

# For each prefix, the log-probabilities of the likeliest next tokens, by token id.
TopLogprobs = list[dict[int, float]]


@dataclass
class Probe:
    """Asks our model and a server what comes after P prefixes of a few prompts."""

    model: SamplerModel
    capabilities: Capabilities
    prompts: list[list[int]]
    temperature: float

    def our_logits(self) -> Tensor:
        """Return the policy's logits (P, vocabulary), on the host. Every rank must call this."""
        device = self.model.device
        logits = []
        with self.model.loaded() as model:
            for prompt in self.prompts:
                last_tokens = [length - 1 for length in _prefix_lengths(prompt)]
                if self.capabilities.packing:
                    hidden = hidden_states(model, Pack([prompt], device).as_input())
                    logits.append(output_logits(model, hidden[0, last_tokens]))
                else:
                    inputs = ModelInput(to_device([prompt], device))
                    logits.append(model(**inputs.as_kwargs()).logits[0, last_tokens])
            return torch.cat(logits).float().cpu()

    def ask(self, server: Server, model_name: str) -> TopLogprobs:
        """Return what a server's model gives."""
        prefixes = [prompt[:n] for prompt in self.prompts for n in _prefix_lengths(prompt)]
        replies = server.complete(
            model_name,
            prefixes,
            temperature=self.temperature,
            max_tokens=1,
            logprobs=_TOP_TOKENS,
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


def _prefix_lengths(prompt: list[int]) -> list[int]:
    """The prefixes end in the second half, which a system prompt is least likely to fill."""
    cuts = (len(prompt) * i // (2 * _PREFIXES_PER_PROMPT) for i in range(_PREFIXES_PER_PROMPT))
    return sorted({len(prompt) - cut for cut in cuts})
