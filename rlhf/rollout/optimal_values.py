"""A*-PO's first stage: V* of each prompt that the run will use, from samples of the reference."""

import hashlib
import json
import logging
import math
import os
from dataclasses import asdict
from pathlib import Path

import torch

from rlhf.algorithms.regression import OptimalAdvantage, optimal_value
from rlhf.checkpoint.manager import RunState
from rlhf.config.schema import Config
from rlhf.data.prompts import PromptSet
from rlhf.errors import UserError
from rlhf.rollout.collector import PromptGroup
from rlhf.rollout.sources import PromptSource, Rollout, penalized_scores
from rlhf.utils.files import writing
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
COLUMN = "vstar"
_HOW_IT_IS_CALLED = (
    "timeout_seconds",
    "retries",
    "concurrency",
    "threads",
    "batch_size",
    "key_variable",
)


class OptimalValues:
    """A rollout source that gives each episode its prompt's V* as baseline.

    Make it while the policy still equals the reference, before a checkpoint is loaded.
    """

    def __init__(
        self,
        source: PromptSource,
        options: OptimalAdvantage,
        config: Config,
        model_fingerprint: str,
        start: RunState,
    ) -> None:
        self._source, self._options, self._config = source, options, config
        self._scores: dict[int, list[float]] = {}
        self._metrics: dict[str, float] = {}
        if COLUMN in source.prompts.columns:
            logger.info("V* comes from the data's %s column.", COLUMN)
            return
        self._cache = _cache_folder() / f"v{FORMAT_VERSION}-{self._key(model_fingerprint)}.jsonl"
        self._scores = dict(source.generator.world.on_main(self._read_cache))
        source.is_wanted = self._is_wanted
        self._estimate(start)
        # Reported with the first step, since a run without evaluation has no row before it.
        self._metrics = {"perf/vstar_seconds": source.generator.progress.take_seconds("vstar")}

    def collect(self, position: int) -> Rollout:
        rollout = self._source.collect(position)
        values = {draw.group: self._value(draw) for draw in rollout.draws}
        for episode in rollout.episodes:
            episode.baseline = values[episode.group]
        rollout.metrics |= self._metrics
        self._metrics = {}
        return rollout

    def _value(self, draw: PromptGroup) -> float:
        if COLUMN in self._source.prompts.columns:
            return float(draw.prompt.columns[COLUMN])
        return optimal_value(
            torch.tensor(self._scores[draw.index]).double(), self._options.beta
        ).item()

    def _is_wanted(self, index: int) -> bool:
        return (
            not self._options.filter_unsolved
            or max(self._scores[index]) >= self._options.solved_score
        )

    def _estimate(self, start: RunState) -> None:
        """Walk the prompt order until there are prompts enough for every step, or all have been met."""
        config, prompts, generator = self._config, self._source.prompts, self._source.generator
        rounds = max(config.algorithm.resample_rounds, 1)
        needed = start.position + (config.run.steps - start.step) * config.rollout.prompts * rounds
        chunk = max(4 * config.rollout.max_rows // self._options.samples, 1) * generator.world.size
        walked = usable = 0
        met: set[int] = set()
        while usable < needed and len(met) < len(prompts):
            end = walked + min(chunk, needed - usable)
            indices = [
                prompts.index_at(position, self._source.seed) for position in range(walked, end)
            ]
            met.update(indices)
            if missing := [index for index in dict.fromkeys(indices) if index not in self._scores]:
                with generator.progress.phase("vstar"):
                    self._sample(missing)
            walked, usable = end, usable + sum(map(self._is_wanted, indices))
            if missing:
                logger.info(
                    "V*: %d of %d prompts", min(usable, len(met)), min(needed, len(prompts))
                )
        logger.info(
            "V* is known for %d prompts, of which %d are used; cached in %s",
            len(met),
            sum(map(self._is_wanted, met)),
            self._cache,
        )
        if needed and not usable:
            raise UserError(
                f"The reference solved no prompt (no score reached {self._options.solved_score}). Set "
                "algorithm.advantage.filter_unsolved=false, or lower algorithm.advantage.solved_score."
            )

    def _sample(self, indices: list[int]) -> None:
        generator, samples = self._source.generator, self._options.samples
        # Keyed by the prompt alone, so that runs with other seeds share the cache and do not depend on it.
        draws = [
            PromptGroup(self._source.prompts[index], index, index, derive_seed("vstar", index))
            for index in indices
        ]
        episodes = generator.run(draws, samples, self._config.rollout.temperature)
        if unscored := [episode for episode in episodes if episode.reward is None]:
            raise UserError(
                f"V* needs a score for every sample, but the reward gave None for {unscored[0].prompt!r}."
            )
        found = dict(
            zip(
                indices,
                penalized_scores(episodes, self._config).view(-1, samples).tolist(),
                strict=True,
            )
        )
        generator.world.on_main(lambda: self._append_cache(found))
        self._scores |= found

    def _key(self, model_fingerprint: str) -> str:
        config, generator = self._config, self._source.generator
        sampling = [
            config.rollout.temperature,
            config.rollout.max_new_tokens,
            config.rollout.stop,
            generator.world.bf16,
        ]
        scoring = {
            key: value
            for key, value in asdict(config.reward).items()
            if key not in _HOW_IT_IS_CALLED
        }
        reward = [
            generator.reward.fingerprint,
            scoring,
            *([asdict(config.env)] if generator.rules else []),
        ]
        parts = [
            model_fingerprint,
            self._source.prompts.fingerprint,
            reward,
            sampling,
            self._options.samples,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]

    def _read_cache(self) -> list[tuple[int, list[float]]]:
        entries = []
        for line in self._cache.read_bytes().splitlines() if self._cache.exists() else []:
            try:
                entry = json.loads(line)
            except ValueError:
                continue  # cut off by a kill; that prompt is sampled again
            entries.append((entry["index"], entry["scores"]))
        return entries

    def _append_cache(self, found: dict[int, list[float]]) -> None:
        # Each entry starts a line of its own, whatever a killed run left at the end of the file.
        lines = "".join(
            "\n" + json.dumps({"index": index, "scores": scores}) for index, scores in found.items()
        )
        with writing(self._cache):
            self._cache.parent.mkdir(parents=True, exist_ok=True)
            with self._cache.open("ab", buffering=0) as file:
                file.write(lines.encode())


def check_column(prompts: PromptSet, options: OptimalAdvantage) -> None:
    if COLUMN not in prompts.columns:
        return
    if options.filter_unsolved:
        raise UserError(
            f"filter_unsolved needs stage 1's scores, which the {COLUMN} column skips. Drop one of the two."
        )
    for index in range(len(prompts)):
        value = prompts[index].columns.get(COLUMN)
        try:
            is_number = math.isfinite(float(value))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            is_number = False
        if not is_number:
            raise UserError(
                f"The {COLUMN} of the prompt {prompts[index].text[:80]!r} is {value!r}. It must be a number."
            )


def _cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rlhf"
    return Path(os.environ.get("RLHF_CACHE_DIR", default)) / "vstar"
