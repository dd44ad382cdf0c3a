"""Episodes as lines of the logs, and as metrics."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean, stdev
from typing import Any

from rlhf.algorithms import Batch
from rlhf.data.episode import Episode

logger = logging.getLogger(__name__)

_TRACED = 6  # responses in a step
_NGRAM = 3


def json_safe(values: dict[str, Any]) -> dict[str, Any]:
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }


def sample_rows(episodes: Iterable[Episode], step: int, split: str) -> list[dict[str, Any]]:
    """The lines of samples.jsonl."""
    fields = ("group", "prompt", "response", "reward", "length", "ending")
    return [
        {
            "step": step,
            "split": split,
            **{name: getattr(e, name) for name in fields},
            "extras": json_safe(e.extras),
        }
        | ({"transcript": e.transcript} if e.transcript else {})
        for e in episodes
    ]


def is_showcased(step: int) -> bool:
    """Whether a step's samples are traced and tabled: each of the first 15, then ever fewer, down to 1 in 64."""
    return step % min(2 ** max(step.bit_length() - 4, 0), 64) == 0


def trace_rows(
    episodes: list[Episode],
    batch: Batch,
    step: int,
    decode: Callable[[list[int]], str],
    has_reference: bool,
) -> list[dict[str, Any]]:
    """The lines of traces.jsonl: a few samples, each token with its advantage and KL, which are null if not chosen."""
    indices = range(0, len(episodes), max(len(episodes) // _TRACED, 1))[
        :_TRACED
    ]  # spread over the prompts
    rows = sample_rows((episodes[index] for index in indices), step, "trace")
    for index, row in zip(indices, rows, strict=True):
        episode = episodes[index]
        kl = ((batch.old_logprobs[index] - batch.ref_logprobs[index]) * has_reference).nan_to_num()
        found = zip(
            episode.actions[episode.start :],
            batch.advantages[index].nan_to_num().tolist(),
            kl.tolist(),
            strict=False,
        )
        numbers = [(round(a, 3), round(k, 3)) if chosen else (None, None) for chosen, a, k in found]
        row["tokens"] = [
            [text, *pair] for text, pair in zip(_pieces(episode, decode), numbers, strict=True)
        ]
        row["kl"] = round(sum(k or 0.0 for _, k in numbers), 3) if has_reference else None
    return rows


def _pieces(episode: Episode, decode: Callable[[list[int]], str]) -> list[str]:
    """Each token's text, decoded in context for the sake of its space. Part of a character waits for the rest."""
    pieces, start = [], episode.start
    for end in range(start + 1, len(episode.tokens) + 1):
        context = max(start - 4, 0)
        text = decode(episode.tokens[context:end])[len(decode(episode.tokens[context:start])) :]
        is_partial = text.endswith("\ufffd") and end - start < 4 and end < len(episode.tokens)
        pieces.append("" if is_partial else text)
        start = start if is_partial else end
    return pieces


def rollout_metrics(sampled: list[Episode]) -> dict[str, float]:
    """Before any penalty or filter. A number that the reward reported is averaged over the episodes that have it."""
    if not sampled:  # no episode of a choice policy has ended in this step
        return {}
    reported, groups = defaultdict(list), defaultdict[int, list[float]](list)
    for episode in sampled:
        groups[episode.group] += [] if episode.reward is None else [episode.reward]
        for name, value in (episode.extras | {"mean": episode.reward}).items():
            if isinstance(value, float):
                reported[name].append(value)
    metrics = {f"reward/{name}": fmean(values) for name, values in reported.items()}
    if rewards := reported["mean"]:
        metrics["reward/std"] = stdev(rewards) if len(rewards) > 1 else 0.0
    if compared := [group for group in groups.values() if len(group) > 1] or [rewards] * (
        len(rewards) > 1
    ):
        metrics["reward/equal_fraction"] = fmean(len(set(group)) == 1 for group in compared)
    if unscored := len(sampled) - len(rewards):
        logger.warning(
            "%d of %d responses have no reward, and are not trained on.", unscored, len(sampled)
        )
    if sampled[0].tokens:
        metrics["response/repetition"] = fmean(map(_repetition, sampled))
    return metrics | {
        "reward/unscored": unscored,
        "reward/failures": sum(episode.failures for episode in sampled),
        "response/length": fmean(episode.length for episode in sampled),
        "response/finished": fmean(episode.finished for episode in sampled),
        "perf/response_tokens": sum(episode.length for episode in sampled),
    }


def _repetition(episode: Episode) -> float:
    """The share of its runs of three tokens that it has written before."""
    chosen = [
        token for token, is_action in zip(episode.tokens, episode.actions, strict=True) if is_action
    ]
    runs = list(zip(*(chosen[offset:] for offset in range(_NGRAM)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
