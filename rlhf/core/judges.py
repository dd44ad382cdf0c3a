"""Held-out judges: rewards that only evaluation calls, so that the policy cannot learn them."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

from rlhf.checkpoint.logs import METRICS, last_step
from rlhf.config.entries import judge_entries
from rlhf.config.schema import Config, RewardSource
from rlhf.config.secrets import redact_credentials
from rlhf.core.policy import Policy
from rlhf.core.prompts import Prompts
from rlhf.core.reward import Reward
from rlhf.data.episode import Episode, Score
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.rewards.pairwise import PairwiseScorer
from rlhf.tracking.run_summary import read_samples
from rlhf.utils.plugins import Objects

logger = logging.getLogger(__name__)


def load_judges(config: Config, objects: Objects) -> dict[str, Reward]:
    """Return each entry of `eval.rewards` as a reward of its own, called as the run's is."""
    judges = {}
    for name, (source, _) in judge_entries(config.eval).items():
        keys = {field.name: getattr(source, field.name) for field in fields(RewardSource)}
        with naming_judge(name):
            options = replace(config.reward, terms={}, **keys)
            judges[name] = Reward(options, sandbox=config.sandbox, objects=objects)
    return judges


@contextmanager
def naming_judge(name: str) -> Iterator[None]:
    """Have a message about a key of the reward name the same key of this judge."""
    try:
        yield
    except UserError as error:
        keys = "|".join(field.name for field in fields(RewardSource))
        message = re.sub(rf"(?<![\w./=])reward\.({keys})\b", rf"eval.rewards.{name}.\1", str(error))
        raise UserError(message) from error


class JudgedReward(Reward):
    """Scores episodes with the run's reward, and adds each judge's score to what is logged."""

    def __init__(
        self, reward: Reward, judges: Mapping[str, Reward], config: Config, is_training: bool
    ) -> None:
        super().__init__()
        self.is_needed = reward.is_needed
        self._reward = reward
        self._judges = judges
        self._entries = judge_entries(config.eval)
        self._run = Path(config.run.dir).absolute() if config.run.dir else None
        self._is_training = is_training

    def prepare(self, prompts: Prompts, policy: Policy, max_new_tokens: int = 1) -> None:
        self._world = policy.world
        self._reward.prepare(prompts, policy, max_new_tokens)
        for name, judge in self._judges.items():
            with naming_judge(name):
                judge.prepare(prompts, policy, max_new_tokens)

    def score(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> None:
        # An episode whose environment failed has no whole response to judge.
        whole = [row for row, episode in enumerate(episodes) if not episode.score.failures]
        self._reward.score(prompts, episodes, step)
        prompts, episodes = [prompts[row] for row in whole], [episodes[row] for row in whole]
        for name, judge in self._judges.items():
            source, weight = self._entries[name]
            if source.pairwise:
                opponents = self._opponents(episodes, self._world)
                judge.terms[0].scorer = PairwiseScorer(
                    source, judge.options, opponents, self._world
                )
            copies = [replace(episode, score=Score()) for episode in episodes]
            with naming_judge(name):
                judge.score(prompts, copies, step)
            for episode, copy in zip(episodes, copies, strict=True):
                extras = episode.score.extras
                if name in extras:
                    extras[f"logged_{name}"] = extras.pop(name)
                if copy.reward is not None:
                    extras[name] = weight * copy.reward
                extras |= {f"{name}/{key}": value for key, value in copy.score.extras.items()}

    def _opponents(self, episodes: list[Episode], world: World) -> list[str | None]:
        """Return what step 0 answered in each episode's place. Every rank must call this."""
        run = self._run
        if self._is_training and run and world.on_main(lambda: last_step(run / METRICS) < 0):
            return [episode.response for episode in episodes]  # This is step 0.

        def read() -> list[list[str]]:
            rows = read_samples(run, 0, "eval") if run else ()
            return [[f"{row['group']} {row['prompt']}", row["response"]] for row in rows]

        responses = defaultdict(list)
        for place, response in world.on_main(read):
            responses[place].append(response)
        if not responses:
            logger.warning("There is no win rate, for want of a run's responses at step 0.")
        opponents: list[str | None] = []
        seen: Counter[str] = Counter()
        for episode in episodes:
            place = f"{episode.group} {redact_credentials(episode.prompt)}"
            theirs = responses[place]
            opponents.append(theirs[seen[place] % len(theirs)] if theirs else None)
            seen[place] += 1
        return opponents
