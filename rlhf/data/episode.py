"""What a rollout produces."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Ending = Literal["eos", "stop", "length"]


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Of the start that two sequences share."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass
class Episode:
    """One sampled sequence. `actions[i]` says whether the policy chose `tokens[i]`; the first token is never chosen."""

    tokens: list[int]
    actions: list[bool]
    logprobs: list[float]  # the sampler's, one for each action
    ending: Ending = "eos"
    group: int = 0  # episodes that answer the same draw of a prompt share it
    policy_version: int = 0
    reward: float | None = None  # None when the reward function does not apply, or failed
    filter_score: float | None = (
        None  # what resampling compares: the reward, unless that names another score
    )
    failures: int = 0  # reward terms that gave no answer
    baseline: float | None = None  # ReMax's greedy score, or A*-PO's V*
    prompt: str = ""
    failure_cause: str = ""  # of the last failure of a reward term or of the environment
    response: str = ""
    extras: dict[str, Any] = field(default_factory=dict)  # whatever else the reward reported
    # In a conversation, `response` is the last reply, and these hold the rest.
    transcript: list[dict[str, Any]] = field(default_factory=list)
    turn_rewards: list[tuple[int, float]] = field(
        default_factory=list
    )  # each at its turn's last token, from `start`

    @property
    def messages(self) -> list[dict[str, Any]]:
        """All that follows the prompt."""
        return self.transcript or [{"role": "assistant", "content": self.response}]

    @property
    def start(self) -> int:
        """The position of the first action."""
        return self.actions.index(True)

    @property
    def length(self) -> int:
        return len(self.logprobs)

    @property
    def finished(self) -> bool:
        return self.ending != "length"
