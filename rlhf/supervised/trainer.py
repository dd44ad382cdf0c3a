"""One step of SFT, of reward-model training or of DPO."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlhf.core.loop import Evaluation, RunContext, StepResult, TrainingLoop
from rlhf.core.optimizer import Optimizer
from rlhf.data.sets import EncodedSet
from rlhf.supervised.learner import Learner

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
        return StepResult(metrics, [])

    def export(self, path: Path) -> None:
        self._export(path)
