"""The loss and accuracy of a supervised stage on held-out examples."""

import math
from dataclasses import dataclass
from typing import Any

from rlhf.data.episode import Episode
from rlhf.data.examples import Example
from rlhf.data.sets import EncodedSet
from rlhf.tracking.progress import Progress
from rlhf.training.evaluator import Evaluator, set_prefix
from rlhf.training.supervised.learner import Learner


@dataclass
class SupervisedEvaluator:
    """Measures the first `limit` examples of each set.

    Attributes:
        sampling: Also samples and scores responses, if the recipe has a reward.
    """

    sets: dict[str, EncodedSet[Example]]
    learner: Learner[Any]
    limit: int | None
    sampling: Evaluator | None
    progress: Progress

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Return the metrics and any sampled episodes. Every rank must call this."""
        sampled_metrics, episodes = self.sampling.evaluate() if self.sampling else ({}, [])
        examples_by_set = {
            name: [examples[index] for index in self.learner.share(examples.first(self.limit))]
            for name, examples in self.sets.items()
        }
        if "" not in examples_by_set:  # `eval/` then covers all the named sets together
            examples_by_set[""] = [item for items in examples_by_set.values() for item in items]
        metrics: dict[str, float] = {}
        with self.progress.phase("eval"):
            for name, examples in examples_by_set.items():
                metrics |= self._measure(examples, set_prefix(name))
        for name, value in sampled_metrics.items():
            if name in metrics:
                name = name.replace("/accuracy", "/sampled_accuracy")
            metrics[name] = value
        return metrics, episodes

    def _measure(self, examples: list[Example], prefix: str) -> dict[str, float]:
        batch = self.learner.batch(examples)
        metrics: dict[str, float] = {f"{prefix}examples": len(batch.lengths)}
        for name, values in self.learner.measure(batch).items():
            metrics[prefix + name] = values.mean().item()
            if name.endswith("accuracy") and len(values) > 1:
                metrics[f"{prefix}{name}_stderr"] = values.std().item() / math.sqrt(len(values))
        return metrics
