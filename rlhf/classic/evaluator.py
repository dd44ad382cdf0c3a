"""Returns on episodes that training never meets, and the fit to held-out labels."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf.classic.environment import Checked
from rlhf.classic.labels import Labelled
from rlhf.classic.situation import Situation
from rlhf.classic.source import Actor, interleaved
from rlhf.config.schema import EvalConfig
from rlhf.data.episode import Episode
from rlhf.data.sets import EncodedSet
from rlhf.training.evaluator import set_prefix, summarize
from rlhf.utils.seeding import derive_seed

_DEFAULT_EPISODES = 100
_BINS = 10


def calibration_error(confidences: Tensor, right: Tensor) -> float:
    """The expected calibration error, over ten equal bins of the top choice's probability. Both are (N,)."""
    bins = (confidences * _BINS).long().clamp(max=_BINS - 1)
    return (
        torch.zeros(_BINS).index_add(0, bins, confidences - right.float()).abs().sum() / len(right)
    ).item()


@dataclass
class ChoiceEvaluator:
    actor: Actor
    make: Callable[[int], Checked] | None
    labels: dict[str, EncodedSet[Labelled]]
    options: EvalConfig
    seed: int

    def evaluate(self) -> tuple[dict[str, float], list[Episode]]:
        """Collective."""
        with self.actor.passes.progress.phase("eval"):
            episodes = self._play(self.make) if self.make else []
            metrics = summarize(episodes, 1, "eval/") if episodes else {}
            for name, rows in self.labels.items():
                metrics |= {set_prefix(name) + key: value for key, value in self._fit(rows).items()}
        return metrics, episodes

    def _play(self, make: Callable[[int], Checked]) -> list[Episode]:
        world, count = self.actor.passes.world, self.options.limit or _DEFAULT_EPISODES
        temperature = self.options.temperature / self.actor.policy.temperature
        with ExitStack() as stack:
            with world.propagate_errors():
                seeds = [
                    derive_seed(self.seed, "eval", index)
                    for index in range(world.rank, count, world.size)
                ]
                mine = [stack.enter_context(closing(make(seed))) for seed in seeds]
                for env in mine:
                    env.reset()
            step = 0
            while any(
                now := interleaved(world, [None if env.ended else env.situation for env in mine])
            ):
                playing = {
                    index: Situation.restored(fields) for index, fields in enumerate(now) if fields
                }
                step += 1
                taken = self.actor.act(
                    list(playing.values()), derive_seed(self.seed, "eval step", step), temperature
                )
                with world.propagate_errors():
                    for index, decision in zip(playing, taken, strict=True):
                        if index % world.size == world.rank:
                            mine[index // world.size].step(decision.action)
            ended = interleaved(world, [vars(env.ended) for env in mine])
        return [Episode(**fields | {"group": index}) for index, fields in enumerate(ended)]

    def _fit(self, rows: EncodedSet[Labelled]) -> dict[str, float]:
        decisions = [rows[index].decision for index in rows.first(self.options.limit)]
        logprobs, _ = self.actor.passes.distributions(
            self.actor.policy, [d.situation for d in decisions]
        )
        labels, top = torch.tensor([decision.action for decision in decisions]), logprobs.max(1)
        return {
            "loss": -logprobs.gather(1, labels[:, None]).mean().item(),
            "accuracy": (top.indices == labels).float().mean().item(),
            "calibration_error": calibration_error(top.values.exp(), top.indices == labels),
        }
