"""Turn episodes into the rows of the logs, and into metrics."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from statistics import fmean, stdev
from typing import Any

from rlhf.algorithms import Batch
from rlhf.config.secrets import redact_credentials
from rlhf.data.episode import Episode, Outcome
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Decode = Callable[[list[int]], str]

_CONTEXT_TOKENS = 4
_LONGEST_CHARACTER = 4  # in byte tokens
_BUILT_IN_REWARD_METRICS = ("mean", "std", "equal_fraction", "unscored", "failures")

# Each sample repeats its row, and a column of tests or documents may be of any size.
_MAX_CHARACTERS = 1000


def loggable_columns(prompt: Prompt) -> dict[str, Any]:
    """Return the row's columns as JSON values, without the prompt, which is logged anyway."""
    return {
        name: _loggable(value)
        for name, value in prompt.columns.items()
        if not (isinstance(value, str | list) and value == prompt.content)
    }


def _loggable(value: Any) -> Any:
    text = value
    if not isinstance(value, str):
        text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=_describe)
    if len(text) > _MAX_CHARACTERS:
        # Half a secret could not be found later.
        return redact_credentials(text)[:_MAX_CHARACTERS] + "…"
    return value if isinstance(value, str) else json.loads(text)


def _describe(value: Any) -> str:
    """Spell a date or a decimal. Of bytes, an image or any other object, give only the type."""
    has_own_text = type(value).__str__ is not object.__str__ and not isinstance(value, bytes)
    return str(value) if has_own_text else f"<{type(value).__name__}>"


