"""A*-PO's first stage: the optimal value V* of each prompt, from samples of the reference."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from rlhf.algorithms.regression import OptimalAdvantage, optimal_value
from rlhf.config.schema import RolloutConfig
from rlhf.data.episode import Episode
from rlhf.data.prompts import PromptSet
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.sampling import Limits
from rlhf.inference.truncation import Truncation
from rlhf.rollout.collector import PromptGroup, RolloutCollector
from rlhf.rollout.reward_shaping import RewardShaper
from rlhf.rollout.sources import Rollout, RolloutSource
from rlhf.rollout.vstar_cache import VStarCache
from rlhf.tracking.progress import Progress
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

COLUMN = "vstar"


@dataclass
class OptimalBaselines:
    """A rollout source that gives each episode its prompt's V* as baseline.

    `first_metrics` go out with the first rollout, since a run may have no row before that.
    """

    source: RolloutSource[Episode]
    value_of: Callable[[PromptGroup], float]
    first_metrics: dict[str, float] = field(default_factory=dict)

    def collect(self, position: int) -> Rollout[Episode]:
        rollout = self.source.collect(position)
        values = {group.group: self.value_of(group) for group in rollout.groups}
        for episode in rollout.samples:
            episode.baseline = values[episode.group]
        rollout.metrics |= self.first_metrics
        self.first_metrics = {}
        return rollout


@dataclass
class VStarEstimator:
    """Samples and scores the prompts that a run will use."""

    collector: RolloutCollector
    prompts: PromptSet
    advantage: OptimalAdvantage
    rollout: RolloutConfig
    shaper: RewardShaper
    cache: VStarCache
    world: World
    progress: Progress
    _scores: dict[int, list[float]] = field(default_factory=dict)

    def estimate(self, num_draws: int, seed: int) -> None:
        """Walk the data's order until `num_draws` usable prompts, or all prompts, have been met.

        Every rank must call this, while the policy still equals the reference.
        """
        self._scores = dict(self.world.on_main(self.cache.read))
        # A few batches' worth at a time keeps the sampler full, and a kill loses little.
        chunk_size = max(4 * self.rollout.max_rows // self.advantage.samples, 1) * self.world.size
        position = 0
        num_usable = 0
        met: set[int] = set()
        while num_usable < num_draws and len(met) < len(self.prompts):
            end = position + min(chunk_size, num_draws - num_usable)
            indices = [self.prompts.index_at(place, seed) for place in range(position, end)]
            position = end
            met.update(indices)
            missing = [index for index in dict.fromkeys(indices) if index not in self._scores]
            if missing:
                self._sample(missing)
                logger.info("V*: %d of %d prompts", len(met), min(num_draws, len(self.prompts)))
            num_usable += sum(map(self.is_wanted, indices))
        logger.info(
            "V* is known for %d prompts, of which %d are used; cached in %s",
            len(met),
            sum(map(self.is_wanted, met)),
            self.cache.path,
        )
        if num_draws and not num_usable:
            raise UserError(
                f"The reference solved no prompt (no score reached {self.advantage.solved_score}). "
                "Set algorithm.advantage.filter_unsolved=false, or lower "
                "algorithm.advantage.solved_score."
            )

    def value_of(self, group: PromptGroup) -> float:
        """Return the V* of a prompt that `estimate` has met."""
        scores = torch.tensor(self._scores[group.index]).double()
        return optimal_value(scores, self.advantage.beta).item()

    def is_wanted(self, index: int) -> bool:
        """Whether a prompt is trained on: `filter_unsolved` leaves out those never solved."""
        if not self.advantage.filter_unsolved:
            return True
        return max(self._scores[index]) >= self.advantage.solved_score

    def _sample(self, indices: list[int]) -> None:
        samples = self.advantage.samples
        # The seed depends on the prompt alone, so runs with other seeds can share the cache.
        groups = [PromptGroup(self.prompts[i], i, i, derive_seed("vstar", i)) for i in indices]
        with self.progress.phase("vstar"):
            limits = Limits(Truncation(self.rollout.top_p, self.rollout.top_k, is_replayed=True))
            episodes = self.collector.collect(groups, samples, self.rollout.temperature, limits)
        outcomes = self.collector.outcomes(episodes)
        for outcome in outcomes:
            if outcome.reward is None:
                raise UserError(
                    "V* needs a score for every sample, but the reward gave None for "
                    f"{self.prompts[outcome.group].text!r}."
                )
        scores = self.shaper.scores(outcomes).view(-1, samples).tolist()
        scores_by_index = dict(zip(sorted(indices), scores, strict=True))
        self.world.on_main(lambda: self.cache.append(scores_by_index))
        self._scores |= scores_by_index


def value_in_column(group: PromptGroup) -> float:
    """Return the V* that the data itself gives."""
    return float(group.prompt.columns[COLUMN])


def check_column(prompts: PromptSet, advantage: OptimalAdvantage) -> None:
    """If the data gives V* in a column, check that every row has a number there."""
    if COLUMN not in prompts.columns:
        return
    if advantage.filter_unsolved:
        raise UserError(
            f"filter_unsolved needs stage 1's scores, which the {COLUMN} column skips. "
            "Drop one of the two."
        )
    for index in range(len(prompts)):
        prompt = prompts[index]
        value = prompt.columns.get(COLUMN)
        if not _is_number(value):
            raise UserError(
                f"The {COLUMN} of the prompt {prompt.text[:80]!r} is {value!r}. "
                "It must be a number."
            )


def _is_number(value: object) -> bool:
    try:
        return math.isfinite(float(value))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
