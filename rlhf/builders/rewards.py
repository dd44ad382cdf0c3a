"""From the config's reward terms to scorers."""

from collections.abc import Callable
from functools import partial

from transformers import PreTrainedTokenizerBase

from rlhf.config.entries import reward_entries
from rlhf.config.schema import Config, RewardSource
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading import Pretrained
from rlhf.models.reward_model import RewardModel, label_index
from rlhf.rewards.base import Scorer
from rlhf.rewards.calls import Caller
from rlhf.rewards.function import FunctionScorer
from rlhf.rewards.model import ModelScorer
from rlhf.rewards.openrlhf import check_labels
from rlhf.rewards.remote import JudgeScorer, ServerScorer
from rlhf.rewards.total import Reward, Term


def check_reward(
    config: Config, columns: set[str], tokenizer: PreTrainedTokenizerBase, world: World
) -> Callable[[], Reward]:
    """Check all that needs no weights. What is returned is collective, and loads the reward models."""
    caller = Caller(config.reward, lambda: bool(world.stop_signal))
    decode = partial(tokenizer.decode, skip_special_tokens=False)

    def checked(source: RewardSource) -> Callable[[], Scorer]:
        if source.model:
            if world.sharded and config.rollout.max_staleness:
                raise UserError(
                    "A sharded reward.model cannot score while the policy trains. Serve it at reward.url, or set "
                    "parallel.mode=ddp or rollout.max_staleness=0."
                )
            model = Pretrained(source.model, "reward.model", config.model.trust_remote_code)
            label = label_index(model, source.label)
            return lambda: ModelScorer(
                RewardModel(model, label, config.update.microbatch_tokens, world), world
            )
        scorer: Scorer
        if source.function:
            scorer = FunctionScorer(
                source.function, source.kwargs, columns, config.run.steps, decode, caller, world
            )
        elif source.judge:
            scorer = JudgeScorer(source, decode, caller, world)
        else:
            scorer = ServerScorer(source, decode, caller, world)
            check_labels(columns, scorer.name)
        return lambda: scorer

    terms = [
        (name, checked(source), weight)
        for name, (source, weight) in reward_entries(config.reward).items()
    ]
    return lambda: Reward(
        [Term(name, load(), weight) for name, load, weight in terms], config.reward, world
    )
