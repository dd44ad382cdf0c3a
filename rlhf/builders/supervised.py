"""Assemble SFT, reward-model training and DPO."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from rlhf.builders.run_context import RunContext
from rlhf.builders.settle import settle_steps
from rlhf.builders.task import LOADING_ADVICE, RolloutSetup, TaskData, make_passes
from rlhf.config.schema import Config
from rlhf.data.examples import ExampleEncoder
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.builders.models import load_models
from rlhf.models.export import Exporter
from rlhf.models.capabilities import is_fast
from rlhf.builders.reward_training import load_scorer
from rlhf.tracking.progress import Progress
from rlhf.training.loop import TrainingLoop
from rlhf.training.optimizer import Optimizer
from rlhf.training.supervised.learner import Learner
from rlhf.training.supervised.losses import STAGE_LOSSES, dpo_without_reference
from rlhf.training.supervised.step import SupervisedEvaluator, SupervisedStep
from rlhf.utils.memory import memory_advice


class SupervisedSetup:
    """Making one checks the data. `load` then loads the weights. Both are collective."""

    def __init__(self, config: Config, world: World, trains: bool) -> None:
        with world.propagate_errors():
            self.task = task = TaskData(config, world, trains)
            encoder = ExampleEncoder(task.tokenizer, task.eos_ids)
            encode = {
                "sft": encoder.demonstrations,
                "dpo": encoder.pairs,
                "reward_model": encoder.scored_pairs,
            }
            limit, context = config.supervised.max_tokens, task.policy.context
            if limit and context and limit > context:
                raise UserError(
                    f"supervised.max_tokens={limit} is beyond the model's context of {context}. Lower it."
                )
            advice = "Raise supervised.max_tokens, or shorten them."
            self.train, self._sets = task.encoded(
                encode[config.stage], "examples", limit or context, advice, trains
            )
            self._sampling = (
                RolloutSetup(task, trains=False) if config.reward.is_set and self._sets else None
            )
        if self.train is not None:
            config = settle_steps(config, len(self.train))
        self.config = config

    def load(self, progress: Progress) -> SupervisedEvaluator:
        task, config, world = self.task, self.task.config, self.task.world
        loss, reference, sampled, self.adapter = STAGE_LOSSES[config.stage], None, None, None
        with progress.phase("load"), memory_advice(LOADING_ADVICE):
            if config.stage == "reward_model":
                example = (self.train or next(iter(self._sets.values())))[0]
                scorer = load_scorer(
                    task.policy, config, task.tokenizer, example.episodes[0].tokens[-2], world
                )
                network, runner, self.weights = scorer.network, scorer.runner, scorer.whole
            else:
                # The reference is the model that training starts from, so evaluating a model alone has none.
                anchored = config.stage == "dpo" and self.train is not None
                loss = dpo_without_reference if config.stage == "dpo" and not anchored else loss
                # Log-probabilities of written text are never tempered.
                untempered = replace(config, rollout=replace(config.rollout, temperature=1.0))
                models = load_models(untempered, task.policy, world, anchored, None, shared=False)
                network, runner, self.weights = (
                    models.policy,
                    models.policy_runner,
                    models.inference,
                )  # type: ignore[assignment]
                self.adapter, reference = (
                    models.lora,
                    partial(models.reference, world) if anchored else None,
                )
            if self._sampling is not None:
                sampled = self._sampling.evaluator(self._sampling.generator(self.weights, progress))
        passes = make_passes(config, world, progress, is_fast(network.model))
        learner = Learner(network, runner, reference, loss, config.supervised, passes)
        return SupervisedEvaluator(self._sets, learner, config.eval.limit, sampled)


def supervised_evaluator(config: Config, world: World, progress: Progress) -> SupervisedEvaluator:
    """Collective."""
    stage = SupervisedSetup(config, world, trains=False)
    if config.stage == "reward_model" and not stage.task.policy.is_classifier:
        raise UserError(
            f"model.name={config.model.name} is not a trained reward model. Name the final/ of such a run."
        )
    return stage.load(progress)


def supervised_trainer(config: Config, world: World, resources: ExitStack) -> TrainingLoop:
    """Collective."""
    stage = SupervisedSetup(config, world, trains=True)
    config = stage.config
    assert stage.train is not None
    context = RunContext(config, world, resources)
    store = context.checkpoints
    store.expect({"data.path": stage.train.fingerprint})
    evaluator, task = stage.load(context.progress), stage.task
    store.expect({"model.name": task.policy.fingerprint})
    trained = {
        name: weight
        for name, weight in evaluator.learner.model.named_parameters()
        if weight.requires_grad
    }
    exporter = Exporter(stage.weights, stage.adapter, task.policy, task.tokenizer, task.world)
    write = partial(exporter.export, store.path / "final")
    optimizer = Optimizer({"policy": trained}, config)
    step = SupervisedStep(optimizer, config.run.seed, stage.train, evaluator.learner)
    return context.build_loop(step, optimizer, evaluator if config.eval.every else None, write)
