"""SFT, reward-model training and DPO, from a config to a trainer."""

import logging
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from rlhf.config.schema import Config
from rlhf.core.loop import RunContext
from rlhf.core.optimizer import Optimizer, ParameterGroup
from rlhf.core.policy import Policy
from rlhf.core.rate import supervised_rate
from rlhf.core.sizing import MEASURED_ROWS, fit_to_memory, longest_row
from rlhf.data.episode import Episode
from rlhf.data.examples import ExampleEncoder
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.actor_critic import trained_parameters
from rlhf.models.export.exporter import Exporter
from rlhf.models.export.usage import Usage
from rlhf.models.loading.loader import LOADING_ADVICE, LoadedNetwork, ModelLoader
from rlhf.models.loading.pretrained import Pretrained
from rlhf.models.reward_model import scored_context
from rlhf.models.score_models import is_encoder
from rlhf.run.sampling import SamplingPlan
from rlhf.run.settle import settle_steps
from rlhf.run.task import Task, check_context
from rlhf.supervised import losses
from rlhf.supervised.learner import Learner
from rlhf.supervised.reward_model import (
    choose_pad_token,
    load_reward_model_to_train,
    training_reading,
)
from rlhf.supervised.trainer import SupervisedEvaluator, SupervisedTrainer
from rlhf.utils.devices import memory_advice
from rlhf.utils.plugins import Objects

logger = logging.getLogger(__name__)

_LOSSES = {"sft": losses.sft, "reward_model": losses.reward_model, "dpo": losses.dpo}


