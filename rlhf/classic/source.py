"""Rollouts of T steps in each of N environments."""

from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple

from rlhf.classic.actor import Actor
from rlhf.classic.environment import Checked
from rlhf.classic.situation import Decision, Situation
from rlhf.config.schema import EnvConfig
from rlhf.core.rollout import Rollout
from rlhf.data.episode import Episode, Outcome
from rlhf.distributed.world import World
from rlhf.utils.seeding import derive_seed


class _Transition(NamedTuple):
    """What one environment did with an action. It travels between ranks as JSON."""

    reward: float
    terminated: bool
    truncated: bool
    successor: Any  # the situation that the action led to
    situation: Any  # the one to act in next: the successor, or the start of a new episode
    episode: dict[str, Any] | None  # the summary of the episode, if it has ended


class VectorSource:
    """The rollout source of a choice policy. Every rank must call each method.

    The ranks share the environments out, and each of them ends up with all the decisions.

    Args:
        make_env: Takes a seed, and a bookmark from which to go on or None.
        bookmarks: Where each environment stood when the run was saved.
    """

    def __init__(
        self,
        make_env: Callable[[int, Any], Checked],
        actor: Actor,
        config: EnvConfig,
        seed: int,
        bookmarks: list[Any],
        world: World,
    ) -> None:
        self._actor = actor
        self._config = config
        self._seed = seed
        self._world = world
        self.policy_version = 0  # The actor runs the policy itself, so no weights move.
        self._envs: list[Checked] = []
        with world.propagate_errors():
            for index in range(world.rank, config.count, world.size):
                bookmark = bookmarks[index] if index < len(bookmarks) else None
                self._envs.append(make_env(derive_seed(seed, "env", index), bookmark))
                self._envs[-1].reset()
        situations = world.gather_interleaved([env.situation for env in self._envs])
        self._situations = list(map(Situation.from_json, situations))

    def collect(self, position: int) -> Rollout[Decision]:
        """Return decisions in time order, N at a time. `position` counts steps of time."""
        end = position + self._config.steps
        trajectories = _Trajectories(self._config.count)
        with self._world.phase("sample"):
            for step in range(position, end):
                decisions = self._actor.act(self._situations, derive_seed(self._seed, "act", step))
                transitions = self._step_all(decisions)
                trajectories.add(decisions, transitions)
                self._situations = [Situation.from_json(t.situation) for t in transitions]
            bookmarks = self._world.gather_interleaved([env.bookmark() for env in self._envs])
            steps_so_far = [len(bookmark["actions"]) for bookmark in bookmarks]
            trajectories.cut_off(self._situations, steps_so_far, self._config.steps)
            self._bootstrap(trajectories.unfinished)
        return Rollout(
            samples=trajectories.decisions,
            episodes=trajectories.episodes[self._world.rank :: self._world.size],
            outcomes=[Outcome.of(episode) for episode in trajectories.episodes],
            position=end,
            policy_version=self.policy_version,
            source_metrics={"rollout/env_steps": float(end * self._config.count)},
            bookmarks=bookmarks,
        )

    def close(self) -> None:
        """Close this rank's environments."""
        for env in self._envs:
            env.close()

    def _step_all(self, decisions: list[Decision]) -> list[_Transition]:
        local_decisions = decisions[self._world.rank :: self._world.size]
        with self._world.propagate_errors():
            transitions = [
                _step(env, decision.action)
                for env, decision in zip(self._envs, local_decisions, strict=True)
            ]
        return [_Transition(*fields) for fields in self._world.gather_interleaved(transitions)]

    def _bootstrap(self, unfinished: list[tuple[Decision, Situation]]) -> None:
        """Give the last decision of each episode that was cut off the value of its successor."""
        if not unfinished:
            return
        _, values = self._actor.score([successor for _, successor in unfinished])
        for (decision, _), value in zip(unfinished, values.tolist(), strict=True):
            decision.next_value = value


def _step(env: Checked, action: Any) -> _Transition:
    """Take an action. If that ends the episode, start the next one without spending a step."""
    successor, reward, terminated, truncated, _ = env.step(action)
    if not (terminated or truncated):
        return _Transition(reward, terminated, truncated, None, successor, None)
    episode = env.summary()
    start, _ = env.reset()
    return _Transition(reward, terminated, truncated, successor, start, episode)


class _Trajectories:
    """Links the decisions of one rollout into episodes.

    Attributes:
        decisions: All of them, in time order.
        episodes: The summaries of the episodes that ended.
        unfinished: The last decision of each episode that was cut off, with its successor.
    """

    def __init__(self, num_envs: int) -> None:
        self.decisions: list[Decision] = []
        self.episodes: list[Episode] = []
        self.unfinished: list[tuple[Decision, Situation]] = []
        self._open: list[list[Decision]] = [[] for _ in range(num_envs)]

    def add(self, decisions: list[Decision], transitions: list[_Transition]) -> None:
        """Add one step of every environment."""
        self.decisions += decisions
        for episode, decision, transition in zip(self._open, decisions, transitions, strict=True):
            decision.reward = transition.reward
            decision.terminated = transition.terminated
            decision.truncated = transition.truncated
            if episode:
                episode[-1].next_value = decision.value
            episode.append(decision)
            if transition.episode is None:
                continue
            summary = Episode.from_json(transition.episode, len(self.episodes))
            self.episodes.append(summary)
            _set_episode_length(episode, summary.length)
            episode.clear()
            if not decision.terminated:
                self.unfinished.append((decision, Situation.from_json(transition.successor)))

    def cut_off(self, situations: list[Situation], steps_so_far: list[int], horizon: int) -> None:
        """End the rollout, in the middle of the episodes that are still open."""
        # An episode that has barely begun must not weigh as much as a whole short one.
        usual_length = horizon
        if self.episodes:
            usual_length = round(fmean(episode.length for episode in self.episodes))
        for episode, situation, steps in zip(self._open, situations, steps_so_far, strict=True):
            if episode:
                _set_episode_length(episode, max(steps, usual_length))
                self.unfinished.append((episode[-1], situation))


def _set_episode_length(decisions: list[Decision], length: int) -> None:
    for decision in decisions:
        decision.episode_length = length