def json_safe(value: Any) -> Any:
    """Return a value as the logs may hold it: with no secret, and None for NaN or an infinity."""
    if isinstance(value, dict):
        return {json_safe(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [json_safe(item) for item in value]
    if isinstance(value, str):
        return redact_credentials(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def unreserved_name(name: str, built_in_names: Collection[str]) -> str:
    """Return the name under which a user's metric is logged, which is never a built-in one."""
    return f"logged_{name}" if name in built_in_names else name


def reward_metric(name: str) -> str:
    """Return the metric that holds the mean of a reward term, or of what a reward logged."""
    return f"reward/{unreserved_name(name, _BUILT_IN_REWARD_METRICS)}"


def sample_rows(episodes: Iterable[Episode], step: int, split: str) -> list[Row]:
    """Return the rows of samples.jsonl."""
    rows = []
    for episode in episodes:
        row = {
            "step": step,
            "split": split,
            "group": episode.group,
            "prompt": episode.prompt,
            "response": episode.response,
            "reward": episode.reward,
            "length": episode.length,
            "ending": episode.ending,
            "extras": episode.score.extras,
        }
        if episode.transcript.has_separate_thought:
            row["thought"] = episode.transcript.thought
        if episode.transcript.columns:
            row["columns"] = episode.transcript.columns
        if episode.transcript.calls:
            row["calls"] = episode.transcript.calls
        elif episode.transcript.conversation:
            row["transcript"] = episode.transcript.conversation
        rows.append(json_safe(row))
    return rows


def gather_sample_rows(episodes: list[Episode], step: int, split: str, world: World) -> list[Row]:
    """Return on rank 0, which writes the logs, the rows of all ranks. Every rank must call this."""
    rows = world.gather_on_main(sample_rows(episodes, step, split))
    return sorted(rows, key=lambda row: row["group"])


def is_showcased(step: int) -> bool:
    """Return whether a step's samples are traced, and shown in W&B's tables.

    Each of the first 15 steps is. After that the interval doubles whenever the step does, up to 64.
    """
    doublings = max(step.bit_length() - 4, 0)
    interval = min(2**doublings, 64)
    return step % interval == 0


def trace_row(
    episode: Episode, batch: Batch, step: int, decode: Decode, has_reference: bool
) -> Row:
    """Return the row of traces.jsonl for an episode, which is the only one in `batch`.

    It has `tokens`, a list of `[text, advantage, kl]`. The numbers are None for a token that the
    policy did not choose.
    """
    advantages = batch.advantages[0].nan_to_num().tolist()
    kls = [0.0] * len(advantages)
    if has_reference:
        kls = (batch.old_logprobs[0] - batch.ref_logprobs[0]).nan_to_num().tolist()

    texts = _token_texts(episode, decode)
    actions = episode.actions[episode.start :]
    tokens: list[list[Any]] = []
    for text, is_action, advantage, kl in zip(texts, actions, advantages, kls, strict=True):
        if is_action:
            tokens.append([text, round(advantage, 3), round(kl, 3)])
        else:
            tokens.append([text, None, None])
    total_kl = sum(kl for _, _, kl in tokens if kl is not None)

    (row,) = sample_rows([episode], step, "trace")
    # A secret spans several tokens, so it cannot be replaced in them one by one.
    has_secret = redact_credentials("".join(texts)) != "".join(texts)
    row["tokens"] = [] if has_secret else tokens
    row["kl"] = round(total_kl, 3) if has_reference else None
    return row


def _token_texts(episode: Episode, decode: Decode) -> list[str]:
    """Return the text of each token after the prompt.

    A token is decoded with the ones before it, since its leading space may depend on them. A token
    that holds only part of a character gets no text, and the one that completes it gets all.
    """
    tokens = episode.tokens
    texts = []
    start = episode.start
    for end in range(start + 1, len(tokens) + 1):
        context_start = max(start - _CONTEXT_TOKENS, 0)
        context = decode(tokens[context_start:start])
        text = decode(tokens[context_start:end])[len(context) :]
        may_be_completed = end - start < _LONGEST_CHARACTER and end < len(tokens)
        if text.endswith("\ufffd") and may_be_completed:
            texts.append("")
        else:
            texts.append(text)
            start = end
    return texts


def rollout_metrics(sampled: list[Outcome], needs_reward: bool) -> dict[str, float]:
    """Return the metrics of a step's episodes, before any penalty or filter."""
    # It may be that no episode of a choice policy has ended in this step.
    if not sampled:
        return {}
    metrics = _logged_means(sampled) | _reward_statistics(sampled)
    if needs_reward:
        metrics["reward/unscored"] = _count_unscored(sampled)
    if repetitions := [outcome.repetition for outcome in sampled if outcome.repetition is not None]:
        metrics["response/repetition"] = fmean(repetitions)
    metrics["response/length"] = fmean(outcome.length for outcome in sampled)
    metrics["response/finished"] = fmean(outcome.finished for outcome in sampled)
    metrics["perf/response_tokens"] = sum(outcome.length for outcome in sampled)
    return metrics


def _logged_means(outcomes: list[Outcome]) -> dict[str, float]:
    """Average each finite number that the reward logged over the episodes that have it."""
    logged = defaultdict(list)
    for outcome in outcomes:
        for name, value in outcome.extras.items():
            if math.isfinite(value):
                logged[name].append(value)
    return {reward_metric(name): safe_mean(values) for name, values in logged.items()}


def safe_mean(values: Collection[float]) -> float:
    """Return the mean, or NaN if the sum overflows."""
    try:
        return fmean(values)
    except OverflowError:
        return math.nan


def _reward_statistics(outcomes: list[Outcome]) -> dict[str, float]:
    rewards = []
    rewards_by_group = defaultdict(list)
    for outcome in outcomes:
        if outcome.reward is not None:
            rewards.append(outcome.reward)
            rewards_by_group[outcome.group].append(outcome.reward)

    metrics = {}
    if rewards:
        metrics["reward/mean"] = safe_mean(rewards)
        metrics["reward/std"] = stdev(rewards) if len(rewards) > 1 else 0.0
    groups = [group for group in rewards_by_group.values() if len(group) > 1]
    if not groups and len(rewards) > 1:
        # With one sample a prompt, a response is compared with the whole batch.
        groups = [rewards]
    if groups:
        metrics["reward/equal_fraction"] = fmean(len(set(group)) == 1 for group in groups)
    metrics["reward/failures"] = sum(outcome.failures for outcome in outcomes)
    return metrics


def _count_unscored(outcomes: list[Outcome]) -> int:
    unscored = sum(outcome.reward is None for outcome in outcomes)
    if unscored:
        logger.warning(
            "%d of %d responses have no reward, and are not trained on.", unscored, len(outcomes)
        )
    return unscored
