"""Triton kernels over logits (rows, VOCABULARY). `logits.py` launches them, and has the shapes.

One program serves a row and reads each logit once, so a row's result does not depend on the others.
Sums are kept relative to the largest logit so far, as in an online softmax.
"""
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

_LOWEST = tl.constexpr(-1e30)  # stands for -inf, whose product with a probability of 0 is NaN


@triton.jit
def _row(pointer, VOCABULARY: tl.constexpr):
    return pointer + tl.program_id(0).to(tl.int64) * VOCABULARY  # a chunk may pass 2**31 logits


@triton.jit
def _read(logits, columns, scale, VOCABULARY: tl.constexpr):
    values = tl.load(_row(logits, VOCABULARY) + columns, columns < VOCABULARY, float("-inf"))
    values = values.to(tl.float32) * scale
    return tl.where(values < _LOWEST, _LOWEST, values)  # unlike `maximum`, this keeps a NaN


@triton.jit
def score(logits, targets, results, scale, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    top = tl.full((), _LOWEST, tl.float32)
    total = tl.zeros((), tl.float32)  # of exp(logit - top)
    moment = tl.zeros((), tl.float32)  # of exp(logit - top) * (logit - top)
    for start in range(0, VOCABULARY, BLOCK):
        values = _read(logits, start + tl.arange(0, BLOCK), scale, VOCABULARY)
        new_top = tl.maximum(top, tl.max(values, 0))
        shrink, weights = tl.exp(top - new_top), tl.exp(values - new_top)
        moment = shrink * (moment + total * (top - new_top))
        moment += tl.sum(weights * (values - new_top), 0)
        total = shrink * total + tl.sum(weights, 0)
        top = new_top
    target = _read(logits, tl.load(targets + tl.program_id(0)), scale, VOCABULARY)
    tl.store(_row(results, 4), target - top - tl.log(total))
    tl.store(_row(results, 4) + 1, tl.log(total) - moment / total)
    tl.store(_row(results, 4) + 2, top)
    tl.store(_row(results, 4) + 3, tl.log(total))


@triton.jit
def score_backward(
    logits, targets, results, slopes, output, scale, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
):
    entropy = tl.load(_row(results, 4) + 1)
    top, log_total = tl.load(_row(results, 4) + 2), tl.load(_row(results, 4) + 3)
    grad_logprob, grad_entropy = tl.load(_row(slopes, 2)), tl.load(_row(slopes, 2) + 1)
    # Blocks are independent here, so each has a program of its own.
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logprobs = _read(logits, columns, scale, VOCABULARY) - top - log_total
    probabilities = tl.exp(logprobs)
    # For a likely target the two terms nearly cancel, so they meet before any rounding.
    is_target = (columns == tl.load(targets + tl.program_id(0))).to(tl.float32)
    gradient = grad_logprob * (is_target - probabilities)
    gradient -= grad_entropy * (probabilities * (logprobs + entropy))
    tl.store(_row(output, VOCABULARY) + columns, gradient * scale, columns < VOCABULARY)


@triton.jit
def _invert(weights, point, SIZE: tl.constexpr):
    """Return the place at which the running sum passes `point`, and how far into it that is.

    Whatever the rounding, it is never a place without weight.
    """
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    has_passed = (tl.cumsum(weights, 0) > point) & (weights > 0)
    place = tl.min(tl.where(has_passed, places, last), 0)
    return place, point - tl.sum(tl.where(places < place, weights, 0.0), 0)


@triton.jit
def draw(
    logits,
    uniforms,
    tokens,
    logprobs,
    scale,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    top = tl.full((), _LOWEST, tl.float32)
    totals = tl.zeros((BLOCKS,), tl.float32)  # of exp(logit - top), for each block
    for start in range(0, VOCABULARY, BLOCK):
        values = _read(logits, start + tl.arange(0, BLOCK), scale, VOCABULARY)
        new_top = tl.maximum(top, tl.max(values, 0))
        own, earlier = tl.sum(tl.exp(values - new_top), 0), totals * tl.exp(top - new_top)
        totals = tl.where(tl.arange(0, BLOCKS) == start // BLOCK, own, earlier)
        top = new_top
    # Choose a block and then a token in it, so that only that block is read again.
    total = tl.sum(totals, 0)
    block, rest = _invert(totals, tl.load(uniforms + tl.program_id(0)) * total, BLOCKS)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    weights = tl.exp(_read(logits, columns, scale, VOCABULARY) - top)
    place, _ = _invert(tl.where(columns < VOCABULARY, weights, 0.0), rest, BLOCK)
    token = block * BLOCK + place
    logprob = _read(logits, token, scale, VOCABULARY) - top - tl.log(total)
    tl.store(tokens + tl.program_id(0), token)
    tl.store(logprobs + tl.program_id(0), tl.where(top > _LOWEST, logprob, float("nan")))
