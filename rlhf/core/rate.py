"""`optim.lr=auto`: in RL the rate follows how far each update moves the policy.

A *move* is the KL divergence of the policy after an update from that before it, in nats a
response. It is measured on responses that the update trained on, which overstates the move on new
ones: about tenfold with a few dozen responses, and less with more. So a larger batch, whose
gradient deserves more trust, takes larger steps.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Generic

import torch
from torch import Tensor

from rlhf.core.collators import Sample
from rlhf.core.experience import Experience
from rlhf.core.policy import BasePolicy
from rlhf.utils.seeding import derive_seed

# The rate until the rewards first differ. It moves no model measurably.
_FIRST_RATE = 1e-8
# A short run's moves are this share of a response's entropy, which counts as a little higher than
# it is, so that a policy that is nearly sure can still change its mind.
_ENTROPY_SHARE = 0.03
_ENTROPY_FLOOR = 10.0
_SHORT_RUN = 20  # steps
# A move is told from rounding only if it is this many times as large.
_RESOLUTION = 4.0
# The reward has risen once its slope is this many standard errors.
_EVIDENCE = 2.0


def choice_rate(model_name: str) -> float:
    """Return what `auto` means for a choice policy: the usual rate of an MLP, or of an encoder."""
    return 3e-4 if model_name == "builtin:mlp" else 3e-5


def supervised_rate(stage: str, width: int, has_adapter: bool) -> float:
    """Return what `auto` means in a supervised stage, for a model of this hidden size."""
    rate = min(0.05 / width, 1e-4)
    if stage == "dpo":
        rate /= 5
    return 10 * rate if has_adapter else rate


class Probe(Generic[Sample]):
    """Measures a move on a few responses, which are the same on any number of ranks.

    Make it before the update. Every rank must do so, and call each method.

    Attributes:
        rounding: The move that rounding alone would show, in nats a token.
        length: The tokens in one of its responses.
        entropy: That of a whole response, in nats, over the whole experience.
    """

    def __init__(
        self, policy: BasePolicy[Sample], experience: Experience[Sample], seed: int
    ) -> None:
        self._policy = policy
        batch = experience.batch
        lengths = batch.gather_rows(batch.row_sums(batch["mask"]))
        rows = lengths.nonzero()[:, 0]
        surprise = -batch.mean(batch["sampler_logprobs"]) * lengths.sum()
        self.entropy = surprise.item() / max(len(rows), 1)
        generator = torch.Generator().manual_seed(derive_seed(seed, "probe", batch.step))
        # It is a quarter of them, and more if they are so few and short that this would be noisy.
        least = min(math.ceil(512 * len(rows) / max(lengths.sum().item(), 1)), 8)
        count = min(max(len(rows) // 4, least, 2), 64)
        rows = rows[torch.randperm(len(rows), generator=generator)[:count]].sort().values
        part = experience.take(rows.tolist())
        self._part = part = part.balanced(policy.runner, [part.batch.trained_rows()])
        self.length = lengths[rows].sum().item() / max(len(rows), 1)

        self._before = self._logprobs() if part.awaits_logprobs else part.batch["old_logprobs"]
        self.rounding = 0.0
        if policy.precision.name != "fp32":
            sampled = part.batch["sampler_logprobs"]
            if "ages" in part.batch.local.per_token:  # Older weights differ by more than rounding.
                sampled = torch.where(part.batch["ages"] > 0, self._before, sampled)
            self.rounding = max(self._distance(sampled), 1e-12)

    def move(self) -> float:
        """Return how far the policy has moved since the probe was made."""
        return self.length * self._distance(self._logprobs())

    def _logprobs(self) -> Tensor:
        policy = self._policy
        samples = self._part.samples
        return policy.runner.score(policy.actor.module, samples, interruptible=False).logprobs

    def _distance(self, logprobs: Tensor) -> float:
        # Like k3, this is gap² / 2 near 0. Far from 0 it is linear, so one token cannot decide it.
        gaps = (logprobs - self._before).double().abs()
        return self._part.batch.mean(gaps + torch.expm1(-gaps)).item()


@dataclass
class AutoRate:
    """Chooses each update's move, and the rate that gives it. All ranks hold the same numbers.

    A move grows as the square of the rate, so the rate is `unit` times the root of the move.

    Attributes:
        unit: The rate that would move the policy by one nat. None until `calibrate` has found it.
        first_unit: What `calibrate` found.
        rounding: The `Probe.rounding` of that time, when no sample could be stale.
        doubt: Counts the updates, and is halved whenever the reward has clearly risen.
        sums: Over the updates since it last did: their number, and the sums of their mean scores,
            of those times their places, and of their variances.
        target: The move that the current update aims at.
        has_arrived: Whether the KL has ever reached `kl.target`.
    """

    unit: float | None = None
    first_unit: float = 0.0
    rounding: float = 0.0
    doubt: float = 0.0
    sums: list[float] = field(default_factory=lambda: [0.0] * 4)
    target: float = 0.0
    has_arrived: bool = False

    @property
    def lr(self) -> float:
        """The rate of the current update, before the schedule."""
        return _FIRST_RATE if self.unit is None else self.unit * math.sqrt(self.target)

    def plan(self, entropy: float, steps: int, kl_target: float | None, kl: float = 0.0) -> None:
        """Choose the next move, from a response's entropy, the run's length and the KL so far."""
        steps = max(steps, _SHORT_RUN)
        # Noise adds up as the sum of the moves, and progress as the sum of their roots. With a
        # power between 1 and 2, a longer run gathers less noise and yet can go further.
        move = _ENTROPY_SHARE * (entropy + _ENTROPY_FLOOR) * (_SHORT_RUN / steps) ** 1.5
        if kl_target is not None:
            # Adam's step is as long under any penalty, so at the target only a short one rests.
            self.has_arrived |= kl >= kl_target
            shortfall = min(max(1 - kl / kl_target, 0.25), 1.0) if self.has_arrived else 1.0
            move = min(move, 0.3 * kl_target * shortfall**2)
        # While the reward does not rise, the moves shrink until the rate is a third at the end.
        self.target = move / (1 + 2 * self.doubt / steps) ** 2

    def weigh(self, score: float, variance: float) -> None:
        """Take a rollout's mean score, and the variance of that mean, as evidence of learning."""
        self.doubt += 1
        terms = (1, score, self.sums[0] * score, variance)
        self.sums = [total + term for total, term in zip(self.sums, terms, strict=True)]
        count, scores, moment, variances = self.sums
        # The slope of a line through the scores, and its variance, both without their denominator.
        rise = moment - scores * (count - 1) / 2
        noise = variances * (count**2 - 1) / 12
        if rise > _EVIDENCE * math.sqrt(noise):
            self.doubt /= 2
            self.sums = [1, score, 0, variance]

    def calibrate(self, retake: Callable[[float], None], probe: Probe[Any], updates: int) -> None:
        """Grow the optimiser's first step until it can be measured, and work out `unit` from it.

        Args:
            retake: Changes the weights to what that step gives at another rate.
            probe: Measures the move.
            updates: The optimiser steps of one update. With momentum, their distances add up.
        """
        floor = probe.rounding * probe.length
        if floor:  # The step so far is tiny, so it too shows rounding alone.
            floor = max(floor, probe.move())
        aim = max(self.target / updates**2, 2 * _RESOLUTION * floor)
        rate, growth = _FIRST_RATE, 30.0
        while (rate := rate * growth) < 1:
            retake(rate)
            move = probe.move() - floor
            growth = min(math.sqrt(aim / max(move, floor, 1e-30)), 30)
            if growth < 1.5:
                self.unit = self.first_unit = rate * growth / math.sqrt(aim) / updates
                self.rounding = floor / probe.length
                return
        # No step of this gradient moves the policy, so the next one is tried.

    def observe(self, move: float, length: float, lr: float, has_signal: bool) -> None:
        """Correct `unit` after an update at the rate `lr`, on responses of `length` tokens."""
        if self.unit is None or math.isnan(move):
            return
        expected = (lr / self.unit) ** 2
        floor = self.rounding * length
        if max(move, expected) <= _RESOLUTION * floor:
            # Rounding hides the move. Adam's later steps are known to be smaller than its first.
            change, most = 1.1, max(self.unit, 3 * self.first_unit)
        else:
            # One measurement is noisy, so this goes only most of the way.
            change = (expected / max(move - floor, 1e-30)) ** 0.35
            # A policy that has become sure of itself hardly moves at any rate, until it breaks.
            most = 10 * self.first_unit
        self.unit = min(self.unit * min(max(change, 0.3), 1.5 if has_signal else 1.0), most)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
