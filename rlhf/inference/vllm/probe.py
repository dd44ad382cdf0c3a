"""Whether a server samples from our policy. An answer of 200 to a request to load weights does not show that."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.inference.vllm.client import Server
from rlhf.models.capabilities import hidden_states, is_fast
from rlhf.models.head import output_logits, tempered_logprobs
from rlhf.models.packing import Pack, to_device

_PLACES = 4  # in each prompt
_TOP = 5


@dataclass
class Probe:
    """The likeliest next tokens after the starts of a few prompts. P counts those starts."""

    prompts: list[list[int]]
    temperature: float

    @torch.no_grad()
    def logits(self, model: PreTrainedModel, device: torch.device) -> Tensor:
        """(P, vocabulary), on the host."""
        if not is_fast(model):
            outputs = (
                model(input_ids=to_device([prompt], device), use_cache=False)
                for prompt in self.prompts
            )
            rows = [
                output.logits[0, [end - 1 for end in _ends(output.logits.shape[1])]]
                for output in outputs
            ]
            return torch.cat(rows).float().cpu()
        pack = Pack(self.prompts, device)
        places = [path[end - 1] for path in pack.paths for end in _ends(len(path))]
        return (
            output_logits(model, hidden_states(model, pack.tokens, pack.positions, pack)[0, places])
            .float()
            .cpu()
        )

    def ask(self, server: Server, model: str) -> list[dict[int, float]]:
        """The server's log-probabilities by token, for each start."""
        starts = [prompt[:end] for prompt in self.prompts for end in _ends(len(prompt))]
        replies = server.complete(
            model, starts, temperature=self.temperature, max_tokens=1, logprobs=_TOP, seed=0
        )
        return [
            {
                int(name.removeprefix("token_id:")): value
                for name, value in logprobs["top_logprobs"][0].items()
            }
            for _, logprobs in replies
        ]


def gap(served: list[dict[int, float]], logits: Tensor, temperature: float) -> float:
    """The mean distance of the log-probabilities, weighted by probability: in 16 bits the tail is mostly noise."""
    if any(token >= logits.shape[1] for top in served for token in top):
        return torch.inf
    total = 0.0
    for top, ours in zip(served, tempered_logprobs(logits, temperature), strict=True):
        theirs = torch.tensor(list(top.values()))
        total += (theirs.softmax(0) * (theirs - ours[list(top)]).abs()).sum().item()
    return total / len(served)


def _ends(length: int) -> list[int]:
    """In the second half, which a system prompt is least likely to fill."""
    return sorted({length - length * place // (2 * _PLACES) for place in range(_PLACES)})
