"""One step of reinforcement learning, for every algorithm, and the trainer that repeats it."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic

import torch
from torch import Tensor

from rlhf.algorithms import Advantage
from rlhf.algorithms.registry import ADVANTAGES, LOSSES
from rlhf.algorithms.shaping import Moments
from rlhf.checkpoint.best import best_metric
from rlhf.checkpoint.part_states import load_part_states, part_states
from rlhf.checkpoint.tensors import StoredTensor
from rlhf.config.checks import check_judges, check_ranges
from rlhf.config.keys import check_key, flatten, with_changes
from rlhf.config.schema import Config, RewardSource
from rlhf.core.carry_over import TENSOR_PREFIX, Backlog
from rlhf.core.collators import Sample
from rlhf.core.evaluator import Evaluator
from rlhf.core.experience import Experience, check_advantage, make_experience
from rlhf.core.generator import Generator
from rlhf.core.loop import Evaluation, RunContext, StepResult, TrainingLoop
from rlhf.core.prefetch import Prefetcher
from rlhf.core.prompts import Prompts
from rlhf.core.reward import Reward
from rlhf.core.rollout import Rollout
from rlhf.core.sizing import longest_row
from rlhf.core.sources import RolloutSource, source_for
from rlhf.core.updater import Updater
from rlhf.data.episode import Episode
from rlhf.data.image_store import decode_with_images
from rlhf.distributed.signals import deferred_signals
from rlhf.errors import UserError
from rlhf.tracking.console import show_messages
from rlhf.tracking.rows import Row, gather_sample_rows, is_showcased, trace_row

_TRACES_PER_STEP = 6
# What a `Trainer` is told beside its parts, which hold all the other keys.
_SETTINGS = ("run.", "eval.", "checkpoint.", "wandb.", "algorithm.resample_rounds")


class RLLoop(TrainingLoop, Generic[Sample]):
    """Takes a rollout, turns it into experience, and updates the models on that.

    The step has no branch on the algorithm. One that samples differently wraps the `source`.
    """

    source: RolloutSource[Sample]
    backlog: Backlog | None = None  # as the last whole step left it

    def __init__(
        self,
        context: RunContext,
        advantage: Advantage,
        updater: Updater[Sample],
        evaluator: Evaluation | None,
    ) -> None:
        self.advantage = advantage
        self.updater = updater
        self.kl = updater.kl
        self._parts = {"advantage": advantage, "loss": updater.loss, "kl": updater.kl}
        self._parts |= {"rate": updater.rate, "kl_control": updater.kl.control}
        super().__init__(context, updater.optimizer, evaluator)
        self.needs_reward = advantage.needs_reward
        updater.policy.version = self.state.step
        self.kl.coef = self.state.kl_coef
        load_part_states(self._parts, self.state.parts, self.world)

    def take_step(self, step: int) -> StepResult:
        """Take the step, counted from 1. See `TrainingLoop.take_step`."""
        state = self.state
        rollout = self.source.collect(state.position)
        experience = self.make_experience(rollout)
        update_metrics = self.updater.update(experience)
        traces = self.traces(experience) if is_showcased(step) else []
        self.kl.adapt(experience)

        state.position = rollout.position
        state.bookmarks = rollout.bookmarks
        self.backlog = rollout.backlog
        state.responses += len(rollout.outcomes)
        scores = [outcome.reward for outcome in rollout.outcomes if outcome.reward is not None]
        state.reward_moments = list(Moments(*state.reward_moments).add(scores))
        state.kl_coef = float(self.kl.coef)
        state.parts = part_states(self._parts, self.world)

        metrics = rollout.metrics | update_metrics
        metrics["rollout/responses"] = state.responses
        metrics["rollout/staleness"] = step - 1 - rollout.policy_version
        samples = gather_sample_rows(rollout.episodes, step, "train", self.world)
        return StepResult(metrics, samples + traces)

    def make_experience(self, rollout: Rollout[Sample]) -> Experience[Sample]:
        """Work out all about a rollout that does not change during the update."""
        raise NotImplementedError

    def traces(self, experience: Experience[Sample]) -> list[Row]:
        """Return on rank 0 the log rows that show a few samples token by token."""
        return []

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return self.updater.tensors()

    def load(self, tensors: Iterable[tuple[str, StoredTensor]]) -> None:
        self.updater.load(tensors)

    @property
    def is_half_done(self) -> bool:
        return self.updater.has_moved or self.updater.policy.version != self.state.step


class Trainer(RLLoop[Episode]):
    """The parts in a loop, with evaluation, logs and checkpoints. Every rank must make one.

    It resumes from the folder's newest checkpoint, if there is one.

    Args:
        prompts: What to train on. It evaluates on their `held_out` sets.
        generator: Samples from the policy.
        reward: Scores the responses.
        advantage: Estimates their advantages.
        updater: Trains the policy, under its KL penalty.
        folder: The run folder.
        steps: The length of the run.
        size: The prompts in a step.
        samples: The responses to each prompt.
        judges: Rewards that only evaluation calls, by name, as in `eval.rewards`.
        callbacks: As in `rlhf.fit`.
        settings: Keys of the sections `run`, `eval`, `checkpoint` and `wandb`, and
            `algorithm.resample_rounds`.

    Example:
        ```python
        trainer = rlhf.Trainer(
            prompts, generator, reward, GAE(), updater, "runs/brief", settings={"eval.every": 5}
        )
        trainer.run()
        ```
    """

    def __init__(
        self,
        prompts: Prompts,
        generator: Generator,
        reward: Reward,
        advantage: Advantage,
        updater: Updater[Episode],
        folder: str | Path | RunContext,
        *,
        steps: int = 100,
        size: int = 32,
        samples: int = 1,
        judges: Mapping[str, Reward] | None = None,
        callbacks: Sequence[Any] = (),
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.prompts = prompts
        self.generator = generator
        self.reward = reward
        self.judges = judges or {}
        self.policy = policy = generator.policy
        self._prefetcher: Prefetcher | None = None
        with ExitStack() as on_failure:
            # A recipe opens its folder before any weights load, and closes it too.
            self._owns_folder = not isinstance(folder, RunContext)
            if isinstance(folder, RunContext):
                context = folder
            else:
                keys = {"run.dir": str(folder), "run.steps": steps, "run.seed": updater.seed}
                keys |= {"rollout.prompts": size, "rollout.samples": samples}
                keys["eval.rewards"] = {name: _source(each) for name, each in self.judges.items()}
                config = _describe(prompts, generator, reward, advantage, updater, keys, settings)
                show_messages(policy.world.is_main)
                code = reward.user_functions
                named = {f"callback_{number}": each for number, each in enumerate(callbacks, 1)}
                context = RunContext(config, policy.world, policy.has_critic, named, code)
                on_failure.callback(context.close)
                context.checkpoints.expect({"data.path": prompts.rows.fingerprint})
                reward.is_needed = advantage.needs_reward
            self._connect(context, advantage, updater)
            on_failure.pop_all()

    def _connect(
        self, context: RunContext, advantage: Advantage, updater: Updater[Episode]
    ) -> None:
        config = context.config
        prompts, generator, reward, policy = self.prompts, self.generator, self.reward, self.policy
        if updater.policy is not policy:
            raise UserError("The Generator and the Updater must have the same policy.")
        check_advantage(advantage, config.rollout.samples, reward.options)
        fingerprints = {"model.name": policy.actor.fingerprint}
        if policy.critic is not None:
            fingerprints["critic.name"] = policy.critic.fingerprint
        fingerprints["teacher.name"] = policy.teacher.teacher.fingerprint if policy.teacher else ""
        context.checkpoints.expect(fingerprints)

        prompts.steps = config.run.steps
        with policy.world.phase("load"):
            reward.prepare(prompts, policy, generator.options.max_new_tokens)
        # A*-PO's values come from the reference, so the source is made before a checkpoint loads.
        start = context.checkpoints.start
        self.source = source_for(advantage, prompts, generator, reward, config, start)
        longest = longest_row(prompts.rows)
        if generator.interaction is not None:
            longest = generator.interaction.longest_prompt or longest
        updater.fit_to_memory(longest + generator.options.max_new_tokens, generator)

        evaluator = None
        if prompts.held_out and config.eval.every:
            parts = (prompts.held_out, generator, reward, self.judges)
            with policy.world.phase("load"):
                evaluator = Evaluator(*parts, config, context.reward_code, is_training=True)
        updater.optimizer.total_steps = config.run.steps
        context.show(policy.model, policy.tokenizer, self._expects_an_end())
        super().__init__(context, advantage, updater, evaluator)
        reward.moments = Moments(*self.state.reward_moments)
        generator.version = None  # The weights may now be a checkpoint's.
        if generator.options.max_staleness:
            self.source = self._prefetcher = Prefetcher(self.source, generator, config.run.steps)
            context.resources.enter_context(closing(self._prefetcher))

    def run(self) -> None:
        """Train to the end, and write the model to `final/`. Every rank must call this."""
        if not self._owns_folder:
            super().run()
            return
        with self.context.resources, deferred_signals(self.world):
            super().run()

    def make_experience(self, rollout: Rollout[Episode]) -> Experience[Episode]:
        policy = self.policy
        return make_experience(rollout, policy, policy.reference, self.advantage, self.kl)

    def publish(self, for_evaluation: bool) -> None:
        if self._prefetcher is None:
            self.generator.publish()
        else:
            self._prefetcher.publish(exclusive=for_evaluation)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return itertools.chain(super().tensors(), self.backlog.tensors() if self.backlog else ())

    def load(self, tensors: Iterable[tuple[str, StoredTensor]]) -> None:
        stored = dict(tensors)
        carried = {key: stored.pop(key) for key in list(stored) if key.startswith(TENSOR_PREFIX)}
        super().load(stored.items())
        # A branch onto other data starts at its beginning, and has no use for the old prompts.
        if carried and self.checkpoints.start.position:
            parts = {key: tensor.read() for key, tensor in carried.items()}
            backlog = Backlog.load(parts, self.prompts, self.world)
            if backlog.groups or self.generator.options.carry_over:
                self.backlog = self.generator.backlog = backlog

    def export(self, path: Path) -> None:
        self.policy.exporter.export(path)

    def traces(self, experience: Experience[Episode]) -> list[Row]:
        """Return a few traces, spread over the step's prompts. Every rank must call this."""
        size = experience.batch.size
        stride = max(size // _TRACES_PER_STEP, 1)
        places = list(range(0, size, stride)[:_TRACES_PER_STEP])
        traced = experience.take(places)
        batch = traced.batch
        own = [
            (place, traced.awaited[place].tolist()) for place in places if place in traced.awaited
        ]
        awaited = dict(pair for pairs in self.world.gather(own) for pair in pairs)

        def decode(tokens: list[int]) -> str:
            return decode_with_images(self.policy.tokenizer, tokens)

        rows = []
        for row, episode in enumerate(traced.samples):
            place, padded = places[batch.local.indices[row]], batch.padded([row])
            if place in awaited:
                logprobs = torch.tensor([awaited[place][: episode.response_width]])
                padded = replace(padded, old_logprobs=logprobs)
            rows.append(
                (place, trace_row(episode, padded, batch.step, decode, traced.has_reference))
            )
        return [row for _, row in sorted(self.world.gather_on_main(rows))]

    def _expects_an_end(self) -> bool:
        """Whether a response that is cut off is a fault, unlike in continuing a text."""
        options = self.reward.options
        rows = self.prompts.rows
        is_penalised = options.unfinished_score is not None or options.unfinished_penalty > 0
        is_asked = bool(rows[0].messages) or "answer" in rows.columns
        return is_penalised or options.mask_unfinished or is_asked


def _describe(
    prompts: Prompts,
    generator: Generator,
    reward: Reward,
    advantage: Advantage,
    updater: Updater[Episode],
    keys: dict[str, Any],
    settings: Mapping[str, Any] | None,
) -> Config:
    """Return the record that a run folder keeps of its parts, by which a resume checks them."""
    settings = flatten(settings or {})
    for key in settings:
        check_key(key, "settings")
        if key.startswith("eval.rewards"):
            raise UserError(f"{key} is not one of a Trainer's settings. Give it `judges`.")
        if not key.startswith(_SETTINGS) or key in (
            *keys,
            "run.epochs",
            "run.dry",
            "run.callbacks",
        ):
            raise UserError(f"{key} is not one of a Trainer's settings. Give it to its own part.")
    policy = generator.policy
    loader = policy.loader
    objective = updater.objective
    critic = objective.critic
    if policy.has_critic:
        critic = replace(critic, fit="gradient" if policy.ridge is None else "ridge")
    if policy.critic is not None:
        critic = replace(critic, kind="separate", name=policy.critic.module.model.name_or_path)
    config = Config(
        hardware="gpu" if policy.world.device.type == "cuda" else "cpu",
        model=replace(loader.model, precision=policy.precision.name),
        parallel=loader.layout,
        critic=critic,
        data=prompts.options,
        reward=reward.options,
        sandbox=reward.sandbox,
        algorithm=replace(
            objective.algorithm,
            advantage=_describe_part(advantage, ADVANTAGES),
            loss=_describe_part(updater.loss, LOSSES),
        ),
        kl=updater.kl.options,
        rollout=generator.options,
        update=replace(updater.options, microbatch_tokens=loader.update.microbatch_tokens),
        optim=updater.optimizer.options,
    )
    if not prompts.held_out:
        if settings.get("eval.every"):
            raise UserError("There is nothing to evaluate on. Give Prompts.load evaluate=True.")
        keys = keys | {"eval.every": 0}
    config = with_changes(config, keys | settings)
    check_ranges(config)
    check_judges(config)
    return with_changes(config, {"checkpoint.best": best_metric(config)})


def _source(judge: Reward) -> dict[str, Any]:
    """Return the entry of `eval.rewards` that records a judge."""
    defaults = vars(RewardSource())
    return {
        key: getattr(judge.options, key)
        for key in defaults
        if getattr(judge.options, key) != defaults[key]
    }


def _describe_part(part: object, built_in: Mapping[str, type]) -> dict[str, Any]:
    names = {kind: name for name, kind in built_in.items()}
    options = {name: getattr(part, name, ()) for name in inspect.signature(type(part)).parameters}
    plain = {k: v for k, v in options.items() if isinstance(v, bool | int | float | str | None)}
    return plain | {"name": names.get(type(part), f"python:{type(part).__name__}")}
