"""What every kind of reward takes and gives, and the checks on its rows and its results."""

import logging
import math
import numbers
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.distributed.world import World
from rlhf.errors import UserError

logger = logging.getLogger(__name__)

_MOST_SHOWN = 5


@dataclass
class RewardResult:
    """What one reward term says about one response."""

    score: float | None = None  # None where the reward does not apply
    extras: dict[str, Any] = field(default_factory=dict)
    filter_score: float | None = None  # what resampling compares, if not `score`
    failure: str | None = None  # why there is no score, after all tries
    may_stop: bool = True  # whether that failure can stop the run, or is at worst skipped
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


@dataclass
class RowCheck:
    """Collects what one term of the reward finds in this rank's share of the rows.

    Attributes:
        has_other_scores: Whether another term or an environment pays too. Only then may a row
            hold nothing for this term, as in a mixture of maths and code.
        on_failure: `reward.on_failure`. With "skip", a row that cannot be judged gets no score.
    """

    world: World
    has_other_scores: bool
    on_failure: str
    _num_judged: int = 0
    _num_faults: int = 0
    _examples: list[str] = field(default_factory=list)

    def add(self, prompt: Prompt, fault: str | None) -> None:
        """Count a row, with the reason why it cannot be judged, if there is one."""
        if fault is None:
            self._num_judged += 1
            return
        self._num_faults += 1
        if len(self._examples) < _MOST_SHOWN:
            row = f"The row of {prompt.source} with the prompt {prompt.text[:120]!r}"
            self._examples.append(f"\n  {row}: {fault}.")

    def add_inapplicable(self, prompt: Prompt, fault: str) -> None:
        """Count a row that holds nothing to judge a response by."""
        if not self.has_other_scores:
            self.add(prompt, fault)

    def conclude(self, name: str, advice: str) -> None:
        """Raise a `UserError` that names the first faulty rows. Every rank must call this."""
        by_rank = self.world.gather((self._num_judged, self._num_faults, self._examples))
        num_judged = sum(judged for judged, _, _ in by_rank)
        num_faults = sum(faults for _, faults, _ in by_rank)
        examples = [example for _, _, examples in by_rank for example in examples]
        shown = "".join(examples[:_MOST_SHOWN])
        if not num_judged:
            raise UserError(f"{name} can judge no row.{shown}\n{advice}.")
        if not num_faults:
            return
        finding = f"{name} cannot judge {num_faults} of {num_judged + num_faults} rows.{shown}"
        if self.on_failure != "skip":
            raise UserError(
                f"{finding}\nMend or remove them, or leave them unscored with "
                "reward.on_failure=skip."
            )
        logger.warning("%s\nWith reward.on_failure=skip, it gives them no score.", finding)
