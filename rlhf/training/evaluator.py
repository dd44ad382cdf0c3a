"""Held-out scores, with standard errors over prompts."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev

from rlhf.config.schema import EvalConfig
from rlhf.data.episode import Episode
from rlhf.data.prompts import PromptSet
from rlhf.rollout.collector import PromptGroup, RolloutCollector
from rlhf.utils.seeding import derive_seed


def pass_at(k: int, samples: int, correct: int) -> float:
    """The chance that k of a prompt's samples, drawn without replacement, include a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


@dataclass
class Evaluator:
    generator: RolloutCollector
    sets: dict[str, PromptSet]
    options: EvalConfig
    seed: int

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Collective. Every evaluation of a run uses the same random streams, so a change is the policy's."""
        options, groups, by_set = self.options, itertools.count(), {}
        for name, prompts in sorted(self.sets.items()):
            indices = prompts.first(options.limit)
            draws = [
                PromptGroup(prompts[i], i, next(groups), derive_seed(self.seed, "eval", i))
                for i in indices
            ]
            with self.generator.progress.phase("eval"):
                by_set[name] = self.generator.run(draws, options.samples, options.temperature)
        episodes = [episode for found in by_set.values() for episode in found]
        metrics: dict[str, float] = {}
        for name, found in ({"": episodes} | by_set).items():
            metrics |= summarize(found, options.samples, set_prefix(name))
        return metrics, episodes


def set_prefix(name: str) -> str:
    """Of an evaluation set's metrics. Without a set of its own, `eval/` covers all the named ones together."""
    return f"eval/{name}/" if name else "eval/"


def summarize(episodes: list[Episode], samples: int, prefix: str) -> dict[str, float]:
    by_prompt: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for episode in episodes:
        own = {
            "reward": episode.reward,
            "length": float(episode.length),
            "finished": float(episode.finished),
        }
        for name, value in (own | episode.extras | own).items():
            if isinstance(value, float) and math.isfinite(value):
                by_prompt[name][episode.group].append(value)
    columns = {
        name: [fmean(values) for values in groups.values()] for name, groups in by_prompt.items()
    }
    if samples > 1:
        # A reward that reports no accuracy counts as correct from a score of 1.
        outcomes = (by_prompt.get("accuracy") or by_prompt.get("reward", {})).values()
        for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
            columns[f"pass@{k}"] = [
                pass_at(k, len(o), sum(value >= 1 for value in o)) for o in outcomes if len(o) >= k
            ]
    metrics = {f"{prefix}prompts": float(len(episodes) // samples)}
    if failures := sum(episode.failures for episode in episodes):
        metrics[f"{prefix}failures"] = failures
    for name, column in columns.items():
        if column:
            metrics[prefix + name] = fmean(column)
        if len(column) > 1:
            metrics[f"{prefix}{name}_stderr"] = stdev(column) / math.sqrt(len(column))
    return metrics
