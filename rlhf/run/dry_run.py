"""Check a run and describe it, without the policy's weights and without writing anything."""

import logging
import math
from statistics import fmean
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import UpdateConfig
from rlhf.config.schema.data import NO_ROWS
from rlhf.core.reward import Reward
from rlhf.core.sizing import MEASURED_ROWS
from rlhf.data.episode import Episode, Transcript
from rlhf.data.examples import mark_trained
from rlhf.data.image_store import decode_with_images
from rlhf.data.prompts import Prompt
from rlhf.data.reading import shown
from rlhf.data.template import dropped_parts, uses_template
from rlhf.distributed.world import World
from rlhf.envs.protocol import ToolOpening
from rlhf.models.loading.loader import ModelLoader
from rlhf.models.loading.policy_files import PolicyFiles
from rlhf.rewards.model import ModelScorer
from rlhf.rollout.conversations import Conversations
from rlhf.run.plan import Plan
from rlhf.run.rl import RLPlan
from rlhf.run.supervised import SupervisedPlan

logger = logging.getLogger(__name__)

_TRIAL_RESPONSE = "The answer is 4."


class Lengths(NamedTuple):
    """The tokens of the longest prompt and of the longest response that a run expects."""

    prompt: int
    response: int


def describe_run(plan: Plan) -> Lengths | None:
    """Describe the run, and return a language model's lengths. Every rank must call this."""
    if isinstance(plan.stage, RLPlan):
        return _describe_rl(plan.stage, plan.world)
    if isinstance(plan.stage, SupervisedPlan):
        return _describe_supervised(plan.stage, plan.world)
    _describe_choices(plan.stage)
    return None


def _describe_rl(setup: RLPlan, world: World) -> Lengths:
    config = setup.config
    rollout = config.rollout
    tokenizer = setup.task.files.tokenizer
    prompts = [setup.prompts.rows[index] for index in setup.prompts.rows.first(MEASURED_ROWS)]
    opening = None
    if isinstance(multi_turn := setup.sampling.interaction, Conversations):
        with world.propagate_errors():
            row = multi_turn.row_of(prompts[0])
            environment, opening = multi_turn.env_runner.reset(row, config.run.seed)
            multi_turn.env_runner.close(environment)
            prompts[0] = multi_turn.first_prompt(prompts[0], opening)
    first_prompt = decode_with_images(tokenizer, prompts[0].tokens)
    logger.info("The first prompt, as the model sees it:\n\n%s\n", first_prompt)
    _describe_template(setup.task.files)
    instance = opening.instance if isinstance(opening, ToolOpening) else None
    if config.reward.is_set or instance is not None:
        setup.sampling.reward.load(ModelLoader.of(config, world))
        _try_reward(setup.sampling.reward, prompts[0], tokenizer, instance)
    for judge in setup.sampling.judges.values():
        _show_reading(
            judge, prompts[0], Episode([], [], [], transcript=Transcript(response=_TRIAL_RESPONSE))
        )
    if config.teacher.name:
        logger.info("The teacher, %s, has the policy's vocabulary.", config.teacher.name)

    num_responses = rollout.prompts * rollout.samples
    mean_prompt = fmean(prompt.size for prompt in prompts)
    step_tokens = rollout.prompts * mean_prompt + num_responses * rollout.max_new_tokens
    rank_tokens = step_tokens / world.size
    epochs = config.run.steps * rollout.prompts / len(setup.prompts)
    has_rows = config.data.path != NO_ROWS
    passes = f" {config.run.steps} steps use the {len(setup.prompts):,} prompts {epochs:.2g} times."
    logger.info(
        f"A step samples {rollout.prompts} prompts x {rollout.samples} = {num_responses} responses "
        f"of at most {rollout.max_new_tokens} tokens, after prompts of about {mean_prompt:.0f}.\n"
        f"{_describe_updates(config.update, num_responses, 'responses')}\n"
        f"That is up to {rank_tokens:,.0f} tokens on each of {world.size} rank(s)."
        f"{passes if has_rows else ''}"
    )
    longest_prompt = max(prompt.size for prompt in prompts)
    if config.agent.function or not has_rows:
        longest_prompt = config.data.max_prompt_tokens or longest_prompt
    if config.agent.function:
        logger.info(
            "The agent is not run, and writes its own prompts. The plan takes each episode to be "
            "one row with a prompt of %d tokens, which data.max_prompt_tokens sets.",
            longest_prompt,
        )
    return Lengths(longest_prompt, rollout.max_new_tokens)


