"""The chunked output head against a dense one."""

import torch

from rlhf.models.head import Entropy, chunked_logprobs, tempered_logprobs


def test_the_head_never_makes_or_keeps_more_than_a_chunk_of_logits():
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 32_000), torch.randn(50, 8, requires_grad=True)
    targets, rows, kept = torch.randint(32_000, (50,)), [], []
    hook = head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t
    ):
        picked, entropy = chunked_logprobs(head, hidden, targets, 0.7, 16, Entropy.TRAIN)
    found = torch.autograd.grad(picked.sum() + entropy.sum(), [hidden, head.weight])
    hook.remove()
    assert max(rows) == 16
    assert not any(32_000 in shape for shape in kept)
    dense = torch.distributions.Categorical(logits=head(hidden).double() / 0.7)
    torch.testing.assert_close(picked, dense.log_prob(targets).float())
    torch.testing.assert_close(entropy, dense.entropy().float(), rtol=1e-5, atol=1e-5)
    expected = torch.autograd.grad(
        dense.log_prob(targets).sum() + dense.entropy().sum(), [hidden, head.weight]
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_bf16_logits_give_float32_logprobs():
    logits = (torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)) * 4).bfloat16()
    found = tempered_logprobs(logits, 0.7)
    assert found.dtype == torch.float32
    assert (found - (logits.double() / 0.7).log_softmax(-1)).abs().max() < 1e-5
