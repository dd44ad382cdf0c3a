"""Find the tokens of each reply in a rendered conversation.

Few templates mark their replies, so a reply is found by comparing renderings of the conversation
that stop before it and after it.
"""

import bisect
from collections.abc import Collection

from transformers import PreTrainedTokenizerBase

from rlhf.data.audit import NO_STOP, audit_reply
from rlhf.data.chat import MARKER
from rlhf.data.episode import common_length
from rlhf.data.messages import Messages, split_thought
from rlhf.data.prompts import CONTINUE_REPLY, OPEN_REPLY, render_audited, render_row
from rlhf.data.schemas import Fields

_CLOSED = {"add_generation_prompt": False}


class RenderedChat:
    """A row's conversation as the chat template writes it, and as tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        eos_ids: Collection[int],
        messages: Messages,
        row: Fields,
    ) -> None:
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._messages = messages
        self._row = row
        self._options = row.chat_options()
        self._text = render_audited(tokenizer, messages, row, self._options | _CLOSED)
        encoded = tokenizer(
            self._text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        self.tokens: list[int] = encoded["input_ids"]
        self._token_ends = [end for _, end in encoded["offset_mapping"]]

    def reply_tokens(self, turn: int, prefill: str | None = None) -> range:
        """Return the positions that the model writes for message `turn`, with its stop token.

        `prefill` is the start of the message's text, if the prompt already holds that.
        """
        message = self._messages[turn]
        start = self._reply_start(turn)
        _, answer = split_thought(message)
        answer_start = self._text.find(answer, start)
        if answer_start < 0:
            raise self._row.fault(
                f"the chat template rewrites message {turn + 1}, so its tokens cannot be found. "
                "Set data.chat_template to a template that keeps it."
            )
        answer_end = answer_start + len(answer)
        end = self._tokens_up_to(max(self._reply_end(turn, answer_end), answer_end))

        # The token after the turn counts too: in some templates the next role's tag is the stop.
        candidates = range(self._tokens_up_to(answer_end), min(end + 1, len(self.tokens)))
        stop = next(filter(self._is_eos, candidates), None)
        is_last = all(later["role"] != "assistant" for later in self._messages[turn + 1 :])
        if stop is not None:
            end = stop + 1
        elif not is_last and not any(map(self._is_special, range(candidates.start, end))):
            self._row.notices.add(NO_STOP)

        written = self._text[start : self._token_ends[end - 1]]
        self._row.notices.update(audit_reply(message, written, is_last))
        if prefill is not None:
            begun = [*self._messages[:turn], {"role": "assistant", "content": prefill}]
            start = max(start, common_length(self._render(begun, CONTINUE_REPLY), self._text))
        return range(self._tokens_up_to(start), end)

    def _reply_start(self, turn: int) -> int:
        """Return where in the text the model takes over, after the template's opening."""
        prompt = self._render(self._messages[:turn], OPEN_REPLY)
        if self._text.startswith(prompt):
            return len(prompt)
        # The template opens a reply with more than it keeps, such as an empty thought, or writes
        # earlier turns differently once more follow. So compare from the previous message on.
        marked = self._with_content(turn - 1, self._messages[turn - 1]["content"] + MARKER)
        _, marker, opening = self._render(marked[:turn], OPEN_REPLY).rpartition(MARKER)
        if not marker:
            return common_length(prompt, self._text)
        rest = self._render(marked, _CLOSED).rpartition(MARKER)[2]
        return len(self._text) - len(rest) + common_length(opening, rest)

    def _reply_end(self, turn: int, answer_end: int) -> int:
        """Return a place in the text after the reply, and before the next message's words."""
        if turn + 1 == len(self._messages):
            return len(self._text)
        so_far = self._render(self._messages[: turn + 1], _CLOSED)
        if self._text.startswith(so_far):
            return len(so_far)
        # The template writes this turn differently when it is the last, so its length is no guide.
        marked = self._with_content(turn + 1, MARKER + self._messages[turn + 1]["content"])
        before_next = self._render(marked, _CLOSED).partition(MARKER)[0]
        end = common_length(before_next, self._text)
        gap = range(self._tokens_up_to(answer_end), self._tokens_up_to(end))
        if self._messages[turn].get("tool_calls") or any(map(self._is_eos, gap)):
            return end
        # The first special token closes the reply, and the rest opens the next message.
        return next((self._token_ends[index] for index in gap if self._is_special(index)), end)

    def _with_content(self, turn: int, content: str) -> Messages:
        messages = list(self._messages)
        messages[turn] = messages[turn] | {"content": content}
        return messages

    def _render(self, messages: Messages, ending: dict[str, bool]) -> str:
        return render_row(self._tokenizer, messages, self._row, self._options | ending)

    def _tokens_up_to(self, character: int) -> int:
        """Count the tokens that end at or before a place in the text."""
        return bisect.bisect_right(self._token_ends, character)

    def _is_eos(self, position: int) -> bool:
        return self.tokens[position] in self._eos_ids

    def _is_special(self, position: int) -> bool:
        token = [self.tokens[position]]
        decode = self._tokenizer.decode
        return decode(token) != decode(token, skip_special_tokens=True)
