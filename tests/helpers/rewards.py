"""A run's reward on its own, without a model."""

from rlhf.config.schema import Config, RewardConfig
from rlhf.core import prompts
from rlhf.core.reward import Reward
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World


class Prompts(list):
    def __init__(self, rows):
        super().__init__(
            Prompt([1], f"row {index}", None, row, "rows.jsonl") for index, row in enumerate(rows)
        )
        self.columns = {column for row in rows for column in row}


def reward_of(function, rows, sandbox=None, **options):
    """Check the reward against the rows, as a run does at its start, and return it."""
    reward = Reward(RewardConfig(function=function, **options), sandbox=sandbox)
    config = Config()
    sets = [prompts.Prompts(Prompts(rows), config.data)]
    reward.check(sets, None, World("cpu"), config.model, config.parallel, config.run.steps)
    return reward


def scores(function, rows, episodes, **options):
    """Score one episode for each row."""
    reward_of(function, rows, **options).score(Prompts(rows), episodes, step=1)
    return [episode.reward for episode in episodes]
