"""Stand-ins for the operators that only CUDA has, with the limits that torch's own kernels check.

They take and return tensors on the host.
"""

import itertools

import torch

from rlhf.kernels.cuda import logits as ours

aten = torch.ops.aten
_FLASH_PAGE = 256
_CAUSAL_FROM_LOWER_RIGHT = 2


def _attention_weights(query, key, scale, is_causal, window_left):
    """Return (heads, queries, keys). The causal mask is aligned at the lower right."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) * scale
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    if is_causal:
        scores.masked_fill_(distance < 0, -torch.inf)
    if window_left is not None and window_left >= 0:
        scores.masked_fill_(distance > window_left, -torch.inf)
    return scores.softmax(-1)


def _attend(query, key, value, *mask):
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    output = torch.einsum("hqk,khd->qhd", _attention_weights(query, key, *mask), value.float())
    return output.to(query.dtype)


def _attend_backward(grad, query, key, value, scale, *mask):
    weights = _attention_weights(query, key, scale, *mask)
    groups = (key.shape[1], query.shape[1] // key.shape[1])
    key, value = (states.float().repeat_interleave(groups[1], 1) for states in (key, value))
    grad_weights = torch.einsum("qhd,khd->hqk", grad.float(), value)
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * scale
    gradients = (
        torch.einsum("hqk,khd->qhd", grad_scores, key),
        torch.einsum("hqk,qhd->khd", grad_scores, query.float()).unflatten(1, groups).sum(2),
        torch.einsum("hqk,qhd->khd", weights, grad.float()).unflatten(1, groups).sum(2),
    )
    return [gradient.to(query.dtype) for gradient in gradients]


def _spans(offsets, total, longest):
    assert offsets.dtype == torch.int32, "cu_seqlens must have dtype int32"
    assert offsets.is_contiguous()
    assert offsets[0] == 0
    assert offsets[-1] == total
    assert 0 < offsets.diff().min() <= offsets.diff().max() <= longest
    return [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]


def _span_pairs(query, key, query_offsets, key_offsets, max_q, max_k):
    query_spans = _spans(query_offsets, len(query), max_q)
    return zip(query_spans, _spans(key_offsets, len(key), max_k), strict=True)


def varlen(query, key, value, sizes, *mask):
    pairs = _span_pairs(query, key, *sizes)
    return torch.cat([_attend(query[q], key[k], value[k], *mask) for q, k in pairs])


def varlen_backward(grad, query, key, value, sizes, *mask):
    pairs = _span_pairs(query, key, *sizes)
    parts = [_attend_backward(grad[q], query[q], key[k], value[k], *mask) for q, k in pairs]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def paged(query, key, value, block_table, lengths, *mask):
    outputs = []
    for row_query, pages, length in zip(query, block_table, lengths, strict=True):
        keys, values = (pool[pages].flatten(0, 1)[:length] for pool in (key, value))
        outputs.append(_attend(row_query[None], keys, values, *mask))
    return torch.cat(outputs)


def _check_states(query, key, value):
    assert query.dtype == key.dtype == value.dtype, "query, key and value must have one dtype"
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1


def _flash_forward(
    query,
    key,
    value,
    cum_seq_q,
    cum_seq_k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    return_debug_mask,
    *,
    scale,
    window_size_left=None,
    window_size_right=None,
    seqused_k=None,
    block_table=None,
    num_splits=None,
):
    _check_states(query, key, value)
    assert torch.cuda.get_device_capability() >= (8, 0), "FlashAttention only supports Ampere GPUs"
    assert query.dtype.itemsize == 2, "FlashAttention only supports fp16 and bf16"
    assert query.shape[-1] % 8 == 0
    assert query.shape[-1] == value.shape[-1] <= 256
    mask = (scale, is_causal or window_size_right == 0, window_size_left)
    if block_table is None:
        assert seqused_k is None
        output = varlen(query, key, value, (cum_seq_q, cum_seq_k, max_q, max_k), *mask)
    else:
        assert key.shape[1] % _FLASH_PAGE == 0, "the page size must be divisible by 256"
        assert block_table.dtype == seqused_k.dtype == cum_seq_k.dtype == torch.int32
        assert len(block_table) == len(seqused_k) == len(cum_seq_k) - 1
        assert seqused_k.max() <= max_k
        assert len(_spans(cum_seq_q, len(query), max_q)) == len(query), "one query a row"
        output = paged(query, key, value, block_table, seqused_k, *mask)
        # As in torch 2.13 (pytorch#194167), on a card that splits the keys of up to three rows.
        regroups = query.shape[1] > key.shape[2] and window_size_left is None
        if not regroups and num_splits != 1 and len(query) < 4 and block_table.shape[1] > 1:
            output[1:] = torch.nan
    logsumexp = torch.zeros(query.shape[1], len(query))
    return output, logsumexp, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(
    grad, query, key, value, *rest, scale, window_size_left=None, window_size_right=None
):
    _, _, *sizes, _, is_causal, _, _ = rest
    mask = (scale, is_causal or window_size_right == 0, window_size_left)
    return varlen_backward(grad, query, key, value, sizes, *mask)


def _efficient_forward(query, key, value, bias, *rest, scale):
    """`rest` ends with `compute_log_sumexp`, unless that has its default."""
    _check_states(query, key, value)
    sizes = rest[:4]
    assert bias is None
    assert rest[5] == _CAUSAL_FROM_LOWER_RIGHT
    assert len(query) == 1, "cu_seqlens need a batch of one"
    assert query.shape[2] == key.shape[2], "this kernel takes no grouped keys"
    output = varlen(query[0], key[0], value[0], sizes, scale, True, None)[None]
    logsumexp = torch.zeros(len(sizes[0]) - 1 if any(rest[6:]) else 0)
    return output, logsumexp, torch.zeros(()), torch.zeros(()), *sizes[2:]


def _efficient_backward(grad, query, key, value, bias, output, *rest, scale):
    *sizes, logsumexp = rest[:5]
    assert sizes[2] <= query.shape[1], "Invalid max_seqlen_q"
    assert sizes[3] <= key.shape[1], "Invalid max_seqlen_k"
    assert len(logsumexp), "the forward pass did not compute the log-sum-exp"
    gradients = varlen_backward(grad[0], query[0], key[0], value[0], sizes, scale, True, None)
    return *(gradient[None] for gradient in gradients), None


def _rms_norm(inputs, shape, weight, epsilon):
    assert inputs.dtype == weight.dtype
    scale = (inputs.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (inputs * scale * weight).to(inputs.dtype).contiguous(), scale


def _rms_norm_backward(grad, inputs, shape, scale, weight, output_mask):
    normed = inputs * scale
    grad_normed = grad.float() * weight
    grad_inputs = (grad_normed - normed * (grad_normed * normed).mean(-1, keepdim=True)) * scale
    grad_weight = (grad * normed).flatten(0, -2).sum(0)
    return grad_inputs.to(inputs.dtype), grad_weight.to(weight.dtype)


def _mm(left, right, out_dtype):
    assert left.dtype == right.dtype
    return (left.float() @ right.float()).to(out_dtype)


def _addmm_out(summand, left, right, out_dtype, *, out):
    assert summand.dtype == out.dtype == out_dtype
    return torch.add(summand, _mm(left, right, out_dtype), out=out)


def _histc(values, *args):
    return torch.histc(values.float(), *args).to(values.dtype)


def _score(logits, targets, scale):
    logprobs = (logits.float() * scale).log_softmax(1)
    entropy = -(logprobs.exp() * logprobs).sum(1, keepdim=True)
    return torch.cat([logprobs.gather(1, targets[:, None]), entropy], 1).repeat(1, 2)


def _score_backward(logits, dtype, targets, scores, slopes, scale):
    logprobs = (logits.float() * scale).log_softmax(1)
    gradient = -logprobs.exp() * (slopes[:, :1] + slopes[:, 1:] * (logprobs + scores[:, 1:2]))
    return (gradient.scatter_add(1, targets[:, None], slopes[:, :1]) * scale).to(dtype)


def _draw(logits, uniforms, scale):
    logprobs = (logits.float() * scale).log_softmax(1)
    sums = logprobs.exp().cumsum(1)
    tokens = (sums[:, :-1] <= uniforms[:, None] * sums[:, -1:]).sum(1)
    return tokens, logprobs.gather(1, tokens[:, None])[:, 0]


KERNELS = {
    # Triton's interpreter is too slow for whole runs. tests/kernels/test_triton.py uses it.
    ours.score._opoverload: _score,
    ours.score_backward._opoverload: _score_backward,
    ours.draw._opoverload: _draw,
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._efficient_attention_forward.default: _efficient_forward,
    aten._efficient_attention_backward.default: _efficient_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten.mm.dtype: _mm,
    aten.addmm.dtype_out: _addmm_out,
    aten.histc.default: _histc,
}


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    """Attend in one launch, as CUDA's fused kernels do. This one takes tensors on any device."""
    if not query.is_cuda or query.shape[-1] != value.shape[-1]:
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = (states.to(dtype) for states in (query, key, value))
    if attn_mask is not None:
        assert query.shape[1] == key.shape[1], "grouped keys with a mask have no fused kernel"
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).where(attn_mask, -torch.inf)
        attn_mask = attn_mask.to(query.dtype)
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale
    )[0]
