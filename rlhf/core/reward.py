"""The reward: a weighted sum of its terms, and of what an environment paid."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.algorithms.shaping import Moments
from rlhf.config.checks import check_reward
from rlhf.config.entries import reward_entries
from rlhf.config.schema import (
    ModelConfig,
    ParallelConfig,
    RewardConfig,
    RewardSource,
    SandboxConfig,
)
from rlhf.config.schema.option import section
from rlhf.config.schema.reward import CODE_REWARD
from rlhf.core.policy import Policy
from rlhf.core.prompts import Prompts
from rlhf.data.episode import Episode
from rlhf.data.image_store import decode_with_images
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import UserError
from rlhf.models.loading.loader import ModelLoader
from rlhf.models.loading.pretrained import LoadOptions
from rlhf.models.loading.trained import open_model
from rlhf.rewards.base import RewardResult, RowCheck, Scorer
from rlhf.rewards.calls import RewardCaller
from rlhf.rewards.code import CodeScorer
from rlhf.rewards.forms import check_labels
from rlhf.rewards.function import FunctionScorer
from rlhf.rewards.loading import load_function
from rlhf.rewards.model import ModelScorer
from rlhf.rewards.naming import name_reward
from rlhf.rewards.remote import JudgeScorer, ServerScorer, check_rubric

logger = logging.getLogger(__name__)

_NO_TERM = (0.0, 0.0)


@dataclass
class Term:
    """One source of scores. It has its `scorer` once it is checked."""

    name: str  # empty for a lone reward
    source: RewardSource
    weight: float
    function: Callable[..., Any] | None = None
    scorer: Scorer | None = None


class Reward:
    """Scores episodes. It is checked against the data when `collect` first uses it.

    Args:
        source: A function in any supported form, or the name of a function, a reward model or a
            server. A list of them, or a mapping from names to them, is summed. Write a term as
            `(source, weight)` to give it a weight other than 1. None scores nothing.
        sandbox: Keys of that section, for `builtin:code`.
        objects: What a recipe's `python:NAME` stands for, or a rehearsal's models by name.
        **options: Other keys of the `reward` section, such as `label` or `unfinished_score`.

    Attributes:
        moments: The running mean and spread of the scores that were trained on.
        is_needed: Whether a response without a score is lost to training.

    Example:
        ```python
        def brevity(completions):
            return [-len(text) for text in completions]

        reward = rlhf.Reward({"right": "builtin:math", "short": (brevity, 0.1)}, unfinished_score=0)
        ```
    """

    def __init__(
        self,
        source: Any = None,
        *,
        sandbox: SandboxConfig | Mapping[str, Any] | None = None,
        objects: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(source, RewardConfig):
            self.options = source
        else:
            keys, objects = ({}, {}) if source is None else name_reward(source)
            self.options = section(RewardConfig, options, **keys)
            check_reward(self.options)
        self.sandbox = section(SandboxConfig, sandbox)
        self._objects = objects or {}
        self.terms = []
        for name, (term, weight) in reward_entries(self.options).items():
            is_function = term.function and term.function != CODE_REWARD
            function = load_function(str(term.function), self._objects) if is_function else None
            self.terms.append(Term(name, term, weight, function))
        self.moments = Moments()
        self.is_needed = bool(self.terms)
        self._environment_pays = False
        self._checked: list[Prompts] = []

    def prepare(self, prompts: Prompts, policy: Policy, max_new_tokens: int = 1) -> None:
        """Check it and load its models, unless that is done. Every rank must call this."""
        if prompts not in self._checked:
            loader = policy.loader
            sets = [*self._checked, prompts, *prompts.held_out.values()]
            steps = max(each.steps for each in sets)
            settings = (policy.tokenizer, policy.world, loader.model, loader.layout, steps)
            self.check(sets, *settings, max_new_tokens=max_new_tokens)
        self.load(policy.loader)

    def check(
        self,
        sets: list[Prompts],
        tokenizer: PreTrainedTokenizerBase,
        world: World,
        model: ModelConfig,
        parallel: ParallelConfig,
        steps: int,
        environment_pays: bool = False,
        has_instances: bool = False,
        max_new_tokens: int = 1,
    ) -> None:
        """Check all that needs no weights against the rows. Every rank must call this.

        Args:
            environment_pays: Whether an episode in which nothing was paid has earned 0.
            has_instances: Whether a function may ask for each episode's instance of `env.factory`.
            max_new_tokens: The room that each prompt must leave in a reward model's context.
        """
        self._checked = sets
        self._world = world
        self._environment_pays = environment_pays
        options = self.options
        columns = {column for prompts in sets for column in prompts.rows.columns}
        caller = RewardCaller(options, lambda: bool(world.stop_signal))
        decode = partial(decode_with_images, tokenizer, skip_special_tokens=False)

        def own_rows() -> Iterator[Prompt]:
            """The ranks share the checking of the rows."""
            for prompts in sets:
                yield from (prompts.rows[i] for i in range(world.rank, len(prompts), world.size))

        def make_scorer(term: Term) -> Scorer:
            source, seconds = term.source, options.timeout_seconds
            if source.function == CODE_REWARD:
                return CodeScorer(source.kwargs, self.sandbox, caller, world)
            if term.function is not None:
                context = (columns, steps, decode, caller, world, has_instances)
                return FunctionScorer(term.function, source, options, *context)
            if source.model:
                loading = LoadOptions(keeps_4_bits=parallel.mode != "fsdp2")
                found = self._objects.get(source.model) or open_model(
                    source.model, "reward.model", model.trust_remote_code, loading
                )
                format = options.format if source.format == "auto" else source.format
                source = replace(
                    source, format=format, truncate=source.truncate or options.truncate
                )
                return ModelScorer(found, source, world)
            if source.judge:
                check_rubric(source.rubric)
                return JudgeScorer(source, seconds, decode, caller, world)
            server = ServerScorer(source, seconds, decode, caller, world)
            check_labels(columns, server.name)
            return server

        for term in self.terms:
            with world.propagate_errors():
                if not isinstance(term.scorer, ModelScorer):  # It may have loaded its weights.
                    term.scorer = make_scorer(term)
                if isinstance(term.scorer, ModelScorer):
                    term.scorer.check_rows(own_rows(), max_new_tokens)
            row_check = RowCheck(world, len(self.terms) > 1 or environment_pays, options.on_failure)
            if isinstance(term.scorer, CodeScorer):
                term.scorer.check_rows(own_rows(), row_check, options.concurrency)
            elif isinstance(term.scorer, FunctionScorer):
                term.scorer.check_rows(own_rows(), row_check)

    def load(self, loader: ModelLoader) -> None:
        """Load the reward models that `check` has found. Every rank must call this."""
        for term in self.terms:
            if isinstance(term.scorer, ModelScorer):
                term.scorer.load(loader)

    @property
    def user_functions(self) -> list[Callable[..., Any]]:
        """The functions of its terms that are not built in."""
        terms = [
            term for term in self.terms if not str(term.source.function).startswith("builtin:")
        ]
        return [term.function for term in terms if term.function]

    @property
    def fingerprint(self) -> str:
        """A text that changes when the code or the weights of a term do."""
        return "".join(term.scorer.fingerprint for term in self.terms if term.scorer)

    def score(self, prompts: list[Prompt], episodes: list[Episode], step: int) -> None:
        """Set the rewards of this rank's episodes, given the prompt of each.

        An episode whose environment failed is left without one, and one that an agent has scored
        keeps that. Every rank must call this.
        """
        rows = [
            row
            for row, each in enumerate(episodes)
            if not each.score.failures and each.reward is None
        ]
        prompts = [prompts[row] for row in rows]
        episodes = [episodes[row] for row in rows]
        results_by_term = []
        for term in self.terms:
            assert term.scorer is not None
            results = term.scorer.score(prompts, episodes, step)
            self._world.stop_if_signalled()
            name = term.scorer.name
            results = [replace(r, failure=r.failure and f"{name} {r.failure}") for r in results]
            self._apply_failure_policy(results)
            results_by_term.append(results)
        for episode, *results in zip(episodes, *results_by_term, strict=True):
            self._add_up(episode, results)
            self._add_extras(episode, results)

    def _apply_failure_policy(self, results: list[RewardResult]) -> None:
        causes = [result.failure for result in results if result.failure]
        stops = [result.failure for result in results if result.failure and result.may_stop]
        by_rank: list[dict[str, Any]] = self._world.gather(
            {"count": len(causes), "examples": causes[:1], "stops": stops[:1]}
        )
        count = sum(rank["count"] for rank in by_rank)
        if count == 0:
            return
        cause = next(cause for rank in by_rank for cause in rank["examples"])
        policy = self.options.on_failure
        if policy == "stop" and (stops := [stop for rank in by_rank for stop in rank["stops"]]):
            raise UserError(
                f"{stops[0]}.\nMend it and repeat the command, or go on past failures with "
                "reward.on_failure=skip."
            )
        if policy == "stop":
            logger.warning("%s. %d responses have no reward.", cause, count)
        else:
            logger.warning(
                "%s. reward.on_failure=%s applies to %d responses.", cause, policy, count
            )

    def _add_up(self, episode: Episode, results: list[RewardResult]) -> None:
        scores = [turn_reward for _, turn_reward in episode.score.turn_rewards]
        if self._environment_pays:
            scores.append(0.0)
        filter_scores = list(scores)
        episode.score.terms = [(1.0, sum(scores)) if scores else _NO_TERM]
        lacks_a_term = False
        for term, result in zip(self.terms, results, strict=True):
            score = result.score
            if result.failure:
                episode.score.failures += 1
                episode.score.failure_cause = result.failure
                score = self.options.failure_score
                lacks_a_term |= score is None and term.weight != 0
            is_only_logged = term.weight == 0 and len(self.terms) > 1
            if score is None or is_only_logged:
                episode.score.terms.append(_NO_TERM)
                continue
            episode.score.terms.append((term.weight, score))
            filter_score = score if result.filter_score is None else result.filter_score
            scores.append(term.weight * score)
            filter_scores.append(term.weight * filter_score)
            if result.token_scores:
                so_far = episode.score.token_rewards or [0.0] * len(result.token_scores)
                pairs = zip(so_far, result.token_scores, strict=True)
                episode.score.token_rewards = [paid + term.weight * more for paid, more in pairs]
        if scores and not lacks_a_term:
            episode.score.reward = sum(scores)
            episode.score.filter_score = sum(filter_scores)

    def _add_extras(self, episode: Episode, results: list[RewardResult]) -> None:
        term_names = {term.name for term in self.terms}
        for term, result in zip(self.terms, results, strict=True):
            if term.name and result.score is not None:
                episode.score.extras[term.name] = result.score
            for name, value in result.extras.items():
                if name in episode.score.extras or name in term_names:
                    name = f"{term.name}/{name}"
                episode.score.extras[name] = value
