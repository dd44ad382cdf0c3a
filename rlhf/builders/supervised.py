"""Build SFT, reward-model training and DPO."""

from contextlib import ExitStack
from functools import partial

from rlhf.builders.context_parallel import check_context
from rlhf.builders.models import LOADING_ADVICE, LoadedNetwork, ModelLoader
from rlhf.builders.reward_training import choose_pad_token, load_reward_model_to_train
from rlhf.builders.rollout import RolloutSetup
from rlhf.builders.run_context import RunContext
from rlhf.builders.samplers import SamplingPolicy, build_local_sampler
from rlhf.builders.settle import settle_steps
from rlhf.builders.sizing import longest_row, size_to_memory
from rlhf.builders.task import TaskData
from rlhf.builders.training import build_episode_runner, build_optimizer
from rlhf.checkpoint.formats import Checkpoint
from rlhf.config.schema import Config
from rlhf.data.episode import Episode
from rlhf.data.examples import ExampleEncoder
from rlhf.data.template import stop_ids
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.actor_critic import trained_parameters
from rlhf.models.export import Exporter
from rlhf.models.usage import Usage
from rlhf.tracking.progress import Progress
from rlhf.training.loop import TrainingLoop
from rlhf.training.supervised import losses
from rlhf.training.supervised.evaluator import SupervisedEvaluator
from rlhf.training.supervised.learner import Learner
from rlhf.training.supervised.step import SupervisedStep
from rlhf.utils.memory import memory_advice

_LOSSES = {"sft": losses.sft, "reward_model": losses.reward_model, "dpo": losses.dpo}


class SupervisedSetup:
    """A stage's data, checked without loading weights. Every rank must make one.

    Attributes:
        config: The config, in which a number of epochs has become `run.steps`.
        examples: The encoded examples.
    """

    def __init__(self, config: Config, world: World, for_training: bool) -> None:
        self._world = world
        self._for_training = for_training
        self._rollout = None
        with world.propagate_errors():
            self.task = TaskData(config, for_training)
            encoder = ExampleEncoder(self.task.tokenizer, self.task.eos_ids, self.task.image_store)
            encoders = {
                "sft": encoder.demonstrations,
                "dpo": encoder.pairs,
                "reward_model": encoder.scored_pairs,
            }
            self.examples = self.task.encode(
                encoders[config.stage],
                "examples",
                _max_tokens(config.supervised.max_tokens, self.task.policy.context),
                "Raise supervised.max_tokens, or shorten them.",
                for_training,
            )
            if config.reward.is_set and self.examples.eval:
                self._rollout = RolloutSetup(config, self.task, world, for_training=False)
        self._loader = ModelLoader(config, world, self.task.images)
        if self.examples.train is not None:
            config = settle_steps(config, len(self.examples.train))
        self.config = config

    def load_model(self, progress: Progress, resumed: Checkpoint | None = None) -> LoadedNetwork:
        """Load the network that the stage trains, in the shape of a checkpoint that it resumes."""
        config = self.config
        self._loader.resume_from(resumed)
        check_context(config.parallel.context, self._world.size, self.task)
        with progress.phase("load"), memory_advice(LOADING_ADVICE):
            if config.stage != "reward_model":
                return self._loader.load_policy(
                    self.task.policy,
                    temperature=1.0,  # written text is never tempered
                    with_reference=config.stage == "dpo" and self._for_training,
                    with_value_head=False,
                )
            # An example's last token only stands in for an action, so the one before it ends it.
            first_example = self.examples.all()[0][0]
            last_token = first_example.responses[0].tokens[-2]
            tokenizer = self.task.tokenizer
            tokenizer.pad_token_id = choose_pad_token(tokenizer, last_token)
            return load_reward_model_to_train(
                self._loader, self.task.policy, tokenizer.pad_token_id, config.run.seed
            )

    def build_learner(self, model: LoadedNetwork, progress: Progress) -> Learner[Episode]:
        """Return what applies the stage's loss to the model."""
        config = self.config
        loss = _LOSSES[config.stage]
        if config.stage == "dpo" and model.reference is None:
            # The reference is the model that training starts from, so a model alone has none.
            loss = losses.likelihood_accuracy
        runner = build_episode_runner(
            config, [model.network.capabilities], self._loader.precision, self._world, progress
        )
        return Learner(
            model=model.trainable,
            output="values" if config.stage == "reward_model" else "logprobs",
            reference=model.reference,
            loss=loss,
            config=config.supervised,
            runner=runner,
            world=self._world,
            progress=progress,
        )

    def build_evaluator(
        self, model: LoadedNetwork, learner: Learner[Episode], progress: Progress
    ) -> SupervisedEvaluator:
        """Return the evaluator, which also samples if the recipe has a reward."""
        sampling = None
        if self._rollout is not None:
            policy = SamplingPolicy(
                model.weights, model.network.capabilities, self._loader.precision
            )
            with progress.phase("load"), memory_advice(LOADING_ADVICE):
                sampler, weight_sync = build_local_sampler(self.config, policy, self._rollout.stop)
                collector = self._rollout.build_collector(sampler, weight_sync, progress)
            sampling = self._rollout.build_evaluator(collector, progress)
        limit = self.config.eval.limit
        return SupervisedEvaluator(self.examples.eval, learner, limit, sampling, progress)


def _max_tokens(limit: int | None, context: int | None) -> int | None:
    if limit and context and limit > context:
        raise UserError(
            f"supervised.max_tokens={limit} is beyond the model's context of {context}. Lower it."
        )
    return limit or context


def build_supervised_loop(config: Config, world: World, resources: ExitStack) -> TrainingLoop:
    """Return the loop of a supervised stage. Every rank must call this."""
    setup = SupervisedSetup(config, world, for_training=True)
    config = setup.config
    examples = setup.examples.train
    assert examples is not None
    context = RunContext(config, world, resources)
    context.checkpoints.expect({"data.path": examples.fingerprint})
    model = setup.load_model(context.progress, context.checkpoints.resumed)
    context.checkpoints.expect({"model.name": model.fingerprint})

    learner = setup.build_learner(model, context.progress)
    optimizer = build_optimizer(config, trained_parameters(model.network))
    step = SupervisedStep(
        examples, learner, optimizer, config.supervised.batch_size, config.run.seed
    )
    evaluator = None
    if config.eval.every:
        evaluator = setup.build_evaluator(model, learner, context.progress)
    size_to_memory(config, [model], learner.runner, longest_row(examples))
    # A reward model is always exported whole, since its head is no part of an adapter.
    lora = None if config.stage == "reward_model" else model.lora
    task = setup.task
    ends = (
        () if config.stage == "reward_model" else stop_ids(task.tokenizer, task.data, task.eos_ids)
    )
    usage = Usage.of_run(config, ends)
    exporter = Exporter(model.weights, lora, task.policy, task.tokenizer, world, usage)
    export = partial(exporter.export, context.checkpoints.path / "final")
    tokenizer = setup.task.tokenizer
    return context.build_loop(step, optimizer, evaluator, export, model.network.model, tokenizer)


def build_supervised_evaluator(
    config: Config, world: World, progress: Progress
) -> SupervisedEvaluator:
    """Return the evaluator of a model alone. Every rank must call this."""
    setup = SupervisedSetup(config, world, for_training=False)
    if config.stage == "reward_model" and not setup.task.policy.is_classifier:
        raise UserError(
            f"model.name={config.model.name} is not a trained reward model. "
            "Name the final/ of such a run."
        )
    model = setup.load_model(progress)
    return setup.build_evaluator(model, setup.build_learner(model, progress), progress)
