"""A choice policy's returns on episodes that training never meets, and its fit to labels."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rlhf.classic.actor import Actor
from rlhf.classic.environment import Checked
from rlhf.classic.situation import LabelledChoice, Situation
from rlhf.config.schema import EvalConfig
from rlhf.core.evaluator import mean_with_error, set_prefix, summarize
from rlhf.data.episode import Episode, Outcome
from rlhf.data.sets import EncodedSet
from rlhf.distributed.world import World
from rlhf.utils.seeding import derive_seed

_DEFAULT_EPISODES = 100
_BINS = 10


def calibration_error(confidences: Tensor, is_right: Tensor) -> float:
    """Return the expected calibration error, over ten equal bins.

    Args:
        confidences: (N,), the probability of each top choice.
        is_right: (N,), whether that choice is the label.
    """
    bins = (confidences * _BINS).long().clamp(max=_BINS - 1)
    error_by_bin = torch.zeros(_BINS).index_add(0, bins, confidences - is_right.float())
    return (error_by_bin.abs().sum() / len(is_right)).item()


@dataclass
class ChoiceEvaluator:
    """Plays episodes if there is an environment, and measures each set of held-out labels.

    Attributes:
        scores: The last evaluation's measures of each label, after its file and line.
    """

    actor: Actor
    make_env: Callable[[int], Checked] | None
    labels: dict[str, EncodedSet[LabelledChoice]]
    config: EvalConfig
    seed: int
    world: World
    scores: list[dict[str, Any]] = field(default_factory=list)

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Return the metrics and this rank's episodes. Every rank must call this."""
        metrics: dict[str, float] = {}
        episodes: list[Episode] = []
        self.scores = []
        with self.world.phase("eval"):
            if self.make_env is not None:
                episodes = self._play(self.make_env)
                tasks = {episode.group: episode.group for episode in episodes}
                metrics |= summarize(list(map(Outcome.of, episodes)), 1, "eval/", tasks)
                metrics["eval/dropped"] = 0
            for name, labels in self.labels.items():
                # Beside episodes, those are what `eval/prompts` and `eval/unscored` count.
                prefix = set_prefix(name)
                num_prompts = len(set(map(labels.prompt_key, labels.first(self.config.limit))))
                metrics.setdefault(f"{prefix}prompts", num_prompts)
                metrics.setdefault(f"{prefix}unscored", 0)
                metrics |= self._measure(labels, name)
        return metrics, episodes[self.world.rank :: self.world.size]

    def _play(self, make_env: Callable[[int], Checked]) -> list[Episode]:
        """Play one episode in each of many environments, side by side."""
        count = self.config.limit or _DEFAULT_EPISODES
        with ExitStack() as resources:
            local_envs: dict[int, Checked] = {}
            with self.world.propagate_errors():
                for index in range(self.world.rank, count, self.world.size):
                    env = make_env(derive_seed(self.seed, "eval", index))
                    local_envs[index] = resources.enter_context(closing(env))
                    env.reset()
            step = 0
            while situations := self._open_situations(list(local_envs.values())):
                step += 1
                seed = derive_seed(self.seed, "eval step", step)
                decisions = self.actor.act(list(situations.values()), seed, self.config.temperature)
                with self.world.propagate_errors():
                    for index, decision in zip(situations, decisions, strict=True):
                        if index in local_envs:
                            local_envs[index].step(decision.action)
            ended = self.world.gather_interleaved([env.summary() for env in local_envs.values()])
        return [Episode.from_json(fields, index) for index, fields in enumerate(ended)]

    def _open_situations(self, local_envs: list[Checked]) -> dict[int, Situation]:
        """Return the situation of each episode that has not ended, on any rank, by its index."""
        local = [None if env.ended else env.situation for env in local_envs]
        return {
            index: Situation.from_json(fields)
            for index, fields in enumerate(self.world.gather_interleaved(local))
            if fields is not None
        }

    def _measure(self, examples: EncodedSet[LabelledChoice], name: str) -> dict[str, float]:
        indices = examples.first(self.config.limit)
        decisions = [examples[index].decision for index in indices]
        logprobs, _ = self.actor.score([decision.situation for decision in decisions])
        labels = torch.tensor([decision.action for decision in decisions])
        losses = -logprobs.gather(1, labels[:, None])[:, 0]
        top_logprobs, top_choices = logprobs.max(1)
        is_right = top_choices == labels
        accuracies = is_right.float().tolist()
        self.scores += [
            {"set": name, "row": examples.where(index), "loss": loss, "accuracy": accuracy}
            for index, loss, accuracy in zip(indices, losses.tolist(), accuracies, strict=True)
        ]
        prefix = set_prefix(name)
        prompts = [examples.prompt_key(index) for index in indices]
        return {
            f"{prefix}examples": len(indices),
            f"{prefix}dropped": len(examples.dropped),
            f"{prefix}loss": losses.mean().item(),
            **mean_with_error(f"{prefix}accuracy", accuracies, prompts),
            f"{prefix}calibration_error": calibration_error(top_logprobs.exp(), is_right),
        }
