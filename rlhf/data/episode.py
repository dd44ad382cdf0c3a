"""One sequence of tokens to learn from, and the few numbers about it that every rank knows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

# A response ends at an EOS token, at a stop string or its environment's word, or at its limit.
Ending = Literal["eos", "stop", "length"]

_NGRAM = 3


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the prefix that two sequences share."""
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


@dataclass(slots=True)
class Score:
    """What an episode has earned.

    Attributes:
        reward: The whole of it, or None if the reward does not apply or failed.
        filter_score: What resampling compares. It is the reward, unless that names another score.
        terms: The weight and the score of each part of the reward: first what an environment
            paid, and then each term. The weight of a part that does not apply is 0.
        turn_rewards: In a conversation, the reward of each turn with the position of the turn's
            last token, counted from the first action.
        token_rewards: The part of the reward that was given token by token, from that action on.
        baseline: ReMax's greedy score, or A*-PO's V*.
        failures: How many reward terms, or calls of the environment, gave no answer.
        failure_cause: The cause of the last such failure.
        extras: Whatever else the reward reported, by name.
    """

    reward: float | None = None
    filter_score: float | None = None
    terms: list[tuple[float, float]] = field(default_factory=list)
    turn_rewards: list[tuple[int, float]] = field(default_factory=list)
    token_rewards: list[float] = field(default_factory=list)
    baseline: float | None = None
    failures: int = 0
    failure_cause: str = ""
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True)
class Transcript:
    """An episode as rewards and the logs read it.

    Attributes:
        prompt: The prompt as text.
        response: The last reply. It holds the thought only if that is marked by ordinary text,
            such as `<think>`.
        thought: That reply's thought alone.
        answer: That reply without its thought.
        has_answered: Whether that reply ended by itself and called no tool, even if the
            conversation then met a limit.
        conversation: With an environment or an agent, all the messages after the prompt.
        calls: For the logs, the sequence ("row") and the new messages of each of an agent's calls.
        columns: For the logs, the columns of its data row.
        environment: The instance of `env.factory` that it was played in, until it has been scored.
    """

    prompt: str = ""
    response: str = ""
    thought: str = ""
    answer: str = ""
    has_answered: bool = False
    conversation: list[dict[str, Any]] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    environment: Any = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """All that follows the prompt, as chat messages."""
        return self.conversation or [self.last_message]

    @property
    def last_message(self) -> dict[str, Any]:
        """The last reply as a chat message."""
        message = {"role": "assistant", "content": self.response}
        if self.has_separate_thought:
            message["reasoning_content"] = self.thought
        return message

    @property
    def has_separate_thought(self) -> bool:
        """Whether the last reply has a thought that `response` leaves out."""
        return bool(self.thought) and self.response == self.answer


@dataclass(slots=True)
class Episode:
    """A prompt and all that followed it: its tokens, their score and their transcript.

    Attributes:
        tokens: The token ids, the prompt's included.
        actions: For each token, whether the policy chose it. The first token is never chosen.
        logprobs: The sampler's log-probability of each action.
        ending: Why the episode ended.
        group: A number that the episodes which answer the same draw of a prompt share.
        kept_sets: Under top-p or top-k, the int32 ids that each action was sampled among.
        masks: The tokens that a grammar allowed, by the number of each action that it restricted.
        sequence_positions: If an agent's calls do not form one sequence, the positions in `tokens`
            that each sequence is made of. `tokens` then holds what each call added, in the order
            of the calls, and the episode is still a single row of a batch.
        longest_reply: The tokens of an agent's longest reply.
    """

    tokens: list[int]
    actions: list[bool]
    logprobs: list[float]
    ending: Ending = "eos"
    group: int = 0
    kept_sets: list[bytes] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)
    sequence_positions: list[list[int]] = field(default_factory=list)
    longest_reply: int | None = None
    score: Score = field(default_factory=Score)
    transcript: Transcript = field(default_factory=Transcript)

    @classmethod
    def from_json(cls, fields: dict[str, Any], group: int) -> "Episode":
        """Undo `asdict`, and put the episode in a group."""
        score, transcript = Score(**fields["score"]), Transcript(**fields["transcript"])
        return replace(cls(**fields), group=group, score=score, transcript=transcript)

    # The first three are what `rlhf.collect` promises.
    @property
    def prompt(self) -> str:
        return self.transcript.prompt

    @property
    def response(self) -> str:
        return self.transcript.response

    @property
    def reward(self) -> float | None:
        return self.score.reward

    @property
    def sequences(self) -> list[list[int]]:
        """The token sequences that a model must read to score all the actions."""
        if not self.sequence_positions:
            return [self.tokens]
        return [[self.tokens[position] for position in each] for each in self.sequence_positions]

    @property
    def last_exchange(self) -> tuple[list[int], list[int]]:
        """The tokens of the last reply's sequence: those before its first action, and the rest."""
        if not self.sequence_positions:
            return self.tokens[: self.start], self.tokens[self.start :]
        positions = self.sequence_positions[self.transcript.calls[-1]["row"]]
        tokens = [self.tokens[position] for position in positions]
        start = [self.actions[position] for position in positions].index(True)
        return tokens[:start], tokens[start:]

    @property
    def start(self) -> int:
        """The position of the first action."""
        return self.actions.index(True)

    @property
    def length(self) -> int:
        """The number of actions."""
        return len(self.logprobs)

    @property
    def response_width(self) -> int:
        """The number of tokens from the first action on, with any observations among them."""
        return len(self.tokens) - self.start

    @property
    def limited_length(self) -> int:
        """The number of tokens that `rollout.max_new_tokens` bounds."""
        return self.longest_reply or self.response_width

    @property
    def finished(self) -> bool:
        """Whether it ended by itself, and was not cut off."""
        return self.ending != "length"


class Outcome(NamedTuple):
    """How an episode went. A field means what it does in `Episode` or `Score`.

    Attributes:
        extras: The numbers among what the reward reported.
        repetition: The share of the response's n-grams that it has written before, or None if
            the episode has no tokens.
    """

    group: int
    reward: float | None
    filter_score: float | None
    failures: int
    failure_cause: str
    length: int
    limited_length: int
    finished: bool
    repetition: float | None
    extras: dict[str, float]

    @classmethod
    def of(cls, episode: Episode) -> "Outcome":
        """Sum an episode up. That of a choice policy has no tokens."""
        extras = episode.score.extras
        return cls(
            group=episode.group,
            reward=episode.reward,
            filter_score=episode.score.filter_score,
            failures=episode.score.failures,
            failure_cause=episode.score.failure_cause,
            length=episode.length,
            limited_length=episode.limited_length if episode.tokens else episode.length,
            finished=episode.finished,
            repetition=_repetition(episode) if episode.tokens else None,
            extras={name: value for name, value in extras.items() if isinstance(value, float)},
        )


def _repetition(episode: Episode) -> float:
    pairs = zip(episode.tokens, episode.actions, strict=True)
    chosen = [token for token, is_action in pairs if is_action]
    shifted = [chosen[offset:] for offset in range(_NGRAM)]
    ngrams = list(zip(*shifted, strict=False))
    if not ngrams:
        return 0.0
    return 1 - len(set(ngrams)) / len(ngrams)
