"""Stop a run whose reward leaves it nothing to train on."""

from dataclasses import dataclass

from rlhf.data.episode import Episode
from rlhf.errors import UserError
from rlhf.rollout.sources import Rollout, RolloutSource

_MOST_LOST_STEPS = 5
# A reward may apply to some rows only, so a few responses without a score prove nothing.
_FEWEST_UNSCORED = 32


@dataclass
class StopWhenAllFail:
    """A rollout source that stops the run once several steps in a row have no reward.

    Those are steps that are lost to failures, or any steps before the run's first score. A run with
    fewer steps left stops when all of them are lost, so that it never passes for a finished one
    without having made an update.
    """

    source: RolloutSource[Episode]
    steps_left: int
    has_scored: bool
    lost_steps: int = 0
    lost_responses: int = 0

    def collect(self, position: int) -> Rollout[Episode]:
        rollout = self.source.collect(position)
        causes = [outcome.failure_cause for outcome in rollout.outcomes if outcome.failures]
        has_a_reward = any(outcome.reward is not None for outcome in rollout.outcomes)
        self.has_scored |= has_a_reward
        if has_a_reward or (self.has_scored and not causes):
            self.lost_steps = 0
            return rollout
        self.lost_steps += 1
        self.lost_responses += len(rollout.outcomes)
        is_evident = bool(causes) or self.lost_responses >= _FEWEST_UNSCORED
        if self.lost_steps < self.steps_left and not (
            is_evident and self.lost_steps >= _MOST_LOST_STEPS
        ):
            return rollout
        cause = causes[0] if causes else "The reward gave None, as a function without `return` does"
        raise UserError(
            f"{cause}.\nNo response of the last {self.lost_steps} steps has a reward, so there is "
            "nothing to train on. Mend it and repeat the command."
        )
