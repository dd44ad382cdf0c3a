"""What every kind of reward takes and gives."""

import math
import numbers
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.errors import UserError


@dataclass
class RewardResult:
    """One reward's word on one response."""

    score: float | None = None  # None where the reward does not apply
    extras: dict[str, Any] = field(default_factory=dict)
    filter_score: float | None = None  # what resampling compares, if not `score`
    failure: str | None = None  # why there is no score, after all tries

    def log(self, name: str, value: Any) -> None:
        value = _plain(value)
        if value is not None:
            self.extras[name] = float(value) if isinstance(value, numbers.Real) else str(value)


class Scorer(Protocol):
    name: str  # for messages
    fingerprint: str  # changes when its code or weights do

    def score(
        self, prompts: list[Prompt], episodes: list[Episode], step: int
    ) -> list[RewardResult]:
        """Collective: a verdict on each of this rank's episodes; `prompts` holds the prompt of each."""


class BadReply(UserError):
    """What a reward gave is not a score for each response."""


def _plain(value: Any) -> Any:
    """Tensors and arrays as numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def one_each(values: Any, count: int, origin: str) -> list[Any]:
    values = _plain(values)
    if not isinstance(values, list | tuple) or len(values) != count:
        found = (
            f"{len(values)} values"
            if isinstance(values, list | tuple)
            else f"a {type(values).__name__}"
        )
        raise BadReply(
            f"{origin} {found} for {count} completions. It must be a list of the same length."
        )
    return list(values)


def as_score(value: Any, episode: Episode, origin: str) -> float | None:
    value = _plain(value)
    if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
        shown = "NaN" if isinstance(value, float) and math.isnan(value) else repr(value)[:200]
        raise BadReply(
            f"{origin} returned {shown} for the completion {episode.response[:200]!r}. "
            "Return a finite number, or None where the reward does not apply."
        )
    return None if value is None else float(value)
