"""OpenRLHF's question and answer, which its reward functions and its reward servers share."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.data.text_formats import plain_name
from rlhf.rewards.base import BadReply, RewardResult, as_score, one_each

logger = logging.getLogger(__name__)

Decode = Callable[[list[int]], str]


def _label_column(columns: Collection[str]) -> str:
    return next(
        (name for wanted in ("answer", "label") for name in columns if plain_name(name) == wanted),
        "",
    )


def check_labels(columns: Collection[str], origin: str) -> None:
    if not _label_column(columns):
        logger.warning("%s gets empty labels. If it needs them, set data.answer_column.", origin)


def question(
    prompts: list[Prompt], episodes: list[Episode], decode: Decode
) -> dict[str, list[Any]]:
    """Each query is the prompt and the response, with their special tokens."""
    return {
        "query": [decode(episode.tokens) for episode in episodes],
        "prompts": [decode(prompt.tokens) for prompt in prompts],
        "labels": [prompt.columns.get(_label_column(prompt.columns), "") for prompt in prompts],
    }


def verdicts(reply: Any, episodes: list[Episode], origin: str) -> list[RewardResult]:
    """`rewards` are trained on, `scores` decide what is resampled, and `extra_logs` are logged."""

    def column(values: Any, name: str) -> list[Any]:
        is_scalar = isinstance(values, int | float) or getattr(values, "ndim", None) == 0
        stands_for_all = is_scalar and (len(episodes) == 1 or name not in ("rewards", "scores"))
        return (
            [values] * len(episodes)
            if stands_for_all
            else one_each(values, len(episodes), f"{origin} gave as {name}")
        )

    reply = reply if isinstance(reply, dict) else {"rewards": reply}
    logs = reply.get("extra_logs") or {}
    if "rewards" not in reply or not isinstance(logs, dict):
        raise BadReply(
            f"{origin} must give `rewards`, and may give `extra_logs` by name. It gave: {', '.join(map(str, reply))}."
        )
    rewards = zip(column(reply["rewards"], "rewards"), episodes, strict=True)
    found = [RewardResult(as_score(value, episode, origin)) for value, episode in rewards]
    if reply.get("scores") is not None:
        for verdict, value, episode in zip(
            found, column(reply["scores"], "scores"), episodes, strict=True
        ):
            verdict.filter_score = as_score(value, episode, origin)
    for name, values in logs.items():
        for verdict, value in zip(found, column(values, name), strict=True):
            verdict.log(name, value)
    return found
