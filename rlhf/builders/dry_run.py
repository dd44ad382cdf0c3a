"""Check a run and describe it, without the policy's weights and without writing anything."""

import logging
import math
from functools import partial
from statistics import fmean

from transformers import PreTrainedTokenizerBase

from rlhf.builders.algorithm import build_algorithm
from rlhf.builders.footprint import MemoryEstimate, ModelShape
from rlhf.builders.reinforcement import RLSetup
from rlhf.builders.rollout import RolloutSetup
from rlhf.builders.runs import choice_builders
from rlhf.builders.supervised import SupervisedSetup
from rlhf.builders.task import TaskData
from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config, UpdateConfig
from rlhf.data.episode import Episode
from rlhf.data.examples import mark_trained
from rlhf.data.image_tokens import decode_with_images
from rlhf.data.prompts import Prompt
from rlhf.data.template import dropped_parts, uses_template
from rlhf.distributed.world import World
from rlhf.models.loading import Pretrained
from rlhf.models.precision import Precision

logger = logging.getLogger(__name__)

_MEASURED_ROWS = 256
_TRIAL_RESPONSE = "The answer is 4."


def describe_run(config: Config, world: World) -> float | None:
    """Describe the run, and return a rank's estimated peak memory in bytes, where there is one.

    Every rank must call this.
    """
    precision = Precision.resolve(config.model.precision, world.device)
    estimate_of = partial(MemoryEstimate, config, precision, world.size)
    if config.model.kind == "choice":
        estimate = _describe_choices(config, world, estimate_of)
    elif config.stage == "rl":
        estimate = _describe_rl(config, world, estimate_of)
    else:
        estimate = _describe_supervised(config, world, estimate_of)

    total = None
    if estimate is not None:
        parts = estimate.bytes_by_purpose()
        total = sum(parts.values())
        listing = ", ".join(f"{size / 1e9:.1f} for {name}" for name, size in parts.items() if size)
        logger.info("Memory: about %.1f GB a rank (%s).", total / 1e9, listing)
    logger.info("This was a dry run: nothing was trained or written.")
    return total


def _describe_rl(
    config: Config, world: World, estimate_of: partial[MemoryEstimate]
) -> MemoryEstimate:
    setup = RLSetup(config, world)
    rollout = config.rollout
    tokenizer = setup.task.tokenizer
    prompts = [setup.prompts[index] for index in setup.prompts.first(_MEASURED_ROWS)]
    first_prompt = decode_with_images(tokenizer, prompts[0].tokens)
    logger.info("The first prompt, as the model sees it:\n\n%s\n", first_prompt)
    _describe_template(setup.task)
    if setup.rollout.multi_turn is not None:
        with world.propagate_errors():
            env_runner = setup.rollout.multi_turn.env_runner
            environment, _ = env_runner.reset(prompts[0].columns, config.run.seed)
            env_runner.close(environment)
    if config.reward.is_set:
        _try_reward(setup.rollout, prompts[0], tokenizer)

    num_responses = rollout.prompts * rollout.samples
    mean_prompt = fmean(prompt.size for prompt in prompts)
    step_tokens = rollout.prompts * mean_prompt + num_responses * rollout.max_new_tokens
    rank_tokens = step_tokens / world.size
    epochs = config.run.steps * rollout.prompts / len(setup.prompts)
    logger.info(
        f"A step samples {rollout.prompts} prompts x {rollout.samples} = {num_responses} responses "
        f"of at most {rollout.max_new_tokens} tokens, after prompts of about {mean_prompt:.0f}.\n"
        f"{_describe_updates(config.update, num_responses, 'responses')}\n"
        f"That is up to {rank_tokens:,.0f} tokens on each of {world.size} rank(s), "
        f"{config.update.microbatch_tokens:,} at a time. {config.run.steps} steps use the "
        f"{len(setup.prompts):,} prompts {epochs:.2g} times."
    )

    policy = ModelShape.of(setup.task.policy)
    trained = [policy]
    if setup.critic is not None:
        trained.append(ModelShape.of(setup.critic))
    frozen = _reward_model_shapes(config)
    if setup.algorithm.needs_reference and not config.model.lora.rank:
        frozen.append(policy)
    rank_responses = math.ceil(rollout.prompts / world.size) * rollout.samples
    return estimate_of(
        trained,
        frozen,
        longest_sequence=max(prompt.size for prompt in prompts) + rollout.max_new_tokens,
        minibatch_tokens=rank_tokens / config.update.minibatches,
        sampling_rows=0 if config.vllm.urls else min(rollout.max_rows, rank_responses),
    )


