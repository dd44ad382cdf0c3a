"""What a generator needs of an environment or an agent that plays episodes of several turns."""

from collections.abc import Sequence
from typing import Protocol

from rlhf.config.schema import EnvConfig
from rlhf.data.episode import Episode
from rlhf.data.prompts import Prompt
from rlhf.inference.sampling import FollowUps, OpenCalls, Response


class Episodes(FollowUps, Protocol):
    """The episodes of one rollout, which give the sampler their turns. They must be closed."""

    def begin(self, starts: list[tuple[Prompt, int, int]]) -> list[Response]:
        """Return the first turns. A start is a prompt, its group's seed and its own."""

    def results(self) -> list[tuple[Prompt, Episode]]:
        """Return each episode with its prompt, which an environment may have replaced."""

    def close(self) -> None:
        """End whatever still runs."""


class Interaction(Protocol):
    """What all of a run's episodes share."""

    options: EnvConfig

    @property
    def fingerprints(self) -> Sequence[str]:
        """What decides a score beside the reward and `options`, for the V* cache."""

    @property
    def has_instances(self) -> bool:
        """Whether rewards read objects that live on the rank which played the episode."""

    @property
    def longest_prompt(self) -> int | None:
        """The most tokens in a prompt, if the data's prompts do not tell that."""

    def episodes(self, max_new_tokens: int | None) -> Episodes:
        """Return the episodes of one rollout."""

    def open_calls(self, num_episodes: int) -> OpenCalls | None:
        """Return what the sampler must be ready for, beyond one turn of each episode."""
