"""Stop a run whose failure policy leaves it nothing to train on."""

from dataclasses import dataclass

from rlhf.data.episode import Episode
from rlhf.errors import UserError
from rlhf.rollout.sources import Rollout, RolloutSource

_MOST_LOST_STEPS = 5


@dataclass
class StopWhenAllFail:
    """A rollout source that stops the run once several steps in a row are wholly lost to failures.

    A run with fewer steps left than that stops when all of them are lost, so that it never passes
    for a finished one without having made an update.
    """

    source: RolloutSource[Episode]
    steps_left: int
    lost_steps: int = 0

    def collect(self, position: int) -> Rollout[Episode]:
        rollout = self.source.collect(position)
        causes = [outcome.failure_cause for outcome in rollout.outcomes if outcome.failures]
        has_a_reward = any(outcome.reward is not None for outcome in rollout.outcomes)
        if has_a_reward or not causes:
            self.lost_steps = 0
            return rollout
        self.lost_steps += 1
        if self.lost_steps >= min(self.steps_left, _MOST_LOST_STEPS):
            raise UserError(
                f"{causes[0]}.\nNo response of the last {self.lost_steps} steps has a reward, so "
                "there is nothing to train on. Mend it and repeat the command."
            )
        return rollout