def _describe_template(task: TaskData) -> None:
    if not uses_template(task.tokenizer, task.data):
        return
    if dropped := dropped_parts(task.tokenizer, task.data.chat_template_kwargs):
        logger.info("The chat template leaves out or refuses: %s.", ", ".join(dropped))


def _try_reward(rollout: RolloutSetup, prompt: Prompt, tokenizer: PreTrainedTokenizerBase) -> None:
    tokens = tokenizer.encode(_TRIAL_RESPONSE, add_special_tokens=False)
    episode = Episode(
        tokens=prompt.tokens + tokens,
        actions=[False] * prompt.size + [True] * len(tokens),
        logprobs=[0.0] * len(tokens),
        response=_TRIAL_RESPONSE,
    )
    rollout.load_reward().score([prompt], [episode], 0)
    logger.info("The reward of the response %r to it is %s.", _TRIAL_RESPONSE, episode.reward)


def _reward_model_shapes(config: Config) -> list[ModelShape]:
    names = [term.model for term, _ in reward_entries(config.reward).values() if term.model]
    trust_remote_code = config.model.trust_remote_code
    return [ModelShape.of(Pretrained(name, "reward.model", trust_remote_code)) for name in names]


def _describe_supervised(
    config: Config, world: World, estimate_of: partial[MemoryEstimate]
) -> MemoryEstimate:
    setup = SupervisedSetup(config, world, for_training=True)
    train = setup.examples.train
    assert train is not None
    examples = [train[index] for index in train.first(_MEASURED_ROWS)]
    tokenizer = setup.task.tokenizer
    first = examples[0].responses[0]
    if config.stage == "reward_model":
        text = tokenizer.decode(first.tokens[:-1])  # the last one only stands in for an action
        logger.info("The first example, as the model sees it:\n\n%s\n", text)
    else:
        logger.info(
            "The first example, as the model sees it. It is trained on what is in [[ ]]:\n\n%s\n",
            mark_trained(tokenizer, first),
        )
    _describe_template(setup.task)

    batch_size = config.supervised.batch_size
    steps = setup.config.run.steps
    mean_tokens = fmean(sum(len(r.tokens) for r in example.responses) for example in examples)
    rank_tokens = batch_size * mean_tokens / world.size
    logger.info(
        f"A step is one update on {batch_size} examples: about {rank_tokens:,.0f} tokens on each "
        f"of {world.size} rank(s). {steps} steps use the {len(train):,} examples "
        f"{steps * batch_size / len(train):.2g} times."
    )
    policy = ModelShape.of(setup.task.policy)
    has_frozen_reference = config.stage == "dpo" and not config.model.lora.rank
    return estimate_of(
        [policy],
        [policy] if has_frozen_reference else [],
        longest_sequence=max(example.size for example in examples),
        minibatch_tokens=rank_tokens,
    )


def _describe_choices(
    config: Config, world: World, estimate_of: partial[MemoryEstimate]
) -> MemoryEstimate | None:
    example = choice_builders().ChoiceSetup(config, world).example
    choices = "; ".join(example.choices) or len(example.valid)
    logger.info("The first state: %s\nIts choices: %s", example.text, choices)
    if config.stage == "rl":
        build_algorithm(config)  # it checks the options
        decisions = config.env.count * config.env.steps
        logger.info(
            f"A step takes {config.env.count} environments x {config.env.steps} steps = "
            f"{decisions} decisions. {_describe_updates(config.update, decisions, 'decisions')}"
        )
    if not example.choices:
        return None
    source = Pretrained(config.model.name, "model.name", config.model.trust_remote_code)
    encoder = ModelShape.of(source)
    has_reference = config.kl.coef > 0 or config.kl.measure
    return estimate_of(
        [encoder],
        [encoder] if has_reference else [],
        longest_sequence=1,
        minibatch_tokens=config.update.microbatch_tokens,
    )


def _describe_updates(update: UpdateConfig, num_samples: int, noun: str) -> str:
    return (
        f"It makes {update.epochs} x {update.minibatches} = {update.epochs * update.minibatches} "
        f"updates (epochs x minibatches) of {math.ceil(num_samples / update.minibatches)} {noun} "
        "each."
    )
