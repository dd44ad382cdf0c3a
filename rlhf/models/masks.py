"""The tokens that a grammar allows at each step, from the sampler to the losses.

A mask has a bit for each token id, lowest first. It is stored compressed, and equal masks are one
object, since most steps allow nearly nothing or are like an earlier one.
"""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from rlhf.kernels.cuda.head import BANNED_LOGIT


@functools.lru_cache(maxsize=1024)
def stored_mask(bits: bytes) -> bytes:
    """Return a mask in the form in which responses and episodes keep it."""
    return zlib.compress(bits, 1)


@functools.lru_cache(maxsize=1024)
def widened_mask(mask: bytes, signs: tuple[int, ...], tokens: tuple[int, ...]) -> bytes:
    """Let a stored mask allow the `tokens` too, if it allows one of the `signs`."""
    bits = int.from_bytes(zlib.decompress(mask), "little")
    if not any(bits >> sign & 1 for sign in signs):
        return mask
    for token in tokens:
        bits |= 1 << token
    return stored_mask(bits.to_bytes(bits.bit_length() // 8 + 1, "little"))


@dataclass(frozen=True)
class TokenMasks:
    """The masks of N steps.

    Attributes:
        table: (distinct masks, bytes), uint8.
        rows: (N,), each step's row of the table. Row 0 stands for a step that allows every token.
    """

    table: Tensor
    rows: Tensor

    @classmethod
    def of(cls, masks: Sequence[bytes | None], device: torch.device) -> "TokenMasks | None":
        """Unpack stored masks. Return None if no step has one."""
        row_of = {mask: row for row, mask in enumerate(dict.fromkeys([None, *masks]))}
        if len(row_of) == 1:
            return None
        unpacked = [zlib.decompress(mask) if mask else b"" for mask in row_of]
        width = max(map(len, unpacked))
        joined = bytearray().join(bits.ljust(width, b"\0") for bits in unpacked)
        table = torch.from_numpy(numpy.frombuffer(joined, numpy.uint8)).view(-1, width)
        rows = torch.tensor([row_of[mask] for mask in masks])
        return cls(table.to(device, non_blocking=True), rows.to(device, non_blocking=True))

    def __getitem__(self, steps: Tensor | slice) -> "TokenMasks":
        return TokenMasks(self.table, self.rows[steps])

    def apply(self, logits: Tensor) -> Tensor:
        """Give the tokens that are not allowed no probability in logits (N, vocabulary)."""
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        bits = (self.table[self.rows][:, :, None] >> shifts & 1).flatten(1)
        # A head may have more rows than its tokenizer has tokens, or fewer.
        bits = F.pad(bits, (0, logits.shape[1] - bits.shape[1]))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits.masked_fill((bits == 0) & (self.rows != 0)[:, None], BANNED_LOGIT)
