"""One step of SFT, of reward-model training or of DPO, and their evaluation."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlhf.core.evaluator import Evaluator, mean_with_error, set_prefix
from rlhf.core.loop import Evaluation, RunContext, StepResult, TrainingLoop
from rlhf.core.optimizer import Optimizer
from rlhf.data.episode import Episode
from rlhf.data.examples import Example
from rlhf.data.sets import EncodedSet
from rlhf.supervised.learner import Learner
from rlhf.supervised.reward_model import reward_model_measures
from rlhf.tracking.rows import safe_mean

logger = logging.getLogger(__name__)


class SupervisedTrainer(TrainingLoop):
    """Makes one update on the next `supervised.batch_size` examples in each step."""

    def __init__(
        self,
        context: RunContext,
        examples: EncodedSet[Any],
        learner: Learner[Any],
        optimizer: Optimizer,
        evaluator: Evaluation | None,
        export: Callable[[Path], None],
    ) -> None:
        self.examples = examples
        self.learner = learner
        self._export = export
        super().__init__(context, optimizer, evaluator)

    def take_step(self, step: int) -> StepResult:
        """Take the step, counted from 1. Nothing can interrupt it after its only update."""
        state, size, seed = self.state, self.config.supervised.batch_size, self.config.run.seed
        positions = range(state.position, state.position + size)
        indices = [self.examples.index_at(position, seed) for position in positions]
        batch = self.learner.batch([self.examples[i] for i in self.learner.share(indices)])
        per_example = self.learner.backward(batch)
        rates = self.optimizer.schedule(step)
        norms = self.optimizer.step()
        state.position += size

        metrics = {f"train/{name}": values.mean().item() for name, values in per_example.items()}
        metrics["train/lr"] = rates["policy/lr"]
        if norms is None:
            logger.warning("Step %d: a gradient was not finite, so that update was skipped.", step)
        else:
            metrics["train/grad_norm"] = norms["policy"]
        metrics["train/epochs"] = state.position / len(self.examples)
        metrics["perf/response_tokens"] = int(batch.lengths.sum())
        metrics["update/skipped"] = int(norms is None)
        return StepResult(metrics | self.optimizer.scale_metrics(), [])

    def export(self, path: Path) -> None:
        self._export(path)


@dataclass
class SupervisedEvaluator:
    """Measures the first `limit` examples of each set.

    Attributes:
        sampling: Also samples and scores responses, if the recipe has a reward.
        scores: The last evaluation's measures of each example, after its file and line.
    """

    sets: dict[str, EncodedSet[Example]]
    learner: Learner[Any]
    limit: int | None
    sampling: Evaluator | None
    scores: list[dict[str, Any]] = field(default_factory=list)

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Return the metrics and any sampled episodes. Every rank must call this."""
        sampled_metrics, episodes = self.sampling.evaluate() if self.sampling else ({}, [])
        metrics: dict[str, float] = {}
        self.scores = []
        with self.learner.world.phase("eval"):
            for name, examples in self.sets.items():
                set_metrics, scores = self._measure([examples], set_prefix(name))
                metrics |= set_metrics
                self.scores += [{"set": name, **row} for row in scores]
            if "" not in self.sets:  # `eval/` then covers all the named sets together
                metrics |= self._measure(list(self.sets.values()), set_prefix(""))[0]
        for name, value in sampled_metrics.items():
            if name in metrics:
                name = name.replace("/accuracy", "/sampled_accuracy")
                name = name.replace("/dropped", "/sampled_dropped")
            metrics[name] = value
        return metrics, episodes

    def _measure(
        self, sets: list[EncodedSet[Example]], prefix: str
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Return the metrics of some sets together, and the measures of each example."""
        rows = [(examples, index) for examples in sets for index in examples.first(self.limit)]
        own_rows = [rows[place] for place in self.learner.share(range(len(rows)))]
        batch = self.learner.batch([examples[index] for examples, index in own_rows])
        columns = {name: values.tolist() for name, values in self.learner.measure(batch).items()}
        prompts = [examples.prompt_key(index) for examples, index in rows]
        metrics: dict[str, float] = {
            f"{prefix}examples": len(rows),
            f"{prefix}prompts": len(set(prompts)),
            f"{prefix}unscored": 0,
            f"{prefix}dropped": sum(len(examples.dropped) for examples in sets),
        }
        for name, values in columns.items():
            if name.endswith("accuracy"):
                metrics |= mean_with_error(prefix + name, values, prompts)
            else:
                metrics[prefix + name] = safe_mean(values)

        if batch.lengths.shape[1] == 1:
            # A demonstration's part of the mean loss is weighted by its length.
            weights = (batch.lengths[:, 0] / batch.lengths.mean()).tolist()
            columns["loss"] = [part / w for part, w in zip(columns["loss"], weights, strict=True)]
            columns["tokens"] = batch.lengths[:, 0].int().tolist()
        if "score" in columns:  # a reward model's mean score of a pair
            responses = [examples[index].responses for examples, index in rows]
            extra_tokens = [len(chosen.tokens) - len(other.tokens) for chosen, other in responses]
            metrics |= reward_model_measures(
                columns["gap"], columns["accuracy"], extra_tokens, prompts, prefix
            )
            pairs = list(zip(columns.pop("score"), columns["gap"], strict=True))
            columns["chosen_score"] = [score + gap / 2 for score, gap in pairs]
            columns["rejected_score"] = [score - gap / 2 for score, gap in pairs]
        scores = [
            {"row": examples.where(index), "prompt_key": prompts[place].hex()}
            | {name: columns[name][place] for name in columns}
            for place, (examples, index) in enumerate(rows)
        ]
        return metrics, scores
