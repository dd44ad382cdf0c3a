"""The step and the evaluation of SFT, reward-model training and DPO."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import torch

from rlhf.checkpoint.manager import RunState
from rlhf.data.episode import Episode
from rlhf.data.examples import Example
from rlhf.data.sets import EncodedSet
from rlhf.training.evaluator import Evaluator, set_prefix
from rlhf.training.loop import StepResult
from rlhf.training.optimizer import Optimizer
from rlhf.training.supervised.learner import Learner

logger = logging.getLogger(__name__)


@dataclass
class SupervisedStep:
    optimizer: Optimizer
    seed: int
    examples: EncodedSet[Any]  # of `Example`
    learner: Learner

    is_half_done = False

    def publish(self, version: int, exclusive: bool) -> None:
        """Nothing samples ahead of a supervised step."""

    def run(self, step: int, state: RunState) -> StepResult:
        size = self.learner.options.batch_size
        positions = range(state.position, state.position + size)
        examples = [
            self.examples[self.examples.index_at(position, self.seed)] for position in positions
        ]
        found = self.learner.backward(examples)
        metrics = {f"train/{name}": values.mean().item() for name, values in found.items()}
        metrics["train/lr"] = self.optimizer.schedule(step)["policy/lr"]
        if (norms := self.optimizer.step()) is None:
            logger.warning("Step %d: a gradient was not finite, so that update was skipped.", step)
        else:
            metrics["train/grad_norm"] = norms["policy"]
        state.position += size
        metrics["train/epochs"] = state.position / len(self.examples)
        metrics["perf/response_tokens"] = sum(
            e.length for example in examples for e in example.episodes
        )
        return StepResult(metrics | {"update/skipped": int(norms is None)}, [])


@dataclass
class SupervisedEvaluator:
    sets: dict[str, EncodedSet[Example]]
    learner: Learner
    limit: int | None
    sampling: Evaluator | None  # if the recipe has a reward

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Collective. Where both report an accuracy, that of the sampled responses becomes `sampled_accuracy`."""
        sampled, episodes = self.sampling.evaluate() if self.sampling else ({}, [])
        chosen = {
            name: [rows[index] for index in rows.first(self.limit)]
            for name, rows in self.sets.items()
        }
        chosen.setdefault("", [example for examples in chosen.values() for example in examples])
        metrics: dict[str, float] = {}
        with self.learner.passes.progress.phase("eval"):
            for name, examples in chosen.items():
                metrics[f"{set_prefix(name)}examples"] = len(examples)
                for metric, values in self.learner.measure(examples).items():
                    metrics[set_prefix(name) + metric] = values.mean().item()
                    if metric.endswith("accuracy") and len(values) > 1:
                        metrics[f"{set_prefix(name)}{metric}_stderr"] = torch.std(
                            values
                        ).item() / math.sqrt(len(values))
        renamed = {
            k.replace("/accuracy", "/sampled_accuracy") if k in metrics else k: v
            for k, v in sampled.items()
        }
        return metrics | renamed, episodes
