"""Give an advantage, or a loss's `prepare`, as much of a ragged batch as its class `reads`.

Both look beyond one response, and the responses lie on several ranks. Every rank must call each
function. In shapes, B counts all ranks' rows, and N this rank's positions end to end.
"""

from dataclasses import replace

import torch
from torch import Tensor

from rlhf.algorithms import GAE, Advantage, Batch, Loss, discounted_returns
from rlhf.algorithms.masked import select
from rlhf.algorithms.parts import WhitenedAdvantage
from rlhf.core.ragged import RaggedBatch
from rlhf.errors import UserError

_LOGPROBS = ("prepared", "old_logprobs", "sampler_logprobs")


def with_advantages(
    advantage: Advantage, batch: RaggedBatch, scores_differ: bool = True
) -> RaggedBatch:
    """Return the batch with its `advantages`, and with its `returns` if there is a critic.

    Unless `scores_differ`, whitening only centres: all that is left to scale up is noise and KL.
    """
    if advantage.reads == "everything":
        return _on_whole_rollout(advantage, batch)

    # Whitening spans all ranks, so it is done here, around the part that reads less.
    inputs, estimate, targets, whitens = batch, advantage.__call__, advantage.returns, False
    if isinstance(advantage, WhitenedAdvantage):
        estimate, targets, whitens = advantage.estimate, advantage.targets, advantage.whiten
        if advantage.whiten_rewards:
            inputs = batch.with_tokens(rewards=batch.whiten(batch["rewards"], keep_mean=True))

    if advantage.reads == "totals":
        totals = _totals(inputs)
        of_responses = checked_shape(estimate(totals), totals, advantage)[:, 0]
        advantages = batch.to_tokens(batch.keep_local(of_responses))
    else:
        advantages = inputs.map_rows(lambda rows: checked_shape(estimate(rows), rows, advantage))
    if whitens:
        advantages = (
            batch.whiten(advantages) if scores_differ else advantages - batch.mean(advantages)
        )
    batch = batch.with_tokens(advantages=select(advantages, batch["mask"]))
    if advantage.needs_critic:
        returns = inputs.map_rows(lambda rows: checked_shape(targets(rows), rows, advantage))
        batch = batch.with_tokens(returns=returns)
    return batch


def real_returns(advantage: Advantage, batch: RaggedBatch) -> Tensor:
    """Return the rewards that really followed each action, (N,), with no critic's guess in them."""
    gamma = advantage.gamma if isinstance(advantage, GAE) else 1.0
    if isinstance(advantage, WhitenedAdvantage) and advantage.whiten_rewards:
        batch = batch.with_tokens(rewards=batch.whiten(batch["rewards"], keep_mean=True))
    return batch.map_rows(lambda rows: discounted_returns(rows.rewards, rows.mask, gamma))


def wants_own_targets(advantage: Advantage) -> bool:
    """Whether it says what its critic is to learn, which a critic of real returns cannot obey."""
    if not isinstance(advantage, GAE):
        return True
    is_overridden = (type(advantage).returns, type(advantage).targets) != (GAE.returns, GAE.targets)
    return is_overridden or advantage.critic_lam not in (None, 1)


def _on_whole_rollout(advantage: Advantage, batch: RaggedBatch) -> RaggedBatch:
    whole = batch.gather_padded()
    advantages = checked_shape(advantage(whole), whole, advantage)
    whole = replace(whole, advantages=select(advantages, whole.mask))
    # The class may have changed other fields in place, such as the mask.
    fields = {name: getattr(whole, name) for name in [*batch.local.per_token, "advantages"]}
    if advantage.needs_critic:
        fields["returns"] = checked_shape(advantage.returns(whole), whole, advantage)
    return batch.with_tokens(**{name: batch.keep_local_tokens(fields[name]) for name in fields})


def _totals(batch: RaggedBatch) -> Batch:
    """Return all ranks' responses as if each were one token with its whole reward, (B, 1)."""
    per_row = {name: batch.gather_rows(values) for name, values in batch.local.per_row.items()}
    rewards = batch.gather_rows(batch.row_sums(batch["rewards"]).float())[:, None]
    return batch.labelled(Batch.of(torch.ones(batch.size, 1), rewards=rewards, **per_row))


def with_prepared(
    loss: Loss, logprobs: Tensor, minibatch: RaggedBatch, old_logprobs: Tensor
) -> RaggedBatch:
    """Return the minibatch with its `prepared`.

    Args:
        logprobs: The current policy's, (N,).
        old_logprobs: Those that the loss is to take for the old ones, (N,).
    """
    # The current log-probabilities travel in the field that is about to be filled.
    view = minibatch.with_tokens(prepared=logprobs, old_logprobs=old_logprobs)
    if loss.reads == "totals":
        seen = _log_prob_totals(view)
    elif loss.reads == "tokens":
        seen = view.gather_end_to_end(["mask", "advantages", *_LOGPROBS])
    else:
        seen = view.gather_padded()
    prepared = loss.prepare(seen.prepared, replace(seen, prepared=torch.zeros_like(seen.prepared)))

    if loss.reads == "tokens":
        return minibatch.with_tokens(prepared=minibatch.keep_local_run(prepared[0]))
    if loss.reads == "totals":
        prepared = prepared.float()
    return minibatch.with_rows(prepared=minibatch.keep_local(prepared))


def _log_prob_totals(batch: RaggedBatch) -> Batch:
    """Return all ranks' responses as one token each, with the mean of their advantages, (B, 1)."""

    def totals(name: str) -> Tensor:
        return batch.gather_rows(batch.row_sums(select(batch[name], batch["mask"])))[:, None]

    lengths = totals("mask")
    responses = Batch.of(
        lengths > 0,
        groups=batch.gather_rows(batch["groups"]),
        advantages=totals("advantages") / lengths.clamp(min=1),
        **{name: totals(name) for name in _LOGPROBS},
    )
    return batch.labelled(responses)


def checked_shape(values: Tensor, batch: Batch, part: Advantage | Loss) -> Tensor:
    """Return (B, T). Refuse a shape that would broadcast the wrong way, such as (B,)."""
    if values.shape not in (batch.mask.shape, (len(batch.mask), 1)):
        raise UserError(
            f"{type(part).__name__} gave a tensor of shape {tuple(values.shape)}. It must be "
            f"(responses, positions) = {tuple(batch.mask.shape)}; for one number a response, add "
            "[:, None]."
        )
    return values.expand_as(batch.mask)
