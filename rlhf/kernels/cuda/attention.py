"""Calls of torch's fused attention kernels on sequences of unequal lengths.

The public `varlen_attn` wraps the same flash operator, but its arguments change with each release,
and it has nothing for float32. Both kernels align the causal mask at the lower right: a sequence's
last query sees all of its keys.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rlhf.utils.devices import is_planned

FLASH_PAGE_SIZE = 256  # the smallest page that flash attention takes
HAS_PAGED_FLASH = "block_table" in str(torch.ops.aten._flash_attention_forward.default._schema)
_SPLITS_PAGED_KEYS = torch.__version__ >= "2.13.0.dev0"  # earlier releases refuse `num_splits`
_CAUSAL_FROM_LOWER_RIGHT = 2


class Offsets(NamedTuple):
    """Where each sequence begins among the queries and among the keys."""

    queries: Tensor  # (sequences + 1,), int32
    keys: Tensor  # (sequences + 1,), int32
    max_queries: int  # no sequence has more
    max_keys: int


def fits_flash(key: Tensor, value: Tensor) -> bool:
    """Whether flash attention takes heads (..., dim) of this dtype and size, on their card."""
    if key.is_cuda and torch.cuda.get_device_capability(key.device) < (8, 0):
        return False
    if key.dtype == torch.float16 and is_planned(key.device):
        return False  # A plan in fp16 is for such a card.
    dim = key.shape[-1]
    return key.dtype.itemsize == 2 and dim == value.shape[-1] and dim % 8 == 0 and dim <= 256


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Offsets,
    scale: float,
    window: int | None,
    **paging: Tensor,
) -> Tensor:
    """Return causal attention in 16 bits. Every tensor is (tokens, heads, dim).

    With `block_table` (sequences, pages) and `seqused_k` (sequences,) as `paging`, the keys and
    values are (pages, page size, heads, dim) instead. Older releases of torch lack that form.
    """
    # Where the kernel cannot treat a group of heads as the queries, splitting the keys over the
    # card's processors leaves all rows but the first unwritten (pytorch#194167).
    regroups = query.shape[-2] > key.shape[-2] and window is None
    splits = {"num_splits": 1} if paging and _SPLITS_PAGED_KEYS and not regroups else {}
    return torch.ops.aten._flash_attention_forward.default(
        query,
        key,
        value,
        *offsets,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
        **paging,
        **splits,
    )[0]


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, scale: float
) -> Tensor:
    """Return causal attention in any dtype, on any card. Every tensor is (tokens, heads, dim)."""
    queries_per_key = query.shape[1] // key.shape[1]
    if queries_per_key > 1:
        key = key.repeat_interleave(queries_per_key, 1)
        value = value.repeat_interleave(queries_per_key, 1)
    output = torch.ops.aten._efficient_attention_forward.default(
        query[None],
        key[None],
        value[None],
        None,
        *offsets,
        dropout_p=0.0,
        custom_mask_type=_CAUSAL_FROM_LOWER_RIGHT,
        compute_log_sumexp=torch.is_grad_enabled(),
        scale=scale,
    )[0]
    return output.squeeze(0)
