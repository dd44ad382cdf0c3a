"""Rows as demonstrations and preference pairs: episodes that were written, not sampled."""

import bisect
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.audit import NO_STOP, audit_keys, audit_reply
from rlhf.data.chat import MARKER, as_text, check_length, encode_texts, tokenize, tokenize_rendered
from rlhf.data.episode import Episode, common_length
from rlhf.data.image_store import ImageStore, decode_with_images
from rlhf.data.messages import Content, Messages, continue_prefill, split_thought
from rlhf.data.prompts import (
    CONTINUE_REPLY,
    NEEDS_TEMPLATE,
    OPEN_REPLY,
    as_chat,
    has_prefill,
    render_audited,
    render_row,
    with_template,
)
from rlhf.data.reading import Reading
from rlhf.data.row_images import key_placeholders, refuse_images, with_images
from rlhf.data.schemas import Fields, Loss

_CLOSED = {"add_generation_prompt": False}
_ROW_BY_ROW = Reading("chat")  # A row without a prompt or a template is read as text.


@dataclass(frozen=True)
class Example:
    """One row of a supervised stage."""

    responses: list[Episode]  # one demonstration, or the chosen and the rejected response
    margin: float = 0.0
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        longest = max(len(episode.tokens) for episode in self.responses)
        return longest - 1  # the last token is never fed

    @property
    def identity(self) -> list[Any]:
        first = self.responses[0]
        prompt = first.tokens[: first.start] if first.start > 1 else first.tokens
        episodes = [(episode.tokens, episode.actions) for episode in self.responses]
        return [prompt, episodes, self.margin]


def mark_trained(tokenizer: PreTrainedTokenizerBase, episode: Episode) -> str:
    """Return an episode's text, with each run of trained tokens between [[ and ]]."""
    pieces = []
    pairs = zip(episode.tokens, episode.actions, strict=True)
    for is_trained, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
        text = decode_with_images(tokenizer, [token for token, _ in run])
        pieces.append(f"[[{text}]]" if is_trained else text)
    return "".join(pieces)


