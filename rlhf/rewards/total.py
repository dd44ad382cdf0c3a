"""The run's reward: a weighted sum of its terms and what an environment gave, with the policy for those that fail."""

import logging
from dataclasses import dataclass

from rlhf.config.schema import RewardConfig
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.rewards.base import RewardResult, Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Term:
    name: str  # empty for a lone reward
    scorer: Scorer
    weight: float


@dataclass
class Reward:
    terms: list[Term]
    options: RewardConfig
    world: World

    @property
    def fingerprint(self) -> str:
        return "".join(term.scorer.fingerprint for term in self.terms)

    def score(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> None:
        """Collective: score this rank's episodes; `prompts` holds the prompt of each."""
        by_term = []
        for term in self.terms:
            by_term.append(term.scorer.score(prompts, episodes, step))
            self.world.stop_if_signalled()
            self._report_failures(term, by_term[-1])
        for episode, *verdicts in zip(episodes, *by_term, strict=True):
            self._add_up(episode, verdicts)

    def _report_failures(self, term: Term, verdicts: list[RewardResult]) -> None:
        mine = [verdict.failure for verdict in verdicts if verdict.failure]
        counts, causes = zip(*self.world.gather((len(mine), mine[:1])), strict=True)
        if not sum(counts):
            return
        what = f"{term.scorer.name} {next(cause[0] for cause in causes if cause)}"
        if self.options.on_failure == "stop":
            raise UserError(
                f"{what}.\nMend it and repeat the command, or go on past failures with reward.on_failure=skip."
            )
        logger.warning(
            "%s. reward.on_failure=%s applies to %d responses.",
            what,
            self.options.on_failure,
            sum(counts),
        )

    def _add_up(self, episode: Episode, verdicts: list[RewardResult]) -> None:
        earned = [reward for _, reward in episode.turn_rewards] + ([] if self.terms else [0.0])
        scores, filter_scores, is_lost = [*earned], [*earned], False
        for term, verdict in zip(self.terms, verdicts, strict=True):
            score = verdict.score
            if verdict.failure:
                episode.failures += 1
                score = self.options.failure_score
                is_lost |= score is None and term.weight != 0
            if score is not None and (term.weight or len(self.terms) == 1):
                scores.append(term.weight * score)
                filter_scores.append(
                    term.weight * (score if verdict.filter_score is None else verdict.filter_score)
                )
            if term.name and verdict.score is not None:
                episode.extras[term.name] = verdict.score
            for name, value in verdict.extras.items():
                is_taken = name in episode.extras or any(name == other.name for other in self.terms)
                episode.extras[f"{term.name}/{name}" if is_taken else name] = value
        if scores and not is_lost:
            episode.reward, episode.filter_score = sum(scores), sum(filter_scores)
