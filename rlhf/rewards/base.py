"""What every kind of reward takes and gives, and the checks on what it gives."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.errors import UserError


@dataclass
class RewardResult:
    """What one reward term says about one response."""

    score: float | None = None  # None where the reward does not apply
    extras: dict[str, Any] = field(default_factory=dict)
    filter_score: float | None = None  # what resampling compares, if not `score`
    failure: str | None = None  # why there is no score, after all tries
    token_scores: list[float] | None = None  # if given, `score` is their sum

    def log(self, name: str, value: Any) -> None:
        """Keep a value for the logs, as a float or else as text. None is left out."""
        value = _to_python(value)
        if isinstance(value, numbers.Real):
            self.extras[str(name)] = float(value)
        elif value is not None:
            self.extras[str(name)] = str(value)


class Scorer(Protocol):
    """One term of the reward."""

    name: str  # for messages
    fingerprint: str  # changes when its code or weights do

    def score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        """Score this rank's episodes, given the prompt of each. Every rank must call this."""


class BadReply(UserError):
    """A reward gave something other than a score for each response."""


def one_per_response(values: Any, count: int, origin: str) -> list[Any]:
    """Check that `values` has `count` entries. `origin` begins the message if it has not."""
    values = _to_python(values)
    if not isinstance(values, list | tuple):
        description = f"a {type(values).__name__}"
    elif len(values) != count:
        description = f"{len(values)} values"
    else:
        return list(values)
    raise BadReply(
        f"{origin} {description} for {count} completions. It must be a list of the same length."
    )


def as_result(value: Any, episode: Episode, origin: str) -> RewardResult:
    """Read what a function gave a response: a score, None, or a number for each of its tokens."""
    value = _to_python(value)
    if not isinstance(value, list | tuple):
        return RewardResult(as_score(value, episode, origin))
    if len(value) != episode.response_width:
        raise BadReply(
            f"{origin} returned {len(value)} numbers for a completion of {episode.response_width} "
            "tokens. Return one number, or one for each of its completion_ids."
        )
    token_scores = [as_score(score, episode, origin) or 0.0 for score in value]
    return RewardResult(sum(token_scores), token_scores=token_scores)


def as_score(value: Any, episode: Episode, origin: str) -> float | None:
    """Check that `value` is a finite number or None."""
    value = _to_python(value)
    if value is None:
        return None
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    is_nan = isinstance(value, float) and math.isnan(value)
    shown = "NaN" if is_nan else repr(value)[:200]
    raise BadReply(
        f"{origin} returned {shown} for the completion {episode.response[:200]!r}. "
        "Return a finite number, or None where the reward does not apply."
    )


def _to_python(value: Any) -> Any:
    """Turn a tensor or an array into a number or a list."""
    return value.tolist() if hasattr(value, "tolist") else value
