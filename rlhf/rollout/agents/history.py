"""The calls of one episode, which form a tree: a call may continue one that was answered earlier.

Each path from a root to a leaf is a row, the token sequence that the model saw. Earlier replies
lie in it as they were sampled, and are never decoded and encoded again.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rlhf.data.episode import Episode
from rlhf.data.messages import Message, Messages, parse_json
from rlhf.data.thoughts import Reply
from rlhf.rollout.agents.wire import ChatRequest
from rlhf.rollout.multi_turn import Turn


@dataclass(eq=False)
class Call:
    """A request that went to the sampler.

    Attributes:
        parent: The call whose prompt and reply its own prompt begins with.
        wave: It grows with each call that comes while no other is open.
        reply: The text of the response, once that has ended.
        message: That reply as the agent got it.
    """

    request: ChatRequest
    response: Turn
    parent: "Call | None"
    wave: int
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
        if len(messages) >= len(meanings) or call.request.tools != request.tools:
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


def to_episode(answered: list[Call], max_new_tokens: int) -> Episode:
    """Lay what each call added end to end, and note which of those positions form each row."""
    # Calls that overlapped are ordered by their content, and not by which came first.
    calls = sorted(answered, key=lambda call: (call.wave, call.response.prompt, call.response.seed))
    episode = Episode([], [], [])
    row_of_call: dict[Call, int] = {}
    for call in calls:
        response = call.response
        row = len(episode.sequence_positions)
        known: list[int] = []
        if call.parent is not None:
            parent_row = row_of_call[call.parent]
            known = episode.sequence_positions[parent_row][: len(call.parent.tokens)]
            if len(known) == len(
                episode.sequence_positions[parent_row]
            ):  # No other call has continued it.
                row = parent_row
        if row == len(episode.sequence_positions):
            episode.sequence_positions.append(known)
        row_of_call[call] = row

        context = response.prompt[len(known) :]
        start = len(episode.tokens)
        episode.tokens += context + response.tokens
        episode.sequence_positions[row] += range(start, len(episode.tokens))
        episode.actions += [False] * len(context) + [True] * len(response.tokens)
        episode.logprobs += response.logprobs
        episode.kept_sets += response.kept_sets
        episode.transcript.calls.append({"row": row, "messages": call.new_messages})

    episode.score.extras = {
        "turns": float(len(calls)),
        "forks": float(len(episode.sequence_positions) - 1),
    }
    if len(episode.sequence_positions) == 1:
        episode.sequence_positions = []
    episode.longest_reply = max(len(call.response.tokens) for call in calls)
    _add_last_conversation(episode, calls[-1])
    # A reply that stops at a lower limit, such as the agent's own max_tokens, is not cut off.
    if episode.ending == "length" and len(calls[-1].response.tokens) < max_new_tokens:
        episode.ending = "stop"
    return episode


def _add_last_conversation(episode: Episode, last: Call) -> None:
    """Give the episode what a reward reads: the last call's row from its first reply on."""
    assert last.reply is not None
    assert last.response.ending is not None
    first = last
    while first.parent is not None:
        first = first.parent
    episode.transcript.conversation = last.messages[len(first.request.messages) :]
    episode.transcript.response = last.reply.text
    episode.transcript.thought = last.reply.thought
    episode.transcript.answer = last.reply.answer
    episode.ending = last.response.ending
