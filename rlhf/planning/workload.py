"""What a planned step is given in place of data, a tokenizer and a reward: the longest case."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from rlhf.config.entries import judge_entries, reward_entries
from rlhf.config.keys import with_changes
from rlhf.config.schema import AgentConfig, Config, DataConfig, EnvConfig, RewardConfig
from rlhf.core.sizing import MOST_TOKENS
from rlhf.inference.sampling import NO_LIMITS, FollowUps, Limits, OnProgress, Response, Sampler

EOS_ID = 0
_BASE = 16  # a sequence is told from the others by its first tokens, which are its number's digits
_FILLER_ID = _BASE + 1
_DIGITS = 4


def stand_in_tokenizer() -> PreTrainedTokenizerBase:
    """Return a tokenizer whose words are its ids."""
    vocabulary = {str(token): token for token in range(_FILLER_ID + 1)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=str(_FILLER_ID)))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=str(EOS_ID))


def stand_in_reward(completions: list[str]) -> list[float]:
    """Score every other response 1."""
    return [float(index % 2) for index in range(len(completions))]


def distinct_tokens(number: int, length: int) -> list[int]:
    """Return a sequence that shares next to nothing with that of another number."""
    digits = [1 + number // _BASE**place % _BASE for place in range(_DIGITS)]
    return (digits + [_FILLER_ID] * length)[:length]


@dataclass(frozen=True)
class Workload:
    """The sizes of a step in which every sequence is as long as it can be.

    Attributes:
        config: The run's own config.
        prompt_tokens: The length of a prompt.
        response_tokens: The length of a response.
    """

    config: Config
    num_ranks: int
    prompt_tokens: int
    response_tokens: int

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    @property
    def group_size(self) -> int:
        """The responses to one prompt."""
        if self.config.stage == "rl":
            return self.config.rollout.samples
        return 1 if self.config.stage == "sft" else 2

    @property
    def num_prompts(self) -> int:
        """The prompts of a step, over all ranks."""
        if self.config.stage == "rl":
            return self.config.rollout.prompts
        return self.config.supervised.batch_size

    @property
    def num_minibatches(self) -> int:
        return self.config.update.minibatches if self.config.stage == "rl" else 1

    @property
    def num_updates(self) -> int:
        """The optimiser's steps in a step."""
        return self.config.update.epochs * self.num_minibatches if self.config.stage == "rl" else 1

    @property
    def rank_responses(self) -> int:
        """A rank's responses in a step."""
        return math.ceil(self.num_prompts * self.group_size / self.num_ranks)

    def stand_in_config(self, folder: Path) -> Config:
        """Return the config of a run on made-up rows, with enough for two full microbatches."""
        config = self.config
        budget = MOST_TOKENS if config.update.is_auto else config.update.token_budget
        group_tokens = self.prompt_tokens + self.group_size * self.response_tokens
        groups_per_rank = max(math.ceil(2 * budget / group_tokens), math.ceil(2 / self.group_size))
        minibatch_prompts = math.ceil(self.num_prompts / self.num_minibatches)
        num_prompts = min(minibatch_prompts, groups_per_rank * self.num_ranks)
        num_prompts = max(num_prompts, self.num_minibatches)
        data = DataConfig(path=str(self._write_rows(folder / "train.jsonl", num_prompts)))
        config = replace(config, data=data, reward=self._reward(), unresolved={})
        config = replace(config, env=EnvConfig(), agent=AgentConfig())
        changes = {
            "run.dir": str(folder / "run"),
            "run.dry": False,
            "run.callbacks": [],
            "run.resume": "auto",
            "run.tensorboard": False,
            "wandb.mode": "disabled",
            "checkpoint.every": 0,
            "eval.every": 0,
            "eval.rewards": {},
            "critic.warmup_steps": 0,
            "algorithm.resample_rounds": 0,
            "rollout.prompts": num_prompts,
            "rollout.stop": [],
            "supervised.batch_size": num_prompts,
            "supervised.max_tokens": None,
        }
        return with_changes(config, changes)

    def _reward(self) -> RewardConfig:
        """Keep the models of rewards and judges, since they take memory, and replace the rest."""
        config = self.config
        entries = list(reward_entries(config.reward).values())
        if config.eval.every:
            entries += judge_entries(config.eval).values()
        if config.stage != "rl" or not (entries or config.is_interactive):
            return RewardConfig()
        terms = {
            f"model-{number}": {"model": source.model, "label": source.label, "truncate": True}
            for number, (source, _) in enumerate(entries)
            if source.model
        }
        return RewardConfig(terms=terms | {"rest": {"function": f"{__name__}:stand_in_reward"}})

    def _write_rows(self, path: Path, count: int) -> Path:
        def text(number: int, length: int) -> str:
            return " ".join(map(str, distinct_tokens(number, length)))

        written = max(self.response_tokens - 1, 1)  # an EOS follows
        columns = {"rl": [], "sft": ["completion"]}.get(self.config.stage, ["chosen", "rejected"])
        with path.open("w") as file:
            for number in range(count):
                row = {"prompt": text(number, self.prompt_tokens)}
                row |= {name: " " + text(index, written) for index, name in enumerate(columns)}
                file.write(json.dumps(row) + "\n")
        return path


@dataclass
class LongestResponses:
    """A sampler that gives every response its full length, without decoding it.

    Attributes:
        sampler: The real one, if it runs on the ranks. It decodes one step with a full cache.
    """

    sampler: Sampler | None
    workload: Workload

    def sample(
        self,
        responses: list[Response],
        temperature: float,
        on_progress: OnProgress,
        follow_ups: FollowUps | None = None,
        limits: Limits = NO_LIMITS,
    ) -> None:
        if self.sampler is not None:
            batch = self._fullest_batch(self.sampler)
            self.sampler.sample(batch, temperature, lambda _: True, None, limits)
            self.sampler = None
        for number, response in enumerate(responses):
            response.tokens = distinct_tokens(number, self.workload.response_tokens)
            response.logprobs = [-1.0] * len(response.tokens)
            response.ending = "length"

    def _fullest_batch(self, sampler: Sampler) -> list[Response]:
        workload = self.workload
        evaluation = workload.config.eval
        num_rows = workload.rank_responses
        group_size = workload.group_size
        if evaluation.every:
            eval_responses = (evaluation.limit or math.inf) * evaluation.samples
            if eval_responses / workload.num_ranks > num_rows:
                num_rows = math.ceil(min(eval_responses / workload.num_ranks, 2**20))
                group_size = evaluation.samples
        num_rows = min(num_rows, getattr(sampler, "max_rows", num_rows))
        # The prompts differ only at their ends, so one pass computes them, yet they share no page.
        return [
            Response(distinct_tokens(row // group_size, workload.prompt_tokens)[::-1], row, limit=2)
            for row in range(num_rows)
        ]
