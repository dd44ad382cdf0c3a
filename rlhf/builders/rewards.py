"""Build the run's reward from the config's terms."""

from collections.abc import Callable, Iterator
from functools import partial

from transformers import PreTrainedTokenizerBase

from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config, RewardSource
from rlhf.config.schema.sandbox import CODE_REWARD
from rlhf.data.image_tokens import decode_with_images
from rlhf.data.prompts import Prompt, PromptSet
from rlhf.distributed.parallelize import Parallelizer
from rlhf.distributed.world import World
from rlhf.envs.factories import Factories
from rlhf.errors import UserError
from rlhf.models.loading import LoadOptions
from rlhf.models.precision import Precision
from rlhf.models.reward_model import RewardModel, label_index
from rlhf.models.sharded_loading import ModelReader
from rlhf.models.trained import open_model
from rlhf.rewards.base import Scorer
from rlhf.rewards.calls import RewardCaller
from rlhf.rewards.code import CodeScorer
from rlhf.rewards.function import FunctionScorer
from rlhf.rewards.model import ModelScorer
from rlhf.rewards.openrlhf import check_labels
from rlhf.rewards.remote import JudgeScorer, ServerScorer, check_rubric
from rlhf.rewards.rows import RowCheck
from rlhf.rewards.total import Reward, Term

_OWN_TERM = "get_reward"
_OWN_REWARD = "rlhf.envs.factories:own_reward"


def check_reward(
    config: Config,
    prompt_sets: list[PromptSet],
    tokenizer: PreTrainedTokenizerBase,
    world: World,
    factories: Factories | None,
) -> Callable[[], Reward]:
    """Check all of the reward that needs no weights, and return a function that completes it.

    That function loads the reward models, and every rank must call it.
    """
    options = config.reward
    columns = {column for prompts in prompt_sets for column in prompts.columns}
    caller = RewardCaller(options, lambda: bool(world.stop_signal))
    decode = partial(decode_with_images, tokenizer, skip_special_tokens=False)

    def own_rows() -> Iterator[Prompt]:
        """The ranks share the checking of the rows."""
        for prompts in prompt_sets:
            yield from (prompts[index] for index in range(world.rank, len(prompts), world.size))

    def check_source(source: RewardSource) -> Callable[[], Scorer]:
        if source.model:
            return _check_reward_model(source, config, world)
        scorer: Scorer
        has_other_scores = len(entries) > 1 or config.env.name is not None
        row_check = RowCheck(world, has_other_scores, options.on_failure)
        if source.function == CODE_REWARD:
            scorer = CodeScorer(source.kwargs, config.sandbox, caller, world)
            scorer.check_rows(own_rows(), row_check, options.concurrency)
        elif source.function:
            steps = config.run.steps
            scorer = FunctionScorer(
                source,
                options,
                columns,
                steps,
                decode,
                caller,
                world,
                has_environments=factories is not None,
            )
            scorer.check_rows(own_rows(), row_check)
        elif source.judge:
            check_rubric(source.rubric)
            scorer = JudgeScorer(source, options.timeout_seconds, decode, caller, world)
        else:
            scorer = ServerScorer(source, options.timeout_seconds, decode, caller, world)
            check_labels(columns, scorer.name)
        return lambda: scorer

    entries = reward_entries(options)
    if factories is not None and factories.has_reward:
        entries = {**entries, _OWN_TERM: (RewardSource(function=_OWN_REWARD), 1.0)}
    if factories is not None and not entries and config.algorithm.uses_reward:
        raise UserError(
            f"No reward: give the instances of {factories.name} a get_reward method, or set "
            "reward.function."
        )
    loaders = {name: check_source(source) for name, (source, _) in entries.items()}

    def load_reward() -> Reward:
        terms = [Term(name, loaders[name](), weight) for name, (_, weight) in entries.items()]
        return Reward(terms, options, world, environment_pays=config.env.name is not None)

    return load_reward


def _check_reward_model(source: RewardSource, config: Config, world: World) -> Callable[[], Scorer]:
    if config.parallel.mode == "fsdp2" and config.rollout.max_staleness:
        raise UserError(
            "A sharded reward.model cannot score while the policy trains. Serve it at reward.url, "
            "or set parallel.mode=ddp or rollout.max_staleness=0."
        )
    options = LoadOptions(keeps_4_bits=config.parallel.mode != "fsdp2")
    trust_remote_code = config.model.trust_remote_code
    pretrained = open_model(str(source.model), "reward.model", trust_remote_code, options)
    label = label_index(pretrained, source.label)

    def load_scorer() -> Scorer:
        precision = Precision.resolve(config.model.precision, world.device)
        parallel = Parallelizer(world, config.parallel, precision.matmul_dtype)
        reader = ModelReader(world, parallel.is_sharded)
        token_budget = config.update.token_budget
        model = RewardModel(pretrained, label, token_budget, reader, parallel, precision)
        return ModelScorer(model, world)

    return load_scorer
