"""Rows as demonstrations and preference pairs: episodes that were written, not sampled."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from rlhf.config.schema import DataConfig
from rlhf.data.audit import audit_reply
from rlhf.data.chat import as_text, encode_texts, tokenize_rendered
from rlhf.data.episode import Episode, common_length
from rlhf.data.image_store import ImageStore
from rlhf.data.image_tokens import decode_with_images
from rlhf.data.messages import Content, Messages, continue_prefill
from rlhf.data.prompts import NEEDS_TEMPLATE, as_chat, has_prefill, render_audited, with_template
from rlhf.data.row_images import key_placeholders, refuse_images, with_images
from rlhf.data.schemas import Fields
from rlhf.data.turns import RenderedChat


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
            prompt, *responses = self._pair(row, data)
            episodes = []
            for response in responses:
                tokens = self._scored_tokens(prompt, response, row)
                episodes.append(Episode([*tokens, 0], [False] * len(tokens) + [True], [0.0]))
            examples.append(Example(episodes, row.number("margin", 0.0)))
        return examples

    def _scored_tokens(self, prompt: Content, response: Content, row: Fields) -> list[int]:
        for content in (prompt, response):
            refuse_images(content, row, "a reward model reads only text.")
        if isinstance(prompt, str):
            return encode_texts(self.tokenizer, [prompt + _plain_response(response, row)])[0]
        messages, _ = _exchange(prompt, response, row)
        text = render_audited(self.tokenizer, messages, row, {})
        row.notices.update(audit_reply(messages[-1], text, is_last=True))
        return tokenize_rendered(self.tokenizer, [text])[0]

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
        prompt_tokens, tokens = encode_texts(self.tokenizer, [prompt, prompt + completion])
        # A token that spans the join belongs to the completion.
        start = common_length(prompt_tokens, tokens)
        return self._episode(tokens, [index >= start for index in range(len(tokens))], row)

    def _chat(
        self, messages: Messages, row: Fields, first_turn: int, prefill: str | None = None
    ) -> Episode:
        """Train the assistant's turns from `first_turn` on, which begins with `prefill`."""
        messages = with_images(messages, row, self.images)
        chat = RenderedChat(self.tokenizer, self.eos_ids, messages, row)
        actions = [False] * len(chat.tokens)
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
            eos = self.tokenizer.eos_token_id
            tokens.append(min(self.eos_ids) if eos is None else eos)
            actions.append(True)
        return Episode(tokens, actions, [0.0] * sum(actions))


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
        for message in response:
            if message.get("tool_calls") or message.get("reasoning_content"):
                row.notices.add(
                    "a reply's calls and reasoning_content are not trained, as no chat template is "
                    "in use. Set data.chat_template."
                )
    return as_text(response)