def _describe_template(files: PolicyFiles) -> None:
    if not uses_template(files.tokenizer, files.data):
        return
    if dropped := dropped_parts(files.tokenizer, files.data.chat_template_kwargs):
        logger.info("The chat template leaves out or refuses: %s.", ", ".join(dropped))


def _try_reward(
    reward: Reward, prompt: Prompt, tokenizer: PreTrainedTokenizerBase, instance: object
) -> None:
    tokens = tokenizer.encode(_TRIAL_RESPONSE, add_special_tokens=False)
    episode = Episode(
        tokens=prompt.tokens + tokens,
        actions=[False] * prompt.size + [True] * len(tokens),
        logprobs=[0.0] * len(tokens),
        transcript=Transcript(response=_TRIAL_RESPONSE, environment=instance),
    )
    _show_reading(reward, prompt, episode)
    reward.score([prompt], [episode], 0)
    logger.info("The reward of the response %r to it is %s.", _TRIAL_RESPONSE, episode.reward)


def _show_reading(reward: Reward, prompt: Prompt, episode: Episode) -> None:
    for scorer in (term.scorer for term in reward.terms):
        if isinstance(scorer, ModelScorer):
            text = scorer.reads(prompt, episode)
            logger.info("With a response, as %s sees it:\n\n%s\n", scorer.source.name, text)


def _describe_supervised(setup: SupervisedPlan, world: World) -> Lengths:
    config = setup.config
    train = setup.examples.train
    assert train is not None
    examples = [train[index] for index in train.first(MEASURED_ROWS)]
    tokenizer = setup.task.files.tokenizer
    first = examples[0].responses[0]
    if config.stage == "reward_model":
        text = shown(tokenizer, first.tokens[:-1])  # the last one only stands in for an action
        logger.info("The first example, as the model sees it:\n\n%s\n", text)
    else:
        logger.info(
            "The first example, as the model sees it. It is trained on what is in [[ ]]:\n\n%s\n",
            mark_trained(tokenizer, first),
        )
    _describe_template(setup.task.files)

    batch_size = config.supervised.batch_size
    steps = setup.config.run.steps
    mean_tokens = fmean(sum(len(r.tokens) for r in example.responses) for example in examples)
    rank_tokens = batch_size * mean_tokens / world.size
    logger.info(
        f"A step is one update on {batch_size} examples: about {rank_tokens:,.0f} tokens on each "
        f"of {world.size} rank(s). {steps} steps use the {len(train):,} examples "
        f"{steps * batch_size / len(train):.2g} times."
    )
    return Lengths(1, max(example.size for example in examples) - 1)


def _describe_choices(setup: Any) -> None:
    config = setup.config
    example = setup.example
    choices = "; ".join(example.choices) or len(example.valid)
    if setup.bounds is not None:
        choices = f"any numbers from {setup.bounds.low.numpy()} to {setup.bounds.high.numpy()}"
    logger.info("The first state: %s\nIts choices: %s", example.text, choices)
    if config.stage == "rl":
        decisions = config.env.count * config.env.steps
        logger.info(
            f"A step takes {config.env.count} environments x {config.env.steps} steps = "
            f"{decisions} decisions. {_describe_updates(config.update, decisions, 'decisions')}"
        )


def _describe_updates(update: UpdateConfig, num_samples: int, noun: str) -> str:
    return (
        f"It makes {update.epochs} x {update.minibatches} = {update.epochs * update.minibatches} "
        f"updates (epochs x minibatches) of {math.ceil(num_samples / update.minibatches)} {noun} "
        "each."
    )
