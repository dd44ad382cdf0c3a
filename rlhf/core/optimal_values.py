"""A*-PO's first stage: the optimal value V* of each prompt, from samples of the reference."""

import hashlib
import json
import logging
import math
from dataclasses import fields
from typing import Any

import torch

from rlhf.algorithms.regression import OptimalAdvantage, optimal_value
from rlhf.config.keys import Tag
from rlhf.config.schema import EnvConfig, RewardConfig
from rlhf.core.generator import Generator
from rlhf.core.prompts import PromptGroup, Prompts
from rlhf.core.reward import Reward
from rlhf.core.rollout import collect
from rlhf.core.shaping import RewardShaper
from rlhf.data.prompts import PromptSet
from rlhf.errors import UserError
from rlhf.utils.files import cache_folder, writing
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

COLUMN = "vstar"
FORMAT_VERSION = 1


class VStarEstimator:
    """Samples and scores the prompts that a run will use, and keeps the scores on disk."""

    def __init__(
        self, prompts: Prompts, generator: Generator, reward: Reward, advantage: OptimalAdvantage
    ) -> None:
        self.prompts = prompts
        self.generator = generator
        self.reward = reward
        self.advantage = advantage
        self.world = generator.world
        self.cache = VStarCache(_cache_key(prompts, generator, reward, advantage.samples))
        self._scores: dict[int, list[float]] = {}

    def estimate(self, num_draws: int, seed: int) -> None:
        """Walk the data's order until `num_draws` usable prompts, or all prompts, have been met.

        Every rank must call this, while the policy still equals the reference.
        """
        self._scores = dict(self.world.on_main(self.cache.read))
        # A few batches' worth at a time keeps the sampler full, and a kill loses little.
        chunk_size = (
            max(4 * self.generator.options.full_rows // self.advantage.samples, 1) * self.world.size
        )
        position = 0
        num_usable = 0
        met: set[int] = set()
        while num_usable < num_draws and len(met) < len(self.prompts):
            end = position + min(chunk_size, num_draws - num_usable)
            indices = [self.prompts.rows.index_at(place, seed) for place in range(position, end)]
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
        groups = [PromptGroup(self.prompts, i, i, derive_seed("vstar", i)) for i in indices]
        generator = self.generator
        # As in training, but naming the temperature keeps anything from being carried over.
        temperature, limits = generator.policy.temperature, generator.training_limits
        with self.world.phase("vstar"):
            outcomes = collect(
                generator, self.reward, groups, samples, temperature=temperature, limits=limits
            ).outcomes
        for outcome in outcomes:
            if outcome.reward is None:
                raise UserError(
                    "V* needs a score for every sample, but the reward gave None for "
                    f"{self.prompts.rows[outcome.group].text!r}."
                )
        shaper = RewardShaper(self.reward.options, self.generator.options.max_new_tokens)
        scores = shaper.scores(outcomes).view(-1, samples).tolist()
        scores_by_index = dict(zip(sorted(indices), scores, strict=True))
        self.world.on_main(lambda: self.cache.append(scores_by_index))
        self._scores |= scores_by_index


def _cache_key(prompts: Prompts, generator: Generator, reward: Reward, samples: int) -> str:
    """Return a digest of all that the scores depend on. Stored caches are found by it."""
    policy, interaction, rollout = generator.policy, generator.interaction, generator.options
    episode_parts = [*interaction.fingerprints] if interaction else []
    if opening := policy.files.reader.template_opening:
        episode_parts.append(opening)
    scoring: list[Any] = [reward.fingerprint + " ".join(episode_parts)]
    scoring.append(_deciding(reward.options))
    if interaction is not None:
        scoring.append(_deciding(interaction.options))
    # Stored caches have a flag for bf16 in their keys.
    precision = "fp16" if policy.precision.name == "fp16" else policy.precision.is_bf16
    sampling = [rollout.temperature, rollout.max_new_tokens, rollout.stop, precision]
    if rollout.is_truncated:
        sampling += [rollout.top_p, rollout.top_k]
    parts = [policy.actor.fingerprint, prompts.rows.fingerprint, scoring, sampling, samples]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def _deciding(section: RewardConfig | EnvConfig) -> dict[str, Any]:
    """Return the options that decide what a sample scores."""
    names = [each.name for each in fields(section) if Tag.VSTAR in each.metadata["tags"]]
    return {name: getattr(section, name) for name in names}


class VStarCache:
    """A file with a line of JSON for each prompt."""

    def __init__(self, key: str) -> None:
        self.path = cache_folder() / "vstar" / f"v{FORMAT_VERSION}-{key}.jsonl"

    def read(self) -> list[tuple[int, list[float]]]:
        """Return the index and the scores of each stored prompt."""
        if not self.path.exists():
            return []
        entries = []
        for line in self.path.read_bytes().splitlines():
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # a kill cut it off, and that prompt is sampled again
            entries.append((entry["index"], entry["scores"]))
        return entries

    def append(self, scores_by_index: dict[int, list[float]]) -> None:
        """Store more prompts."""
        # Each entry starts a line of its own, whatever a killed run left at the end of the file.
        text = "".join(
            "\n" + json.dumps({"index": index, "scores": scores})
            for index, scores in scores_by_index.items()
        )
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                file.write(text.encode())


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
