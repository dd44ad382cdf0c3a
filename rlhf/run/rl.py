"""Reinforcement learning of a language model, from a config to the parts."""

from contextlib import ExitStack
from functools import partial

from rlhf.algorithms import OptimalAdvantage
from rlhf.config.keys import with_changes
from rlhf.config.schema import Config, TeacherConfig
from rlhf.core.evaluator import Evaluator
from rlhf.core.generator import OpenSampler
from rlhf.core.loop import RunContext
from rlhf.core.optimal_values import check_column
from rlhf.core.policy import Policy
from rlhf.core.teacher import Teacher
from rlhf.core.trainer import Trainer
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.actor_critic import PolicyNetwork
from rlhf.models.export.usage import Usage
from rlhf.models.loading.loader import LOADING_ADVICE, ModelLoader
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.loading.trained import open_policy
from rlhf.run.algorithm import build_algorithm
from rlhf.run.sampling import SamplingPlan
from rlhf.run.settle import settle_steps
from rlhf.run.task import Task, check_context
from rlhf.run.teacher import TeacherSource, check_has_teacher, load_teacher, open_teacher
from rlhf.run.vllm import VllmBuilder, check_colocation
from rlhf.utils.devices import memory_advice
from rlhf.utils.plugins import Objects


class RLPlan:
    """All of a run that can be checked without loading weights. Every rank must make one.

    Attributes:
        config: The config, in which `run.epochs` has become `run.steps`.
        critic: The checkpoint that a separate critic starts from, if the run has one.
        teacher: The teacher's checkpoint or server, if the run has one.
    """

    def __init__(self, config: Config, world: World, objects: Objects) -> None:
        with world.propagate_errors():
            if not config.run.dry:
                check_colocation(config.vllm)
            self.algorithm = build_algorithm(config)
            check_has_teacher(config)
            self.task = Task(config, objects, for_training=True)
            files = self.task.files
            self.critic = None
            if self.algorithm.head is not None and config.critic.name:
                name = config.critic.name
                self.critic = objects.get("critic.name") or files.open_critic(name, config.model)
            elif self.algorithm.head is not None and config.critic.kind == "separate":
                self.critic = open_policy(config.model, None)
            self.teacher = objects.get("teacher.name") or open_teacher(config, files, world)
        self.sampling = SamplingPlan(
            config, self.task, world, objects, True, self.critic, self.teacher
        )
        assert self.sampling.train is not None
        self.prompts = self.sampling.train
        if isinstance(self.algorithm.advantage, OptimalAdvantage):
            check_column(self.prompts.rows, self.algorithm.advantage)
        if not config.run.dry:
            local_teacher = self.teacher if isinstance(self.teacher, Pretrained) else None
            check_context(config.parallel.context, world.size, files, self.critic, local_teacher)
        self.config = settle_steps(config, len(self.prompts))
        files.usage = Usage.of_run(self.config, files.stop_ids)

        self.images = files.images
        self.has_critic = self.algorithm.advantage.needs_critic
        self.data_fingerprint = self.prompts.rows.fingerprint
        self.reward_code = self.sampling.reward_code

    def build(
        self, context: RunContext, loader: ModelLoader, open_sampler: OpenSampler | None = None
    ) -> Trainer:
        """Load the models and connect the parts. Every rank must call this."""
        config, algorithm, files = self.config, self.algorithm, self.task.files
        policy = Policy(
            files,
            loader,
            temperature=config.rollout.temperature,
            reference=algorithm.needs_reference,
            ridge=self.has_critic and algorithm.head is None,
            head=algorithm.head,
            critic=self.critic,
            critic_trains_trunk=config.critic.train_trunk,
            teacher=_loaded(self.teacher, files, config, loader),
        )
        policy.exporter  # noqa: B018 (it reads the base's files, which may be gone by the end)
        if config.agent.function and not policy.runner.collator.token_budget:
            raise UserError(
                "An agent's episode may have several sequences, and this model is exact only on "
                "one at a time. Choose another model, or write the agent as an env.name."
            )
        if open_sampler is None and config.vllm.is_used:
            network, rows = policy.actor.module, config.rollout.full_rows
            vllm = VllmBuilder(config.vllm, policy, network, self.prompts, rows, context.resources)
            on_servers = partial(
                vllm.on_servers, context.checkpoints.path, context.checkpoints.run_id
            )
            open_sampler = vllm.colocated if config.vllm.colocate else on_servers
        with context.world.phase("load"), memory_advice(LOADING_ADVICE):
            generator = self.sampling.generator(policy, context.resources, open_sampler)
        updater = algorithm.updater(policy, config)
        reward = self.sampling.reward
        parts = (self.prompts, generator, reward, algorithm.advantage, updater)
        return Trainer(*parts, context, judges=self.sampling.judges)


def _loaded(
    source: TeacherSource | None, files: PolicyFiles, config: Config, loader: ModelLoader
) -> tuple[Teacher, TeacherConfig] | None:
    if source is None:
        return None
    return load_teacher(source, files, config, loader), config.teacher


def rl_evaluator(config: Config, world: World, objects: Objects, resources: ExitStack) -> Evaluator:
    """Return the evaluator of a model alone. Every rank must call this, and holds all of it."""
    # Evaluation may have other ranks and devices than training had.
    changes = {"parallel.context": 1, "teacher.form": "sampled"}
    config = with_changes(config, changes | {"rollout.max_staleness": 0})
    with world.propagate_errors():
        check_colocation(config.vllm)
        task = Task(config, objects, for_training=False)
        files = task.files
        teacher = open_teacher(config, files, world)
    sampling = SamplingPlan(config, task, world, objects, False, teacher=teacher)
    loader = ModelLoader.of(config, world, files.images)
    with memory_advice(LOADING_ADVICE):
        policy = Policy(
            files,
            loader,
            temperature=config.rollout.temperature,
            teacher=_loaded(teacher, files, config, loader),
            use="evaluation",
        )
        open_sampler = None
        if config.vllm.is_used:
            # At temperature 1 it does not matter whether vLLM reports tempered log-probabilities.
            network = PolicyNetwork(policy.model, policy.actor.module.capabilities, 1.0, 1)
            rows = config.rollout.full_rows
            vllm = VllmBuilder(config.vllm, policy, network, sampling.sets[0], rows, resources)
            open_sampler = vllm.colocated if config.vllm.colocate else vllm.already_served
        return sampling.evaluator(sampling.generator(policy, resources, open_sampler))
