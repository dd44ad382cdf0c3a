"""Held-out scores, with standard errors over prompts."""

import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from rlhf.checkpoint.code_digest import code_digest
from rlhf.comparison.gains import pass_at, pass_sizes
from rlhf.comparison.yardsticks import TASK, yardsticks
from rlhf.config.keys import flatten
from rlhf.config.schema import Config
from rlhf.config.secrets import stored_form
from rlhf.core.generator import Generator
from rlhf.core.judges import JudgedReward
from rlhf.core.prompts import PromptGroup, Prompts
from rlhf.core.reward import Reward
from rlhf.core.rollout import collect, gather_outcomes
from rlhf.data.episode import Episode, Outcome
from rlhf.distributed.world import World
from rlhf.inference.sampling import Limits, Truncation
from rlhf.tracking.rows import Row, gather_sample_rows, json_safe, safe_mean, unreserved_name
from rlhf.utils.seeding import derive_seed

logger = logging.getLogger(__name__)

_COUNTS = ("prompts", "unscored", "unscored_responses", "dropped", "failures")


class Evaluator:
    """Samples and scores the prompts of each evaluation set. Every rank must make one.

    Args:
        sets: The prompts, by the name of their set. The main set has no name.
        judges: The entries of `eval.rewards`, whose models it loads.
        reward_code: The user's functions that decide the reward.
        is_training: Whether step 0 is the model's start, against which win rates are taken.

    Attributes:
        labels: For each group of the last evaluation, what its rows in the logs are paired by.
    """

    def __init__(
        self,
        sets: dict[str, Prompts],
        generator: Generator,
        reward: Reward,
        judges: Mapping[str, Reward],
        config: Config,
        reward_code: Sequence[Any],
        is_training: bool,
    ) -> None:
        self.sets = sets
        self.generator = generator
        self.config = config.eval
        self.seed = config.run.seed
        self.labels: dict[int, Row] = {}
        self.reward = JudgedReward(reward, judges, config, is_training)
        for prompts in sets.values():
            self.reward.prepare(prompts, generator.policy)
        code = {name: _code_of(judge, judge.user_functions) for name, judge in judges.items()}
        code[TASK] = _code_of(reward, reward_code)
        self._yardsticks = yardsticks(flatten(stored_form(config)), code)
        # A run that learns from a teacher, or from written examples, may have no reward.
        has_other_scores = bool(judges) or generator.policy.teacher is not None
        self._needs_reward = not has_other_scores or (config.reward.is_set and reward.is_needed)

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Return the metrics and this rank's episodes. Every rank must call this."""
        config, world, teacher = self.config, self.generator.world, self.generator.policy.teacher
        limits = Limits(Truncation(config.top_p, config.top_k), config.max_new_tokens)
        group_numbers = itertools.count()
        episodes_by_set = {}
        prompt_of_group: dict[int, bytes] = {}
        for name, prompts in sorted(self.sets.items()):
            # Every evaluation uses the same random streams, so a change is the policy's.
            groups = [
                PromptGroup(prompts, i, next(group_numbers), derive_seed(self.seed, "eval", i))
                for i in prompts.rows.first(self.config.limit)
            ]
            prompt_of_group |= {draw.group: prompts.rows.prompt_key(draw.index) for draw in groups}
            for draw in groups:
                key = prompt_of_group[draw.group].hex()
                self.labels[draw.group] = {
                    "set": name,
                    "prompt_key": key,
                    "scored_by": self._yardsticks,
                }
            with world.phase("eval"):
                episodes_by_set[name] = collect(
                    self.generator,
                    self.reward,
                    groups,
                    config.samples,
                    temperature=config.temperature,
                    limits=limits,
                ).episodes
                if teacher is not None:
                    teacher.measure(episodes_by_set[name])
        outcomes_by_set = {
            name: gather_outcomes(episodes, world) for name, episodes in episodes_by_set.items()
        }
        all_outcomes = list(itertools.chain(*outcomes_by_set.values()))
        has_reward = self._needs_reward or any(each.reward is not None for each in all_outcomes)
        metrics: dict[str, float] = {}
        for name, outcomes in ({"": all_outcomes} | outcomes_by_set).items():
            prefix = set_prefix(name)
            metrics |= summarize(outcomes, config.samples, prefix, prompt_of_group, has_reward)
            sets = [self.sets[name]] if name in self.sets else self.sets.values()
            metrics[f"{prefix}dropped"] = len({key for each in sets for key in each.rows.dropped})
        if unscored := has_reward and sum(outcome.reward is None for outcome in all_outcomes):
            logger.warning(
                "%d of %d evaluated responses have no reward, and the means leave them out. To "
                "count a response as wrong, give it a low reward.",
                unscored,
                len(all_outcomes),
            )
        return metrics, list(itertools.chain(*episodes_by_set.values()))


