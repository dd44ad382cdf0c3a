"""Rollouts of T steps in each of N environments. The ranks share the environments, and each gets all the decisions."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlhf.classic.environment import Checked
from rlhf.classic.collator import ChoiceMicrobatchRunner
from rlhf.classic.networks import ChoicePolicy
from rlhf.classic.situation import Decision, Situation
from rlhf.config.schema import EnvConfig
from rlhf.data.episode import Episode
from rlhf.distributed.world import World
from rlhf.errors import RunError
from rlhf.inference.sampling import choose_tokens
from rlhf.rollout.sources import Rollout
from rlhf.utils.seeding import derive_seed


@dataclass
class Actor:
    policy: ChoicePolicy
    passes: ChoiceMicrobatchRunner

    def act(
        self, situations: list[Situation], seed: int, temperature: float = 1.0
    ) -> list[Decision]:
        """Collective. `temperature` is on top of the policy's own, and 0 is greedy."""
        logprobs, values = self.passes.distributions(self.policy, situations)
        if logprobs.isnan().any():
            raise RunError(
                "The policy's scores are not finite. Resume from an earlier checkpoint at a lower optim.lr."
            )
        uniforms = torch.rand(len(situations), generator=torch.Generator().manual_seed(seed))
        actions, picked = choose_tokens(logprobs, uniforms, temperature)
        found = zip(
            situations,
            actions.tolist(),
            picked.tolist(),
            logprobs.tolist(),
            values.tolist(),
            strict=True,
        )
        return [
            Decision.at(s, action, own, distribution=every, value=value)
            for s, action, own, every, value in found
        ]


def interleaved(world: World, mine: list[Any]) -> list[Any]:
    """Collective: all ranks' items in order, where rank r holds items r, r + ranks, and so on."""
    parts = world.gather(mine)
    return [parts[index % world.size][index // world.size] for index in range(sum(map(len, parts)))]


class VectorSource:
    def __init__(
        self,
        make: Callable[..., Checked],
        actor: Actor,
        options: EnvConfig,
        seed: int,
        bookmarks: list[Any],
    ) -> None:
        """Collective. `make` takes a seed and a bookmark."""
        self._actor, self._options, self._seed, self._world = (
            actor,
            options,
            seed,
            actor.passes.world,
        )
        self._version, self._vector = 0, None
        indices = range(self._world.rank, options.count, self._world.size)
        with self._world.propagate_errors():
            saved = dict(enumerate(bookmarks))
            self._mine = [
                make(derive_seed(seed, "env", index), saved.get(index)) for index in indices
            ]
            if self._mine:
                # In this mode no step is spent on a reset, and the last observation comes with the infos.
                makers: list[Any] = [lambda env=env: env for env in self._mine]
                self._vector = SyncVectorEnv(
                    makers, copy=False, autoreset_mode=AutoresetMode.SAME_STEP
                )
                self._vector.reset()
        self._now = [
            Situation.restored(s)
            for s in interleaved(self._world, [env.situation for env in self._mine])
        ]

    def publish(self, version: int, exclusive: bool) -> None:
        self._version = version  # the actor runs the policy itself

    def collect(self, position: int) -> Rollout:
        """`position` counts the steps of each environment. The decisions are in time order, N at a time."""
        count, steps = self._options.count, self._options.steps
        decisions, ended = list[Decision](), list[Episode]()
        cut_off: list[tuple[Decision, Situation]] = []
        open_episodes: list[list[Decision]] = [[] for _ in range(count)]
        with self._actor.passes.progress.phase("sample"):
            for step in range(position, position + steps):
                taken = self._actor.act(self._now, derive_seed(self._seed, "act", step))
                for index, (decision, outcome) in enumerate(
                    zip(taken, self._step(taken), strict=True)
                ):
                    (
                        situation,
                        decision.reward,
                        decision.terminated,
                        decision.truncated,
                        last,
                        summary,
                    ) = outcome
                    self._now[index], decision.policy_version = (
                        Situation.restored(situation),
                        self._version,
                    )
                    if open_episodes[index]:
                        open_episodes[index][-1].next_value = decision.value
                    open_episodes[index].append(decision)
                    if summary is not None:
                        ended.append(Episode(**summary | {"group": len(ended)}))
                        _set_length(open_episodes[index], ended[-1].length)
                        open_episodes[index] = []
                        cut_off += (
                            [] if decision.terminated else [(decision, Situation.restored(last))]
                        )
                decisions += taken
            bookmarks = interleaved(self._world, [env.bookmark() for env in self._mine])
            for episode, bookmark, situation in zip(
                open_episodes, bookmarks, self._now, strict=True
            ):
                # An episode that has barely begun must not weigh as much as a whole short one.
                usual = round(fmean(e.length for e in ended)) if ended else steps
                _set_length(episode, max(len(bookmark["actions"]), usual))
                cut_off += [(decision, situation) for decision in episode[-1:]]
            self._bootstrap(cut_off)
        metrics = {"rollout/env_steps": float((position + steps) * count)}
        return Rollout(list(decisions), ended, [], position + steps, metrics, bookmarks)

    def close(self) -> None:
        for env in self._mine:
            env.close()

    def _step(self, decisions: list[Decision]) -> list[Any]:
        outcomes = []
        with self._world.propagate_errors():
            if self._vector is not None:
                actions = np.array(
                    [
                        decision.action
                        for decision in decisions[self._world.rank :: self._world.size]
                    ]
                )
                situations, rewards, terminated, truncated, infos = self._vector.step(actions)
                for i, plain in enumerate(
                    zip(rewards.tolist(), terminated.tolist(), truncated.tolist(), strict=True)
                ):
                    end = (
                        (infos["final_obs"][i], vars(self._mine[i].ended))
                        if any(plain[1:])
                        else (None, None)
                    )
                    outcomes.append((situations[i], *plain, *end))
        return interleaved(self._world, outcomes)

    def _bootstrap(self, cut_off: list[tuple[Decision, Situation]]) -> None:
        if cut_off:
            _, values = self._actor.passes.distributions(
                self._actor.policy, [situation for _, situation in cut_off]
            )
            for (decision, _), value in zip(cut_off, values.tolist(), strict=True):
                decision.next_value = value


def _set_length(decisions: list[Decision], length: int) -> None:
    for decision in decisions:
        decision.episode_length = length
