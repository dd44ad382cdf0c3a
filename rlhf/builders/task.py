"""What training and evaluation share: the tokenizer, the prompts, the reward and the sampler."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from transformers import PreTrainedTokenizerBase

from rlhf.builders.environments import conversation_host, load_tools
from rlhf.builders.rewards import check_reward
from rlhf.config.schema import Config, DataConfig
from rlhf.data.prompts import encode_prompts
from rlhf.data.schemas import Fields
from rlhf.data.sets import EncodedSet, T
from rlhf.data.splits import load_sources
from rlhf.data.tables import check_available
from rlhf.distributed.world import World
from rlhf.envs.tools import describe_tools
from rlhf.errors import UserError
from rlhf.inference.engine import FastSampler, decode_step
from rlhf.inference.generate_sampler import PlainSampler
from rlhf.inference.sampling import Sampler, StopRule
from rlhf.inference.vllm.sampler import VllmSampler
from rlhf.inference.vllm.weight_sync import ServedWeights
from rlhf.models.capabilities import is_fast
from rlhf.models.flex import FlexPack
from rlhf.inference.sampler_model import InferenceCopy
from rlhf.models.loading import Pretrained
from rlhf.models.packing import Pack
from rlhf.rollout.collector import RolloutCollector
from rlhf.rollout.multi_turn import MultiTurnSettings
from rlhf.tracking.progress import Progress
from rlhf.training.evaluator import Evaluator
from rlhf.training.microbatches import MicrobatchRunner

LOADING_ADVICE = (
    "The models do not fit. Set model.lora.rank, parallel.offload=true or parallel.mode=fsdp2."
)


def make_passes(
    config: Config, world: World, progress: Progress, all_fast: bool
) -> MicrobatchRunner:
    is_flex = config.model.attention == "flex"
    if is_flex and not all_fast:
        raise UserError(
            "model.attention=flex needs the fast path, which cannot serve this model. Set it to sdpa."
        )
    return MicrobatchRunner(
        world,
        progress,
        config.update.microbatch_tokens if all_fast else 0,
        FlexPack if is_flex else Pack,
    )


class TaskData:
    """The model's source and tokenizer, and the rows. Making one loads no weights."""

    def __init__(self, config: Config, world: World, trains: bool) -> None:
        self.config, self.world = config, world
        if config.data.path:
            check_available(config.data.path, "data.path")
        self.policy = Pretrained(config.model.name, "model.name", config.model.trust_remote_code)
        self.tokenizer: PreTrainedTokenizerBase = self.policy.tokenizer()
        self.eos_ids = self.policy.eos_ids(self.tokenizer)
        if config.env.tools:
            described = config.data.chat_template_kwargs | {
                "tools": describe_tools(load_tools(config.env))
            }
            self.config = config = replace(
                config, data=replace(config.data, chat_template_kwargs=described)
            )
        self._training, self._evaluation = load_sources(
            config.data, bool(config.eval.every) or not trains
        )

    def encoded(
        self,
        encode: Callable[[list[Fields], DataConfig], list[T]],
        kind: str,
        limit: int | None,
        advice: str,
        trains: bool,
    ) -> tuple[EncodedSet[T] | None, dict[str, EncodedSet[T]]]:
        """The training set if `trains`, and the evaluation sets."""
        sets = {
            name: EncodedSet(sources, encode, f"{name or 'evaluation'} {kind}", limit, advice)
            for name, sources in self._evaluation.items()
        }
        # An environment hides the task behind the prompt, so equal prompts are no leak.
        can_leak = self.config.run.steps > 0 and not self.config.env.name
        held_out = {prompt for rows in sets.values() for prompt in rows.prompt_hashes if can_leak}
        return EncodedSet(
            self._training, encode, f"training {kind}", limit, advice, held_out
        ) if trains else None, sets