def _code_of(reward: Reward, functions: Sequence[Any]) -> str:
    """Return a text that changes with the code and the weights behind a reward's scores."""
    # The fingerprint of a user's function changes with any comment in its file.
    others = [term.scorer for term in reward.terms if term.function not in functions]
    return code_digest(list(functions)) + "".join(each.fingerprint for each in others if each)


def evaluation_rows(evaluator: Any, episodes: list[Episode], step: int, world: World) -> list[Row]:
    """Return on rank 0 a row for each response and example that was just evaluated.

    Every rank must call this.
    """
    labels = getattr(getattr(evaluator, "sampling", evaluator), "labels", {})
    responses = gather_sample_rows(episodes, step, "eval", world)
    examples = json_safe(getattr(evaluator, "scores", [])) if world.is_main else []
    rows = [row | labels.get(row["group"], {}) for row in responses]
    return rows + [{"step": step, "split": "example"} | row for row in examples]


def set_prefix(name: str) -> str:
    """Return the prefix of a set's metrics. Without an unnamed set, `eval/` covers all sets."""
    return f"eval/{name}/" if name else "eval/"


def mean_with_error(
    name: str, values: Sequence[float], prompts: Sequence[Hashable]
) -> dict[str, float]:
    """Return the mean of some rows' values, and its standard error if they have several prompts.

    The rows of one prompt are not independent, so their deviations are added before squaring.
    """
    mean = safe_mean(values)
    deviations: dict[Hashable, float] = defaultdict(float)
    for value, prompt in zip(values, prompts, strict=True):
        deviations[prompt] += (value - mean) / len(values)
    count = len(deviations)
    if count < 2:
        return {name: mean}
    error = math.hypot(*deviations.values()) * math.sqrt(count / (count - 1))
    return {name: mean, f"{name}_stderr": error}


def summarize(
    outcomes: list[Outcome],
    samples: int,
    prefix: str,
    prompt_of_group: Mapping[int, Hashable],
    has_reward: bool = True,
) -> dict[str, float]:
    """Return each measure's mean over rows with its standard error, and what those cover."""
    by_row: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for outcome in outcomes:
        for name, value in _measures(outcome, samples).items():
            if isinstance(value, float) and math.isfinite(value):
                by_row[name][outcome.group].append(value)
    columns = {
        name: {group: safe_mean(values) for group, values in groups.items()}
        for name, groups in by_row.items()
    }
    # A reward that reports no accuracy counts as correct from a score of 1.
    results = by_row.get("accuracy") or by_row.get("reward", {})
    for k in pass_sizes(samples):
        columns[f"pass@{k}"] = {
            group: pass_at(k, len(scores), sum(score >= 1 for score in scores))
            for group, scores in results.items()
            if len(scores) >= k
        }

    asked = {prompt_of_group[outcome.group] for outcome in outcomes}
    rewards = by_row.get("reward", {})
    scored = {prompt_of_group[group] for group in rewards} if has_reward else asked
    metrics = {f"{prefix}prompts": float(len(scored)), f"{prefix}unscored": len(asked - scored)}
    if has_reward and (missing := len(outcomes) - sum(map(len, rewards.values()))):
        metrics[f"{prefix}unscored_responses"] = missing
    if failures := sum(outcome.failures for outcome in outcomes):
        metrics[f"{prefix}failures"] = failures
    for name, column in columns.items():
        if column:
            prompts = [prompt_of_group[group] for group in column]
            metrics |= mean_with_error(prefix + name, list(column.values()), prompts)
            if len(set(prompts)) < len(scored):  # the reward has logged it for only some
                metrics[f"{prefix}{name}_prompts"] = len(set(prompts))
    return metrics


def _measures(outcome: Outcome, samples: int) -> dict[str, Any]:
    """Return the built-in measures of an episode, and what its reward logged."""
    measures = {
        "reward": outcome.reward,
        "length": float(outcome.length),
        "finished": float(outcome.finished),
    }
    averaged = [*measures, *(f"pass@{k}" for k in pass_sizes(samples))]
    reserved = {*_COUNTS, *averaged, *(f"{name}_stderr" for name in averaged)}
    for name, value in outcome.extras.items():
        measures[unreserved_name(name, reserved)] = value
    return measures
