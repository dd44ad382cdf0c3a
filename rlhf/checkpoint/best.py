"""Which step of a run is its best. The start is a candidate like any other."""

import difflib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf.checkpoint.formats import (
    Checkpoint,
    checkpoint_path,
    read_checkpoint,
    saved_steps,
    verify,
)
from rlhf.checkpoint.run_folder import export_step
from rlhf.config.schema import Config
from rlhf.config.schema.run import is_lower_better
from rlhf.errors import UserError, suggest

if TYPE_CHECKING:
    from rlhf.checkpoint.manager import RunState

Metrics = Mapping[str, Any]

# An evaluation in which a larger share of the prompts has no score is no candidate.
MOST_UNSCORED = 0.1


def best_metric(config: Config) -> str | None:
    """Return the name of the metric that `checkpoint.best` stands for."""
    # A stored config may name eval/reward for a stage that has no reward to evaluate.
    if config.checkpoint.best not in ("auto", "eval/reward"):
        return config.checkpoint.best
    return _default_metric(config)


def _default_metric(config: Config) -> str:
    if config.stage == "reward_model":
        return "eval/accuracy"
    reward, env = config.reward, config.env
    sources = (reward.function, reward.model, reward.url, reward.terms)
    if any(sources) or env.name or env.factory or config.agent.function:
        return "eval/reward"
    return {"rl": "eval/teacher_kl", "sft": "eval/loss", "dpo": "eval/accuracy"}[config.stage]


class BestRule:
    """Compares each step with the best so far. It gives the same answer on every rank.

    Attributes:
        metric: What the steps are compared by, or None if they are not.
    """

    def __init__(self, config: Config) -> None:
        self.metric = best_metric(config)
        self._is_default = self.metric == _default_metric(config)
        self._samples = config.eval.samples
        self._has_callbacks = bool(config.run.callbacks)

    @property
    def needs_evaluation(self) -> bool:
        """Whether the metric is one of an evaluation's."""
        return self.metric is not None and self.metric.startswith("eval/")

    def update(self, state: "RunState", metrics: Metrics) -> bool:
        """Return whether the state's step is the best so far, and if so note that in the state."""
        name = self.metric
        if name is None or metrics.get(name) is None or self.is_shrunken(metrics):
            return False
        score = -metrics[name] if is_lower_better(name) else metrics[name]
        # A reward may log a measure for only some of the prompts that it scores.
        prompts = metrics.get(f"{name}_prompts", self._coverage(metrics)[0])
        stderr = metrics.get(f"{name}_stderr")
        if state.best_score is not None:
            # The one with fewer scores gives up all that the missing ones could have gained it.
            lead = score - state.best_score
            if prompts and state.best_prompts and prompts < state.best_prompts:
                lead -= _largest_gain(state.best_prompts, state.best_stderr, prompts)
            elif prompts and state.best_prompts and prompts > state.best_prompts:
                lead += _largest_gain(prompts, stderr, state.best_prompts)
            if lead <= 0:
                return False
        state.best_step = state.step
        state.best_score = score
        state.best_prompts = prompts
        state.best_stderr = stderr
        return True

    def check_name(
        self, state: "RunState", metrics: Metrics, was_evaluated: bool, is_last: bool
    ) -> None:
        """Refuse a metric that the run does not log, at the first step that shows this."""
        name = self.metric
        if name is None or self._is_default or name in metrics or state.best_step is not None:
            return
        could_be_here = was_evaluated if self.needs_evaluation else state.step > 0
        if not could_be_here or self.is_shrunken(metrics):
            return
        # A callback may log it at steps of its own choosing.
        is_overdue = is_last or (was_evaluated and not self._has_callbacks)
        if is_overdue or difflib.get_close_matches(name, list(metrics), cutoff=0.85):
            raise UserError(
                f"checkpoint.best={name} is no metric of this run.{suggest(name, metrics)} Name "
                "one that it logs, or set checkpoint.best=auto; then repeat the command."
            )

    def is_shrunken(self, metrics: Metrics) -> bool:
        """Whether too many prompts went unscored for the metric to stand for the held-out set."""
        scored, unscored = self._coverage(metrics)
        return unscored > MOST_UNSCORED * (scored + unscored)

    def _coverage(self, metrics: Metrics) -> tuple[float, float]:
        """Return how many prompts the metric covers and lacks, or zeros if it needs no reward."""
        prefix, _, measure = str(self.metric).rpartition("/")
        is_of_examples = measure.endswith("accuracy") and f"{prefix}/examples" in metrics
        needs_no_reward = measure in ("loss", "length", "finished", "teacher_kl") or (
            is_of_examples and measure != "sampled_accuracy"
        )
        if needs_no_reward or not self.needs_evaluation:
            return 0, 0
        while f"{prefix}/prompts" not in metrics and "/" in prefix:  # A reward's names may nest.
            prefix = prefix.rpartition("/")[0]
        unscored = metrics.get(f"{prefix}/unscored", 0)
        asked = metrics.get(f"{prefix}/prompts", 0) + unscored
        # A prompt lacks a part of itself for each of its responses that has no score.
        unscored = max(unscored, metrics.get(f"{prefix}/unscored_responses", 0) / self._samples)
        return asked - unscored, unscored


def _largest_gain(prompts: float, stderr: float | None, kept: float) -> float:
    """Return the most by which a mean can rise when only `kept` of its prompts are counted."""
    if stderr is None:
        return math.inf
    deviation = stderr * math.sqrt(prompts - 1)
    return deviation * math.sqrt((prompts - kept) / kept) * (1 + 1e-6)  # A tie must not win.


def best_checkpoint(run: Path) -> Checkpoint:
    """Return the run's best checkpoint, or say why it has none."""
    steps = saved_steps(run)
    best_step = None
    if steps and steps[-1] >= (export_step(run) or 0):
        newest = read_checkpoint(checkpoint_path(run, steps[-1]))
        best_step = newest.state["run"]["best_step"]
    if best_step == 0:
        raise UserError(
            f"Nothing beat the start: no step of {run} had a better "
            f"{newest.config['checkpoint']['best']} than the model that it began from, "
            f"{newest.config['model']['name']}. Use that model, or leave out --best for the last "
            "step."
        )
    if best_step is None or best_step not in steps:
        raise UserError(
            f"The run in {run} has kept no best checkpoint. That takes a checkpoint.best, "
            f"checkpoint.every above 0, and an evaluation with at most {MOST_UNSCORED:.0%} of its "
            "prompts unscored. Leave out --best for the last step."
        )
    return verify(checkpoint_path(run, best_step))