class RolloutSetup:
    """Prompts, and what samples and scores responses to them. Only `generator` loads weights: the reward models'."""

    def __init__(self, task: TaskData, trains: bool, critic: Pretrained | None = None) -> None:
        self.config, self.world, self.tokenizer = config, world, tokenizer = (
            task.config,
            task.world,
            task.tokenizer,
        )
        self.stop = StopRule(
            config.rollout.max_new_tokens, task.eos_ids, config.rollout.stop, tokenizer.decode
        )
        if critic is not None and critic.tokenizer().get_vocab() != tokenizer.get_vocab():
            raise UserError(
                f"critic.name={critic.name} has another vocabulary than the policy, and a critic reads the policy's "
                "tokens. Choose a critic with the same tokenizer, or leave critic.name null."
            )
        limit = _prompt_limit(config, [task.policy, *([critic] if critic else [])])
        advice = "Raise data.max_prompt_tokens, or lower rollout.max_new_tokens."
        self.train, self.eval = task.encoded(
            partial(encode_prompts, tokenizer), "prompts", limit, advice, trains
        )
        columns = {
            column
            for prompts in (self.train, *self.eval.values())
            if prompts
            for column in prompts.columns
        }
        self.load_reward = check_reward(config, columns, tokenizer, world)
        host = conversation_host(config.env)
        self.rules = (
            None
            if host is None
            else MultiTurnSettings(host, config, tokenizer, task.eos_ids, limit)
        )
        if config.env.tools:
            _check_tools_are_shown(
                config, tokenizer.decode((self.train or next(iter(self.eval.values())))[0].tokens)
            )

    def generator(
        self, weights: InferenceCopy | ServedWeights, progress: Progress
    ) -> RolloutCollector:
        """Collective."""
        return RolloutCollector(
            self._sampler(weights),
            self.tokenizer,
            self.load_reward(),
            self.world,
            progress,
            self.rules,
        )

    def evaluator(self, generator: RolloutCollector) -> Evaluator | None:
        return (
            Evaluator(generator, self.eval, self.config.eval, self.config.run.seed)
            if self.eval
            else None
        )

    def _sampler(self, weights: InferenceCopy | ServedWeights) -> Sampler:
        rollout, device = self.config.rollout, self.world.device
        if isinstance(weights, ServedWeights):
            return VllmSampler(weights, self.stop, rollout.max_rows)
        weights.detached = rollout.max_staleness > 0 and self.train is not None
        if not is_fast(weights.model):
            if rollout.compile:
                raise UserError(
                    "rollout.compile needs the fast path, which cannot serve this model. Set it to false."
                )
            return PlainSampler(weights, self.stop, device, rollout.max_rows)
        compiled = None
        if rollout.compile:
            compiled = torch.compile(
                decode_step,
                mode="reduce-overhead" if device.type == "cuda" else None,
                dynamic=False,
            )
        return FastSampler(
            weights,
            self.stop,
            device,
            rollout.max_rows,
            self.config.update.microbatch_tokens,
            compiled,
        )


def _check_tools_are_shown(config: Config, prompt: str) -> None:
    if hidden := [name for name in load_tools(config.env) if name not in prompt]:
        raise UserError(
            f"The chat template of {config.model.name} does not show the model its tools. "
            f"Describe {hidden[0]}, and how to call it, in data.system_prompt."
        )


def _prompt_limit(config: Config, readers: list[Pretrained]) -> int | None:
    """The longest prompt that leaves room for a whole response in every model that reads the policy's tokens."""
    limit, response = config.data.max_prompt_tokens, config.rollout.max_new_tokens
    contexts = [(reader.context, reader.name) for reader in readers if reader.context]
    if not contexts:
        return limit
    context, name = min(contexts)
    if (limit or 1) + response > context:
        raise UserError(
            f"A prompt (data.max_prompt_tokens={limit}) and a response (rollout.max_new_tokens={response}) do not fit "
            f"in the {context}-token context of {name}. Lower {'them' if limit else 'rollout.max_new_tokens'}."
        )
    return limit or context - response
