"""The calls of an agent, and the episode that they make.

An episode's calls form a tree, since a call may continue one that was answered earlier. Each path
from a root to a leaf is a sequence that the model saw. Earlier replies lie in it as they were
sampled, and are never decoded and encoded again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rlhf.data.episode import Episode
from rlhf.data.messages import Message, Messages, parse_json
from rlhf.data.thoughts import Reply
from rlhf.rollout.agents.request import ChatRequest, Delivery
from rlhf.rollout.episodes import Turn, add_turn


@dataclass(eq=False)
class Call:
    """A request that went to the sampler.

    Attributes:
        parent: The call whose prompt and reply its own prompt begins with.
        wave: How many times the episode had sent answers when the request came.
        digest: Equal for requests that ask the same.
        delivery: The client's latest attempt to get the answer.
        reply: The text of the response, once that has been sent.
        message: That reply as it was sent.
    """

    request: ChatRequest
    response: Turn
    parent: "Call | None"
    wave: int
    digest: int
    delivery: Delivery
    reply: Reply | None = None
    message: Message | None = None

    @property
    def tokens(self) -> list[int]:
        """The prompt and the reply."""
        return self.response.prompt + self.response.tokens

    @property
    def messages(self) -> Messages:
        """The request's messages and the reply."""
        assert self.message is not None
        return [*self.request.messages, self.message]

    @property
    def new_messages(self) -> Messages:
        """The messages that the parent does not hold."""
        return self.messages[len(self.parent.messages) if self.parent else 0 :]


def find_parent(request: ChatRequest, answered: Iterable[Call]) -> Call | None:
    """Return the latest call of the conversation that a request goes on with, if there is one."""
    meanings = [_meaning(message) for message in request.messages]

    def is_continued(call: Call) -> bool:
        messages = call.messages
        if len(messages) >= len(meanings) or call.request.setting != request.setting:
            return False
        # The reply is compared first, since it rules most calls out.
        places = reversed(range(len(messages)))
        return all(_meaning(messages[place]) == meanings[place] for place in places)

    candidates = filter(is_continued, answered)
    return max(candidates, key=lambda call: (len(call.messages), call.response.seed), default=None)


def _meaning(message: Message) -> tuple[Any, ...]:
    """Leave out what clients change in a reply that they send back, such as its JSON's spacing."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [(function["name"], parse_json(function["arguments"])) for function in functions]
    return message["role"], message["content"].strip(), calls


def lay_out(episode: Episode, answered: list[Call], max_new_tokens: int) -> None:
    """Lay what each call added end to end, and note which of those positions form each sequence."""
    # Calls that overlapped are ordered by their content, and not by which came first.
    calls = sorted(answered, key=lambda call: (call.wave, call.response.prompt, call.response.seed))
    sequences: list[list[int]] = []
    sequence_of: dict[Call, int] = {}
    for call in calls:
        index = len(sequences)
        known: list[int] = []
        if call.parent is not None:
            parent_sequence = sequences[sequence_of[call.parent]]
            known = parent_sequence[: len(call.parent.tokens)]
            if len(known) == len(parent_sequence):  # No other call has continued it.
                index = sequence_of[call.parent]
        if index == len(sequences):
            sequences.append(known)
        sequence_of[call] = index

        start = len(episode.tokens)
        assert call.reply is not None
        add_turn(episode, call.response, call.reply, len(known))
        sequences[index] += range(start, len(episode.tokens))
        episode.transcript.calls.append({"row": index, "messages": call.new_messages})

    episode.sequence_positions = sequences if len(sequences) > 1 else []
    episode.score.extras = {"turns": float(len(calls)), "forks": float(len(sequences) - 1)}
    episode.longest_reply = max(len(call.response.tokens) for call in calls)
    # A reward reads the last call's sequence, from its first reply on.
    first = last = calls[-1]
    while first.parent is not None:
        first = first.parent
    episode.transcript.conversation = last.messages[len(first.request.messages) :]
    # A reply that stops at a lower limit, such as the agent's own max_tokens, is not cut off.
    if episode.ending == "length" and len(last.response.tokens) < max_new_tokens:
        episode.ending = "stop"
