"""Check a run and describe it, without the policy's weights and without writing anything."""

import logging
import math
from collections.abc import Callable
from statistics import fmean

from rlhf.builders.algorithm import build_objective
from rlhf.builders.footprint import Shape, estimate
from rlhf.builders.reinforcement import RLSetup
from rlhf.builders.runs import choice_builders
from rlhf.builders.supervised import SupervisedSetup
from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config
from rlhf.data.episode import Episode
from rlhf.distributed.world import World
from rlhf.models.loading import Pretrained

logger = logging.getLogger(__name__)

_MEASURED_ROWS = 256
_TRIAL_RESPONSE = "The answer is 4."


def describe_run(config: Config, world: World) -> float | None:
    """Collective. Returns the estimate of a rank's peak memory in bytes, where there is one."""
    describe: Callable[[Config, World], dict[str, float]] = (
        _reinforcement if config.stage == "rl" else _supervised
    )
    parts = (_choices if config.model.kind == "choice" else describe)(config, world)
    if parts:
        listing = ", ".join(
            f"{size / 1e9:.1f} for {purpose}" for purpose, size in parts.items() if size
        )
        logger.info("Memory: about %.1f GB a rank (%s).", sum(parts.values()) / 1e9, listing)
    logger.info("This was a dry run: nothing was trained or written.")
    return sum(parts.values()) or None


def _updates(config: Config, rows: int, kind: str) -> str:
    update = config.update
    return (
        f"It makes {update.epochs} x {update.minibatches} = {update.epochs * update.minibatches} updates (epochs x "
        f"minibatches) of {math.ceil(rows / update.minibatches)} {kind} each."
    )


def _reinforcement(config: Config, world: World) -> dict[str, float]:
    plan, rollout = RLSetup(config, world), config.rollout
    sampling, tokenizer = plan.sampling, plan.task.tokenizer
    prompts = [plan.prompts[index] for index in plan.prompts.first(_MEASURED_ROWS)]
    logger.info(
        "The first prompt, as the model sees it:\n\n%s\n", tokenizer.decode(prompts[0].tokens)
    )
    if sampling.rules is not None:
        with world.propagate_errors():
            sampling.rules.host.reset(prompts[0].columns, config.run.seed)
    if config.reward.is_set:
        reply = tokenizer.encode(_TRIAL_RESPONSE, add_special_tokens=False)
        actions = [False] * prompts[0].size + [True] * len(reply)
        trial = Episode(
            prompts[0].tokens + reply, actions, [0.0] * len(reply), response=_TRIAL_RESPONSE
        )
        sampling.load_reward().score(prompts[:1], [trial], 0)
        logger.info("The reward of the response %r to it is %s.", _TRIAL_RESPONSE, trial.reward)

    responses, mean = rollout.prompts * rollout.samples, fmean(prompt.size for prompt in prompts)
    tokens = (rollout.prompts * mean + responses * rollout.max_new_tokens) / world.size
    logger.info(
        f"A step samples {rollout.prompts} prompts x {rollout.samples} = {responses} responses of at most "
        f"{rollout.max_new_tokens} tokens, after prompts of about {mean:.0f}.\n"
        f"{_updates(config, responses, 'responses')}\n"
        f"That is up to {tokens:,.0f} tokens on each of {world.size} rank(s), {config.update.microbatch_tokens:,} at a "
        f"time. {config.run.steps} steps use the {len(plan.prompts):,} prompts "
        f"{config.run.steps * rollout.prompts / len(plan.prompts):.2g} times."
    )
    policy = Shape.of(plan.task.policy)
    scorers = [source.model for source, _ in reward_entries(config.reward).values() if source.model]
    frozen = [
        Shape.of(Pretrained(name, "reward.model", config.model.trust_remote_code))
        for name in scorers
    ]
    frozen += [policy] * (plan.objective.needs_reference and not config.model.lora.rank)
    rows = (
        0
        if config.vllm.urls
        else min(rollout.max_rows, math.ceil(rollout.prompts / world.size) * rollout.samples)
    )
    longest = max(prompt.size for prompt in prompts) + rollout.max_new_tokens
    trained = [policy, *([Shape.of(plan.critic)] if plan.critic else [])]
    return estimate(
        config, world, trained, frozen, longest, tokens / config.update.minibatches, rows
    )


def _supervised(config: Config, world: World) -> dict[str, float]:
    stage, size = SupervisedSetup(config, world, trains=True), config.supervised.batch_size
    assert stage.train is not None
    config = stage.config
    examples = [stage.train[index] for index in stage.train.first(_MEASURED_ROWS)]
    first = examples[0].episodes[0].tokens[: -1 if config.stage == "reward_model" else None]
    logger.info(
        "The first example, as the model sees it:\n\n%s\n", stage.task.tokenizer.decode(first)
    )
    tokens = (
        size
        * fmean(sum(len(episode.tokens) for episode in e.episodes) for e in examples)
        / world.size
    )
    logger.info(
        f"A step is one update on {size} examples: about {tokens:,.0f} tokens on each of {world.size} rank(s). "
        f"{config.run.steps} steps use the {len(stage.train):,} examples "
        f"{config.run.steps * size / len(stage.train):.2g} times."
    )
    policy = Shape.of(stage.task.policy)
    frozen = [policy] * (config.stage == "dpo" and not config.model.lora.rank)
    return estimate(
        config, world, [policy], frozen, max(example.size for example in examples), tokens, 0
    )


def _choices(config: Config, world: World) -> dict[str, float]:
    example, env = choice_builders().ChoiceTask(config, world).example, config.env
    logger.info(
        "The first state: %s\nIts choices: %s",
        example.text,
        "; ".join(example.choices) or len(example.valid),
    )
    decisions = env.count * env.steps
    if config.stage == "rl":
        build_objective(config)
        arithmetic = f"{env.count} environments x {env.steps} steps = {decisions} decisions"
        logger.info("A step takes %s. %s", arithmetic, _updates(config, decisions, "decisions"))
    if not example.choices:
        return {}
    encoder = Shape.of(Pretrained(config.model.name, "model.name", config.model.trust_remote_code))
    frozen = [encoder] * (config.kl.coef > 0 or config.kl.measure)
    return estimate(config, world, [encoder], frozen, 1, config.update.microbatch_tokens, 0)
