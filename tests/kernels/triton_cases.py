"""Our Triton kernels against float64. `TRITON_INTERPRET=1 python -m` runs this on the CPU."""

import torch

from rlhf.kernels.cuda.logits import draw, score, score_backward
from rlhf.kernels.cuda.self_check import random_tensors

VOCABULARIES = (151_936, 4097, 3)


def score_error(vocabulary, device):
    """Return the largest errors of the log-probabilities, the entropies and their gradient."""
    random = random_tensors(device, torch.float32)
    logits, slopes = 3 * random(3, vocabulary), random(3, 2)
    logits[0, 0], logits[:, 1] = 25, -1e9  # a token that is all but certain, and a banned one
    targets = torch.tensor([0, 0, vocabulary - 1], device=device)
    scores = score(logits, targets, 1.25)
    gradient = score_backward(logits, torch.float32, targets, scores, slopes, 1.25)

    leaf = logits.double().requires_grad_()
    logprobs = (1.25 * leaf).log_softmax(1)
    entropy = -(logprobs.exp() * logprobs).sum(1, keepdim=True)
    exact = torch.cat([logprobs.gather(1, targets[:, None]), entropy], 1)
    exact.backward(slopes.double())
    return [
        *(scores[:, :2] - exact).abs().amax(0).tolist(),
        (gradient - leaf.grad).abs().max().item(),
    ]


def draw_error(vocabulary, device):
    """Return how far a quantile lies outside its token's share, and the log-probability's error."""
    logits = 3 * random_tensors(device, torch.float16)(4, vocabulary)
    logits[0, : vocabulary // 2] = logits[1, vocabulary // 2 :] = -torch.inf  # as under a grammar
    uniforms = torch.tensor([0.0, 1 - 2**-24, 0.37, 0.999], device=device)
    tokens, logprobs = draw(logits, uniforms, 1.25)
    alone = draw(logits[2:3], uniforms[2:3], 1.25)
    assert (alone[0].item(), alone[1].item()) == (tokens[2].item(), logprobs[2].item())

    exact = (1.25 * logits.double()).log_softmax(1)
    own, end = (each.gather(1, tokens[:, None])[:, 0] for each in (exact, exact.exp().cumsum(1)))
    outside = torch.maximum(uniforms - end, end - own.exp() - uniforms).clamp(min=0)
    return [outside.max().item(), (logprobs - own).abs().max().item()]


def check(device):
    for vocabulary in VOCABULARIES:
        errors = score_error(vocabulary, device) + draw_error(vocabulary, device)
        print(vocabulary, *(f"{error:.1e}" for error in errors))
        assert all(error < 1e-5 for error in errors)
    # The sampler notices broken weights by the log-probability, and must get a token all the same.
    broken = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3], device=device)
    tokens, logprobs = draw(broken, torch.full((3,), 0.9, device=device), 1.0)
    assert logprobs.isnan().all()
    assert ((tokens >= 0) & (tokens < 3)).all()


if __name__ == "__main__":
    check(torch.device("cpu"))
