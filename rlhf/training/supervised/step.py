"""One step of SFT, of reward-model training or of DPO."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar

from rlhf.checkpoint.manager import RunState
from rlhf.data.sets import EncodedSet
from rlhf.training.loop import StepResult
from rlhf.training.optimizer import Optimizer
from rlhf.training.supervised.learner import Learner

logger = logging.getLogger(__name__)


@dataclass
class SupervisedStep:
    """Makes one update on the next `batch_size` examples."""

    examples: EncodedSet[Any]
    learner: Learner[Any]
    optimizer: Optimizer
    batch_size: int
    seed: int

    # Nothing can interrupt the step after its only update.
    is_half_done: ClassVar[bool] = False

    def run(self, step: int, state: RunState) -> StepResult:
        """Take the step, counted from 1. See `TrainingStep.run`."""
        positions = range(state.position, state.position + self.batch_size)
        indices = [self.examples.index_at(position, self.seed) for position in positions]
        batch = self.learner.batch([self.examples[i] for i in self.learner.share(indices)])
        per_example = self.learner.backward(batch)
        rates = self.optimizer.schedule(step)
        norms = self.optimizer.step()
        state.position += self.batch_size

        metrics = {f"train/{name}": values.mean().item() for name, values in per_example.items()}
        metrics["train/lr"] = rates["policy/lr"]
        if norms is None:
            logger.warning("Step %d: a gradient was not finite, so that update was skipped.", step)
        else:
            metrics["train/grad_norm"] = norms["policy"]
        metrics["train/epochs"] = state.position / len(self.examples)
        metrics["perf/response_tokens"] = int(batch.lengths.sum())
        metrics["update/skipped"] = int(norms is None)
        return StepResult(metrics, [])

    def publish(self, version: int, exclusive: bool) -> None:
        """Do nothing: if the evaluation samples, it reads the weights when it starts."""
