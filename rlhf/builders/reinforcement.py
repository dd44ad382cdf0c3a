"""Build the reinforcement learning of a language model."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from torch import nn

from rlhf.algorithms.regression import OptimalAdvantage
from rlhf.builders.algorithm import Algorithm, build_algorithm
from rlhf.builders.context_parallel import check_context
from rlhf.builders.models import LOADING_ADVICE, LoadedNetwork, ModelLoader
from rlhf.builders.rollout import RolloutSetup
from rlhf.builders.run_context import RunContext
from rlhf.builders.samplers import SamplingPolicy, build_local_sampler
from rlhf.builders.settle import settle_steps
from rlhf.builders.sizing import longest_row, size_to_memory
from rlhf.builders.sources import SourceBuilder
from rlhf.builders.task import TaskData
from rlhf.builders.teacher import (
    build_teacher_scorer,
    check_has_teacher,
    load_teacher,
    open_teacher,
)
from rlhf.builders.training import build_episode_runner, build_optimizer, build_updater
from rlhf.builders.vllm import VllmBuilder, check_colocation
from rlhf.config.schema import Config
from rlhf.data.episode import Episode
from rlhf.data.image_tokens import decode_with_images
from rlhf.data.prompts import PromptSet
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.actor_critic import Critic, Policy, trained_parameters
from rlhf.models.capabilities import Capabilities
from rlhf.models.export import Exporter
from rlhf.models.loading import LoadOptions, Pretrained
from rlhf.models.precision import Precision
from rlhf.models.teacher import LocalTeacher
from rlhf.models.trained import open_model, open_policy
from rlhf.models.weights import ModelWeights
from rlhf.rollout.collector import RolloutCollector
from rlhf.rollout.optimal_values import check_column
from rlhf.rollout.prefetch import Prefetcher
from rlhf.rollout.reward_shaping import RewardShaper
from rlhf.rollout.sources import Publisher, RolloutSource
from rlhf.tracking.progress import Progress
from rlhf.training.distillation import Teacher, TeacherScorer
from rlhf.training.evaluator import Evaluator
from rlhf.training.experience import EpisodeExperienceBuilder
from rlhf.training.loop import TrainingLoop
from rlhf.training.microbatches import MicrobatchRunner
from rlhf.training.rl_step import RLStep
from rlhf.training.traces import trace_rows
from rlhf.utils.memory import memory_advice

_PROBE_PROMPTS = 4


class RLSetup:
    """All of a run that can be checked without loading weights. Every rank must make one.

    Attributes:
        config: The config, in which `run.epochs` has become `run.steps`.
        critic: The checkpoint that a separate critic starts from, if the run has one.
        teacher: The teacher's checkpoint or server, if the run has one.
        prompts: The training prompts.
    """

    def __init__(self, config: Config, world: World) -> None:
        with world.propagate_errors():
            if not config.run.dry:
                check_colocation(config.vllm)
            self.algorithm = build_algorithm(config)
            check_has_teacher(config)
            self.critic = _separate_critic(config, self.algorithm)
            self.task = TaskData(config, for_training=True)
            self.teacher = open_teacher(config, self.task, world)
            self.rollout = RolloutSetup(
                config,
                self.task,
                world,
                for_training=True,
                critic=self.critic,
                teacher=self.teacher,
            )
            assert self.rollout.prompts.train is not None
            self.prompts = self.rollout.prompts.train
            if isinstance(self.algorithm.advantage, OptimalAdvantage):
                check_column(self.prompts, self.algorithm.advantage)
        self.config = settle_steps(config, len(self.prompts))


def build_rl_loop(config: Config, world: World, resources: ExitStack) -> TrainingLoop:
    """Return the loop of an RL run. Every rank must call this."""
    return _RLBuilder(config, world, resources).build()


class _RLBuilder:
    """Checks a run, opens its folder and loads its models. `build` then connects the parts."""

    def __init__(self, config: Config, world: World, resources: ExitStack) -> None:
        self.world = world
        self.resources = resources
        self.setup = RLSetup(config, world)
        config = self.setup.config
        self.config = config
        local_teacher = self.setup.teacher if isinstance(self.setup.teacher, Pretrained) else None
        check_context(
            config.parallel.context, world.size, self.setup.task, self.setup.critic, local_teacher
        )
        self.algorithm = self.setup.algorithm
        has_critic = self.algorithm.advantage.needs_critic
        self.context = RunContext(config, world, resources, has_critic)
        self.checkpoints = self.context.checkpoints
        self.progress = self.context.progress
        self.checkpoints.expect({"data.path": self.setup.prompts.fingerprint})

        loader = ModelLoader(config, world, self.setup.task.images)
        loader.resume_from(self.checkpoints.resumed)
        self.precision = loader.precision
        self.critic: LoadedNetwork[Critic] | None = None
        self.teacher: Teacher | None = None
        with self.progress.phase("load"), memory_advice(LOADING_ADVICE):
            self.policy = loader.load_policy(
                self.setup.task.policy,
                config.rollout.temperature,
                with_reference=self.algorithm.needs_reference,
                with_value_head=has_critic and self.setup.critic is None,
            )
            self.checkpoints.expect({"model.name": self.policy.fingerprint})
            if self.setup.critic is not None:
                self.critic = loader.load_critic(self.setup.critic)
                self.checkpoints.expect({"critic.name": self.critic.fingerprint})
            if self.setup.teacher is not None:
                stop_ids = self.setup.rollout.stop.eos_ids
                self.teacher = load_teacher(
                    self.setup.teacher, self.setup.task, stop_ids, config, loader
                )
        self.checkpoints.expect({"teacher.name": self.teacher.fingerprint if self.teacher else ""})

    def build(self) -> TrainingLoop:
        """Make the sampler and the three parts of an `RLStep`, and return the loop around it."""
        config = self.config
        task = self.setup.task
        stop_ids = self.setup.rollout.stop.eos_ids
        exporter = Exporter(
            self.policy.weights, self.policy.lora, task.policy, task.tokenizer, self.world, stop_ids
        )
        with self.progress.phase("load"), memory_advice(LOADING_ADVICE):
            collector = self._collector(exporter)
        uses_reward = config.algorithm.uses_reward
        has_factory = config.env.factory is not None
        shaper = RewardShaper(
            config.reward, config.rollout.max_new_tokens, uses_reward, has_factory
        )
        source, publisher = self._source_and_publisher(collector, shaper)

        runner = build_episode_runner(
            config, self._capabilities(), self.precision, self.world, self.progress
        )
        if config.agent.function and not runner.collator.token_budget:
            raise UserError(
                "An agent's episode may have several sequences, and this model is exact only on "
                "one at a time. Choose another model, or write the agent as an env.name."
            )
        size_to_memory(
            config,
            networks=[self.policy, self.critic] if self.critic else [self.policy],
            runner=runner,
            longest=self._longest_prompt() + config.rollout.max_new_tokens,
            entropy=self.algorithm.objective.entropy,
            sampler=collector.sampler,
            teacher=self._teacher_in_loss(),
        )
        scorer = self._teacher_scorer(runner)
        experience_builder = EpisodeExperienceBuilder(
            policy=self.policy.network,
            critic=self.critic.network if self.critic else None,
            reference=self.policy.reference,
            teacher=scorer if config.teacher.form == "sampled" else None,
            runner=runner,
            shaper=shaper,
            advantage=self.algorithm.advantage,
            kl=config.kl,
            recompute_old_logprobs=self._must_recompute_old_logprobs(),
            world=self.world,
            progress=self.progress,
        )
        policy_parameters = trained_parameters(self.policy.network.model)
        optimizer = build_optimizer(config, policy_parameters, self._critic_parameters())
        updater = build_updater(
            config,
            self.algorithm,
            self.policy.trainable,
            self.critic.trainable if self.critic else None,
            optimizer,
            runner,
            self.world,
            self.progress,
            self._teacher_in_loss(),
        )
        has_reference = self.policy.reference is not None
        decode = partial(decode_with_images, task.tokenizer)
        trace = partial(trace_rows, decode=decode, has_reference=has_reference)
        step = RLStep(
            source,
            publisher,
            experience_builder,
            updater,
            config.kl,
            self.world,
            trace,
            uses_reward,
        )
        return self.context.build_loop(
            training_step=step,
            optimizer=optimizer,
            evaluator=self.setup.rollout.build_evaluator(collector, self.progress, scorer),
            export=partial(exporter.export, self.checkpoints.path / "final"),
            model=self.policy.network.model,
            tokenizer=task.tokenizer,
            expects_an_end=self._expects_an_end(),
        )

    def _collector(self, exporter: Exporter) -> RolloutCollector:
        config = self.config
        stop = self.setup.rollout.stop
        if config.vllm.colocate:
            sampler, weight_sync = self._vllm_builder().colocated()
        elif config.vllm.urls:
            sampler, weight_sync = self._vllm_builder().on_servers(
                exporter, self.checkpoints.path, self.checkpoints.run_id
            )
        else:
            policy = SamplingPolicy(
                self.policy.weights, self.policy.network.capabilities, self.precision
            )
            runs_ahead = config.rollout.max_staleness > 0
            sampler, weight_sync = build_local_sampler(config, policy, stop, runs_ahead)
        self.setup.rollout.serve_agent(self.resources)
        return self.setup.rollout.build_collector(sampler, weight_sync, self.progress)

    def _vllm_builder(self) -> VllmBuilder:
        return VllmBuilder(
            config=self.config.vllm,
            task=self.setup.task,
            policy=self.policy,
            precision=self.precision,
            probe_prompts=_probe_prompts(self.setup.prompts),
            stop=self.setup.rollout.stop,
            max_rows=self.config.rollout.max_rows,
            world=self.world,
            resources=self.resources,
        )

    def _source_and_publisher(
        self, collector: RolloutCollector, shaper: RewardShaper
    ) -> tuple[RolloutSource[Episode], Publisher]:
        config = self.config
        source = SourceBuilder(
            config=config,
            collector=collector,
            prompts=self.setup.prompts,
            shaper=shaper,
            model_fingerprint=self.policy.fingerprint,
            start=self.checkpoints.start,
            precision=self.precision,
            world=self.world,
            progress=self.progress,
        ).build(self.algorithm.advantage)
        max_staleness = config.rollout.max_staleness
        if not max_staleness:
            return source, collector
        prefetcher = Prefetcher(
            source, collector, max_staleness, config.run.steps, self.world, self.progress
        )
        self.resources.enter_context(closing(prefetcher))
        return prefetcher, prefetcher

    def _longest_prompt(self) -> int:
        """An agent writes its own prompts, of which only their limit tells anything."""
        limit = self.config.data.max_prompt_tokens
        if self.config.agent.function and limit:
            return limit
        return longest_row(self.setup.prompts)

    def _capabilities(self) -> list[Capabilities]:
        capabilities = [self.policy.network.capabilities]
        if self.critic is not None:
            capabilities.append(self.critic.network.capabilities)
        if isinstance(self.teacher, LocalTeacher):
            capabilities.append(self.teacher.capabilities)
        return capabilities

    def _teacher_scorer(self, runner: MicrobatchRunner[Episode]) -> TeacherScorer | None:
        if self.teacher is None:
            return None
        coef = self.config.teacher.coef
        return TeacherScorer(self.teacher, self.policy.network, coef, runner, self.progress)

    def _teacher_in_loss(self) -> LocalTeacher | None:
        """Return the teacher if the update compares with it over the whole vocabulary."""
        if isinstance(self.teacher, LocalTeacher) and self.config.teacher.form == "full":
            return self.teacher
        return None

    def _critic_parameters(self) -> dict[str, nn.Parameter] | None:
        if self.critic is not None:
            return trained_parameters(self.critic.network)
        value_head = self.policy.network.value_head
        return None if value_head is None else trained_parameters(value_head)

    def _must_recompute_old_logprobs(self) -> bool:
        """Whether the old log-probabilities need a forward pass before the update."""
        config = self.config
        sampler_is_exact = not (self.precision.is_bf16 or self.algorithm.is_off_policy)
        if sampler_is_exact:
            return False
        # The first optimiser step gets them from its own forward pass. A separate pass is needed
        # only for later steps, or for what reads them before that: the KL to the reference, a
        # teacher of sampled tokens, or `Loss.prepare`.
        has_later_updates = config.update.epochs * config.update.minibatches > 1
        has_reference = self.policy.reference is not None
        asks_teacher = self.teacher is not None and config.teacher.form == "sampled"
        return has_later_updates or has_reference or asks_teacher or self.algorithm.loss.prepares

    def _expects_an_end(self) -> bool:
        """Whether a response that is cut off is a fault, unlike in continuing a text."""
        reward = self.config.reward
        prompts = self.setup.prompts
        is_penalised = (
            reward.unfinished_score is not None
            or reward.unfinished_penalty > 0
            or reward.mask_unfinished
        )
        return is_penalised or bool(prompts[0].messages) or "answer" in prompts.columns


def _probe_prompts(prompts: PromptSet) -> list[list[int]]:
    return [prompts[index].tokens for index in prompts.first(_PROBE_PROMPTS)]


def _separate_critic(config: Config, algorithm: Algorithm) -> Pretrained | None:
    if not (algorithm.advantage.needs_critic and config.critic.kind == "separate"):
        return None
    if not config.critic.name:
        return open_policy(config.model, None)
    options = replace(LoadOptions.of_policy(config.model), revision=None, tokenizer=None)
    return open_model(config.critic.name, "critic.name", config.model.trust_remote_code, options)


def build_rl_evaluator(
    config: Config, world: World, progress: Progress, resources: ExitStack
) -> Evaluator:
    """Return the evaluator of a model alone. Every rank must call this, and holds all of it."""
    with world.propagate_errors():
        check_colocation(config.vllm)
        task = TaskData(config, for_training=False)
        teacher = open_teacher(config, task, world)
        rollout = RolloutSetup(config, task, world, for_training=False, teacher=teacher)
    with memory_advice(LOADING_ADVICE):
        model, fingerprint = task.policy.load(task.policy.policy_class, "causal language model")
        loader = ModelLoader(config, world, task.images)
        capabilities = loader.probe(model, "policy")
        precision = Precision.resolve(config.model.precision, world.device)
        weights = ModelWeights(model.to(world.device))
        scorer = None
        if teacher is not None:
            stop_ids = rollout.stop.eos_ids
            scorer = build_teacher_scorer(
                teacher, task, stop_ids, model, capabilities, config, loader, world, progress
            )
        if config.vllm.is_used:
            # At temperature 1 it does not matter whether vLLM reports tempered log-probabilities.
            network = Policy(model, capabilities, temperature=1.0, head_chunk_size=1)
            vllm = VllmBuilder(
                config=config.vllm,
                task=task,
                policy=LoadedNetwork(network, network, weights, None, fingerprint),
                precision=precision,
                probe_prompts=_probe_prompts(rollout.prompts.all()[0]),
                stop=rollout.stop,
                max_rows=config.rollout.max_rows,
                world=world,
                resources=resources,
            )
            build = vllm.colocated if config.vllm.colocate else vllm.already_served
            sampler, weight_sync = build()
        else:
            policy = SamplingPolicy(weights, capabilities, precision)
            sampler, weight_sync = build_local_sampler(config, policy, rollout.stop)
        rollout.serve_agent(resources)
        collector = rollout.build_collector(sampler, weight_sync, progress)
        if config.vllm.colocate:
            collector.publish(0)
    evaluator = rollout.build_evaluator(collector, progress, scorer)
    assert evaluator is not None
    return evaluator
