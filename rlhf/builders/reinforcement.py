"""Assemble reinforcement learning."""

from contextlib import ExitStack, closing
from functools import partial

from rlhf.algorithms.regression import OptimalAdvantage
from rlhf.builders.algorithm import build_objective
from rlhf.builders.run_context import RunContext
from rlhf.builders.task import LOADING_ADVICE, RolloutSetup, TaskData, make_passes
from rlhf.checkpoint.manager import CheckpointManager, RunState
from rlhf.config.entries import read_key
from rlhf.config.schema import Config
from rlhf.data.prompts import PromptSet
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.inference.vllm.client import Server
from rlhf.inference.vllm.probe import Probe
from rlhf.inference.vllm.weight_sync import ServedWeights
from rlhf.builders.models import load_models, load_policy
from rlhf.models.export import Exporter
from rlhf.inference.sampler_model import InferenceCopy
from rlhf.models.loading import Pretrained
from rlhf.rollout.collector import RolloutCollector
from rlhf.rollout.optimal_values import OptimalValues, check_column
from rlhf.rollout.prefetch import Prefetcher
from rlhf.rollout.sources import (
    DynamicSampling,
    GreedyBaselines,
    PromptSource,
    Publisher,
    RolloutSource,
)
from rlhf.tracking.progress import Progress
from rlhf.tracking.rows import trace_rows
from rlhf.training.evaluator import Evaluator
from rlhf.training.experience import ExperienceBuilder
from rlhf.training.loop import TrainingLoop
from rlhf.training.objective import Objective
from rlhf.training.optimizer import Optimizer
from rlhf.training.rl_step import RLStep
from rlhf.training.updater import Updater
from rlhf.utils.memory import memory_advice


def reinforcement_evaluator(config: Config, world: World, progress: Progress) -> Evaluator:
    """Collective. Each rank holds the whole policy."""
    if config.vllm.urls:
        raise UserError("rlhf.evaluate samples with the built-in sampler only. Set 'vllm.urls=[]'.")
    with world.propagate_errors():
        task = TaskData(config, world, trains=False)
        sampling = RolloutSetup(task, trains=False)
    with memory_advice(LOADING_ADVICE):
        weights = InferenceCopy(
            load_policy(task.policy).to(world.device), world, static=config.rollout.compile
        )
        return Evaluator(
            sampling.generator(weights, progress), sampling.eval, config.eval, config.run.seed
        )


class RLSetup:
    """All of a run that can be checked without weights. Making one is collective."""

    def __init__(self, config: Config, world: World) -> None:
        with world.propagate_errors():
            self.objective, self.critic = build_objective(config), None
            if self.objective.advantage.needs_critic and config.critic.kind == "separate":
                key = "critic.name" if config.critic.name else "model.name"
                self.critic = Pretrained(
                    config.critic.name or config.model.name, key, config.model.trust_remote_code
                )
            self.task = TaskData(config, world, trains=True)
            self.sampling = RolloutSetup(self.task, trains=True, critic=self.critic)
            assert self.sampling.train is not None
            self.prompts = self.sampling.train
            if isinstance(self.objective.advantage, OptimalAdvantage):
                check_column(self.prompts, self.objective.advantage)
        reward = config.reward
        penalizes = (
            reward.unfinished_score is not None
            or reward.unfinished_penalty
            or reward.mask_unfinished
        )
        self.expects_an_end = bool(
            penalizes or self.prompts[0].messages or "answer" in self.prompts.columns
        )


def reinforcement_trainer(config: Config, world: World, resources: ExitStack) -> TrainingLoop:
    """Collective."""
    plan = RLSetup(config, world)
    objective, task, sampling, critic = plan.objective, plan.task, plan.sampling, plan.critic
    has_critic = objective.advantage.needs_critic
    context = RunContext(config, world, resources, has_critic)
    store, progress = context.checkpoints, context.progress
    store.expect({"data.path": plan.prompts.fingerprint})
    with progress.phase("load"), memory_advice(LOADING_ADVICE):
        shared = has_critic and critic is None
        models = load_models(config, task.policy, world, objective.needs_reference, critic, shared)
        store.expect(models.fingerprints)
        exporter = Exporter(models.inference, models.lora, task.policy, task.tokenizer, world)
        served = (
            _served_weights(config, world, resources, store, exporter, plan.prompts)
            if config.vllm.urls
            else None
        )
        generator = sampling.generator(served or models.inference, progress)
    passes = make_passes(config, world, progress, models.all_fast)
    if isinstance(objective.advantage, OptimalAdvantage):
        generator.publish(0)
    source = _rollout_source(
        config, objective, generator, plan.prompts, task.policy.fingerprint, store.start
    )
    publisher: Publisher = generator
    if config.rollout.max_staleness:
        prefetcher = Prefetcher(source, generator, config.rollout.max_staleness, config.run.steps)
        source = publisher = resources.enter_context(closing(prefetcher))

    write = partial(exporter.export, store.path / "final")
    optimizer = Optimizer(models.trained(), config)
    annotator, updater = (
        ExperienceBuilder(models, passes, objective),
        Updater(models, optimizer, passes, objective),
    )
    trace = partial(trace_rows, decode=task.tokenizer.decode, has_reference=models.has_reference)
    step = RLStep(config.kl, source, publisher, annotator, updater, trace)
    return context.build_loop(
        step, optimizer, sampling.evaluator(generator), write, plan.expects_an_end
    )


def _served_weights(
    config: Config,
    world: World,
    resources: ExitStack,
    store: CheckpointManager,
    exporter: Exporter,
    prompts: PromptSet,
) -> ServedWeights:
    options = config.vllm
    with world.propagate_errors():
        key = read_key(options.key_variable, "vllm.key_variable")
    servers = [Server(url, options.timeout_seconds, key) for url in dict.fromkeys(options.urls)]
    probe = Probe([prompts[index].tokens for index in prompts.first(4)], config.rollout.temperature)
    run_id = world.on_main(lambda: store.folder.id)
    return resources.enter_context(
        closing(ServedWeights(servers, options, exporter, probe, store.path, run_id))
    )


def _rollout_source(
    config: Config,
    objective: Objective,
    generator: RolloutCollector,
    prompts: PromptSet,
    model_fingerprint: str,
    start: RunState,
) -> RolloutSource:
    plain = PromptSource(generator, prompts, config.rollout, config.run.seed)
    source: RolloutSource = plain
    if isinstance(objective.advantage, OptimalAdvantage):
        source = OptimalValues(plain, objective.advantage, config, model_fingerprint, start)
    if config.algorithm.resample_rounds:
        source = DynamicSampling(source, config.rollout, config.algorithm.resample_rounds)
    if objective.advantage.needs_greedy_score:
        source = GreedyBaselines(source, generator, config)
    return source