@dataclass
class ExampleEncoder:
    """Turns rows into the examples of each supervised stage."""

    tokenizer: PreTrainedTokenizerBase
    eos_ids: frozenset[int]
    images: ImageStore | None = None  # None if the model takes none
    reading: Reading = _ROW_BY_ROW  # a reward model's format

    def demonstrations(self, rows: list[Fields], data: DataConfig) -> list[Example]:
        """Encode rows for SFT. The actions are the completion, or the assistant's turns."""
        return [Example([self._demonstration(row, data)]) for row in rows]

    def pairs(self, rows: list[Fields], data: DataConfig) -> list[Example]:
        """Encode rows for DPO. The actions are each response's tokens."""
        examples = []
        for row in rows:
            prompt, *responses = self._pair(row, data)
            episodes = [self._reply(prompt, response, row) for response in responses]
            examples.append(Example(episodes, row.number("margin", 0.0)))
        return examples

    def scored_pairs(self, rows: list[Fields], data: DataConfig) -> list[Example]:
        """Encode rows for a reward model, as the ids that it is later given to score.

        One stand-in action follows them, so that the state at the last id is read.
        """
        examples = []
        for row in rows:
            prompt, *responses = row.pair(needs_prompt=False)
            episodes = []
            for response in responses:
                tokens = self._scored_tokens(prompt, response, row, data)
                episodes.append(Episode([*tokens, 0], [False] * len(tokens) + [True], [0.0]))
            examples.append(Example(episodes, row.number("margin", 0.0)))
        return examples

    def _scored_tokens(
        self, prompt: Content, response: Content, row: Fields, data: DataConfig
    ) -> list[int]:
        for content in (prompt, response):
            refuse_images(content, row, "a reward model reads only text.")
        reading = self.reading
        if not prompt and not isinstance(response, str):  # each side is an exchange of its own
            prompt, response = response[:-1], response[-1:]
        if prompt and not row.has_text_pair:  # Whole texts bring their own markup.
            data = reading.with_own_wording(data)
            prompt = with_template(prompt, row, data)
            if reading.format != "chat":
                as_chat(
                    as_text(prompt), row, replace(data, chat=False), self.tokenizer
                )  # its checks
            elif chat := as_chat(prompt, row, data, self.tokenizer):
                messages, _ = _exchange(chat, response, row)
                text = render_audited(self.tokenizer, messages, row, {})
                row.notices.update(audit_reply(messages[-1], text, is_last=True))
                return tokenize_rendered(self.tokenizer, [text])[0]
        if reading.format == "chat":  # This row has no prompt, or its source uses no template.
            reading = Reading("text")
        reply = [{"role": "assistant", "content": _plain_response(response, row)}]
        goes_on = isinstance(prompt, str) or not prompt
        return reading.encode(self.tokenizer, prompt, reply, goes_on, row.max_tokens)

    def _pair(self, row: Fields, data: DataConfig) -> tuple[Content, Content, Content]:
        prompt, chosen, rejected = row.pair()
        if isinstance(prompt, str) and row.prompt_column is None:
            return prompt, chosen, rejected  # whole exchanges as text bring their own markup
        return self._format(prompt, row, data), chosen, rejected

    def _format(self, prompt: Content, row: Fields, data: DataConfig) -> Content:
        prompt = with_template(prompt, row, data)
        return as_chat(prompt, row, data, self.tokenizer) or prompt

    def _demonstration(self, row: Fields, data: DataConfig) -> Episode:
        if data.completion_column == "completion" and not row.has("completion"):
            if (conversation := row.conversation()) is not None:
                messages: Any = self._format(conversation, row, data)
                return self._chat(messages, row, first_turn=1)
            if row.has("text") and row.prompt_column is None:
                return self._text("", as_text(row.content("text", "data.completion_column")), row)
        completion = row.completion()
        return self._reply(self._format(row.prompt(), row, data), completion, row)

    def _reply(self, prompt: Content, response: Content, row: Fields) -> Episode:
        if isinstance(prompt, str):
            return self._text(prompt, _plain_response(response, row), row)
        messages, prefill = _exchange(prompt, response, row)
        first_turn = len(prompt) if prefill is None else len(prompt) - 1
        return self._chat(messages, row, first_turn, prefill)

    def _text(self, prompt: str, completion: str, row: Fields) -> Episode:
        refuse_images(prompt, row, NEEDS_TEMPLATE)
        check_length(self.tokenizer, prompt + completion, row.max_tokens)
        prompt_tokens, tokens = encode_texts(self.tokenizer, [prompt, prompt + completion])
        # A token that spans the join belongs to the completion.
        start = common_length(prompt_tokens, tokens)
        if prompt and not completion:  # A side of a pair may be to stop at once.
            tokens = [*tokens, self._eos]
        return self._episode(tokens, [index >= start for index in range(len(tokens))], row)

    def _chat(
        self, messages: Messages, row: Fields, first_turn: int, prefill: str | None = None
    ) -> Episode:
        """Train the assistant's turns from `first_turn` on, which begins with `prefill`."""
        messages = with_images(messages, row, self.images)
        chat = RenderedChat(self.tokenizer, self.eos_ids, messages, row)
        actions = [False] * len(chat.tokens)
        if any(message["role"] != "assistant" and message.get("weight") for message in messages):
            row.notices.add(Loss("only replies are trained, and another message has a weight."))
        for turn in range(max(first_turn, 1), len(messages)):
            message = messages[turn]
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            for index in chat.reply_tokens(turn, prefill if turn == first_turn else None):
                actions[index] = True
        tokens = key_placeholders(chat.tokens, messages, row, self.images)
        return self._episode(tokens, actions, row)

    def _episode(self, tokens: list[int], actions: list[bool], row: Fields) -> Episode:
        """Cut after the last action and end in an EOS, without which a model would never stop."""
        actions = [False, *actions[1:]]
        if not any(actions):
            raise row.fault(
                "it has no assistant turn or completion to learn from. Add one, or remove the row."
            )
        end = len(actions) - actions[::-1].index(True)
        tokens = tokens[:end]
        actions = actions[:end]
        if tokens[-1] not in self.eos_ids:
            tokens.append(self._eos)
            actions.append(True)
        return Episode(tokens, actions, [0.0] * sum(actions))

    @property
    def _eos(self) -> int:
        eos = self.tokenizer.eos_token_id
        return min(self.eos_ids) if eos is None else eos


def _exchange(prompt: Messages, response: Content, row: Fields) -> tuple[Messages, str | None]:
    """Return the prompt with its response, and the prefill that the response continues, if any."""
    if isinstance(response, str):
        response = [{"role": "assistant", "content": response}]
    if response[0]["role"] == "assistant" and has_prefill(prompt, row):
        return continue_prefill(prompt, response), prompt[-1]["content"]
    return prompt + response, None


def _plain_response(response: Content, row: Fields) -> str:
    """Return a response as text, for a run without a chat template."""
    refuse_images(response, row, NEEDS_TEMPLATE)
    if not isinstance(response, str):
        row.notices.update(audit_keys(response, template=""))
        for message in response:
            has_more_than_text = message.get("tool_calls") or message.get("reasoning_content")
            if has_more_than_text or message.get("weight", 1) != 1:
                row.notices.add(
                    Loss(
                        "a reply's calls, reasoning_content and weight are not read, as no chat "
                        "template is in use. Set data.chat_template."
                    )
                )
    return as_text(response)


class RenderedChat:
    """A row's conversation as the chat template writes it, and as tokens.

    Few templates mark their replies, so a reply is found by comparing renderings of the
    conversation that stop before it and after it.
    """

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
        encoded = tokenize(
            tokenizer, [self._text], add_special_tokens=False, return_offsets_mapping=True
        )
        self.tokens: list[int] = encoded["input_ids"][0]
        self._token_ends = [end for _, end in encoded["offset_mapping"][0]]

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