class SupervisedPlan:
    """A stage's data, checked without loading weights. Every rank must make one.

    Attributes:
        config: The config, in which a number of epochs has become `run.steps`.
        examples: The encoded examples.
        reading: A reward model's format.
    """

    has_critic = False

    def __init__(
        self, config: Config, world: World, objects: Objects, for_training: bool = True
    ) -> None:
        self._for_training = for_training
        with world.propagate_errors():
            self.task = Task(config, objects, for_training)
            files = self.task.files
            encoder = ExampleEncoder(files.tokenizer, files.eos_ids, files.image_store)
            context = files.source.context
            if config.stage == "reward_model":
                _check_one_score(files.source)
                rows = self.task.first_rows(MEASURED_ROWS)
                encoder.reading = training_reading(config, files, rows, for_training)
                logger.info("The reward model reads %s.", encoder.reading)
                if is_encoder(files.source.config):
                    context = scored_context(files.source, files.tokenizer)
            self.reading = encoder.reading
            encoders = {
                "sft": encoder.demonstrations,
                "dpo": encoder.pairs,
                "reward_model": encoder.scored_pairs,
            }
            limit = _max_tokens(config.supervised.max_tokens, context)
            advice = "Raise supervised.max_tokens, or shorten them."
            kind = f"{config.stage} {self.reading!r}"  # Cached tokens are kept apart by this.
            encode = files.encoder(encoders[config.stage], kind, limit, advice)
            self.examples = self.task.encode(encode, "examples", for_training)
        self._sampling = None
        self.reward_code = list(self.task.code.scoring)
        if config.scores_responses and self.examples.eval:
            self._sampling = SamplingPlan(config, self.task, world, objects, for_training=False)
            self.reward_code = self._sampling.reward_code
        if not config.run.dry:
            check_context(config.parallel.context, world.size, files)
        self.images = files.images
        self.data_fingerprint = ""
        if self.examples.train is not None:
            config = settle_steps(config, len(self.examples.train))
            self.data_fingerprint = self.examples.train.fingerprint
        self.config = config

    def build(self, context: RunContext, loader: ModelLoader) -> SupervisedTrainer:
        """Load the model, and return its trainer. Every rank must call this."""
        config, files, examples = self.config, self.task.files, self.examples.train
        assert examples is not None
        model, learner, policy = self._load(loader)
        context.checkpoints.expect({"model.name": model.fingerprint})
        lr = config.optim.lr
        if isinstance(lr, str):
            width = model.module.model.config.get_text_config().hidden_size
            lr = supervised_rate(config.stage, width, has_adapter=model.lora is not None)
        weights = ParameterGroup(trained_parameters(model.module), lr)
        scale = learner.runner.loss_scale
        optimizer = Optimizer({"policy": weights}, config.optim, config.run.steps, scale)
        evaluator = (
            self._evaluator(learner, policy, context.resources) if config.eval.every else None
        )
        fit_to_memory([model], learner.runner, longest_row(examples), optimizer)

        # A reward model is always exported whole, since its head is no part of an adapter.
        lora, stop_ids = (
            (None, frozenset[int]()) if policy is None else (model.lora, files.stop_ids)
        )
        usage = Usage.of_run(config, stop_ids)
        exporter = Exporter(model.weights, lora, files.source, files.tokenizer, loader.world, usage)
        context.show(model.module.model, files.tokenizer)
        trainer = SupervisedTrainer(
            context, examples, learner, optimizer, evaluator, exporter.export
        )
        if policy is None:
            trainer.state.reward_format = asdict(self.reading)
        return trainer

    def evaluator(self, loader: ModelLoader, resources: ExitStack) -> SupervisedEvaluator:
        """Return the evaluator of the model alone. Every rank must call this."""
        if self.config.stage == "reward_model" and not self.task.files.source.is_classifier:
            raise UserError(
                f"model.name={self.config.model.name} is not a trained reward model. "
                "Name the final/ of such a run."
            )
        _, learner, policy = self._load(loader)
        return self._evaluator(learner, policy, resources)

    def _load(
        self, loader: ModelLoader
    ) -> tuple[LoadedNetwork[Any], Learner[Episode], Policy | None]:
        """Return the network, what applies the stage's loss to it, and any policy that it is."""
        config, files = self.config, self.task.files
        loss = _LOSSES[config.stage]
        if config.stage == "reward_model":
            pad_id = files.tokenizer.pad_token_id = choose_pad_token(files.tokenizer, self.reading)
            with loader.world.phase("load"), memory_advice(LOADING_ADVICE):
                model, runner = load_reward_model_to_train(
                    loader, files.source, self.reading, pad_id
                )
            return model, Learner(model, "values", None, loss, config.supervised, runner), None

        has_reference = config.stage == "dpo" and self._for_training
        if config.stage == "dpo" and not has_reference:
            # The reference is the model that training starts from, so a model alone has none.
            loss = losses.likelihood_accuracy
        policy = Policy(files, loader, reference=has_reference, use="supervised")
        learner = Learner(
            policy.actor, "logprobs", policy.reference, loss, config.supervised, policy.runner
        )
        return policy.actor, learner, policy

    def _evaluator(
        self, learner: Learner[Episode], policy: Policy | None, resources: ExitStack
    ) -> SupervisedEvaluator:
        """Return the evaluator, which also samples if the recipe has a reward."""
        sampling = None
        if self._sampling is not None and policy is not None:
            with policy.world.phase("load"), memory_advice(LOADING_ADVICE):
                sampling = self._sampling.evaluator(
                    self._sampling.generator(policy, resources), self._for_training
                )
        return SupervisedEvaluator(self.examples.eval, learner, self.config.eval.limit, sampling)


def _check_one_score(source: Pretrained) -> None:
    if source.is_classifier and source.config.num_labels != 1:
        raise UserError(
            f"model.name={source.name} is a classifier with {source.config.num_labels} labels, and "
            "a reward model gives one score. Name the model that it was trained from."
        )


def _max_tokens(limit: int | None, context: int | None) -> int | None:
    if limit and context and limit > context:
        raise UserError(
            f"supervised.max_tokens={limit} is beyond the model's context of {context}. Lower it."
        )
    return limit or context
